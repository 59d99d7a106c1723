"""Recognizes a gated SiLU MLP by what its `forward` computes, whatever its parts are called."""

from __future__ import annotations

import operator
from typing import NamedTuple

import torch
from torch import fx, nn
from torch.nn import functional

from autotune.conversion.sites import is_hooked
from autotune_kernels.internals import children_of, with_children


class Parts(NamedTuple):
    """Names of children, in `down(silu(gate(x)) * up(x))`. With no `up`, `gate` gives both halves."""

    gate: str
    up: str | None
    down: str


def gated_parts(module: nn.Module) -> Parts | None:
    layers = [child for child in module.children() if isinstance(child, nn.Linear)]
    others = [child for child in module.children() if child not in layers]
    # Beside its layers such an MLP holds at most its activation, which the fused kernel will not call.
    if len(layers) not in (2, 3) or len(others) > 1 or any(is_hooked(o) or children_of(o) for o in others):
        return None
    # A tracer stays alive until the garbage collector runs, so it is given a copy that holds no weights.
    children = {name: _Leaf() if child in layers else child for name, child in children_of(module).items()}
    stand_in = with_children(module, children)
    try:
        graph = _Tracer().trace(stand_in)
    except Exception:  # the user's code, run on stand-ins for tensors
        return None
    return _match(list(graph.nodes))


class _Leaf(nn.Module):
    """Stands for a linear layer."""


class _Tracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return isinstance(m, _Leaf)


def _match(nodes: list[fx.Node]) -> Parts | None:
    """Every node must have its place in the pattern, so a clamp, a dropout or a second input is no match."""
    x, down = nodes[0], nodes[-1].args[0]
    if x.op != "placeholder" or str(x.target).startswith("*"):
        return None
    if not (isinstance(down, fx.Node) and down.op == "call_module" and len(down.args) == 1):
        return None
    factors = _arguments(down.args[0], operator.mul, torch.mul)
    for activated, up in (factors, factors[::-1]) if len(factors) == 2 else ():
        for gate in _arguments(activated, functional.silu)[:1]:
            if len(nodes) == 7 and (gate_name := _layer_on(gate, x)) and (up_name := _layer_on(up, x)):
                return Parts(gate_name, up_name, str(down.target))
            if len(nodes) == 9 and (joined_name := _layer_on(_halved(gate, up), x)):
                return Parts(joined_name, None, str(down.target))
    return None


def _arguments(node: object, *functions: object) -> tuple[object, ...]:
    """The node's arguments if it calls one of these functions, else an empty tuple."""
    return node.args if isinstance(node, fx.Node) and node.target in functions else ()


def _layer_on(node: object, x: fx.Node) -> str | None:
    if isinstance(node, fx.Node) and node.op == "call_module" and node.args == (x,):
        return str(node.target)
    return None


def _halved(gate: object, up: object) -> object:
    """`joined` if these nodes are `gate, up = joined.chunk(2, -1)`, else None."""
    match _arguments(gate, operator.getitem), _arguments(up, operator.getitem):
        case (fx.Node() as halves, 0), (same, 1) if same is halves and halves.target in (
            "chunk",
            torch.chunk,
        ):
            joined, *rest = halves.args
            if [*rest, *halves.kwargs.values()] == [2, -1]:
                return joined
    return None

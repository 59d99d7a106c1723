"""The routed experts of a built `nn.Module`, and whether they are the kind that our operation computes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn import functional

from autotune.models.architecture import ExpertsLayer
from autotune.models.shape import ExpertsShape
from autotune_kernels.experts_problem import ExpertsProblem

_TOP_K = ("top_k", "num_experts_per_tok", "moe_top_k", "moe_topk", "top_k_experts")
_WEIGHT_ON_INPUT = ("Llama4TextExperts",)

_called: WeakKeyDictionary[nn.Module, ExpertsShape | str] = WeakKeyDictionary()


def experts_layers(model: nn.Module) -> Iterator[ExpertsLayer]:
    inside: tuple[str, ...] = ()
    for path, module in model.named_modules():
        if not path.startswith(inside) and _is_routed(path.rpartition(".")[2], module):
            inside = (f"{path}.",)
            matrices = (w for name, w in module.named_parameters() if w.dim() > 1 and "bias" not in name)
            weights = sum(matrix.numel() for matrix in matrices)
            found = _shape(module, top_k_of(module, model.get_submodule(path.rpartition(".")[0])))
            if isinstance(found, ExpertsShape):
                yield ExpertsLayer(path, weights, found)
            else:
                yield ExpertsLayer(path, weights, why_not=found)


def called_experts(module: nn.Module, args: tuple[object, ...]) -> ExpertsShape | None:
    """Its shape, if the module is experts that our operation can run, called on an input and its routing."""
    if ours := _own_shape(module):
        return ours
    ids = args[1] if len(args) > 1 else None
    if not (type(module).__name__.endswith("Experts") and isinstance(ids, Tensor) and ids.dim()):
        return None
    if ids.is_floating_point():
        return None
    if module not in _called:
        _called[module] = _shape(module, ids.shape[-1])
    found = _called[module]
    return found if isinstance(found, ExpertsShape) else None


def _is_routed(name: str, module: nn.Module) -> bool:
    in_jetmoe = type(module).__name__.endswith("ParallelExperts")
    return name == "experts" or in_jetmoe or _own_shape(module) is not None


def _own_shape(module: nn.Module) -> ExpertsShape | None:
    """That of an `autotune.Experts`."""
    problem = getattr(vars(module).get("_policy"), "problem", None)
    if not isinstance(problem, ExpertsProblem):
        return None
    return ExpertsShape(problem.experts, problem.top_k, problem.hidden, problem.width, problem.ep)


def top_k_of(experts: nn.Module, block: nn.Module) -> int | None:
    holders = (block, *block.children(), getattr(experts, "config", None))
    values = (getattr(holder, name, None) for holder in holders for name in _TOP_K)
    return next((value for value in values if type(value) is int), None)


def _shape(experts: nn.Module, top_k: int | None) -> ExpertsShape | str:
    """Or why our operation cannot run them."""
    if ours := _own_shape(experts):
        return ours
    if any("bias" in name for name, _ in experts.named_parameters()):
        return "they have biases"
    if getattr(experts, "has_post_expert_norm", False):
        return "each has a norm of its own"
    if getattr(experts, "has_gate", True) is False:
        return "they are not SwiGLU"
    if (sizes := _sizes(experts)) is None:
        return "they are not stacked as gate, up and down projections"
    if not _is_swiglu(getattr(experts, "mlp", experts)):
        return "they are not plain SwiGLU"
    if top_k is None:
        return "the model does not say how many a token uses"
    count, hidden, width = sizes
    return ExpertsShape(count, top_k, hidden, width, engine_only=type(experts).__name__ in _WEIGHT_ON_INPUT)


def _sizes(experts: nn.Module) -> tuple[int, int, int] | None:
    """The number of experts, the hidden size and the width."""
    shapes = {name: tuple(weight.shape) for name, weight in experts.named_parameters()}
    match shapes:
        case {"gate_up_proj": (count, rows, columns), "down_proj": down}:
            if down == (count, columns, rows // 2):
                return count, columns, rows // 2
            if down == (count, columns // 2, rows):  # transposed, as in Llama 4
                return count, rows, columns // 2
        case {"mlp.w1": (rows, hidden), "mlp.v1": _, "mlp.w2": _}:  # DBRX's, one expert below the other
            if count := getattr(experts, "num_experts", 0):
                return count, hidden, rows // count
    return None


def _is_swiglu(experts: nn.Module) -> bool:
    """Tried on numbers, since a model may clamp or shift its activation in code that no name gives away."""
    gate = torch.tensor([[-3.0, -0.5, 1.0, 4.0, 1e3]], device="cpu")
    up = torch.tensor([[2.0, -1e3, 0.5, 1e3, -1.5]], device="cpu")
    try:
        return torch.allclose(_gated(experts, gate, up), functional.silu(gate) * up, rtol=1e-3)
    except Exception:  # an activation that needs weights or other arguments
        return False


def _gated(experts: nn.Module, gate: Tensor, up: Tensor) -> Any:
    if apply_gate := getattr(experts, "_apply_gate", None):
        return apply_gate(torch.cat([gate, up], dim=-1))
    activation = getattr(experts, "act_fn", None) or experts.get_submodule("activation_fn")
    return activation(gate) * up

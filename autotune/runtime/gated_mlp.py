"""A gated MLP as one function of plain tensors: `down(silu(gate(x)) * up(x))`.

At an M where a fused kernel has won, that runs in place of the gate, the up projection and the SiLU. At any
other, the layers run separately, as `autotune.runtime.linear` runs them. The fused winners are
among the down projection's choices.
"""

from __future__ import annotations

import warnings
from bisect import bisect_left
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autotune._errors import AutotuneWarning, InputError
from autotune.runtime import linear as layers
from autotune.runtime import producers
from autotune.runtime.dispatch import Dispatch, for_this_call, range_at
from autotune.runtime.gated_runner import GatedRunner, gated_runner_for
from autotune.runtime.runner import FAILED, Runner
from autotune.runtime.torch_ops import custom_op
from autotune_kernels.families.gated import GATED
from autotune_kernels.operations.gated_mlp import GatedMlp, gives_fp8
from autotune_kernels.reference import FP8, Quantized, Weight


class Layer(NamedTuple):
    """A layer, as the functions of `autotune.runtime.linear` take it."""

    handle: str
    weight: Tensor
    weight_scale: Tensor
    input_scale: Tensor | None = None
    bias: Tensor | None = None
    high_precision: Tensor | None = None


class GatedDispatch:
    """Where a fused kernel serves an MLP: at an M where it has won, and where each layer would run FP8.

    `up` is None if `gate` is the joined projection.
    """

    def __init__(self, gate: Dispatch, up: Dispatch | None, down: Dispatch) -> None:
        self._gate, self._down = gate, down
        self._gate_up = replace(GatedMlp.ending_in(down.problem).gate_up, dtype=down.problem.dtype)
        if up is None:
            fits = gate.problem == self._gate_up
        else:
            # Two static scales may differ, and the kernel reads its input once.
            half = replace(self._gate_up, n=down.problem.k, static=False)
            fits = gate.problem == up.problem == half and gate.handle == up.handle and not down.problem.static
        fits = fits and gate.device == down.device and not (gate.invariant or down.invariant)
        self._winners = down.fused if fits else ()
        self.is_used = any(config.kernel in GATED for span in self._winners for config in span.configs)
        edges = (edge for table in (gate.best, gate.fp8, down.best, down.fp8) for edge in table.edges)
        self._edges = sorted({*edges, *(span.m_max for span in self._winners if span.m_max)})
        self._index = down.device.index
        self._choose()

    def _choose(self) -> None:
        """Done again whenever a kernel fails to compile."""
        self._failures = len(FAILED)
        self._pairs = {
            quantized: [self._runners(edge + 1, quantized) for edge in (0, *self._edges)]
            for quantized in (False, True)
        }

    def _pair(self, position: int, quantized: bool) -> tuple[GatedRunner | None, GatedRunner | None]:
        if len(FAILED) != self._failures:
            self._choose()
        return self._pairs[quantized][position]

    def run(
        self,
        x: Tensor | Quantized,
        m: int,
        gate: Weight,
        up: Weight | None,
        down: Weight,
        bias: Tensor | None,
    ) -> Tensor | None:
        """None if the layers should run separately."""
        quantized = isinstance(x, Quantized)
        graphed, eager = self._pair(bisect_left(self._edges, m), quantized)
        runner, unready = for_this_call(graphed, eager, quantized, self._index)
        if unready is not None:
            self._try(unready, x, gate, up, down, bias)
        return None if runner is None else self._try(runner, x, gate, up, down, bias)

    def warm_up(
        self, gate: Weight, up: Weight | None, down: Weight, bias: Tensor | None, quantized: bool
    ) -> None:
        """Compiles every fused kernel, for one kind of input."""
        x: Any = torch.zeros(1, self._gate_up.k, dtype=self._gate.dtype, device=self._gate.device)
        if quantized:
            x = producers.quantize(x, self._gate_up.recipe, gate.input_scale)
        for position in range(len(self._edges) + 1):
            for runner in filter(None, self._pair(position, quantized)):
                if not runner.is_ready(quantized):
                    self._try(runner, x, gate, up, down, bias)

    def _runners(self, m: int, quantized: bool) -> tuple[GatedRunner | None, GatedRunner | None]:
        """Those for a CUDA graph capture and for an eager call."""
        configs = range_at(self._winners, m).configs if self._winners else ()
        config, gpu = next((one for one in configs if one.kernel in GATED), None), self._down.gpu
        if config is None or gpu is None or (config, self._gate_up, gpu) in FAILED:
            return None, None
        gates, wins = (self._gate.fp8 if quantized else self._gate.best).at(m), self._down.best.at(m)
        downs = self._down.fp8.at(m)

        def runner(gate: Runner | None, won: Runner | None, down: Runner | None) -> GatedRunner | None:
            if not (gate and won and down):
                return None
            # A down projection that wins without a quantizer keeps that gain. Any other gets quantized input.
            saves_launch = won.reads_16_bits and not gives_fp8(config, self._gate_up)
            return gated_runner_for(config, self._gate_up, gpu, won if saves_launch else down)

        return runner(gates[0], wins[0], downs[0]), runner(gates[1], wins[1], downs[1])

    def _try(self, runner: GatedRunner, x: Tensor | Quantized, *weights: Any) -> Tensor | None:
        was_ready = runner.is_ready(isinstance(x, Quantized))
        try:
            return layers.run_on(self._down.device, runner, x, *weights)
        except Exception as error:  # Triton's compiler raises errors of many kinds
            if was_ready or isinstance(error, torch.OutOfMemoryError):
                raise
            assert self._down.gpu is not None
            FAILED.add((runner.config, self._gate_up, self._down.gpu))
            message = f"the {runner.config.kernel} kernel does not work here ({type(error).__name__})"
            warnings.warn(f"{message}; running the MLP's layers separately", AutotuneWarning, stacklevel=1)
            return None


@lru_cache(maxsize=1024)
def dispatch_for(gate: Dispatch, up: Dispatch | None, down: Dispatch) -> GatedDispatch:
    return GatedDispatch(gate, up, down)


def gated_mlp(x: Tensor | Quantized, gate: Layer, up: Layer | None, down: Layer) -> Tensor:
    """With no `up`, `gate` gives both halves, its own first. No gradient flows through it."""
    values, scale = x if isinstance(x, Quantized) else (x, None)
    if torch.compiler.is_compiling():
        return gated_mlp_op(values, scale, *gate, *(up or (None,) * 6), *down)  # type: ignore[no-any-return]
    return _gated_mlp(values, scale, gate, up, down)


def warm_up(gate_up: Layer, down: Layer) -> None:
    """Compiles the fused kernels, for both kinds of input. The layers' own `warm_up` comes first."""
    _, dispatch, weights = _bind(gate_up, None, down)
    if dispatch.is_used:
        for quantized in (False, True):
            dispatch.warm_up(*weights, down.bias, quantized)
        # An engine's first forward pass may run a fused kernel, and so not compile the separate SiLU.
        layers.warm_up(*down, inputs=["silu_mul"])


def _bind(
    gate: Layer, up: Layer | None, down: Layer
) -> tuple[Dispatch, GatedDispatch, tuple[Weight, Weight | None, Weight]]:
    (first, gate_weight), (last, down_weight) = layers.bind(*gate), layers.bind(*down)
    second, up_weight = layers.bind(*up) if up else (None, None)
    if first.problem.n != last.problem.k * (1 if up else 2):
        raise InputError(
            f"a gate of {first.problem.n} outputs does not fit a layer of {last.problem.k} inputs"
        )
    return first, dispatch_for(first, second, last), (gate_weight, up_weight, down_weight)


def _gated_mlp(x: Tensor, x_scale: Tensor | None, gate: Layer, up: Layer | None, down: Layer) -> Tensor:
    first, dispatch, weights = _bind(gate, up, down)
    if dispatch.is_used:
        source: Tensor | Quantized = x
        if x_scale is None:
            m = layers.validate_input("x", x, first, first.dtype, first.problem.k)
        else:
            m = layers.validate_input("x", x, first, FP8, first.problem.padded_k)
            source = Quantized(x, layers.validate_scale(x_scale, first, m))
        if m and (y := dispatch.run(source, m, *weights, down.bias)) is not None:
            return y

    def project(layer: Layer) -> Tensor:
        return layers.linear(x, *layer) if x_scale is None else layers.quantized_linear(x, x_scale, *layer)

    gates, ups = (project(gate), project(up)) if up else project(gate).chunk(2, -1)
    return layers.silu_mul_linear(gates, ups, *down)


def _layer_schema(prefix: str, optional: str = "") -> str:
    kinds = f"str{optional}", f"Tensor{optional}", f"Tensor{optional}", "Tensor?", "Tensor?", "Tensor?"
    return ", ".join(f"{kind} {prefix}_{name}" for kind, name in zip(kinds, Layer._fields, strict=True))


def _op(x: Tensor, x_scale: Tensor | None, *flat: Any) -> Tensor:
    gate, up, down = Layer(*flat[:6]), Layer(*flat[6:12]), Layer(*flat[12:])
    return _gated_mlp(x, x_scale, gate, None if up.handle is None else up, down)


# Saved programs name the op, so its name and arguments must not change.
gated_mlp_op = custom_op(
    "gated_mlp",
    f"(Tensor x, Tensor? x_scale, {_layer_schema('gate')}, {_layer_schema('up', '?')}, "
    f"{_layer_schema('down')}) -> Tensor",
)(_op)
gated_mlp_op.register_fake(lambda x, x_scale, *flat: layers.fake_output(x, flat[12]))

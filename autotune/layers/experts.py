"""The layer of routed experts that runs the tuned choice for each M."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from autotune._choice import Choice
from autotune._errors import InputError
from autotune._resolve.dispatch_table import make_experts_problem
from autotune.layers import stacks
from autotune.layers.callers import is_called_from, is_for_safetensors, is_saving_checkpoint
from autotune.layers.fp8_tensor import Fp8Tensor, quantized
from autotune.layers.rounding import finish_writes
from autotune.layers.stacks import StackPolicy
from autotune.runtime import experts as runtime
from autotune.runtime.handle import DTYPES
from autotune.runtime.linear import needs_gradient
from autotune.runtime.producers import not_a_tensor
from autotune_kernels import experts_reference as reference
from autotune_kernels.experts_problem import ExpertsProblem
from autotune_kernels.experts_reference import ExpertWeights

# These place and offload tensors by the names of the parameters.
_OFFLOADERS = ("accelerate.big_modeling", "accelerate.utils.modeling")


class Experts(nn.Module):
    """Inference-only SwiGLU experts, from the router's choices to the summed output.

    Build it with `from_weights` or `from_fp8`. `gate_up_proj` and `down_proj` read as 16-bit tensors, and
    hold only the copies that the choices use.
    """

    _policy: StackPolicy
    _names: tuple[str, ...] = ("gate_up_proj", "down_proj")
    _drop_in = False
    """Whether `state_dict` gives the parameters as they are. Safetensors cannot store those in FP8."""
    _is_hf_initialized = True  # or transformers would give it random values inside a model that it builds

    @classmethod
    def from_weights(
        cls,
        gate_up: Tensor,
        down: Tensor,
        *,
        top_k: int,
        recipe: str = "rowwise",
        fallback: bool = True,
    ) -> Self:
        """From 16-bit `gate_up[E, 2 * W, H]`, with the gate's rows first, and `down[E, H, W]`.

        `top_k` is the number of experts that a token picks. `fallback` is as for `Linear`.
        """
        problem = _problem_of(gate_up, down, top_k, recipe)
        if down.dtype not in DTYPES:
            raise InputError(f"from_weights takes bfloat16 or float16 weights, not {down.dtype}")
        return cls()._fill(StackPolicy(problem, fallback), gate_up.detach(), down.detach())

    @classmethod
    def from_fp8(
        cls,
        gate_up: Tensor,
        down: Tensor,
        gate_up_scale: Tensor,
        down_scale: Tensor,
        *,
        top_k: int,
        dtype: torch.dtype = torch.bfloat16,
    ) -> Self:
        """From E4M3 values of those shapes, which it shares and runs at every M. `dtype` is the input's.

        The scales multiply the values. Their shape tells the recipe: one for each row, or each 128x128 block.
        """
        if dtype not in DTYPES:
            raise InputError(f"experts work in bfloat16 or float16, not {dtype}")
        pair = (
            stacks.from_stored("gate_up", gate_up, gate_up_scale, dtype),
            stacks.from_stored("down", down, down_scale, dtype),
        )
        if (recipe := pair[0].encoding.recipe) != pair[1].encoding.recipe:
            raise InputError("gate_up_scale and down_scale must both be for rows, or both for blocks")
        return cls()._fill(StackPolicy(_problem_of(*pair, top_k, recipe), fallback=False), *pair)

    def _fill(self, policy: StackPolicy, *pair: Tensor) -> Self:
        self._policy = policy
        for name, stack in zip(self._names, pair, strict=True):
            self._parameters[name] = policy.hold(stack)
        return self

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """`y[..., H]` from `x[..., H]`, and the router's `ids` and `weights[..., top_k]`.

        An id that names no expert, such as -1, adds nothing.
        """
        if not isinstance(x, Tensor):
            raise not_a_tensor("x", x)
        if x.is_meta:
            return torch.empty_like(x)
        pair = self._stacks()
        dtype = pair[1].dtype
        if autocast := torch.is_autocast_enabled(x.device.type):
            x = x.to(dtype := torch.get_autocast_dtype(x.device.type))
        if x.dtype is not dtype:
            raise InputError(f"these experts take {dtype}, not {x.dtype}")
        if needs_gradient(pair[0]) or needs_gradient(pair[1]):  # such as with an adapter's change added
            return _differentiable(x, ids, weights, *pair)
        held = stacks.for_runtime(*pair, dtype if autocast else None)
        return runtime.routed_experts(x, ids, weights, *held)

    def choice(self, m: int) -> Choice:
        """What runs for `m` tokens."""
        return self._policy.choice(m, self._stacks()[1])

    def warm_up(self, ids: torch.dtype = torch.int64, weights: torch.dtype = torch.float32) -> None:
        """Compiles every kernel that the layer can run, for a router that gives these types."""
        pair, problem = self._stacks(), self._policy.problem
        held = stacks.for_runtime(*pair)
        runtime.warm_up(problem.top_k, *held, dtype=pair[1].dtype, id_dtype=ids, weight_dtype=weights)

    def _stacks(self) -> tuple[Tensor, Tensor]:
        """They are read at each call, since other code may move, replace or parametrize them."""
        return getattr(self, self._names[0]), getattr(self, self._names[1])

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self._names or name not in self._parameters:
            super().__setattr__(name, value)
            return
        if not isinstance(value, Tensor):
            raise not_a_tensor(name, value)
        if value.shape != (shape := getattr(self, name).shape):
            raise InputError(f"{name} must be {list(shape)}, not {list(value.shape)}")
        self._check_dtype(value.dtype)
        self._parameters[name] = self._policy.hold(value.detach())

    def _check_dtype(self, dtype: torch.dtype) -> None:
        if dtype not in DTYPES:
            raise InputError(f"autotune.Experts works in bfloat16 or float16, not {dtype}")

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        own = {name: stack for name in self._names if (stack := self._parameters.get(name)) is not None}
        for name, stack in own.items():
            target = fn(torch.empty(0, dtype=stack.dtype, device=stack.device))
            self._check_dtype(target.dtype)
            moved = stacks.moved(stack, fn, target.dtype)
            is_same = (target.dtype, target.device) == (stack.dtype, stack.device)
            self._parameters[name] = moved if is_same else self._policy.hold(moved)
            finish_writes(target.device)
        for child in self.children() if recurse else ():
            child._apply(fn)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for key in (prefix + name for name in self._names):
            if keep_vars or not isinstance(stack := destination.get(key), Fp8Tensor):
                continue
            if is_saving_checkpoint():  # a loader that knows nothing of FP8 would leave them random
                destination[key] = stack.dequantize().cpu()
            elif is_for_safetensors() or not (self._drop_in or is_called_from(*_OFFLOADERS)):
                stacks.split_state(destination, key)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *args: Any
    ) -> None:
        """The weights are written in place, so that graphs which were captured before see them."""
        pair = self._stacks()
        for key, own in zip((prefix + name for name in self._names), pair, strict=True):
            stacks.join_state(state_dict, key, own.dtype)
            if isinstance(own, Fp8Tensor) and not own.is_meta and _is_plain(state_dict.get(key), own.shape):
                given = state_dict[key].detach().to(own.device, own.dtype)
                state_dict[key] = quantized(given, own.encoding.recipe, keep=True)
        super()._load_from_state_dict(state_dict, prefix, metadata, *args)
        finish_writes(pair[1].device)

    def extra_repr(self) -> str:
        problem, down = self._policy.problem, self._stacks()[1]
        held = zip(("fp8", str(down.dtype).removeprefix("torch.")), stacks.copies(down), strict=True)
        weights = "+".join(name for name, copy in held if copy is not None)
        sizes = ", ".join(f"{n}={getattr(problem, n)}" for n in ("experts", "top_k", "hidden", "width"))
        return f"{sizes}, recipe={problem.recipe}, weights={weights}"


def _problem_of(gate_up: Tensor, down: Tensor, top_k: int, recipe: str) -> ExpertsProblem:
    for name, value in (("gate_up", gate_up), ("down", down)):
        if not isinstance(value, Tensor):
            raise not_a_tensor(name, value)
    if not stacks.is_pair(gate_up.shape, down.shape):
        raise InputError(
            "gate_up must be [experts, 2 * width, hidden] and down [experts, hidden, width], "
            f"not {list(gate_up.shape)} and {list(down.shape)}"
        )
    if (gate_up.dtype, gate_up.device) != (down.dtype, down.device):
        raise InputError(
            f"gate_up is {gate_up.dtype} on {gate_up.device}, and down is {down.dtype} on {down.device}"
        )
    count, hidden, width = down.shape
    return make_experts_problem(count, top_k, hidden, width, recipe)


def _is_plain(value: object, shape: torch.Size) -> bool:
    return isinstance(value, Tensor) and not isinstance(value, Fp8Tensor) and value.shape == shape


def _differentiable(x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    rows, ids, weights = (tensor.reshape(-1, tensor.shape[-1]) for tensor in (x, ids, weights))
    y = reference.routed_experts(
        rows, reference.local_ids(ids, len(down)), weights, ExpertWeights(gate_up, down)
    )
    return y.to(x.dtype).view(x.shape)

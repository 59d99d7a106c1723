"""Notices a write to a 16-bit weight, so that the FP8 copy beside it can be renewed."""

from __future__ import annotations

from contextlib import suppress
from typing import Self

import torch
from torch import Tensor, nn

from autotune_kernels.internals import write_count


class WriteWatch:
    """Reads none of the weight's values.

    Torch's version counter shows a write in place. It is read from a plain alias, which is quicker. The
    weight has a new `__dict__` after `weight.data = other`, and after `torch.utils.swap_tensors`.
    """

    __slots__ = ("_alias", "_attributes", "_weight", "_writes", "transposed")

    def __init__(self, weight: WatchedParameter) -> None:
        with torch.inference_mode(False):
            self._weight, self._alias, self._attributes = weight, weight.data, weight.__dict__
            self.transposed: Tensor | None = self._alias.t()
        self._writes = write_count(self._alias)

    def differs(self, weight: Tensor | None) -> bool:
        return (
            weight is not self._weight
            or write_count(self._alias) != self._writes
            or weight.__dict__ is not self._attributes
        )


class AbsenceWatch:
    """For a layer with no 16-bit weight. `functional_call` puts one among its parameters without asking."""

    transposed: Tensor | None = None

    def differs(self, weight: Tensor | None) -> bool:
        return weight is not None


class WatchedParameter(nn.Parameter):
    """Its `.data` shares its version counter, so a write such as peft's `weight.data += delta` counts."""

    def __new__(cls, data: Tensor, requires_grad: bool = False) -> Self:
        return super().__new__(cls, Tensor.detach(data), requires_grad)

    def detach(self) -> Tensor:
        """`nn.Parameter(weight)` demands that this keeps the class."""
        return WatchedParameter(self)

    @property
    def data(self) -> Tensor:
        return Tensor.detach(self)

    @data.setter
    def data(self, new: Tensor) -> None:
        Tensor.data.__set__(self, new)  # type: ignore[attr-defined]
        self.__dict__ = dict(self.__dict__)


def watchable(weight: nn.Parameter) -> WatchedParameter:
    """A parameter on the weight's memory whose writes are counted, even if it was made in inference mode."""
    with suppress(RuntimeError):  # it has no counter
        if write_count(weight) >= 0 and not weight.is_inference():
            if isinstance(weight, WatchedParameter):
                return weight
            with torch.inference_mode(False):
                return WatchedParameter(weight, weight.requires_grad)
    with torch.inference_mode(False):
        alias = torch.empty(0, dtype=weight.dtype, device=weight.device)
        alias.set_(weight.untyped_storage(), weight.storage_offset(), weight.shape, weight.stride())
        return WatchedParameter(alias, requires_grad=False)

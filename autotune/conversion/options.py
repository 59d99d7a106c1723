"""The arguments of `convert`, `load` and `QuantizationConfig`, checked before anything is changed."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any

from torch import nn

from autotune._errors import InputError
from autotune._resolve.dispatch_table import MODES
from autotune.conversion.plan import DEFAULT_MEMORY_BUDGET
from autotune.conversion.usage import Usage
from autotune.models.roles import role


@dataclass(frozen=True)
class Options:
    """How layers are built. None leaves a setting to the checkpoint, or to its default."""

    precise: bool | None
    mode: str | None
    invariant: bool | None
    memory_budget: float | None
    warm_up: bool
    drop_in: bool
    usage: Usage

    def __post_init__(self) -> None:
        if self.mode not in (None, *MODES):
            raise InputError(f"mode must be 'graph', 'eager' or None, not {self.mode!r}")
        _check_share("memory_budget", self.memory_budget, "the layers' BF16 size, such as 0.6")

    @property
    def bytes_per_weight(self) -> float:
        """The most that the FP8 layers can take on average, second copies included."""
        return min(
            max(2 * (DEFAULT_MEMORY_BUDGET if self.memory_budget is None else self.memory_budget), 1), 3
        )


@dataclass(frozen=True)
class Selection:
    """Which layers `convert` takes."""

    filter: Callable[[str, nn.Linear], bool] | None
    include: Collection[str]
    samples: object
    max_error: float | None

    def __post_init__(self) -> None:
        if self.filter is not None and not callable(self.filter):
            raise InputError(f"filter must be a function of a layer's name and the layer: {self.filter!r}")
        roles = [self.include] if isinstance(self.include, str) else self.include
        if not isinstance(roles, Collection) or any(kind not in ("head", "router") for kind in roles):
            raise InputError(f"include takes a list of 'head' and 'router', not {self.include!r}")
        _check_share("max_error", self.max_error, "a layer's output, such as 0.05")
        if self.max_error is not None and self.samples is None:
            raise InputError("max_error needs samples: inputs of the model to measure the error on")

    def why_not(
        self, model: nn.Module, paths: Iterable[str], linear: Any, by_role: bool = True
    ) -> str | None:
        for path in paths:
            if by_role and (kind := role(model, path)) and kind not in self.include:
                return f"a {kind}, where rounding changes what is picked"
            if self.filter is not None and not self.filter(path, linear):
                return "the filter left it out"
        return None


def _check_share(name: str, value: object, whole: str) -> None:
    if value is not None and (isinstance(value, bool) or not (isinstance(value, int | float) and value >= 0)):
        raise InputError(f"{name} is a share of {whole}, not {value!r}")

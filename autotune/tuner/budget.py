"""How long a run may take."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Callable

from autotune._errors import InputError

_NUMBER = r"([0-9]+(?:\.[0-9]+)?)"
_DURATION = re.compile(rf"(?:{_NUMBER} ?h ?)?(?:{_NUMBER} ?m(?:in)? ?)?(?:{_NUMBER} ?s)?|{_NUMBER}")
_MAX_S = 30 * 24 * 3600
# Searches end early by this share of the budget, up to this long, to leave time to compare their leaders.
_RESERVED_SHARE = 0.1
_RESERVED_S = 30
# A GPU that is busy or slow to start may hold up the others for this share of the budget, or this long.
_PATIENCE_SHARE = 0.1
_PATIENCE_S = 3


def seconds_of(budget: str | float) -> float:
    """A number of seconds, or text such as 90s, 5m or 1h30m."""
    seconds = math.nan
    if isinstance(budget, str):
        if found := _DURATION.fullmatch(budget.strip().lower()):
            parts = zip(found.groups("0"), (3600, 60, 1, 1), strict=True)
            seconds = sum(float(number) * unit for number, unit in parts)
    elif isinstance(budget, int | float) and not isinstance(budget, bool):
        seconds = budget
    if not 0 < seconds <= _MAX_S:
        raise InputError(f"a budget must be a time such as 90s, 5m or 1h30m, up to 30 days; not {budget!r}")
    return float(seconds)


class Clock:
    """Starts when it is made. With no budget, it never runs out."""

    def __init__(self, budget_s: float | None = None, now: Callable[[], float] = time.monotonic) -> None:
        self.budget_s = budget_s
        self._now, self._started = now, now()

    @property
    def elapsed_s(self) -> float:
        return self._now() - self._started

    @property
    def patience_s(self) -> float | None:
        return None if self.budget_s is None else max(_PATIENCE_SHARE * self.budget_s, _PATIENCE_S)

    @property
    def is_up(self) -> bool:
        """Whether to start nothing new, and only to decide among what has been measured."""
        if self.budget_s is None:
            return False
        return self.elapsed_s >= self.budget_s - min(_RESERVED_SHARE * self.budget_s, _RESERVED_S)

    @property
    def is_over(self) -> bool:
        """Whether to abandon even that. Stopping the workers still takes a second or two."""
        return self.budget_s is not None and self.elapsed_s >= self.budget_s

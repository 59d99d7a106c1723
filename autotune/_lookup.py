"""The hot path of lookup: two steps in memory. Everything slow is imported on the first miss."""

from __future__ import annotations

import operator
from bisect import bisect_left
from collections.abc import Sequence
from typing import Literal

from autotune._choice import Choice
from autotune._errors import AutotuneError, InputError

# Upper edges of M, and one choice more than there are edges. None is an untuned range in strict mode.
_answers: dict[tuple[object, ...], tuple[Sequence[int], Sequence[Choice | None]]] = {}


def lookup(
    m: int,
    n: int,
    k: int,
    *,
    gpu: str | None = None,
    recipe: str = "rowwise",
    precise: bool = False,
    static: bool = False,
    mode: Literal["graph", "eager"] = "graph",
    fallback: bool = True,
) -> Choice:
    """The best known way to run an `n` x `k` layer on `m` tokens. It never tunes or opens a CUDA context.

    `gpu` is a short name ("h100") or a full one, and defaults to this process's GPU. With `fallback=False`
    the answer is the best FP8 choice even where BF16 is faster.
    """
    key = n, k, gpu, recipe, precise, static, mode, fallback
    edges, choices = _answers.get(key) or _answer(*key)
    if m < 0:
        raise InputError(f"M cannot be negative: {m}")
    choice = choices[bisect_left(edges, m)]
    if choice is None:
        raise AutotuneError(f"AUTOTUNE_STRICT is set, and {n}x{k} is not tuned at M={m} for {mode} mode")
    return choice


def _answer(
    n: int, k: int, gpu: str | None, recipe: str, precise: bool, static: bool, mode: str, fallback: bool
) -> tuple[Sequence[int], Sequence[Choice | None]]:
    from autotune._resolve import dispatch_table, gpus, sources

    try:
        n, k = operator.index(n), operator.index(k)  # They may be NumPy's integers.
    except TypeError:
        raise InputError(f"N and K must be whole numbers, not {n!r} and {k!r}") from None
    problem = dispatch_table.make_problem(n, k, recipe, precise, static)
    device = gpus.current_device() if gpu is None else sources.sources().device_named(gpu)
    edges, entries = dispatch_table.dispatch_table(problem, device, mode, fallback)
    answer = edges, [entry.choice if entry.allowed else None for entry in entries]
    # Among unlike GPUs, "this process's GPU" can change from one call to the next.
    if gpu is not None or gpus.all_alike():
        _answers[n, k, gpu, recipe, precise, static, mode, fallback] = answer
    return answer


def reload() -> None:
    """Reads the environment, the table and the database again. Layers already built keep their choices."""
    from autotune._resolve import dispatch_table, gpus, sources

    gpus.visible_devices.cache_clear()
    sources.sources.cache_clear()
    dispatch_table.dispatch_table.cache_clear()
    _answers.clear()

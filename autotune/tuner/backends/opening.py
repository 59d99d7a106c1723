"""Opens the GPUs that a run was asked to use."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, as_completed, wait
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from importlib.util import find_spec

from autotune._errors import AutotuneError, AutotuneWarning, InputError
from autotune._resolve.gpus import visible_devices
from autotune.tuner.backends.base import BenchmarkBackend, NoGpu
from autotune.tuner.backends.local import LocalBackend
from autotune.tuner.backends.replay import ReplayBackend
from autotune.tuner.task import TuningTask
from autotune_kernels.operations.spec import AnyProblem


@contextmanager
def open_backends(
    tasks: Collection[TuningTask],
    replay: str | None,
    gpus: str | Iterable[int] | None,
    ray: str | None,
    patience_s: float | None = None,
) -> Iterator[Sequence[BenchmarkBackend]]:
    """Each is ready for every operation among the tasks."""
    if ray is not None and gpus not in (None, "all"):
        raise InputError("a run on a Ray cluster takes all its free GPUs, so they cannot be named")
    if replay is not None:
        if ray is None and gpus is not None:
            raise InputError("a replay uses no GPU, so none can be named")
        recording = ReplayBackend.shipped(replay)
        for problem, bucket in tasks:
            recording.require(problem, bucket.m)
    prepared = partial(_prepared, {task.problem.operation: task.problem for task in tasks}.values())
    with ExitStack() as stack:
        openers: Mapping[str, Callable[[], BenchmarkBackend]]
        if ray is not None:
            if find_spec("ray") is None:
                raise AutotuneError('Ray is not installed; in the checkout, run: pip install ".[ray]"')
            from autotune.tuner.backends.cluster import cluster

            openers = stack.enter_context(cluster(ray, replay))
        elif replay is not None:
            yield [recording]
            return
        elif gpus is None:
            yield [stack.enter_context(closing(prepared(LocalBackend)))]
            return
        else:
            entries = _entries(gpus)
            openers = {f"GPU {gpu}": partial(LocalBackend, gpu=gpu, sharers=len(entries)) for gpu in entries}
        yield open_all(
            {name: partial(prepared, opener) for name, opener in openers.items()}, stack, patience_s
        )


def _prepared(problems: Iterable[AnyProblem], opener: Callable[[], BenchmarkBackend]) -> BenchmarkBackend:
    with ExitStack() as unless_ready:
        backend = unless_ready.enter_context(closing(opener()))
        for problem in problems:
            backend.prepare(problem)
        unless_ready.pop_all()
    return backend


def open_all(
    openers: Mapping[str, Callable[[], BenchmarkBackend]], stack: ExitStack, patience_s: float | None = None
) -> list[BenchmarkBackend]:
    """Opens them side by side, each to be closed by `stack`. One that cannot be used costs only a warning.

    Once one is open, the others have `patience_s` more.
    """
    backends, failures = [], {}
    opening = {name: _start(opener) for name, opener in openers.items()}
    for job in opening.values():
        # A callback, so that after Ctrl-C one that is still opening is closed when it has.
        stack.callback(job.add_done_callback, _close_opened)
    next((job for job in as_completed(opening.values()) if job.exception() is None), None)
    late = wait(opening.values(), patience_s).not_done
    for name, job in opening.items():
        if job in late:
            job.add_done_callback(_close_opened)
            failures[name] = AutotuneError("it was not free and ready in time for the budget")
            continue
        try:
            backends.append(job.result())
        except AutotuneError as error:
            failures[name] = error
    if not backends:
        raise next(iter(failures.values()))
    for name, failure in failures.items():
        warnings.warn(f"going on without {name}: {failure}", AutotuneWarning, stacklevel=1)
    return backends


def _start(opener: Callable[[], BenchmarkBackend]) -> Future[BenchmarkBackend]:
    """Not in an executor, whose threads Python waits for at exit: that would hold up Ctrl-C."""
    job: Future[BenchmarkBackend] = Future()

    def work() -> None:
        try:
            job.set_result(opener())
        except BaseException as error:
            job.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return job


def _close_opened(job: Future[BenchmarkBackend]) -> None:
    if job.exception() is None:
        job.result().close()


def _entries(gpus: str | Iterable[int]) -> list[str]:
    """The GPUs, numbered as torch numbers the visible ones, as entries for CUDA_VISIBLE_DEVICES."""
    count = len(visible_devices())
    indexes = list(range(count)) if gpus == "all" else _indexes(gpus)
    if not count:
        raise NoGpu
    if indexes[-1] >= count:
        raise InputError(f"there is no GPU {indexes[-1]}: the visible ones are 0 to {count - 1}")
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [listed.split(",")[index].strip() if listed else str(index) for index in indexes]


def _indexes(gpus: object) -> list[int]:
    named = list(gpus) if isinstance(gpus, Iterable) else []
    if not named or any(type(index) is not int or index < 0 for index in named):
        raise InputError(f"gpus must be 'all' or a list of numbers from 0 up, not {gpus!r}")
    return sorted(set(named))

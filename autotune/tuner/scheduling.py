"""Which tasks a run tunes, how deeply, in what order, and on which GPU."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from autotune._errors import AutotuneError
from autotune._resolve.buckets import Bucket, buckets, standard_bucket
from autotune.tuner.backends.base import BenchmarkBackend
from autotune.tuner.task import BATCH, TuningTask
from autotune_db.records import triton_minor
from autotune_kernels.device import Device
from autotune_kernels.operations import operation_of
from autotune_kernels.operations.spec import AnyProblem

TRIALS = 40
# More than any task has, so that a budget ends the search unless the space does.
_MOST_TRIALS = TRIALS << 8

Weights = Mapping[TuningTask, float]
"""The time that the model is expected to spend in each task, in any one unit."""


class Job(NamedTuple):
    task: TuningTask
    trials: int
    may_shorten: bool = False
    """Whether fewer trials will do if the task has a shipped winner to start from."""


def problem_weights(problem: AnyProblem, count: int, ms: Iterable[int] | None) -> Weights:
    """With nothing known of the traffic, each bucket is taken to serve as many tokens as any other."""
    return {TuningTask(problem, b): count * _rough_us(problem, b.m) / b.m for b in buckets(ms)}


def traffic_weights(problem: AnyProblem, calls: Mapping[int, int]) -> Weights:
    """The usual bucket of each M that ran. An M with most of its bucket's calls ends a bucket of its own."""
    totals: Counter[Bucket] = Counter()
    for m, count in calls.items():
        totals[standard_bucket(m)] += count
    exact = [m for m, count in calls.items() if 2 * count > totals[standard_bucket(m)]]
    # In this order, the first that covers M is the narrowest, which is the one that lookup takes.
    wanted = sorted({*totals, *(buckets(exact) if exact else ())}, key=lambda b: b.precedence)
    weights = {TuningTask(problem, bucket): 0.0 for bucket in sorted(wanted, key=lambda bucket: bucket.m)}
    for m, count in calls.items():
        weights[TuningTask(problem, next(b for b in wanted if b.covers(m)))] += count * _rough_us(problem, m)
    return weights


def by_problem(tasks: Iterable[TuningTask], trials: int | None) -> list[Job]:
    """The order that finishes soonest. A problem's buckets follow each other, so that each seeds the next.

    A small M keeps the compilers busy and a large one the GPU, so every second problem starts from its top.
    """
    # The largest first: it takes longest, and should not be left to finish alone.
    jobs: dict[AnyProblem, list[Job]] = defaultdict(list)
    for task in sorted(tasks, key=lambda task: -task.operation.cost(task.problem).weight_bytes):
        jobs[task.problem].append(Job(task, trials or TRIALS))
    return [job for i, own in enumerate(jobs.values()) for job in (reversed(own) if i % 2 else own)]


def heaviest_first(weights: Weights, trials: int | None) -> list[Job]:
    return [Job(task, trials or TRIALS) for task in sorted(weights, key=lambda task: -weights[task])]


def deepening(weights: Weights, trials: int | None) -> list[Job]:
    """For a run that may be stopped anywhere: one batch for every task, then the usual search, then more."""
    most = trials or _MOST_TRIALS
    depths = sorted({min(depth, most) for depth in (BATCH, *(TRIALS << i for i in range(9)), most)})
    jobs = [Job(task, depth) for depth in depths for task in weights]

    def place(job: Job) -> tuple[int, bool, float]:
        # A layer's own winner serves its fusions too, so every layer gets one before any of those does.
        can_wait = job.trials == depths[0] and job.task.operation.follows_producer
        # Past the usual search each doubling finds much less, so only a far heavier task goes out of turn.
        return min(job.trials, TRIALS + 1), can_wait, -weights[job.task] / job.trials**3

    return sorted(jobs, key=place)


def _rough_us(problem: AnyProblem, m: int) -> float:
    """A launch, and the longer of reading the weight and multiplying by it on an H100. Only for ordering."""
    weight_bytes, products_per_token = operation_of(problem).cost(problem)
    return 3 + max(weight_bytes / 2.8e6, 2 * m * products_per_token / 1.2e9)


class DevicePool:
    """The GPUs of one kind. A winner holds only for the kind that timed it, so each pool does every job.

    Used from one thread.
    """

    def __init__(
        self, backends: Sequence[BenchmarkBackend], jobs: Sequence[Job], in_order: bool = False
    ) -> None:
        """With `in_order`, a job never waits for another bucket of its problem, so none is overtaken."""
        self._in_order = in_order
        self.backends = tuple(backends)
        self.device = backends[0].device
        self.waiting = list(jobs)
        self._running: dict[BenchmarkBackend, list[TuningTask]] = {backend: [] for backend in backends}
        self._home: dict[AnyProblem, BenchmarkBackend] = {}

    @property
    def alive(self) -> list[BenchmarkBackend]:
        return list(self._running)

    def assign(self) -> Iterator[tuple[BenchmarkBackend, Job]]:
        """Hands out jobs, in their order, until no backend has room for one."""
        while found := self._next():
            backend, job = found
            self.waiting.remove(job)
            self._running[backend].append(job.task)
            self._home[job.task.problem] = backend
            yield found

    def finish(self, backend: BenchmarkBackend, job: Job) -> None:
        if backend in self._running:
            self._running[backend].remove(job.task)

    def lose(self, backend: BenchmarkBackend, job: Job) -> bool:
        """The job is the next to be done, elsewhere. True the first time for this backend."""
        self.waiting.insert(0, job)
        return self._running.pop(backend, None) is not None

    def drop(self, task: TuningTask) -> None:
        self.waiting = [job for job in self.waiting if job.task != task]

    def _next(self) -> tuple[BenchmarkBackend, Job] | None:
        free = [backend for backend, tasks in self._running.items() if len(tasks) < backend.concurrency]
        if not free:
            return None
        tasks = {task for running in self._running.values() for task in running}
        ready = [job for job in self.waiting if not any(_overlap(job.task, task) for task in tasks)]
        # A problem's buckets go one at a time, to seed each other, while other problems can fill the room.
        busy = set() if self._in_order else {task.problem for task in tasks}
        job = next((job for job in ready if job.task.problem not in busy), None) or _beside(tasks, ready)
        if job is None:
            return None
        # Where the problem ran last, its weights are still on the GPU and its kernels compiled.
        home = self._home.get(job.task.problem)
        return min(free, key=lambda backend: (len(self._running[backend]), backend is not home)), job


def _overlap(one: TuningTask, other: TuningTask) -> bool:
    """A bucket's job also tunes its halves, so it could do the other's work."""
    return one.bucket.overlaps(other.bucket) and one.problem == other.problem


def _beside(running: Collection[TuningTask], ready: Sequence[Job]) -> Job | None:
    """A further bucket of the problem that has most left to do. Every problem in `ready` is running.

    It is the farthest from those that run, so that each bucket between them finds a winner near it.
    """
    left = Counter(job.task.problem for job in ready)

    def urgency(job: Job) -> tuple[float, float]:
        problem, bucket = job.task
        gaps = [abs(math.log2(bucket.m / other.bucket.m)) for other in running if other.problem == problem]
        return left[problem] / len(gaps), min(gaps)

    return max(ready, key=urgency, default=None)


def device_pools(
    backends: Sequence[BenchmarkBackend], jobs: Sequence[Job], in_order: bool = False
) -> list[DevicePool]:
    kinds: dict[Device, list[BenchmarkBackend]] = defaultdict(list)
    for backend in backends:
        kinds[backend.device].append(backend)
    for device, alike in kinds.items():
        versions = {triton_minor(backend.provenance.triton): backend.name for backend in alike}
        if len(versions) > 1:
            found = " and ".join(f"{version} for {name}" for version, name in versions.items())
            raise AutotuneError(f"every {device.name} must have the same Triton, but it is {found}")
    return [DevicePool(alike, jobs, in_order) for alike in kinds.values()]

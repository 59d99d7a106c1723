"""The real bench, for an engine's kernel."""

from __future__ import annotations

import math
from concurrent.futures import Future

from autotune._errors import AutotuneError
from autotune.engines.tables.families import engine_space
from autotune.engines.tables.installed import Installed
from autotune.tuner.backends.base import Outcome
from autotune.tuner.backends.local import NO_GPU, LocalBackend
from autotune.tuner.worker.process import WorkerLost
from autotune_db.records import Mode
from autotune_kernels.config import Config
from autotune_kernels.problem import Problem

_IMPORT_TIMEOUT_S = 300


def compile_key(problem: Problem, m: int, config: Config) -> object:
    """Launches with the same key run the same binaries.

    The engines let Triton specialize on every size and stride: on its being 1, or a multiple of 16. Their
    launchers switch to 64-bit offsets for huge tensors, and split-K's reduction has M * N compiled in.
    """
    n, k, split = problem.n, problem.k, config.params.get("split_k", 1)
    huge = tuple((size >= 2**31, size > 2**31) for size in (m * k, n * k, m * n * split))
    return config, k, n == 1, math.gcd(n, 16), m == 1, m % 16 == 0, huge, m * n if split > 1 else None


class EngineBench(LocalBackend):
    # A table has one row for graphs and eager calls alike, and decoding runs in graphs.
    modes: tuple[Mode, ...] = ("graph",)
    concurrency = 5
    compiler = "autotune.tuner.engine.compiler:EngineCompiler"

    def __init__(
        self,
        source: Installed,
        stopwatch: str = "autotune.tuner.engine.stopwatch:EngineStopwatch",
        *,
        gpu: str | None = None,
        sharers: int = 1,
    ) -> None:
        self._family, self._hash = source.family, source.kernel_hash()
        try:
            super().__init__(stopwatch, gpu=gpu, sharers=sharers)
        except AutotuneError as error:
            if str(error) != NO_GPU:
                raise
            raise AutotuneError(
                "no CUDA GPU found; an engine is tuned on the GPU that it serves on"
            ) from None
        try:
            self._stopwatch.call("rehearse", self._family.name, self.device, timeout_s=_IMPORT_TIMEOUT_S)
        except BaseException as error:
            self.close()
            if isinstance(error, WorkerLost):
                raise source.unsupported(f"its kernel cannot be launched ({error})") from None
            raise

    def kernel_hash(self, kernel: str) -> str:
        return self._hash

    def space(self, problem: Problem, m: int) -> list[Config]:
        return list(engine_space(self._family, problem, m, self.device))

    def _compiled(self, problem: Problem, m: int, config: Config) -> Future[Outcome | None]:
        return self._compiler.once(compile_key(problem, m, config), "compile_at", problem, m, config)

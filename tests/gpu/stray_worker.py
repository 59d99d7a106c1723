"""The real worker, but the `tiled` kernel is followed by a write far outside any allocation."""

import torch
import triton
import triton.language as tl

from autotune.tuner.worker.benchmark import BenchmarkWorker


@triton.jit
def stray(pointer, offset):
    tl.store(pointer + offset, 0.0)


class StrayWorker(BenchmarkWorker):
    def time(self, problem, m, mode, configs, rounds):
        outcomes = super().time(problem, m, mode, configs, rounds)
        if any(config.kernel == "tiled" for config in configs):
            stray[(1,)](torch.zeros(1, device="cuda"), 1 << 42)
            torch.cuda.synchronize()
        return outcomes

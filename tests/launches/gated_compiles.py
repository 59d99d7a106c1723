"""Prints the kernels that a gated MLP's harness compiles itself, after the compile pool has done its part."""

import sys
import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path

import torch
import triton

from autotune.runtime import dense_harness, gated_harness
from autotune.tuner.backends.compile_pool import CompilePool
from autotune_kernels.config import BF16
from autotune_kernels.legality import search_space
from autotune_kernels.operations.dense_check import random_rows
from autotune_kernels.operations.gated_mlp import GatedMlp
from launches.stand_in_driver import H100, StandInDriver


def binaries():
    return set(Path(triton.knobs.cache.dir).glob("*/*.cubin"))


def main(m):
    problem = GatedMlp(1024, 2048)
    each = {config.kernel: config for config in search_space(problem, m, H100)}
    configs = [each["swapped"], each["gated_gemv" if m == 1 else "gated_hopper"]]
    with closing(CompilePool(H100)) as pool:
        assert [pool.submit(problem, m, config).result() for config in (BF16, *configs)] == [None] * 3
    for module in (dense_harness, gated_harness):
        module.random_rows = partial(random_rows, device="cpu")
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        driver, before = StandInDriver(folder), binaries()
        harness = gated_harness.GatedHarness(problem, H100, 1)
        for config in configs:
            harness.call(config, m)(0)
            assert len(driver.take_launches()) >= 3
    print(*sorted(path.stem for path in binaries() - before))


if __name__ == "__main__":
    main(int(sys.argv[1]))

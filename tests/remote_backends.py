"""Replay backends for Ray's workers to run."""

import os
import signal
from itertools import count
from pathlib import Path

from autotune.tuner.backends.replay import ReplayBackend
from autotune_kernels.device import SHORT_NAMES


def replay(gpu="h100", killed_after=None, log=None):
    """Notes each measurement in `log`, and kills its own process once it has taken so many."""
    backend = ReplayBackend.shipped("h100")
    backend.device, measure, taken = SHORT_NAMES[gpu], backend.measure, count()

    def measure_or_die(problem, m, configs, should_stop=None):
        if next(taken) == killed_after:
            os.kill(os.getpid(), signal.SIGKILL)
        if log:
            with Path(log).open("a") as file:
                print(problem.n, file=file)
        return measure(problem, m, configs)

    backend.measure = measure_or_die
    return backend

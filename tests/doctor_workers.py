"""Stand-ins for what runs in the doctor's subprocesses. The variables FAKE_* say how they behave."""

import os
import signal

from autotune.tuner.backends.base import Outcome
from autotune_kernels.device import SHORT_NAMES, Device

GPUS = SHORT_NAMES | {"l40s": Device("NVIDIA L40S", 89, 142), "a100": Device("NVIDIA A100", 80, 108)}


class Compiler:
    def __init__(self, device):
        pass

    def compile(self, problem, m, config):
        if config.kernel == os.environ.get("FAKE_CRASH"):
            os.kill(os.getpid(), signal.SIGKILL)


class BenchmarkWorker:
    def __init__(self, problems_at_once):
        if os.environ.get("FAKE_GPU") == "broken":
            raise ImportError("libcudart.so is missing")

    def describe(self):
        return GPUS.get(os.environ.get("FAKE_GPU")), "2.11.0", "3.6.0", "580.1"

    def time(self, problem, m, mode, configs, rounds):
        wrong = os.environ.get("FAKE_WRONG")
        return {
            c: Outcome("wrong", detail="off by 9%") if c.kernel == wrong else Outcome("ok", 1.0)
            for c in configs
        }

"""Stand-ins for what runs in the tuner's subprocesses. A config's `stages` says how it misbehaves."""

import os
import select
import signal
import sys
import time
from pathlib import Path
from types import SimpleNamespace

from autotune.tuner.backends.base import Outcome
from autotune_kernels.config import BF16
from autotune_kernels.device import SHORT_NAMES, Device, device_of

SOUND, DIES, HANGS, RAISES = 3, 4, 5, 6
MI250_PROPERTIES = SimpleNamespace(
    name="AMD Instinct MI250X", major=9, minor=0, multi_processor_count=110, gcnArchName="gfx90a:sramecc+"
)


def misbehave(config):
    fault = config.params.get("stages")
    if fault == DIES:
        os.write(2, b"last words")
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == HANGS:
        time.sleep(600)
    if fault == RAISES:
        raise RuntimeError("an illegal memory access was encountered")


def await_text(path):
    """Returns once another process has written to the file."""
    deadline = time.monotonic() + 60
    while not (path.exists() and path.read_text()):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def note(*words):
    with Path(os.environ["AWAITED"]).open("a") as notes:
        print(*words, file=notes)


class BenchmarkWorker:
    def __init__(self, problems_at_once=1):
        pass

    def describe(self):
        return SHORT_NAMES["h100"], "2.11.0", "3.6.0", "580.1"

    def processes(self):
        return os.getpid(), []

    def check_setup(self, problem, device):
        return None

    def pid(self):
        return os.getpid()

    def time(self, problem, m, mode, configs, rounds):
        for config in configs:
            misbehave(config)
        return dict.fromkeys(configs, Outcome("ok", 10.0))


class EchoWorker:
    def echo(self, config):
        misbehave(config)
        return config

    def sees_next_request(self, started):
        Path(started).write_text("started")
        return bool(select.select([int(sys.argv[-1])], [], [], 30)[0])


class NotingWorker(BenchmarkWorker):
    """Writes down the kernels that it times."""

    def time(self, problem, m, mode, configs, rounds):
        note(*(config.kernel for config in configs))
        return super().time(problem, m, mode, configs, rounds)


class SoundCompiler:
    def __init__(self, device):
        pass

    def compile(self, problem, m, config):
        return None


class Compiler(SoundCompiler):
    def compile(self, problem, m, config):
        misbehave(config)


class PinnedWorker(BenchmarkWorker):
    """Gives the GPU that it can see as its driver's version. GPU 1 is too old for FP8."""

    def describe(self):
        visible = os.environ["CUDA_VISIBLE_DEVICES"]
        return (
            Device("NVIDIA A100", 80, 108) if visible == "1" else SHORT_NAMES["h100"],
            "2.11",
            "3.6",
            visible,
        )


class WaitingWorker(BenchmarkWorker):
    def __init__(self, problems_at_once):
        await_text(Path(os.environ["AWAITED"]))


class WaitingCompiler(SoundCompiler):
    def compile(self, problem, m, config):
        await_text(Path(os.environ["AWAITED"]))


class DiesOnBaselineCompiler(SoundCompiler):
    def compile(self, problem, m, config):
        if config == BF16:
            os.kill(os.getpid(), signal.SIGKILL)


class SlowBaselineCompiler(SoundCompiler):
    """The baseline's job ends after the config's, and writes that down."""

    def compile(self, problem, m, config):
        compiled = Path(os.environ["AWAITED"] + ".compiled")
        if config != BF16:
            compiled.write_text("compiled")
            return
        await_text(compiled)
        time.sleep(1)
        note("shared")


class WaitingWorkerWithNoGpu(WaitingWorker):
    def describe(self):
        return None, "", "", ""


class AmdWorker(BenchmarkWorker):
    def describe(self):
        return device_of(MI250_PROPERTIES), "2.11", "3.6", "unknown"


class DyingWorker(BenchmarkWorker):
    """GPU 1 dies at the first config that it times. As with the real one, a new process still starts."""

    def __init__(self, problems_at_once):
        self.dead = Path(os.environ["DEAD_FLAG"] + os.environ["CUDA_VISIBLE_DEVICES"])

    def describe(self):
        return (None, "", "", "") if self.dead.exists() else super().describe()

    def time(self, problem, m, mode, configs, rounds):
        if os.environ["CUDA_VISIBLE_DEVICES"] == "1":
            self.dead.touch()
            raise RuntimeError("CUDA error: unspecified launch failure")
        return dict.fromkeys(configs, Outcome("ok", 10.0))


class KilledOnceCompiler(SoundCompiler):
    def compile(self, problem, m, config):
        if not (flag := Path(os.environ["DEAD_FLAG"])).exists():
            flag.touch()
            os.kill(os.getpid(), signal.SIGKILL)

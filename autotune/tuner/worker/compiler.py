"""Runs in a worker process: compiles configs into Triton's cache on disk, without opening the GPU."""

from __future__ import annotations

from signal import SIGKILL, SIGTERM
from subprocess import CalledProcessError

from autotune.tuner.backends.base import Outcome
from autotune.tuner.worker.process import describe
from autotune_kernels.config import Config
from autotune_kernels.device import Device
from autotune_kernels.internals import compile_only_for
from autotune_kernels.operations import harness_of
from autotune_kernels.operations.spec import AnyProblem


class Compiler:
    def __init__(self, device: Device) -> None:
        self._device = device
        compile_only_for(device)

    def compile(self, problem: AnyProblem, m: int, config: Config) -> Outcome | None:
        """None if it compiled."""
        try:
            harness_of(problem).compile(problem, m, config, self._device)
        except Exception as error:  # Triton's compiler raises errors of many kinds
            if _was_cut_short(error):
                raise  # the pool takes it for the loss of this process
            return _failure_of(error)
        return None


def _was_cut_short(error: BaseException | None) -> bool:
    """Whether memory ran out, or a program that Triton started was killed."""
    if isinstance(error, CalledProcessError):
        return -error.returncode in (SIGKILL, SIGTERM)
    if error is None or isinstance(error, MemoryError):
        return error is not None
    return _was_cut_short(error.__cause__ or error.__context__)


def _failure_of(error: BaseException) -> Outcome:
    """It is "unavailable" if the fault is the machine's, such as a full disk, and not the config's."""
    cause: BaseException | None = error
    while cause and not isinstance(cause, OSError):
        cause = cause.__cause__
    return Outcome("unavailable" if cause else "compile_error", detail=describe(error))

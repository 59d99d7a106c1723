"""The GPU, and which kernel families work on it. Torch and Triton load only in subprocesses."""

from __future__ import annotations

import os
import sys
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

from autotune._errors import AutotuneWarning
from autotune._resolve.gpus import visible_devices
from autotune.doctor.findings import Finding
from autotune.tuner.backends.base import BackendLost
from autotune.tuner.worker.process import Worker, WorkerLost
from autotune_kernels.config import Config
from autotune_kernels.device import SHORT_NAMES, Device
from autotune_kernels.experts_problem import EXPERT_RECIPES, ExpertsProblem
from autotune_kernels.families.gated import GATED
from autotune_kernels.families.spec import Family
from autotune_kernels.legality import why_illegal
from autotune_kernels.operations.gated_mlp import GATED_MLP, GatedMlp
from autotune_kernels.operations.spec import AnyProblem
from autotune_kernels.problem import RECIPES, Problem
from autotune_kernels.registry import EXPERT_FAMILIES, FAMILIES, is_ours, was_reported
from autotune_kernels.third_party import Registration

COMPILER = "autotune.tuner.worker.compiler:Compiler"
BENCHMARK_WORKER = "autotune.tuner.worker.benchmark:BenchmarkWorker"
TIMEOUT_S = 120

# Every built-in family runs on it. It tells which problem suits each, and is the target if there is no GPU.
_REFERENCE = SHORT_NAMES["h100"]
_SIDE = 2048


def check_gpu_and_kernels() -> tuple[Device | None, list[Finding]]:
    """The GPU that tuning would use, and the findings."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the kernel family", AutotuneWarning)  # it becomes a finding
        device, findings = _check_on_this_machine()
        return device, [*findings, *map(_registered, FAMILIES.registrations().values())]


def _registered(registration: Registration) -> Finding:
    """Another package's family. It comes after the trials, which may show up a fault."""
    registration.family()
    name, release, fault = registration.name, registration.release, registration.fault
    if fault is None:
        return Finding("kernels", "ok", f"{name} is registered by {release}")
    return Finding("kernels", "problem", f"{name} from {release} is broken: {fault}", _mend(registration))


def _mend(registration: Registration) -> str:
    return f"fix or upgrade the package, or remove it: pip uninstall {registration.distributions[-1]}"


def _check_on_this_machine() -> tuple[Device | None, list[Finding]]:
    if sys.platform != "linux":
        return None, [Finding("gpu", "note", "FP8 kernels need Linux; replay, lookup and reports work here")]
    with tempfile.TemporaryDirectory(prefix="fp8-autotune-", ignore_cleanup_errors=True) as scratch:
        # A cache of its own: a cached kernel would hide a broken compiler, and nothing is left behind.
        env = {"TRITON_CACHE_DIR": scratch, "TMPDIR": scratch, "CUDA_CACHE_DISABLE": "1"}
        with closing(Worker(BENCHMARK_WORKER, 1, env=env)) as benchmarker:
            listed = next(iter(visible_devices()), None)
            try:
                opened: Device | None = benchmarker.call("describe", timeout_s=TIMEOUT_S)[0]
            except (BackendLost, WorkerLost) as lost:
                message = f"torch and Triton do not start: {lost}"
                return listed, [Finding("gpu", "problem", message, _next_step(message))]
            device = opened or listed
            findings = list(_gpu(opened, listed))
            if device is None or device.has_fp8:
                with closing(Worker(COMPILER, device or _REFERENCE, env=env)) as compiler:
                    for family, problems in _families():
                        findings += _try(family, problems, device, compiler, benchmarker if opened else None)
    return device, findings


def _gpu(opened: Device | None, listed: Device | None) -> Iterator[Finding]:
    device = opened or listed
    if device is None:
        hidden = " (CUDA_VISIBLE_DEVICES is set)" if "CUDA_VISIBLE_DEVICES" in os.environ else ""
        message = f"no CUDA GPU found{hidden}; replay, lookup and reports work without one"
        yield Finding("gpu", "note", message, "if there should be one, see what nvidia-smi says")
        return
    major, minor = divmod(device.capability, 10)
    name = f"{device.name}, compute capability {major}.{minor}, {device.sm_count} SMs"
    if (count := len(visible_devices())) > 1:
        name += f" (the first of {count})"
    if opened is None:
        step = "install a CUDA build of torch that this driver supports, or update the driver"
        yield Finding("gpu", "problem", f"the driver lists {name}, but torch cannot use it", step)
    elif device.has_fp8:
        yield Finding("gpu", "ok", name)
    if not device.has_fp8:
        step = "for FP8, use a GPU of compute capability 8.9 or later"
        yield Finding("gpu", "note", f"{name} has no FP8 support, so every layer stays BF16", step)


def _families() -> Iterator[tuple[Family[Any], Sequence[AnyProblem]]]:
    """Each family, with problems of its operation to try it on."""
    layers = [Problem(_SIDE, _SIDE, recipe, precise) for recipe in RECIPES for precise in (False, True)]
    layers.append(Problem(_SIDE, _SIDE, "tensorwise", static=True))
    yield from ((family, layers) for family in FAMILIES.values())
    yield from ((GATED_MLP.families[name], list(map(GatedMlp.ending_in, layers))) for name in GATED)
    experts = [ExpertsProblem(8, 2, _SIDE, _SIDE // 4, recipe) for recipe in EXPERT_RECIPES]
    yield from ((family, experts) for family in EXPERT_FAMILIES.values())


def _trial(family: Family[Any], problems: Sequence[AnyProblem]) -> tuple[AnyProblem, int]:
    """A problem and an M that the family is meant for."""
    trials = [(problem, m) for problem in problems for m in (256, 16, 1)]
    for problem, m in trials:
        config = _config(family, problem, m, _REFERENCE)
        if not why_illegal(config, problem, _REFERENCE) and family.suits(
            config.params, problem, m, _REFERENCE
        ):
            return problem, m
    return trials[0]


def _config(family: Family[Any], problem: AnyProblem, m: int, device: Device) -> Config:
    """A gated family is never the default, so it has seeds but no guess of its own."""
    params = family.seeds(problem, m, device)[0] if family.name in GATED else family.guess(problem, m, device)
    return Config(family.name, params)


def _try(
    family: Family[Any],
    problems: Sequence[AnyProblem],
    device: Device | None,
    compiler: Worker,
    benchmarker: Worker | None,
) -> list[Finding]:
    """Nothing for a family that is broken, since `_registered` says so."""
    finding = _compile_and_run(family, problems, device, compiler, benchmarker)
    return [] if was_reported(family.name) else [finding]


def _compile_and_run(
    family: Family[Any],
    problems: Sequence[AnyProblem],
    device: Device | None,
    compiler: Worker,
    benchmarker: Worker | None,
) -> Finding:
    name, target = family.name, device or _REFERENCE
    problem, m = _trial(family, problems)
    config = _config(family, problem, m, target)
    if reason := why_illegal(config, problem, target):
        if why_illegal(_config(family, problem, m, _REFERENCE), problem, _REFERENCE):
            message = f"{name} was not tried: it refuses the {_SIDE}x{_SIDE} trial layer ({reason})"
            return Finding("kernels", "note", message)
        return Finding("kernels", "ok", f"{name} is not for this GPU: {reason}")
    try:
        failure = compiler.call("compile", problem, m, config, timeout_s=TIMEOUT_S)
        why = failure and failure.detail
    except (BackendLost, WorkerLost) as lost:
        why = str(lost)
    if why is not None:
        return Finding("kernels", "problem", f"{name} does not compile: {why}", _next_step(why, name))
    if benchmarker is None:
        return Finding("kernels", "ok", f"{name} compiles for {'this GPU' if device else 'an H100'}; not run")
    try:
        outcome = benchmarker.call("time", problem, m, "graph", [config], 1, timeout_s=TIMEOUT_S)[config]
        why = None if outcome.status == "ok" else f"{outcome.status}: {outcome.detail}"
    except (BackendLost, WorkerLost) as lost:
        why = str(lost)
    if why is None:
        return Finding("kernels", "ok", f"{name} compiles, runs and gives the right result")
    message = f"{name} compiles, but fails when it runs: {why}"
    return Finding("kernels", "problem", message, _next_step(why, name))


def _next_step(failure: str, family: str | None = None) -> str:
    if os.environ.get("TRITON_INTERPRET") == "1":
        return "unset TRITON_INTERPRET"
    if "out of memory" in failure or "out of GPU memory" in failure:
        return "free some GPU memory, and run this again"
    if "C compiler" in failure or "Python.h" in failure:
        return "install a C compiler and Python's headers, which Triton needs to launch a kernel"
    if family and not is_ours(family):
        return _mend(FAMILIES.registrations()[family])
    return "reinstall torch, which brings the Triton that it was built for"

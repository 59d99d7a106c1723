"""The installed versions and the AUTOTUNE_* variables."""

from __future__ import annotations

import difflib
import os
import platform
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, version

from autotune._resolve.gpus import driver_version
from autotune._resolve.records import installed_triton
from autotune._resolve.sources import is_set
from autotune.doctor.findings import Finding

_KNOWN = (
    "AUTOTUNE_DB",
    "AUTOTUNE_TABLE",
    "AUTOTUNE_DISABLE",
    "AUTOTUNE_STRICT",
    "AUTOTUNE_PLUGIN",
    "AUTOTUNE_FP8_HEAD",
)


def versions() -> dict[str, str | None]:
    """None for what is not installed."""
    driver = driver_version()
    return {
        "fp8-autotune": _version("fp8-autotune"),
        "python": platform.python_version(),
        "torch": _version("torch"),
        "triton": installed_triton(),
        "optuna": _version("optuna"),
        "driver": None if driver == "unknown" else driver,
    }


def _version(distribution: str) -> str | None:
    try:
        return version(distribution)
    except PackageNotFoundError:
        return None


def check_versions(found: dict[str, str | None]) -> Iterator[Finding]:
    yield Finding("versions", "ok", ", ".join(f"{name} {number}" for name, number in found.items() if number))
    for name in ("torch", "optuna", "triton") if platform.system() == "Linux" else ("torch", "optuna"):
        if found[name] is None:
            yield Finding("versions", "problem", f"{name} is not installed", f"pip install {name}")


def check_settings() -> Iterator[Finding]:
    """Prints no value: any of them may be a URL with a password."""
    names = sorted(name for name, value in os.environ.items() if name.startswith("AUTOTUNE_") and value)
    if not names:
        yield Finding("settings", "ok", "no AUTOTUNE_* variable is set")
    for name in names:
        if name not in _KNOWN:
            (meant,) = difflib.get_close_matches(name, _KNOWN, n=1, cutoff=0)
            yield Finding(
                "settings", "note", f"{name} is set, but nothing reads it", f"did you mean {meant}?"
            )
        elif name in ("AUTOTUNE_DB", "AUTOTUNE_TABLE"):
            yield Finding("settings", "ok", f"{name} is set")
        elif not is_set(name):
            yield Finding("settings", "ok", f"{name} is off")
        elif name == "AUTOTUNE_DISABLE":
            yield Finding("settings", "note", f"{name} is on: every choice is BF16", "unset it to use FP8")
        elif name == "AUTOTUNE_FP8_HEAD" and not is_set("AUTOTUNE_PLUGIN"):
            step = "set AUTOTUNE_PLUGIN=1 too"
            yield Finding("settings", "note", f"{name} is on, but only the plug-in reads it", step)
        elif name in ("AUTOTUNE_PLUGIN", "AUTOTUNE_FP8_HEAD"):
            yield Finding("settings", "ok", f"{name} is on")
        else:
            yield Finding("settings", "ok", f"{name} is on: an untuned shape is an error")

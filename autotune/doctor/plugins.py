"""Whether the plug-in will work with each engine that is installed."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Iterator
from importlib.metadata import entry_points
from typing import Literal

from autotune._resolve.sources import is_set
from autotune.doctor.findings import Finding
from autotune.engines.plugins.entry import ENGINES, SGLANG, SWITCH, Engine

_TIMEOUT_S = 180


def check_plugins() -> Iterator[Finding]:
    """A fault is a problem if the plug-in is switched on, and otherwise a note."""
    installed = {engine: release for engine in ENGINES if (release := engine.installed())}
    if is_set(SWITCH) and not installed:
        step = "install fp8-autotune into the engine's own environment"
        yield Finding("plug-in", "note", f"{SWITCH} is on, but no engine is installed here", step)
    for engine, release in installed.items():
        name = f"{engine.title} {release}"
        if fault := _fault(engine, release):
            reason, step = fault
            level: Literal["problem", "note"] = "problem" if is_set(SWITCH) else "note"
            yield Finding("plug-in", level, f"it will not work with {name}: {reason}", step)
        elif is_set(SWITCH):
            yield Finding("plug-in", "ok", f"it loads into {name}")
        else:
            yield Finding(
                "plug-in", "note", f"it loads into {name}, but is off", f"start the engine with {SWITCH}=1"
            )


def _fault(engine: Engine, release: str) -> tuple[str, str] | None:
    """The reason, and the next step."""
    if reason := engine.why_unknown(release):
        return reason, f"upgrade fp8-autotune, or install a release of {engine.title} that it knows"
    if not entry_points(group=engine.entry_points, name=engine.plugin_name):
        return "its entry point is not registered", "install fp8-autotune again with pip"
    if not _is_allowed(engine):
        step = f"add {engine.plugin_name} to {engine.allow_list}, with commas and no spaces between names"
        return f"{engine.allow_list} leaves it out", step
    if reason := _why_not_installed(engine):
        return reason, f"check that {engine.title} itself starts here, and then upgrade fp8-autotune"
    return None


def _is_allowed(engine: Engine) -> bool:
    """vLLM takes the list as it is written. SGLang trims the names, and ignores an empty list."""
    listed = os.environ.get(engine.allow_list)
    if listed is None:
        return True
    if engine is SGLANG:
        return not listed or engine.plugin_name in map(str.strip, listed.split(","))
    return engine.plugin_name in listed.split(",")


def _why_not_installed(engine: Engine) -> str | None:
    """Hooks into the real engine, in a subprocess because that imports all of it."""
    command = [sys.executable, "-P", "-c", f"import {engine.installer} as hooks; hooks.install()"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        return f"importing the engine took more than {_TIMEOUT_S} s"
    if done.returncode == 0:
        return None
    errors = [line for line in done.stderr.splitlines() if line.partition(":")[0].endswith("Error")]
    return errors[-1] if errors else f"importing the engine ended with status {done.returncode}"

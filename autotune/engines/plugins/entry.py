"""The engines' entry points. Unless AUTOTUNE_PLUGIN is set, they import nothing more and do nothing."""

from __future__ import annotations

import logging
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from typing import NamedTuple

from autotune._resolve.sources import is_set

SWITCH = "AUTOTUNE_PLUGIN"
HEAD_SWITCH = "AUTOTUNE_FP8_HEAD"


class Engine(NamedTuple):
    """`oldest` and `newest` are the (major, minor) releases that the plug-in is tested against."""

    title: str
    package: str
    oldest: tuple[int, int]
    newest: tuple[int, int]
    entry_points: str
    allow_list: str
    """The engine's variable that, if it is set, names the only plug-ins to load."""
    plugin_name: str = "fp8_autotune"

    @property
    def installer(self) -> str:
        """The module whose `install()` hooks into the engine."""
        return f"autotune.engines.plugins.{self.package}.install"

    @property
    def logger(self) -> logging.Logger:
        """A child of the engine's own logger, so that our line is written wherever the engine's are."""
        return logging.getLogger(f"{self.package}.autotune")

    def installed(self) -> str | None:
        try:
            return version(self.package)
        except PackageNotFoundError:
            return None

    def why_unknown(self, release: str | None) -> str | None:
        """The plug-in relies on private parts of the engine, so it stays out of any other release."""
        from packaging.version import InvalidVersion, Version

        try:
            if self.oldest <= Version(release or "").release[:2] <= self.newest:
                return None
        except InvalidVersion:
            pass
        known = " to ".join(dict.fromkeys(f"{major}.{minor}" for major, minor in (self.oldest, self.newest)))
        return f"the plug-in knows {self.title} {known}, and this is {release or 'not an installed release'}"


VLLM = Engine("vLLM", "vllm", (0, 26), (0, 36), "vllm.general_plugins", "VLLM_PLUGINS")
SGLANG = Engine("SGLang", "sglang", (1, 0), (1, 0), "sglang.srt.plugins", "SGLANG_PLUGINS")
ENGINES = (VLLM, SGLANG)


def register_vllm() -> None:
    _register(VLLM)


def register_sglang() -> None:
    _register(SGLANG)


def _register(engine: Engine) -> None:
    if not is_set(SWITCH):
        return
    reason = engine.why_unknown(engine.installed())
    if reason is None:
        try:
            import_module(engine.installer).install()
        except (ImportError, AttributeError) as error:
            reason = f"this build of {engine.title} lacks a part that the plug-in needs: {error}"
        except Exception as error:  # an engine's imports load compiled code, which fails in many ways
            reason = f"hooking into {engine.title} failed: {type(error).__name__}: {error}"
    if reason:
        engine.logger.warning("fp8-autotune: every layer keeps the engine's kernel, because %s", reason)

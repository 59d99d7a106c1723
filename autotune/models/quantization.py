"""What a checkpoint's quantization config implies: its recipe, and the layers that it leaves in 16 bits."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable
from contextlib import suppress
from itertools import combinations
from typing import Any, NamedTuple


class Scheme(NamedTuple):
    recipe: str | None = None
    static: bool = False
    notes: tuple[str, ...] = ()


_BLOCK = [128, 128]
_IGNORE_LISTS = ("ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules")
# Where a checkpoint may hold its language model.
_PREFIXES = ("", "model.", "language_model.", "language_model.model.", "model.language_model.")
_ROUTED = re.compile("(?<!shared_)experts")
_MODELOPT = {
    "FP8": Scheme("tensorwise", static=True),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme("rowwise"),
    "FP8_PB_WO": Scheme("blockwise"),
}


def implied_scheme(quantization: object) -> Scheme:
    """No recipe, and a note, for a format that none of ours matches: its shapes are still right."""
    if quantization is None:
        return Scheme()
    config = _section(quantization)
    method = config.get("quant_method")
    if algorithm := config.get("quant_algo"):
        return _MODELOPT.get(str(algorithm).upper()) or _unmatched(f"ModelOpt {algorithm}")
    if groups := _section(config.get("config_groups")):
        schemes = {_group_scheme(_section(group)) for group in groups.values()}
        return schemes.pop() if len(schemes) == 1 else _unmatched("several formats")
    if method == "fbgemm_fp8":
        return Scheme("rowwise")
    if method != "fp8":
        return _unmatched(str(method or "an unnamed format"))
    if block := config.get("weight_block_size"):
        return _block_scheme(block)
    return Scheme("tensorwise", static=config.get("activation_scheme") == "static")


class LayerSchemes:
    """Each layer's scheme. They differ only in compressed-tensors, where a group of layers has its own."""

    def __init__(self, quantization: object) -> None:
        groups = map(_section, _section(_section(quantization).get("config_groups")).values())
        self._whole = implied_scheme(quantization)
        self._groups = [(_group_scheme(group), _targets(group)) for group in groups if self._whole.notes]
        schemes = [scheme for scheme, _ in self._groups] or [self._whole]
        self.notes = tuple(dict.fromkeys(note for scheme in schemes for note in scheme.notes))

    def of(self, path: str, is_routed: bool) -> Scheme:
        """It has no recipe if the config gives this layer none, or several.

        A group targets layers by name, by pattern or by class, and the first of those that applies counts. A
        checkpoint's names may not be those that its config has, so the rest go by the kind of layer.
        """
        if not self._groups:
            return self._whole
        rules: tuple[Callable[[_Targets], bool], ...] = (
            lambda targets: path in targets.names,
            lambda targets: any(pattern.match(path) for pattern in targets.patterns),
            lambda targets: is_routed and targets.are_experts,
            lambda targets: "Linear" in targets.names,
            lambda targets: not targets.are_experts,
        )
        for applies in rules:
            if schemes := {scheme for scheme, targets in self._groups if applies(targets)}:
                return schemes.pop() if len(schemes) == 1 else Scheme()
        return Scheme()


class _Targets(NamedTuple):
    names: set[str]
    patterns: list[re.Pattern[str]]
    are_experts: bool


def _targets(group: dict[str, Any]) -> _Targets:
    names = _entries(group.get("targets"))
    are_experts = bool(names) and all(_ROUTED.search(name) for name in names)
    return _Targets(names, _patterns(names), are_experts)


def _entries(*lists: object) -> set[str]:
    return {entry for found in lists if isinstance(found, list) for entry in found if isinstance(entry, str)}


def _patterns(entries: set[str]) -> list[re.Pattern[str]]:
    """Those of the entries that are globs or start with `re:`."""
    patterns = []
    for entry in entries:
        if entry.startswith("re:") or "*" in entry:
            with suppress(re.error):  # such an entry names no layer
                patterns.append(
                    re.compile(entry[3:] if entry.startswith("re:") else fnmatch.translate(entry))
                )
    return patterns


def left_in_16_bits(quantization: object) -> Callable[[str], bool]:
    """A test of a language model's path against the config's list of names, globs and `re:` patterns."""
    entries = _entries(*map(_section(quantization).get, _IGNORE_LISTS))
    patterns = _patterns(entries)

    def is_left(path: str) -> bool:
        for name in (prefix + path.removeprefix("model.") for prefix in _PREFIXES):
            words = name.split(".")
            parts = (".".join(words[start:end]) for start, end in combinations(range(len(words) + 1), 2))
            if not entries.isdisjoint(parts) or any(pattern.match(name) for pattern in patterns):
                return True
        return False

    return is_left if entries else lambda path: False


def rotates_at_run_time(quantization: object) -> bool:
    """Whether a compressed-tensors `transform_config` has a step that is not folded into the weights."""
    groups = _section(_section(_section(quantization).get("transform_config")).get("config_groups"))
    steps = [step for group in groups.values() for step in _section(group).get("apply") or ()]
    return any(_section(step).get("location") not in ("weight_input", "weight_output") for step in steps)


def _group_scheme(group: dict[str, Any]) -> Scheme:
    """For one of compressed-tensors' groups of layers."""
    weights, inputs = _section(group.get("weights")), _section(group.get("input_activations"))
    if (weights.get("type"), weights.get("num_bits")) != ("float", 8):
        return _unmatched(f"{weights.get('num_bits')}-bit {weights.get('type')} weights")
    match weights.get("strategy"):
        case "channel":
            return Scheme("rowwise")
        case "tensor":
            return Scheme("tensorwise", static=bool(inputs) and not inputs.get("dynamic"))
        case "block":
            return _block_scheme(weights.get("block_structure"))
        case strategy:
            return _unmatched(f"FP8 scaled by {strategy}")


def _block_scheme(block: object) -> Scheme:
    return Scheme("blockwise") if block == _BLOCK else _unmatched(f"FP8 in blocks of {block}")


def _unmatched(name: str) -> Scheme:
    return Scheme(notes=(f"The checkpoint's quantization ({name}) matches no recipe, so it sets none.",))


def _section(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}

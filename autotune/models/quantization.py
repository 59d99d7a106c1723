"""What a checkpoint's quantization config implies: its recipe, and the layers that it leaves in 16 bits."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable, Iterable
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
    if schemes := set(map(_group_scheme, _groups(config))):
        return schemes.pop() if len(schemes) == 1 else _mixed(schemes)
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
        self._whole = implied_scheme(quantization)
        groups = _groups(quantization) if self._whole.notes else []
        schemes = [*map(_group_scheme, groups)]
        self.notes = tuple(dict.fromkeys(note for s in schemes or [self._whole] for note in s.notes))
        self._by_target = {
            target: scheme
            for group, scheme in zip(groups, schemes, strict=True)
            for target in _entries(group.get("targets"))
        }
        self._patterns = _patterns(sorted(self._by_target))

    def of(self, path: str, is_routed: bool) -> Scheme:
        """As in compressed-tensors, a name counts first, and then the patterns in alphabetical order.

        A checkpoint's names may not be those in its config, so any other layer goes by its kind. It gets no
        recipe if that leaves a doubt.
        """
        by_target = self._by_target
        matching = (target for target, pattern in self._patterns.items() if pattern.match(path))
        if named := by_target.get(path) or by_target.get(next(matching, "")):
            return named
        routed = {scheme for target, scheme in by_target.items() if _ROUTED.search(target)}
        others = {scheme for target, scheme in by_target.items() if not _ROUTED.search(target)}
        linear = {by_target["Linear"]} if "Linear" in by_target else others
        schemes = routed if is_routed and routed else linear
        return schemes.pop() if len(schemes) == 1 else self._whole


def _groups(quantization: object) -> list[dict[str, Any]]:
    return [*map(_section, _section(_section(quantization).get("config_groups")).values())]


def _entries(*lists: object) -> set[str]:
    return {entry for found in lists if isinstance(found, list) for entry in found if isinstance(entry, str)}


def _patterns(entries: Iterable[str]) -> dict[str, re.Pattern[str]]:
    """For each entry that is a glob or starts with `re:`."""
    patterns = {}
    for entry in entries:
        if entry.startswith("re:") or "*" in entry:
            with suppress(re.error):  # such an entry names no layer
                text = entry[3:] if entry.startswith("re:") else fnmatch.translate(entry)
                patterns[entry] = re.compile(text)
    return patterns


def left_in_16_bits(quantization: object) -> Callable[[str], bool]:
    """A test of a language model's path against the config's list of names, globs and `re:` patterns."""
    entries = _entries(*map(_section(quantization).get, _IGNORE_LISTS))
    patterns = _patterns(entries).values()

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


def _mixed(schemes: set[Scheme]) -> Scheme:
    if any(scheme.notes for scheme in schemes):
        return _unmatched("several formats")
    flags = sorted(f"--recipe {scheme.recipe}{' --static' if scheme.static else ''}" for scheme in schemes)
    return Scheme(
        notes=(f"The checkpoint has several recipes. Tune it once with each of: {', '.join(flags)}.",)
    )


def _unmatched(name: str) -> Scheme:
    return Scheme(notes=(f"The checkpoint's quantization ({name}) matches no recipe, so it sets none.",))


def _section(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}

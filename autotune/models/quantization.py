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


def left_in_16_bits(quantization: object) -> Callable[[str], bool]:
    """A test of a language model's path against the config's list of names, globs and `re:` patterns."""
    lists = [found for name in _IGNORE_LISTS if isinstance(found := _section(quantization).get(name), list)]
    entries = {entry for found in lists for entry in found if isinstance(entry, str)}
    patterns = []
    for entry in entries:
        if entry.startswith("re:") or "*" in entry:
            with suppress(re.error):  # such an entry names no layer
                patterns.append(
                    re.compile(entry[3:] if entry.startswith("re:") else fnmatch.translate(entry))
                )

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

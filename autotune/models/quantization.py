"""The recipe that a checkpoint's quantization config implies."""

from __future__ import annotations

from typing import Any, NamedTuple


class Scheme(NamedTuple):
    recipe: str | None = None
    static: bool = False
    notes: tuple[str, ...] = ()


_BLOCK = [128, 128]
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

"""Whether one row has the fields that its kernel takes, runs on its GPU, and gives the right output."""

from __future__ import annotations

from collections.abc import Iterator
from difflib import get_close_matches
from typing import Any

from autotune.engines.audit.findings import Finding, fault, quoted, warning
from autotune.engines.audit.names import Vendor, capability_of, device_named, vendor_of
from autotune.engines.audit.shared_memory import Tile, least_smem_bytes
from autotune.engines.formats import HOPPER_FIELDS, LAUNCH_FIELDS, TILE_FIELDS, Row, TableName
from autotune_kernels.device import Device

# What Triton launches with on an NVIDIA GPU if a row does not say.
_DEFAULT_WARPS = 4
_DEFAULT_STAGES = 3


def check_row(row: object, name: TableName) -> Iterator[Finding]:
    if name.passes_over(row) or (row is None and not name.format.takes_whole_row):
        return
    if not isinstance(row, dict):
        yield fault("field", f"the row is {quoted(row)}, not an object, which crashes the engine")
        return
    if name.format.blockwise and type(depth := row.get("BLOCK_SIZE_K")) is int and depth > 0:
        if _is_mended(depth, name):
            yield warning("block_k", f"the engine replaces BLOCK_SIZE_K {depth} with {name.block[1]}")
            row = row | {"BLOCK_SIZE_K": name.block[1]}
        elif name.format.caps_block_k:
            row = row | {"BLOCK_SIZE_K": min(depth, *name.block)}
        else:
            yield from _scales(depth, name)
    yield from check_fields(row, name)
    yield from _shared_memory(row, name)


def _is_mended(depth: int, name: TableName) -> bool:
    group = name.block[1]
    usable = vendor_of(name.gpu) == "nvidia" and group % depth == 0
    return name.format.mends_block_k and depth < group and not usable


def _scales(depth: int, name: TableName) -> Iterator[Finding]:
    """The kernels apply one scale to each step along K, so a step must stay inside one block of weights."""
    group = name.block[1]
    if name.k <= group or why_invalid("BLOCK_SIZE_K", depth):
        return
    if group % depth:
        yield fault("block_k", f"BLOCK_SIZE_K {depth} silently gives wrong output: it must divide {group}")
    elif depth < group and name.format.mends_block_k:
        yield warning(
            "block_k", f"BLOCK_SIZE_K {depth} is right in SGLang 1.0.1, but gives wrong output in 0.5.9"
        )


def _shared_memory(row: Row, name: TableName) -> Iterator[Finding]:
    device = device_named(name.gpu)
    if device is None or not (tile := _tile(row, name, device)):
        return
    if device.has_fp8 and (needed := least_smem_bytes(tile, name.k, device)) > device.smem_bytes:
        yield fault(
            "shared_memory",
            f"a {tile.m}x{tile.n}x{tile.k} tile with num_stages {tile.stages} needs at least "
            f"{needed >> 10} KiB of shared memory, and this GPU has {device.smem_bytes >> 10}",
        )


def _tile(row: Row, name: TableName, device: Device) -> Tile | None:
    """None if one of its values is not valid."""
    values: dict[str, Any] = {field: row.get(field) for field in (*TILE_FIELDS, *LAUNCH_FIELDS)}
    if any(why_invalid(field, value) for field, value in values.items()):
        return None
    m, n, k, warps, stages = values.values()
    if name.format.moe:  # both engines swap by the tile's shape
        swapped = device.has_wgmma and m < 64 <= n
    else:
        swapped = bool(name.format.hopper_fields and row.get("SWAP_AB"))
    return Tile(m, n, k, warps or _DEFAULT_WARPS, _DEFAULT_STAGES if stages is None else stages, swapped)


_MOST = 1 << 20  # elements in one of Triton's tensors
_POWERS_OF_TWO = {
    "BLOCK_SIZE_M": (1, _MOST),
    "BLOCK_SIZE_N": (1, _MOST),
    "BLOCK_SIZE_K": (32, _MOST),  # the depth of an FP8 matrix instruction
    "num_warps": (1, 32),  # a block has at most 1024 threads
}
_LEAST = {"GROUP_SIZE_M": 1, "num_stages": 0}

# Triton takes its compiler's options as keywords too, and each vendor's back end has its own.
_SHARED_OPTIONS = ("num_ctas", "enable_fp_fusion", "launch_cooperative_grid", "sanitize_overflow", "debug")
_OPTIONS: dict[Vendor, tuple[str, ...]] = {
    "nvidia": ("maxnreg", "launch_pdl", "ptx_version", "ptx_options", "enable_reflect_ftz"),
    "amd": ("waves_per_eu", "kpack", "matrix_instr_nonkdim", "schedule_hint", "allow_flush_denorm"),
}


def check_fields(row: Row, name: TableName) -> Iterator[Finding]:
    for field in name.format.required:
        is_replaced = name.down and name.format.engine == "vllm" and field == "BLOCK_SIZE_M"
        if field not in row and not is_replaced:
            yield fault("field", f"{field} is missing, which crashes the engine")
    for field in (*name.format.required, *LAUNCH_FIELDS):
        if field in row and (wanted := why_invalid(field, row[field])):
            yield fault("field", f"{field} is {quoted(row[field])}, but the kernel needs {wanted}")
    yield from _unknown_fields(row, name)
    yield from _hopper_fields(row, name)
    if "USE_TMA" in row and name.format.moe and name.format.engine == "vllm" and not name.down:
        yield warning("field", "USE_TMA is right from vLLM 0.35.0, but crashes 0.26.0")


def why_invalid(field: str, value: object) -> str | None:
    """What the value should be, if it is not. A null launch field stands for Triton's default."""
    if value is None and field in LAUNCH_FIELDS:
        return None
    if type(value) is not int:
        return "a whole number, with no quotes or decimal point"
    if field in _LEAST:
        return None if _LEAST[field] <= value <= _MOST else f"a number from {_LEAST[field]} to {_MOST}"
    least, most = _POWERS_OF_TWO[field]
    if least <= value <= most and value.bit_count() == 1:
        return None
    return f"a power of two from {least} to {most}"


def _unknown_fields(row: Row, name: TableName) -> Iterator[Finding]:
    format, vendor = name.format, vendor_of(name.gpu)
    known = [*format.required, *LAUNCH_FIELDS, *format.hopper_fields, *format.launcher_fields]
    if format.takes_whole_row:
        known += [*_SHARED_OPTIONS, *_OPTIONS.get(vendor, ())]
    for field in row:
        if field in known:
            continue
        if not format.takes_whole_row:
            yield warning("field", f"the field {quoted(field)} is ignored in a channelwise table")
        elif vendor not in _OPTIONS:
            yield warning(
                "field", f"the field {quoted(field)} crashes the engine unless Triton takes it here"
            )
        else:
            yield fault(
                "field",
                f"the unknown field {quoted(field)} crashes the engine{_hint(field, known, row, name)}",
            )


def _hint(field: str, known: list[str], row: Row, name: TableName) -> str:
    if field == "SPLIT_K" and name.format.moe:
        return ": only vLLM's MoE kernel has it"
    if field in HOPPER_FIELDS and not name.format.moe:
        return ": only SGLang has it"
    if field in _OPTIONS["amd"]:
        return ": it is for AMD GPUs"
    absent = {each.lower(): each for each in known if each not in row}
    close = get_close_matches(field.lower(), absent, n=1, cutoff=0.8)
    return f"; did you mean {absent[close[0]]}?" if close else ""


def _hopper_fields(row: Row, name: TableName) -> Iterator[Finding]:
    present = " and ".join(field for field in name.format.hopper_fields if field in row)
    if not present:
        return
    split, swap = row.get("SPLIT_K", 1), row.get("SWAP_AB", False)
    if vendor_of(name.gpu) != "nvidia" or capability_of(name.gpu) not in (90, None):
        yield fault("field", f"with {present}, the engine crashes on any GPU but a Hopper (sm90)")
    elif not isinstance(swap, int | None):
        yield fault("field", f"SWAP_AB is {quoted(swap)}, but the kernel needs true or false")
    elif type(split) is not int or split < 1 or split.bit_count() != 1:
        yield fault("field", f"SPLIT_K is {quoted(split)}, but the kernel needs a power of two")
    elif split == 1 and not swap:
        yield fault("field", f"with no split and no swap, the engine crashes unless you leave out {present}")

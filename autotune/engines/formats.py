"""The tables that vLLM 0.36.0 and SGLang 1.0.1 read: their kinds, names, and the row for each M."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple
from urllib.parse import unquote

ENGINES = {"vllm": "vLLM", "sglang": "SGLang"}

TILE_FIELDS = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K")
LAUNCH_FIELDS = ("num_warps", "num_stages")
HOPPER_FIELDS = ("SPLIT_K", "SWAP_AB")

Row = Mapping[str, object]
Block = tuple[int, int]  # the outputs and inputs that share one weight scale
USUAL_BLOCK: Block = (128, 128)


@dataclass(frozen=True)
class Format:
    """One engine's table for one recipe: a JSON object of rows, keyed by M."""

    engine: str
    recipe: str
    dtype: str  # the end of the file's name, with `{}` for each side of the block
    required: tuple[str, ...]
    moe: bool = False  # whether it is for routed experts, rather than a linear layer
    hopper_fields: tuple[str, ...] = ()  # taken by a second kernel, which runs on sm90 alone
    launcher_fields: tuple[str, ...] = ()  # optional, and taken out or overwritten before the launch
    other_keys: tuple[str, ...] = ()  # those that the loader drops before it reads the rest as numbers
    mends_block_k: bool = False  # whether the loader raises a BLOCK_SIZE_K that is too small to use
    caps_block_k: bool = False  # whether the launcher lowers one that is too large

    @property
    def title(self) -> str:
        return ENGINES[self.engine]

    @property
    def blockwise(self) -> bool:
        return self.recipe == "blockwise"

    @property
    def takes_whole_row(self) -> bool:
        """Whether a row goes to Triton whole, as keywords. From any other, the engine picks its fields."""
        return self.blockwise or self.moe

    @property
    def size_names(self) -> str:
        """A MoE table's E is the experts on one GPU, and its N is the width of each there."""
        return "EN" if self.moe else "NK"


_VLLM_BLOCKS = "fp8_w8a8,block_shape=[{},{}]"
_SGLANG_BLOCKS = "fp8_w8a8,block_shape=[{}, {}]"
_GROUPED = (*TILE_FIELDS, "GROUP_SIZE_M")
_FORMATS = (
    Format("vllm", "blockwise", _VLLM_BLOCKS, _GROUPED),
    Format("sglang", "blockwise", _SGLANG_BLOCKS, _GROUPED, hopper_fields=HOPPER_FIELDS, mends_block_k=True),
    Format("sglang", "rowwise", "fp8_w8a8_channelwise", (*TILE_FIELDS, *LAUNCH_FIELDS)),
)
FORMATS = {(each.engine, each.recipe): each for each in _FORMATS}

_VLLM_MOE = Format(
    "vllm",
    "rowwise",
    "fp8_w8a8",
    _GROUPED,
    moe=True,
    launcher_fields=("SPLIT_K", "USE_TMA"),
    other_keys=("triton_version",),
)
_SGLANG_MOE = Format("sglang", "tensorwise", "fp8_w8a8", _GROUPED, moe=True, launcher_fields=("USE_TMA",))
MOE_FORMATS = {
    ("vllm", "blockwise"): replace(_VLLM_MOE, recipe="blockwise", dtype=_VLLM_BLOCKS, caps_block_k=True),
    ("vllm", "rowwise"): _VLLM_MOE,
    ("vllm", "tensorwise"): _VLLM_MOE,
    ("sglang", "blockwise"): replace(_SGLANG_MOE, recipe="blockwise", dtype=_SGLANG_BLOCKS),
    ("sglang", "rowwise"): replace(_SGLANG_MOE, recipe="rowwise", dtype="fp8_w8a8,per_channel_quant=True"),
    ("sglang", "tensorwise"): _SGLANG_MOE,
}

ANY_GPU = "<GPU>"
ANY_SIZE = 1 << 20  # of a layer that we know nothing about, assume many blocks of inputs

# Wider than what the engines write, so that a name which is nearly right can be put right.
_SIZES = r"(?<![a-z]){} ?[=_]? ?([0-9]{{1,9}})[,_ -]+{} ?[=_]? ?([0-9]{{1,9}})(?![0-9])"
_GPU = re.compile(r"device(?:_name)? ?[=_] ?(.+?)[,_ ]*(?:,|dtype|\.json|$)", re.IGNORECASE)
_BLOCK = re.compile(r"block_shape\D{1,4}([1-9][0-9]{0,5})\D{1,3}([1-9][0-9]{0,5})", re.IGNORECASE | re.ASCII)
_DOWN = re.compile(r"_down\b", re.IGNORECASE)
_DTYPE = re.compile(r"dtype ?[=_] ?(\w+?)(?:_down)?\b", re.IGNORECASE)
_FP8 = re.compile(r"(?:fp|float)8(?!_w8a16)", re.IGNORECASE)
_OTHER_DTYPE = re.compile(r"dtype=(int8_w8a8|bf16_fp32)\b")


@dataclass(frozen=True)
class TableName:
    """What a table is for. `str` gives its file name."""

    format: Format
    sizes: tuple[int, int]  # see `Format.size_names`
    gpu: str  # as the driver reports it, with or without its spaces
    block: Block = USUAL_BLOCK
    down: bool = False  # whether it is the optional second MoE table, for the down projection alone

    @property
    def k(self) -> int:
        """The inputs of the deepest product that its rows run. A MoE table's name leaves the model's out."""
        return ANY_SIZE if self.format.moe and not self.down else self.sizes[1]

    @property
    def sizes_text(self) -> str:
        return ",".join(
            f"{name}={size}" for name, size in zip(self.format.size_names, self.sizes, strict=True)
        )

    def passes_over(self, row: object) -> bool:
        """vLLM takes a row of a table for the down projection only if it asks for TMA."""
        return self.down and self.format.engine == "vllm" and isinstance(row, dict) and not row.get("USE_TMA")

    def __str__(self) -> str:
        gpu, dtype = self.gpu.replace(" ", "_"), self.format.dtype.format(*self.block)
        if self.format.moe and self.format.engine == "vllm" and "H200" in gpu.split("_"):
            gpu = "NVIDIA_H200"  # for every kind of H200
        return f"{self.sizes_text},device_name={gpu},dtype={dtype}{'_down' if self.down else ''}.json"


def _sizes(text: str, names: str) -> tuple[int, int] | None:
    found = re.search(_SIZES.format(*names), text, re.IGNORECASE)
    return (int(found[1]), int(found[2])) if found else None


def intended_format(file_name: str, engine: str) -> Format | None:
    """None if the name is for a recipe that the engine has no tables for."""
    text = unquote(file_name).lower()
    if not _sizes(text, "EN"):
        return FORMATS.get((engine, "rowwise" if "channelwise" in text else "blockwise"))
    recipe = "blockwise" if "block_shape" in text else "rowwise" if "channel" in text else "tensorwise"
    return MOE_FORMATS[engine, recipe]


def intended_name(file_name: str, format: Format) -> TableName | None:
    """What a file's name says, however it is spelt. None if it gives no sizes."""
    text = unquote(file_name)  # a download may have kept the escapes of its URL
    if not (sizes := _sizes(text, format.size_names)):
        return None
    gpu, block = _GPU.search(text), _BLOCK.search(text)
    return TableName(
        format,
        sizes,
        gpu[1].replace(" ", "_") if gpu else ANY_GPU,
        (int(block[1]), int(block[2])) if block and format.blockwise else USUAL_BLOCK,
        down=format.moe and _DOWN.search(text) is not None,
    )


def other_kernel(file_name: str) -> str | None:
    """What the table is, if its name is for a kernel that does not multiply in FP8."""
    text = unquote(file_name)
    if _sizes(text, "EN"):
        dtype = found[1] if (found := _DTYPE.search(text)) else "unquantized weights"
        return None if _FP8.match(dtype) else f"a MoE table for {dtype}"
    if other := _OTHER_DTYPE.search(text):
        return f"a table for {other[1]}"
    return None


class Reach(NamedTuple):
    m_min: int
    m_max: int | None  # None: no end


def reaches(keys: Sequence[int]) -> dict[int, Reach]:
    """The values of M, from 1 up, that go to each of `keys`, which are distinct and in the file's order.

    A key that no M goes to is left out.
    """
    place = {key: index for index, key in enumerate(keys)}
    found = {}
    start = 1
    for below, above in pairwise(sorted(keys)):
        end = (below + above - (place[above] < place[below])) // 2
        if end >= start:
            found[below] = Reach(start, end)
            start = end + 1
    if keys:
        found[max(keys)] = Reach(start, None)
    return found


def row_at(rows: Mapping[int, object], m: int) -> object:
    """The row that the engine takes for this M; None from no table."""
    return rows[min(rows, key=lambda key: abs(key - m))] if rows else None

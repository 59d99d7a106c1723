"""The tables that vLLM 0.35.0 and SGLang 1.0.1 read: their kinds, names, and the row for each M."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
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
    default_stages: int | None = None  # None where the default is CUTLASS, which a null row also asks for
    hopper_fields: tuple[str, ...] = ()  # taken by a second kernel, which runs on sm90 alone
    mends_block_k: bool = False  # whether the loader raises a BLOCK_SIZE_K that is too small to use

    @property
    def title(self) -> str:
        return ENGINES[self.engine]

    @property
    def blockwise(self) -> bool:
        """A blockwise row goes to Triton whole, as keywords. From any other, the engine picks its fields."""
        return self.recipe == "blockwise"

    def default_row(self, block: Block) -> Row | None:
        """The row that does what the engine does with no table."""
        if self.default_stages is None:
            return None
        tile = dict(zip(TILE_FIELDS, (64, *block), strict=True))
        return tile | {"GROUP_SIZE_M": 32, "num_warps": 4, "num_stages": self.default_stages}


_BLOCKWISE_FIELDS = (*TILE_FIELDS, "GROUP_SIZE_M")
_FORMATS = (
    Format("vllm", "blockwise", "fp8_w8a8,block_shape=[{},{}]", _BLOCKWISE_FIELDS, default_stages=2),
    Format(
        "sglang",
        "blockwise",
        "fp8_w8a8,block_shape=[{}, {}]",
        _BLOCKWISE_FIELDS,
        default_stages=3,
        hopper_fields=HOPPER_FIELDS,
        mends_block_k=True,
    ),
    Format("sglang", "rowwise", "fp8_w8a8_channelwise", (*TILE_FIELDS, *LAUNCH_FIELDS)),
)
FORMATS = {(each.engine, each.recipe): each for each in _FORMATS}


ANY_GPU = "<GPU>"

# Wider than what the engines write, so that a name which is nearly right can be put right.
_SIZES = re.compile(r"(?<![a-z])N ?[=_]? ?([0-9]{1,9})[,_ -]+K ?[=_]? ?([0-9]{1,9})(?![0-9])", re.IGNORECASE)
_GPU = re.compile(r"device(?:_name)? ?[=_] ?(.+?)[,_ ]*(?:,|dtype|\.json|$)", re.IGNORECASE)
_BLOCK = re.compile(r"block_shape\D{1,4}([1-9][0-9]{0,5})\D{1,3}([1-9][0-9]{0,5})", re.IGNORECASE | re.ASCII)
_EXPERTS = re.compile(r"(?:^|,)E=[0-9]+,")
_OTHER_DTYPE = re.compile(r"dtype=(int8_w8a8|bf16_fp32)\b")


@dataclass(frozen=True)
class TableName:
    """What a table is for. `str` gives its file name."""

    format: Format
    n: int
    k: int
    gpu: str  # as the driver reports it, with or without its spaces
    block: Block = USUAL_BLOCK

    def __str__(self) -> str:
        dtype = self.format.dtype.format(*self.block)
        return f"N={self.n},K={self.k},device_name={self.gpu.replace(' ', '_')},dtype={dtype}.json"


def intended_format(file_name: str, engine: str) -> Format | None:
    """None if the name is for a recipe that the engine has no tables for."""
    return FORMATS.get((engine, "rowwise" if "channelwise" in file_name.lower() else "blockwise"))


def intended_name(file_name: str, format: Format) -> TableName | None:
    """What a file's name says, however it is spelt. None if it gives no N and K."""
    text = unquote(file_name)  # a download may have kept the escapes of its URL
    if not (sizes := _SIZES.search(text)):
        return None
    gpu, block = _GPU.search(text), _BLOCK.search(text)
    return TableName(
        format,
        int(sizes[1]),
        int(sizes[2]),
        gpu[1].replace(" ", "_") if gpu else ANY_GPU,
        (int(block[1]), int(block[2])) if block and format.blockwise else USUAL_BLOCK,
    )


def other_kernel(file_name: str) -> str | None:
    """What the table is, if its name is for a kernel other than an FP8 linear layer's."""
    text = unquote(file_name)
    if _EXPERTS.search(text):
        return "a MoE table"
    if dtype := _OTHER_DTYPE.search(text):
        return f"a table for {dtype[1]}"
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

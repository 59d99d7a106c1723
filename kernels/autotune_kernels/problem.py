"""What a linear layer computes, apart from any choice of how."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, Literal

RECIPES = ("rowwise", "tensorwise", "blockwise")

Scaling = Literal["token", "tensor", "static", "group"]
"""What one activation scale covers: a row, the batch, every batch, or GROUP values of a row."""

# The side of a blockwise scale. FP8 rows of every recipe are zero-padded to a multiple of it, a whole cache
# line, so that any K gets wide loads and TMA.
GROUP = 128


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_2(value: int) -> int:
    return 1 << (value - 1).bit_length()


def pad_k(k: int) -> int:
    return cdiv(k, GROUP) * GROUP


@dataclass(frozen=True)
class Problem:
    """`y[M, n] = x[M, k] @ weight[n, k].T + bias`. M is left out: every kernel serves every M."""

    operation: ClassVar[str] = "dense"

    n: int
    k: int
    recipe: str = "rowwise"
    precise: bool = False
    static: bool = False
    dtype: Literal["bfloat16", "float16"] = "bfloat16"
    bias: bool = False

    def __post_init__(self) -> None:
        if self.recipe not in RECIPES:
            raise ValueError(f"unknown recipe {self.recipe!r}; choose from: {', '.join(RECIPES)}")
        if self.n < 1 or self.k < 1:
            raise ValueError(f"N and K must be at least 1, not {self.n} and {self.k}")
        if self.static and self.recipe != "tensorwise":
            raise ValueError(f"the {self.recipe} recipe has no static activation scale; tensorwise has")
        # Block scales are applied to FP32 sums, so blockwise has no fast accumulation.
        object.__setattr__(self, "precise", bool(self.precise) or self.blockwise)

    @property
    def blockwise(self) -> bool:
        return self.recipe == "blockwise"

    @property
    def scaling(self) -> Scaling:
        """Dynamic tensorwise gets a scale a token: finer than it asks, and one pass instead of two."""
        return "group" if self.blockwise else "static" if self.static else "token"

    @property
    def padded_k(self) -> int:
        return pad_k(self.k)

    @property
    def fp8_bytes(self) -> int:
        """Of the weight, with its padding and scales."""
        scales = cdiv(self.n, GROUP) * cdiv(self.k, GROUP) if self.blockwise else self.n
        return self.n * self.padded_k + 4 * scales

"""What a layer of routed experts computes, apart from any choice of how."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod
from typing import ClassVar, Literal

from autotune_kernels.problem import GROUP, cdiv

EXPERT_RECIPES = ("rowwise", "blockwise")


@dataclass(frozen=True)
class ExpertsProblem:
    """Each token goes through `top_k` gated MLPs, whose outputs are weighted and summed.

    The sizes are those that one rank holds. With expert parallelism there are `ep` such ranks, so about one
    in `ep` of a token's slots names an expert that is here. A slot is one token's choice of one expert.
    """

    operation: ClassVar[str] = "experts"

    experts: int
    top_k: int
    hidden: int
    width: int
    recipe: str = "rowwise"
    ep: int = 1
    dtype: Literal["bfloat16", "float16"] = "bfloat16"

    def __post_init__(self) -> None:
        if self.recipe not in EXPERT_RECIPES:
            raise ValueError(f"experts take the rowwise or the blockwise recipe, not {self.recipe!r}")
        # With `getattr`, every method of every class would count for the kernels' hashes.
        sizes = self.experts, self.top_k, self.hidden, self.width, self.ep
        for name, size in zip(("experts", "top_k", "hidden", "width", "ep"), sizes, strict=True):
            if size < 1:
                raise ValueError(f"{name} must be at least 1, not {size}")
        if self.blockwise and self.width % GROUP:
            raise ValueError(
                f"blockwise experts need a width that is a multiple of {GROUP}, not {self.width}: "
                "the gate and the up projection would share a block of scales. Rowwise takes any width"
            )

    @property
    def blockwise(self) -> bool:
        return self.recipe == "blockwise"

    @property
    def weights_per_expert(self) -> int:
        return 3 * self.hidden * self.width

    @property
    def fp8_bytes(self) -> int:
        """Of every expert's weights, with their scales."""
        return self.experts * self.weights_per_expert + 4 * sum(map(prod, self.scale_shapes()))

    def scale_shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Those of the scales of `gate_up[experts, 2 * width, hidden]` and `down[experts, hidden, width]`."""
        if not self.blockwise:
            return (self.experts, 2 * self.width), (self.experts, self.hidden)
        hidden, width = cdiv(self.hidden, GROUP), self.width // GROUP
        return (self.experts, 2 * width, hidden), (self.experts, hidden, width)

    def rows_per_expert(self, m: int) -> float:
        """The tokens that an expert gets, on average."""
        return m * self.top_k / (self.experts * self.ep)

"""What the Hopper families have in common: tiles that TMA feeds through a ring of stages."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping

from autotune_kernels.config import Params
from autotune_kernels.device import Device
from autotune_kernels.families.spec import DenseFamily
from autotune_kernels.families.tiled import tile_suits
from autotune_kernels.problem import GROUP, Problem, cdiv

PARAMETERS: dict[str, tuple[int, ...]] = {
    "block_m": (16, 32, 64, 128, 256),
    "block_n": (8, 16, 32, 48, 64, 96, 128, 192, 256),
    "pdl": (0, 2, 3, 1),
    "stages": (3, 4, 5, 6, 8, 12),
    "block_k": (128, 256),
    "fold": (1, 2, 4),
    "teams": (1, 2),
    "group_m": (8, 16, 32),
    "store_parts": (0, 1, 2),
}


def tiles(p: Params, problem: Problem, m: int) -> int:
    return cdiv(m, p["block_m"]) * cdiv(problem.n, p["block_n"])


def _steps(p: Params, problem: Problem, m: int, device: Device) -> int:
    """The stages that the busiest program goes through."""
    return cdiv(problem.padded_k, p["fold"] * p["block_k"]) * cdiv(tiles(p, problem, m), device.sm_count)


def main_columns(p: Mapping[str, int]) -> int:
    """A width that is no power of two is a main panel, and a side panel half as wide."""
    return p["block_n"] if p["block_n"] % 3 else p["block_n"] // 3 * 2


def has_side_panel(p: Mapping[str, int]) -> bool:
    return main_columns(p) < p["block_n"]


def _stage_bytes(p: Params) -> int:
    return (p["block_m"] + p["block_n"]) * p["fold"] * p["block_k"]


def smem_bytes(p: Params, store_rows: int) -> int:
    tile = store_rows * main_columns(p)
    output = 2 * tile // p["store_parts"] if p["store_parts"] else 4 * tile * p["fold"] * (p["fold"] > 1)
    return p["stages"] * _stage_bytes(p) + p["teams"] * output + 1024


def seeds(problem: Problem, m: int, device: Device, largest: tuple[int, int]) -> list[dict[str, int]]:
    """The tiles whose rounds over the SMs should end soonest. Loads or math set how long one lasts."""

    def cost(tile: tuple[int, int]) -> float:
        block_m, block_n = tile
        rounds = cdiv(cdiv(m, block_m) * cdiv(problem.n, block_n), device.sm_count)
        loads = block_m + block_n
        return rounds * (max(block_m * block_n / 64, loads) + loads / 8)

    def folding_pays(fold: int) -> bool:
        """It does for rows that would be empty, and for SMs that would be idle."""
        count = cdiv(m, 64 // fold) * cdiv(problem.n, 64 // fold)
        spreads = fold == 2 and count <= device.sm_count and problem.padded_k >= 2048
        return problem.padded_k % (GROUP * fold) == 0 and (m * fold <= 64 or spreads)

    folds = list(filter(folding_pays, (4, 2))) if problem.n < 64 * device.sm_count else []
    short = [(64, block_n) for block_n in (32, 64, 96, 128)]
    tall = [(128, 64), (128, 96), (128, 128), (128, 192), largest] * (m > 64)
    shapes = [(64 // fold, 64 // fold, fold) for fold in folds[:1]]
    shapes += [(*tile, 1) for tile in sorted(short + tall, key=cost)]
    return [_around(shape, problem, m, largest) for shape in shapes[: 3 if m > 64 else 2]]


def _around(
    shape: tuple[int, int, int], problem: Problem, m: int, largest: tuple[int, int]
) -> dict[str, int]:
    """The other parameters for a tile and its fold."""
    block_m, block_n, fold = shape
    sided = has_side_panel({"block_n": block_n})
    plain_stores = fold > 1 or problem.n % 8
    long_steps = (block_m + block_n) * fold <= 128 and problem.padded_k >= 1024
    return {
        "block_m": block_m,
        "block_n": block_n,
        "block_k": 256 if long_steps and not (sided and problem.precise) else 128,
        "fold": fold,
        "group_m": 8,
        "store_parts": 0 if plain_stores else 2 if sided or (block_m, block_n) == largest else 1,
        # A staggered start crowds the quantizer, which long rows keep busy.
        "pdl": 2 if m > 256 else 3 if m > 128 and problem.k <= 8192 else 1,
    }


class PipelineFamily(DenseFamily):
    free = ("group_m", "pdl")
    portable = False

    def why_illegal(self, p: Params, problem: Problem, device: Device) -> str | None:
        rows, columns = p["block_m"] * p["fold"], p["block_n"] * p["fold"]
        if not device.has_wgmma:
            return "needs Hopper's wgmma"
        if p["fold"] > 1 and rows != 64:
            return "a folded tile has exactly 64 rows"
        if has_side_panel(p) and (p["fold"] > 1 or p["store_parts"] == 1):
            return "a side panel is not folded, and is as wide as one of two stored parts"
        if not 16 <= columns <= 256:
            return "wgmma takes 16 to 256 columns"
        if p["store_parts"] and (problem.n % 8 or p["fold"] > 1 or main_columns(p) < 32 * p["store_parts"]):
            return "a TMA store needs 16-byte rows and unfolded parts of 32 columns"
        return None

    def suits(self, p: Params, problem: Problem, m: int, device: Device) -> bool:
        area, count = p["block_m"] * p["block_n"], tiles(p, problem, m)
        steps = _steps(p, problem, m, device)
        return (
            tile_suits(p, problem, m, device)
            and (p["fold"] == 1 or p["fold"] * p["block_k"] <= problem.padded_k)
            and (p["fold"] == 1 or m <= p["block_m"] or count <= device.sm_count)
            # Enough bytes in flight to cover the memory's latency, in no more stages than there are steps.
            and (p["stages"] * _stage_bytes(p) >= 96 << 10 or p["stages"] >= min(steps, 12))
            and p["stages"] < max(2 * steps, 4)
            and (p["store_parts"] > 0 or area <= 64 * 64 or problem.n % 8 > 0)
            and (p["store_parts"] < 2 or area >= 128 * 128 or has_side_panel(p))
        )

    def guess(self, problem: Problem, m: int, device: Device) -> Params:
        return self.seeds(problem, m, device)[0]

    @abstractmethod
    def seeds(self, problem: Problem, m: int, device: Device) -> list[Params]: ...

    def deepest(self, p: dict[str, int], problem: Problem, m: int, device: Device) -> Params:
        """`p` with as many stages as fit in shared memory, up to 8. Idle ones crowd the next kernel."""
        most = max(_steps(Params(p), problem, m, device), 3)
        options = [Params(p, stages=stages) for stages in (8, 6, 5, 4, 3) if stages <= most]
        return next(
            (o for o in options if self.smem_bytes(o, problem, device) <= device.smem_bytes), options[-1]
        )

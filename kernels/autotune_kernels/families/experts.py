"""The kernel families for routed experts.

Each runs the gate and up projection with SwiGLU as its epilogue, and then the down projection. A parameter
that begins with `down_` is the second kernel's.
"""

from __future__ import annotations

from typing import ClassVar

from autotune_kernels.config import Params
from autotune_kernels.device import Device
from autotune_kernels.experts_problem import ExpertsProblem
from autotune_kernels.families.spec import Family, covering
from autotune_kernels.problem import GROUP, cdiv, next_power_of_2

# The table of tiles is made from a histogram that one program holds in registers.
MOST_SORTED_EXPERTS = 4096
# A tile this tall is chosen for many slots, so it gets the counting sort.
TALL_TILE = 64


class ExpertsFamily(Family[ExpertsProblem]):
    free = ("pdl",)

    @property
    def plan(self) -> str:
        """The class that launches the kernels, as `module:Class`."""
        return f"autotune_kernels.gpu.{self.name}:Plan"

    def source_hash(self) -> str:
        from autotune_kernels.fingerprint import family_hash

        return family_hash(self, ExpertsProblem)


def values_per_thread(p: Params, problem: ExpertsProblem) -> tuple[int, int]:
    """The values of a weight that a thread holds in one step, for each of the `experts_gemv` kernels."""
    threads, down_rows = 32 * p["warps"], next_power_of_2(problem.top_k) * p["down_block_n"]
    return p["block_n"] * p["block_k"] // threads, down_rows * p["down_block_k"] // threads


class ExpertsGemv(ExpertsFamily):
    """Two launches and no sort. Every slot reads its expert's weights, on CUDA cores."""

    name = "experts_gemv"
    parameters: ClassVar = {
        "block_n": (1, 2, 4, 8, 16),
        "down_block_n": (1, 2, 4, 8, 16, 32),
        "block_k": (256, 512, 1024, 2048, 4096),
        "down_block_k": (128, 256, 512, 1024, 2048),
        "warps": (2, 4, 8),
        "pdl": (0, 1),
    }

    def why_illegal(self, p: Params, problem: ExpertsProblem, device: Device) -> str | None:
        if max(cdiv(problem.hidden, p["block_k"]), cdiv(problem.width, p["down_block_k"])) > 32:
            return "the loops over K are fully unrolled, and may have at most 32 steps"
        gate_up, down = values_per_thread(p, problem)
        if not (8 <= gate_up <= 32 and 8 <= down <= 64):
            return "each thread must hold 8 to 64 weights of a step in its registers"
        return None

    def suits(self, p: Params, problem: ExpertsProblem, m: int, device: Device) -> bool:
        # Two slots of one expert read its weights twice, so experts must seldom be shared.
        return (
            (m <= 2 or (m <= 32 and problem.rows_per_expert(m) <= 1))
            and covering(cdiv(problem.hidden, 16), 256, 4096) <= p["block_k"]
            and p["block_k"] <= covering(problem.hidden, 256, 4096)
            and cdiv(problem.width, p["down_block_k"]) <= max(16, problem.width // 1024)
            and p["down_block_k"] <= covering(problem.width, 128, 2048)
        )

    def guess(self, problem: ExpertsProblem, m: int, device: Device) -> Params:
        p = self._in_turn(problem)
        fits = not self.why_illegal(p, problem, device) and self.suits(p, problem, 1, device)
        return p if fits else self._overlapped(problem, device)[0]

    def seeds(self, problem: ExpertsProblem, m: int, device: Device) -> list[Params]:
        """The best programs with and without dependent launch are too unlike for one to lead to the other."""
        return [self._in_turn(problem), *self._overlapped(problem, device)]

    def _in_turn(self, problem: ExpertsProblem) -> Params:
        """Small programs, and no dependent launch."""
        places = next_power_of_2(problem.top_k)
        block_k = max(_step(problem.hidden, 256, 512), covering(cdiv(problem.hidden, 16), 256, 2048))
        return Params(
            block_n=min(2048 // block_k, 4),
            block_k=block_k,
            down_block_n=2,
            down_block_k=_step(problem.width, shortest=128, longest=1024 // places),
            warps=2,
            pdl=0,
        )

    def _overlapped(self, problem: ExpertsProblem, device: Device) -> list[Params]:
        """The down projection's programs that the SMs hold load their weights while the first kernel ends.

        A narrow expert would have too many, each with little to do. So the first gives each more outputs, in
        shorter steps. The others have smaller programs.
        """
        found, places = [self._smallest(problem, device)], next_power_of_2(problem.top_k)
        while True:
            outputs, step = found[0]["down_block_n"], found[0]["down_block_k"]
            larger = Params(found[0], down_block_n=2 * outputs, down_block_k=max(step // 2, GROUP))
            if (
                cdiv(problem.hidden, outputs) <= 8 * device.sm_count
                or places * outputs * problem.width > 8192
                or 2 * outputs not in self.parameters["down_block_n"]
                or self.why_illegal(larger, problem, device)
            ):
                return found
            found.insert(0, larger)

    def _smallest(self, problem: ExpertsProblem, device: Device) -> Params:
        """A step of either kernel has about 32 weights for each thread."""
        places = next_power_of_2(problem.top_k)
        block_k = _step(problem.hidden, shortest=256, longest=2048)
        down_block_k = _step(problem.width, shortest=128, longest=min(4096 // places, 2048))
        return Params(
            block_n=min(4096 // block_k, 8),
            block_k=block_k,
            down_block_n=max(4096 // (places * down_block_k), 1),
            down_block_k=down_block_k,
            warps=4,
            pdl=int(device.has_dependent_launch),
        )

    def smem_bytes(self, p: Params, problem: ExpertsProblem, device: Device) -> int:
        return 4 * 32 * p["warps"] * max(values_per_thread(p, problem))


def _step(k: int, shortest: int, longest: int) -> int:
    """Of the steps that cover K in at most 14, the longest of those that overhang its end least."""
    longest = max(longest, shortest)
    first = covering(cdiv(k, 14), shortest, longest)
    steps = (first << doublings for doublings in range((longest // first).bit_length()))
    return min(steps, key=lambda step: (-k % step, -step))


def guess_block_m(problem: ExpertsProblem, m: int) -> int:
    """The shortest tile that holds all the rows of most experts."""
    return covering(min(m, int(1.5 * problem.rows_per_expert(m)) + 1), 16, 128)


class GroupedFamily(ExpertsFamily):
    """Four steps: quantize and sort the slots by expert, two grouped GEMMs, and the weighted sum.

    A tile of the first GEMM has GROUP columns of the gate and as many of the up projection, so that it can
    quantize its own output.
    """

    def why_illegal(self, p: Params, problem: ExpertsProblem, device: Device) -> str | None:
        if problem.experts > MOST_SORTED_EXPERTS:
            return f"it sorts among at most {MOST_SORTED_EXPERTS} experts"
        return None

    def suits(self, p: Params, problem: ExpertsProblem, m: int, device: Device) -> bool:
        # A popular expert gets several times the average, but no expert gets more than M.
        rows, least = problem.rows_per_expert(m), self.parameters["block_m"][0]
        tallest = covering(min(m, int(8 * rows) + 1), least, 128)
        return (
            min(rows / 4, 64) <= p["block_m"] <= tallest
            and p["down_block_n"] <= covering(problem.hidden, 128, 256)
            and (m > 1 or problem.top_k * problem.width >= 32 * GROUP)
        )

    def _deepest(self, p: dict[str, int], problem: ExpertsProblem, device: Device, most: int) -> Params:
        """`p` with as many stages as fit in shared memory, up to `most`."""
        p = p | {name: self.parameters[name][0] for name in ("stages", "down_stages")}
        for name in ("stages", "down_stages"):
            for stages in self.parameters[name]:
                deeper = p | {name: stages}
                if stages <= most and self.smem_bytes(Params(deeper), problem, device) <= device.smem_bytes:
                    p = deeper
        return Params(p, pdl=int(device.has_dependent_launch))


class ExpertsTiled(GroupedFamily):
    """The portable family. A tile of under 64 rows is transposed, so that tokens fill the short side."""

    name = "experts_tiled"
    parameters: ClassVar = {
        "block_m": (16, 32, 64, 128),
        "down_block_n": (64, 128),
        "stages": (2, 3, 4, 5),
        "down_stages": (2, 3, 4, 5),
        "warps": (4, 8),
        "pdl": (0, 1),
    }

    def why_illegal(self, p: Params, problem: ExpertsProblem, device: Device) -> str | None:
        if p["block_m"] > 16 * p["warps"]:
            return "the accumulators do not fit in registers"
        return super().why_illegal(p, problem, device)

    def guess(self, problem: ExpertsProblem, m: int, device: Device) -> Params:
        # With more than 8 rows for each warp, the gated kernel's two products spill registers.
        block_m = min(guess_block_m(problem, m), 64)
        tile = {"block_m": block_m, "down_block_n": GROUP, "warps": max(block_m // 8, 4)}
        # With three stages of a short tile, two programs fit on an SM.
        p = self._deepest(tile, problem, device, most=4 if block_m == 64 else 3)
        # With the shortest tile, dependent launch gains at most 2% and loses up to 8%.
        return Params(p, pdl=0) if block_m == 16 else p

    def smem_bytes(self, p: Params, problem: ExpertsProblem, device: Device) -> int:
        def stages(count: int, columns: int) -> int:
            return count * ((p["block_m"] + columns) * GROUP + 4 * p["block_m"] + 64)

        return max(stages(p["stages"], 2 * GROUP), stages(p["down_stages"], p["down_block_n"])) + 1024


class ExpertsHopper(GroupedFamily):
    """Persistent and warp-specialized, like `hopper_precise`. Weights come by TMA; tokens are gathered."""

    name = "experts_hopper"
    portable = False
    parameters: ClassVar = {
        "block_m": (64, 128),
        "down_block_n": (128, 256),
        "stages": (3, 4, 5),
        "down_stages": (3, 4, 5, 6, 8),
        "pdl": (0, 1),
    }

    def why_illegal(self, p: Params, problem: ExpertsProblem, device: Device) -> str | None:
        if not device.has_wgmma:
            return "needs Hopper's wgmma"
        if problem.hidden % 16 or problem.width % 16:
            return "TMA needs 16-byte-aligned rows of weights"
        return super().why_illegal(p, problem, device)

    def guess(self, problem: ExpertsProblem, m: int, device: Device) -> Params:
        down_block_n = covering(problem.hidden, GROUP, 2 * GROUP)
        block_m = max(guess_block_m(problem, m), self.parameters["block_m"][0])
        tile = {"block_m": block_m, "down_block_n": down_block_n}
        return self._deepest(tile, problem, device, most=8)

    def smem_bytes(self, p: Params, problem: ExpertsProblem, device: Device) -> int:
        def stages(count: int, columns: int) -> int:
            return count * ((p["block_m"] + columns) * GROUP + 4 * p["block_m"] + 2 * columns)

        output = p["block_m"] * GROUP  # each consumer changes its output's layout 8 KiB at a time
        gate_up, down = stages(p["stages"], 2 * GROUP), stages(p["down_stages"], p["down_block_n"])
        return max(gate_up, down) + output + 1024

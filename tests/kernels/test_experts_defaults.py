"""The untuned configs of routed experts, and where a search starts, against measured times.

Tiles were ranked on an H100, and dependent launch was judged on an H200.
"""

import pytest

from autotune._resolve.buckets import EDGES
from autotune_kernels.config import Config
from autotune_kernels.device import SHORT_NAMES, Device
from autotune_kernels.experts_problem import ExpertsProblem
from autotune_kernels.legality import search_space, why_illegal
from autotune_kernels.operations.experts import EXPERTS
from autotune_kernels.operations.spec import Hints

H100 = SHORT_NAMES["h100"]
_TILED = {"down_block_n": 128, "stages": 3, "down_stages": 3, "warps": 4, "pdl": 1}
_HOPPER = {"down_block_n": 256, "pdl": 1}
GROUPED = {
    "t16": Config.of("experts_tiled", block_m=16, **_TILED | {"pdl": 0}),
    "t32": Config.of("experts_tiled", block_m=32, **_TILED),
    "h64": Config.of("experts_hopper", block_m=64, stages=5, down_stages=5, **_HOPPER),
    "h128": Config.of("experts_hopper", block_m=128, stages=4, down_stages=4, **_HOPPER),
}
# The block_n, block_k, down_block_n and down_block_k with which `experts_gemv` was timed.
GEMV = {
    (128, 8, 2048, 768): (2, 2048, 2, 256),
    (256, 8, 7168, 256): (4, 1024, 2, 256),
    (128, 8, 4096, 384): (2, 2048, 4, 128),
    (8, 2, 4096, 3584): (2, 2048, 4, 512),
}
# At each M, the kinds of blockwise config that were within 3% of the fastest, which comes first.
MS = (1, 4, 16, 64, 256, 1024, 4096)
FASTEST = {
    (128, 8, 2048, 768): ("gemv", "gemv", "t16", "t16 t32", "t32 t16 t64", "h128", "h128"),
    (256, 8, 7168, 256): ("gemv", "gemv", "t16", "t16 t32", "t16 t32", "h64 t32 t64", "h128"),
    (128, 8, 4096, 384): ("gemv", "gemv", "t16", "t16 t32", "t32 t64", "h128", "h128"),
    (8, 2, 4096, 3584): ("gemv", "t16", "t16 h64", "t32 h64", "h128", "h128", "h128"),
}
every_cell = pytest.mark.parametrize(
    ("sizes", "m", "kinds"),
    [(sizes, m, kinds.split()) for sizes, row in FASTEST.items() for m, kinds in zip(MS, row, strict=True)],
    ids=str,
)


def kind_of(config):
    if config.kernel == "experts_gemv":
        return "gemv"
    return next((kind for kind, timed in GROUPED.items() if timed == config), None)


def as_timed(kind, sizes):
    blocks = dict(zip(("block_n", "block_k", "down_block_n", "down_block_k"), GEMV[sizes], strict=True))
    return GROUPED.get(kind) or Config.of("experts_gemv", **blocks, warps=4, pdl=1)


@every_cell
def test_the_default_is_of_a_kind_within_3_percent_of_the_fastest(sizes, m, kinds):
    assert kind_of(EXPERTS.default(ExpertsProblem(*sizes, "blockwise"), m, H100)) in kinds


@every_cell
def test_a_search_starts_with_the_fastest_config(sizes, m, kinds):
    problem, fastest = ExpertsProblem(*sizes, "blockwise"), as_timed(kinds[0], sizes)
    assert fastest in [seed.config for seed in EXPERTS.seeds(problem, [m], H100, Hints(None, [], []))]
    assert {fastest, EXPERTS.default(problem, m, H100)} <= set(search_space(problem, m, H100))


@pytest.mark.parametrize(
    "problem", [ExpertsProblem(128, 8, 2048, 768), ExpertsProblem(16, 8, 4096, 1536, ep=8)]
)
def test_the_default_groups_the_slots_of_eight_tokens(problem):
    """On an H200, the matrix-vector kernels took 1.3 and 1.6 times as long there."""
    assert [kind_of(EXPERTS.default(problem, m, H100)) for m in (4, 8)] == ["gemv", "t16"]


@pytest.mark.parametrize("sizes", FASTEST, ids=str)
def test_one_token_defaults_to_small_programs_with_no_dependent_launch(sizes):
    """On an H200, the best config with dependent launch took 4% to 18% longer than the best without."""
    default = EXPERTS.default(ExpertsProblem(*sizes, "blockwise"), 1, H100)
    assert (kind_of(default), default.params["warps"], default.params["pdl"]) == ("gemv", 2, 0)


@pytest.mark.parametrize("sizes", FASTEST, ids=str)
def test_one_start_with_dependent_launch_has_at_most_eight_down_programs_for_each_sm(sizes):
    problem = ExpertsProblem(*sizes, "blockwise")
    seeds = [seed.config for seed in EXPERTS.seeds(problem, [1], H100, Hints(None, [], []))]
    outputs = max(c.params["down_block_n"] for c in seeds if kind_of(c) == "gemv" and c.params["pdl"])
    assert problem.hidden / outputs <= 8 * H100.sm_count


@pytest.mark.parametrize("sizes", [(8, 2, 4096, 14336), (16, 2, 6144, 10752), (256, 8, 16384, 2048)], ids=str)
def test_a_large_expert_s_default_is_one_that_a_search_tries(sizes):
    problem = ExpertsProblem(*sizes)
    assert EXPERTS.default(problem, 1, H100) in search_space(problem, 1, H100)


@pytest.mark.parametrize("top_k", [1, 2, 6, 10, 40])
@pytest.mark.parametrize(("hidden", "width"), [(7168, 96), (7168, 512), (16384, 2048), (65536, 128)])
def test_a_layer_has_at_most_five_defaults_and_all_are_legal(top_k, hidden, width):
    problem = ExpertsProblem(64, top_k, hidden, width)
    defaults = {EXPERTS.default(problem, m, H100) for m in EDGES}
    assert len(defaults) <= 5 and not any(why_illegal(config, problem, H100) for config in defaults)


@pytest.mark.parametrize(
    ("width", "device", "portable"),
    [
        (768, H100, True),
        (776, H100, False),
        (768, Device("NVIDIA L40", 89, 142), False),
        (768, Device("NVIDIA B200", 100, 148), False),
    ],
    ids=["asked-for", "refused-by-tma", "sm89", "sm100"],
)
def test_the_default_is_portable_where_the_hopper_kernel_cannot_run(width, device, portable):
    problem = ExpertsProblem(128, 8, 2048, width)
    for m in EDGES:
        config = EXPERTS.default(problem, m, device, portable=portable)
        assert EXPERTS.is_portable(config) and not why_illegal(config, problem, device)

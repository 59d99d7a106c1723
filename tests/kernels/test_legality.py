import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autotune_kernels.config import Config, Params
from autotune_kernels.device import SHORT_NAMES, Device
from autotune_kernels.legality import search_space, why_illegal
from autotune_kernels.operations.dense import default_fp8
from autotune_kernels.problem import Problem
from autotune_kernels.registry import FAMILIES
from kernel_cases import RECIPES

H100 = SHORT_NAMES["h100"]
RTX_4090 = Device("NVIDIA GeForce RTX 4090", 89, 128)
quick = settings(derandomize=True, deadline=None, database=None)

devices = st.sampled_from([H100, RTX_4090, Device("B200", 100, 148), Device("RTX 5090", 120, 170)])
sizes = st.integers(1, 300) | st.integers(1, 70_000) | st.integers(1, 500).map(lambda size: 128 * size)
problems = st.builds(
    lambda n, k, fields: Problem(n, k, **fields), sizes, sizes, st.sampled_from([*RECIPES.values()])
)


@st.composite
def configs(draw):
    family = draw(st.sampled_from([*FAMILIES.values()]))
    return Config.of(family.name, **{name: draw(st.sampled_from(v)) for name, v in family.parameters.items()})


@settings(quick, max_examples=300)
@given(problems, st.integers(1, 20_000), devices, st.booleans())
def test_every_layer_has_a_legal_default(problem, m, device, portable):
    config = default_fp8(problem, m, device, portable=portable)
    assert why_illegal(config, problem, device) is None
    assert FAMILIES[config.kernel].portable or not portable


@settings(quick, max_examples=15)
@given(problems, st.integers(1, 20_000), devices)
def test_every_cell_has_legal_configs_to_search_and_a_portable_one(problem, m, device):
    space = search_space(problem, m, device)
    assert len(set(space)) == len(space)
    assert not any(why_illegal(config, problem, device) for config in space)
    assert any(FAMILIES[config.kernel].portable and config.kernel != "scaled_mm" for config in space)


@settings(quick, max_examples=300)
@given(configs(), problems)
def test_a_small_gpu_gets_nothing_that_it_lacks(config, problem):
    if why_illegal(config, problem, RTX_4090) is None:
        assert FAMILIES[config.kernel].smem_bytes(config.params, problem, RTX_4090) <= 99 * 1024
        assert FAMILIES[config.kernel].portable
        assert not config.params.get("tma") and not config.params["pdl"]


@quick
@given(configs(), problems)
def test_a_gpu_with_no_fp8_gets_nothing(config, problem):
    a100 = Device("NVIDIA A100", 80, 108)
    assert "no FP8" in why_illegal(config, problem, a100)
    assert default_fp8(problem, 1, a100) is None


@quick
@given(st.text(), st.dictionaries(st.text(), st.integers()), problems)
def test_a_config_from_anywhere_gets_a_reason_and_no_error(kernel, params, problem):
    for name in (kernel, *FAMILIES):
        assert isinstance(why_illegal(Config(name, Params(params)), problem, H100), str)


def test_an_unknown_value_is_named():
    config = default_fp8(Problem(4096, 4096), 1, H100)
    changed = Config.of(config.kernel, **config.params | {"block_n": 3})
    assert "block_n must be one of" in why_illegal(changed, Problem(4096, 4096), H100)


def test_blockwise_is_always_precise_and_only_tensorwise_is_static():
    assert Problem(8, 8, "blockwise") == Problem(8, 8, "blockwise", precise=True)
    with pytest.raises(ValueError, match="no static"):
        Problem(8, 8, "rowwise", static=True)


def test_the_search_starts_from_a_tile_and_from_its_transpose():
    seeds = FAMILIES["hopper"].seeds(Problem(4096, 14336), 256, H100)
    assert {(64, 128), (128, 64)} <= {(seed["block_m"], seed["block_n"]) for seed in seeds}

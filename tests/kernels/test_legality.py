import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autotune.tuner.search import Search
from autotune_kernels.config import Config, Params
from autotune_kernels.device import SHORT_NAMES, Device
from autotune_kernels.experts_problem import ExpertsProblem
from autotune_kernels.families.gated import GATED
from autotune_kernels.legality import legal_configs, search_space, why_illegal
from autotune_kernels.operations import operation_of
from autotune_kernels.operations.dense import default_fp8
from autotune_kernels.operations.experts import EXPERTS
from autotune_kernels.operations.gated_mlp import GatedMlp
from autotune_kernels.operations.quantized_input import QuantizedInput
from autotune_kernels.operations.spec import Seed
from autotune_kernels.problem import Problem, pad_k
from autotune_kernels.registry import FAMILIES
from kernel_cases import RECIPES

H100 = SHORT_NAMES["h100"]
RTX_4090 = Device("NVIDIA GeForce RTX 4090", 89, 128)
B200 = Device("B200", 100, 148)
quick = settings(derandomize=True, deadline=None, database=None)

devices = st.sampled_from([H100, RTX_4090, B200, Device("RTX 5090", 120, 170)])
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


@pytest.mark.parametrize("device", [RTX_4090, H100, B200], ids=lambda device: f"sm{device.capability}")
@pytest.mark.parametrize("fusion", [GatedMlp.ending_in, QuantizedInput.of], ids=["gated", "quantized"])
@settings(quick, max_examples=8)
@given(problems, st.integers(1, 16) | st.integers(1, 20_000))
def test_a_fusion_has_legal_configs_to_search_and_each_family_a_seed(fusion, device, layer, m):
    problem = fusion(layer)
    operation, space = operation_of(problem), search_space(problem, m, device)
    assert len(set(space)) == len(space)
    assert not any(why_illegal(config, problem, device) for config in space)
    assert any(map(operation.is_portable, space))
    assert why_illegal(operation.default(problem, m, device), problem, device) is None
    for kernel in {config.kernel for config in space}:
        seeds = operation.families[kernel].seeds(problem, m, device)
        assert seeds or kernel not in GATED
        search = Search([config for config in space if config.kernel == kernel], problem)
        search.seed(Seed(Config(kernel, params), every_variant=True) for params in seeds)
        assert len(search._seeds) >= len(seeds)
        assert set(search._seeds) <= set(space)


@pytest.mark.parametrize(
    ("problem", "m", "device", "kernels"),
    [
        (GatedMlp(4096, 14336), 1, H100, {"gated_gemv", "gated_hopper"}),
        (GatedMlp(4096, 14336), 4096, H100, {"gated_hopper"}),
        (GatedMlp(4096, 14336, "blockwise"), 64, H100, {"gated_hopper_precise"}),
        (GatedMlp(2048, 10944, "blockwise"), 1, H100, set()),
        (GatedMlp(4096, 14336), 1, RTX_4090, {"gated_gemv"}),
        (GatedMlp(4096, 14336), 64, B200, set()),
    ],
)
def test_a_gated_kernel_is_searched_only_where_it_can_run(problem, m, device, kernels):
    assert {config.kernel for config in search_space(problem, m, device)} & GATED.keys() == kernels


@settings(quick, max_examples=300)
@given(configs(), problems)
def test_a_small_gpu_gets_nothing_that_it_lacks(config, problem):
    if why_illegal(config, problem, RTX_4090) is None:
        assert FAMILIES[config.kernel].smem_bytes(config.params, problem, RTX_4090) <= 99 * 1024
        assert FAMILIES[config.kernel].portable or config.kernel == "sliced"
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


@pytest.mark.parametrize(
    ("n", "k", "m", "searched"),
    [(576, 2048, 16, True), (2048, 4096, 256, True), (576, 2048, 257, False), (4096, 4096, 16, False)],
)
def test_sliced_is_searched_only_for_small_layers_and_batches(n, k, m, searched):
    assert any(config.kernel == "sliced" for config in search_space(Problem(n, k), m, H100)) == searched


@quick
@given(st.integers(1, 1024), st.integers(1, 8192), st.sampled_from([*RECIPES]), st.integers(1, 256), devices)
def test_sliced_starts_from_a_config_that_suits(n, k, recipe, m, device):
    family, problem = FAMILIES["sliced"], Problem(n, k, **RECIPES[recipe])
    guess = family.guess(problem, m, device)
    assert why_illegal(Config("sliced", guess), problem, device) is None
    assert family.suits(guess, problem, m, device)


def _experts(count, top_k, hidden, width, blockwise, ep):
    recipe, width = ("blockwise", pad_k(width)) if blockwise else ("rowwise", width)
    return ExpertsProblem(count, top_k, hidden, width, recipe, ep)


experts = st.builds(
    _experts, st.integers(1, 1024), st.integers(1, 32), sizes, sizes, st.booleans(), st.integers(1, 16)
)
batches = st.integers(1, 16) | st.integers(1, 20_000)


@settings(quick, max_examples=300)
@given(experts, batches, devices)
def test_every_layer_of_experts_has_a_legal_and_portable_default(problem, m, device):
    assert why_illegal(EXPERTS.default(problem, m, device), problem, device) is None
    config = EXPERTS.default(problem, m, device, portable=True)
    assert why_illegal(config, problem, device) is None and EXPERTS.is_portable(config)


@settings(quick, max_examples=25)
@given(experts, batches, devices)
def test_experts_have_legal_configs_to_search_and_a_portable_one(problem, m, device):
    space = search_space(problem, m, device)
    assert not any(why_illegal(config, problem, device) for config in space)
    assert any(map(EXPERTS.is_portable, space))


@pytest.mark.parametrize(
    ("m", "kernels"),
    [(1, {"gemv", "tiled", "hopper"}), (16, {"gemv", "tiled", "hopper"}), (64, {"tiled", "hopper"})],
)
def test_the_unsorted_kernel_is_searched_only_while_tokens_seldom_share_an_expert(m, kernels):
    space = search_space(ExpertsProblem(128, 8, 2048, 768), m, H100)
    assert set(map(EXPERTS.config_label, space)) == kernels


@settings(quick, max_examples=10)
@given(problems, st.integers(1, 20_000), st.booleans())
def test_skipping_by_the_free_parameters_loses_no_config(layer, m, gated):
    problem = GatedMlp.ending_in(layer) if gated else layer
    families = operation_of(problem).families
    suited = [c for c in legal_configs(problem, H100) if families[c.kernel].suits(c.params, problem, m, H100)]
    assert search_space(problem, m, H100) == suited

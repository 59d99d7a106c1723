"""Kernels compiled for named GPUs, with none present. `scripts/test` runs this on two releases of Triton."""

import re
import subprocess
import sys

import pytest
import torch
import triton

from autotune_kernels.config import Config
from autotune_kernels.device import SHORT_NAMES, Device
from autotune_kernels.experts_plans import compile_experts_plan
from autotune_kernels.experts_problem import ExpertsProblem
from autotune_kernels.families.gated import GATED
from autotune_kernels.gpu.producers import RmsNorm, SiluMul
from autotune_kernels.gpu.quantize import Quantizer
from autotune_kernels.internals import compile_only_for
from autotune_kernels.legality import legal_configs
from autotune_kernels.operations.dense import default_fp8
from autotune_kernels.operations.experts import default_experts
from autotune_kernels.operations.gated_mlp import GatedMlp
from autotune_kernels.plans import compile_gated_plan, compile_plan
from autotune_kernels.problem import Problem
from autotune_kernels.registry import EXPERT_FAMILIES, FAMILIES
from kernel_cases import RECIPES, configs_for, expert_configs_for, gated_configs_for

TARGETS = {
    "sm89": Device("NVIDIA L40", 89, 142),
    "sm90": SHORT_NAMES["h100"],
    "sm100": Device("NVIDIA B200", 100, 148),
    "sm120": Device("NVIDIA GeForce RTX 5090", 120, 170),
}


@pytest.fixture(autouse=True)
def _restore_driver():
    active = triton.runtime.driver._active
    yield
    triton.runtime.driver.set_active(active)


def assert_fits(config, problem, device):
    compile_only_for(device)
    compiled = compile_plan(config, problem, device).launch.compiled
    if config.kernel != "scaled_mm":
        assert compiled.metadata.shared <= FAMILIES[config.kernel].smem_bytes(config.params, problem, device)
    return compiled


def every_path():
    for target, device in TARGETS.items():
        for recipe in RECIPES if target == "sm90" else ("rowwise", "blockwise"):
            problem = Problem(4208, 2520, **RECIPES[recipe], bias=True)
            for name, config in configs_for(problem, device, device.has_dependent_launch).items():
                if recipe != "tensorwise" or name == "scaled_mm-tensor":  # the rest are those of rowwise
                    yield pytest.param(config, problem, device, id=f"{target}-{recipe}-{name}")


@pytest.mark.parametrize(("config", "problem", "device"), list(every_path()))
def test_compiles_within_the_shared_memory_it_declares(config, problem, device):
    assert_fits(config, problem, device)


def every_gated_path():
    for target, device in TARGETS.items():
        for recipe in ("rowwise", "precise", "blockwise") if target == "sm90" else ("rowwise", "blockwise"):
            mlp = GatedMlp(2520, 4224, **RECIPES[recipe])
            for name, config in gated_configs_for(mlp, device, device.has_dependent_launch).items():
                yield pytest.param(config, mlp.gate_up, device, id=f"{target}-{recipe}-{name}")


@pytest.mark.parametrize(("config", "gate_up", "device"), list(every_gated_path()))
def test_a_gated_kernel_compiles_within_the_shared_memory_it_declares(config, gate_up, device):
    compile_only_for(device)
    compiled = compile_gated_plan(config, gate_up, device).launch.compiled
    assert compiled.metadata.shared <= GATED[config.kernel].smem_bytes(config.params, gate_up, device)


def compile_experts(config, problem, device, fp8=True):
    compile_only_for(device)
    compiled = [launch.compiled for launch in compile_experts_plan(config, problem, device, fp8).launches]
    declared = EXPERT_FAMILIES[config.kernel].smem_bytes(config.params, problem, device)
    assert max(kernel.metadata.shared for kernel in compiled) <= declared
    return compiled


EXPERTS = ExpertsProblem(32, 6, 1040, 256, "blockwise")


def every_experts_path():
    for target, device in TARGETS.items():
        for problem in (EXPERTS, ExpertsProblem(32, 6, 1040, 176))[: 2 if target == "sm90" else 1]:
            for name, config in expert_configs_for(problem, device, device.has_dependent_launch).items():
                yield pytest.param(config, problem, device, id=f"{target}-{problem.recipe}-{name}")


@pytest.mark.parametrize(("config", "problem", "device"), list(every_experts_path()))
def test_experts_compile_within_the_shared_memory_they_declare(config, problem, device):
    compile_experts(config, problem, device)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("recipe", ["rowwise", "blockwise"])
def test_the_default_for_few_tokens_compiles_with_expert_parallelism(target, recipe):
    problem, device = ExpertsProblem(8, 6, 1040, 256, recipe, ep=4), TARGETS[target]
    _, down = compile_experts(default_experts(problem, 1, device), problem, device)
    assert down.name == "local_down_gemv"


@pytest.mark.parametrize("device", [Device("NVIDIA A10", 86, 72), TARGETS["sm90"]], ids=["sm86", "sm90"])
@pytest.mark.parametrize("m", [1, 4096])
def test_experts_compile_for_16_bit_weights_even_with_no_fp8(device, m):
    compile_experts(default_experts(EXPERTS, m, device, portable=True), EXPERTS, device, fp8=False)


@pytest.mark.parametrize("name", ["hopper", "hopper-overlapped"])
def test_the_grouped_hopper_kernel_gathers_16_bytes_at_a_time_and_overlaps_its_wgmmas(name):
    config = expert_configs_for(EXPERTS, TARGETS["sm90"], pdl=True)[name]
    for kernel in compile_experts(config, EXPERTS, TARGETS["sm90"])[1:3]:
        sass = kernel.asm["sass"]
        assert sass.count("WARPGROUP.DEPBAR") < sass.count("QGMMA")
        assert "LDGSTS.E.BYPASS.128" in sass and "STG.E.128" in sass


@pytest.mark.parametrize("recipe", ["rowwise", "blockwise"])
def test_the_gemv_meets_no_barrier_until_its_last_sum(recipe):
    """A change of layout between its operands would put one in every step."""
    config = Config.of("gemv", block_n=8, block_k=256, warps=4, pdl=1)
    assert assert_fits(config, Problem(4096, 4096, recipe), TARGETS["sm90"]).asm["ptx"].count("bar.sync") <= 2


def sliced_sass(problem, quantized=False):
    device = TARGETS["sm90"]
    compile_only_for(device)
    config = configs_for(problem, device, pdl=True)["sliced"]
    return compile_plan(config, problem, device, quantized=quantized).launch.compiled.asm["sass"]


@pytest.mark.parametrize(
    ("problem", "quantized"),
    [
        (Problem(2048, 1368), False),
        (Problem(512, 9000, dtype="float16"), False),
        (Problem(2048, 1368, "blockwise"), True),
    ],
    ids=["masked", "looped", "quantized"],
)
def test_sliced_loads_16_bytes_at_a_time_into_registers(problem, quantized):
    sass = sliced_sass(problem, quantized)
    assert not re.search(r"LDG\.E\.(U8|U16|64)|\bSTL\b", sass)
    assert re.search(r"\b(STS|LDS|BAR)\b", sass).start() > sass.rindex("LDG.E.128")
    # Weights bypass L1, which marks their loads. Only they are loaded before the previous kernel has ended.
    early = sass[: sass.index("ACQBULK")]
    assert early.count("LDG.E.128") == early.count("LDG.E.128.STRONG") >= 6


def test_sliced_does_not_grow_with_a_long_k():
    long, longer = (sliced_sass(Problem(512, k, dtype="float16")) for k in (9000, 9000 + 65536))
    assert long.count("HMMA") == longer.count("HMMA") > 0


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("recipe", ["rowwise", "blockwise"])
@pytest.mark.parametrize("kernel", ["swapped", "sliced", "tiled"])
def test_the_largest_legal_config_fits(target, recipe, kernel):
    problem, device = Problem(4096, 4096, recipe), TARGETS[target]
    legal = [config for config in legal_configs(problem, device) if config.kernel == kernel]
    assert_fits(
        max(legal, key=lambda c: FAMILIES[kernel].smem_bytes(c.params, problem, device)), problem, device
    )


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("m", [1, 16, 4096])
def test_the_default_compiles(target, m):
    problem = Problem(4096, 4096)
    assert_fits(default_fp8(problem, m, TARGETS[target]), problem, TARGETS[target])


@pytest.mark.parametrize("recipe", ["rowwise", "blockwise"])
@pytest.mark.parametrize(("m", "n"), [(16, 4096), (512, 4096), (512, 6144), (4096, 4096)])
def test_hopper_kernels_neither_spill_nor_wait_after_each_wgmma(recipe, m, n):
    problem, device = Problem(n, 4096, recipe, bias=True), TARGETS["sm90"]
    sass = assert_fits(default_fp8(problem, m, device), problem, device).asm["sass"]
    assert sass.count("WARPGROUP.DEPBAR") < sass.count("QGMMA")
    spills = re.search(r"\bSTL\b", sass)
    if spills and not triton.__version__.startswith("3.6."):
        # The defaults are fitted to 3.6. On another release a spill costs speed, which a search would find.
        pytest.xfail(f"spills registers on Triton {triton.__version__}")
    assert not spills


@pytest.mark.parametrize(("name", "barriers"), [("hopper-folded", 6), ("hopper-two-consumers", 8)])
def test_no_barrier_is_set_up_and_left_unused(name, barriers):
    problem, device = Problem(4096, 4096), TARGETS["sm90"]
    ptx = assert_fits(configs_for(problem, device, pdl=True)[name], problem, device).asm["ptx"]
    assert ptx.count("mbarrier.init") == barriers


@pytest.mark.parametrize("name", ["precise", "precise-side-panel-plain", "precise-two-consumers"])
def test_a_stage_is_freed_only_once_every_warp_has_read_its_scales(name):
    """One thread frees a stage for its whole warpgroup. The barrier before that is inserted by Triton."""
    problem, device = Problem(4096, 4096, "blockwise"), TARGETS["sm90"]
    sass = assert_fits(configs_for(problem, device, pdl=True)[name], problem, device).asm["sass"]
    kinds = r"(?P<wait>TRYWAIT)|(?P<read>LDS R\d)|(?P<sync>BAR\.SYNC)|(?P<free>ARRIVE\.TRANS64\.A1T0)"
    events = " ".join(found.lastgroup for found in re.finditer(kinds, sass))
    in_order = " ".join(re.findall(r"wait (?:sync |read )+sync free", events))
    assert in_order.count("read") == events.count("read") > 0


def test_small_batches_reach_the_fp8_tensor_cores():
    problem, device = Problem(4096, 4096), TARGETS["sm90"]
    config = Config("swapped", FAMILIES["swapped"].guess(problem, 4, device))
    assert re.search(r"wgmma\.mma_async\S*e4m3\.e4m3", assert_fits(config, problem, device).asm["ptx"])


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("scaling", ["token", "static", "group"])
@pytest.mark.parametrize("producer", ["quantize", "silu_mul", "rms_norm"])
def test_producers_load_sixteen_bytes_at_a_time(target, scaling, producer):
    k, device = 14336 if target == "sm90" else 1024, TARGETS[target]
    compile_only_for(device)
    pdl = int(device.has_dependent_launch)
    x = torch.empty(2, k, dtype=torch.bfloat16, device="meta")
    scale = torch.empty(1, device="meta") if scaling == "static" else None
    kernel, operands = {
        "quantize": (Quantizer(k, scaling, pdl), [x]),
        "silu_mul": (SiluMul(k, scaling, pdl, 2 * k, 2 * k), [x, x]),
        "rms_norm": (RmsNorm(k, scaling, pdl, k, k), [x, x[0], 1e-6, x]),
    }[producer]
    kernel(*operands, scale)
    loads = re.findall(r"ld\.global\S*", kernel.launch.compiled.asm["ptx"])
    narrow = [load for load in loads if not re.search(r"\.(v4\.b32|v2\.b64|v8\.b32|v4\.b64)$", load)]
    assert len(narrow) == (scaling == "static")
    assert len(loads) > len(narrow)


def test_a_kernel_s_cache_key_does_not_depend_on_which_came_before():
    program = """
import sys, importlib
for module, name in (word.split(".") for word in sys.argv[1:]):
    print(name, getattr(importlib.import_module("autotune_kernels.gpu." + module), name).cache_key)
"""
    names = [f"{name}.{name}" for name in FAMILIES if name != "scaled_mm"]
    names += ["quantize.quantize_rows", "producers.silu_mul_quantize", "producers.rms_norm_quantize"]
    names += ["experts_gemv.down_gemv", "experts_tiled.grouped_gemm", "experts_hopper.experts_hopper"]
    forwards, backwards = (
        subprocess.check_output([sys.executable, "-c", program, *order], text=True).splitlines()
        for order in (names, names[::-1])
    )
    assert len(forwards) == len(names) and forwards == backwards[::-1]

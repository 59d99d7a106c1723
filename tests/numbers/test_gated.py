"""The kernels with a SwiGLU epilogue, on awkward shapes and values, in every recipe."""

import random
from dataclasses import replace

import pytest
import torch

from autotune.runtime import producers
from autotune.runtime.gated_runner import GatedRunner
from autotune.runtime.runner import runner_for
from autotune_kernels import reference
from autotune_kernels.families.gated import GATED
from autotune_kernels.legality import legal_configs
from autotune_kernels.operations.gated_check import hidden_activations
from autotune_kernels.operations.gated_mlp import GatedMlp, gives_fp8
from autotune_kernels.reference import Quantized, Weight
from kernel_cases import RECIPES, gated_configs_for
from rig import (
    DEVICE,
    INTERPRETED,
    ON_GPU,
    STATIC_SCALE,
    WHERE,
    needs_gpu,
    needs_kernels,
    randn,
    runnable,
    worst_row_error,
)

pytestmark = needs_kernels
GUARD = 4096


def cases(hidden, width, recipes=("rowwise", "precise", "static", "blockwise")):
    mlps = {name: GatedMlp(hidden, width, **RECIPES[name]) for name in recipes}
    return [
        pytest.param(mlp, config, id=f"{hidden}x{width}-{recipe}-{name}")
        for recipe, mlp in mlps.items()
        for name, config in gated_configs_for(mlp, DEVICE, ON_GPU and DEVICE.has_dependent_launch).items()
        if not INTERPRETED or config.kernel == "gated_gemv"
    ]


every_kernel = pytest.mark.parametrize(("mlp", "config"), cases(512, 128 if INTERPRETED else 384, RECIPES))


class Mlp:
    def __init__(self, mlp, config, dtype="bfloat16", joined=None):
        self.mlp, self.config, self.dtype = mlp, config, getattr(torch, dtype)
        self.gate_up = replace(mlp.gate_up, dtype=dtype)
        scale = torch.full((1,), STATIC_SCALE, device=WHERE) if mlp.static else None
        joined = randn(2 * mlp.width, mlp.hidden) * 4 / mlp.hidden**0.5 if joined is None else joined
        self.weight = reference.quantize_weight(joined, mlp.recipe, scale)
        down = randn(mlp.hidden, mlp.width) / 16
        self.down = reference.quantize_weight(down, mlp.recipe, None if scale is None else scale * 8)
        problem = replace(mlp.down, dtype=dtype)
        last = runner_for((runnable(problem)["swapped"],), problem, DEVICE, 0 if ON_GPU else None)
        self.runner = GatedRunner(config, self.gate_up, DEVICE, last)

    def input(self, m):
        return randn(m, self.mlp.hidden, self.dtype)

    def halves(self):
        """The gate and the up projection, as a model that does not join them holds them."""
        values, scales = self.weight.values.chunk(2), self.weight.scale.chunk(2)
        return [
            Weight(v.clone(), s.clone(), self.weight.input_scale) for v, s in zip(values, scales, strict=True)
        ]

    def hidden(self, x, gate=None, up=None):
        found = self.runner.hidden(x, gate or self.weight, up)
        assert isinstance(found, Quantized) == gives_fp8(self.config, self.gate_up)
        return reference.dequantize_input(found, self.mlp.width) if isinstance(found, Quantized) else found

    def exact(self, x):
        """FP32, from the same quantized input."""
        if not isinstance(x, Quantized) and GATED[self.config.kernel].input_scaling(
            self.config.params, self.gate_up
        ):
            x = reference.quantize_input(x, self.gate_up.scaling, self.weight.input_scale)
        return hidden_activations(x, self.weight, self.mlp.hidden)

    def assert_right(self, hidden, x):
        want = self.exact(x)
        if not gives_fp8(self.config, self.gate_up):
            assert worst_row_error(hidden, want) < 0.02
            return
        # Rounding moves a value by up to 1/16. One that is nearly halfway between two of FP8's may go either
        # way, and the rest must round as the reference's do.
        assert worst_row_error(hidden, want) < 0.065
        rounded = reference.dequantize_input(reference.quantize_input(want, "group"), self.mlp.width)
        assert ((hidden - rounded).abs() > 0.005 * want.abs().amax(1, keepdim=True)).float().mean() < 0.05


def check_between_guards(model, m, monkeypatch):
    """Each of the call's allocations lies between guard values, and starts out poisoned."""
    blocks, new_empty = [], torch.Tensor.new_empty

    def guarded(like, shape, dtype=None, **others):
        if dtype is None:  # the interpreter's own
            return new_empty(like, shape, **others)
        size = torch.Size(shape).numel() * dtype.itemsize
        blocks.append(torch.full((2 * GUARD + size,), 0xFF, dtype=torch.uint8, device=like.device))
        return blocks[-1][GUARD:-GUARD].view(dtype).view(shape)

    x = model.input(m)
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "new_empty", guarded)
        joined = model.hidden(x)
    model.assert_right(joined, x)
    assert blocks and all(
        (block[:GUARD] == 0xFF).all() and (block[-GUARD:] == 0xFF).all() for block in blocks
    )
    assert torch.equal(model.hidden(x, *model.halves()), joined)


SHAPES = [
    (64, 2),
    (192, 130),
    (320, 128),
    (1368, 40 if INTERPRETED else 4200),
    (2520, 128 if INTERPRETED else 4224),
]


@pytest.mark.parametrize(("mlp", "config"), [case for shape in SHAPES for case in cases(*shape)])
def test_odd_shapes_are_right_joined_or_not_and_stay_inside_their_memory(mlp, config, monkeypatch):
    model = Mlp(mlp, config)
    for m in [2] if INTERPRETED else (1, 19, 1300):
        check_between_guards(model, m, monkeypatch)


@needs_gpu
@pytest.mark.parametrize("seed", range(40))
def test_a_random_legal_config_is_right_on_a_random_shape(seed, monkeypatch):
    draw = random.Random(seed)
    mlp = GatedMlp(
        *draw.choice([(2520, 2176), (1024, 1152), (333, 640)]), **draw.choice(list(RECIPES.values()))
    )
    model = Mlp(mlp, draw.choice([config for config in legal_configs(mlp, DEVICE) if config.kernel in GATED]))
    for m in (draw.randint(1, 20), draw.randint(21, 2100)):
        check_between_guards(model, m, monkeypatch)


@every_kernel
def test_zeros_give_exactly_zero(mlp, config):
    joined = randn(2 * mlp.width, mlp.hidden) / 8
    joined[3] = joined[mlp.width + 5] = joined[:128, 128:256] = 0
    model = Mlp(mlp, config, joined=joined)
    x = model.input(4)
    x[1] = x[2, :128] = 0
    hidden = model.hidden(x)
    model.assert_right(hidden, x)
    assert not hidden[1].any() and not hidden[:, [3, 5]].any()


@every_kernel
def test_huge_and_tiny_values_stay_finite_and_right(mlp, config):
    model = Mlp(mlp, config)
    x = model.input(5)
    x[0, 7], x[1, 200], x[2, 300] = 449, 6e4, -1e6
    x[3] *= 1e-6
    hidden = model.hidden(x)
    assert hidden.isfinite().all()
    model.assert_right(hidden, x)


@every_kernel
def test_nan_and_infinity_stay_in_their_rows(mlp, config):
    model = Mlp(mlp, config)
    x = model.input(5)
    clean = model.runner(x, model.weight, None, model.down, None)
    x[1, 5], x[3, 400] = float("nan"), float("inf")
    y = model.runner(x, model.weight, None, model.down, None)
    assert not y[[1, 3]].isfinite().any() and torch.equal(y[::2], clean[::2])


@every_kernel
def test_the_whole_mlp_is_right_and_repeats_exactly_on_any_view(mlp, config):
    model = Mlp(mlp, config)
    x = model.input(6)
    quantized = producers.quantize(x, mlp.recipe, model.weight.input_scale)
    model.assert_right(model.hidden(quantized), quantized)
    for source in (quantized, x):
        y = model.runner(source, model.weight, None, model.down, None)
        assert (
            worst_row_error(y, reference.linear(model.exact(source), model.down, None, mlp.width, None))
            < 0.06
        )
        again = [
            model.runner(source, model.weight, None, model.down, None)
            for _ in range(1 if INTERPRETED else 100)
        ]
        assert (torch.stack(again) == y).all()
    for view in (
        x.t().contiguous().t().view(2, 3, -1),
        torch.cat([x[0, :1], x.flatten()])[1:].view(1, 6, -1),
        x.repeat_interleave(2, 1)[:, ::2].view(1, 2, 3, -1),
    ):
        assert torch.equal(model.runner(view, *model.halves(), model.down, None), y.view(*view.shape))
    assert torch.equal(
        model.runner(x[0].expand(6, -1), model.weight, None, model.down, None), y[0].expand(6, -1)
    )
    assert worst_row_error(model.runner(x[0], model.weight, None, model.down, None)[None], y[:1]) < 0.02


@pytest.mark.parametrize(("mlp", "config"), cases(512, 128, ["rowwise", "blockwise"]))
def test_float16(mlp, config):
    model = Mlp(mlp, config, "float16")
    x = model.input(3)
    model.assert_right(model.hidden(x), x)


@pytest.mark.parametrize(
    ("mlp", "config"), cases(8192 if INTERPRETED else 28672, 128, ["precise", "blockwise"])
)
def test_precise_accumulation_holds_on_positive_data(mlp, config):
    model = Mlp(mlp, config, joined=torch.rand(256, mlp.hidden, device=WHERE).bfloat16() / 1024)
    x = torch.rand(1, mlp.hidden, device=WHERE).bfloat16()
    # An FP8 output is rounded by up to 1/16, except for each group's largest value, which its scale holds.
    found, want = (hidden.amax(1, keepdim=True) for hidden in (model.hidden(x), model.exact(x)))
    assert worst_row_error(found, want) < 0.005
    assert gives_fp8(config, model.gate_up) or worst_row_error(model.hidden(x), model.exact(x)) < 0.005


@needs_gpu
@pytest.mark.parametrize("recipe", ["rowwise", "blockwise"])
@pytest.mark.parametrize(("hidden", "width"), [(128, 32768), (8192, 128)], ids=["output", "input"])
def test_the_last_rows_are_right_past_two_billion_elements(recipe, hidden, width):
    if torch.cuda.mem_get_info()[0] < 10 << 30:
        pytest.skip("needs 10 GB of free GPU memory")
    mlp = GatedMlp(hidden, width, recipe)
    x = torch.randn(2**31 // max(hidden, width) + 64, hidden, device=WHERE, dtype=torch.bfloat16)
    for config in gated_configs_for(mlp, DEVICE, DEVICE.has_dependent_launch).values():
        model = Mlp(mlp, config)
        found = model.runner.hidden(x, model.weight, None)
        if isinstance(found, Quantized):
            found = reference.dequantize_input(
                Quantized(found.values[-100:], found.scale[:, -100:]), mlp.width
            )
        model.assert_right(found[-100:].clone(), x[-100:])
        del found
    torch.cuda.empty_cache()

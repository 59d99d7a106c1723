"""Which layers `convert` takes, what they keep, and what it says of them."""

import copy
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional

import autotune
from autotune import AutotuneError, InputError
from autotune_kernels.device import Device
from layers.tiny import (
    BF16,
    IDS,
    LLAMA_SHAPES,
    causal_lm,
    converted,
    error,
    linear,
    logits,
    reasons,
    rows,
    stack,
    weights,
)

SQUARE = (128, 128)


@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise", "blockwise"])
def test_a_llama_runs_in_fp8_with_its_head_alone(gpu, recipe):
    gpu.tune(*LLAMA_SHAPES, recipe=recipe)
    model = causal_lm()
    before = logits(model)
    summary = autotune.convert(model, recipe=recipe)
    assert weights(summary) == ["fp8"] * 14 + [None]
    assert type(model.lm_head) is nn.Linear and "a head" in reasons(summary)["lm_head"]
    assert 0 < error(logits(model), before) < 0.1
    assert model.generate(IDS, min_new_tokens=3, max_new_tokens=3).shape == (1, 11)
    assert summary.untuned == ()
    assert not any(module.training for module in model.modules())


def test_the_head_and_routers_come_only_when_named(gpu):
    def build():
        parts = {"router": linear(8, 128), "proj": linear(*SQUARE), "lm_head": linear(96, 128)}
        return nn.ModuleDict(parts)

    for include, expected in [
        ((), ["proj"]),
        (["head"], ["proj", "lm_head"]),
        (["router"], ["router", "proj"]),
    ]:
        model = build()
        autotune.convert(model, include=include, filter=lambda name, layer: True)
        assert converted(model) == expected


def test_a_filter_sees_names_and_layers():
    model = stack(SQUARE, SQUARE, (64, 128))
    summary = autotune.convert(model, filter=lambda name, layer: name != "0" and layer.out_features > 64)
    assert converted(model) == ["1"]
    assert "filter" in reasons(summary)["0"]


def test_a_second_convert_takes_only_what_the_first_left():
    model = stack(SQUARE, SQUARE)
    autotune.convert(model, filter=lambda name, layer: name == "0")
    first = model[0]
    summary = autotune.convert(model, recipe="blockwise")
    assert model[0] is first and converted(model) == ["0", "1"]
    assert reasons(summary)["0"] == "it was converted before"


@pytest.mark.parametrize(
    ("budget", "expected"),
    [
        (0, ["fp8", "fp8", "fp8", "fp8"]),
        (0.6, ["fp8", "fp8", "fp8", "fp8"]),
        (0.8, ["fp8", "both", "fp8", "fp8"]),
        (1.1, ["both", "both", "fp8", "fp8"]),
        (float("inf"), ["both", "both", "fp8", "fp8"]),
    ],
)
def test_second_copies_go_where_they_gain_most(gpu, budget, expected):
    shapes = [(128, 512), (512, 128), (256, 256), (64, 1024)]
    # The last loses to BF16 only by the margin for noise, so it gains nothing.
    for shape, few in zip(shapes, (44.0, 80.0, 20.0, 39.5), strict=True):
        gpu.tune(shape, few=few)
    model = stack(*shapes)
    summary = autotune.convert(model, memory_budget=budget)
    assert weights(summary) == expected
    assert [layer.weight is not None for layer in model] == [kind == "both" for kind in expected]
    assert summary.bytes_after == sum(tensor.nbytes for tensor in model.state_dict().values())
    assert summary.bytes_after <= max(budget, 0.53) * summary.bytes_before
    assert ("slower than BF16 at M=2-16 (by up to 10%)" in str(summary)) == (expected[0] == "fp8")


def test_a_layer_that_never_wins_in_fp8_stays_exact_whatever_the_budget(gpu):
    gpu.tune(SQUARE, one=50.0, few=50.0, many=50.0)
    model, x = stack(SQUARE), rows(4)
    before = model(x)
    assert weights(autotune.convert(model, memory_budget=0.5)) == ["bf16"]
    assert torch.equal(model(x), before)


def test_a_fixed_mode_needs_no_copy_for_the_other(gpu):
    gpu.tune(SQUARE, modes=["graph"])
    assert weights(autotune.convert(stack(SQUARE), memory_budget=2)) == ["both"]
    assert weights(autotune.convert(stack(SQUARE), memory_budget=2, mode="graph")) == ["fp8"]


def test_the_summary_reads_as_a_whole(gpu):
    gpu.tune(SQUARE, few=50.0)
    model = stack(SQUARE, SQUARE, SQUARE, SQUARE, (64, 128))
    summary = autotune.convert(model, mode="graph", filter=lambda name, layer: name != "2", memory_budget=0.6)
    assert summary.untuned == ((64, 128),)
    assert str(summary).splitlines() == [
        "Linear layers: 3 in FP8, 0 in FP8 and BF16, 1 in BF16, 1 left alone.",
        "Model memory: 145.12 KiB before, 98.62 KiB after.",
        "The FP8 layers take 49.50 KiB, 52% of their 96.00 KiB in BF16; memory_budget is 60%.",
        "Untuned at some M: 64x128. Tune them, and then build the layers again.",
        "",
        "{0-1,3}  128x128  fp8: no room for a second copy",
        "  graph: gemv at M=1, hopper at M=2+ (tuned)",
        "    slower than BF16 at M=2-16 (by up to 25%)",
        "",
        "2  128x128  left alone: the filter left it out",
        "",
        "4  64x128  bf16: BF16 is the choice at every M",
        "  graph: bf16 at M=1+ (untuned, and too small for FP8 to be sure to win)",
    ]


@pytest.mark.parametrize("cause", ["no known GPU", "A100 has no FP8 support", "AUTOTUNE_DISABLE is set"])
def test_without_fp8_the_model_is_unchanged_and_the_summary_says_why(gpu, monkeypatch, cause):
    if "DISABLE" in cause:
        monkeypatch.setenv("AUTOTUNE_DISABLE", "1")
    else:
        gpu.device = Device("A100", 80, 108) if "A100" in cause else None
    gpu.tune(*LLAMA_SHAPES)
    model = causal_lm()
    before, keys = logits(model), set(model.state_dict())
    summary = autotune.convert(model)
    assert torch.equal(logits(model), before) and set(model.state_dict()) == keys
    assert reasons(summary)["model.layers.0.mlp.up_proj"] == cause


@pytest.mark.parametrize("eager_few", [20.0, 50.0])
def test_warm_up_compiles_each_runner_once_and_leaves_nothing(gpu, eager_few):
    gpu.tune(*LLAMA_SHAPES, modes=["graph"])
    gpu.tune(*LLAMA_SHAPES, modes=["eager"], few=eager_few)
    model = causal_lm()
    autotune.convert(model, memory_budget=2)
    count = len(gpu.compiled)
    assert len(gpu.launched) == count > 0
    for gpu.capturing in (True, False):
        for tokens in (1, 2, 16, 17, 300):
            logits(model, torch.ones(1, tokens, dtype=torch.long))
    assert len(gpu.compiled) == count


def test_warm_up_can_be_left_out(gpu):
    gpu.tune(*LLAMA_SHAPES)
    autotune.convert(causal_lm(), warm_up=False)
    assert gpu.compiled == []


def test_each_old_weight_is_freed_before_the_next_layer_is_built(gpu, monkeypatch):
    gpu.tune(SQUARE)
    model = stack(*[SQUARE] * 4)
    old, alive = [weakref.ref(layer.weight.untyped_storage()) for layer in model], []
    build = autotune.Linear._build

    def counting(*args, **options):
        alive.append(sum(storage() is not None for storage in old))
        return build(*args, **options)

    monkeypatch.setattr(autotune.Linear, "_build", counting)
    autotune.convert(model, samples=rows(2))
    assert alive == [4, 3, 2, 1]


def test_tied_weights_stay_tied(gpu):
    model = causal_lm(tie_word_embeddings=True)
    summary = autotune.convert(model, include=["head"])
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert reasons(summary)["lm_head"] == "its weight is tied to model.embed_tokens.weight"


def test_a_layer_held_twice_is_still_one_layer(gpu):
    gpu.tune(SQUARE)
    shared = linear(*SQUARE)
    model = nn.Sequential(shared, nn.ReLU(), shared)
    assert weights(autotune.convert(model)) == ["fp8"]
    assert model[0] is model[2] and converted(model) == ["0"]


def test_layers_that_do_more_than_multiply_are_left(gpu):
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    gpu.tune(SQUARE)
    model = stack(*[SQUARE] * 5).append(Doubled(128, 128, dtype=BF16))
    model[1].register_forward_hook(lambda layer, inputs, y: -y)
    nn.utils.parametrizations.weight_norm(model[2])
    model[3].forward = lambda x: x
    model[4].float()
    found = reasons(autotune.convert(model))
    assert converted(model) == ["0"]
    causes = ["hooks", "ParametrizedLinear", "patched forward", "float32", "Doubled"]
    assert all(cause in found[str(index)] for index, cause in enumerate(causes, 1))


def test_torchs_transformer_layer_keeps_working(gpu):
    gpu.tune(SQUARE)
    block = nn.TransformerEncoderLayer(128, 4, 128, batch_first=True, dtype=BF16).eval()
    model, x = nn.Sequential(block, linear(*SQUARE)), rows(4)[None]
    with torch.no_grad():
        before = model(x)
        found = reasons(autotune.convert(model))
        assert error(model(x), before) < 0.05
    assert converted(model) == ["1"]
    assert all("reads its weight" in found[f"0.{name}"] for name in ("self_attn.out_proj", "linear1"))


def test_a_weight_is_found_wherever_forward_reads_it(gpu):
    class Base(nn.Module):
        def forward(self, x):
            return self._finish(self.plain(x.to(self.kind)))

    class Reader(Base):
        def __init__(self):
            super().__init__()
            self.plain, self.typed = linear(*SQUARE), linear(*SQUARE)
            self.blocks = nn.ModuleList([nn.ModuleDict({"deep": linear(*SQUARE)})])
            nn.init.normal_(self.plain.weight, std=0.1)

        @property
        def kind(self):
            return self.typed.weight.dtype

        @torch.no_grad()
        def _finish(self, x):
            return functional.linear(x, self.blocks[0].deep.weight)

    gpu.tune(SQUARE)
    model, x = Reader(), rows(4)
    before = model(x)
    autotune.convert(model)
    assert converted(model) == ["plain"] and error(model(x), before) < 0.05


@pytest.mark.parametrize(
    ("kind", "name", "cause"),
    [
        ("mamba", "backbone.layers.0.mixer.dt_proj", "MambaMixer reads its weight"),
        ("gpt2", "transformer.h.0.mlp.c_fc", "Conv1D is not an nn.Linear"),
    ],
)
def test_transformers_layers_that_cannot_be_swapped(kind, name, cause):
    assert cause in reasons(autotune.convert(causal_lm(kind)))[name]


def test_a_kernel_that_fails_leaves_a_model_that_works(gpu):
    gpu.tune(SQUARE, (256, 128))
    gpu.broken = lambda problem: problem.n == 256
    model, x = stack(SQUARE, (256, 128)), rows(4)
    before = model(x)
    with pytest.raises(RuntimeError, match="compiler failed"):
        autotune.convert(model, mode="graph")
    assert converted(model) == ["0"] and error(model(x), before) < 0.05


def test_strict_mode_refuses_before_any_change(gpu, monkeypatch):
    monkeypatch.setenv("AUTOTUNE_STRICT", "1")
    gpu.tune(SQUARE)
    model = stack(SQUARE, (256, 128))
    with pytest.raises(AutotuneError, match="256x128 is not tuned"):
        autotune.convert(model)
    assert converted(model) == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recipe": "rows"}, "unknown recipe"),
        ({"mode": "fast"}, "mode must be"),
        ({"memory_budget": "60%"}, "memory_budget is a share"),
        ({"memory_budget": -1}, "memory_budget is a share"),
        ({"memory_budget": float("nan")}, "memory_budget is a share"),
        ({"m": 16}, "m takes a list"),
        ({"m": []}, "no value of M"),
        ({"m": [1, 0.5]}, "whole number"),
        ({"traffic": {1: 2}}, "traffic must be the path"),
        ({"traffic": "absent.json"}, "cannot read absent.json"),
        ({"filter": "mlp"}, "filter must be a function"),
        ({"include": ["lm_head"]}, "include takes"),
        ({"max_error": 0.1}, "needs samples"),
        ({"samples": []}, "samples is empty"),
        ({"samples": "some text"}, "not a str"),
        ({"samples": [rows(2), rows(2, 5)]}, r"fails on samples\[1\]"),
    ],
)
def test_bad_arguments_change_nothing(options, message):
    model = stack(SQUARE)
    before = copy.deepcopy(model)
    with pytest.raises(InputError, match=message):
        autotune.convert(model, **options)
    assert repr(model) == repr(before) and model[0].training and not model[0]._forward_hooks


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("llama-8b", "not str"),
        (linear(4, 4), "from_linear"),
        (nn.Sequential(nn.ReLU()), "holds no nn.Linear"),
        (stack(SQUARE).float(), "torch.float32"),
        (stack(SQUARE).to("meta"), "meta device"),
    ],
)
def test_a_model_with_nothing_to_convert_is_refused(model, message):
    with pytest.raises(InputError, match=message):
        autotune.convert(model)

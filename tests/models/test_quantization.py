import pytest

from autotune.models.quantization import LayerSchemes, Scheme, implied_scheme


def compressed(*strategies, inputs=None, **weights):
    groups = [
        {
            "weights": {"type": "float", "num_bits": 8, "strategy": name, **weights},
            "input_activations": inputs,
        }
        for name in strategies
    ]
    return {"quant_method": "compressed-tensors", "config_groups": dict(enumerate(groups))}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (None, Scheme()),
        ({"quant_method": "fp8", "activation_scheme": "dynamic"}, Scheme("tensorwise")),
        ({"quant_method": "fp8", "activation_scheme": "static"}, Scheme("tensorwise", static=True)),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, Scheme("blockwise")),
        ({"quant_method": "fbgemm_fp8"}, Scheme("rowwise")),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, Scheme("tensorwise", static=True)),
        (compressed("channel", "channel", inputs={"dynamic": True}), Scheme("rowwise")),
        (compressed("tensor", inputs={"dynamic": False}), Scheme("tensorwise", static=True)),
        (compressed("tensor", inputs={"dynamic": True}), Scheme("tensorwise")),
        (compressed("tensor"), Scheme("tensorwise")),
        (compressed("block", block_structure=[128, 128]), Scheme("blockwise")),
    ],
)
def test_fp8_formats(config, expected):
    assert implied_scheme(config) == expected


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "awq"}, "awq"),
        ({"quant_method": "fp8", "weight_block_size": [32, 32]}, "[32, 32]"),
        ({"quant_algo": "NVFP4"}, "NVFP4"),
        (compressed("channel", type="int"), "8-bit int"),
        (compressed("channel", "group"), "several formats"),
        (compressed("tensor", "channel"), "each of: --recipe rowwise, --recipe tensorwise."),
        (compressed("tensor", "channel", inputs={"dynamic": False}), "--recipe tensorwise --static."),
        (compressed("group"), "by group"),
        ("fp8", "unnamed"),
    ],
)
def test_other_formats_set_no_recipe_and_say_so(config, named):
    scheme = implied_scheme(config)
    assert scheme.recipe is None
    assert named in scheme.notes[0]


def grouped(**targets):
    config = compressed(*targets, block_structure=[128, 128])
    for group, names in zip(config["config_groups"].values(), targets.values(), strict=True):
        group["targets"] = names
    return LayerSchemes(config)


@pytest.mark.parametrize(
    ("targets", "path", "recipe"),
    [
        ({"channel": ["Linear"], "block": ["re:.*attn"]}, "layers.0.attn.q_proj", "blockwise"),
        ({"channel": ["Linear"], "block": ["re:.*attn"]}, "layers.0.mlp.up_proj", "rowwise"),
        ({"channel": ["re:.*q_proj"], "tensor": ["layers.0.q_proj"]}, "layers.0.q_proj", "tensorwise"),
        ({"channel": ["re:.*q_proj"], "tensor": ["layers.0.q_proj"]}, "layers.1.q_proj", "rowwise"),
        ({"channel": ["Linear"], "block": [r"re:.*experts\.\d+"]}, "mlp.experts.down_proj", "blockwise"),
        ({"channel": ["re:.*attn"], "block": ["re:model.*experts"]}, "renamed.experts.0.w1", "blockwise"),
        ({"channel": ["re:model.*attn"], "block": ["re:.*experts"]}, "renamed.attn.q_proj", "rowwise"),
        ({"channel": ["Linear"], "block": ["re:.*shared_experts"]}, "mlp.shared_experts.up", "blockwise"),
        ({"channel": ["Linear"], "block": ["re:.*shared_experts"]}, "mlp.experts.0.up", "rowwise"),
        ({"channel": ["Linear"], "block": ["re:(", 7]}, "q_proj", "rowwise"),
        ({"channel": ["re:.*proj$"], "block": ["re:.*experts.*"]}, "mlp.experts.0.up_proj", "blockwise"),
        ({"channel": ["re:.*_proj$"], "block": ["re:.*experts.*"]}, "mlp.experts.0.up_proj", "rowwise"),
        ({"channel": ["k_proj"], "block": ["v_proj"]}, "q_proj", None),
        ({"channel": None, "block": None}, "q_proj", None),
    ],
)
def test_a_layer_has_the_scheme_of_the_group_that_targets_it(targets, path, recipe):
    schemes = grouped(**targets)
    assert schemes.of(path, is_routed=".experts." in path).recipe == recipe and not schemes.notes


def test_one_group_in_another_format_is_named():
    (note,) = grouped(channel=["Linear"], group=["re:.*mlp"]).notes
    assert "by group" in note

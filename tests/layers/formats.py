"""Writes checkpoints as other tools do, with scales that no quantizer of ours would pick."""

import json
from typing import NamedTuple

import torch
from safetensors.torch import save_file
from torch import nn

FP8 = torch.float8_e4m3fn


class Format(NamedTuple):
    recipe: str
    config: dict
    scale_name: str = "weight_scale"
    input_name: str | None = None
    scalar: tuple = ()
    scale_dtype: torch.dtype = torch.float32


def compressed(strategy, dynamic=True, **more):
    fp8 = {"type": "float", "num_bits": 8}
    group = {
        "weights": {**fp8, "strategy": strategy, **more},
        "input_activations": {**fp8, "dynamic": dynamic},
    }
    return {"quant_method": "compressed-tensors", "config_groups": {"g": group}, "ignore": ["re:.*lm_head"]}


PLAIN = {"quant_method": "fp8", "activation_scheme": "dynamic"}
STATIC = PLAIN | {"activation_scheme": "static", "weight_block_size": None}
FORMATS = {
    "fp8": Format("tensorwise", PLAIN),
    "fp8-static": Format("tensorwise", STATIC, "weight_scale_inv", "activation_scale", (), torch.bfloat16),
    "fp8-block": Format("blockwise", PLAIN | {"weight_block_size": [128, 128]}, "weight_scale_inv"),
    "compressed-tensor": Format(
        "tensorwise", compressed("tensor", False), "weight_scale", "input_scale", (1,)
    ),
    "compressed-channel": Format("rowwise", compressed("channel"), scale_dtype=torch.bfloat16),
    "compressed-block": Format("blockwise", compressed("block", block_structure=[128, 128])),
    "modelopt": Format("tensorwise", {"quant_algo": "FP8"}, input_name="input_scale"),
    "modelopt-block": Format("blockwise", {"quant_algo": "fp8_pb_wo"}),
    "fbgemm": Format("rowwise", {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}),
}


def quantized(model, form):
    """The checkpoint's tensors. The model is left holding the weights that they stand for."""
    found = {}
    for path, layer in model.named_modules():
        if isinstance(layer, nn.Linear) and path != "lm_head":
            n, k = layer.weight.shape
            shapes = {"rowwise": (n, 1), "blockwise": (-(-n // 128), -(-k // 128)), "tensorwise": form.scalar}
            scale = spread = torch.empty(shapes[form.recipe]).uniform_(0.001, 0.004).to(form.scale_dtype)
            if form.recipe == "blockwise":
                spread = torch.kron(scale, torch.ones(128, 128))[:n, :k]
            values = (layer.weight.detach().float() / spread).to(FP8)
            layer.weight.data.copy_(values.float() * spread.float())
            found |= {f"{path}.weight": values, f"{path}.{form.scale_name}": scale}
            if form.input_name:
                found[f"{path}.{form.input_name}"] = torch.full(form.scalar, 2**-6, dtype=form.scale_dtype)
    return {key: tensor.clone() for key, tensor in model.state_dict().items()} | found


def write(folder, tensors, config, shards=1):
    if "quant_algo" in config:
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": config}))
    (folder / "config.json").write_text(
        json.dumps({} if "quant_algo" in config else {"quantization_config": config})
    )
    # Dealt in turn, so that a weight and its scale lie in different files.
    names = (
        [f"model-{i + 1}-of-{shards}.safetensors" for i in range(shards)]
        if shards > 1
        else ["model.safetensors"]
    )
    weight_map = {key: names[i % shards] for i, key in enumerate(sorted(tensors))}
    for name in names:
        save_file({key: tensor for key, tensor in tensors.items() if weight_map[key] == name}, folder / name)
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(
            json.dumps({"metadata": {}, "weight_map": weight_map})
        )

"""Loads a small checkpoint with vLLM's own loader, layers and quantization methods, on a CPU."""

import gc
import hashlib
import inspect
import json
from contextlib import contextmanager

import torch
import vllm.plugins
from safetensors.torch import save_file
from torch import nn
from torch._inductor import config as inductor_config
from torch.fx.passes import split_module
from vllm import ModelRegistry, _custom_ops
from vllm.compilation.decorators import support_torch_compile
from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
from vllm.config import (
    CompilationConfig,
    DeviceConfig,
    LoadConfig,
    ModelConfig,
    PassConfig,
    VllmConfig,
    set_current_vllm_config,
)
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.forward_context import set_forward_context
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import MergedColumnParallelLinear, ReplicatedLinear, RowParallelLinear
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload
from vllm.platforms import PlatformEnum, current_platform
from vllm.platforms.interface import DeviceCapability

from autotune.engines.plugins import startup
from autotune.engines.plugins.entry import VLLM
from autotune.engines.plugins.vllm import compat, loading
from plugins.checkpoints import EXPERTS, HIDDEN


class TinyForCausalLM(nn.Module):
    """A norm and a gated MLP, with a router beside them."""

    packed_modules_mapping = {"gate_up_proj": ["gate_proj", "up_proj"]}  # noqa: RUF012

    def __init__(self, *, vllm_config, prefix=""):
        super().__init__()
        config, quantization = vllm_config.model_config.hf_config, vllm_config.quant_config
        width, options = config.intermediate_size, {"bias": config.mlp_bias, "quant_config": quantization}
        self.norm, self.act = RMSNorm(HIDDEN), SiluAndMul(compile_native=False)
        self.gate_up_proj = MergedColumnParallelLinear(HIDDEN, [width] * 2, prefix="gate_up_proj", **options)
        self.down_proj = RowParallelLinear(width, HIDDEN, prefix="down_proj", **options)
        self.gate = ReplicatedLinear(HIDDEN, EXPERTS, bias=False, quant_config=quantization, prefix="gate")

    def embed_input_ids(self, input_ids):
        return input_ids

    def compute_logits(self, hidden_states):
        return hidden_states

    def forward(self, input_ids, positions=None):
        """The two arguments are an input and its residual, under the names that vLLM asks for."""
        if positions is None:
            x, residual = self.norm.forward_native(input_ids), input_ids
        else:
            x, residual = self.norm.forward_native(input_ids, positions)
        return self.down_proj(self.act.forward_native(self.gate_up_proj(x)[0]))[0], residual

    def load_weights(self, weights):
        parameters, loaded = dict(self.named_parameters()), set()
        for name, tensor in weights:
            layer, kind = name.split(".")
            shard = {"gate_proj": (0,), "up_proj": (1,)}.get(layer, ())
            loaded.add(name := f"gate_up_proj.{kind}" if shard else name)
            load = getattr(parameters[name], "weight_loader", lambda to, given: to.data.copy_(given))
            load(parameters[name], tensor, *shard)
        return loaded


@support_torch_compile(dynamic_arg_dims={"input_ids": 0, "positions": 0})
class CompiledForCausalLM(TinyForCausalLM):
    """Two blocks, so that there is a norm with a residual and one without, unless a test sets `block`."""

    block = None

    def forward(self, input_ids, positions):
        if self.block is not None:
            return self.block(self, input_ids, positions.clone())
        x, _ = super().forward(input_ids)
        return super().forward(x, positions.clone())


def _quantize_statically(x, scale):
    """vLLM's CUDA op, with which it gives the parts of a joined layer one scale."""
    return (x.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


class _Stock:
    """vLLM's kernels all need a GPU. This one marks the layers that it is given."""

    is_supported = classmethod(lambda cls, compute_capability=None: (True, None))
    can_implement = classmethod(lambda cls, config: (True, None))
    apply_scaled_mm = apply_block_scaled_mm = None

    def process_weights_after_loading(self, layer):
        layer.prepared_by_stock = True

    def apply_weights(self, layer, x, bias=None):
        return "stock"


class StockKernel(_Stock, compat.Fp8LinearKernel): ...


class StockBlockKernel(_Stock, compat.Fp8BlockLinearKernel): ...


class _AnH100:
    """The platform, as only the choice of kernels sees it."""

    _enum = PlatformEnum.CUDA

    def get_device_capability(self):
        return DeviceCapability(9, 0)

    def __getattr__(self, name):
        return getattr(current_platform, name)


def start_vllm(patch, folder):
    patch.setenv("AUTOTUNE_PLUGIN", "1")
    patch.setenv("VLLM_CACHE_ROOT", str(folder))
    patch.setenv("GLOO_SOCKET_IFNAME", "lo")
    patch.setattr(current_platform, "device_type", "cpu", raising=False)
    patch.setattr(kernels, "current_platform", _AnH100())
    compat.SCALED_KERNELS[:], compat.BLOCK_KERNELS[:] = [StockKernel], [StockBlockKernel]
    vllm.plugins.load_general_plugins()
    patch.setattr(_custom_ops, "scaled_fp8_quant", _quantize_statically)
    for model in (TinyForCausalLM, CompiledForCausalLM):
        ModelRegistry.register_model(model.__name__, model)
    with set_current_vllm_config(VllmConfig(device_config=DeviceConfig("cpu"))):
        init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        initialize_model_parallel(1, 1, backend="gloo")


@contextmanager
def compiling_on_a_cpu(patch):
    """Leaves out vLLM's passes that name its CUDA ops, and an argument that only newer torch takes."""
    patch.setattr(FixFunctionalizationPass, "__call__", lambda self, graph: None)
    split = split_module.split_module
    if "tuple_return" not in inspect.signature(split).parameters:
        patch.setattr(
            split_module, "split_module", lambda *args, tuple_return=None, **named: split(*args, **named)
        )
    torch.compiler.reset()
    # Inductor runs every pass, and then calls torch's own kernels: building C++ ones would take a minute.
    with inductor_config.patch({"fallback_by_default": True, "cpp.vec_isa_ok": False}):
        yield


class Rig:
    def __init__(self, gpu, monkeypatch, folder):
        self.gpu, self.lines, self.precompiled = gpu, [], []
        self.folder = folder / "model"
        monkeypatch.setenv("VLLM_CACHE_ROOT", str(folder / "cache"))
        monkeypatch.setattr(startup, "gpu_of", lambda device: gpu.device)
        monkeypatch.setattr(startup, "precompile", lambda handles, **_: self.precompiled.extend(handles))
        monkeypatch.setattr(VLLM.logger, "info", lambda text, *parts: self.lines.append(text % parts))
        self._monkeypatch = monkeypatch
        gc.freeze()  # each load collects garbage, which among this many objects takes longer than the load

    def default_config(self):
        """vLLM's layers can be built only under one."""
        return set_current_vllm_config(VllmConfig(device_config=DeviceConfig("cpu")))

    def run(self, model, *inputs):
        """The output, and whether each layer's input came quantized."""
        self.gpu.launched.clear()
        with (
            set_current_vllm_config(self.config),
            set_forward_context(None, self.config),
            torch.inference_mode(),
        ):
            output = model(*inputs)
        return output, [quantized for _, _, quantized in self.gpu.launched]

    def reload(self, model, checkpoint):
        """As vLLM's `reload_weights` does."""
        with set_current_vllm_config(self.config), torch.no_grad():
            initialize_layerwise_reload(model)
            model.load_weights(checkpoint.tensors.items())
            finalize_layerwise_reload(model, self.config.model_config)

    def load(
        self,
        checkpoint,
        quantization=None,
        load_format="safetensors",
        compiled=False,
        runner="auto",
        **settings,
    ):
        self.folder.mkdir(exist_ok=True)
        folder = self.folder
        config = {
            "architectures": ["CompiledForCausalLM" if compiled else "TinyForCausalLM"]
        } | checkpoint.config
        if compiled:
            passes = PassConfig(fuse_norm_quant=False, fuse_act_quant=False)
            settings["compilation_config"] = CompilationConfig(pass_config=passes, compile_sizes=[])
        (folder / "config.json").write_text(json.dumps(config))
        save_file(checkpoint.tensors, folder / "model.safetensors")
        self._monkeypatch.setattr(loading, "_traced", hashlib.sha256())  # as in a new process
        model = ModelConfig(
            str(folder),
            skip_tokenizer_init=True,
            quantization=quantization,
            dtype=checkpoint.dtype,
            runner=runner,
        )
        self.config = VllmConfig(
            model, device_config=DeviceConfig("cpu"), load_config=LoadConfig(load_format), **settings
        )
        with set_current_vllm_config(self.config), torch.no_grad():
            return get_model_loader(self.config.load_config).load_model(self.config, model)

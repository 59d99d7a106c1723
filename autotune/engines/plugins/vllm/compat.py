"""Every part of vLLM that the plug-in uses, and every difference between the releases that it knows.

Most differences need no branch:

- From 0.35 `replace_parameter` may overwrite the old parameter's memory, so we read no alias afterwards.
- Only 0.26 has layers with an `unprepared_kernel`.
- From 0.35 kernels are chosen with more arguments. `stock_kernel` asks `init_fp8_linear_kernel`, and passes
  only the arguments that every release has. The one that 0.36 adds is for Intel's GPUs.

Only the kernels' base classes and `per_channel_method` need a branch.
"""

from __future__ import annotations

import inspect
from typing import Any

import torch
from vllm import envs
from vllm.compilation.passes.inductor_pass import InductorPass
from vllm.compilation.passes.pass_manager import PostGradPassManager
from vllm.config import CompilationMode, CUDAGraphMode, set_current_vllm_config
from vllm.distributed import get_pp_group
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.oracle.fp8 import Fp8MoeBackend, backend_to_kernel_cls
from vllm.model_executor.layers.linear import (
    LinearBase,
    LinearMethodBase,
    RowParallelLinear,
    UnquantizedLinearMethod,
    register_weight_loader_v2_supported_method,
)
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe_w8a8_fp8 import (  # noqa: E501
    CompressedTensorsW8A8Fp8MoEMethod,
)
from vllm.model_executor.layers.quantization.fp8 import Fp8MoEMethod
from vllm.model_executor.layers.quantization.online.fp8 import Fp8PtpcOnlineMoEMethod
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.model_executor.model_loader.reload.layerwise import initialize_online_processing
from vllm.model_executor.parameter import ModelWeightParameter
from vllm.model_executor.utils import replace_parameter
from vllm.platforms import PlatformEnum

from autotune.engines.plugins import experts
from autotune_kernels.problem import GROUP
from autotune_kernels.reference import FP8

__all__ = [
    "BaseModelLoader",
    "InductorPass",
    "LinearBase",
    "LinearMethodBase",
    "LogitsProcessor",
    "ModelWeightParameter",
    "ParallelLMHead",
    "PostGradPassManager",
    "QuantizationConfig",
    "RoutedExperts",
    "UnquantizedLinearMethod",
    "VocabParallelEmbedding",
    "initialize_online_processing",
    "register_quantization_config",
    "register_weight_loader_v2_supported_method",
    "replace_parameter",
]

# The base classes of vLLM's FP8 kernels, which 0.36 renamed.
Fp8LinearKernel: Any = getattr(kernels, "Fp8LinearKernel", None) or kernels.FP8ScaledMMLinearKernel
Fp8BlockLinearKernel: Any = (
    getattr(kernels, "Fp8BlockLinearKernel", None) or kernels.Fp8BlockScaledMMLinearKernel
)

# vLLM takes the first class in each list that can implement a layer. Its public function only appends.
SCALED_KERNELS: list[type] = kernels._POSSIBLE_FP8_KERNELS[PlatformEnum.CUDA]
BLOCK_KERNELS: list[type] = kernels._POSSIBLE_FP8_BLOCK_KERNELS[PlatformEnum.CUDA]

READS_WEIGHT = "the model multiplies by the weight itself"

# Every getter in it goes into the key of vLLM's compile cache.
COMPILE_FACTORS: dict[str, Any] = envs.environment_variables

# The logits processor's method that multiplies by the head. LoRA calls it too, and then adds its own part.
APPLY_HEAD = "_apply_head"
# A model that overrides one of these may never reach it.
LOGITS_METHODS = "forward", "_get_logits", APPLY_HEAD

# The worker's methods that write to weights, and whether all of them can be read when it returns. Waking may
# bring back only the KV cache.
WEIGHT_CHANGES = {
    "reload_weights": True,
    "update_weights": False,
    "finish_weight_update": True,
    "wake_up": False,
}

# The quantization methods whose experts we can run. The last quantizes 16-bit weights as they are read.
EXPERTS_METHODS: tuple[Any, ...] = Fp8MoEMethod, CompressedTensorsW8A8Fp8MoEMethod, Fp8PtpcOnlineMoEMethod

# On Hopper, vLLM picks Triton for blocks, or FlashInfer's CUTLASS if there is expert parallelism, and its own
# CUTLASS for channels. FlashInfer's puts the up projection before the gate, and DeepGEMM rounds the scales.
_PLAIN_BACKENDS = Fp8MoeBackend.TRITON, Fp8MoeBackend.VLLM_CUTLASS
_REARRANGING_BACKENDS = Fp8MoeBackend.FLASHINFER_CUTLASS, Fp8MoeBackend.DEEPGEMM

# A model's own runner may reach past a method's `apply`, into the back end.
_RUNNERS = "MoERunner", "TransformersMoERunner"

Backend = tuple[Any, Any]
"""A member of `Fp8MoeBackend`, and its class of experts."""


def stock_kernel(layer_config: Any, vllm_config: Any) -> Any:
    """The kernel that vLLM picks for a layer. The caller sees to it that ours are refused."""
    fields = ("activation_quant_key", "weight_quant_key", "input_dtype", "out_dtype", "weight_shape")
    with set_current_vllm_config(vllm_config):
        return kernels.init_fp8_linear_kernel(**{name: getattr(layer_config, name) for name in fields})


def compiles(vllm_config: Any) -> bool:
    """Whether vLLM will run its graph passes."""
    config = vllm_config.compilation_config
    return bool(config.mode == CompilationMode.VLLM_COMPILE and config.backend == "inductor")


def captures_graphs(vllm_config: Any) -> bool:
    return vllm_config.compilation_config.cudagraph_mode not in (None, CUDAGraphMode.NONE)


def obstacle(vllm_config: Any) -> str | None:
    """A setting under which every layer must keep vLLM's kernel."""
    if envs.VLLM_BATCH_INVARIANT:
        return "VLLM_BATCH_INVARIANT is set"
    offload = vllm_config.offload_config
    # Our kernels start to read a weight before earlier work is done, which may be the copy that brings it.
    if offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size:
        return "weights are offloaded to the CPU"
    return None


def largest_m(vllm_config: Any) -> int:
    return int(vllm_config.scheduler_config.max_num_batched_tokens)


def is_draft(model_config: Any) -> bool:
    return bool(model_config.runner_type == "draft")


def applied_bias(layer: Any) -> torch.Tensor | None:
    """The bias that the layer hands to its kernel."""
    added_elsewhere = isinstance(layer, RowParallelLinear) and layer.tp_rank > 0
    return None if added_elsewhere or getattr(layer, "skip_bias_add", False) else getattr(layer, "bias", None)


def reads_weight_itself(layer: Any) -> bool:
    """Whether the model bypasses the layer's method. DeepSeek's do, and say so once the layer is built."""
    return any(getattr(layer, flag, False) for flag in ("is_bmm", "_use_min_latency_gemm"))


def unprepared_kernel(layer: Any) -> Any:
    """The kernel, if any, that vLLM never shows the loaded weights: in 0.26, that of ModelOpt's blocks."""
    return getattr(getattr(layer, "quant_method", None), "w8a8_block_fp8_linear", None)


def worker_class() -> Any:
    """Imported late, since it takes seconds in a process that has no worker."""
    from vllm.v1.worker.gpu_worker import Worker

    return Worker


def computes_logits() -> bool:
    """Only the last stage of a pipeline does."""
    return bool(get_pp_group().is_last_rank)


def computes_in(processor: Any, dtype: torch.dtype) -> bool:
    return processor.head_dtype in (None, dtype)


def is_unquantized(head: Any) -> bool:
    """A quantization config that leaves the head out may give it the linear layers' method."""
    return type(head.quant_method) in (UnquantizedEmbeddingMethod, UnquantizedLinearMethod)


def has_fp8_kernel(layer: Any) -> bool:
    parts = vars(getattr(layer, "scheme", None) or layer.quant_method).values()
    return any(isinstance(part, Fp8LinearKernel | Fp8BlockLinearKernel) for part in parts)


def is_fp8_experts(layer: Any) -> bool:
    """Whether or not we can serve them."""
    if not isinstance(layer, RoutedExperts):
        return False
    weight = getattr(layer, "w13_weight", None)
    return isinstance(layer.quant_method, EXPERTS_METHODS) or getattr(weight, "dtype", None) == FP8


def why_experts_unservable(layer: Any) -> str | None:
    """What the layer's settings show, even before it has a method or weights."""
    config, ranks = layer.moe_config, layer.moe_config.moe_parallel_config
    modifiers = layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta
    exchanges = (
        max(ranks.dp_size, ranks.pcp_size, ranks.sp_size) > 1 or ranks.all2all_backend == "passthrough"
    )
    unpadded = config.hidden_dim_unpadded, config.intermediate_size_per_partition_unpadded
    reasons = {
        experts.ACTIVATION: layer.activation.value != "silu" or modifiers != (None, None, None),
        experts.BIAS: config.has_bias,
        experts.WEIGHT_ON_INPUT: layer.apply_router_weight_on_input,
        experts.LORA: config.is_lora_enabled,
        experts.ALL_TO_ALL: exchanges,
        experts.MOVED: ranks.enable_eplb,
        experts.PADDED: unpadded != (config.hidden_dim, config.intermediate_size_per_partition),
        "shared experts are stacked with them": layer.expert_map_manager.num_fused_shared_experts,
        "--moe-backend names another kernel": config.moe_backend != "auto",
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def why_method_unservable(layer: Any, vllm_config: Any) -> str | None:
    """What shows once the model is built."""
    if type(method := layer.quant_method) not in EXPERTS_METHODS:
        return experts.OTHER_METHOD
    if method.fp8_backend not in (*_PLAIN_BACKENDS, *_REARRANGING_BACKENDS):
        return f"vLLM has chosen its {method.fp8_backend.value} back end"
    runner = vllm_config.compilation_config.static_forward_context.get(layer.layer_name)
    return None if type(runner).__name__ in _RUNNERS else "the model runs them in its own way"


def experts_recipe(layer: Any) -> str | None:
    method = layer.quant_method
    if layer.w13_input_scale is not None:
        return None
    if method.weight_block_size is not None:
        return "blockwise" if list(method.weight_block_size) == [GROUP, GROUP] else None
    return "rowwise" if layer.w2_weight_scale.dim() == 3 else None


def describe_experts(layer: Any, recipe: str | None) -> experts.Description:
    config = layer.moe_config
    sizes = config.experts_per_token, config.hidden_dim, config.intermediate_size_per_partition
    return experts.Description(config.num_local_experts, *sizes, recipe, config.ep_size, config.in_dtype)


def experts_tensors(layer: Any) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    """Both weights, and their scales. Despite its name, `weight_scale_inv` multiplies too."""
    scale = getattr(layer.quant_method, "weight_scale_name", "weight_scale")
    return layer.w13_weight, layer.w2_weight, getattr(layer, f"w13_{scale}"), getattr(layer, f"w2_{scale}")


def rearranges_weights(method: Any) -> bool:
    return type(method) in EXPERTS_METHODS and method.fp8_backend in _REARRANGING_BACKENDS


def plain_backend() -> Backend:
    """One that leaves the weights as the checkpoint has them."""
    return Fp8MoeBackend.TRITON, backend_to_kernel_cls(Fp8MoeBackend.TRITON)[0]


def swap_backend(method: Any, backend: Backend) -> Backend:
    """Returns the one that it had. The change takes effect when the weights are next processed."""
    replaced = method.fp8_backend, method.experts_cls
    method.fp8_backend, method.experts_cls = backend
    return replaced


def per_channel_method(layer: Any) -> Any:
    """None unless vLLM gives it a plain back end. Asking for DeepGEMM by a variable leaves it with none."""
    takes_layer = "layer" in inspect.signature(Fp8PtpcOnlineMoEMethod).parameters  # as in 0.26
    try:
        method = Fp8PtpcOnlineMoEMethod(**{"layer": layer} if takes_layer else {"moe": layer.moe_config})
    except (ValueError, NotImplementedError):
        return None
    return method if method.fp8_backend in _PLAIN_BACKENDS else None

"""Models, such as Llama 4, whose experts transformers expects one by one in a compressed-tensors checkpoint.

In 16 bits such a model holds them stacked. Given one layout for the other, transformers leaves them random.
"""

from __future__ import annotations

from typing import Any

import torch
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION


def stacked_experts(model: Any) -> dict[str, Any]:
    """The class that transformers would put in place of each such module, by path."""
    patches: dict[str, Any] = MODULES_TO_PATCH_FOR_QUANTIZATION
    return {
        path: patch["module_name"]
        for path, module in model.named_modules()
        if (patch := patches.get(type(module).__name__))
        and "compressed-tensors" in patch["quantization_methods"]
    }


def split_experts(model: Any) -> None:
    """For a model with no values yet. Each expert becomes linear layers of its own."""
    for path, kind in stacked_experts(model).items():
        with torch.device("meta"):
            model.set_submodule(path, kind(model.config.get_text_config()))

"""Two steps of `from_pretrained` that transformers gives a quantizer no hook for.

It lets a checkpoint's own quantization config overrule the caller's, and it reads a weight apart from its
scales. Both functions are wrapped when the first `QuantizationConfig` is made. The wrappers pass on
unchanged any call that is not for one.
"""

from __future__ import annotations

import inspect
from functools import cache, wraps
from typing import Any

import transformers
from transformers import modeling_utils

from autotune._errors import AutotuneError

_ARGUMENTS = {
    "get_hf_quantizer": {"config", "quantization_config"},
    "convert_and_load_state_dict_in_model": {"model", "state_dict", "load_config", "disk_offload_index"},
}


@cache
def install(config_class: type) -> None:
    found = {name: getattr(modeling_utils, name, None) for name in _ARGUMENTS}
    for name, function in found.items():
        if function is None or not _ARGUMENTS[name] <= inspect.signature(function).parameters.keys():
            raise AutotuneError(
                f"autotune.QuantizationConfig does not know the {name} of transformers "
                f"{transformers.__version__}: use autotune.convert(model, drop_in=True)"
            )
    choose: Any = found["get_hf_quantizer"]
    load: Any = found["convert_and_load_state_dict_in_model"]

    @wraps(choose)
    def choose_quantizer(*args: Any, **keywords: Any) -> Any:
        given = inspect.signature(choose).bind(*args, **keywords).arguments
        if not isinstance(given["quantization_config"], config_class):
            return choose(*args, **keywords)
        parts = given["config"], given["config"].get_text_config(decoder=True)
        stored: Any = next(
            filter(None, [vars(part).pop("quantization_config", None) for part in parts]), None
        )
        result = choose(*args, **keywords)
        if not isinstance(stored, config_class):
            result[0].stored_quantization = stored.to_dict() if hasattr(stored, "to_dict") else stored
        return result

    @wraps(load)
    def load_tensors(*args: Any, **keywords: Any) -> Any:
        call = inspect.signature(load).bind(*args, **keywords)
        given = call.arguments
        quantizer = given["load_config"].hf_quantizer
        if isinstance(getattr(quantizer, "quantization_config", None), config_class):
            given["state_dict"] = quantizer.prepare(
                given["model"], given["state_dict"], given["load_config"], given.get("disk_offload_index")
            )
        return load(*call.args, **call.kwargs)

    for name, wrapper in zip(_ARGUMENTS, (choose_quantizer, load_tensors), strict=True):
        setattr(modeling_utils, name, wrapper)

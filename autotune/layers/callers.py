"""Tells when a model library is asking a layer for its weight.

Programs rely on two things that such libraries cannot handle: an FP8-only layer's `weight` is None, and its
state holds FP8 values. No library offers a hook, so the layer looks at who is asking.
"""

from __future__ import annotations

import inspect
import traceback
from types import FrameType
from typing import Any, Literal

_SAVERS = ("save_pretrained", "_save_pretrained", "save_torch_weights", "save_model")
_STATE_GETTERS = ("_save_to_state_dict", "state_dict", "get_state_dict")
_LIBRARIES = ("diffusers", "peft", "sentence_transformers", "transformers")


def weight_reader() -> Literal["library", "torch"] | None:
    """For the getter of a property: whether a model library reads it, or a function of `torch.nn.utils`."""
    frame = _caller_of_caller()
    if _package(frame) in _LIBRARIES:
        return "library"
    return "torch" if _module(frame).startswith("torch.nn.utils.") else None


def is_saving_checkpoint() -> bool:
    """For `_save_to_state_dict`: whether the state is for a checkpoint that plain layers will be given."""
    frame = _state_reader(_caller_of_caller())
    if frame is not None and _package(frame) == "safetensors":  # sentence-transformers saves through it
        frame = frame.f_back
    saves = frame is not None and frame.f_code.co_name in _SAVERS
    return saves and _package(frame) in (*_LIBRARIES, "huggingface_hub", "accelerate")


def is_for_safetensors() -> bool:
    """Likewise, whether it is for safetensors, which takes no tensor subclass."""
    frame = _state_reader(_caller_of_caller())
    saves_state = frame is not None and frame.f_code.co_name == "save_state"
    return _package(frame) == "safetensors" or (saves_state and _package(frame) == "accelerate")


def state_given_to_saver() -> dict[str, Any] | None:
    """For a quantizer: the `state_dict` argument of `save_pretrained`, which transformers would drop."""
    frame = _caller_of_caller()
    return frame.f_locals.get("state_dict") if frame is not None and frame.f_code.co_name in _SAVERS else None


def is_from_library(kind: type) -> bool:
    """Whether the class, or a base of it, is a model library's."""
    return any(base.__module__.partition(".")[0] in _LIBRARIES for base in kind.__mro__)


def is_called_from(*modules: str) -> bool:
    """Whether code of these modules or packages is anywhere on this thread's stack."""
    prefixes = tuple(f"{module}." for module in modules)
    return any(f"{f.f_globals.get('__name__')}.".startswith(prefixes) for f, _ in traceback.walk_stack(None))


def _caller_of_caller() -> FrameType | None:
    frame = inspect.currentframe()
    for _ in range(3):
        frame = frame and frame.f_back
    return frame


def _state_reader(frame: FrameType | None) -> FrameType | None:
    while frame is not None and frame.f_code.co_name in _STATE_GETTERS:
        frame = frame.f_back
    return frame


def _module(frame: FrameType | None) -> str:
    return "" if frame is None else str(frame.f_globals.get("__name__"))


def _package(frame: FrameType | None) -> str:
    return _module(frame).partition(".")[0]

"""An FP8 checkpoint on disk, whichever of the formats it is in."""

from __future__ import annotations

import os
import re
from collections.abc import Container, Sequence
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from autotune._errors import InputError
from autotune.checkpoints.manifest import EXPERTS_COPIES, EXTRAS, SavedExperts, read_manifest
from autotune.checkpoints.tensor_files import TensorFiles
from autotune.conversion.compressed_tensors import NO_EXTRAS
from autotune.layers.fp8_tensor import Fp8Tensor
from autotune.layers.stacks import is_pair
from autotune.layers.stored_fp8 import (
    QUANTIZATION_NAMES,
    StoredFp8,
    StoredStack,
    quantization_keys,
    stackable,
)
from autotune.models.configs import local_config
from autotune.models.quantization import LayerSchemes, Scheme, rotates_at_run_time

_EXPERT_TENSOR = re.compile(r"(.*\bexperts)\.([0-9]{1,9})\.(\w+)\.(\w+)")


class Checkpoint:
    """The tensors say which layers are FP8, so the formats' lists of ignored layers need no reading.

    Opening it checks every FP8 layer. `paths` and `quantization` replace the folder's own files and config.
    """

    def __init__(self, folder: Path, paths: Sequence[Path] = (), quantization: object = None) -> None:
        self.folder = folder
        if not os.path.isdir(folder):  # noqa: PTH112 (Path's method raises for a name that is too long)
            raise InputError(
                f"{folder} is not a folder; for a model on the Hub, pass the folder that "
                "huggingface_hub.snapshot_download returns"
            )
        self.files = TensorFiles(folder, paths)
        self.manifest = None if NO_EXTRAS in self.files.metadata else read_manifest(folder)
        self.saved = self.manifest.layers if self.manifest else {}
        self.saved_experts = self.manifest.experts if self.manifest else {}
        has_extras = any(
            s.high_precision for saved in (self.saved, self.saved_experts) for s in saved.values()
        )
        self._extras = TensorFiles(folder / EXTRAS) if has_extras else None
        for path, saved in self.saved_experts.items():
            self._check_experts(path, saved)

        quantization = None if self.manifest else quantization or local_config(folder).quantization
        schemes = LayerSchemes(quantization)
        if schemes.notes:
            raise self.fault(" ".join(schemes.notes))
        if rotates_at_run_time(quantization):
            raise self.fault(
                "its transform_config rotates activations at run time, which these layers cannot"
            )
        if not (keys := fp8_keys(self.files)):
            raise InputError(f"{folder} holds no FP8 weight: load it as usual and use autotune.convert")
        by_holder = {saved.stored_as: Scheme(saved.recipe) for saved in self.saved_experts.values()}
        self.layers: dict[str, StoredFp8 | StoredStack] = {}
        for key in keys:
            path, holder = key.removesuffix(".weight"), key.rsplit(".", 3)[0]
            is_routed = holder.rpartition(".")[2] == "experts" or len(self.files.entries[key].shape) == 3
            scheme = by_holder.get(holder) or schemes.of(path, is_routed)
            self.layers[path] = self._layer(key, scheme.recipe, scheme.static)

    def _check_experts(self, path: str, saved: SavedExperts) -> None:
        keys = (f"{saved.stored_as}.{expert}.{saved.projections[2]}.weight" for expert in count())
        if not (downs := list(takewhile(self.files.entries.__contains__, keys))):
            raise self.fault(f"it lacks the experts {path}, which its manifest lists")
        if not (saved.high_precision and self._extras):
            return
        pair = [self._extras.entries.get(f"{path}.{name}") for name in EXPERTS_COPIES]
        shapes = [entry.shape for entry in pair if entry and entry.dtype in ("BF16", "F16")]
        if shapes[1:] != [(len(downs), *self.files.entries[downs[0]].shape)] or not is_pair(*shapes):
            raise self.fault(f"{EXTRAS}/ lacks the 16-bit copy of {path}")

    def _layer(self, key: str, recipe: str | None, static: bool) -> StoredFp8 | StoredStack:
        path, entry = key.removesuffix(".weight"), self.files.entries[key]
        is_stack = len(entry.shape) == 3 and all(entry.shape)
        if entry.dtype != "F8_E4M3" or not (is_stack or (len(entry.shape) == 2 and path != key)):
            raise self.fault(f"{key} is {entry.dtype} {list(entry.shape)}, not a layer's E4M3 [N, K] weight")
        if saved := self.saved.get(path):
            recipe, static = saved.recipe, saved.static
            extra = self._extras and self._extras.entries.get(key)
            if saved.high_precision and not (
                extra and extra.shape == entry.shape and extra.dtype in ("BF16", "F16")
            ):
                raise self.fault(f"{EXTRAS}/ lacks the 16-bit copy of {key}")
        if recipe is None:
            raise self.fault(f"{key} is FP8, but no quantization config or manifest says how it is scaled")
        names = {key: "weight"} | quantization_keys(key)
        tensors = {name: self.files.read(own) for own, name in names.items() if own in self.files.entries}
        try:
            return (
                StoredStack(path, tensors, recipe) if is_stack else StoredFp8(path, tensors, recipe, static)
            )
        except InputError as error:
            raise self.fault(str(error)) from None

    @property
    def has_separate_experts(self) -> bool:
        return any(".experts.0." in key for key in self.files.entries)

    def check_experts_stack(self, model_keys: Container[str]) -> None:
        """For a model that stacks its experts. A loader stacks the weights it finds, and drops the rest."""
        counts: dict[tuple[str, str], int] = {}
        for found in filter(None, map(_EXPERT_TENSOR.fullmatch, self.files.entries)):
            key, (holder, expert, layer, kind) = found.string, found.groups()
            if kind == "weight":
                counts[holder, layer] = max(counts.get((holder, layer), 0), int(expert) + 1)
            elif kind not in QUANTIZATION_NAMES and key not in model_keys:
                raise self.fault(f"the model's experts have no place for its {key}")
        for (holder, layer), total in counts.items():
            for key in (f"{holder}.{expert}.{layer}.weight" for expert in range(total)):
                if key not in self.files.entries:
                    raise self.fault(f"it lacks {key}")

    def fault(self, message: str) -> InputError:
        return InputError(f"cannot load {self.folder}: {message}")

    def keys(self, model_keys: Container[str]) -> list[str]:
        """Without the scales, which travel with their weights. A model may have a tensor of such a name."""
        entries, keys, of_stacks = self.files.entries, [], _stacks_scales(self.files)
        for key, entry in entries.items():
            scales = [key + end for end in ("_scale", "_scale_inv") if key + end in entries]
            is_weight = key in model_keys or key.endswith(".weight") or len(entry.shape) == 3
            if is_weight and any(s not in model_keys for s in scales) and not entry.dtype.startswith("F8"):
                raise self.fault(f"{key} has a scale, but is {entry.dtype} and not E4M3")
            if key in model_keys or not (key.rpartition(".")[2] in QUANTIZATION_NAMES or key in of_stacks):
                keys.append(key)
        return keys

    def read(self, key: str, dtype: torch.dtype) -> Tensor:
        """An FP8 weight comes as an `Fp8Tensor` of `dtype`. Any may be mapped from the file: copy it."""
        layer = self.layers.get(key.removesuffix(".weight"))
        if layer is None:
            return self.files.read(key)
        return layer.tensor(dtype) if isinstance(layer, StoredStack) else stackable(layer.tensor(dtype))

    def with_saved_copy(self, path: str, weight: Fp8Tensor) -> Fp8Tensor:
        """The weight with the 16-bit copy that `save` kept of it, if it kept one."""
        if not (self._extras and path in self.saved and self.saved[path].high_precision):
            return weight
        return with_copy(weight, self._extras.read(f"{path}.weight"))

    def saved_stacks(self, path: str) -> list[Tensor]:
        """The two 16-bit stacks that `save` kept of these experts, or none. Copy them to keep them."""
        if not (self._extras and path in self.saved_experts and self.saved_experts[path].high_precision):
            return []
        return [self._extras.read(f"{path}.{name}") for name in EXPERTS_COPIES]


def with_copy(weight: Any, saved: Tensor) -> Fp8Tensor:
    kept = saved.to(weight.device, weight.dtype, copy=True)
    return Fp8Tensor.of(weight.fp8, kept, weight.encoding._replace(rounded=False), weight.dtype)


def _stacks_scales(files: TensorFiles) -> set[str]:
    stacks = (
        key for key, entry in files.entries.items() if entry.dtype == "F8_E4M3" and len(entry.shape) == 3
    )
    return {scale for key in stacks for scale in quantization_keys(key)}


def fp8_keys(files: TensorFiles) -> list[str]:
    scales = _stacks_scales(files)
    keys = [key for key, entry in files.entries.items() if entry.dtype.startswith("F8") and key not in scales]
    return [key for key in keys if key.rpartition(".")[2] not in QUANTIZATION_NAMES]


def as_folder(folder: object) -> Path:
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder) or "\0" in os.fspath(folder):
        raise InputError(f"folder must be a path, not {folder!r:.80}")
    return Path(os.path.expanduser(folder))  # noqa: PTH111 (Path's method raises for an unknown user)

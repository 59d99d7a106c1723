"""A model's linear layers and routed experts in one recipe, each with the key that its winners have."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from autotune._resolve.records import key_of, operation_for, problem_of, size_label
from autotune.models.shape import Workload, left_out
from autotune.report.coverage import FUSIONS, Setting
from autotune.tuner.fusions import fused_problems
from autotune_db.records import Key
from autotune_kernels.experts_problem import ExpertsProblem


class ModelLayer(NamedTuple):
    name: str
    key: Key
    repeats: int = 1
    """How many of them one GPU runs."""
    ms: tuple[int, ...] = ()
    """The values of M that a shapes file named."""

    @property
    def size(self) -> str:
        return size_label(self.key)

    @property
    def label(self) -> str:
        return self.size if self.name == self.size else f"{self.name} ({self.size})"

    @property
    def is_experts(self) -> bool:
        return self.key.operation == ExpertsProblem.operation

    @property
    def weights(self) -> int:
        """Of all its repeats."""
        return self.repeats * operation_for(self.key).cost(problem_of(self.key)).weight_bytes

    @property
    def fp8_bytes(self) -> int:
        """Of all its repeats, with their scales and padding."""
        return self.repeats * int(problem_of(self.key).fp8_bytes)


def model_layers(workload: Workload, setting: Setting) -> list[ModelLayer]:
    """Without the experts that our kernels cannot serve in this setting."""
    layers = [ModelLayer(s.name, setting.key(s.n, s.k), s.count, s.ms) for s in workload.shapes]
    return layers + [
        ModelLayer(s.name or "experts", key_of(s.problem(setting.recipe)), s.count, s.ms)
        for s in workload.experts
        if not (s.engine_only or s.why_not(setting.recipe))
    ]


def left_out_notes(workload: Workload, setting: Setting) -> list[str]:
    """Why `model_layers` lacks some of the workload's experts."""
    reasons = dict.fromkeys(shape.why_not(setting.recipe) for shape in workload.experts)
    return [left_out(reason, some=None in reasons) for reason in reasons if reason]


def stored_layers(keys: Iterable[Key]) -> list[ModelLayer]:
    """Each once, for a question that names no model."""
    layers = [ModelLayer(size_label(key), key) for key in keys if key.operation not in FUSIONS]
    return [layer._replace(name="experts") if layer.is_experts else layer for layer in layers]


def fusion_keys(workload: Workload, setting: Setting) -> list[Key]:
    """Those of the fusions that a run tunes beside these layers."""
    problems = {shape: problem_of(setting.key(shape.n, shape.k)) for shape in workload.shapes}
    return [key_of(problem) for _, problem in fused_problems(problems, workload.mlps)]

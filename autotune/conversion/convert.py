"""What `autotune.convert` does: it decides everything first, and then replaces one layer at a time."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from typing import Literal

from torch import nn

from autotune._errors import InputError
from autotune._resolve.dispatch_table import make_problem
from autotune.conversion import sites
from autotune.conversion.accuracy import measure
from autotune.conversion.gated_mlp import fuse_mlps
from autotune.conversion.options import Options, Selection
from autotune.conversion.plan import Plan, Weights, choose_weights
from autotune.conversion.summary import Summary, model_bytes, summarize
from autotune.conversion.usage import Usage
from autotune.layers.linear import Linear
from autotune.runtime.handle import DTYPES
from autotune.runtime.invariance import check_invariant


def convert(
    model: nn.Module,
    *,
    recipe: str = "rowwise",
    precise: bool = False,
    mode: Literal["graph", "eager"] | None = None,
    invariant: bool = False,
    filter: Callable[[str, nn.Linear], bool] | None = None,
    include: Collection[Literal["head", "router"]] = (),
    memory_budget: float | None = None,
    m: Iterable[int] | None = None,
    traffic: str | os.PathLike[str] | None = None,
    samples: object = None,
    max_error: float | None = None,
    warm_up: bool = True,
) -> Summary:
    """Replaces the model's `nn.Linear` layers with `Linear`, in place, and returns a summary to print.

    A layer is left alone if `filter(name, layer)` is false, and so are the head and routers unless `include`
    names them. Layers keep a 16-bit weight beside the FP8 one while all fit in `memory_budget`, a share of
    their BF16 size. With none given it is 0.6, and a layer stays in BF16 rather than become over 3% slower
    at the values of M in `m`, the `traffic` file or `samples`, or else at any M. `samples` are inputs of the
    model: each layer's relative error is measured on them, and a layer over `max_error` is left alone.
    `warm_up` compiles every kernel now, so that no request does. `invariant` is that of `Linear.from_linear`.
    """
    options = Options(precise, mode, invariant, memory_budget, warm_up)
    selection = Selection(filter, include, samples, max_error)
    usage = Usage(m, traffic)
    sites.check_model(model)
    any_problem = make_problem(1, 1, recipe, False)
    if invariant:
        check_invariant(any_problem)
    paths = {names[0]: names for names in sites.linear_sites(model)}
    if not paths:
        raise InputError(f"{type(model).__name__} holds no nn.Linear layer")
    left = _left_alone(model, paths, selection)
    plans = {path: _plan(model, path, recipe, options) for path in paths if path not in left}

    problems = {path: plan.problem for path, plan in plans.items()}
    measured = {} if selection.samples is None else measure(model, problems, selection.samples)
    for path, problem in problems.items():
        error, sampled = measured.get(path, (0.0, ()))
        plans[path] = replace(plans[path], mixes=usage.mixes(problem.n, problem.k, sampled))
        if selection.max_error is not None and not error <= selection.max_error:
            left[path] = f"its error is over max_error, {selection.max_error:.2%}"
            del plans[path]

    weights = choose_weights(plans, options.memory_budget)
    bytes_before = model_bytes(model)
    # Layers that drop their 16-bit weight go first, smallest first, to free memory for converting the rest.
    for path in sorted(plans, key=lambda path: (weights[path] != "fp8", plans[path].high_precision_bytes)):
        _replace(model, paths[path], plans[path], weights[path], options.warm_up)
    fused = fuse_mlps(model, options.warm_up)
    errors = None if selection.samples is None else {path: found.error for path, found in measured.items()}
    return summarize(model, plans, left, fused, bytes_before, options.memory_budget, errors)


def _left_alone(model: nn.Module, paths: dict[str, sites.Paths], selection: Selection) -> dict[str, str]:
    """The layers that stay as they are, each with the reason."""
    ties = sites.tied_layers(model)
    left, unusable = {}, {}
    for path, names in paths.items():
        layer = model.get_submodule(path)
        if isinstance(layer, Linear):
            left[path] = "it was converted before"
        elif not isinstance(layer, nn.Linear):
            left[path] = f"a {type(layer).__name__} is not an nn.Linear"
        elif reason := selection.why_not(model, names, layer) or sites.why_fixed(model, names):
            left[path] = reason
        elif layer.weight.is_meta:
            unusable[path] = "its weight is on the meta device, and has no values"
        elif layer.weight.dtype not in DTYPES:
            unusable[path] = f"its weight is {layer.weight.dtype}, not bfloat16 or float16"
        elif path in ties:
            left[path] = f"its weight is tied to {ties[path]}"
    converted_before = any(isinstance(module, Linear) for module in model.modules())
    if unusable and len(left) + len(unusable) == len(paths) and not converted_before:
        path, reason = next(iter(unusable.items()))
        raise InputError(f"no layer can be converted, starting with {path}: {reason}")
    return left | unusable


def _plan(model: nn.Module, path: str, recipe: str, options: Options) -> Plan:
    layer = model.get_submodule(path)
    weight = layer.get_parameter("weight")
    n, k = weight.shape
    problem = make_problem(n, k, recipe, bool(options.precise))
    problem = replace(problem, dtype=DTYPES[weight.dtype], bias=layer.bias is not None)
    return Plan(problem, weight.device, options.mode, bool(options.invariant))


def _replace(model: nn.Module, paths: sites.Paths, plan: Plan, weights: Weights, warm: bool) -> None:
    """The old layer is replaced only after the new one has run, so a failure leaves a working model."""
    linear = model.get_submodule(paths[0])
    assert isinstance(linear, nn.Linear)
    layer = plan.build(weights, linear.weight, None, linear.bias)
    if warm:
        layer._warm_up()
    sites.swap(model, paths, layer)

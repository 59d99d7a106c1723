"""What `autotune.convert` does: it decides everything first, and then replaces one layer at a time."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from functools import partial
from typing import Literal

from torch import nn

from autotune._errors import InputError
from autotune._resolve.dispatch_table import make_problem
from autotune.conversion import placement, sites
from autotune.conversion.accuracy import measure
from autotune.conversion.experts import ExpertsConversion
from autotune.conversion.experts_sites import stacks_of
from autotune.conversion.options import Options, Selection
from autotune.conversion.plan import Plan, choose_weights, with_margins
from autotune.conversion.replacing import replace_layers
from autotune.conversion.sources import loaded_scheme, release_compressed_tensors, source_of
from autotune.conversion.summary import Summary, model_bytes, summarize
from autotune.conversion.usage import Usage
from autotune.layers.experts import Experts
from autotune.layers.fp8_tensor import Fp8Tensor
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
    drop_in: bool = False,
) -> Summary:
    """Replaces linear layers with `Linear` and stacked experts with `Experts`, in place. Returns a summary.

    A layer is left alone if `filter(name, layer)` is false, and so are the head and routers unless `include`
    names them. Layers keep a 16-bit weight beside the FP8 one while all fit in `memory_budget`, a share of
    their BF16 size. With none given it is 0.6, and a layer stays in BF16 rather than become over 3% slower
    at the values of M in `m`, the `traffic` file or `samples`, or else at any M. `samples` are inputs of the
    model: each layer's relative error is measured on them, and a layer over `max_error` is left alone.
    `warm_up` compiles every kernel now, so that no request does. `invariant` is that of `Linear.from_linear`.
    With `drop_in`, every layer has a `weight` and the state of an `nn.Linear`, even if it holds only FP8.
    """
    options = Options(precise, mode, invariant, memory_budget, warm_up, drop_in, Usage(m, traffic))
    selection = Selection(filter, include, samples, max_error)
    sites.check_model(model)
    any_problem = make_problem(1, 1, recipe, False)
    if invariant:
        check_invariant(any_problem)
    paths = {names[0]: names for names in sites.linear_sites(model)}
    experts = ExpertsConversion(model, options)
    if not paths and not experts.sites:
        raise InputError(f"{type(model).__name__} holds no nn.Linear layer")
    # The filter is asked about the linear layers first, in case it counts them.
    left, unusable = _left_alone(model, paths, selection)
    rounded = _plan_experts(model, experts, selection, recipe)
    left |= unusable
    converted_before = any(isinstance(module, Linear) for module in model.modules())
    if unusable and len(left) == len(paths) and not (converted_before or experts.plans):
        path, reason = next(iter(unusable.items()))
        raise InputError(f"no layer can be converted, starting with {path}: {reason}")
    plans = {}
    for path in (path for path in paths if path not in left):
        plans[path], came_in_fp8 = _plan(model, path, recipe, options)
        if came_in_fp8:
            rounded.add(path)

    problems = {path: plan.problem for path, plan in plans.items()}
    measured = {} if selection.samples is None else measure(model, problems, experts, selection.samples)
    for path, problem in problems.items():
        error, sampled = measured.get(path, (0.0, ()))
        plans[path] = replace(plans[path], mixes=options.usage.mixes(problem, sampled))
        if selection.max_error is not None and not error <= selection.max_error:
            left[path] = f"its error is over max_error, {selection.max_error:.2%}"
            del plans[path]
    for path, plan in list(experts.plans.items()):
        if path in measured:
            experts.errors[path], sampled = measured[path]
            # Their input is flattened, so the M of a decode step shows only in the linear layers'.
            beside = (
                measured[p].ms for p in problems if p in measured and problems[p].k == plan.problem.hidden
            )
            mixes = options.usage.mixes(plan.problem, set(sampled).union(*beside))
            experts.plans[path] = replace(plan, mixes=mixes)
            if selection.max_error is not None and not experts.errors[path] <= selection.max_error:
                experts.leave(path, f"their error is over max_error, {selection.max_error:.2%}")

    weights = choose_weights(plans, options.memory_budget, rounded)
    plans = with_margins(plans, weights, options.memory_budget)
    experts.choose_weights(rounded)
    bytes_before = model_bytes(model)
    experts.replace(model)
    fused = replace_layers(model, plans, weights, partial(source_of, model), options)
    release_compressed_tensors(model)
    errors = None if selection.samples is None else {path: found.error for path, found in measured.items()}
    return summarize(
        model, plans, left, fused, bytes_before, options.memory_budget, experts.summaries(model), errors
    )


def _plan_experts(
    model: nn.Module, experts: ExpertsConversion, selection: Selection, recipe: str
) -> set[str]:
    """Returns those that are in FP8 already, and so have a recipe of their own."""
    for path, site in experts.candidates.items():
        module = model.get_submodule(path)
        on_meta = any(model.get_parameter(key).is_meta for key in site.keys)
        if isinstance(module, Experts):
            experts.leave(path, "they were converted before")
        elif on_meta and not placement.is_offloaded(module):
            experts.leave(path, "their weights are on the meta device, and have no values")
    experts.select(model, selection, sites.tied_tensors(model))
    rounded = set()
    for path, site in experts.candidates.items():
        stack, _ = stacks_of(model, site).values()
        if isinstance(stack, Fp8Tensor):
            rounded.add(path)
        own = stack.encoding.recipe if isinstance(stack, Fp8Tensor) else recipe
        experts.plan(path, own, stack.dtype, placement.running_device(model.get_submodule(path)))
    return rounded


def _left_alone(
    model: nn.Module, paths: dict[str, sites.Paths], selection: Selection
) -> tuple[dict[str, str], dict[str, str]]:
    """The layers that stay as they are, each with the reason. Those with no 16-bit weight come apart."""
    ties = sites.tied_layers(model)
    left, unusable = {}, {}
    for path, names in paths.items():
        layer = model.get_submodule(path)
        in_fp8 = loaded_scheme(layer) is not None
        if isinstance(layer, Linear):
            left[path] = "it was converted before"
        elif not isinstance(layer, nn.Linear):
            left[path] = f"a {type(layer).__name__} is not an nn.Linear"
        elif sites.is_adapter(model, path):
            left[path] = "it is part of an adapter"
        elif reason := selection.why_not(model, names, layer, by_role=not in_fp8) or sites.why_fixed(
            model, names
        ):
            left[path] = reason
        elif layer.weight.is_meta and not placement.is_offloaded(layer):
            unusable[path] = "its weight is on the meta device, and has no values"
        elif layer.weight.dtype not in DTYPES and not in_fp8:
            unusable[path] = f"its weight is {layer.weight.dtype}, not bfloat16 or float16"
        elif path in ties:
            left[path] = f"its weight is tied to {ties[path]}"
    return left, unusable


def _plan(model: nn.Module, path: str, recipe: str, options: Options) -> tuple[Plan, bool]:
    """Also whether the layer is in FP8 already."""
    source = source_of(model, path)
    problem = source.problem(recipe, bool(options.precise))
    if options.invariant:
        check_invariant(problem)
    plan = Plan(
        problem, placement.running_device(model.get_submodule(path)), options.mode, bool(options.invariant)
    )
    return plan, isinstance(source.weight, Fp8Tensor)

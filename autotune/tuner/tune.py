"""What `autotune run` does."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from autotune._errors import AutotuneError, InputError
from autotune._lookup import reload
from autotune._resolve.dispatch_table import make_problem
from autotune.models.traffic import Traffic, read_traffic, traffic_workload
from autotune.models.workload import Workload, workload
from autotune.tuner import scheduling
from autotune.tuner.backends.opening import open_backends
from autotune.tuner.budget import Clock, seconds_of
from autotune.tuner.engine.request import requested_kernel
from autotune.tuner.engine.run import EngineRun
from autotune.tuner.run import Run
from autotune.tuner.summary import Summary
from autotune.tuner.task import TuningTask
from autotune_db.location import Location, database_location
from autotune_db.records import StorageError
from autotune_db.store import Store

if TYPE_CHECKING:
    from torch import nn


def tune(
    model: str | os.PathLike[str] | nn.Module | None = None,
    *,
    shapes: str | os.PathLike[str] | Iterable[tuple[int, int]] | None = None,
    traffic: str | os.PathLike[str] | None = None,
    tp: int | Sequence[int] = 1,
    layout: str | None = None,
    recipe: str | None = None,
    precise: bool = False,
    static: bool | None = None,
    m: Iterable[int] | None = None,
    trials: int | None = None,
    budget: str | float | None = None,
    gpus: str | Iterable[int] | None = None,
    ray: str | None = None,
    replay: str | None = None,
    engine: str | None = None,
    db: str | os.PathLike[str] | Location | None = None,
    progress: bool = True,
) -> Summary:
    """Tunes the linear layers of `model`, `shapes` or `traffic`, and stores the winners.

    The arguments are the flags of `autotune run`; `budget` may also be a number of seconds. `recipe` and
    `static` default to what the model's quantization config says, and else to rowwise. Work that is already
    in the database is not done again. With `engine`, it is that engine's own kernel that is tuned, and the
    recipe is blockwise unless something says otherwise.
    """
    clock = Clock(None if budget is None else seconds_of(budget))
    if trials is not None and (type(trials) is not int or trials < 1):
        raise InputError(f"trials must be a whole number from 1 up, not {trials!r}")
    if engine is not None and (replay, ray) != (None, None):
        raise InputError("an engine is tuned on this machine's own GPUs, not in a replay or on a Ray cluster")
    calls: Traffic = {}
    if traffic is None:
        # An engine never runs a model's unfused layers.
        work = workload(model, shapes, tp, "fused" if engine and model and not layout else layout)
    elif (model, shapes, layout, m) != (None,) * 4 or tp not in (1, (1,), [1]):
        raise InputError("traffic names its own shapes and M values: give no model, shapes, TP, layout or M")
    else:
        calls = read_traffic(traffic)
        work = traffic_workload(calls)
    source = None if engine is None else requested_kernel(engine, work, recipe, precise, static)
    if source:
        recipe, static = source.family.format.recipe, False
    weights = _weights(work, calls, recipe, precise, static, None if m is None else list(m))
    if budget is not None:
        jobs = scheduling.deepening(weights, trials)
    else:
        jobs = scheduling.heaviest_first(weights, trials) if calls else scheduling.by_layer(weights, trials)
    try:
        location = database_location(db)
        with (
            open_backends(weights, replay, gpus, ray, source, clock.patience_s) as backends,
            Store(location) as store,
        ):
            run = (
                EngineRun(source, store, backends, jobs, clock)
                if source
                else Run(store, backends, jobs, clock)
            )
            run.tune(progress)
    except StorageError as error:
        raise AutotuneError(str(error)) from error
    finally:
        reload()
    return Summary(
        gpu=", ".join(dict.fromkeys(backend.device.name for backend in backends)),
        database=location,
        replayed=replay is not None,
        tuned=run.tuned,
        already_tuned=run.already_tuned,
        unreached=run.unreached,
        measured=run.statuses.total(),
        failures={status: count for status, count in run.statuses.items() if status != "ok"},
        skipped=tuple(run.skipped),
        seconds=clock.elapsed_s,
        _workload=work,
        _winners=run.winners,
        _traffic=calls,
    )


def _weights(
    work: Workload,
    calls: Traffic,
    recipe: str | None,
    precise: bool,
    static: bool | None,
    m: list[int] | None,
) -> scheduling.Weights:
    recipe, static = work.numerics(recipe, static)
    weights: dict[TuningTask, float] = {}
    for shape in work.shapes:
        problem = make_problem(shape.n, shape.k, recipe, precise, static)
        if calls:
            weights.update(scheduling.traffic_weights(problem, calls[shape.n, shape.k]))
        else:
            weights.update(
                scheduling.layer_weights(problem, shape.count, shape.ms or None if m is None else m)
            )
    return weights

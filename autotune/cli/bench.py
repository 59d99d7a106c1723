"""`autotune bench`"""

from __future__ import annotations

import sys
from dataclasses import asdict

import click

from autotune._errors import AutotuneError
from autotune.benchmark.results import BenchmarkRow, own_kernel_rows, scores
from autotune.cli import options
from autotune.cli.database import serving_from
from autotune.cli.output import print_json
from autotune_db.records import Mode


@click.command()
@options.layers
@click.option(
    "--m",
    metavar="M,...",
    default="1,16,64,128,256,512,1024,4096",
    show_default=True,
    callback=options.whole_numbers,
    help="Token counts.",
)
@options.numerics("the checkpoint's, else rowwise")
@options.mode
@options.db
@options.as_json
def bench(
    model: str | None,
    shapes: str | None,
    tp: tuple[int, ...],
    layout: str | None,
    m: tuple[int, ...],
    recipe: str | None,
    precise: bool,
    static: bool,
    mode: Mode,
    db: str | None,
    as_json: bool,
) -> None:
    """Compare the choices that lookup gives with other kernels.

    Times whole layers on this GPU against BF16 and torch._scaled_mm, and against vLLM, DeepGEMM and
    FlashInfer if they are installed. Nothing is tuned or stored.

    \b
    Example:
      autotune bench --model llama-8b --m 1,16,1024
    """
    from autotune._resolve import dispatch_table, gpus
    from autotune.report.benchmark import benchmark_report

    workload = options.named_workload(model, shapes, tp, layout)
    recipe, static = workload.numerics(recipe, static or None)
    # This refuses flags that do not go together, and knows which recipes are always precise.
    precise = dispatch_table.make_problem(1, 1, recipe, precise, static).precise

    with serving_from(db):
        # Asked here so that the answer does not wait for torch to load.
        if (device := gpus.current_device()) is None:
            raise AutotuneError("there is no GPU here, and `bench` times real kernels")

        from autotune.benchmark.compare import compare_installed

        timed = compare_installed(
            workload.shapes, m, recipe=recipe, precise=precise, static=static, mode=mode
        )
        count, label = len(workload.shapes) * len(m), f"Timing on {device.name}"
        with click.progressbar(timed, count, label=label, file=sys.stderr, width=0) as bar:
            rows = list(bar)
    if not rows:
        raise AutotuneError("no layer could be timed")
    if as_json:
        settings = {"gpu": device.name, "recipe": recipe, "precise": precise, "static": static, "mode": mode}
        results = {
            "cells": [_as_json(row) for row in rows],
            "against": {baseline: asdict(score) for baseline, score in scores(rows).items()},
            "own_kernel_cells": own_kernel_rows(rows),
        }
        print_json(settings | results)
    else:
        click.echo(benchmark_report(rows))


def _as_json(row: BenchmarkRow) -> dict[str, object]:
    layer = {"name": row.name, "n": row.n, "k": row.k, "m": row.m}
    return layer | {"choice": vars(row.choice), "time_us": row.time_us, "rivals_us": dict(row.baselines_us)}

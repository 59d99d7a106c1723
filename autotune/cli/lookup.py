"""`autotune lookup`"""

from __future__ import annotations

from collections.abc import Iterator

import click

from autotune import _lookup
from autotune._choice import Choice
from autotune._resolve import gpus
from autotune._resolve.records import WHY_STALE
from autotune.cli import completion, options
from autotune.cli.database import serving_from
from autotune.cli.output import note, print_json, say
from autotune_db.records import Mode


@click.command()
@click.argument("m", type=click.IntRange(min=0))
@click.argument("n", type=click.IntRange(min=1))
@click.argument("k", type=click.IntRange(min=1))
@click.option(
    "--gpu",
    metavar="NAME",
    shell_complete=completion.gpus,
    help="h100, h200 or a full name.  [default: the first visible GPU]",
)
@options.numerics("rowwise")
@options.mode
@click.option("--no-fallback", is_flag=True, help="Give the best FP8 choice even where BF16 is faster.")
@options.db
@options.as_json
def lookup(
    m: int,
    n: int,
    k: int,
    gpu: str | None,
    recipe: str | None,
    precise: bool,
    static: bool,
    mode: Mode,
    no_fallback: bool,
    db: str | None,
    as_json: bool,
) -> None:
    """Say how an N x K layer would run on M tokens.

    The answer is that of `autotune.lookup` in Python. Nothing is tuned, and with --gpu no GPU is needed.
    Unlike that function, this command also reads a PostgreSQL database.

    \b
    Example:
      autotune lookup 16 4096 14336 --gpu h100
    """
    with serving_from(db):
        choice = _lookup.lookup(
            m,
            n,
            k,
            gpu=gpu,
            recipe=recipe or "rowwise",
            precise=precise,
            static=static,
            mode=mode,
            fallback=not no_fallback,
        )
    if gpu is None and gpus.current_device() is None:
        note("There is no GPU here. To ask about one, add --gpu h100.")
    if as_json:
        print_json(vars(choice))
    else:
        for label, text in _describe(choice):
            say(f"{label:<11}{text}")


def _describe(choice: Choice) -> Iterator[tuple[str, str]]:
    yield "precision", choice.precision
    yield "kernel", choice.kernel
    if choice.config:
        yield "config", " ".join(f"{name}={value}" for name, value in sorted(choice.config.items()))
    yield "source", f"{choice.source} ({choice.reason})" if choice.reason else choice.source
    if choice.time_us and choice.bf16_us:
        against = f"BF16 {choice.bf16_us:.1f} us, speed-up {choice.bf16_us / choice.time_us:.2f}x"
        yield "time", f"{choice.time_us:.1f} us ({against})"
    if choice.stale:
        yield "stale", f"{WHY_STALE} since it was timed"

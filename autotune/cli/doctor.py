"""`autotune doctor`"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict

import click

from autotune._errors import InputError
from autotune.cli import completion, options
from autotune.cli.output import note, print_json, say
from autotune.cli.selection import gpu_named
from autotune.doctor.findings import Finding
from autotune.report.words import counted
from autotune_db.location import is_address
from autotune_kernels.device import SHORT_NAMES


@click.command()
@click.option(
    "--gpu",
    metavar="NAME",
    shell_complete=completion.gpus,
    help="Check the winners of this GPU: h100, l40s or the like, or a full name.  [default: yours]",
)
@options.layers
@options.experts
@options.db
@options.as_json
def doctor(
    gpu: str | None,
    model: str | None,
    shapes: str | None,
    tp: tuple[int, ...],
    layout: str | None,
    experts: str | None,
    ep: int,
    db: str | None,
    as_json: bool,
) -> None:
    """Check the GPU, the kernels, the database and what is tuned.

    Each problem comes with its next step, and makes the exit code 1. With --model, --shapes or --experts, it
    also finds the layers and experts that are untuned. It changes nothing.

    \b
    Examples:
      autotune doctor --model llama-8b
      autotune doctor --model llama-8b --gpu h100
    """
    from autotune._resolve.records import as_gpu
    from autotune._resolve.shipped import shipped_gpus
    from autotune.doctor.install import check_settings, check_versions, versions
    from autotune.doctor.kernels import check_gpu_and_kernels
    from autotune.doctor.plugins import check_plugins
    from autotune.doctor.sources import check_database, check_shipped, check_table
    from autotune.doctor.winners import Question, check_winners
    from autotune.models.workload import workload as workload_of
    from autotune.report.coverage import Coverage

    workload = None
    if options.names_layers(model, shapes, tp, layout, experts, ep):
        workload = options.named_workload(model, shapes, tp, layout, experts, ep)

    stored, of_database = check_database(db)
    table, of_table = check_table()
    shipped, of_shipped = check_shipped()
    tuned_gpus = {winner.gpu for winner in (*(table or ()), *(stored or ()))}
    named = None if gpu is None else gpu_named(gpu, tuned_gpus)
    if gpu is not None and named is None:
        names = ", ".join([*SHORT_NAMES, *sorted({repr(tuned.name) for tuned in tuned_gpus})])
        raise InputError(f"no GPU is named {gpu!r}; choose from: {names}")

    note("Trying each kernel family, which may take a minute...")
    device, findings = check_gpu_and_kernels()
    installed = versions()
    findings = [*check_versions(installed), *findings, *check_settings(), *check_plugins()]
    findings += [*of_database, *of_table, *of_shipped]
    # An unreadable database is one problem: its layers are not also untuned.
    if stored is not None or table:
        subject = named or device
        gpus = {as_gpu(subject)} if subject else tuned_gpus
        coverage = Coverage(table or [], stored or [], (w for w in shipped if w.gpu in gpus))
        sizes = None if tp == (1,) else ",".join(map(str, tp))
        asked = Question(
            workload,
            _flags(
                model=model,
                shapes=shapes,
                tp=sizes,
                layout=layout,
                experts=experts,
                ep=str(ep) if ep > 1 else None,
            ),
            _flags(db="URL" if db and is_address(db) else db),
            is_elsewhere=device is None or as_gpu(device) not in gpus,
            fused=workload_of(model, None, tp, "fused") if model and not layout else None,
            table=table or [],
        )
        findings += check_winners(coverage, subject, asked)
        if shipped and not gpus:
            message = "with no GPU here, the shipped tables were not counted"
            findings.append(Finding("winners", "note", message, f"add --gpu {' or '.join(shipped_gpus())}"))

    problems = sum(finding.level == "problem" for finding in findings)
    if as_json:
        found = [finding._asdict() for finding in findings]
        here = asdict(device) if device else None
        print_json({"gpu": here, "versions": installed, "problems": problems, "findings": found})
    else:
        _print(findings)
        say(f"Found {counted(problems, 'problem')}." if problems else "No problems found.")
    if problems:
        click.get_current_context().exit(1)


def _flags(**values: str | None) -> list[str]:
    return [word for name, value in values.items() if value for word in (f"--{name}", value)]


def _print(findings: Sequence[Finding]) -> None:
    for topic in dict.fromkeys(finding.topic for finding in findings):
        say("GPU" if topic == "gpu" else topic.capitalize())
        for finding in findings:
            if finding.topic == topic:
                say(f"  {finding.level:8} {finding.message}")
                if finding.next_step:
                    say(f"  {'':8} Next: {finding.next_step}")
        say("")

"""Winners that the installed kernels can run, and places to put them."""

import os
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from autotune._resolve.records import as_gpu, key_of
from autotune._resolve.shipped import SWITCH, file_name
from autotune_db.location import database_location
from autotune_db.packed import write_packed
from autotune_db.records import Layer, Pick, Provenance, Winner
from autotune_db.store import Store
from autotune_kernels.device import SHORT_NAMES
from autotune_kernels.experts_problem import ExpertsProblem
from autotune_kernels.fingerprint import kernel_hash
from autotune_kernels.operations.dense import default_fp8
from autotune_kernels.operations.experts import EXPERTS
from autotune_kernels.problem import Problem

N, K = 4096, 14336
EXPERT_SIZES = 128, 8, 2048, 768
H100, H200 = SHORT_NAMES["h100"], SHORT_NAMES["h200"]
MEASURED = Provenance("2.11.0", version("triton"), "580.65.06", "2026-01-31T12:00:00Z", replayed=False)
REPLAYED = replace(MEASURED, replayed=True)
LATER = replace(MEASURED, date="2026-06-30T12:00:00Z")
OLD_TRITON = replace(MEASURED, triton="2.3.0")


def pick(time_us=20.0, *, m=16, problem=None, device=H100, portable=False):
    config = default_fp8(problem or Problem(N, K), m, device, portable=portable)
    return Pick(config.kernel, dict(config.params), kernel_hash(config.kernel), time_us)


def winner(
    time_us=20.0,
    bucket=(9, 16),
    *,
    n=N,
    k=K,
    device=H100,
    precise=False,
    recipe="rowwise",
    static=False,
    **changes,
):
    """An FP8 win over BF16's 40 us. Tests tell winners apart by their times."""
    layer = Layer(n, k, recipe, precise, static).key
    best = pick(time_us, problem=Problem(n, k, recipe, precise, static), device=device)
    return replace(
        Winner(as_gpu(device), layer, *bucket, "graph", True, 40.0, best, None, MEASURED), **changes
    )


def experts_winner(time_us=20.0, *, recipe="rowwise", ep=1, **changes):
    """The same, for routed experts."""
    problem = ExpertsProblem(*EXPERT_SIZES, recipe, ep)
    config = EXPERTS.default(problem, 16, H100)
    best = Pick(config.kernel, dict(config.params), EXPERTS.kernel_hash(config.kernel), time_us)
    return replace(winner(key=key_of(problem), best=best), **changes)


def store(*winners, path=None):
    """Adds them to a database: by default, the one that lookup reads."""
    with Store(path or database_location()) as database:
        database.merge(winners)
    return database.location


def ship(*winners, gpu="h100", model="sample", folder=None):
    """Makes them a shipped table: by default, in the folder that stands in for the package's."""
    path = Path(folder or os.environ[SWITCH], file_name(gpu, winners[0].key.fields["recipe"], model))
    write_packed(path, winners)
    return path

"""The tables in the package, held to today's kernels. Each check is first shown to catch a bad table."""

from dataclasses import replace

import pytest

from autotune._resolve.buckets import buckets
from autotune._resolve.records import (
    as_device,
    as_gpu,
    bucket_of,
    config_of,
    key_of,
    operation_for,
    problem_of,
    size_label,
)
from autotune._resolve.shipped import FOLDER
from autotune.tuner.backends import replay
from autotune.tuner.fusions import is_worth_tuning
from autotune.tuner.task import TuningTask
from autotune_db.packed import read_packed
from autotune_db.records import Pick
from autotune_kernels.device import SHORT_NAMES
from autotune_kernels.legality import why_illegal
from autotune_kernels.operations.dense import DENSE
from autotune_kernels.operations.gated_mlp import GatedMlp
from autotune_kernels.operations.quantized_input import QuantizedInput
from autotune_kernels.registry import BUILT_IN
from lookup.samples import H200, REPLAYED, K, N, experts_winner, pick, ship, winner

MODES = ("graph", "eager")


def slots_of(problem):
    tasks = (TuningTask(problem, bucket) for bucket in buckets())
    return [(task.bucket, mode) for task in tasks if is_worth_tuning(task) for mode in task.operation.modes]


def faults(folder):
    for path in sorted(folder.glob("*")):
        gpu, recipe, _ = path.name.split(".", 2)
        winners = read_packed(path)
        for w in winners:
            where = f"{path.name}: {w.key.operation} {size_label(w.key)} at M={bucket_of(w)}"
            if (w.gpu, w.key.fields["recipe"]) != (as_gpu(SHORT_NAMES[gpu]), recipe):
                yield f"{where} is in the wrong file"
            if w.provenance.replayed:
                yield f"{where} was not measured"
            for config in map(config_of, filter(None, (w.best, w.runner_up))):
                if reason := why_illegal(config, problem_of(w.key), as_device(w.gpu)):
                    yield f"{where} is illegal: {reason}"
        whole = {(key, *slot) for key in {w.key for w in winners} for slot in slots_of(problem_of(key))}
        if missing := whole - {(w.key, bucket_of(w), w.mode) for w in winners}:
            yield f"{path.name} lacks {len(missing)} of its winners"


def test_every_shipped_table_is_legal_measured_and_whole():
    assert list(faults(FOLDER)) == []


def outdated_tables(folder):
    """By hashes alone, which do not depend on the Triton that is installed."""
    return {
        path.name
        for path in folder.glob("*")
        for w in read_packed(path)
        for timed in filter(None, (w.best, w.runner_up))
        if timed.kernel_hash != operation_for(w.key).kernel_hash(timed.kernel)
    }


def test_no_shipped_table_has_an_outdated_hash():
    assert outdated_tables(FOLDER) == set(), "scripts/measure-tables remakes a table"


def test_the_replay_s_recording_has_no_outdated_hash():
    sweep = replay.read_sweep(replay.FOLDER / "h100.json.xz")
    today = {kernel: DENSE.kernel_hash(kernel) for kernel in BUILT_IN}
    assert sweep.kernel_hashes == today, "scripts/record-sweep remakes it"


@pytest.mark.parametrize("place", ["best", "runner_up"])
@pytest.mark.parametrize("changed", ["kernel", "timing method"])
@pytest.mark.parametrize("sample", [winner, experts_winner])
def test_one_outdated_hash_is_found(sample, changed, place):
    fresh = sample()
    source, method = fresh.best.kernel_hash.split("-")
    old = replace(fresh.best, kernel_hash=f"{source[::-1]}-{method}" if changed == "kernel" else source)
    assert outdated_tables(ship(fresh).parent) == set()
    path = ship(replace(fresh, **{place: old}))
    assert outdated_tables(path.parent) == {path.name}


def too_deep():
    return replace(pick(), config=pick().config | {"stages": 99})


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({"best": too_deep()}, "is illegal"),
        ({"best": too_deep(), "beats_baseline": False}, "is illegal"),
        ({"runner_up": Pick("retired", {}, "0" * 16, 8.0)}, "is illegal"),
        ({"provenance": REPLAYED}, "was not measured"),
        ({"gpu": as_gpu(H200)}, "is in the wrong file"),
        ({"m_max": 5000}, "lacks 1 of its winners"),
    ],
)
def test_one_bad_winner_is_found(changes, fault):
    *rest, last = (winner(bucket=bucket, mode=mode) for bucket in buckets() for mode in MODES)
    assert list(faults(ship(*rest, last).parent)) == []
    (found,) = faults(ship(*rest, replace(last, **changes)).parent)
    assert fault in found


@pytest.mark.parametrize(("problem", "count"), [(GatedMlp(N, K), 14), (QuantizedInput(N, K), 9)])
def test_a_table_may_hold_a_fusion_if_that_is_whole_and_legal(problem, count):
    layer = [winner(bucket=bucket, mode=mode) for bucket in buckets() for mode in MODES]
    *rest, last = (winner(bucket=bucket, key=key_of(problem)) for bucket in buckets()[:count])
    assert list(faults(ship(*layer, *rest, last).parent)) == []
    for changed, fault in (([], "lacks 1 of"), ([replace(last, best=too_deep())], "is illegal")):
        (found,) = faults(ship(*layer, *rest, *changed).parent)
        assert fault in found

"""The tables in the package, held to today's kernels. Each check is first shown to catch a bad table."""

from dataclasses import replace

import pytest

from autotune._resolve.buckets import buckets
from autotune._resolve.records import as_device, as_gpu, bucket_of, config_of
from autotune._resolve.shipped import FOLDER
from autotune_db.packed import read_packed
from autotune_db.records import Pick
from autotune_kernels.device import SHORT_NAMES
from autotune_kernels.legality import why_illegal
from autotune_kernels.problem import Problem
from lookup.samples import H200, REPLAYED, pick, ship, winner

MODES = ("graph", "eager")


def faults(folder):
    for path in sorted(folder.glob("*")):
        gpu, recipe, _ = path.name.split(".", 2)
        winners = read_packed(path)
        for w in winners:
            where = f"{path.name}: {w.key.layer.n}x{w.key.layer.k} at M={bucket_of(w)}"
            if (w.gpu, w.key.layer.recipe) != (as_gpu(SHORT_NAMES[gpu]), recipe):
                yield f"{where} is in the wrong file"
            if w.provenance.replayed:
                yield f"{where} was not measured"
            for config in map(config_of, filter(None, (w.best, w.runner_up))):
                if reason := why_illegal(config, Problem(**w.key.fields), as_device(w.gpu)):
                    yield f"{where} is illegal: {reason}"
        whole = {(w.key, bucket, mode) for w in winners for bucket in buckets() for mode in MODES}
        if missing := whole - {(w.key, bucket_of(w), w.mode) for w in winners}:
            yield f"{path.name} lacks {len(missing)} of its winners"


def test_every_shipped_table_is_legal_measured_and_whole():
    assert list(faults(FOLDER)) == []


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

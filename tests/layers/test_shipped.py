"""`Linear` and `convert` with nothing but a shipped table."""

import autotune
from autotune._resolve.buckets import buckets
from layers.tiny import linear, rows, stack
from lookup.samples import ship, winner


def test_layers_run_the_shipped_winners_and_count_as_tuned(gpu):
    ship(*(winner(bucket=b, n=128, k=128, mode=mode) for b in buckets() for mode in ("graph", "eager")))
    autotune.Linear.from_linear(linear(128, 128))(rows(4, 128))
    assert [launch[:2] for launch in gpu.launched] == [(128, 128)]
    summary = autotune.convert(stack((128, 128), (64, 128)))
    assert list(summary.untuned) == [(64, 128)]
    assert "shipped" in str(summary)

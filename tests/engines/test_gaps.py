import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autotune.engines.formats import reaches
from engines.samples import row, table


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(-5, 40), min_size=1, max_size=8, unique=True))
def test_each_m_goes_to_the_nearest_key_and_ties_to_the_first(keys):
    found = reaches(keys)
    chosen = {m: sorted(keys, key=lambda key: abs(key - m))[0] for m in range(1, 50)}
    assert set(found) == set(chosen.values())
    for m, key in chosen.items():
        assert [each for each, (low, high) in found.items() if low <= m <= (high or m)] == [key]


@pytest.mark.parametrize(
    ("keys", "gaps"),
    [
        ((16, 64, 256, 1024), []),
        ((64, 256, 1024, 65536), []),
        ((2048, 3072, 4096), [(2048, "M from 1 to 511 ")]),
        ((1, 2, 4, 8), [(8, "M from 65 up ")]),
        ((1, 4096), [(1, "M from 65 to 2048 ")]),
    ],
)
def test_a_gap_names_its_row_and_its_range(audit, keys, gaps):
    for finding, (key, span) in zip(audit(table(keys=keys)), gaps, strict=True):
        assert (finding.level, finding.check, finding.rows) == ("fault", "gap", (key,))
        assert finding.message.startswith(span)


@pytest.mark.parametrize(
    ("kind", "default"),
    [
        ("vllm", row(BLOCK_SIZE_N=128, GROUP_SIZE_M=32, num_stages=2)),
        ("sglang", row(BLOCK_SIZE_N=128, GROUP_SIZE_M=32, num_stages=3)),
        ("channelwise", None),
    ],
)
def test_the_engines_default_closes_a_gap(audit, kind, default):
    assert audit(table(kind, keys=[1, 16]) | {"17": default}, kind) == []


def test_a_table_with_no_rows_is_a_fault(audit):
    assert [(finding.level, finding.check) for finding in audit({})] == [("fault", "gap")]

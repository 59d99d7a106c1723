import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autotune.engines.audit.loading import MAX_TABLE_BYTES, parse_table
from engines.samples import row, table

TEXT = json.dumps(table(), indent=4)
seeded = settings(derandomize=True, deadline=None, database=None)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (TEXT.encode("utf-8-sig"), "byte order mark"),
        (TEXT.encode("utf-16"), "UTF-16"),
        (b"", "not valid JSON"),
        (b'{"1": {},}', "line 1"),
        (b'{"caf\xe9": 1}', "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b"[]", "a list"),
        (b" " * (MAX_TABLE_BYTES + 1), "too large"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_the_engine_cannot_load(audit, content, words):
    (finding,) = audit(content)
    assert (finding.level, finding.check) == ("fault", "file")
    assert words in finding.message


def test_windows_line_endings_are_fine(audit):
    assert audit(TEXT.replace("\n", "\r\n").encode()) == []


@pytest.mark.parametrize("key", ["triton_version", "16.0", "1-16", ""])
def test_a_key_that_is_no_number_is_a_fault(audit, key):
    (finding,) = audit(table() | {key: row()})
    assert (finding.level, finding.check) == ("fault", "key")
    assert f'"{key}"' in finding.message


@pytest.mark.parametrize(("key", "m"), [("16", 16), ("016", 16), ("-5", -5)])
def test_a_repeated_or_unreachable_key_is_a_warning(audit, key, m):
    (finding,) = audit(f'{TEXT[:-1]}, "{key}": {json.dumps(row())}}}'.encode())
    assert (finding.level, finding.check, finding.rows) == ("warning", "key", (m,))


@seeded
@given(st.lists(st.text("012 _-+.a", max_size=3), max_size=6))
def test_keys_are_read_as_int_reads_them(keys):
    text = "{" + ",".join(f'"{key}": {index}' for index, key in enumerate(keys)) + "}"
    rows, findings = parse_table(text.encode())
    faulty = any(finding.level == "fault" for finding in findings)
    try:
        expected = {int(key): value for key, value in json.loads(text).items()}
    except ValueError:
        assert faulty
    else:
        assert not faulty
        assert list(rows.items()) == list(expected.items())


@seeded
@given(st.binary(max_size=30))
def test_any_bytes_give_rows_or_a_fault(data):
    rows, findings = parse_table(data)
    assert rows is not None or findings[0].level == "fault"

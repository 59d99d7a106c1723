import os

import pytest

import autotune
from autotune._resolve.shipped import SWITCH
from extend.packages import built_example, example, site  # noqa: F401 - fixtures


@pytest.fixture(autouse=True)
def _own_data_folder(monkeypatch, tmp_path_factory):
    """Keeps every test, and any process it starts, from the user's data and the package's real tables."""
    for name in ("DB", "TABLE", "DISABLE", "STRICT", "PLUGIN", "FP8_HEAD"):
        monkeypatch.delenv(f"AUTOTUNE_{name}", raising=False)
    monkeypatch.setenv("XDG_DATA_HOME", os.fspath(tmp_path_factory.mktemp("data")))
    monkeypatch.setenv(SWITCH, os.fspath(tmp_path_factory.mktemp("shipped")))
    autotune.reload()
    yield
    autotune.reload()

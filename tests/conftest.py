import tempfile

import pytest

import autotune
from autotune._resolve.shipped import SWITCH
from extend.packages import built_example, example, site  # noqa: F401 - fixtures


def _isolate(monkeypatch, parent):
    """Keeps this process, and any that it starts, from the user's data and the package's real tables."""
    for name in ("DB", "TABLE", "DISABLE", "STRICT", "PLUGIN", "FP8_HEAD"):
        monkeypatch.delenv(f"AUTOTUNE_{name}", raising=False)
    monkeypatch.setenv("XDG_DATA_HOME", tempfile.mkdtemp(dir=parent))
    monkeypatch.setenv(SWITCH, tempfile.mkdtemp(dir=parent))
    autotune.reload()


@pytest.fixture(scope="session", autouse=True)
def _data_folders(tmp_path_factory):
    """One parent for them all, since `mktemp` lists every folder that it has made so far.

    It also isolates the fixtures of a wider scope, which are set up before a test's own.
    """
    parent = tmp_path_factory.mktemp("data")
    with pytest.MonkeyPatch.context() as monkeypatch:
        _isolate(monkeypatch, parent)
        yield parent


@pytest.fixture(autouse=True)
def _own_data_folder(monkeypatch, _data_folders):
    _isolate(monkeypatch, _data_folders)
    yield
    autotune.reload()

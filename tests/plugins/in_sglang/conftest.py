"""These tests need a real SGLang on the path. They run our real kernels on a GPU, and otherwise fakes."""

import importlib.util

import pytest

if importlib.util.find_spec("sglang") is None:
    collect_ignore_glob = ["test_*.py"]
else:
    from plugins.in_sglang.rig import Rig, start_sglang

    @pytest.fixture(scope="session")
    def _sglang(tmp_path_factory):
        with pytest.MonkeyPatch.context() as patch:
            start_sglang(patch, tmp_path_factory.mktemp("sglang"))
            yield

    @pytest.fixture
    def rig(_sglang, monkeypatch, tmp_path):
        rig = Rig(monkeypatch, tmp_path)
        yield rig
        rig.close()

"""These tests need a real vLLM on the path, and no GPU. `scripts/test` runs them once for each release."""

import importlib.util

import pytest

if importlib.util.find_spec("vllm") is None:
    collect_ignore_glob = ["test_*.py"]
else:
    from layers.conftest import _seed, gpu  # noqa: F401 - fixtures
    from plugins.in_vllm.rig import Rig, start_vllm

    @pytest.fixture(scope="session")
    def _vllm(tmp_path_factory):
        with pytest.MonkeyPatch.context() as patch:
            start_vllm(patch, tmp_path_factory.mktemp("vllm"))
            yield

    @pytest.fixture
    def rig(_vllm, gpu, monkeypatch, tmp_path):  # noqa: F811
        return Rig(gpu, monkeypatch, tmp_path)

"""Doctor's check, against the real SGLang."""

from autotune.doctor.plugins import check_plugins
from autotune.engines.plugins.entry import SGLANG, SWITCH


def test_doctor_finds_that_the_plug_in_loads(monkeypatch):
    monkeypatch.setenv(SWITCH, "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # with a GPU, SGLang needs its compiled packages
    assert ("plug-in", "ok", f"it loads into SGLang {SGLANG.installed()}", None) in list(check_plugins())

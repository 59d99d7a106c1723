"""The entry points, and doctor's check of them, with stand-ins for the engines."""

import os
import subprocess
import sys
from importlib.metadata import entry_points
from types import SimpleNamespace

import pytest

from autotune.doctor import plugins as doctor
from autotune.doctor.install import check_settings
from autotune.doctor.plugins import check_plugins
from autotune.engines.plugins import entry
from autotune.engines.plugins.entry import ENGINES, HEAD_SWITCH, SGLANG, SWITCH, VLLM, Engine

KNOWN = {VLLM: "0.26.0", SGLANG: "1.0.1"}
each_engine = pytest.mark.parametrize("engine", ENGINES, ids=lambda engine: engine.package)


@pytest.fixture
def releases(monkeypatch):
    """What is installed, by engine. The plug-in is switched on."""
    found = {}
    monkeypatch.setattr(Engine, "installed", lambda self: found.get(self))
    monkeypatch.setenv(SWITCH, "1")
    for engine in ENGINES:
        monkeypatch.delenv(engine.allow_list, raising=False)
    return found


@pytest.fixture
def hooks(monkeypatch):
    """Doctor's subprocess runs this folder's `hooks.py` in place of the module that hooks into an engine."""

    def write(folder, body="pass"):
        (folder / "hooks.py").write_text(f"import os, time\ndef install():\n    {body}\n")
        monkeypatch.setenv("PYTHONPATH", str(folder))
        monkeypatch.setattr(Engine, "installer", "hooks")

    return write


def register(engine):
    [point] = entry_points(group=engine.entry_points, name=engine.plugin_name)
    point.load()()


def in_new_process(code, **variables):
    command = [sys.executable, "-P", "-c", f"from autotune.engines.plugins.entry import *\n{code}"]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, check=True)


@pytest.mark.parametrize("variables", [{}, {SWITCH: "0"}])
def test_switched_off_it_is_silent_and_imports_nothing_heavy(variables):
    done = in_new_process("register_vllm(); register_sglang(); import sys; print(*sys.modules)", **variables)
    heavy = {"torch", "triton", "numpy", "optuna", "sqlalchemy", "click", "transformers", "vllm", "sglang"}
    assert not heavy & set(done.stdout.split()) and not done.stderr


@pytest.mark.parametrize(
    ("engine", "release"),
    [(VLLM, "0.26.0"), (VLLM, "0.26.1+cu130"), (VLLM, "0.36.2rc1.dev7+g1a2b"), (SGLANG, "1.0.1.post1")],
)
def test_a_known_release_is_hooked_into(releases, monkeypatch, caplog, engine, release):
    releases[engine], installed = release, []
    installer = SimpleNamespace(install=lambda: installed.append(engine))
    monkeypatch.setitem(sys.modules, engine.installer, installer)
    register(engine)
    assert installed == [engine] and not caplog.messages


@pytest.mark.parametrize(
    ("engine", "release"),
    [(VLLM, "0.25.9"), (VLLM, "0.37.0"), (VLLM, "dev"), (VLLM, None), (SGLANG, "0.5.23"), (SGLANG, "1.1")],
)
def test_an_unknown_release_is_left_alone_with_one_line(releases, monkeypatch, caplog, engine, release):
    releases[engine] = release
    monkeypatch.setattr(entry, "import_module", lambda name: pytest.fail(f"{name} was imported"))
    register(engine)
    [record] = caplog.records
    assert record.name == f"{engine.package}.autotune" and record.levelname == "WARNING"
    assert (
        f"every layer keeps the engine's kernel, because the plug-in knows {engine.title}" in record.message
    )
    assert record.message.endswith(f"this is {release or 'not an installed release'}")


def test_builds_that_lack_a_part_start_with_one_line_each(tmp_path):
    for engine, release in KNOWN.items():
        (tmp_path / f"{engine.package}.py").touch()
        (info := tmp_path / f"{engine.package}-{release}.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {engine.package}\nVersion: {release}\n")
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    done = in_new_process("register_vllm(); register_sglang()", PYTHONPATH=path, **{SWITCH: "1"})
    lines = [line for line in done.stderr.splitlines() if line.startswith("fp8-autotune:")]
    for engine, line in zip(KNOWN, lines, strict=True):
        assert f"this build of {engine.title} lacks a part that the plug-in needs" in line


@pytest.mark.parametrize("error", [AttributeError("no configure"), OSError("no libcuda.so.1")])
def test_no_failure_to_hook_in_stops_the_server(releases, monkeypatch, caplog, error):
    def install():
        raise error

    releases[VLLM] = KNOWN[VLLM]
    monkeypatch.setitem(sys.modules, VLLM.installer, SimpleNamespace(install=install))
    register(VLLM)
    [line] = caplog.messages
    assert "every layer keeps the engine's kernel" in line and line.endswith(str(error))


def test_doctor_speaks_of_a_missing_engine_only_if_the_plug_in_is_on(releases, monkeypatch):
    [finding] = check_plugins()
    assert finding.level == "note" and "no engine is installed here" in finding.message
    monkeypatch.delenv(SWITCH)
    assert not list(check_plugins())


def test_doctor_reports_each_engine_and_whether_the_plug_in_is_on(releases, hooks, monkeypatch, tmp_path):
    releases.update(KNOWN)
    hooks(tmp_path)
    assert [finding[:3] for finding in check_plugins()] == [
        ("plug-in", "ok", "it loads into vLLM 0.26.0"),
        ("plug-in", "ok", "it loads into SGLang 1.0.1"),
    ]
    monkeypatch.delenv(SWITCH)
    steps = [(finding.level, finding.next_step) for finding in check_plugins()]
    assert steps == 2 * [("note", "start the engine with AUTOTUNE_PLUGIN=1")]


@each_engine
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("release", "and this is 9.0"),
        ("entry point", "its entry point is not registered"),
        ("allow list", "_PLUGINS leaves it out"),
        ("raise ImportError('no kernels')", "ImportError: no kernels"),
        ("os._exit(3)", "importing the engine ended with status 3"),
        ("time.sleep(600)", "importing the engine took more than"),
    ],
)
def test_doctor_names_each_fault(releases, hooks, monkeypatch, tmp_path, engine, fault, reason):
    releases[engine] = "9.0" if fault == "release" else KNOWN[engine]
    hooks(tmp_path, fault if "(" in fault else "pass")
    if fault == "entry point":
        monkeypatch.setattr(doctor, "entry_points", lambda **_: ())
    elif fault == "allow list":
        monkeypatch.setenv(engine.allow_list, "other")
    elif "sleep" in fault:
        monkeypatch.setattr(doctor, "_TIMEOUT_S", 0.1)
    [finding] = check_plugins()
    assert finding.level == "problem" and reason in finding.message and finding.next_step
    monkeypatch.delenv(SWITCH)
    assert list(check_plugins()) == [finding._replace(level="note")]


@pytest.mark.parametrize(
    ("listed", "levels"),
    [
        ("other,fp8_autotune", ["ok", "ok"]),
        ("other, fp8_autotune", ["problem", "ok"]),
        ("", ["problem", "ok"]),
    ],
)
def test_doctor_reads_an_allow_list_as_its_engine_does(
    releases, hooks, monkeypatch, tmp_path, listed, levels
):
    releases.update(KNOWN)
    hooks(tmp_path)
    for engine in ENGINES:
        monkeypatch.setenv(engine.allow_list, listed)
    assert [finding.level for finding in check_plugins()] == levels


def test_doctor_knows_the_heads_variable_and_that_it_needs_the_plug_in(monkeypatch):
    def finding(name):
        return next(found for found in check_settings() if found.message.startswith(f"{name} "))

    monkeypatch.setenv(HEAD_SWITCH, "1")
    monkeypatch.setenv("AUTOTUNE_FP8HEAD", "1")
    assert f"did you mean {HEAD_SWITCH}?" in finding("AUTOTUNE_FP8HEAD")
    assert "only the plug-in reads it" in finding(HEAD_SWITCH).message
    monkeypatch.setenv(SWITCH, "1")
    assert finding(HEAD_SWITCH)[1:3] == ("ok", f"{HEAD_SWITCH} is on")

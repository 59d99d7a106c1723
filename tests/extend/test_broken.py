"""A broken family costs one warning, and everything else goes on."""

import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from click.testing import CliRunner

import autotune
from autotune._resolve.records import config_of
from autotune.cli.main import main
from autotune.runtime import dispatch
from autotune.runtime.handle import Handle, Range
from autotune_db.records import Pick
from autotune_db.table import write_table
from autotune_kernels.config import Config
from autotune_kernels.problem import Problem
from autotune_kernels.registry import BUILT_IN, FAMILIES, was_reported
from lookup.samples import H100, K, pick, store, winner

SIZES = (1024, 2048, 4096)
CONFIG = Config.of("other", block_m=16, stages=2)


@contextmanager
def one_warning(*words):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    (message,) = (str(warning.message) for warning in caught if warning.category is autotune.AutotuneWarning)
    assert [word for word in ("their-kernels 1.2", *words) if word not in message] == [], message


def store_winners():
    best = Pick(CONFIG.kernel, CONFIG.params, "0" * 16, 5.0)
    store(*(winner(n=n, best=best, runner_up=pick(portable=True)) for n in SIZES))
    autotune.reload()


def served():
    return {autotune.lookup(16, n, K, gpu="h100").kernel for n in SIZES}


def method(name, body):
    return {"change": f"def {name}(self, *arguments): {body}"}


def test_the_family_that_these_tests_break_works(site, tune, recwarn):
    site.install()
    store_winners()
    assert served() == {"other"}
    assert "other" in tune()
    assert not was_reported("other")
    assert not [warning for warning in recwarn if warning.category is autotune.AutotuneWarning]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"spec": "import no_such_library"}, "No module named 'no_such_library'"),
        ({"spec": "raise SystemExit(2)"}, "SystemExit: 2"),
        ({"spec": "def ("}, "SyntaxError"),
        ({"spec": None}, "No module named 'their_kernels.spec'"),
        ({"spec": "Family = print"}, "is not a DenseFamily"),
        ({"spec": "from autotune.extend import DenseFamily as Family"}, "abstract"),
        ({"change": "name = 'another'"}, "its name is 'another'"),
        ({"change": "parameters = {}"}, "at least one"),
        ({"change": "parameters = None"}, "at least one"),
        ({"change": "parameters = {1: (1,)}"}, "1 cannot be the name"),
        ({"change": "parameters = {'a': ()}"}, "tuple of values"),
        ({"change": "parameters = {'a': 4}"}, "tuple of values"),
        ({"change": "parameters = {'a': (1.5,)}"}, "must be integers"),
        ({"change": "parameters = {'a': (False, True)}"}, "must be integers"),
        ({"change": "parameters = {'a': (2**31,)}"}, "32 bits"),
        ({"change": "parameters = {'a': range(10**6), 'b': range(10**6)}"}, "can be listed"),
        ({"change": "free = ('c',)"}, "`free`"),
        ({"change": "plan = DenseFamily.plan"}, "must set plan"),
        ({"change": "plan = int"}, "module:Class"),
        ({"kernel": None}, "No module named 'their_kernels.kernel'"),
        ({"kernel": "def ("}, "SyntaxError"),
        (method("source_hash", "return 1"), "source_hash"),
    ],
)
def test_one_that_does_not_load(site, fault, cause):
    site.install(**fault)
    store_winners()
    with one_warning("'other'", cause):
        assert served() == {pick(portable=True).kernel}
        assert list(FAMILIES) == list(BUILT_IN)
    assert was_reported("other")


@pytest.mark.parametrize("name", ["tiled", "bf16", "vllm-blockwise", "sglang-channelwise", "two words"])
def test_a_name_that_it_may_not_have(site, name):
    site.install(name)
    with one_warning(repr(name), "name"):
        assert dict(FAMILIES) == BUILT_IN
    assert not was_reported("tiled")


def test_of_two_with_one_name_neither_is_used_and_a_third_is(site):
    for distribution, name in {"their-kernels": "other", "more-kernels": "other", "good": "fine"}.items():
        site.install(name, distribution=distribution)
    with one_warning("more-kernels 1.2", "more than one package"):
        assert list(FAMILIES) == [*BUILT_IN, "fine"]


def test_another_distributions_damaged_entry_points_do_no_harm(site):
    site.install()
    site.install("unread", distribution="damaged")
    (site.folder / "damaged-1.2.dist-info/entry_points.txt").write_text("[console_scripts]\nno equals sign\n")
    assert list(FAMILIES) == [*BUILT_IN, "other"]


@pytest.mark.parametrize(
    ("name", "body"),
    [("why_illegal", "1 / 0"), ("why_illegal", "return True"), ("smem_bytes", "return 'much'")],
)
def test_one_that_fails_in_a_lookup(site, name, body):
    site.install(**method(name, body))
    store_winners()
    with one_warning(f"its {name}"):
        assert served() == {pick(portable=True).kernel}


@pytest.mark.parametrize(
    ("fault", "cause", "is_searched"),
    [
        (method("why_illegal", "raise SystemExit"), "its why_illegal raised SystemExit", False),
        (method("smem_bytes", "1 / 0"), "its smem_bytes raised ZeroDivisionError", False),
        (method("suits", "pass"), "its suits returned None", False),
        (method("guess", "return {'block_m': 16}"), "its guess returned {'block_m': 16}", True),
        (method("seeds", "return 5"), "its seeds returned 5", None),
        (method("input_scaling", "return 'tensor'"), "its input_scaling returned 'tensor'", True),
        ({"kernel": "open('no_such_library.so')"}, "FileNotFoundError", False),
        ({"kernel": "import os; os._exit(3)"}, "status 3", False),
        ({"kernel": ""}, "has no attribute 'Plan'", False),
    ],
)
def test_one_that_fails_in_a_search(site, tune, fault, cause, is_searched):
    """With no seeds, it is up to chance whether the search comes to it."""
    site.install(**fault)
    with one_warning(cause):
        searched = tune(trials=12)
        assert autotune.lookup(16, 4096, 4096, gpu="h100").source == "tuned"
    assert is_searched in (None, "other" in searched)


def test_a_variant_that_cannot_be_compared(site):
    site.install(**method("variant", "return []"))
    with one_warning("its variant returned []"):
        assert FAMILIES["other"].variant(CONFIG.params, Problem(4096, K)) is None


def test_a_guess_between_the_listed_values_goes_to_the_nearest(site):
    site.install(**method("guess", "return {'block_m': 60, 'stages': 9}"))
    assert FAMILIES["other"].seeds(Problem(4096, K), 16, H100) == [{"block_m": 64, "stages": 3}]


def test_threads_share_one_family_and_one_warning(site):
    site.install("fine", distribution="good")
    site.install(spec="import time; time.sleep(0.05); 1 / 0")
    with one_warning("ZeroDivisionError"), ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda _: dict(FAMILIES), range(8)))
    assert all(families == {**BUILT_IN, "fine": FAMILIES["fine"]} for families in found)


@pytest.mark.parametrize("is_removed", [True, False], ids=["removed", "broken"])
def test_saved_layers_of_many_shapes_share_the_warning_with_lookup(site, monkeypatch, is_removed):
    if not is_removed:
        site.install(spec="1 / 0")
    store_winners()
    monkeypatch.setattr(dispatch, "gpu_of", lambda device: H100)
    runner_up = config_of(pick(portable=True))
    with pytest.warns(autotune.AutotuneWarning, match="'other'") as warned:
        for n in SIZES:
            handle = Handle(Problem(n, K), gpu=H100, tables=((Range(None, (CONFIG, runner_up)),),))
            assert "other" not in dispatch.Dispatch(handle, torch.device("cpu"), False, False).handle
        served()
    assert len(warned) == 1


def test_what_a_family_prints_as_it_loads_goes_to_stderr(site, capsys):
    site.install(__init__="import time; print('hello'); time.sleep(0.05)")
    stdout = sys.stdout
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda _: FAMILIES["other"], range(4)))
    assert sys.stdout is stdout and capsys.readouterr() == ("", "hello\n")


def test_a_renamed_parameter_costs_one_warning_for_all_layers(site):
    site.install(change="parameters = {'rows': (16, 64), 'stages': (2, 3)}")
    store_winners()
    with pytest.warns(autotune.AutotuneWarning, match="takes the parameters rows") as caught:
        assert served() == {pick(portable=True).kernel}
    assert len(caught) == 1


@pytest.mark.parametrize("is_installed", [False, True], ids=["removed", "broken"])
def test_importing_its_winners_costs_one_warning(site, tmp_path, is_installed):
    if is_installed:
        site.install(spec="import no_such_library")
    best = Pick(CONFIG.kernel, CONFIG.params, "0" * 16, 5.0)
    write_table(tmp_path / "t.json", [winner(n=n, best=best, runner_up=pick(portable=True)) for n in SIZES])
    result = CliRunner().invoke(main, ["import", str(tmp_path / "t.json")])
    assert "3 added" in result.stdout
    assert result.stderr.count("Warning") == 1 and "'other'" in result.stderr

"""Tuning an engine's kernel, on a fake GPU."""

import importlib.util
from contextlib import closing

import pytest

import autotune
import stand_in_engine as engine
from autotune._errors import AutotuneError, AutotuneWarning, InputError
from autotune._resolve.records import config_of, is_stale
from autotune.engines.tables.families import EngineProblem
from autotune.tuner.backends.base import Outcome
from autotune.tuner.backends.local import LocalBackend
from autotune_db.store import Store
from autotune_kernels.device import SHORT_NAMES
from autotune_kernels.legality import search_space
from autotune_kernels.problem import cdiv
from fake_backend import plain_cost
from stand_in_engine import VLLM, row


@pytest.fixture
def configs(monkeypatch, tmp_path, db):
    return engine.install(monkeypatch, tmp_path / "site")


def tune(**options):
    usual = {"shapes": [(4096, 7168)], "m": [16], "trials": 9, "engine": "vllm", "progress": False}
    return autotune.tune(**usual | options)


def test_the_best_row_wins_and_a_second_run_has_nothing_to_do(configs, monkeypatch):
    backends = engine.fake_gpu(monkeypatch)
    [winner] = tune(trials=18)._winners
    assert (winner.key.layer.recipe, winner.beats_baseline, winner.baseline_us) == (
        "vllm-blockwise",
        True,
        20,
    )
    assert winner.best.time_us == min(engine.usual_cost(c, 16, "") for *_, c in backends[0].measured)
    again = tune(trials=18)
    assert (again.already_tuned, again.measured) == (1, 0)


def test_its_winners_neither_serve_nor_seed_nor_displace_ours(configs, monkeypatch, db):
    engine.fake_gpu(monkeypatch)
    theirs = tune()._winners
    assert autotune.lookup(16, 4096, 7168, gpu="h100", recipe="blockwise").source == "default"
    backends = engine.fake_gpu(monkeypatch, plain_cost)
    ours = tune(engine=None, recipe="blockwise")._winners
    assert VLLM.name not in {config.kernel for *_, config in backends[0].measured}
    with Store(db) as store:
        assert store.winners() == sorted([*ours, *theirs], key=lambda w: (w.key.layer.recipe, w.mode))


def test_the_default_stays_if_every_row_loses_to_it_at_one_end(configs, monkeypatch):
    engine.fake_gpu(monkeypatch, lambda c, m, mode: (21.0 if m == 9 else 5.0) if c.params else 20.0)
    assert [winner.beats_baseline for winner in tune()._winners] == [False]


def test_a_row_that_is_wrong_at_one_end_cannot_win(configs, monkeypatch):
    def cost(config, m, mode):
        if config.params.get("block_m") == 64:
            return Outcome("wrong") if m == 9 else 1.0
        return engine.usual_cost(config, m, mode)

    engine.write_table(configs, {16: row()})
    engine.fake_gpu(monkeypatch, cost)
    [winner] = tune()._winners
    assert winner.beats_baseline
    assert winner.best.config["block_m"] != 64


def test_no_row_is_behind_the_engines_own_table(configs, monkeypatch):
    shipped = {48: row(stages=3), 64: row(stages=7)}
    engine.write_table(configs, shipped)

    def cost(config, m, mode):
        return (
            8.0
            if config == VLLM.config(shipped[48 if m <= 56 else 64])
            else engine.usual_cost(config, m, mode)
        )

    engine.fake_gpu(monkeypatch, cost)
    winners = sorted(tune(m=[64])._winners, key=lambda w: w.m_max - w.m_min)
    for m in range(33, 65):
        serving = next(w for w in winners if w.m_min <= m <= w.m_max)
        assert cost(config_of(serving.best), m, "graph") == 8


@pytest.mark.parametrize("tiles", range(9, 17))
def test_a_row_that_loses_at_one_count_of_tiles_cannot_win(configs, monkeypatch, tiles):
    shipped = row(stages=7)
    engine.write_table(configs, {1024: shipped})

    def cost(config, m, mode):
        if config == VLLM.default:
            return 20.0
        return 10.0 if config == VLLM.config(shipped) else 11.0 if cdiv(m, 64) == tiles else 9.0

    engine.fake_gpu(monkeypatch, cost)
    assert [config_of(winner.best) for winner in tune(m=[1024])._winners] == [VLLM.config(shipped)]


def test_a_faulty_table_in_the_engine_is_passed_over(configs, monkeypatch):
    engine.write_table(configs, {9: row(BLOCK_SIZE_K=256), 16: "fast", "about": 1})
    backends = engine.fake_gpu(monkeypatch)
    assert tune().tuned == 1
    assert all(c.params.get("block_k", 0) <= 128 for *_, field in backends[0].compared for c in field)


def test_a_changed_kernel_is_searched_again(configs, monkeypatch, tmp_path):
    engine.fake_gpu(monkeypatch)
    monkeypatch.setattr("autotune._resolve.records.installed_triton", lambda: "3.6.0")
    [winner] = tune()._winners
    engine.install(monkeypatch, tmp_path / "commented", edit=lambda source: f"# A remark.\n{source}")
    assert not is_stale(winner)
    engine.install(
        monkeypatch, tmp_path / "changed", edit=lambda s: s.replace("(left, right)", "(left, +right)")
    )
    assert is_stale(winner)
    assert tune().measured == 9


@pytest.mark.parametrize(
    ("recipe", "stored"), [(None, "sglang-blockwise"), ("rowwise", "sglang-channelwise")]
)
def test_sglang_on_two_gpus_within_a_budget(monkeypatch, tmp_path, db, recipe, stored):
    engine.install(monkeypatch, tmp_path / "site", "sglang")
    backends = engine.fake_gpu(monkeypatch)
    winners = tune(engine="sglang", recipe=recipe, m=[1, 16], gpus=[0, 1], budget=60)._winners
    assert [winner.key.layer.recipe for winner in winners] == [stored] * 2
    assert all(backend.measured for backend in backends)
    tried = [config.params for backend in backends for *_, config in backend.measured]
    assert any(p.get("swap") and p["split_k"] > 1 for p in tried) == (recipe is None)


@pytest.mark.parametrize("m", [128, 256])
def test_sglang_splits_k_only_at_a_decode_step_s_sizes(m):
    space = search_space(EngineProblem("sglang-blockwise", 576, 7168), m, SHORT_NAMES["h100"])
    assert any(config.params["split_k"] > 1 for config in space) == (m == 128)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"engine": "tgi"}, "unknown engine 'tgi'"),
        ({"recipe": "rowwise"}, "vLLM reads tables for blockwise layers, not rowwise"),
        ({"static": True}, "no static variant"),
        ({"engine": "sglang", "recipe": "rowwise", "shapes": [(100, 128)]}, "multiples of 16"),
        ({"replay": "h100"}, "not in a replay"),
    ],
)
def test_bad_requests(db, options, message):
    with pytest.raises(InputError, match=message):
        tune(**options)
    assert not db.exists()


def test_a_missing_engine(monkeypatch, db):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(AutotuneError, match="vLLM is not installed"):
        tune()


def test_unknown_versions(monkeypatch, tmp_path, db):
    engine.fake_gpu(monkeypatch)
    engine.install(monkeypatch, tmp_path / "alike", version="9.0")
    with pytest.warns(AutotuneWarning, match=r"vLLM 9\.0 is not among"):
        tune()
    engine.install(monkeypatch, tmp_path / "unlike", version="9.1", edit=lambda source: "")
    with pytest.raises(AutotuneError, match=r"cannot tune vLLM 9\.1: .* has no function .*0\.35\.0"):
        tune()


def test_a_launcher_that_needs_more_of_its_engine_is_refused_at_once(monkeypatch, tmp_path):
    engine.install(monkeypatch, tmp_path, edit=lambda source: source.replace("len(w)", "novelty(w)"))
    with (
        closing(LocalBackend("cache_worker:CacheWorker")) as backend,
        pytest.raises(AutotuneError, match=r"cannot be launched.*novelty"),
    ):
        backend.prepare(EngineProblem(VLLM.name, 256, 512))


def test_the_pool_compiles_all_that_the_launches_need(monkeypatch, tmp_path):
    engine.install(monkeypatch, tmp_path)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    config = VLLM.config(row())
    with closing(LocalBackend("cache_worker:CacheWorker")) as backend:
        found = [
            backend.compare(EngineProblem(VLLM.name, 256, 512), m, "graph", [config])[config]
            for m in (1, 2, 9, 16, 48)
        ]
    assert found == [Outcome("ok", 1.0)] * 5
    assert len(list((tmp_path / "cache").rglob("*.cubin"))) == 3

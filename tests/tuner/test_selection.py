"""Who wins a bucket."""

import random

import pytest

import autotune
from autotune._resolve.buckets import Bucket, standard_bucket
from autotune._resolve.records import bucket_of, config_of
from autotune.report.winners import winners_report
from autotune.tuner.backends.base import Outcome
from autotune.tuner.selection import rebenchmark, with_gpu_times
from autotune_kernels.config import BF16, Config, Params
from autotune_kernels.device import SHORT_NAMES
from autotune_kernels.operations.dense import DENSE
from autotune_kernels.operations.selection import Comparison, select_fastest
from autotune_kernels.registry import FAMILIES
from fake_backend import PROBLEM, FakeBackend, plain_cost, run_on, stepped_cost


def finalists(searched):
    return DENSE.finalists(PROBLEM, [1024], SHORT_NAMES["h100"], "graph", searched)


def choice(m, **options):
    autotune.reload()
    return autotune.lookup(m, PROBLEM.n, PROBLEM.k, gpu="h100", **options)


@pytest.mark.parametrize(("fp8_us", "precision"), [(6.0 + 5.0, "bf16"), (8.8, "bf16"), (8.7, "fp8")])
def test_the_whole_layer_must_beat_bf16_by_more_than_the_noise(fp8_us, precision, db):
    run_on(FakeBackend(lambda config, m, mode: 9.0 if config == BF16 else fp8_us), db)
    assert (choice(16).precision, choice(16).source) == (precision, "tuned")
    assert (choice(16, fallback=False).precision, choice(16, fallback=False).time_us) == ("fp8", fp8_us)


def test_graph_and_eager_winners_are_separate(db):
    run_on(FakeBackend(lambda config, m, mode: 20.0 if config == BF16 else 10.0 + 30 * (mode == "eager")), db)
    assert (choice(16).precision, choice(16, mode="eager").precision) == ("fp8", "bf16")


@pytest.mark.parametrize(("m", "other_end"), [(16, 9), (8192, 4097), (8192, 16384)])
def test_an_fp8_winner_holds_at_every_end_of_its_bucket(m, other_end, db):
    run_on(FakeBackend(lambda config, at, mode: 20.0 if config == BF16 or at == other_end else 10.0), db, [m])
    assert choice(m).precision == "bf16"


def test_a_config_that_is_wrong_at_the_other_end_cannot_win(db):
    def cost(config, m, mode):
        if config.kernel == "hopper":
            return 1.0 if m == 16 else Outcome("wrong", detail="off")
        return plain_cost(config, m, mode)

    run_on(FakeBackend(cost), db)
    assert choice(16).precision == "fp8"
    assert choice(16).kernel != "hopper"


def test_the_stored_time_is_the_final_comparisons_and_not_the_luckiest_of_the_search(db):
    backend = FakeBackend(
        lambda config, m, mode: 20.0 if config == BF16 else 12.0 if backend.compared else 5.0
    )
    run_on(backend, db)
    assert choice(16).time_us == 12.0


def test_the_incumbent_stays_among_equals_and_yields_to_a_clear_win(db):
    noise = random.Random(0)
    backend = FakeBackend(lambda config, m, mode: 20.0 if config == BF16 else noise.uniform(10, 10.3))
    run_on(backend, db, trials=10)
    incumbent = choice(16).config
    for triton in ("3.7.0", "3.8.0", "3.9.0"):
        run, _ = run_on(FakeBackend(backend.cost, triton=triton), db, trials=30)
        assert run.tuned == 1
        assert choice(16).config == incumbent

    def cost(config, m, mode):
        return 20.0 if config == BF16 else 10.0 if config.params == incumbent else 9.5

    run_on(FakeBackend(cost, triton="4.0.0"), db)
    assert choice(16).config != incumbent


def test_an_experimental_winner_has_a_portable_runner_up(db):
    def cost(config, m, mode):
        return plain_cost(config, m, mode) / (3 if config.kernel == "hopper" else 1)

    for winner in run_on(FakeBackend(cost), db)[1]:
        assert winner.best.kernel == "hopper"
        assert FAMILIES[winner.runner_up.kernel].portable


def test_bf16_wins_if_no_config_works(db):
    run_on(FakeBackend(lambda config, m, mode: 9.0 if config == BF16 else Outcome("compile_error")), db)
    assert (choice(16).precision, choice(16).source) == ("bf16", "tuned")


def test_a_bucket_that_bf16_cannot_run_is_skipped_with_the_reason(db):
    def cost(config, m, mode):
        return Outcome("unavailable", detail="out of GPU memory") if m > 16 else plain_cost(config, m, mode)

    run, winners = run_on(FakeBackend(cost), db, [16, 32])
    assert {winner.m_max for winner in winners} == {16}
    assert run.skipped == ["4096x4096 at M=17-32: BF16 could not be timed at M=32: out of GPU memory"]


def test_a_bucket_whose_leader_fades_is_halved(db):
    _, winners = run_on(FakeBackend(stepped_cost), db, [1024])
    kernels = {bucket_of(w): config_of(w.best).kernel for w in winners if w.mode == "graph"}
    assert set(kernels) == {(513, 1024), (513, 768), (769, 1024), (769, 896), (897, 1024)}
    assert [choice(m).kernel == "scaled_mm" for m in (513, 768, 896, 897, 1024)] == [True] * 3 + [False] * 2
    rows = [line.split()[0] for line in winners_report(winners).splitlines() if line[:1].isdigit()]
    assert rows == ["4096x4096", "513-768", "769-896", "897-1024"]
    assert run_on(FakeBackend(stepped_cost), db, [1024])[0].statuses.total() == 0


def test_a_bucket_whose_leader_holds_stays_whole(db):
    assert {bucket_of(winner) for winner in run_on(FakeBackend(), db, [1024])[1]} == {Bucket(513, 1024)}


def test_stored_halves_are_retuned_even_if_the_leader_now_holds(db):
    run_on(FakeBackend(stepped_cost), db, [1024])
    _, winners = run_on(FakeBackend(triton="3.7.0"), db, [1024])
    assert {winner.provenance.triton for winner in winners} == {"3.7.0"}


def test_a_longer_search_killed_between_the_halves_is_finished_later(db):
    def cost(config, m, mode):
        if m == 768:
            raise KeyboardInterrupt
        return stepped_cost(config, m, mode)

    run_on(FakeBackend(stepped_cost), db, [1024], trials=12)
    with pytest.raises(KeyboardInterrupt):
        run_on(FakeBackend(cost), db, [1024], trials=60)
    backend = FakeBackend(stepped_cost)
    assert run_on(backend, db, [1024], trials=60)[0].tuned == 1
    assert {m for _, m, _ in backend.measured} == {768}


def test_the_finalists_have_other_tiles_than_the_leader_s():
    def hopper(block_n, stages):
        return Config.of("hopper", block_m=128, block_n=block_n, stages=stages)

    order = [hopper(128, 6), hopper(128, 5), hopper(128, 4), hopper(128, 3), hopper(256, 4), hopper(256, 3)]
    field = finalists({config: 10.0 + rank for rank, config in enumerate(order)})
    assert field == [order[0], order[1], order[4], order[2]]


@pytest.mark.parametrize(("time_us", "runs"), [(110.0, True), (130.0, False)])
def test_a_family_that_is_close_behind_is_a_finalist(time_us, runs):
    searched = {Config.of("tiled", block_m=128, block_n=16 << i): 100.0 + i for i in range(5)}
    cublas = Config.of("scaled_mm", pdl=0, per_tensor=0)
    assert (cublas in finalists(searched | {cublas: time_us})) == runs


@pytest.mark.parametrize("loses_at", [16, 9])
def test_a_runner_up_that_loses_to_bf16_anywhere_in_the_bucket_is_not_stored(loses_at, db):
    def cost(config, m, mode):
        if config == BF16 or config.kernel == "hopper":
            return plain_cost(config, m, mode) / (1 if config == BF16 else 3)
        return 30.0 if m == loses_at else 15.0

    for winner in run_on(FakeBackend(cost), db)[1]:
        assert (winner.beats_baseline, winner.best.kernel, winner.runner_up) == (True, "hopper", None)


@pytest.mark.parametrize(
    ("bf16", "fp8", "precision"),
    [
        ((20.0, 10.0), (18.0, 18.0), "bf16"),  # BF16 waits on the GPU, and FP8 on the host
        ((20.0, 20.0), (15.0, 15.0), "bf16"),  # both wait on the host, and the lead is too small
        ((20.0, 20.0), (13.0, 13.0), "fp8"),
        ((20.0, 10.0), (18.0, 9.0), "fp8"),  # both wait on the GPU
    ],
)
def test_an_eager_winner_must_hold_on_a_slower_host(bf16, fp8, precision, db):
    def cost(config, m, mode):
        time_us, host_us = bf16 if config == BF16 else fp8
        return Outcome("ok", time_us, host_us=host_us if mode == "eager" else None)

    run_on(FakeBackend(cost), db)
    assert (choice(16).precision, choice(16, mode="eager").precision) == ("fp8", precision)


def on_a_slow_host(gpu_us, bf16_host_us=19.2):
    """`gpu_us(config, m)` is hidden behind the launch where it is shorter."""

    def cost(config, m, mode):
        host_us = bf16_host_us if config == BF16 else 9.0
        time_us = gpu_us(config, m)
        return Outcome("ok", max(time_us, host_us), host_us=host_us) if mode == "eager" else time_us

    return cost


@pytest.mark.parametrize(
    ("bf16_host_us", "kernel_us", "precision"),
    [
        (19.2, 17.3, "bf16"),  # only BF16's launch hides the slow kernel
        (19.2, 10.3, "fp8"),  # level
        (19.2, 10.6, "bf16"),
        (30.0, 14.0, "fp8"),  # that launch would hide it on a faster host too
        (30.0, 17.3, "bf16"),
    ],
)
def test_an_eager_winner_must_hold_on_a_faster_host(bf16_host_us, kernel_us, precision, db):
    run_on(FakeBackend(on_a_slow_host(lambda c, m: 10.2 if c == BF16 else kernel_us, bf16_host_us)), db)
    assert choice(16, mode="eager").precision == precision


def test_it_must_hold_there_at_the_bottom_of_its_bucket(db):
    run_on(FakeBackend(on_a_slow_host(lambda c, m: m if c == BF16 else 15.5)), db)
    assert choice(9, mode="eager").precision == "bf16"


def eager_selection(cost, searched, incumbent):
    """Both are families."""
    searched, incumbent = (
        Config(name, FAMILIES[name].guess(PROBLEM, 16, SHORT_NAMES["h100"])) for name in (searched, incumbent)
    )
    incumbents = {"graph": None, "eager": incumbent}
    results = rebenchmark(FakeBackend(cost), PROBLEM, standard_bucket(16), {searched: 8.0}, incumbents)
    return results["eager"].selection


@pytest.mark.parametrize(("graphed", "wins"), [(9.0, True), (12.0, False), (Outcome("unavailable"), False)])
def test_an_eager_finalist_that_the_graphs_lacked_is_timed_in_one(graphed, wins):
    eager_us = {"bf16": (20.0, 20.0), "sliced": (12.0, 12.0), "tiled": (30.0, 30.0)}

    def cost(config, m, mode):
        time_us, host_us = eager_us[config.kernel]
        in_graph = graphed if config.kernel == "sliced" else 10.0
        return Outcome("ok", time_us, host_us=host_us) if mode == "eager" else in_graph

    assert eager_selection(cost, "tiled", "sliced").beats_baseline == wins


@pytest.mark.parametrize(("kernel_us", "is_kept"), [(9.5, True), (17.3, False)])
def test_an_eager_runner_up_must_hold_on_a_faster_host(kernel_us, is_kept):
    cost = on_a_slow_host(lambda c, m: {"bf16": 10.2, "hopper": 8.0}.get(c.kernel, kernel_us))
    selection = eager_selection(cost, "hopper", "tiled")
    assert selection.best.kernel == "hopper" and (selection.runner_up is not None) == is_kept


@pytest.mark.parametrize("is_incumbent", [False, True])
@pytest.mark.parametrize("kernel_us", [8.0, 10.5])
def test_where_bf16_wins_eagerly_a_slow_kernel_is_not_kept_for_fp8_only_layers(is_incumbent, kernel_us):
    slow, fast = Config.of("sliced"), Config.of("hopper")
    comparison = Comparison(
        {16: {slow: 17.3, BF16: 19.2, fast: 20.0}},
        BF16,
        [slow, fast],
        slow if is_incumbent else None,
        {(16, slow): 9.0, (16, BF16): 19.2, (16, fast): 20.0},
        {16: {slow: 17.3, BF16: 10.2, fast: kernel_us}},
    )
    assert select_fastest(comparison, lambda config: config == slow) == (False, fast, slow, False)


def test_where_bf16_wins_eagerly_a_finalist_is_not_charged_its_launch_as_its_kernel():
    fast, slow = Config.of("sliced"), Config.of("hopper")
    eager = Comparison(
        {16: {fast: 20.0, BF16: 20.2, slow: 27.0}},
        BF16,
        [fast, slow],
        None,
        {(16, fast): 20.0, (16, BF16): 14.0, (16, slow): 27.0},
    )
    backend = FakeBackend(lambda config, m, mode: {BF16: 20.0, fast: 10.0, slow: 13.5}[config])
    comparison = with_gpu_times(backend, PROBLEM, eager, {16: backend.compare(PROBLEM, 16, "graph", [BF16])})
    assert select_fastest(comparison, lambda config: True)[:2] == (False, fast)


def test_where_bf16_wins_eagerly_a_slightly_faster_kernel_does_not_excuse_a_slow_launch():
    cheap, dear = Config.of("sliced"), Config.of("scaled_mm")
    comparison = Comparison(
        {16: {cheap: 10.6, BF16: 10.8, dear: 45.0}},
        BF16,
        [cheap, dear],
        dear,
        {(16, cheap): 9.0, (16, BF16): 10.8, (16, dear): 45.0},
        {16: {cheap: 5.6, BF16: 5.0, dear: 5.5}},
    )
    assert select_fastest(comparison, lambda config: True)[:2] == (False, cheap)


def test_the_graphs_winner_is_an_eager_finalist_though_another_of_its_family_led_the_search():
    guess = FAMILIES["hopper"].guess(PROBLEM, 16, SHORT_NAMES["h100"])
    leader, steady = (Config("hopper", Params(guess, stages=stages)) for stages in (3, 4))

    def cost(config, m, mode):
        return {BF16: 20.0, steady: 11.0, leader: 10.0 if m == 16 else 21.0}[config]

    searched, incumbents = {leader: 10.0, steady: 11.0}, {"graph": None, "eager": None}
    results = rebenchmark(FakeBackend(cost), PROBLEM, standard_bucket(16), searched, incumbents)
    assert [result.selection[:2] for result in results.values()] == [(True, steady), (True, steady)]


def test_a_graph_on_a_throttled_card_does_not_refuse_a_faster_eager_call():
    fp8 = Config.of("tiled")
    times = {4096: {fp8: 90.0, BF16: 100.0}}
    assert Comparison(times, BF16, [fp8], None, gpu_us={4096: {fp8: 110.0, BF16: 100.0}}).beats_baseline(fp8)


@pytest.mark.parametrize(
    ("bottom", "top_us", "bottom_us", "wins"),
    [
        (513, 80.0, 101.0, True),
        (513, 80.0, 103.0, False),
        (513, 95.0, 100.0, False),
        (321, 80.0, 101.0, False),
    ],
)
def test_a_clear_gain_may_be_level_at_the_bottom_of_a_narrow_bucket(bottom, top_us, bottom_us, wins):
    fp8 = Config.of("tiled")
    times = {640: {fp8: top_us, BF16: 100.0}, bottom: {BF16: 100.0, fp8: bottom_us}}
    assert select_fastest(Comparison(times, BF16, [fp8], None), bool).beats_baseline == wins


def test_a_config_that_wins_everywhere_comes_before_a_faster_one_that_is_level_somewhere():
    level, steady = Config.of("hopper"), Config.of("tiled")
    times = {640: {level: 70.0, steady: 80.0, BF16: 100.0}, 513: {steady: 80.0, level: 100.0, BF16: 100.0}}
    assert select_fastest(Comparison(times, BF16, [level, steady], None), bool).best == steady

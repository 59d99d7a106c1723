"""Which buckets are searched side by side."""

from autotune.tuner.scheduling import DevicePool, by_problem, problem_weights
from autotune_kernels.problem import Problem
from fake_backend import FakeBackend


def pool_of(problems, room):
    backend = FakeBackend()
    backend.concurrency = room
    tasks = [task for problem in problems for task in problem_weights(problem, 1, None)]
    return DevicePool([backend], by_problem(tasks, None)), backend


def places(assigned):
    return [(job.task.problem.n, job.task.bucket.m) for _, job in assigned]


def test_problems_take_one_bucket_each_from_alternate_ends_and_then_its_neighbour():
    pool, backend = pool_of([Problem(n, 4096) for n in (1024, 4096, 2048, 512)], room=3)
    first = list(pool.assign())
    assert places(first) == [(4096, 1), (2048, 8192), (1024, 1)]
    pool.finish(backend, first[1][1])
    assert places(pool.assign()) == [(2048, 4096)]


def test_a_lone_problem_fills_the_room_with_buckets_that_lie_far_apart():
    pool, _ = pool_of([Problem(4096, 4096)], room=4)
    assert [m for _, m in places(pool.assign())] == [1, 8192, 64, 8]


def test_spare_room_is_shared_among_the_problems_and_every_job_runs_once():
    pool, backend = pool_of([Problem(4096, 4096), Problem(1024, 4096)], room=6)
    running, done = list(pool.assign()), []
    assert sorted(n for n, _ in places(running)) == [1024] * 3 + [4096] * 3
    while running:
        done.append(running.pop(0))
        pool.finish(backend, done[-1][1])
        running += pool.assign()
    assert len(set(places(done))) == len(done) == 28


def test_a_half_waits_for_the_bucket_that_may_tune_it():
    backend, problem = FakeBackend(), Problem(4096, 4096)
    pool = DevicePool([backend], by_problem(problem_weights(problem, 1, [768, 1024]), None))
    [(_, first)] = pool.assign()
    pool.finish(backend, first)
    assert places(pool.assign()) == [(4096, 1024)]

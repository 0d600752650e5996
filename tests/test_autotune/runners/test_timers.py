import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from triton.runtime import driver

from autotune import TuningError, autotune
from tests.support import blocks, statuses


@pytest.fixture
def clock(monkeypatch):
    """A host clock that only a kernel moves, with clock.spend(us)."""

    class Clock:
        ns = 0

        def spend(self, us):
            self.ns += int(us * 1e3)

    clock = Clock()
    monkeypatch.setattr(time, "perf_counter_ns", lambda: clock.ns)
    return clock


def run(clock, cost, sizes, **options):
    runs = Counter()

    @autotune(blocks(*sizes), **{"check": False, **options})
    def kernel(BLOCK):
        runs[BLOCK] += 1
        clock.spend(cost(BLOCK, runs))
        return torch.full((4,), float(BLOCK != 1))

    return kernel.tune(), runs


def test_the_race_drops_a_clear_loser_after_a_run_or_two(clock):
    report, runs = run(clock, lambda us, runs: us, [50_000, 1010, 1000, 2000])
    assert [trial.us for trial in report.trials] == [50_000, 1010, 1000, 2000]
    assert (runs[50_000] - 1, runs[2000] - 1) == (1, 2)  # One more to load it.
    assert runs[1000] >= runs[1010] > 4
    assert report.trials[2].spread_us == 0


@pytest.mark.parametrize("start", range(4, 30))
@pytest.mark.parametrize("length", [1, 3, 6, 1000])
def test_the_best_wins_though_another_process_takes_the_device_for_a_while(clock, start, length):
    def cost(us, runs):
        return us * (3 if start < sum(runs.values()) <= start + length else 1)

    assert run(clock, cost, [1100, 1500, 1000, 1300])[0].best == {"BLOCK": 1000}


def test_losers_to_a_config_that_proves_wrong_race_again(clock):
    def slow_to_start(us, runs):
        return us * (3 if us == 10_000 and runs[us] == 2 else 1)

    assert run(clock, slow_to_start, [1, 12_000, 10_000], check=True)[0].best == {"BLOCK": 10_000}


def test_counts_replace_the_race(clock):
    _, runs = run(clock, lambda us, runs: us, [10, 90_000], warmup_iters=3, iters=7)
    assert runs == {10: 11, 90_000: 11}


def test_tritons_warmup_and_rep_are_milliseconds(clock):
    _, runs = run(clock, lambda us, runs: us, [1000, 2000], warmup=10, rep=20)
    assert runs == {1000: 1 + 10 + 20, 2000: 1 + 5 + 10}


def test_an_error_while_timing_costs_only_its_config(clock):
    report, _ = run(clock, lambda us, runs: us / (us != 10 or runs[us] < 3), [10, 20, 30])
    assert (statuses(report), report.best) == ({10: "error", 20: "ok", 30: "ok"}, {"BLOCK": 20})


def test_do_bench_gets_tritons_arguments_and_is_the_only_judge(clock):
    answers, asked = iter([[float("inf")] * 3, [2.0, 1.5, 3.0], 1.0]), []

    def do_bench(call, quantiles):
        asked.append(quantiles)
        return next(answers)

    report, _ = run(clock, lambda us, runs: us, [1, 2, 3], do_bench=do_bench)
    assert asked == [(0.5, 0.2, 0.8)] * 3
    assert [(t.status, t.us, t.spread_us) for t in report.trials] == [
        ("error", None, None),
        ("ok", 2000, 1500),
        ("ok", 1000, None),
    ]


@pytest.fixture
def tritons_timer(monkeypatch):
    """The keywords of each call of the driver's timer, which answers 7 ms."""
    calls = []

    def do_bench(call, **keywords):
        calls.append(keywords)
        return [7.0] * 3

    class Driver:
        def get_benchmarker(self):
            return do_bench

        def get_current_device(self):
            return 0

    monkeypatch.setattr(driver, "_active", Driver())
    return calls


def test_a_do_bench_that_only_wraps_tritons_timer_has_the_race_run_inside_it(clock, tritons_timer):
    inside, timed_inside = [], []

    def do_bench(call, quantiles):
        inside.append(driver.active.get_benchmarker())
        try:
            return inside[-1](call, quantiles=quantiles)
        finally:
            inside.append(None)

    def cost(us, runs):
        timed_inside.append(bool(inside and inside[-1]))
        return us

    report, runs = run(clock, cost, [50_000, 1000, 2000], do_bench=do_bench)
    assert [trial.us for trial in report.trials] == [50_000, 1000, 2000]
    assert runs == run(clock, lambda us, runs: us, [50_000, 1000, 2000])[1]
    assert timed_inside == [False] * 3 + [True] * (runs.total() - 3) and not tritons_timer
    assert inside[0](None) == driver.active.get_benchmarker()(None) == [7.0] * 3
    assert "get_benchmarker" not in vars(driver.active)


@pytest.mark.parametrize(
    ("do_bench", "us"),
    [
        (lambda call, quantiles: driver.active.get_benchmarker()(call, quantiles=quantiles, rep=500), 7000),
        (lambda call, quantiles: driver.active.get_benchmarker()(call, quantiles=(0.1, 0.1, 0.1)), 7000),
        (lambda call, quantiles: driver.active.get_benchmarker()(lambda: call(), quantiles=quantiles), 7000),
        (lambda call, quantiles: 2 * driver.active.get_benchmarker()(call, quantiles=quantiles)[0], 14_000),
        (lambda call, quantiles: driver.active.get_benchmarker() and 3.0, 3000),
    ],
    ids=["longer", "other quantiles", "other call", "other result", "other timer"],
)
def test_a_do_bench_that_does_more_than_wrap_tritons_timer_is_obeyed(clock, tritons_timer, do_bench, us):
    assert [trial.us for trial in run(clock, lambda us, runs: us, [1, 2], do_bench=do_bench)[0].trials] == [us] * 2


def test_another_thread_gets_tritons_timer_while_a_wrapper_runs(clock, tritons_timer):
    original, seen = driver.active.get_benchmarker(), set()

    def do_bench(call, quantiles):
        with ThreadPoolExecutor(1) as pool:
            seen.add(pool.submit(driver.active.get_benchmarker).result())
        return driver.active.get_benchmarker()(call, quantiles=quantiles)

    assert run(clock, lambda us, runs: us, [20, 10], do_bench=do_bench)[0].best == {"BLOCK": 10}
    assert seen == {original}


def test_a_do_bench_that_returns_nothing_is_named(clock):
    with pytest.raises(TuningError, match="do_bench returned None"):
        run(clock, lambda us, runs: us, [1, 2], do_bench=lambda call, quantiles: None)


def test_code_under_torch_compile_is_not_compiled_while_it_is_timed(clock):
    def slow_compiler(graph, inputs):
        clock.spend(1e6)
        return graph

    compiled = torch.compile(lambda x: x + 1, backend=slow_compiler)

    @autotune(blocks(10, 20))
    def kernel(x, BLOCK):
        clock.spend(BLOCK)
        return compiled(x) if BLOCK == 10 else x + 1

    assert kernel.tune(torch.ones(2)).best == {"BLOCK": 10}

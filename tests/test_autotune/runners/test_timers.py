import time
from collections import Counter

import pytest
import torch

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

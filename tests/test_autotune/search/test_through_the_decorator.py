import math
import time

import pytest
import torch

from autotune import Space, autotune
from tests.support import Stopwatch, blocks, statuses

GRID = Space(a=range(1, 13), b=range(1, 13))


@pytest.fixture
def watch():
    return Stopwatch()


@pytest.fixture
def call(watch):
    """Decorates and calls a kernel that is fastest at a=7, b=3, and gives its report."""

    def kernel(n, a, b):
        watch.note(1 + (a - 7) ** 2 / 10 + (b - 3) ** 2 / 10)

    def call(configs=GRID, n=64, **options):
        watch.timed.clear()
        tuned = autotune(configs, do_bench=watch, check=False, workers=2, **options)(kernel)
        tuned(n)
        return tuned.report

    return call


@pytest.mark.parametrize(
    ("configs", "options", "tried", "in_order"),
    [
        (list(GRID), {}, 144, True),
        (Space(a=range(10), b=range(10)), {}, 100, True),
        (GRID.where(lambda a, n: a < n / 8), {}, 84, True),
        (GRID, {}, 100, False),
        (GRID, {"budget": 500}, 144, True),
        (GRID, {"strategy": "exhaustive"}, 144, True),
        (GRID, {"strategy": "exhaustive", "budget": 9}, 9, True),
        (GRID, {"strategy": "random"}, 100, False),
        (list(GRID), {"budget": 9}, 9, False),
        (list(GRID), {"strategy": "random", "budget": 9}, 9, False),
        (GRID, {"budget": 1}, 1, False),
    ],
)
def test_strategy_and_budget_decide_what_is_tried_and_the_next_process_tries_nothing(
    call, watch, configs, options, tried, in_order
):
    trials = [trial.config for trial in call(configs, **options).trials]
    assert len(watch.timed) == len(trials) == tried
    assert (trials == list(configs)[:tried]) == in_order
    assert (call(configs, **options).source, watch.timed) == ("cache", [])


@pytest.mark.parametrize("strategy", ["exhaustive", "random", "model"])
def test_a_larger_budget_resumes_and_a_smaller_one_does_not(call, watch, strategy):
    call(budget=10, strategy=strategy)
    assert (len(call(budget=25, strategy=strategy).trials), len(watch.timed)) == (25, 15 + 1)
    assert call(budget=5, strategy=strategy).source == "cache"


def test_a_wider_space_earns_a_new_budget_and_a_narrower_one_does_not(call):
    call(budget=10)
    wider = Space(a=range(1, 20), b=range(1, 13))
    assert [len(call(wider, budget=10).trials), call(wider, budget=10).source] == [20, "cache"]
    assert call(budget=10).source == "cache"


def test_a_new_signature_starts_from_the_nearest(call):
    assert call(budget=30).best == {"a": 7, "b": 3}
    assert call(n=128, budget=2).best == {"a": 7, "b": 3}


def test_the_seed_decides_the_trials(call):
    first, again, other = (call(budget=12, seed=seed, cache_results=False).trials for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("strategy", ["exhaustive", "model"])
def test_max_seconds_ends_tuning_once_something_works_and_is_not_spent_twice(monkeypatch, strategy):
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def tuned(max_seconds):
        def do_bench(run, quantiles):
            now[0] += 1
            return math.inf if now[0] <= 12 else 1.0

        options = {"strategy": strategy, "max_seconds": max_seconds, "do_bench": do_bench, "workers": 1}
        kernel = autotune(GRID, check=False, **options)(lambda a, b: None)
        kernel()
        return len(kernel.report.trials), kernel.report.source

    assert [tuned(10), tuned(10), tuned(20)] == [(13, "tuned"), (13, "cache"), (19, "tuned")]


@pytest.mark.parametrize("options", [{"reference": lambda x: x * 2}, {}])
@pytest.mark.parametrize("stale", [False, True])
def test_a_fast_wrong_config_is_a_failure_to_the_model(options, stale, watch):
    @autotune(Space(a=range(1, 13), b=range(1, 13), skip=[0, 1, 2, 3, 4, 5]), budget=40, do_bench=watch, **options)
    def kernel(x, out, a, b, skip):
        watch.note(0.01 if skip == 5 else 1 + abs(a - 7) + abs(b - 3))
        if skip != 5:
            out.copy_(x * 2)

    report = kernel.tune(torch.ones(4), torch.full((4,), 2.0 * stale))
    assert (report.best["a"], report.best["b"], report.checked != "none") == (7, 3, True)
    assert all((trial.status == "wrong") == (trial.config["skip"] == 5) for trial in report.trials)
    assert 0.01 not in watch.timed
    assert 0 < sum(trial.status == "wrong" for trial in report.trials) < 12


def test_a_budget_works_on_tritons_configs_with_hooks(watch):
    kernel = autotune(blocks(*range(1, 41), pre_hook=len), budget=15, do_bench=watch)(
        lambda BLOCK: watch.note(1 + abs(BLOCK - 16) / 8)
    )
    kernel()
    assert (len(statuses(kernel.report)), kernel.best_config.kwargs, kernel.best_config.pre_hook) == (
        15,
        {"BLOCK": 16},
        len,
    )


@pytest.mark.parametrize("strategy", ["auto", "exhaustive", "random", "model"])
@pytest.mark.parametrize("budget", [4, 50])
@pytest.mark.parametrize("order", ["fixed", "fixed, by argument", "by argument, fixed"])
def test_a_filter_that_names_no_argument_is_asked_once_about_a_point(watch, strategy, budget, order):
    asked, asked_with_n = [], []
    filters = {
        "fixed": lambda a, b, most=2: asked.append((a, b)) or a + b <= most,
        "by argument": lambda a, b, n: asked_with_n.append(a + b) or a != n,
    }
    space = Space(a=range(12), b=range(12))
    for name in order.split(", "):
        space = space.where(filters[name])
    options = {"strategy": strategy, "budget": budget, "do_bench": watch, "check": False}
    kernel = autotune(space, **options)(lambda n, a, b: watch.note(1 + a + b))
    for n in 0, 1, 2:
        kernel(n)
        allowed = {(a, b) for a in range(3) for b in range(3 - a) if a != n or order == "fixed"}
        tried = {(trial.config["a"], trial.config["b"]) for trial in kernel.report.trials}
        assert tried <= allowed and len(tried) == min(budget, len(allowed))
    assert len(asked) == len(set(asked)) and max(asked_with_n, default=0) <= 2


def test_a_filter_may_rely_on_an_earlier_one_that_names_an_argument(call):
    space = Space(a=[6, 7], b=[0, 3]).where(lambda b, n: 0 < b < n).where(lambda a, b: a % b == 0)
    assert call(space).best == {"a": 6, "b": 3}
    with pytest.raises(ZeroDivisionError):
        call(Space(a=[6], b=[0, 3]).where(lambda a, b: a % b == 0))


def test_a_filter_is_asked_again_when_what_it_reads_has_changed(watch):
    limits = {"a": 2}
    space = Space(a=range(1, 9)).where(lambda a: a <= limits["a"]).where(lambda a, n=0: a > n)
    kernel = autotune(space, do_bench=watch, check=False)(lambda n, a: watch.note(a))
    for n, limits["a"], tried in [(0, 2, [1, 2]), (1, 4, [2, 3, 4]), (2, 4, [3, 4])]:
        kernel(n)
        assert [trial.config["a"] for trial in kernel.report.trials] == tried

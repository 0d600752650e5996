"""A stored winner is used only where it is valid. Decorating again stands for a new process."""

import json

import pytest
import torch

from autotune import Space, TuningError, autotune
from tests.support import Stopwatch, blocks, statuses


@pytest.fixture
def watch():
    return Stopwatch()


@pytest.fixture
def call(watch):
    """Decorates and calls a kernel whose time is its BLOCK, and whose BLOCK=1 is wrong. Gives its report."""

    def double(x, out, BLOCK):
        watch.note(BLOCK)
        out.copy_(x * (3 if BLOCK == 1 else 2))

    def call(configs, x=None, **options):
        watch.timed.clear()
        kernel = autotune(configs, **{"do_bench": watch, **options})(double)
        kernel(torch.arange(8.0) if x is None else x, torch.zeros(8))
        return kernel.report

    return call


def twice(x):
    return x * 2


def test_a_second_process_loads_every_trial_and_measures_nothing(call, watch, cache, logged):
    tuned, loaded = call(blocks(1, 2, 3), reference=twice), call(blocks(1, 2, 3), reference=twice)
    assert (tuned.source, loaded.source, watch.timed) == ("tuned", "cache", [])
    assert (loaded.best, loaded.trials, loaded.checked) == ({"BLOCK": 2}, tuned.trials, "reference")
    (path,) = cache.rglob("*.json")
    assert [str(path) in line and "AUTOTUNE_CACHE_DIR" in line for line in logged("INFO")] == [True, True]


def test_cache_results_false_writes_nothing(call, cache):
    assert [call(blocks(2, 3), cache_results=False).source for _ in range(2)] == ["tuned", "tuned"]
    assert not cache.exists()


@pytest.mark.parametrize("declare", [blocks, lambda *sizes: Space(BLOCK=sizes)])
def test_one_added_config_is_measured_with_only_the_winner(call, watch, declare):
    call(declare(*range(10, 20)))
    report = call(declare(*range(10, 20), 5))
    assert (watch.timed, report.best, len(report.trials)) == ([10, 5], {"BLOCK": 5}, 11)
    assert call(declare(*range(10, 20), 5)).source == "cache"


def test_an_added_config_is_outvoted_by_those_tuned_before(call):
    call(blocks(2, 3, 4))
    assert statuses(call(blocks(1, 2, 3, 4))) == {1: "wrong", 2: "ok", 3: "ok", 4: "ok"}


def test_a_winner_that_is_no_longer_a_candidate_is_not_used(call, watch):
    call(blocks(2, 3, 4))
    report = call(blocks(3, 4))
    assert (report.best, watch.timed, list(statuses(report))) == ({"BLOCK": 3}, [], [3, 4])


def test_a_loosened_filter_resumes_tuning(call):
    def at_least(least):
        return Space(BLOCK=[2, 3, 4]).where(lambda BLOCK: least <= BLOCK)

    assert [call(at_least(least)).best["BLOCK"] for least in (3, 2)] == [3, 2]


def test_another_timer_restarts_tuning(call, watch):
    call(blocks(2, 3, 4))
    report = call(blocks(2, 3, 4), do_bench=lambda run, quantiles: 10 - watch(run, quantiles)[0])
    assert (report.best, watch.timed) == ({"BLOCK": 4}, [2, 3, 4])


@pytest.mark.parametrize("now", [{"reference": twice}, {}])
def test_a_winner_stored_unchecked_is_checked_before_use_and_replaced_if_wrong(call, now):
    assert call(blocks(1, 2, 3), check=False).best == {"BLOCK": 1}
    report = call(blocks(1, 2, 3), **now)
    assert (report.best, statuses(report)[1]) == ({"BLOCK": 2}, "wrong")
    assert call(blocks(1, 2, 3), **now).source == "cache"


def test_a_winner_that_passes_the_new_check_is_the_only_one_run(call, watch):
    call(blocks(2, 3, 4), check=False)
    assert (call(blocks(2, 3, 4), reference=twice).checked, watch.timed) == ("reference", [2])


def test_an_unchecked_runner_up_is_checked_before_it_stands_in(call):
    call(blocks(0, 1, 2), check=False)
    call(blocks(0, 1, 2), reference=twice)
    assert call(blocks(1, 2), reference=twice).best == {"BLOCK": 2}


def test_a_stronger_check_serves_a_weaker_one(call):
    call(blocks(1, 2, 3), reference=twice)
    for weaker in {}, {"check": False}:
        report = call(blocks(1, 2, 3), **weaker)
        assert (report.source, report.best) == ("cache", {"BLOCK": 2})


def test_a_changed_tolerance_gives_rejected_configs_another_chance(call):
    call(blocks(1, 2), reference=twice)
    assert call(blocks(1, 2), reference=twice, rtol=0.6).best == {"BLOCK": 1}


def test_an_inconclusive_vote_counts_as_done(call):
    assert [(r.source, r.checked) for r in (call(blocks(1, 2)), call(blocks(1, 2)))] == [
        ("tuned", "none"),
        ("cache", "none"),
    ]


def test_a_check_that_could_not_fail_is_made_again_on_real_data(call):
    warm_up = call(blocks(1, 2), torch.zeros(8), reference=twice)
    assert (warm_up.best, warm_up.checked) == ({"BLOCK": 1}, "none")
    real = call(blocks(1, 2), reference=twice)
    assert (real.best, real.checked) == ({"BLOCK": 2}, "reference")


def test_a_stored_winner_that_proves_wrong_is_withdrawn_even_if_nothing_replaces_it(call, cache):
    call(blocks(1, 2), check=False)
    with pytest.raises(TuningError):
        call(blocks(1, 2), reference=lambda x: x * 9)
    (path,) = cache.rglob("*.json")
    assert json.loads(path.read_text())["best"] is None


def test_values_that_json_lacks_come_back_as_the_declared_objects():
    def make():
        space = Space(act=[torch.relu, torch.abs], tile=[(1, 2)], dtype=[torch.half])
        kernel = autotune(space)(lambda x, act, tile, dtype: act(x))
        kernel(torch.ones(2))
        return kernel.report

    tuned, loaded = make(), make()
    assert (loaded.source, loaded.best) == ("cache", tuned.best)
    assert loaded.best["tile"] == (1, 2)


def test_loading_from_a_large_space_does_not_walk_it():
    asked = []

    def rare(a, b):
        asked.append(a)
        return a == b and a % 50 == 0

    for source in "tuned", "cache":
        asked.clear()
        kernel = autotune(Space(a=range(100), b=range(100)).where(rare))(lambda a, b: None)
        kernel()
        assert kernel.report.source == source
    assert len(asked) <= 2


def test_a_split_vote_is_held_again_in_full_when_a_config_is_added(call):
    assert call(blocks(1, 2)).best == {"BLOCK": 1}
    assert statuses(call(blocks(1, 2, 3))) == {1: "wrong", 2: "ok", 3: "ok"}


def test_configs_that_another_stride_allows_are_tried(call):
    space = Space(BLOCK=[2, 3, 4]).where(lambda x, BLOCK: BLOCK > 2 or x.is_contiguous())
    assert [call(space, x).best["BLOCK"] for x in (torch.ones(16)[::2], torch.ones(8))] == [3, 2]


def test_a_config_that_lost_the_vote_is_not_launched_where_it_is_the_only_one_allowed():
    @autotune(Space(BLOCK=[1, 2, 3]).where(lambda BLOCK, n: n >= BLOCK), key=[])
    def kernel(x, n, BLOCK):
        return x * (BLOCK > 1)

    kernel(torch.ones(8), 3)
    with pytest.raises(TuningError, match="wrong in BLOCK=1"):
        kernel(torch.ones(8), 1)

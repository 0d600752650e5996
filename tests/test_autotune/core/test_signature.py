import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from autotune import Space, TuningError, autotune
from autotune.base import bounded
from tests.support import InOrder, Stopwatch, blocks

ones = torch.ones


def tunings(calls, **options):
    timer = InOrder()
    kernel = autotune(blocks(1, 2), do_bench=timer, check=False, **options)(lambda x, n=0, *, BLOCK: None)
    for call in [*calls, *calls]:
        kernel(*call)
    return timer.calls // 2


@pytest.mark.parametrize(
    ("options", "calls", "expected"),
    [
        ({}, [(ones(2),), (ones(3),), (torch.zeros(2),)], 2),
        ({}, [(ones(2), 1), (ones(2), True), (ones(2), "1"), (ones(2), 2)], 4),
        ({}, [(ones(2), 0.5), (ones(2), 1.5)], 1),
        ({}, [(ones(2),), (ones(2), 0)], 1),
        ({}, [(np.ones(2),), (np.ones(3),), (np.ones(2, "f4"),)], 3),
        ({}, [([ones(2)],), ([ones(3)],), ({"w": ones(2)},)], 3),
        ({}, [(ones(2), np.int64(3)), (ones(2), 3), (ones(2), np.int64(4))], 2),
        ({"key": ["n"]}, [(ones(2), 1), (ones(3), 1), (ones(2), 2)], 2),
        ({"key": ["n"]}, [(ones(2), 0.5), (ones(2), 1.5), (ones(2), None), (ones(2), [1]), (ones(2), [2])], 5),
        ({"key": ["x"]}, [(ones(2), 1), (ones(3), 1), (ones(2), 2)], 2),
        ({"key": []}, [(ones(2),), (ones(3).half(),), ((ones(2).double(),),), (None,)], 4),
        ({"key": []}, [(ones(2), torch.half), (ones(2), torch.bfloat16)], 2),
        ({"key": ["n"], "buckets": {"n": [10, 100]}}, [(0, n) for n in (1, 10, 11, 100, 101, 9999)], 3),
        ({"key": ["n"], "buckets": {"n": lambda n: n % 2}}, [(0, n) for n in range(6)], 2),
        ({"key": ["x"], "buckets": {"x": "pow2"}}, [(ones(n, 4),) for n in (3, 4, 5, 8)], 2),
    ],
)
def test_calls_share_a_winner_only_within_a_signature(options, calls, expected):
    assert tunings(calls, **options) == expected


@pytest.mark.parametrize("key", [["n"], None])
def test_two_thousand_lengths_in_pow2_buckets_tune_twelve_times(key, logged):
    assert tunings([(torch.empty(n), n) for n in range(1, 2001)], key=key, buckets={"n": "pow2"}) == 12
    assert not logged()


def test_many_signatures_bring_one_warning_that_suggests_buckets(logged):
    assert tunings([(torch.empty(n), n) for n in range(1, 80)]) == 79
    (warning,) = logged()
    assert 'buckets={"n": "pow2"}' in warning


@given(
    st.lists(
        st.tuples(st.sampled_from([0, 1, True, 1.0, None, "1", (1,), (True,)]), st.integers(1, 3), st.booleans()),
        max_size=12,
    )
)
def test_a_warm_call_gets_the_winner_that_a_cold_one_would(calls):
    watch = Stopwatch()

    def best(n, size):
        return len(repr(n)) % 2 + size % 2

    @autotune(blocks(0, 1, 2), ["x", "n"], do_bench=watch, check=False, cache_results=False)
    def kernel(x, n, BLOCK):
        watch.note(abs(BLOCK - best(n, len(x))))
        return BLOCK

    for n, size, by_keyword in calls * 2:
        assert (kernel(ones(size), n=n) if by_keyword else kernel(ones(size), n)) == best(n, size)


def test_the_tables_of_signatures_are_bounded(monkeypatch):
    monkeypatch.setattr(bounded, "LIMIT", 16)
    kernel = autotune(Space(BLOCK=[1, 2]).where(lambda n: n >= 0), [], check=False, do_bench=InOrder())(
        lambda n, BLOCK: n
    )
    assert [kernel(n) for n in range(100)] == list(range(100))
    assert len(kernel._dispatcher.table) == len(kernel.tuner.winners._selections) == 16


def divisible(watch, **options):
    @autotune(do_bench=watch, key=["n"], buckets={"n": "pow2"}, check=False, **options)
    def kernel(n, BLOCK):
        assert n % BLOCK == 0
        watch.note(1000 / BLOCK)
        return BLOCK

    return kernel


FILTERS = {
    "where": {"configs": Space(BLOCK=[16, 32, 64, 128]).where(lambda n, BLOCK: n % BLOCK == 0)},
    "prune_configs_by": {
        "configs": blocks(16, 32, 64, 128),
        "prune_configs_by": {
            "early_config_prune": lambda configs, args: [c for c in configs if args["n"] % c.kwargs["BLOCK"] == 0]
        },
    },
}


@pytest.mark.parametrize("name", FILTERS)
class TestFilters:
    def test_a_forbidden_winner_gives_way_to_the_fastest_legal_trial(self, name):
        kernel = divisible(watch := Stopwatch(), **FILTERS[name])
        assert [kernel(n) for n in (128, 96, 128, 96)] == [128, 32, 128, 32]
        assert len(watch.timed) == 4
        assert divisible(watch, **FILTERS[name])(96) == 32
        assert len(watch.timed) == 4

    def test_configs_that_a_later_call_allows_are_tried_then(self, name):
        kernel = divisible(watch := Stopwatch(), **FILTERS[name])
        assert [kernel(n) for n in (96, 128, 96)] == [32, 128, 32]
        assert [1000 / ms for ms in watch.timed] == [16, 32, 32, 64, 128]

    def test_leaving_nothing_names_the_filter_and_the_arguments(self, name):
        with pytest.raises(TuningError, match=rf"{name} left none for \(n=7\)"):
            divisible(Stopwatch(), **FILTERS[name])(7)


def test_where_is_asked_again_when_an_argument_outside_the_key_is_new():
    space = Space(BLOCK=[1, 2, 4]).where(lambda x, BLOCK: x.stride(0) % BLOCK == 0)
    kernel = autotune(space, [], do_bench=InOrder(), check=False)(lambda x, BLOCK: BLOCK)
    assert [kernel(ones(16)[::step]) for step in (4, 2, 1, 4)] == [4, 2, 1, 4]


def test_pruning_runs_once_for_each_key_and_may_return_new_configs():
    seen = []

    def prune(configs, named_args, **kwargs):
        seen.append((named_args["n"], kwargs))
        return blocks(7, 9)

    kernel = autotune(blocks(1, 2), ["n"], {"early_config_prune": prune}, do_bench=InOrder(), check=False)(
        lambda n, flag, BLOCK: BLOCK
    )
    assert [kernel(1, flag=0), kernel(1, flag=1), kernel(1, 0), kernel(2, flag=0)] == [9] * 4
    assert seen == [(1, {"flag": 0}), (2, {"flag": 0})]


@pytest.mark.parametrize(("top_k", "tried"), [(2, [3, 4]), (0.75, [2, 3, 4])])
def test_a_performance_model_keeps_its_top_configs(top_k, tried):
    pruning = {"perf_model": lambda n, BLOCK: n / BLOCK, "top_k": top_k}
    kernel = autotune(blocks(1, 2, 3, 4), ["n"], pruning, check=False)(lambda n, BLOCK: None)
    kernel(8)
    assert sorted(trial.config["BLOCK"] for trial in kernel.report.trials) == tried


@pytest.mark.parametrize("options", [{"buckets": {"n": "pow2"}}, {"key": ["x"], "buckets": {"x": "pow2"}}])
def test_lengths_in_one_bucket_come_to_share_the_warm_path(options):
    kernel = autotune(blocks(1, 2), do_bench=InOrder(), check=False, **options)(lambda x, n, BLOCK: None)
    for n in range(513, 1025):
        kernel(torch.empty(n, 3), n)
    assert len(kernel._dispatcher.table) < 32

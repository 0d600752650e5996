import itertools

import pytest
import torch

from autotune import Space, TuningError, autotune, mode
from tests.support import InOrder, statuses

DATA = torch.randn(64, 256, generator=torch.Generator().manual_seed(0))


def row_sums(x, CHUNK, PAD=0):
    """`CHUNK` changes the order of the additions, and `PAD` changes nothing."""
    if CHUNK == 0:
        raise ValueError("no such chunk")
    return sum(part.sum(1) for part in x.split(CHUNK, 1))


def timer(*ms):
    times = itertools.cycle(ms)
    return lambda call, quantiles: [next(times)] * 3


CONFIGS = [{"CHUNK": 256, "PAD": 0}, {"CHUNK": 256, "PAD": 1}, {"CHUNK": 3, "PAD": 2}]


@pytest.mark.parametrize("options", [{}, {"check": False}, {"reference": lambda x: x.sum(1)}, {"isolate": True}])
def test_only_the_baselines_bits_may_win_and_the_report_says_what_that_cost(options):
    kernel = autotune(CONFIGS, exact=True, do_bench=timer(4, 3, 2), **options)(row_sums)
    assert torch.equal(kernel(DATA), row_sums(DATA, 256))
    assert (kernel.report.best, statuses(kernel.report, "PAD")) == (CONFIGS[1], {0: "ok", 1: "ok", 2: "inexact"})
    assert kernel.report.exact_cost == 1.5 and "exact: 1.50x" in str(kernel.report) and kernel.report.checked != "none"


def test_the_variable_turns_it_on_and_the_argument_off(monkeypatch):
    monkeypatch.setenv("AUTOTUNE_EXACT", "1")
    for exact, winner in (None, 1), (False, 2):
        (kernel := autotune(CONFIGS, exact=exact, do_bench=InOrder())(row_sums))(DATA)
        assert kernel.report.best == CONFIGS[winner]
    monkeypatch.setenv("AUTOTUNE_EXACT", "maybe")
    with pytest.raises(ValueError, match="AUTOTUNE_EXACT is 1 or 0"):
        autotune(CONFIGS)(row_sums)(DATA)


def test_a_winner_is_served_as_exact_only_if_it_was_stored_so_and_for_the_same_baseline():
    make = lambda configs=CONFIGS, **options: autotune(configs, do_bench=InOrder(), **options)(row_sums)
    make()(DATA)
    with mode("strict"), pytest.raises(TuningError):
        make(exact=True)(DATA)
    with mode("cached"):
        assert torch.equal(make(exact=True)(DATA), row_sums(DATA, 256))
    make(exact=True)(DATA)
    with mode("strict"):
        (kernel := make(exact=True))(DATA)
        assert (kernel.report.source, kernel.report.best) == ("cache", CONFIGS[1]) and kernel.report.exact_cost > 1
        with pytest.raises(TuningError):
            make(CONFIGS[::-1], exact=True)(DATA)


def test_cached_borrows_no_winner_from_another_shape():
    kernel = autotune([{"CHUNK": 256}, {"CHUNK": 128}], exact=True, do_bench=InOrder())(row_sums)
    kernel(DATA[:, :100])
    assert kernel.report.best == {"CHUNK": 128}
    with mode("cached"):
        assert torch.equal(kernel(DATA), row_sums(DATA, 256))


@pytest.mark.parametrize("strategy", ["exhaustive", "random", "model"])
def test_the_baseline_is_the_first_config_that_is_legal_and_runs(strategy):
    space = Space(CHUNK=[1, 0, 7, 256, 3], PAD=[0, 1]).where(lambda CHUNK: CHUNK != 1)
    kernel = autotune(space, exact=True, strategy=strategy, budget=6, do_bench=InOrder())(row_sums)
    assert torch.equal(kernel(DATA), row_sums(DATA, 7)) and len(kernel.report.trials) == 6


def test_whole_numbers_that_add_up_alike_do_not_let_another_order_win():
    kernel = autotune(CONFIGS, exact=True, do_bench=InOrder())(row_sums)
    kernel(DATA.mul(10).round())
    assert kernel.report.best == CONFIGS[1]


@pytest.mark.parametrize("value", [0.0, 1.0])
@pytest.mark.parametrize("options", [{}, {"check": False}, {"reference": lambda x: x.sum(1)}])
def test_after_a_warm_up_on_constants_the_baseline_stays_until_real_data_comes(value, options):
    kernel = autotune(CONFIGS, exact=True, do_bench=InOrder(), **options)(row_sums)
    kernel(torch.full_like(DATA, value))
    assert (kernel.report.best, kernel.report.checked) == (CONFIGS[0], "none")
    assert torch.equal(kernel(DATA), row_sums(DATA, 256))
    assert statuses(kernel.report, "PAD") == {0: "ok", 1: "ok", 2: "inexact"} and kernel.report.checked != "none"


def test_a_baseline_that_differs_from_itself_gets_a_warning_and_stays(logged):
    runs = itertools.count()

    @autotune([{"PAD": 0}, {"PAD": 1}], exact=True, do_bench=InOrder())
    def drifting(x, PAD):
        return x * (1 + 2e-7 * (next(runs) % 3))

    drifting(DATA)
    (warning,) = logged()
    assert drifting.report.best == {"PAD": 0} and "differs from itself" in warning


def test_a_baseline_that_is_wrong_is_not_made_the_standard():
    @autotune([{"PAD": pad} for pad in range(3)], exact=True, reference=lambda x: 2 * x)
    def double(x, PAD):
        return x * (2 if PAD else 3)

    with pytest.raises(TuningError, match="wrong in PAD=0"):
        double(DATA)

"""Calls with no stored winner, through the decorator. Each new kernel stands for a new process."""

import shutil

import pytest
import torch
import triton
import triton.language as tl

from autotune import Space, TuningError, autotune, mode
from autotune.base import tally
from autotune.cli import main
from autotune.store.cache import FileStore
from tests.support import Stopwatch, blocks

WATCH, REFERENCES = Stopwatch(), []


@pytest.fixture(autouse=True)
def fresh():
    WATCH.timed.clear()
    REFERENCES.clear()


@pytest.fixture(params=["cache", "file"])
def ship(request, cache, tmp_path, monkeypatch):
    def ship():
        WATCH.timed.clear()
        REFERENCES.clear()
        if request.param == "file":
            assert main(["export", str(tmp_path / "tuned.csv")]) == 0
            shutil.rmtree(cache)
            monkeypatch.setenv("AUTOTUNE_CONFIGS", str(tmp_path / "tuned.csv"))

    return ship


def reference(x):
    REFERENCES.append(len(x))
    return x.sum()


def row_sum(sizes=(512, 1024, 4096), **options):
    """A block that is too small is fast, and wrong."""

    @autotune(Space(BLOCK=list(sizes)), key=["n"], do_bench=WATCH, **{"reference": reference, **options})
    def total(x, n, BLOCK):
        WATCH.note(BLOCK)
        return x[:BLOCK].sum()

    return total


def summed(kernel, n):
    x = torch.arange(1.0, n + 1)
    assert kernel(x, n) == x.sum()
    return kernel.best_config["BLOCK"]


def scripted(**options):
    """Each size has its own winner, and "second" is nearly as fast at all of them."""

    @autotune(Space(choice=[*range(1, 13), "second"]), key=["n"], do_bench=WATCH, check=False, workers=1, **options)
    def kernel(n, choice):
        WATCH.note(1 if choice == n - 100 else 1.02 if choice == "second" else 2)
        return choice

    return kernel


def test_a_config_that_never_won_is_predicted_if_it_always_came_close(ship):
    assert list(map(scripted(), range(101, 112))) == list(range(1, 12))
    ship()
    with mode("cached"):
        assert (scripted()(120), WATCH.timed) == ("second", [])
    kernel = scripted(budget=3)
    assert (kernel(130), kernel.report.trials[0].config, len(kernel.report.trials)) == (
        "second",
        {"choice": "second"},
        3,
    )


def test_a_search_goes_on_after_its_opening_and_repeats_nothing():
    scripted()(101)
    kernel = scripted(budget=12)
    kernel(112)
    tried = [trial.config["choice"] for trial in kernel.report.trials]
    assert tried[:2] == [1, "second"] and len(set(tried)) == len(tried) == 12


def test_a_config_that_was_wrong_elsewhere_comes_last(ship):
    assert [summed(row_sum(), n) for n in (500, 4000)] == [512, 4096]
    ship()
    with mode("cached"):
        assert summed(row_sum(check=False), 600) == 4096
        assert summed(row_sum(sizes=(512, 1024), check=False), 400) == 512


def test_a_function_that_raised_elsewhere_comes_last(ship):
    def make():
        @autotune(Space(BLOCK=[8, 64]), key=["n"], do_bench=WATCH, check=False)
        def fits(n, BLOCK):
            WATCH.note(BLOCK)
            assert n <= BLOCK
            return BLOCK

        return fits

    assert list(map(make(), [8, 64])) == [8, 64]
    ship()
    with mode("cached"):
        assert make()(9) == 64


def test_a_prediction_is_checked_once_and_nothing_is_timed_or_stored(ship, cache):
    summed(row_sum(), 500)
    ship()
    before, kernel = sorted(cache.rglob("*")), row_sum()
    for _ in range(2):
        with mode("cached"):
            assert [summed(kernel, 600), summed(kernel, 600)] == [1024, 1024]
    assert (kernel.report.source, kernel.report.checked, REFERENCES) == ("fallback", "reference", [600, 600])
    assert (WATCH.timed, sorted(cache.rglob("*"))) == ([], before)


def test_the_check_leaves_the_callers_data_as_after_one_run():
    @autotune(Space(step=[2, 1]), reference=lambda x: x + 1)
    def add(x, step):
        x += step

    with mode("cached"):
        add(x := torch.tensor([1.0, 5.0]))
    assert x.tolist() == [2, 6]


def test_if_no_prediction_passes_the_call_raises():
    with mode("cached"), pytest.raises(TuningError, match=r"n=5000.*no predicted config passes its check"):
        summed(row_sum(), 5000)


def test_a_check_that_cannot_run_costs_a_warning(logged):
    with mode("cached"):
        assert summed(kernel := row_sum(reference=lambda x: 1 / 0), 100) == 512
    assert kernel.report.checked == "none" and "ZeroDivisionError" in logged()[0]


def test_a_check_on_placeholders_is_repeated_on_real_data():
    kernel = row_sum()
    with mode("cached"):
        kernel(torch.zeros(600), 600)
        assert (kernel.best_config["BLOCK"], summed(kernel, 600)) == (512, 1024)


def test_a_call_that_cannot_be_measured_gets_the_prediction():
    summed(row_sum(), 4000)
    (kernel := row_sum())(torch.ones(3000, device="meta"), 3000)
    assert (kernel.report.source, kernel.report.best) == ("fallback", {"BLOCK": 4096})


def test_a_new_winner_reaches_later_predictions():
    kernel = scripted()
    for n in 101, 112:
        kernel(n)
        with mode("cached"):
            assert kernel(113) == n - 100


@pytest.mark.parametrize("name", ["cached", "strict"])
def test_misses_are_counted_and_read_the_cache_once(name, monkeypatch, logged):
    scripted()(101)
    monkeypatch.setattr(tally, "_kernels", {})
    scans, matching, kernel = [], FileStore._matching, scripted()
    monkeypatch.setattr(FileStore, "_matching", lambda *args: scans.append(args) or matching(*args))
    with mode(name):
        for n in 101, 102, 103, 103:
            try:
                kernel(n)
            except TuningError as error:
                assert name == "strict" and "another signature, (n=101)" in str(error)
    assert (len(scans), len(logged())) == (1, name == "cached")
    assert list(tally.summary())[-1] == "2 signatures had no stored winner: kernel (2)"


@pytest.mark.interpreter
def test_a_triton_kernels_prediction_is_checked():
    @triton.jit
    def total(x, out, n, BLOCK: tl.constexpr):
        i = tl.arange(0, BLOCK)
        tl.store(out, tl.sum(tl.load(x + i, i < n, other=0)))

    kernel, out = autotune(blocks(8, 16), key=["n"], reference=lambda x: x.sum()[None])(total), torch.zeros(1)
    with mode("cached"):
        kernel[(1,)](torch.arange(10.0), out, 10)
    assert (out.item(), kernel.report.best["BLOCK"], kernel.report.checked) == (45, 16, "reference")

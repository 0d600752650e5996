"""The mode "background". Slices may take all the time here, except where a test is about their share."""

import gc
import itertools
import os
import threading
import time
import weakref

import pytest
import torch
import triton
import triton.language as tl

from autotune import Space, TuningError, autotune, mode
from autotune.store.cache import FileStore
from autotune.tuning import background, background_job
from tests.support import InOrder, Stopwatch, blocks, statuses

X = torch.randn(16)


@pytest.fixture(autouse=True)
def in_background(monkeypatch):
    monkeypatch.setattr(background, "_SHARE_OF_TIME", 1e9)
    background._turns.reset()
    with mode("background"):
        yield


def until(is_done, step=lambda: None):
    deadline = time.monotonic() + 60
    while not is_done():
        assert time.monotonic() < deadline
        step()
        time.sleep(0.001)


def until_tuned(kernel, call):
    call()
    until(lambda: kernel.report.source != "fallback", call)


def doubling(ms, wrong=(), runs=None, **options):
    """A kernel with a config for each of these times."""
    watch = Stopwatch()

    def double(x, BLOCK):
        watch.note(ms[BLOCK])
        if runs is not None:
            runs.append(BLOCK)
        return x * (3 if BLOCK in wrong else 2)

    return autotune(Space(BLOCK=range(len(ms))), do_bench=watch, **options)(double)


def right(kernel):
    def call():
        assert torch.equal(kernel(X), 2 * X)

    return call


@pytest.mark.parametrize("options", [{}, {"reference": lambda x: 2 * x}, {"exact": True}])
def test_the_caller_gets_the_fallback_until_the_fastest_right_config_is_stored_and_launched(options):
    kernel, launched = doubling([5, 1, 4, 2, 0.5, 3], wrong=(1, 4), **options), []
    until_tuned(kernel, lambda: (right(kernel)(), launched.append((kernel.report.source, kernel.best_config["BLOCK"]))))
    assert [each for each, _ in itertools.groupby(launched)] == [("fallback", 0), ("tuned", 3)]
    assert statuses(kernel.report) == {0: "ok", 1: "wrong", 2: "ok", 3: "ok", 4: "wrong", 5: "ok"}
    with mode("strict"):
        right(again := doubling([5, 1, 4, 2, 0.5, 3], wrong=(1, 4), **options))()
    assert (again.report.source, again.report.best, again.report.checked != "none") == ("cache", {"BLOCK": 3}, True)


def test_a_first_call_runs_once_and_a_slice_runs_few_configs_few_times():
    kernel = doubling([9, 8, 7, 6, 5, 4, 3], runs=(runs := []))
    kernel(X)
    assert runs == [0]
    slices = []
    until_tuned(kernel, lambda: (runs.clear(), kernel(X), slices.append(list(runs))))
    assert max(map(len, slices)) <= 14 and max(len(set(each[:-1])) for each in slices) == 3


def test_wrong_configs_that_come_first_do_not_outvote_the_majority():
    kernel = doubling([9, 1, 1, 5, 4, 6, 7], wrong=(1, 2))
    until_tuned(kernel, lambda: kernel(X))
    assert kernel.report.best == {"BLOCK": 4}


def test_a_fallback_that_turns_out_wrong_is_replaced_at_once():
    kernel, results = doubling([1, 2, 3, 4], wrong=(0,), reference=lambda x: 2 * x), []
    until_tuned(kernel, lambda: results.append((torch.equal(kernel(X), 2 * X), kernel.report.source)))
    assert [each for each, _ in itertools.groupby(results)] == [
        (False, "fallback"),
        (True, "fallback"),
        (True, "tuned"),
    ]


def test_if_no_config_works_that_is_raised_in_the_end():
    kernel = doubling([1, 2], wrong=(0, 1), reference=lambda x: 2 * x)
    with pytest.raises(TuningError):
        until_tuned(kernel, lambda: kernel(X))


def test_a_warm_up_on_zeros_does_not_let_a_wrong_config_pass():
    kernel = doubling([5, 1, 4, 3], wrong=(1,))
    for _ in range(6):
        kernel(torch.zeros(16))
        time.sleep(0.01)
    until_tuned(kernel, right(kernel))
    assert kernel.report.best == {"BLOCK": 3}


def test_a_search_that_learns_keeps_its_budget():
    kernel = doubling([1 + abs(block - 30) for block in range(200)], budget=16)
    until_tuned(kernel, right(kernel))
    assert len(kernel.report.trials) == 16


def test_another_process_goes_on_from_there_and_ranks_do_not_repeat_a_trial():
    runs = []
    ranks = [doubling([1, 2, 3, 4, 5, 6, 7, 8], runs=runs) for _ in range(2)]
    until(lambda: 3 in runs, lambda: ranks[0](X))
    slices = []

    def call_both():
        for rank in ranks:
            runs.clear()
            rank(X)
            slices.extend(set(runs) - {0})

    until(lambda: all(rank.report and rank.report.source != "fallback" for rank in ranks), call_both)
    assert sorted(slices) == [4, 5, 6, 7]


def test_a_rank_goes_on_after_another_has_made_a_slice_and_left():
    runs = []
    stays, leaves = (doubling([8, 7, 6, 5, 4, 3, 2, 1], runs=runs) for _ in range(2))
    until(lambda: 3 in runs, lambda: stays(X))
    until(lambda: 4 in runs, lambda: leaves(X))
    until_tuned(stays, right(stays))
    assert stays.report.best == {"BLOCK": 7}


def test_a_new_signature_waits_for_no_refit_and_avoids_a_bug_that_was_found_since(monkeypatch):
    def make():
        watch = Stopwatch()

        def double(x, BLOCK):
            watch.note([3, 1, 2][BLOCK])
            return x * (3 if BLOCK == 1 and len(x) > 20 else 2)

        return autotune(Space(BLOCK=range(3)), reference=lambda x: 2 * x, do_bench=watch)(double)

    with mode("tune"):
        earlier = make()
        for size in range(2, 18):
            earlier(torch.randn(size))
    kernel, readers, read = make(), [], FileStore.entries_for_kernel

    def noting(store, key):
        readers.append(threading.current_thread())
        return read(store, key)

    monkeypatch.setattr(FileStore, "entries_for_kernel", noting)
    firsts = []
    for size in 18, 30, 31, 32, 33:
        kernel(x := torch.randn(size))
        firsts.append(kernel.best_config["BLOCK"])
        until_tuned(kernel, lambda x=x: kernel(x))
    assert firsts == [1, 1, 2, 2, 2]
    assert readers.count(threading.main_thread()) == 1 and len(readers) == 2


def test_slices_wait_for_their_share_of_the_time(monkeypatch):
    monkeypatch.setattr(background, "_SHARE_OF_TIME", 0.045)
    now, runs = [0.0], []
    monkeypatch.setattr(background, "time", type("Clock", (), {"monotonic": staticmethod(lambda: now[0] + len(runs))}))
    kernel, lengths = doubling([1, 2, 3, 4, 5], runs=runs), []  # Each run takes one second.
    until_tuned(kernel, lambda: (before := len(runs), kernel(X), lengths.append(len(runs) - before - 1)))
    slices = [(place, length) for place, length in enumerate(lengths) if length]
    assert len(slices) == 3 and all(b - a >= 19 * length for (a, length), (b, _) in itertools.pairwise(slices))


def test_the_costliest_signature_ends_first():
    watch = Stopwatch()
    kernel = autotune(Space(BLOCK=range(8)), do_bench=watch)(lambda x, BLOCK: watch.note(len(x)) or 2 * x)
    small, large, ended = torch.randn(4), torch.randn(400), []
    earlier = set(background_job.jobs)

    def call_both():
        for x in small, large:
            # A job that waits for a build rightly gives up its turn.
            until(lambda: all(job.can_go_on for job in set(background_job.jobs) - earlier))
            kernel(x)
            ended.extend([len(x)] * (len(x) not in ended and kernel.report.source == "tuned" and is_latest(x)))

    is_latest = lambda x: kernel.report.trials[0].us == len(x) * 1e3
    until(lambda: len(ended) == 2, call_both)
    assert ended == [400, 4]


def test_builds_run_in_the_background_at_low_priority_and_no_argument_is_kept():
    built, gate = {}, threading.Event()

    @autotune(Space(BLOCK=[1, 2, 3]).where(lambda x: len(x) > 1), factory=True, do_bench=InOrder())
    def make(BLOCK):
        if threading.current_thread() is not threading.main_thread():
            gate.wait(60)
        built[BLOCK] = os.getpriority(os.PRIO_PROCESS, threading.get_native_id())
        return lambda x: 2 * x

    kept = weakref.ref(x := torch.randn(8))
    for _ in range(5):
        make()(x)
    del x
    gc.collect()
    assert list(built) == [1] and kept() is None
    gate.set()
    until(lambda: len(built) == 3)
    assert (built[2], built[3]) == (19, 19)
    until_tuned(make(), lambda: make()(X[:8]))
    assert make().report.best == {"BLOCK": 3}


def fill(x, n, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK != 8)
    tl.store(x + tl.arange(0, BLOCK), 1.0, tl.arange(0, BLOCK) < n)


@pytest.mark.standin
def test_the_serving_thread_compiles_only_what_it_launches_and_tries_nothing_in_a_capture(cuda, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    compiler, here = triton.backends.backends["nvidia"].compiler, []
    make = compiler.make_ttir
    on_main = lambda: threading.current_thread().name != "autotune-background"
    monkeypatch.setattr(compiler, "make_ttir", staticmethod(lambda *args: here.append(on_main()) or make(*args)))
    kernel = autotune(blocks(16, 8, 32, 64), key=[], do_bench=InOrder(), check=False)(triton.jit(fill))
    cuda.capturing = True
    until(lambda: len(here) == 3 and time.sleep(0.2) is None, lambda: kernel[(1,)](X.clone(), 32))
    cuda.reset()
    cuda.capturing = True
    kernel[(1,)](X.clone(), 32)
    assert sum(cuda.launches) == 1
    cuda.capturing = False
    kernel[(1,)](X.clone(), 33)  # It needs another binary, and so makes no slice.
    until_tuned(kernel, lambda: kernel[(1,)](X.clone(), 32))
    assert here == [True, False, False, True] and statuses(kernel.report) == {16: "ok", 8: "error", 32: "ok", 64: "ok"}


@pytest.mark.standin
def test_an_exit_in_the_middle_of_compiling_is_clean(python, tmp_path):
    printed = python(
        """
        import time, warnings
        warnings.simplefilter("ignore")
        from autotune import autotune
        from benchmarks import subjects
        from tests import standin

        standin.install()
        kernel = autotune(subjects.MATMUL_CONFIGS, key=[])(subjects.matmul_kernel())
        kernel[subjects.matmul_grid](*subjects.matmul_arguments("cpu"))
        time.sleep(0.3)
        print(kernel.report.source)
        """,
        AUTOTUNE_MODE="background",
        TRITON_CACHE_DIR=str(tmp_path / "triton"),
    )
    assert printed == "fallback" and len(list((tmp_path / "triton").rglob("*.cubin"))) < 12

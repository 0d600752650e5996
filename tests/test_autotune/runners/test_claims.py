"""A tuned function may wait for threads that call tuned kernels."""

import contextvars
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from autotune import TuningError, autotune
from autotune.runners import claims
from tests.support import InOrder, blocks, statuses
from tests.test_autotune.runners.support import data, tuned


@pytest.fixture(autouse=True)
def short_patience(monkeypatch):
    monkeypatch.setattr(claims, "_BLOCKED_SECONDS", 0.2)


def in_threads(function, values, run=lambda function, value: function(value)):
    with ThreadPoolExecutor(len(values)) as pool:
        return [future.result() for future in [pool.submit(run, function, value) for value in values]]


def in_threads_with_context(function, values):
    contexts = [contextvars.copy_context() for _ in values]
    return in_threads(function, values, lambda function, value: contexts.pop().run(function, value))


def test_a_function_calls_itself_with_the_config_under_trial_in_a_thread_that_has_its_context(logged):
    @autotune(blocks(2, 4, 8), key=[], reference=lambda x: x.sum(), do_bench=InOrder())
    def total(x, BLOCK):
        return x.sum() + (len(x) == 8) if len(x) <= BLOCK else sum(in_threads_with_context(total, x.chunk(2)))

    assert total(torch.arange(16.0)) == 120 and statuses(total.report) == {2: "ok", 4: "ok", 8: "wrong"}
    assert not logged()


@pytest.mark.parametrize("key", [[], None], ids=["one signature", "one for each size"])
@pytest.mark.parametrize("part", [lambda x: x, torch.clone], ids=["views", "copies"])
def test_a_function_calls_itself_in_any_other_thread(key, part, logged):
    @autotune(blocks(2, 4), key=key, reference=lambda x: x.sum(), do_bench=InOrder())
    def total(x, BLOCK):
        return x.sum() if len(x) <= BLOCK else sum(in_threads(total, [part(half) for half in x.chunk(2)]))

    assert total(torch.arange(17.0)[1:]) == 136 and total.tune(torch.ones(16)).checked == "reference"
    if key == [] or part is not torch.clone:  # Otherwise the threads need none of their caller's locks.
        assert ["copy_context" in line for line in logged()] == [True]


@pytest.mark.parametrize("run", [in_threads, in_threads_with_context])
def test_threads_of_a_function_update_parts_of_its_view_once_with_another_kernel(run):
    step = tuned(lambda x, BLOCK: x.add_(1))
    update = tuned(lambda x, BLOCK: len(run(step, x.split([3, 5]))), check=False)
    whole = torch.arange(10.0)
    for count in 1, 2, 3:
        update(whole[1:9])
        assert whole.tolist() == [0, *range(1 + count, 9 + count), 9]
    assert step.report.source == "tuned"


def test_only_the_first_thread_of_a_tuning_has_to_wait(monkeypatch):
    @autotune(blocks(2, 4), key=[], do_bench=InOrder())
    def sort(x, BLOCK):
        if len(x) > BLOCK:
            first, second = x.chunk(2)
            pool.submit(sort, first).result(timeout=20)
            monkeypatch.setattr(claims, "_BLOCKED_SECONDS", 25.0)
            sort(second)
        x.copy_(x.sort().values)

    with ThreadPoolExecutor(8) as pool:
        sort((whole := -torch.arange(10.0))[1:9])
    assert whole.tolist() == [0, *range(-8, 0), -9]


def test_two_functions_that_call_each_other_are_tuned_at_once():
    inside, met = threading.Barrier(2), set()

    def halve(name, x):
        if name not in met:
            met.add(name)
            inside.wait()
        return x.sum() if len(x) == 1 else sum(kernels[not name](half.clone()) for half in x.chunk(2))

    kernels = [tuned(lambda x, BLOCK: halve(False, x), key=[]), tuned(lambda x, BLOCK: halve(True, x), key=[])]
    assert in_threads(lambda kernel: kernel(data()), kernels) == [7, 7]


def test_a_launch_that_polls_is_waited_for_longer_but_not_forever(monkeypatch):
    monkeypatch.setattr(claims, "_LAUNCH_SECONDS", 0.5)
    calls = []

    @autotune(blocks(1, 2), do_bench=InOrder())
    def double(x, BLOCK):
        if not calls:
            calls.append(pool.submit(double, data()))
            while not calls[0].done():
                time.sleep(0.01)
        return 2 * x

    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(double(data()), 2 * data()) and torch.equal(calls[0].result(), 2 * data())


def test_another_caller_waits_for_the_winner_while_a_slow_launch_is_not_blocked(logged):
    calls = []

    @autotune(blocks(1, 2), reference=lambda x: 2 * x, do_bench=InOrder())
    def double(x, BLOCK):
        if not calls:
            calls.append(pool.submit(double, data()))
            time.sleep(0.6)
        return BLOCK * x

    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(double(data()), 2 * data()) and torch.equal(calls[0].result(), 2 * data())
    assert not logged()


def test_another_caller_waits_for_the_winner_if_only_a_later_launch_is_blocked(logged):
    calls = []

    @autotune(blocks(1, 2), reference=lambda x: 2 * x, do_bench=InOrder())
    def double(x, BLOCK):
        if not calls:
            calls.append(pool.submit(double, data()))
            while not claims._waits_for:
                time.sleep(0.01)
        elif len(calls) == 1:
            calls.append(threading.Event().wait(0.8))
        return BLOCK * x

    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(double(data()), 2 * data()) and torch.equal(calls[0].result(), 2 * data())
    assert not logged()


def test_tune_in_a_thread_that_the_tuning_waits_for_says_why_it_cannot():
    errors = []

    @autotune(blocks(1, 2), do_bench=InOrder())
    def double(x, BLOCK):
        if not errors:
            with ThreadPoolExecutor(1) as pool:
                errors.append(pool.submit(double.tune, data()).exception())
        return 2 * x

    double(data())
    assert isinstance(errors[0], TuningError) and "in a thread that a tuning waits for" in str(errors[0])

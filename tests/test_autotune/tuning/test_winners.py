"""Threads that share a kernel: what waits for what, whose mode holds, and what a new winner drops."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from autotune import TuningError, autotune, mode
from autotune.core.call import Call
from autotune.tuning.policy import Policy, default_policy
from tests.support import Stopwatch


class Gate(Stopwatch):
    """A timer that can hold a tuning in the middle of its timing, and that can change which config is fastest."""

    def __init__(self):
        super().__init__()
        self.reached, self.open, self.sign = threading.Event(), threading.Event(), 1
        self.open.set()

    def reverse(self):
        self.sign = -1

    def __call__(self, call, quantiles):
        self.reached.set()
        assert self.open.wait(60)
        return [10 + self.sign * ms for ms in super().__call__(call, quantiles)]


@pytest.fixture
def gate():
    return Gate()


@pytest.fixture
def kernel(gate):
    @autotune([{"ms": 1}, {"ms": 2}], key=["n"], do_bench=gate, check=False)
    def which(x, n, ms):
        gate.note(ms)
        return ms

    return which


@pytest.fixture
def held(gate):
    """held(work) starts work in a thread, and returns its future once it is timing. gate.open lets it go on."""
    with ThreadPoolExecutor(1) as pool:

        def start(work, *args):
            gate.open.clear(), gate.reached.clear()
            future = pool.submit(work, *args)
            assert gate.reached.wait(60)
            return future

        yield start
        gate.open.set()


def promptly(work, *args):
    pool = ThreadPoolExecutor(1)
    try:
        return pool.submit(work, *args).result(timeout=20)
    finally:
        pool.shutdown(wait=False)


def call_of(n):
    x = torch.ones(1)
    return Call((x, n), {}, {"x": x, "n": n})


@pytest.mark.parametrize("n", [1, 2], ids=["the key being tuned", "another key"])
def test_a_lookup_does_not_wait_for_a_tuning(kernel, held, n):
    kernel(torch.ones(1), 1), kernel(torch.ones(1), 2)
    kernel.cache.clear()
    held(kernel.tune, torch.ones(1), 1)
    assert promptly(kernel, torch.ones(1), n) == 1
    assert kernel.report.source == "cache"


def test_a_miss_that_may_not_measure_does_not_wait_either(kernel, held):
    held(kernel, torch.ones(1), 1)
    selection, _ = promptly(kernel.tuner.resolve, call_of(1), Policy("cached"))
    assert selection.report.source == "fallback"
    with pytest.raises(TuningError, match="no stored winner"):
        promptly(kernel.tuner.resolve, call_of(1), Policy("strict"))


def test_a_request_tunes_under_its_own_policy_and_changes_no_other(kernel, gate):
    gate.reverse()
    with mode("cached"):
        assert kernel(torch.ones(1), 1) == 1
        selection, _ = kernel.tuner.resolve(call_of(1), Policy("tune"))
        assert (selection.config, selection.report.source, default_policy().mode) == ({"ms": 2}, "tuned", "cached")
        assert kernel(torch.ones(1), 1) == 2  # The fallback has given way to the winner.


def test_overrides_hold_for_one_request(kernel):
    limited, _ = kernel.tuner.resolve(call_of(1), Policy("tune", {"budget": 1}))
    kernel(torch.ones(1), 2)
    assert (len(limited.report.trials), len(kernel.report.trials)) == (1, 2)


def test_a_call_keeps_the_mode_that_it_began_with_and_later_calls_get_the_new_one(kernel, gate, held):
    gate.reverse()
    tuning = held(kernel, torch.ones(1), 1)
    with mode("off"):
        gate.open.set()
        assert tuning.result() == 2
        assert kernel(torch.ones(1), 1) == 1


def test_a_new_winner_drops_its_own_warm_entries_and_no_others(kernel, gate, monkeypatch):
    x, cold, resolve = torch.ones(1), [], kernel.tuner.resolve
    assert [kernel(x, n) for n in (1, 2, 3)] == [1, 1, 1]
    gate.reverse()
    kernel.tune(x, 2)
    monkeypatch.setattr(kernel.tuner, "resolve", lambda call, how: cold.append(call.named["n"]) or resolve(call, how))
    assert [kernel(x, n) for n in (1, 2, 3, 2)] == [1, 2, 1, 2]
    assert cold == [2]


def test_a_winner_that_is_replaced_while_a_call_resolves_is_not_kept_warm(kernel, gate, monkeypatch):
    x, resolve = torch.ones(1), kernel.tuner.resolve

    def resolve_and_be_overtaken(call, policy):
        resolved = resolve(call, policy)
        gate.reverse()
        kernel.tune(x, 1)
        return resolved

    with monkeypatch.context() as patch:
        patch.setattr(kernel.tuner, "resolve", resolve_and_be_overtaken)
        assert kernel(x, 1) == 1
    assert kernel(x, 1) == 2

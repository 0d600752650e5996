import ast
import contextvars
import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from autotune import autotune
from tests.support import InOrder, blocks, statuses


def test_configs_build_side_by_side_and_launch_on_the_calling_thread():
    together, launched_on = threading.Barrier(3, timeout=30), set()

    @autotune(blocks(1, 2, 3), factory=True, workers=3)
    def factory(BLOCK):
        together.wait()
        return lambda: launched_on.add(threading.current_thread())

    factory()()
    assert [trial.status for trial in factory.report.trials] == ["ok"] * 3
    assert launched_on == {threading.current_thread()}
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("autotune-compile")]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_pool_threads_take_the_callers_modes_and_context(mode):
    variable, seen = contextvars.ContextVar("variable"), []

    def state():
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        return *modes, (torch.ones(1, 1) @ torch.ones(1, 1)).dtype, variable.get(None)

    @autotune(blocks(1, 2), factory=True)
    def factory(BLOCK):
        seen.append(state())
        return lambda: None

    variable.set("mine")
    with mode(), torch.autocast("cpu", dtype=torch.bfloat16):
        factory()()
        assert seen == [state()] * 2


def test_pool_threads_allocate_on_the_callers_default_device():
    seen = []

    @autotune(blocks(1, 2), factory=True)
    def factory(BLOCK):
        seen.append(torch.empty(1).device.type)
        return lambda x: x + 1

    x = torch.ones(1)
    with torch.device("meta"):
        factory()(x)
    assert seen == ["meta", "meta"]


def test_pool_threads_take_the_callers_cuda_device_and_stream(monkeypatch):
    thread, seen = threading.local(), []
    thread.device, thread.stream = 1, "side stream"
    for name, stub in {
        "is_initialized": lambda: True,
        "current_device": lambda: getattr(thread, "device", 0),
        "set_device": lambda index: setattr(thread, "device", index),
        "current_stream": lambda index: getattr(thread, "stream", "default stream"),
        "set_stream": lambda stream: setattr(thread, "stream", stream),
        "get_rng_state": lambda device: None,
        "set_rng_state": lambda state, device: None,
    }.items():
        monkeypatch.setattr(torch.cuda, name, stub)

    @autotune(blocks(1, 2, 3, 4), factory=True, workers=2)
    def factory(BLOCK):
        seen.append((torch.cuda.current_device(), torch.cuda.current_stream(1)))
        torch.cuda.set_device(0)
        return lambda x: None

    factory()(torch.ones(1))
    assert seen == [(1, "side stream")] * 4


def test_checking_overlaps_compiling():
    checked = threading.Event()

    @autotune(blocks(1, 2), factory=True, manual_check=lambda out, ref: checked.set())
    def factory(BLOCK):
        assert BLOCK == 1 or checked.wait(30)
        return lambda: torch.ones(1)

    factory()()
    assert [trial.status for trial in factory.report.trials] == ["ok", "ok"]


def test_timing_never_overlaps_compiling_even_in_another_thread():
    building, overlaps = set(), []

    def do_bench(call, quantiles):
        for _ in range(10):
            overlaps.append(len(building))
            time.sleep(0.001)
        return 1.0

    @autotune(blocks(1, 2, 3, 4), factory=True, do_bench=do_bench, workers=2)
    def factory(n, BLOCK):
        building.add((n, BLOCK))
        time.sleep(0.01 * n)
        building.remove((n, BLOCK))
        return lambda: None

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda n: factory(n)(), range(1, 5)))
    assert overlaps == [0] * 160


def test_concurrent_first_calls_tune_each_signature_once():
    timer, start = InOrder(), threading.Barrier(8)
    kernel = autotune(blocks(1, 2), do_bench=timer)(lambda x, BLOCK: x.add_(1))

    def first_call(thread):
        start.wait()
        return kernel(torch.zeros(1 + thread % 2)).tolist()

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(first_call, range(8))) == [[1], [1, 1]] * 4
    assert timer.calls == 4


def test_a_kernel_can_be_tuned_inside_the_build_or_the_run_of_another():
    inner = autotune(blocks(1, 2))(lambda x, BLOCK: x + 1)

    @autotune(blocks(1, 2), factory=True, workers=2, reference=lambda x: x + 2)
    def outer(BLOCK):
        one = inner(torch.zeros(1))
        return lambda x: inner(x) + one

    assert outer()(torch.zeros(3)).tolist() == [2, 2, 2]


@pytest.fixture
def crossed_parse():
    """Parse a source while, in the middle of it, a garbage collection lets another thread parse too."""
    crossing = threading.local()

    def let_another_thread_parse(phase, details):
        if getattr(crossing, "is_due", False):
            crossing.is_due = False
            other = threading.Thread(target=ast.parse, args=["pass"])
            other.start()
            other.join()

    def parse():
        gc.collect(0)  # So that the next one comes among the nodes of the tree.
        crossing.is_due = True
        return ast.parse("x = y + 1\n" * gc.get_threshold()[0])

    gc.callbacks.append(let_another_thread_parse)
    yield parse
    gc.callbacks.remove(let_another_thread_parse)


def test_threads_that_parse_at_once_cost_no_config(crossed_parse):
    @autotune(blocks(1, 2), factory=True, do_bench=InOrder(), workers=1)
    def make(BLOCK):
        crossed_parse()
        return lambda x: x + 1

    make()(torch.ones(1))
    assert statuses(make.report) == {1: "ok", 2: "ok"}

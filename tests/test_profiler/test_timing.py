import contextlib
import gc
import itertools
import time
import types

import pytest
import torch

import profiler
from profiler.clocks import Task, clock_for
from profiler.device import Gpu
from profiler.timing import Schedule, measure


@pytest.fixture
def ticking(monkeypatch):
    """Each reading of the host clock is 1 µs after the last."""
    monkeypatch.setattr(time, "perf_counter_ns", itertools.count(step=1000).__next__)


def test_counts_are_exact(ticking):
    calls = []
    timing = profiler.bench(lambda: calls.append(1), warmup_iters=3, iters=7)
    assert (len(calls), timing.samples, timing.median_us) == (10, (1.0,) * 7, 1.0)


def test_the_shortest_kernel_is_warmed_up_for_100_us(ticking):
    calls = []
    measure(clock_for(profiler.device.Host()), Task(lambda: calls.append(1)), Schedule(warmup_ms=0, iters=1))
    assert len(calls) >= 101


def test_the_host_clock_sees_a_sleep():
    timing = profiler.bench(lambda: time.sleep(0.002))
    assert timing.median_us >= 2000 and len(timing.samples) >= 5


def test_quantiles():
    timing = profiler.Timing((5.0, 0.0, 10.0))
    assert (timing.p20_us, timing.median_us, timing.p80_us, timing.spread_us, timing.quantile(1)) == (2, 5, 8, 6, 10)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"iters": 0}, "iters"),
        ({"warmup_iters": -1}, "warmup_iters"),
        ({"cuda_graph": True}, "needs a GPU"),
        ({"fn": 3}, "lambda"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        profiler.bench(**{"fn": dict, "device": "cpu", **options})


class QueuedGpu:
    """A GPU in simulation. Work starts when it has been queued and the work before it has ended."""

    CYCLES_PER_US = 1700

    def __init__(self, monkeypatch):
        self.host_us = self.busy_until = 0.0
        self.captured = None
        monkeypatch.setattr(time, "perf_counter", lambda: self.host_us / 1e6)

    def queue(self, device_us, host_us=5):
        self.host_us += host_us
        if self.captured is not None:
            self.captured.append((device_us, gc.isenabled()))
        else:
            self.busy_until = max(self.busy_until, self.host_us) + device_us
        return self.busy_until

    def _sleep(self, cycles):
        self.queue(cycles / self.CYCLES_PER_US)

    def synchronize(self, index):
        self.host_us = max(self.host_us, self.busy_until)

    def Event(self, enable_timing):
        event = types.SimpleNamespace(elapsed_time=lambda end: (end.us - event.us) / 1e3)
        event.record = lambda: setattr(event, "us", self.queue(0))
        return event

    def Stream(self, index):
        return None

    def stream(self, stream):
        return contextlib.nullcontext()

    def graph_pool_handle(self):
        return None

    def CUDAGraph(self):
        graph = types.SimpleNamespace(work=[])
        graph.replay = lambda: self.queue(sum(us for us, _ in graph.work))
        self.latest_graph = graph
        return graph

    @contextlib.contextmanager
    def graph(self, graph, pool, stream, capture_error_mode):
        self.captured = graph.work
        yield
        self.captured = None


@pytest.mark.parametrize("launch_us", [5, 80, 300])
@pytest.mark.parametrize("cuda_graph", [False, True])
def test_launch_overhead_is_kept_out_of_a_short_kernels_time(monkeypatch, launch_us, cuda_graph):
    api = QueuedGpu(monkeypatch)
    clock = clock_for(Gpu(0, torch.device("cpu"), api), cuda_graph=cuda_graph)
    task = Task(lambda: api.queue(2, launch_us))
    assert [clock.sample(task, 1)[0] for _ in range(4)] == pytest.approx([2] * 4)
    assert not cuda_graph or api.latest_graph.work == [(2, False)]  # Captured with garbage collection off.
    assert gc.isenabled()


def test_the_flush_is_sized_to_the_device_and_can_be_left_out(monkeypatch):
    flushed, api = [], QueuedGpu(monkeypatch)
    monkeypatch.setattr(Gpu, "flush_bytes", 8192)
    monkeypatch.setattr(torch.Tensor, "zero_", lambda tensor: flushed.append(tensor.nbytes), raising=False)
    for flush_l2 in True, False:
        clock_for(Gpu(0, torch.device("cpu"), api), flush_l2=flush_l2).sample(Task(dict), 2)
    assert flushed == [8192] * 2

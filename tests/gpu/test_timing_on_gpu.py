"""Graph captures and cache flushes, with torch's own streams and allocator."""

import types

import pytest
import torch

import profiler
from autotune import autotune
from profiler.device import Gpu
from tests.support import blocks, statuses

pytestmark = pytest.mark.gpu


def wait_for(tensor):
    tensor.sum().item()


def refuse_capture(tensor):
    if torch.cuda.is_current_stream_capturing():
        torch.cuda.set_stream(torch.cuda.Stream())
        raise ValueError("no graphs, please")


@pytest.mark.parametrize(("fault", "cause"), [(wait_for, "when stream is capturing"), (refuse_capture, "no graphs")])
def test_a_config_that_breaks_a_capture_costs_only_itself_and_says_why(fault, cause):
    @autotune(blocks(1, 2, 3), use_cuda_graph=True, warmup_iters=0, iters=1)
    def add_one(x, BLOCK):
        noise = torch.rand_like(x) * torch.empty(8 << 20, device="cuda")[:8].zero_()
        if BLOCK == 2:
            fault(noise)
        x += 1 + noise

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        x = torch.zeros(8, device="cuda")
        torch.cuda.empty_cache()
        reserved = torch.cuda.memory_reserved()
        add_one(x)
        assert torch.cuda.current_stream() == stream
        assert x.tolist() == [1] * 8
    assert statuses(add_one.report) == {1: "ok", 2: "error", 3: "ok"}
    [message] = [trial.message for trial in add_one.report.trials if trial.status == "error"]
    assert cause in message.splitlines()[0] and f"in {fault.__name__}:" in message
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() - reserved < 32 << 20


def test_bench_raises_what_broke_its_capture_and_leaves_random_numbers_working():
    x, stream = torch.ones(8, device="cuda"), torch.cuda.current_stream()
    with pytest.raises(RuntimeError, match="when stream is capturing"):
        profiler.bench(lambda: wait_for(x), cuda_graph=True)
    assert torch.cuda.current_stream() == stream
    assert torch.rand_like(x).unique().numel() > 1


@pytest.mark.parametrize(("hip", "l2_mib", "flushed_mib"), [(None, 50, 100), ("7.2", 4, 256)], ids=["H100", "MI300X"])
def test_the_flush_covers_the_last_level_of_cache(monkeypatch, hip, l2_mib, flushed_mib):
    x = torch.ones(8, device="cuda")
    monkeypatch.setattr(Gpu, "_properties", types.SimpleNamespace(L2_cache_size=l2_mib << 20))
    monkeypatch.setattr(torch.version, "hip", hip)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    profiler.bench(x.neg_, warmup_iters=0, iters=1)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() == flushed_mib << 20

"""Tuning, checking and launching on `cuda` tensors."""

import pytest
import torch
import triton
import triton.language as tl
import triton.testing

import profiler
from autotune import autotune
from tests import emulation
from tests.support import InOrder, blocks, statuses

pytestmark = pytest.mark.gpu

LENGTH = 1 << 12 if emulation.ACTIVE else 1 << 20


@triton.jit
def add_into(x, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = i < (n // 2 if BLOCK == 2048 else n)  # That one is wrong.
    tl.store(out + i, tl.load(out + i, inside) + tl.load(x + i, inside), inside)


def grid(meta):
    return (triton.cdiv(meta["n"], meta["BLOCK"]),)


def ones(n=LENGTH, device="cuda"):
    return torch.ones(n, device=device)


@pytest.mark.parametrize("options", [{}, {"reference": lambda x, out: x + out}, {"use_cuda_graph": True, "rep": 2}])
def test_a_wrong_config_loses_and_data_is_changed_once_on_a_side_stream(options):
    kernel = autotune(blocks(64, 256, 1024, 2048), ["n"], **options)(add_into)
    with torch.cuda.stream(torch.cuda.Stream()):
        x, out = ones(), ones()
        for _ in range(3):
            kernel[grid](x, out, len(x))
        assert out.unique().tolist() == [4]
    assert statuses(kernel.report) == {64: "ok", 256: "ok", 1024: "ok", 2048: "wrong"}


def test_a_warm_launch_can_be_captured_and_outlives_later_tuning():
    kernel, x, out, graph = autotune(blocks(64, 256), ["n"])(add_into), ones(), ones(), torch.cuda.CUDAGraph()
    kernel[grid](x, out, len(x))
    with torch.cuda.graph(graph):
        kernel[grid](x, out, len(x))
        kernel[grid](x, out, 16)  # A new signature, which cannot be tuned here.
    kernel.tune(x, out, 1024, grid=grid)
    graph.replay()
    assert (out[0].item(), out[-1].item()) == (4, 3)


def test_a_cpu_tensor_is_refused_on_a_warm_call_as_triton_refuses_it():
    kernel = autotune(blocks(64, 256), ["n"])(add_into)
    kernel[grid](ones(64), ones(64), 64)
    with pytest.raises(ValueError, match=r"(?i)cpu tensor"):
        kernel[grid](ones(64, "cpu"), ones(64), 64)


@pytest.mark.parametrize("index", [0, pytest.param(1, marks=pytest.mark.two_gpus)])
def test_pool_threads_allocate_on_the_callers_device_and_stream(index):
    seen = set()

    @autotune(blocks(1, 2, 3), factory=True)
    def factory(BLOCK):
        seen.add((torch.empty(1, device="cuda").device.index, torch.cuda.current_stream()))
        return lambda x: x + torch.rand_like(x)

    with torch.cuda.device(index), torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.manual_seed(0)
        out = factory()(ones(8))
        torch.manual_seed(0)
        assert torch.equal(out, 1 + torch.rand(8, device="cuda"))
    assert seen == {(index, stream)}


@pytest.mark.real_gpu(reason="it compares device times")
def test_bench_agrees_with_tritons_on_a_long_kernel_and_hides_the_launch_of_a_short_one():
    a = torch.randn(4096, 4096, device="cuda", dtype=torch.half)
    theirs = triton.testing.do_bench(lambda: a @ a, return_mode="median") * 1e3
    assert profiler.bench(lambda: a @ a).median_us == pytest.approx(theirs, rel=0.3)
    tiny = ones(8)

    def slow_to_launch():
        sum(range(10_000))
        tiny.add_(1)

    on_host = profiler.bench(slow_to_launch, device="cpu").median_us
    for cuda_graph in False, True:
        assert profiler.bench(slow_to_launch, cuda_graph=cuda_graph).median_us < on_host / 3


def test_a_read_only_input_is_not_copied_and_nothing_stays_allocated():
    kernel, x, out = (
        autotune(blocks(64, 256), ["n"], do_bench=InOrder())(add_into),
        torch.empty(1 << 29, device="cuda"),
        ones(1024),
    )
    x[:1024] = 1
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    kernel[grid](x, out, 1024)
    assert torch.cuda.max_memory_allocated() - before < 100 << 20
    autotune(blocks(64, 256), ["n"])(add_into)[grid](x, out, 1024)
    assert torch.cuda.memory_allocated() == before


def test_an_output_with_no_room_for_a_copy_is_saved_in_host_memory():
    x, out = ones(64), ones(1 << 28)
    torch.cuda.empty_cache()
    limit = (torch.cuda.memory_reserved() + (512 << 20)) / torch.cuda.get_device_properties(out.device).total_memory
    torch.cuda.set_per_process_memory_fraction(limit)  # This process's allocator, and no setting of the card.
    try:
        autotune(blocks(64, 256), ["n"], iters=1, warmup_iters=0)(add_into)[grid](x, out, 64)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert (out[:64].unique().tolist(), out[64:].max().item()) == ([2], 1)

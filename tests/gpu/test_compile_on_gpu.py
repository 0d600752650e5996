"""torch.compile with Inductor's own launcher and CUDA graphs."""

import os

import pytest
import torch
import triton
import triton.language as tl
from torch._dynamo.utils import counters
from torch._inductor.utils import run_and_get_code
from triton.runtime._allocation import NullAllocator

from autotune import autotune
from tests.support import InOrder, blocks, statuses

pytestmark = pytest.mark.gpu


@triton.jit
def add_into(x, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = i < (n // 2 if BLOCK == 2048 else n)  # That one is wrong.
    tl.store(out + i, tl.load(out + i, inside) + tl.load(x + i, inside), inside)


@triton.jit
def add_into_by_descriptors(x, out, n, BLOCK: tl.constexpr):
    """Where the card has TMA, each launch asks Triton's allocator for the descriptors' memory."""
    source, target = tl.make_tensor_descriptor(x, [n], [1], [BLOCK]), tl.make_tensor_descriptor(out, [n], [1], [BLOCK])
    at = tl.program_id(0) * BLOCK
    target.store([at], target.load([at]) + source.load([at]))


def grid(meta):
    return (triton.cdiv(meta["n"], meta["BLOCK"]),)


def ones(n=1 << 12):
    return torch.ones(n, device="cuda")


def directly(kernel):
    return lambda x, out: kernel[grid](x, out, x.numel())


def as_triton_op(kernel):
    @torch.library.triton_op(f"test::add_into_{id(kernel)}", mutates_args=["out"])
    def op(x: torch.Tensor, out: torch.Tensor) -> None:
        torch.library.wrap_triton(kernel)[grid](x, out, x.numel())

    return op


def model_on(add):
    def model(x):
        out = x * 2  # Near enough to x for the vote to notice a config that fails to add it.
        add(x, out)
        return out * 2

    return model


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    counters.clear()
    yield
    triton.set_allocator(NullAllocator())  # Inductor leaves its own.


@pytest.mark.parametrize("wrap", [directly, as_triton_op])
def test_a_first_call_tunes_and_the_next_compilation_holds_only_the_winner(wrap):
    kernel = autotune(blocks(64, 256, 1024, 2048), ["n"], do_bench=InOrder())(add_into)
    model = model_on(wrap(kernel))
    for expected in "torch.ops.autotune.launch", "configs=[{'BLOCK': 1024, 'num_warps': 4, 'num_stages': 3}]":
        out, code = run_and_get_code(torch.compile(model, fullgraph=True), ones())
        assert out.unique().tolist() == [6]
        assert expected in "".join(code)
        torch.compiler.reset()
    assert statuses(kernel.report) == {64: "ok", 256: "ok", 1024: "ok", 2048: "wrong"}


@pytest.mark.parametrize("dynamic", [False, True])
def test_tuning_happens_in_the_warm_up_of_torchs_cuda_graphs(dynamic, logged):
    kernel = autotune(blocks(64, 256), ["n"], buckets={"n": "pow2"})(add_into)
    model = torch.compile(model_on(directly(kernel)), fullgraph=True, dynamic=dynamic, mode="reduce-overhead")
    with torch.inference_mode():
        for n in 1000, 5000:
            for step in range(1, 5):  # Warm up, record, replay.
                assert model(ones(n) * step).unique().tolist() == [6 * step]
    assert (kernel.report.source, len(kernel.cache), logged()) == ("tuned", 2, [])
    assert not counters["inductor"]["cudagraph_skips"]


def tune_in_a_worker(jitted):
    kernel, out = autotune(blocks(64, 256), ["n"], isolate=True)(jitted), ones()
    kernel[grid](ones(), out, len(out))
    return statuses(kernel.report), out.unique().tolist()


@pytest.mark.needs("tenacity")
@pytest.mark.parametrize("jitted", [add_into, add_into_by_descriptors], ids=["pointers", "descriptors"])
def test_a_worker_can_be_used_after_an_inductor_kernel_has_run(jitted):
    assert torch.compile(lambda x: x * 2 + 1)(ones()).unique().tolist() == [3]  # It sets Triton's allocator.
    assert tune_in_a_worker(jitted) == ({64: "ok", 256: "ok"}, [2])


@pytest.mark.needs("tenacity")
def test_a_worker_uses_the_allocator_that_the_program_set(tmp_path):
    if torch.version.hip or torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs a card with TMA")

    def allocate(size, alignment, stream):
        (tmp_path / f"{os.getpid()}.allocated").touch()
        return torch.empty(size, dtype=torch.int8, device="cuda")

    triton.set_allocator(allocate)
    assert tune_in_a_worker(add_into_by_descriptors) == ({64: "ok", 256: "ok"}, [2])
    assert len(list(tmp_path.glob("*.allocated"))) == 2  # The worker, and this process for the winner.


def test_a_kernel_that_is_first_met_in_a_backward_is_tuned_in_autograds_thread():
    kernel = autotune(blocks(64, 256), ["n"])(add_into)

    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, upstream):
            out = upstream.clone()
            kernel[grid](upstream, out, out.numel())
            return out

    for n, model in (1000, Double.apply), (2000, torch.compile(lambda x: Double.apply(x), fullgraph=True)):
        x = ones(n).requires_grad_()
        model(x).backward(ones(n))
        assert x.grad.unique().tolist() == [2]
    assert (kernel.report.checked, len(kernel.cache)) == ("consensus", 2)

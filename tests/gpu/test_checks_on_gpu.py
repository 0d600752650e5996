"""The profiler's comparisons, with CUDA's own operators and allocator."""

import math

import pytest
import torch

import profiler
from autotune import autotune
from tests import emulation
from tests.support import InOrder, statuses, tune_blocks
from tests.test_autotune.runners.launching_functions import LaunchingFunctions

pytestmark = pytest.mark.gpu


def large_pair(kind):
    ref = torch.linspace(-3, 3, 4096, device="cuda").repeat(4096, 1)
    if kind == "masked":
        ref[:, 7], ref[:, 9] = -(2.0**30), -math.inf
        return ref.bfloat16(), ref
    return (ref + 1, ref) if kind == "wrong" else (ref.to(kind), ref.to(kind))


@pytest.mark.parametrize("kind", [torch.float16, torch.float64, torch.int32, "masked", "wrong"], ids=str)
def test_comparing_16_mi_elements_takes_few_operations_and_bounded_memory(kind):
    out, ref = large_pair(kind)
    torch.cuda.reset_peak_memory_stats()
    allocated, operations = torch.cuda.memory_allocated(), emulation.ACTIVE and emulation.operations()
    if kind == "wrong":
        with pytest.raises(profiler.Mismatch, match="16777216 of 16777216"):
            profiler.assert_close(out, ref)
    else:
        profiler.assert_close(out, ref)
    assert torch.cuda.max_memory_allocated() - allocated < 100 << 20
    if emulation.ACTIVE:  # Only it counts them.
        assert emulation.operations() - operations <= 150


# Not the quantised ones, which no plain tensor can have.
DTYPES = sorted(
    {value for name, value in vars(torch).items() if isinstance(value, torch.dtype) and name[0] != "q"}, key=str
)


def bytes_of(values, dtype):
    """Those values in that dtype, or as codes where torch cannot convert to it."""
    values = values > 10 if dtype == torch.bool else values
    try:
        return values.to(dtype).view(torch.uint8).cuda()
    except RuntimeError:
        return values.to(torch.uint8).repeat_interleave(dtype.itemsize).cuda()


@pytest.mark.filterwarnings("ignore:.*Complex.* support is experimental")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("style", ["written", "returned", "reference"])
def test_a_wrong_config_loses_in_every_dtype(dtype, style):
    counting = torch.arange(64)
    right, wrong = bytes_of(counting + 20, dtype), bytes_of(counting // 8 * 2 + 1, dtype)
    options = {"reference": lambda: right.view(dtype)} if style == "reference" else {}

    @autotune([{"BLOCK": size} for size in (1, 2, 3)], do_bench=InOrder(), **options)
    def fill(out, seed, BLOCK):
        answer = wrong if BLOCK == 3 else right
        if style == "returned":
            return answer.clone().view(dtype)
        out.view(torch.uint8).copy_(answer)

    memory = bytes_of(1 + 10 * (counting == 0), dtype)  # One value throughout would be a warm-up.
    fill(memory.view(dtype), 0)
    assert statuses(fill.report) == {1: "ok", 2: "ok", 3: "wrong"}
    assert fill.report.checked == ("reference" if options else "consensus")
    assert style == "returned" or torch.equal(memory, right)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.int64], ids=str)
def test_a_majority_whose_blocks_show_loses_once_the_inputs_are_reordered(dtype, mask_dtype):
    @autotune([{"BLOCK": size, "variant": at} for at, size in enumerate([256, 64, 64, 64])], do_bench=InOrder())
    def softmax(x, mask, BLOCK, variant):
        return torch.cat([block.softmax(1) for block in (x.float() * mask).split(BLOCK, 1)], 1)

    torch.manual_seed(0)
    x, mask = torch.randn(16, 200).to(dtype).cuda(), (torch.rand(16, 200) < 0.8).to(mask_dtype).cuda()
    assert statuses(softmax.tune(x, mask)) == {256: "ok", 64: "disputed"}


class TestFunctionsThatLaunchKernels(LaunchingFunctions):
    device = "cuda"


def test_integers_are_never_altered_and_copies_of_a_short_block_still_lose():
    ids, seen = torch.randint(99, (4, 1000), device="cuda"), []

    def row_sum(ids, BLOCK, num_warps):
        seen.append(ids)
        return ids[:, :BLOCK].sum(1)

    assert statuses(tune_blocks(row_sum, (1024, 256, 256, 256), ids)) == {1024: "ok", 256: "disputed"}
    assert all(each is ids for each in seen)

"""The profiler's comparisons, with CUDA's own operators and allocator."""

import math

import pytest
import torch

import profiler
from tests import emulation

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

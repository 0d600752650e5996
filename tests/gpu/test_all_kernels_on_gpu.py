"""Kernels with no autotuner, on `cuda` tensors."""

import time

import pytest
import torch
import triton
import triton.language as tl

from autotune import mode, patch_triton
from autotune.base import tally
from autotune.tuning import background

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def all_kernels(monkeypatch):
    monkeypatch.setattr(tally, "_kernels", {})
    with patch_triton(all_kernels=True):
        yield


def add_into(x, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(out + i, i < n) + tl.load(x + i, i < n), i < n)


def ones(n=256):
    return torch.ones(n, device="cuda")


@pytest.mark.parametrize("variable", ["", "AUTOTUNE_ISOLATE", "AUTOTUNE_EXACT"])
def test_data_is_changed_once_and_every_config_is_held_to_the_baseline(variable, monkeypatch):
    if variable:
        monkeypatch.setenv(variable, "1")
    kernel, x, out = triton.jit(add_into), torch.randn(256, device="cuda"), ones()
    kernel[(1,)](x, out, 256, BLOCK=256, num_warps=1)
    assert torch.equal(out, x + 1)
    assert (kernel.report.checked, [trial.status for trial in kernel.report.trials]) == ("baseline", ["ok"] * 3)


def test_background_tuning_changes_data_once_a_call_and_tries_nothing_in_a_capture(monkeypatch):
    monkeypatch.setattr(background, "_SHARE_OF_TIME", 1e9)
    background._turns.reset()
    kernel, x, out = triton.jit(add_into), torch.randn(256, device="cuda"), ones()
    expected, sources, deadline = ones(), [], time.monotonic() + 120
    with mode("background"):
        while "tuned" not in sources:
            kernel[(1,)](x, out, 256, BLOCK=256, num_warps=1)
            sources.append(kernel.report.source)
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                kernel[(1,)](x, out, 256, BLOCK=256, num_warps=1)
            graph.replay()
            assert torch.equal(out, expected.add_(x).add_(x)) and time.monotonic() < deadline
    assert sources[0] == "fallback" and kernel.report.checked == "baseline"
    assert [trial.status for trial in kernel.report.trials] == ["ok"] * 3


def test_a_first_launch_inside_a_capture_is_captured_as_written():
    kernel, x, out, graph = triton.jit(add_into), ones(), ones(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        binary = kernel[(1,)](x, out, 256, BLOCK=256, num_warps=2)
    graph.replay()
    assert (binary.metadata.num_warps, out.unique().tolist()) == (2, [2])


def test_a_write_through_a_table_of_pointers_happens_once():
    @triton.jit
    def increment(table):
        target = tl.load(table).to(tl.pointer_type(tl.float32))
        tl.store(target, tl.load(target) + 1)

    out = ones(1)
    increment[(1,)](torch.tensor([out.data_ptr()], device="cuda"))
    assert out.item() == 2 and "writes through addresses" in list(tally.summary())[-1]


def test_memory_that_torch_did_not_allocate_is_left_alone():
    out = ones()
    triton.jit(add_into)[(1,)](ones(), torch.from_dlpack(torch.utils.dlpack.to_dlpack(out)), 256, BLOCK=256)
    assert out.unique().tolist() == [2] and "other ranks" in list(tally.summary())[-1]


def test_outputs_that_there_is_no_room_to_copy_are_left_alone(leave_free):
    x, out = ones(), ones(4 << 20)
    leave_free(20)
    triton.jit(add_into)[(1,)](x, out, 256, BLOCK=256)
    assert out[0].item() == 2 and "no room" in list(tally.summary())[-1]

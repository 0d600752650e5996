import contextvars
import linecache

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from autotune import Space, TuningError, autotune
from tests.support import InOrder, blocks, statuses

SCALE = tl.constexpr(2)


@triton.jit
def scaled(x):
    return x * SCALE


@triton.jit
def double(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at, at < n)
    if BLOCK == 64:  # It forgets its mask.
        tl.store(out + at, scaled(values))
    elif BLOCK == 128:
        tl.store(out + at + (1 << 44), scaled(values))
    else:
        tl.store(out + at, scaled(values) + 0 * tl.sum(values), at < n)


CELL = """
import triton
import triton.language as tl
WIDTH = tl.constexpr(8)

@triton.jit
def one():
    return 1

@triton.heuristics({"EVEN": lambda arguments: arguments["BLOCK"] % 2 == 0})
@triton.jit
def fill(out, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    tl.static_assert(EVEN)
    tl.store(out + tl.arange(0, WIDTH), one())
"""


def from_a_notebook_cell():
    name, namespace = "<ipython-input-7-0a1b2c>", {"__name__": "__main__"}
    linecache.cache[name] = len(CELL), None, CELL.splitlines(keepends=True), name
    exec(compile(CELL, name, "exec"), namespace)
    return namespace["fill"]


def grid(meta):
    return (triton.cdiv(meta["n"], meta["BLOCK"]),)


@pytest.mark.interpreter
def test_stores_out_of_bounds_are_faults_and_leave_the_callers_memory_alone():
    kernel = autotune(blocks(16, 64, 128, 32), reference=lambda x: 2 * x, isolate=True, do_bench=InOrder())(double)
    x, out = torch.arange(40.0), torch.zeros(40)
    kernel[lambda meta: (triton.cdiv(40, meta["BLOCK"]),)](x, out, 40)
    assert statuses(kernel.report) == {16: "ok", 64: "fault", 128: "fault", 32: "ok"}
    assert torch.equal(out, 2 * torch.arange(40.0))


@pytest.mark.interpreter
def test_an_interpreted_kernel_from_a_notebook_cell_travels():
    kernel = autotune(Space(BLOCK=[1, 2, 4]), isolate=True, reference=lambda: torch.ones(8))(from_a_notebook_cell())
    kernel[(1,)](torch.zeros(8))
    assert statuses(kernel.report) == {1: "error", 2: "ok", 4: "ok"}


@pytest.mark.standin
def test_a_compiled_kernel_from_a_notebook_cell_travels(cuda):
    kernel = autotune(Space(BLOCK=[1, 2, 4]), isolate=True)(from_a_notebook_cell())
    kernel[(1,)](torch.zeros(8))
    assert (statuses(kernel.report), list(cuda.launches)) == ({1: "error", 2: "ok", 4: "ok"}, [1, 0])


@pytest.mark.standin
def test_a_sticky_error_is_a_fault_and_the_worker_is_on_the_callers_device(cuda, monkeypatch):
    def on_device_1(arguments, reset_only=False):
        api = triton.runtime.driver.active.api
        assert (api.current_device(), api.launches[0], api.loads[0]) == (1, 0, 0)

    monkeypatch.setenv("CUDA_STANDIN_FATAL_THREADS", "64")  # For workers: this process has read it already.
    cuda.set_device(1)
    kernel = autotune(Space(BLOCK=[32], num_warps=[1, 2, 4]), isolate=True, pre_hook=on_device_1)(double)
    kernel[grid](torch.ones(40), torch.ones(40), 40)
    assert statuses(kernel.report, "num_warps") == {1: "ok", 2: "fault", 4: "ok"}
    assert "illegal memory access" in kernel.report.trials[1].message and list(cuda.launches) == [0, 1]


@pytest.mark.standin
def test_a_write_to_an_input_that_the_kernel_only_reads_is_a_fault(cuda):
    def grid(meta):
        if meta["BLOCK"] == 16:
            meta["x"].numpy()[0] += 1
        return (3,)

    kernel = autotune(blocks(16, 32), isolate=True)(double)
    kernel[grid](torch.ones(40), torch.ones(40), 40)
    assert [trial.message for trial in kernel.report.trials] == ["wrote to x, which it should only read", ""]


@pytest.mark.standin
def test_descriptors_hooks_and_the_allocator_travel(cuda):
    @triton.jit
    def copy(source, out, BLOCK: tl.constexpr):
        target = tl.make_tensor_descriptor(out, [64, 64], [64, 1], [BLOCK, BLOCK])
        target.store([0, 0], source.load([0, 0]))

    def shape_it(arguments):
        arguments["source"].block_shape = [arguments["BLOCK"]] * 2

    def tune(allocator):
        triton.set_allocator(allocator)
        kernel = autotune(blocks(16, 32, pre_hook=shape_it), isolate=True, cache_results=False)(copy)
        return kernel.tune(TensorDescriptor.from_tensor(torch.ones(64, 64), [8, 8]), torch.ones(64, 64), grid=(1,))

    allocate = lambda size, alignment, stream: torch.empty(size, dtype=torch.int8)
    assert statuses(contextvars.copy_context().run(tune, allocate)) == {16: "ok", 32: "ok"}
    with pytest.raises(TuningError, match="ZeroDivisionError"):
        contextvars.copy_context().run(tune, lambda *request: 1 / 0)

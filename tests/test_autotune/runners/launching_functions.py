"""Tests of a tuned function that launches Triton kernels, for the interpreter and for a GPU."""

import types

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from autotune import autotune
from profiler import poison
from tests.support import InOrder, statuses


@triton.jit
def sum_rows(x, out, n, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(out + tl.program_id(0), tl.sum(tl.load(x + tl.program_id(0) * n + at, at < n, 0.0)))


@triton.jit
def sum_first_row(rows, out, BLOCK: tl.constexpr):
    tl.store(out, tl.sum(rows.load([0, 0])))


@triton.jit
def note_change(x, usual, flag):
    """Sets a flag only on other data than the caller's."""
    tl.store(flag, 1.0, tl.load(x) != usual)


@triton.jit
def note_change_through(x, usual, table):
    tl.store(tl.load(table).to(tl.pointer_type(tl.float32)), 1.0, tl.load(x) != usual)


@triton.jit
def note_change_after(x, usual, flag):
    tl.store(flag + 1, 1.0, tl.load(x) != usual)


def row_sums(x, BLOCK, variant, grid=(4,)):
    sum_rows[grid](x, out := x.new_empty(4), x.shape[1], BLOCK)
    return out


def tune(function, *arguments, **options):
    """The blocks that are too small are the majority, and the fastest."""
    configs = [{"BLOCK": size, "variant": at} for at, size in enumerate([128, 32, 32, 32])]
    kernel = autotune(configs, do_bench=InOrder(), **options)(function)
    (kernel() if options else kernel)(*arguments)
    return statuses(kernel.report)


class LaunchingFunctions:
    device: str

    @pytest.fixture
    def x(self):
        torch.manual_seed(0)
        return torch.randn(4, 100).to(self.device)

    def test_a_block_too_small_for_its_row_is_wrong_as_the_majority(self, x):
        assert tune(lambda x, BLOCK, variant: row_sums(x, BLOCK, variant), x) == {128: "ok", 32: "wrong"}

    def test_so_it_is_in_a_factorys_callable(self, x):
        found = tune(lambda BLOCK, variant: lambda x: row_sums(x, BLOCK, variant), x, factory=True)
        assert found == {128: "ok", 32: "wrong"}

    def test_so_it_is_through_a_descriptor(self, x):
        def total(x, out, BLOCK, variant):
            sum_first_row[(1,)](TensorDescriptor.from_tensor(x, [1, BLOCK]), out, BLOCK)

        assert tune(total, x, x.new_zeros(1)) == {128: "ok", 32: "wrong"}

    def test_so_it_is_where_the_output_already_holds_its_answer(self, x):
        def into(x, out, BLOCK, variant):
            sum_rows[(4,)](x, out, x.shape[1], BLOCK)

        into(x, out := x.new_zeros(4), 32, 0)
        assert tune(into, x, out) == {128: "ok", 32: "wrong"}
        torch.testing.assert_close(out, x.sum(1))

    @pytest.mark.parametrize("way", ["pointer", "table", "address", "past a view"])
    def test_what_a_kernel_writes_only_on_altered_inputs_does_not_stay(self, x, way):
        flags, usual = x.new_zeros(2), x[0, 0].item()
        kernel, target = {
            "pointer": (note_change, lambda: flags),
            "table": (note_change_through, lambda table=torch.tensor([flags.data_ptr()]).to(self.device): table),  # noqa: B008
            "address": (note_change_through, lambda: torch.tensor([flags.data_ptr()], device=self.device)),
            "past a view": (note_change_after, lambda: flags[:1]),
        }[way]

        def function(x, BLOCK, variant):
            kernel[(1,)](x, usual, target())
            return row_sums(x, BLOCK, variant)

        found = tune(function, x)
        assert not flags.any() and (found[32] == "wrong") == (way == "pointer")

    def test_no_kernel_finds_nan_in_an_argument_that_it_updates(self, x, monkeypatch):
        poisoned = []
        monkeypatch.setattr(poison, "poison", lambda tensor, where=None: poisoned.append(tensor.shape))

        def in_place(x, BLOCK, variant):
            sum_rows[(1,)](x, x, x.shape[1], BLOCK)

        assert tune(in_place, x) == {128: "ok", 32: "wrong"} and x.shape not in poisoned

    def test_what_a_grid_function_writes_is_undone(self, x):
        state = types.SimpleNamespace(launches=x.new_zeros(()))

        def grid(meta):
            state.launches += 1
            return (4,)

        tune(lambda x, BLOCK, variant: row_sums(x, BLOCK, variant, grid), x)
        assert state.launches == 1

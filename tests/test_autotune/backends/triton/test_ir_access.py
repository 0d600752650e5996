"""The walk of the TTIR misses no write, and finds the plain reads."""

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from autotune import autotune
from autotune.backends.triton.ir_access import Access, access_of
from tests.support import InOrder

pytestmark = [pytest.mark.standin, pytest.mark.usefixtures("cuda")]


@triton.jit
def plain(a, b, c, n):
    tl.store(c + tl.arange(0, 32), tl.load(a + n))


@triton.jit
def in_place(a, b, c, n):
    tl.store(a, tl.load(a) + tl.load(b))


@triton.jit
def atomic(a, b, c, n):
    tl.atomic_add(b + tl.load(a).to(tl.int32), 1.0)


@triton.jit
def advanced_in_a_loop(a, b, c, n):
    for _ in range(n):
        tl.store(c, tl.load(a) + tl.load(b))
        a, b, c = a + 1, b + 1, c + 1


@triton.jit
def swapped_in_a_loop(a, b, c, n):
    for _ in range(n):
        tl.store(b, tl.load(a) + tl.load(c))
        a, b = b, a


@triton.jit
def chosen_by_a_branch(a, b, c, n):
    if n > 3:
        tl.store(b, tl.load(a))
        target = b
    else:
        target = c
    tl.store(target + 1, 0.0)


@triton.jit
def walked_by_while(a, b, c, n):
    while tl.load(a) > 0:
        a, c = a + 1, c + 1
    tl.store(c, 1.0)


@triton.jit
def selected(a, b, c, n):
    tl.store(tl.where(tl.arange(0, 32) < n, b, c), tl.load(a))


@triton.jit
def reinterpreted(a, b, c, n):
    tl.store(c.to(tl.pointer_type(tl.int32)), n)


@triton.jit(noinline=True)
def store_elsewhere(pointer):
    tl.store(pointer, 1.0)


@triton.jit
def through_a_call(a, b, c, n):
    store_elsewhere(b + tl.load(a).to(tl.int32))


@triton.jit
def through_assembly(a, b, c, n):
    tl.inline_asm_elementwise("st.global.b32 [$1], 0; mov.b32 $0, 0;", "=r,l", [c], tl.int32, False, 1)


@triton.jit
def after_an_early_return(a, b, c, n):
    if n > 3:
        return
    tl.store(c, tl.load(a))


@triton.jit
def after_a_nested_return(a, b, c, n):
    if n > 1:
        a += tl.load(b).to(tl.int32)
        if n > 3:
            return
    tl.store(c, tl.load(a))


@triton.jit
def device_descriptors(a, b, c, n):
    source = tl.make_tensor_descriptor(a, [n, 32], [32, 1], [8, 32])
    tl.make_tensor_descriptor(c, [n, 32], [32, 1], [8, 32]).store([0, 0], source.load([0, 0]))


@triton.jit
def through_a_table(a, b, c, n):
    tl.store(tl.load(a).to(tl.int64).to(tl.pointer_type(tl.float32)), tl.load(b))


@pytest.mark.parametrize(
    ("kernel", "reads", "writes"),
    [
        (plain, "a", "c"),
        (in_place, "ab", "a"),
        (atomic, "ab", "b"),
        (advanced_in_a_loop, "ab", "c"),
        (swapped_in_a_loop, "abc", "ab"),
        (chosen_by_a_branch, "a", "bc"),
        (walked_by_while, "a", "c"),
        (selected, "a", "bc"),
        (reinterpreted, "", "c"),
        (through_a_call, "ab", "b"),
        (through_assembly, "c", "c"),
        (after_an_early_return, "a", "c"),
        (after_a_nested_return, "ab", "c"),
        (device_descriptors, "a", "c"),
    ],
)
def test_reads_and_writes_are_found(kernel, reads, writes):
    compiled = kernel.warmup(*[torch.float32] * 3, 5, grid=(1,))
    assert access_of(compiled) == Access(frozenset(reads), frozenset(writes))


def test_tuples_descriptors_and_constants_keep_their_names():
    @triton.jit
    def mixed(nothing, one, source, pair, target, unused):
        target.store([0, 0], source.load([0, 0]))
        tl.store(pair[1], one + pair[0])

    source, target = (TensorDescriptor.from_tensor(torch.ones(8, 32), [8, 32]) for _ in range(2))
    compiled = mixed.warmup(None, 1, source, (5, torch.ones(1)), target, torch.ones(1), grid=(1,))
    assert access_of(compiled) == Access(frozenset({"source"}), frozenset({"pair", "target"}))


def test_equal_ir_is_traced_once_and_other_ir_of_the_same_kernel_again():
    @triton.jit
    def one_of_two(a, b, FIRST: tl.constexpr):
        tl.store(a if FIRST else b, 1.0)

    builds = [one_of_two.warmup(torch.float32, torch.float32, first, num_warps=warps, grid=(1,))
              for first, warps in ((True, 1), (False, 1), (True, 2))]  # fmt: skip
    first, second, third = map(access_of, builds)
    assert (first.writes, second.writes) == ({"a"}, {"b"}) and third is first


def test_a_write_through_a_table_of_pointers_brings_one_warning(logged):
    assert access_of(through_a_table.warmup(*[torch.float32] * 3, 5, grid=(1,))).writes is None
    configs = [triton.Config({}, num_warps=warps) for warps in (1, 2)]
    autotune(configs, do_bench=InOrder())(through_a_table)[(1,)](*torch.ones(3, 1), 5)
    (warning,) = logged()
    assert "table of pointers" in warning

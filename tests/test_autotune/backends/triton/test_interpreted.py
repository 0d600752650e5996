"""Real results, from Triton's interpreter."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.errors import AutotunerError
from triton.tools.tensor_descriptor import TensorDescriptor

from autotune import Space, TuningError, autotune
from tests.support import InOrder, blocks, statuses

pytestmark = pytest.mark.interpreter


def over(n):
    return lambda meta: (triton.cdiv(n, meta["BLOCK"]),)


@triton.jit
def double(x, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    limit = n // 2 if BLOCK == 128 else 0 if BLOCK == 256 else n  # These two are wrong.
    tl.store(out + i, tl.load(x + i, i < n) * 2, i < limit)


def test_the_default_timer_works_and_its_times_are_filed_under_the_interpreter(cache):
    kernel, x, out = autotune(Space(BLOCK=[16, 64], num_warps=[4]), ["n"])(double), torch.randn(100), torch.empty(100)
    kernel[over(100)](x, out, 100)
    assert torch.equal(out, x * 2)
    assert kernel.report.checked == "consensus"
    (path,) = cache.rglob("*.json")
    assert json.loads(path.read_text())["device"].startswith("interpreter on ")


@pytest.mark.parametrize(
    "options", [{}, {"reference": lambda x: x * 2}, {"manual_check": lambda out, ref, x: torch.equal(out, x * 2)}]
)
@pytest.mark.parametrize("stale", [False, True])
def test_configs_that_write_half_or_nothing_are_wrong_though_fastest(options, stale):
    kernel, x = autotune(blocks(32, 64, 128, 256), ["n"], do_bench=InOrder(), **options)(double), torch.randn(100)
    kernel[over(100)](x, out := x * 2 * stale, 100)
    assert statuses(kernel.report) == {32: "ok", 64: "ok", 128: "wrong", 256: "wrong"}
    assert torch.equal(out, x * 2)


def test_with_no_survivor_the_error_is_tritons_too():
    kernel = autotune(blocks(128, 256), ["n"], reference=lambda x: x * 2)(double)
    with pytest.raises(AutotunerError, match="elements 50-99") as raised:
        kernel[over(100)](torch.randn(100), torch.zeros(100), 100)
    assert isinstance(raised.value, TuningError)


@pytest.mark.parametrize("options", [{}, {"reset_to_zero": ["out"]}, {"reference": lambda x, out: out + x.sum()}])
def test_atomic_adds_land_once_on_the_first_call_too(options):
    @autotune(blocks(256, 512, 1024), [], **options)
    @triton.jit
    def total(x, out, BLOCK: tl.constexpr):
        tl.atomic_add(out, tl.sum(tl.load(x + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))))

    for _ in range(2):
        total[over(1024)](torch.ones(1024), out := torch.full((1,), 5.0))
        assert out.item() == 1029
    assert set(statuses(total.report).values()) == {"ok"}


def test_in_place_work_is_done_once_from_any_number_of_threads():
    kernel = autotune(blocks(32, 64), ["n"], do_bench=InOrder())(double)

    def run(n):
        x = torch.ones(n)
        kernel[over(n)](x, x, n)
        return x.unique().tolist()

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(run, [100, 200] * 4)) == [[2]] * 8


@pytest.mark.parametrize("options", [{}, {"do_bench": lambda call, quantiles: [call(), call(), 1.0][-1]}])
def test_every_timed_run_of_a_persistent_kernel_does_the_full_work(options):
    work = []

    @autotune(blocks(32, 64, 128), [], post_hook=lambda args, exception: work.append(args["done"].item()), **options)
    @triton.jit
    def persistent(counter, done, out, n, BLOCK: tl.constexpr):
        count = 0
        tile = tl.atomic_add(counter, 1)
        while tile * BLOCK < n:
            tl.store(out + tile * BLOCK + tl.arange(0, BLOCK), 1.0)
            count += BLOCK
            tile = tl.atomic_add(counter, 1)
        tl.store(done, count)

    counter, done = torch.zeros(2, 1, dtype=torch.int32).unbind()
    persistent[(1,)](counter, done, torch.zeros(256), 256)
    assert len(work) > 6 and set(work) == {256}
    assert set(statuses(persistent.report).values()) == {"ok"}


@pytest.mark.parametrize(
    "options",
    [{}, {"reference": lambda x: x.float().sum(1), "outputs": ["out"]}, {"reference": lambda x: x.float().sum(1)}],
)
def test_split_k_in_fp16_with_scratch_and_a_zeroing_hook_is_accepted(options):
    zero = lambda args: args["out"].zero_()
    configs = [triton.Config({"BLOCK": size}, num_warps=warps, pre_hook=zero) for size in (64, 256) for warps in (4, 8)]

    @autotune(configs[1:], [], do_bench=InOrder(), **options)
    @triton.jit
    def split_sum(x, scratch, out, BLOCK: tl.constexpr):
        rows, split = tl.arange(0, 16), tl.program_id(0)
        part = tl.sum(tl.load(x + rows[:, None] * 1024 + split * BLOCK + tl.arange(0, BLOCK)[None, :]), 1)
        tl.store(scratch + rows * tl.num_programs(0) + split, part)
        tl.atomic_add(out + rows, part.to(tl.float16))

    x = torch.randn(16, 1024, generator=torch.Generator().manual_seed(0)).half()
    split_sum[over(1024)](x, torch.zeros(256).half(), out := torch.ones(16).half())
    assert [trial.status for trial in split_sum.report.trials] == ["ok"] * 3
    assert split_sum.report.checked != "none"
    torch.testing.assert_close(out.float(), x.float().sum(1), atol=0.3, rtol=0)


def test_random_numbers_drawn_by_block_are_accepted():
    @autotune(Space(BLOCK=[128], num_warps=[2, 4]) + Space(BLOCK=[256]), [], do_bench=InOrder())
    @triton.jit
    def noise(out, BLOCK: tl.constexpr):
        tl.store(out + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.rand(tl.program_id(0), tl.arange(0, BLOCK)))

    assert [trial.status for trial in noise.tune(torch.zeros(512), grid=over(512)).trials] == ["ok"] * 3


@pytest.mark.parametrize("above", [True, False])
def test_heuristics_work_above_and_below(above):
    @triton.jit
    def fill(out, n, BLOCK: tl.constexpr, ODD: tl.constexpr):
        i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + i, 1 + ODD, i < n)

    heuristics, tune = triton.heuristics({"ODD": lambda args: args["n"] % 2}), autotune(blocks(8, 16), [])
    kernel = heuristics(tune(fill)) if above else tune(heuristics(fill))
    for n in 10, 11, 10:
        kernel[over(n)](out := torch.zeros(n), n)
        assert out.tolist() == [1 + n % 2] * n
    assert (kernel.fn if above else kernel).report.checked == "consensus"


def test_the_memory_behind_descriptors_is_restored_and_checked():
    def shape(args):
        args["x"].block_shape = [args["BLOCK"]]

    @autotune(blocks(16, 32, pre_hook=shape), [], reference=lambda x: x.base + 1)
    @triton.jit
    def bump(x, BLOCK: tl.constexpr):
        x.store([tl.program_id(0) * BLOCK], x.load([tl.program_id(0) * BLOCK]) + 1)

    descriptor = TensorDescriptor.from_tensor(torch.ones(64), [1])
    assert bump.tune(descriptor, grid=over(64)).checked == "reference"
    assert descriptor.block_shape == [1]
    bump[over(64)](descriptor)
    assert descriptor.base.tolist() == [2] * 64

"""`patch_triton(all_kernels=True)` on the stand-in driver: what is compiled and launched, and what is left alone."""

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from autotune import TuningError, autotune, mode, patch_triton
from autotune.base import tally
from autotune.cli import main
from autotune.tuning.policy import Policy, as_default
from tests import standin
from tests.support import blocks

pytestmark = pytest.mark.standin
STOCK_RUN = JITFunction.run


def most_threads(call, quantiles):
    call()
    return [1024 / standin.install().last.threads] * 3


def timed_by(timer, name="tune"):
    """The stand-in computes nothing, so these tests have no check."""
    return as_default(Policy(name, {"do_bench": timer, "check": False}))


@pytest.fixture(autouse=True)
def all_kernels(cuda, monkeypatch):
    monkeypatch.setattr(tally, "_kernels", {})
    with patch_triton(all_kernels=True), timed_by(most_threads):
        yield


def scale(x, n, BLOCK: tl.constexpr, SQUARE: tl.constexpr = False):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + i, i < n)
    tl.store(x + i, value * (value if SQUARE else 2), i < n)


def warps_launched(kernel, n=1000, **keywords):
    for _ in range(2):
        kernel[(1,)](torch.ones(n), n, 1024, **keywords)
    return standin.install().last.threads // 32


def tried(kernel, name):
    return sorted({trial.config[name] for trial in kernel.report.trials})


def test_the_warps_near_the_call_sites_are_tried_and_the_winner_is_launched(cuda):
    kernel = triton.jit(scale)
    assert (warps_launched(kernel, num_warps=2), tried(kernel, "num_warps")) == (8, [1, 2, 4, 8])
    assert (warps_launched(kernel), tried(kernel, "num_warps")) == (16, [1, 2, 4, 8, 16])
    assert not hasattr(kernel, "best_config")


def test_a_warm_launch_passes_what_tritons_would(cuda):
    kernel, x = triton.jit(scale), torch.ones(1000)
    for _ in range(2):
        binary = kernel[(3, 2)](x, n=1000, BLOCK=1024)
    ours = cuda.last
    assert STOCK_RUN(kernel, x, n=1000, BLOCK=1024, num_warps=16, num_stages=3, grid=(3, 2), warmup=False) is binary
    assert cuda.last == ours


@pytest.mark.parametrize(("ms", "warps"), [(98, 4), (97, 8)])
def test_the_call_sites_config_stays_unless_another_is_three_percent_faster(ms, warps):
    with timed_by(lambda call, quantiles: [ms if most_threads(call, quantiles)[0] == 4 else 100] * 3):
        assert warps_launched(triton.jit(scale)) == warps


def test_sizes_share_a_winner_by_powers_of_two_and_flags_do_not(cache):
    kernel = triton.jit(scale)
    assert {warps_launched(kernel, n) for n in range(500, 600)} == {16}
    assert len(list(cache.rglob("*.json"))) == 2
    warps_launched(kernel, SQUARE=True)
    assert len(list(cache.rglob("*.json"))) == 3


def test_stages_are_tried_for_a_kernel_with_a_dot():
    @triton.jit
    def square(x, n, BLOCK: tl.constexpr):
        tile, total = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16), tl.zeros((16, 16), tl.float32)
        for step in range(n):
            total += tl.dot(tl.load(x + tile + step), tl.load(x + tile))
        tl.store(x + tile, total)

    warps_launched(square, num_warps=1, num_stages=5)
    assert (tried(square, "num_warps"), tried(square, "num_stages")) == ([1, 2], [1, 2, 3, 4, 5])


def test_an_option_that_the_kernel_reads_is_not_varied():
    @triton.jit
    def counted(x, n, BLOCK: tl.constexpr, num_warps: tl.constexpr):
        tl.store(x, num_warps)

    assert warps_launched(counted, num_warps=2) == 2


def test_winners_are_exported_and_served_under_strict(tmp_path, cache, monkeypatch):
    warps_launched(triton.jit(scale))
    assert main(["export", str(tmp_path / "tuned.csv")]) == 0
    monkeypatch.setenv("AUTOTUNE_CACHE_DIR", str(tmp_path / "empty"))
    monkeypatch.setenv("AUTOTUNE_CONFIGS", str(tmp_path / "tuned.csv"))
    with timed_by(most_threads, "strict"):
        assert warps_launched(triton.jit(scale), n=900) == 16
        with pytest.raises(TuningError, match="no stored winner"):
            warps_launched(triton.jit(scale), n=100)


def test_cached_borrows_a_winner_across_sizes_only_and_off_launches_the_call_sites_config():
    warps_launched(kernel := triton.jit(scale))
    with timed_by(most_threads, "cached"):
        assert warps_launched(kernel, n=100) == 16
        assert (warps_launched(kernel, SQUARE=True), warps_launched(kernel, num_warps=8)) == (4, 8)
    with mode("off"):
        assert warps_launched(kernel, num_warps=2) == 2


def test_the_trials_of_a_tuned_kernel_are_not_tuned_again(cache):
    kernel = autotune(blocks(16, 32, num_warps=2), key=["n"])(triton.jit(scale))
    kernel[(1,)](torch.ones(8), 8)
    assert standin.install().last.threads == 64 and len(list(cache.rglob("*.json"))) == 1


def test_a_patch_inside_does_not_end_the_one_outside():
    kernel = triton.jit(scale)
    with patch_triton():
        pass
    assert warps_launched(kernel) == 16


def through_a_table(x, n, BLOCK: tl.constexpr):
    tl.store(tl.load(x.to(tl.pointer_type(tl.int64))).to(tl.pointer_type(tl.float32)), 1.0)


def signalling(x, n, BLOCK: tl.constexpr):
    tl.atomic_add(x, 1.0, scope="sys")


def in_assembly(x, n, BLOCK: tl.constexpr):
    tl.inline_asm_elementwise("fence.sc.sys; mov.u32 $0, 0;", "=r", [], tl.int32, is_pure=False, pack=1)


def waiting(x, n, BLOCK: tl.constexpr):
    while tl.load(x, volatile=True) < n:
        pass


def printing(x, n, BLOCK: tl.constexpr):
    tl.device_print("x", tl.load(x))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (through_a_table, "writes through addresses"),
        (signalling, "other ranks"),
        (in_assembly, "other ranks"),
        (waiting, "wait for each other"),
        (printing, "prints"),
    ],
)
@pytest.mark.parametrize("name", ["tune", "strict"])
def test_what_is_not_safe_to_repeat_is_launched_once_as_written(function, reason, name, cuda, logged):
    with timed_by(most_threads, name):
        assert (warps_launched(triton.jit(function)), sum(cuda.launches)) == (4, 2)
    assert reason in list(tally.summary())[-1] and logged() == []


@pytest.mark.parametrize(("offset", "warps"), [(999, 16), (-1, 16), (1000, 4), (-128, 4)])
def test_a_store_at_an_offset_from_a_table_is_left_alone_if_that_lies_outside_the_output(offset, warps, cuda):
    @triton.jit
    def scatter(out, offsets, seeds):
        tl.store(out + tl.load(offsets) + tl.arange(0, 1), tl.load(seeds))

    scatter[(1,)](torch.ones(1000), torch.tensor([0, offset]), torch.tensor([1 << 50]))
    assert cuda.last.threads == 32 * warps


def test_an_option_of_none_is_the_default():
    assert warps_launched(triton.jit(scale), num_warps=None) == 16


def test_an_atomic_within_the_device_is_no_hazard():
    @triton.jit
    def counting(x, n, BLOCK: tl.constexpr):
        tl.atomic_add(x + tl.arange(0, BLOCK), 1.0)

    assert warps_launched(counting) == 16


def test_gluon_and_inductors_kernels_are_left_alone(cuda):
    from triton.experimental import gluon
    from triton.experimental.gluon import language as gl

    @gluon.jit
    def fixed(x, n, BLOCK: gl.constexpr):
        gl.store(x + gl.arange(0, BLOCK, layout=gl.BlockedLayout([1], [32], [4], [0])), 1.0)

    def generated(x, n, BLOCK: tl.constexpr):
        tl.store(x, 1.0)

    generated.__module__ = "torch._inductor.runtime.compile_tasks.c2k"
    assert (warps_launched(fixed), warps_launched(triton.jit(generated)), sum(cuda.launches)) == (4, 4, 4)
    assert ["Gluon" in line or "Inductor" in line for line in tally.summary()] == [False, True, True]


def test_the_launches_of_another_tuner_are_left_alone(cuda):
    class OwnTuner(Autotuner):
        def run(self, *args, **kwargs):
            return self.fn.run(*args, **kwargs, num_warps=2)

    jit = triton.jit(scale)
    assert (warps_launched(OwnTuner(jit, jit.arg_names, None, [], None, None)), sum(cuda.launches)) == (2, 2)
    assert "OwnTuner" in list(tally.summary())[-1]


def test_a_call_that_fails_raises_tritons_own_error_and_the_next_is_still_tuned(logged):
    @triton.jit
    def large(x, n, BLOCK: tl.constexpr):
        tl.store(x + tl.arange(0, BLOCK), 1.0)

    with pytest.raises(triton.CompilationError):
        large[(1,)](torch.ones(8), 8, 7)
    with pytest.raises(TypeError, match="missing"):
        large[(1,)](torch.ones(8))
    assert warps_launched(large) == 16 and logged() == []


def test_a_tuning_that_fails_does_not_fail_the_launch(logged):
    def broken(call, quantiles):
        raise RuntimeError("no clock")

    with timed_by(broken):
        assert warps_launched(triton.jit(scale)) == 4
    (warning,) = logged()
    assert "scale runs untuned" in warning

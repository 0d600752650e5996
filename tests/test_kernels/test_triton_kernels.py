import dataclasses
import functools
import itertools

import pytest
import torch

import profiler
from autotune import autotune
from autotune_kernels import conv2d, demos, fused_moe, gemm, rmsnorm, scaled_gemm, tiles
from tests.test_kernels.cases import CASES, random_tensors


@pytest.fixture
def timed_once(monkeypatch):
    """The interpreter is slow, and its times mean nothing."""
    from autotune.runners import in_process, timers

    once = lambda options, device, **_: timers.timer_for(
        dataclasses.replace(options, do_bench=lambda *a, **k: 1.0), device
    )
    monkeypatch.setattr(in_process, "timer_for", once)


@pytest.mark.interpreter
# Each kernel has two cases or more, and so gets both dtypes. The interpreter's bfloat16 tl.dot is wrong.
@pytest.mark.parametrize(("name", "dtype"), list(zip(CASES, itertools.cycle([torch.float16, torch.float32]))))
def test_every_allowed_config_is_right_on_awkward_shapes(name, dtype, timed_once):
    kernel, case = CASES[name]
    out, expected = case(random_tensors(dtype))
    profiler.assert_close(out, expected)
    assert (out.dtype, kernel.report.checked) == (dtype, "reference")
    assert {trial.status for trial in kernel.report.trials} == {"ok"}


@pytest.mark.interpreter
@pytest.mark.parametrize("wide", [False, True])
def test_gemm_covers_a_last_group_that_is_short(wide):
    rand = random_tensors(torch.float32)
    a, b, c = rand(16 * 5 + 1, 20), rand(20, 40), rand(16 * 5 + 1, 40)
    grid, arguments = gemm.launch_arguments(a, b, c)
    gemm.gemm_kernel.fn[grid](*arguments[:-1], wide, BLOCK_M=16, BLOCK_N=16, BLOCK_K=16, GROUP_M=4)
    profiler.assert_close(c, a @ b)


@pytest.mark.interpreter
@pytest.mark.parametrize("wide", [False, True])
def test_a_batch_covers_the_short_last_group_of_each_matrix(wide):
    rand = random_tensors(torch.float32)
    a, b, c = rand(2, 16 * 5 + 1, 20), rand(2, 20, 24), rand(2, 16 * 5 + 1, 24)
    grid, arguments = tiles.batch_arguments(a, b, c)
    gemm.batched_gemm_kernel.fn[grid](a, b, c, *arguments[:-1], wide, BLOCK_M=16, BLOCK_N=16, BLOCK_K=16, GROUP_M=4)
    profiler.assert_close(c, a @ b)


@pytest.mark.interpreter
def test_the_gpu_demo_compares_like_with_like(timed_once):
    with demos.on_gpu(size=24, device="cpu") as demo:
        report = demo.run()
        expected = demo.peer().clone()
        (out := demo.peer()).zero_()
        demo.pinned_to(report.best)()
    profiler.assert_close(out, expected)


@pytest.mark.standin
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])  # float16 takes the path of bfloat16.
@pytest.mark.parametrize("name", ["gemm", "rmsnorm", "conv2d", "moe"])
def test_it_compiles_for_sm_90_with_no_problems(name, dtype, cuda, monkeypatch):
    ones = functools.partial(torch.ones, dtype=dtype)
    module, attribute, call = {
        "gemm": (gemm, "gemm_kernel", lambda: gemm.gemm(ones(256, 256), ones(256, 256))),
        "rmsnorm": (rmsnorm, "rmsnorm_kernel", lambda: rmsnorm.rmsnorm(ones(8, 512), ones(512))),
        "conv2d": (conv2d, "conv2d_kernel", lambda: conv2d.conv2d(ones(1, 32, 8, 8), ones(32, 32, 3, 3), padding=1)),
        "moe": (
            fused_moe,
            "grouped_gemm_kernel",
            lambda: fused_moe.fused_moe(ones(8, 64), ones(4, 64, 64), ones(4, 64, 32), ones(8, 4), 2),
        ),
    }[name]
    # The stand-in computes nothing, so the kernel's own check would reject every config.
    unchecked = autotune([next(iter(module.SPACE))])(getattr(module, attribute).fn)
    monkeypatch.setattr(module, attribute, unchecked)
    call()
    facts = profiler.inspect(unchecked, validate=True)
    assert (".target sm_90a" in facts["ir"]["ptx"], facts["problems"]) == (True, [])


ones = torch.ones
int8s = functools.partial(torch.ones, dtype=torch.int8)


@pytest.mark.standin
@pytest.mark.parametrize(("dtype", "summed"), [(torch.int8, "s32.s8.s8"), (torch.float8_e4m3fn, "f32.e4m3.e4m3")])
def test_the_scaled_gemm_uses_8_bit_tensor_cores_on_sm_90(dtype, summed, cuda, monkeypatch):
    unchecked = autotune([list(scaled_gemm.SPACE)[-1]])(scaled_gemm.scaled_gemm_kernel.fn)
    monkeypatch.setattr(scaled_gemm, "scaled_gemm_kernel", unchecked)
    scaled_gemm.scaled_gemm(ones(256, 256).to(dtype), ones(256, 256).to(dtype).T, ones(256), ones(256))
    assert summed in profiler.inspect(unchecked)["ir"]["ptx"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gemm.gemm(ones(2, 3), ones(2, 3)), "cannot multiply"),
        (lambda: gemm.gemm(ones(2, 2), ones(2, 2).half()), "b is torch.float16"),
        (lambda: gemm.gemm(ones(2, 2).double(), ones(2, 2).double()), "supported"),
        (lambda: gemm.gemm(ones(2, 2), ones(2, 2), ones(3, 2)), "out has shape"),
        (lambda: gemm.batched_gemm(ones(2, 2), ones(2, 2)), "expected .B, M, K. by"),
        (lambda: gemm.batched_gemm(ones(2, 2, 2), ones(3, 2, 2)), "cannot multiply"),
        (lambda: gemm.batched_gemm(ones(2, 2, 2), ones(2, 2, 2), ones(2, 2)), "out has shape"),
        (lambda: scaled_gemm.scaled_gemm(ones(2, 2), ones(2, 2), ones(2), ones(2)), "supported: torch.int8"),
        (lambda: scaled_gemm.scaled_gemm(int8s(2, 2), int8s(2, 2), ones(1, 2), ones(2)), "a_scale has shape"),
        (lambda: scaled_gemm.scaled_gemm(int8s(2, 2), int8s(2, 2), ones(2), ones(2, device="meta")), "b_scale is on"),
        (lambda: scaled_gemm.scaled_gemm(int8s(2, 2), int8s(2, 2), ones(2), ones(2), torch.int8), "out_dtype is"),
        (lambda: scaled_gemm.scaled_gemm(int8s(1, 2**17), int8s(2**17, 1), ones(1), ones(1)), "overflow int32"),
        (lambda: rmsnorm.rmsnorm(ones(2, 3), ones(2)), "weight has shape"),
        (lambda: conv2d.conv2d(ones(1, 2, 3, 3), ones(1, 3, 1, 1)), "weight .F, C, R, S."),
        (lambda: conv2d.conv2d(ones(1, 1, 3, 3), ones(1, 1, 3, 3), dilation=2), "larger than the padded image"),
        (lambda: conv2d.conv2d(ones(1, 1, 3, 3), ones(1, 1, 1, 1), stride=0), "stride is"),
        (lambda: fused_moe.fused_moe(ones(1, 4), ones(2, 4, 4), ones(2, 4, 4), ones(1, 2), 1), "w1 has shape"),
        (lambda: fused_moe.fused_moe(ones(1, 4), ones(2, 8, 4), ones(2, 4, 4), ones(1, 2), 3), "top_k"),
    ],
)
def test_bad_operands_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_empty_operands_launch_nothing():
    assert gemm.gemm(ones(2, 0), ones(0, 3)).tolist() == [[0] * 3] * 2
    assert gemm.batched_gemm(ones(2, 1, 0), ones(2, 0, 1)).tolist() == [[[0]]] * 2
    assert scaled_gemm.scaled_gemm(int8s(1, 0), int8s(0, 2), ones(1), ones(2)).tolist() == [[0, 0]]
    assert rmsnorm.rmsnorm(ones(0, 3), ones(3)).shape == (0, 3)
    assert conv2d.conv2d(ones(0, 1, 3, 3), ones(2, 1, 2, 2)).shape == (0, 2, 2, 2)
    assert fused_moe.fused_moe(ones(0, 4), ones(2, 8, 4), ones(2, 4, 4), ones(0, 2), 1).shape == (0, 4)

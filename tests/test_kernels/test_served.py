"""After `autotune run`, each documented way to call a bundled kernel is served under `strict`."""

import functools

import pytest
import torch

import profiler
from autotune import TuningError, mode
from autotune.cli import main
from autotune_kernels import conv2d, fused_moe, gemm, rmsnorm, scaled_gemm
from autotune_kernels.cpu_gemm import cpu_gemm
from tests.test_autotune.batch.running import rows_in
from tests.test_kernels.test_ops import TRITON_OPS, tuned

half = functools.partial(torch.randn, dtype=torch.float16)
int8s = functools.partial(torch.ones, dtype=torch.int8)


def forms_of_gemm():
    a, b = half(3, 7), half(5, 7).T
    gemm.gemm(a, b), gemm.gemm(a, b, half(3, 5)), gemm.gemm(half(4, 9)[:, :7], b, out=half(5, 4).T)
    gemm.batched_gemm(a[None], b[None])


def forms_of_batched_gemm():
    b = half(7, 5).expand(4, 7, 5)
    gemm.batched_gemm(half(3, 7, 3).mT, b[:3]), gemm.batched_gemm(half(4, 7, 4).mT, b, out=half(4, 4, 5))


def forms_of_scaled_gemm():
    a, b = int8s(3, 7), int8s(5, 7).T
    scaled_gemm.scaled_gemm(a, b, torch.ones(3, 1), torch.ones(1, 5))
    scaled_gemm.scaled_gemm(a[None], b[None], half(1, 3), half(1, 5), out_dtype=torch.bfloat16)


def forms_of_rmsnorm():
    rmsnorm.rmsnorm(torch.randn(3, 10), torch.randn(10)), rmsnorm.rmsnorm(torch.randn(2, 2, 10), torch.randn(10), eps=1)


def forms_of_conv2d():
    x, weight = (half(*size).to(memory_format=torch.channels_last) for size in [(1, 2, 5, 5), (3, 2, 3, 3)])
    conv2d.conv2d(x, weight, 2, 1), conv2d.conv2d(x, weight, stride=(2, 2), padding=(1, 1), dilation=1)


def forms_of_fused_moe():
    x, w1, w2 = half(3, 8), half(2, 8, 8), half(2, 8, 4)
    fused_moe.fused_moe(x, w1, w2, half(3, 2), 2), fused_moe.fused_moe(x, w1, w2, torch.randn(3, 2), 2, False)


FORMS = {
    "gemm": (gemm.gemm_kernel, forms_of_gemm),
    "gemm, batched": (gemm.batched_gemm_kernel, forms_of_batched_gemm),
    "scaled_gemm": (scaled_gemm.scaled_gemm_kernel, forms_of_scaled_gemm),
    "rmsnorm": (rmsnorm.rmsnorm_kernel, forms_of_rmsnorm),
    "conv2d": (conv2d.conv2d_kernel, forms_of_conv2d),
    "fused_moe": (fused_moe.grouped_gemm_kernel, forms_of_fused_moe),
}


@pytest.mark.interpreter
@pytest.mark.parametrize("name", FORMS)
def test_every_form_of_a_triton_kernel_is_served(name, tmp_path, monkeypatch):
    kernel, call = FORMS[name]
    tuned(name.partition(",")[0], TRITON_OPS[name][0], tmp_path)
    assert main(["export", str(tmp_path / "tuned.csv")]) == 0
    monkeypatch.setenv("AUTOTUNE_CONFIGS", str(tmp_path / "tuned.csv"))
    kernel.cache.clear()
    with mode("strict"):
        call()
    assert kernel.report.source == "cache"


def test_every_form_of_cpu_gemm_is_served_by_one_row(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "shapes.csv").write_text("M,N,K\n3,5,7\n")
    assert main(["run", "cpu_gemm", "-i", "shapes.csv", "-o", "tuned.csv", "--budget", "2"]) == 0
    [row] = rows_in("tuned.csv")
    a, b, c = torch.randn(3, 7), torch.randn(7, 5), torch.empty(3, 5)
    forms = [((a, b), {}), ((a, b, c), {}), ((a, b, None), {}), ((a, b), {"c": c}), ((), {"b": b, "a": a})]
    from_file = {"AUTOTUNE_CACHE_DIR": "empty", "AUTOTUNE_CONFIGS": "tuned.csv"}
    for name, variables in ("strict", {}), ("strict", from_file), ("tune", from_file):
        for variable, value in variables.items():
            monkeypatch.setenv(variable, str(tmp_path / value))
        cpu_gemm.cache.clear()
        for args, kwargs in forms:
            with mode(name):
                profiler.assert_close(cpu_gemm(3, 5, 7)(*args, **kwargs), a @ b)
            assert cpu_gemm.report.source == "cache"
            assert all(row[parameter] == str(value) for parameter, value in cpu_gemm.report.best.items())
    with mode("strict"), pytest.raises(TuningError, match="no stored winner"):
        cpu_gemm(2, 5, 7)(a[:2], b)

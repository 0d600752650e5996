"""The kernels of `autotune_kernels`, over a few configs each."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor
from triton import cdiv

from autotune_kernels.conv2d import conv2d_kernel
from autotune_kernels.cpu_gemm import cpu_gemm
from autotune_kernels.fused_moe import grouped_gemm_kernel
from autotune_kernels.gemm import gemm_kernel
from autotune_kernels.rmsnorm import rmsnorm_kernel
from benchmarks.trust.case import Arguments, Subject, configs, garbage


def _gemm_arguments() -> Arguments:
    M, N, K = 40, 56, 72
    a, b, c = torch.randn(M, K).half(), torch.randn(N, K).half().T, garbage(M, N, dtype=torch.float16)
    strides = {"stride_am": K, "stride_ak": 1, "stride_bk": 1, "stride_bn": K, "stride_cm": N, "stride_cn": 1}
    return dict(a=a, b=b, c=c, M=M, N=N, K=K, **strides, A_ROW_MAJOR=True, B_ROW_MAJOR=False, WIDE=False)


def _rmsnorm_arguments() -> Arguments:
    x, weight = torch.randn(4, 300).bfloat16(), (1 + torch.randn(300) / 10).bfloat16()
    return {
        "x": x,
        "weight": weight,
        "out": garbage(4, 300, dtype=torch.bfloat16),
        "M": 4,
        "N": 300,
        "stride": 300,
        "eps": 1e-6,
    }


def _conv2d_arguments() -> Arguments:
    x, weight, out = torch.randn(1, 20, 6, 6), torch.randn(24, 20, 2, 2), torch.zeros(1, 24, 7, 7)
    names = "x_n x_c x_h x_w w_f w_c w_h w_w out_n out_f out_h out_w"
    strides = dict(zip(names.split(), x.stride() + weight.stride() + out.stride(), strict=True))
    sizes = {"pixels": 49, "filters": 24, "channels": 20, "height": 6, "width": 6, "out_height": 7, "out_width": 7}
    steps = {"TAPS": (2, 2), "STRIDE": (1, 1), "PADDING": (1, 1), "DILATION": (1, 1), "CHANNELS_LAST": False}
    return dict(x=x, weight=weight, out=out, **sizes, **strides, **steps)


def _moe_arguments() -> Arguments:
    tokens, N, K, experts = 10, 24, 48, 3
    by_expert, order = torch.rand(tokens, experts).topk(2).indices.flatten().sort()
    ends = torch.searchsorted(by_expert, torch.arange(experts), right=True, out_int32=True)
    x, w, out = torch.randn(tokens, K), torch.randn(experts, 2 * N, K) * K**-0.5, garbage(2 * tokens, N)
    sizes = {"tokens": tokens, "N": N, "K": K, "EXPERTS": experts, "TOP_K": 2, "PADDED_EXPERTS": 4}
    return dict(x=x, w=w, out=out, order=order, ends=ends, scale=None, **sizes)


def _moe(x: Tensor, w: Tensor, order: Tensor, ends: Tensor, TOP_K: int) -> Tensor:
    expert = torch.searchsorted(ends, order.argsort(), right=True)
    gate, up = torch.einsum("sk,snk->sn", x.repeat_interleave(TOP_K, 0), w[expert]).chunk(2, 1)
    return F.silu(gate) * up


GEMM = Subject(
    "our-gemm",
    gemm_kernel.fn,
    _gemm_arguments,
    ("c",),
    grid=lambda M, N, BLOCK_M, BLOCK_N: (cdiv(M, BLOCK_M) * cdiv(N, BLOCK_N),),
    expected=lambda a, b: a @ b,
)
RMSNORM = Subject(
    "our-rmsnorm",
    rmsnorm_kernel.fn,
    _rmsnorm_arguments,
    ("out",),
    grid=lambda M, ROWS: (cdiv(M, ROWS),),
    expected=lambda x, weight, eps: F.rms_norm(x, weight.shape, weight, eps),
)
CONV2D = Subject(
    "our-conv2d",
    conv2d_kernel.fn,
    _conv2d_arguments,
    ("out",),
    grid=lambda pixels, filters, BLOCK_M, BLOCK_N: (cdiv(pixels, BLOCK_M), cdiv(filters, BLOCK_N)),
    expected=lambda x, weight: F.conv2d(x, weight, padding=1),
)
MOE = Subject(
    "our-fused-moe",
    grouped_gemm_kernel.fn,
    _moe_arguments,
    ("out",),
    grid=lambda tokens, TOP_K, EXPERTS, N, BLOCK_M, BLOCK_N: (
        (tokens * TOP_K // BLOCK_M + EXPERTS) * cdiv(N, BLOCK_N),
    ),
    expected=_moe,
)
CPU_GEMM = Subject(
    "our-cpu-gemm",
    cpu_gemm.fn,
    lambda: {"a": torch.randn(50, 300), "b": torch.randn(300, 70), "c": garbage(50, 70)},
    ("c",),
    expected=lambda a, b: a @ b,
    factory=(50, 70, 300),
)

_TILE = "BLOCK_M BLOCK_N BLOCK_K"
CASES = [
    GEMM.honest(configs(f"{_TILE} GROUP_M", (32, 64, 32, 8), (64, 64, 32, 8), (32, 64, 64, 8), (64, 128, 64, 8))),
    RMSNORM.honest(configs("ROWS BLOCK", (2, 256), (4, 128), (1, 512), (4, 512), (4, 1024))),
    CONV2D.honest(configs(_TILE, (64, 32, 16), (64, 32, 32), (32, 32, 32), (128, 64, 32))),
    MOE.honest(configs(_TILE, (16, 32, 64), (32, 32, 32), (32, 64, 64), (64, 32, 128))),
    CPU_GEMM.honest(configs("MR NV KC NC", (4, 1, 256, 256), (6, 2, 256, 256), (8, 2, 512, 256), (4, 3, 512, 256))),
]

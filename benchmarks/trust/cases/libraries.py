"""Kernels of fla and Liger, as installed. Their bugs are configs that the kernel was not written for."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
import triton
from fla.modules.norm.l2norm import l2norm_fwd_kernel
from fla.ops.utils.cumsum import chunk_global_cumsum_scalar_kernel
from fla.ops.utils.logsumexp import logsumexp_fwd_kernel
from liger_kernel.ops.kl_div import _kldiv_kernel_forward
from liger_kernel.ops.swiglu import _swiglu_backward_kernel
from torch import Tensor
from triton import cdiv

from benchmarks.trust import kinds
from benchmarks.trust.case import Arguments, Subject, configs, garbage


def untuned(kernel: Any) -> Any:
    """The `triton.jit` function under a library's own autotuner and heuristics."""
    while isinstance(kernel, (triton.runtime.Autotuner, triton.runtime.Heuristics)):
        kernel = kernel.fn
    return kernel


def _l2norm(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    rstd = (x.square().sum(1) + eps).rsqrt()
    return x * rstd[:, None], rstd


def _cumsum_arguments() -> Arguments:
    flags = {"REVERSE": False, "HAS_SCALE": False, "IS_VARLEN": False}
    gates = F.logsigmoid(torch.randn(1, 150, 2))
    return dict(s=gates, o=garbage(1, 150, 2), scale=None, cu_seqlens=None, T=150, B=1, H=2, **flags)


def _swiglu_arguments() -> Arguments:
    dc, a, b = torch.randn(3, 4, 176).unbind()
    return {
        "dc_ptr": dc.clone(),
        "a_ptr": a.clone(),
        "b_ptr": b.clone(),
        "stride": 176,
        "gate_multiplier": 1,  # The kernel calls `.to` on it, which the interpreter allows only for an int.
        "n_cols": 176,
    }


def _swiglu_gradients(dc_ptr: Tensor, a_ptr: Tensor, b_ptr: Tensor) -> tuple[Tensor, Tensor]:
    sigmoid = a_ptr.sigmoid()
    return dc_ptr * b_ptr * sigmoid * (1 + a_ptr * (1 - sigmoid)), dc_ptr * F.silu(a_ptr)


def _kl_arguments() -> Arguments:
    y, target = torch.randn(3, 500).log_softmax(1), torch.randn(3, 500).log_softmax(1)
    tensors = {
        "y_ptr": y,
        "y_stride": 500,
        "gt_ptr": target,
        "gt_stride": 500,
        "loss_ptr": torch.zeros(3),
        "loss_stride": 1,
    }
    return dict(**tensors, n_cols=500, eps=0, reduction=3, log_target=True)


L2NORM = Subject(
    "fla-l2norm",
    untuned(l2norm_fwd_kernel),
    lambda: {"x": torch.randn(40, 96), "y": garbage(40, 96), "rstd": garbage(40), "eps": 1e-6, "T": 40, "D": 96},
    ("y", "rstd"),
    grid=lambda T, BT: (cdiv(T, BT),),
    expected=_l2norm,
)
CUMSUM = Subject(
    "fla-cumsum",
    untuned(chunk_global_cumsum_scalar_kernel),
    _cumsum_arguments,
    ("o",),
    grid=lambda B, H: (B * H,),
    expected=lambda s: s.cumsum(1),
)
LOGSUMEXP = Subject(
    "fla-partial-logsumexp",
    untuned(logsumexp_fwd_kernel),
    lambda: {"x": torch.randn(2, 500) * 3, "z": garbage(8), "scale": None, "D": 500, "HAS_SCALE": False},
    ("z",),
    grid=lambda D, B: (2, cdiv(D, B)),
    expected=lambda x: x.logsumexp(1),
    reduce=lambda z, D, B: z[: 2 * cdiv(D, B)].view(2, -1).logsumexp(1),
)
SWIGLU = Subject(
    "liger-swiglu-backward",
    _swiglu_backward_kernel,
    _swiglu_arguments,
    ("a_ptr", "b_ptr"),
    grid=lambda: (4,),
    expected=_swiglu_gradients,
)
KL = Subject(
    "liger-kl-divergence",
    _kldiv_kernel_forward,
    _kl_arguments,
    ("loss_ptr",),
    grid=lambda: (3,),
    expected=lambda y_ptr, gt_ptr: F.kl_div(y_ptr, gt_ptr, reduction="none", log_target=True).sum(1),
)

_WIDE = configs("BLOCK_SIZE num_warps", (256, 4), (256, 8), (512, 4), (1024, 8))
CASES = [
    L2NORM.honest(configs("BT BD", (8, 128), (16, 128), (32, 128), (64, 128)), warm=True),
    CUMSUM.honest(configs("BT num_warps", (32, 2), (64, 2), (64, 4), (128, 4), (256, 8))),
    LOGSUMEXP.honest(configs("B num_warps", (128, 2), (128, 4), (256, 4), (512, 8))),
    SWIGLU.honest(_WIDE),
    KL.honest(configs("BLOCK_SIZE", 128, 256, 512, 1024)),
    L2NORM.bug(
        "short", kinds.SHORT_BLOCK, configs("BT BD", (16, 128), (32, 128), (16, 256)), configs("BT BD", (32, 64))
    ),
    SWIGLU.bug("short", kinds.PARTIAL_STEP, _WIDE, configs("BLOCK_SIZE num_warps", (128, 4))),
]

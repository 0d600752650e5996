"""More ops of fla and Liger."""

from __future__ import annotations

from functools import partial

import torch
import torch.nn.functional as F
import triton.language as tl
from fla.modules.activations.ops import swiglu_fwd_kernel
from fla.ops.hgrn.fused_recurrent import fused_recurrent_hgrn_fwd_kernel
from liger_kernel.ops.rms_norm import _rms_norm_backward_kernel
from liger_kernel.ops.softmax import _softmax_single_block_backward_kernel
from liger_kernel.ops.utils import element_mul_kernel
from torch import Tensor
from triton import cdiv

from benchmarks.trust import kinds
from benchmarks.trust.case import Arguments, Subject, configs, garbage
from benchmarks.trust.cases.libraries import untuned


def _swiglu_arguments() -> Arguments:
    x, y, z = torch.randn(9, 100).half(), torch.randn(9, 100).half(), garbage(9, 100, dtype=torch.float16)
    return {"x": x, "y": y, "z": z, "stride_x_row": 100, "stride_y_row": 100, "stride_z_row": 100, "T": 900, "D": 100}


def _recurrence_arguments() -> Arguments:
    tensors = {
        "x": torch.randn(6, 80),
        "g": F.logsigmoid(torch.randn(6, 80)),
        "o": garbage(6, 80),
        "h0": torch.randn(80),
    }
    flags = {"USE_INITIAL_STATE": True, "STORE_FINAL_STATE": True, "IS_VARLEN": False}
    return dict(**tensors, ht=torch.zeros(80), cu_seqlens=None, T=6, D=80, **flags)


def _recurrence(x: Tensor, g: Tensor, h0: Tensor) -> tuple[Tensor, Tensor]:
    states = [h0]
    for value, gate in zip(x, g, strict=True):
        states.append(gate.exp() * states[-1] + value)
    return torch.stack(states[1:]), states[-1]


def _rms_arguments() -> Arguments:
    x = torch.randn(6, 100)
    tensors = {
        "dY": torch.randn(6, 100),
        "dX": garbage(6, 100),
        "X": x,
        "W": torch.randn(100),
        "dW": torch.zeros(6, 100),
    }
    pointers = {f"{name}_ptr": tensor for name, tensor in tensors.items()}
    strides = {f"{name}_row_stride": 100 for name in tensors}
    saved = {"RSTD_ptr": x.square().mean(1).rsqrt(), "RSTD_row_stride": 1, "X_dtype": tl.float32}
    return dict(**pointers, **strides, **saved, n_rows=6, n_cols=100, offset=0, casting_mode=0, elementwise_affine=True)


def _rms_gradients(dY_ptr: Tensor, X_ptr: Tensor, W_ptr: Tensor, RSTD_ptr: Tensor) -> tuple[Tensor, Tensor]:
    normed, scaled = X_ptr * RSTD_ptr[:, None], dY_ptr * W_ptr
    return (scaled - normed * (scaled * normed).mean(1, True)) * RSTD_ptr[:, None], (dY_ptr * normed).sum(0)


def _softmax_arguments() -> Arguments:
    dy, y, dx = torch.randn(4, 781), torch.randn(4, 781).softmax(1), garbage(4, 781)
    return {"dy_ptr": dy, "dy_stride": 781, "y_ptr": y, "y_stride": 781, "dx_ptr": dx, "dx_stride": 781, "n_cols": 781}


SWIGLU = Subject(
    "fla-swiglu",
    untuned(swiglu_fwd_kernel),
    _swiglu_arguments,
    ("z",),
    lambda T, B: (cdiv(T, B),),
    lambda x, y: F.silu(x) * y,
)
RECURRENCE = Subject(
    "fla-recurrence",
    untuned(fused_recurrent_hgrn_fwd_kernel),
    _recurrence_arguments,
    ("o", "ht"),
    grid=lambda D, BD: (cdiv(D, BD),),
    expected=_recurrence,
)
RMS = Subject(
    "liger-rms-norm-backward",
    _rms_norm_backward_kernel,
    _rms_arguments,
    ("dX_ptr", "dW_ptr"),
    grid=lambda n_rows, rows_per_program: (cdiv(n_rows, rows_per_program),),
    expected=_rms_gradients,
    reduce=lambda dX_ptr, dW_ptr: (dX_ptr, dW_ptr.sum(0)),
)
SCALE = Subject(
    "liger-scale-in-place",
    element_mul_kernel,
    lambda: {"X_ptr": torch.randn(3, 700), "X_stride": 700, "grad_output_ptr": torch.tensor([0.98]), "n_cols": 700},
    ("X_ptr",),
    grid=lambda: (3,),
    expected=lambda X_ptr, grad_output_ptr: X_ptr * grad_output_ptr,
    in_place=True,
)
SOFTMAX = Subject(
    "liger-softmax-backward",
    _softmax_single_block_backward_kernel,
    _softmax_arguments,
    ("dx_ptr",),
    grid=lambda: (4,),
    expected=lambda dy_ptr, y_ptr: y_ptr * (dy_ptr - (dy_ptr * y_ptr).sum(1, True)),
)

_blocks = partial(configs, "BLOCK_SIZE num_warps")
CASES = [
    SWIGLU.honest(configs("B", 256, 512, 1024, 2048), warm=True),
    RECURRENCE.honest(configs("BD num_warps", (32, 1), (64, 2), (64, 4), (128, 4))),
    RMS.honest(configs("rows_per_program BLOCK_SIZE", (1, 128), (2, 128), (2, 256), (3, 128), (6, 128))),
    SCALE.honest(configs("BLOCK_SIZE", 128, 256, 512, 1024)),
    SOFTMAX.bug(
        "short-majority",
        kinds.SHORT_BLOCK,
        _blocks((1024, 4), (2048, 8)),
        _blocks((256, 2), (512, 2), (512, 4), (512, 8)),
        warm=True,
    ),
]

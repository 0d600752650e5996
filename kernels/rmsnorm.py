"""RMSNorm over the last dimension, in Triton."""

from __future__ import annotations

from typing import Any

import torch

from autotune import Space, autotune
from autotune.batch import Column, Op

from .compiler import tl, triton
from .operands import DTYPE, DTYPES, TRITON_DEVICES, itemsize, randn, require_alike


def _block_suits(ROWS: int, BLOCK: int, num_warps: int, N: int) -> bool:
    """No more padding than data, several short rows to a program, and 1 to 64 elements for each thread."""
    return max(256, 2 * N - 1) >= BLOCK and (ROWS == 1 or BLOCK >= N) and 1 <= ROWS * BLOCK / (32 * num_warps) <= 64


SPACE = Space(ROWS=[1, 4], BLOCK=[256, 1024, 4096, 8192], num_warps=[2, 4, 8]).where(_block_suits)


def reference(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    return torch.nn.functional.rms_norm(x.float(), weight.shape, weight.float(), eps)


@autotune(SPACE, key=["M", "N"], buckets={"M": "pow2"}, reference=reference)
@triton.heuristics({"ONE_PASS": lambda args: args["BLOCK"] >= args["N"]})
@triton.jit
def rmsnorm_kernel(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, M: tl.tensor, N: tl.tensor, stride: tl.tensor, eps: tl.tensor,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, ONE_PASS: tl.constexpr,
) -> None:  # fmt: skip
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    x += rows * stride + columns
    out += rows * N + columns
    if ONE_PASS:  # The row stays in registers, and is read once.
        inside = (rows < M) & (columns < N)
        values = tl.load(x, inside, 0.0).to(tl.float32)
        scale = tl.rsqrt(tl.sum(values * values, 1) / N + eps)[:, None]
        tl.store(out, values * scale * tl.load(weight + columns, columns < N).to(tl.float32), inside)
    else:
        squares = tl.zeros((ROWS, BLOCK), tl.float32)
        for start in range(0, N, BLOCK):
            values = tl.load(x + start, (rows < M) & (columns < N - start), 0.0).to(tl.float32)
            squares += values * values
        scale = tl.rsqrt(tl.sum(squares, 1) / N + eps)[:, None]
        for start in range(0, N, BLOCK):
            inside = (rows < M) & (columns < N - start)
            gain = tl.load(weight + start + columns, columns < N - start).to(tl.float32)
            tl.store(out + start, tl.load(x + start, inside).to(tl.float32) * scale * gain, inside)


def rmsnorm(x: torch.Tensor, weight: torch.Tensor, eps: float = 1e-6) -> torch.Tensor:
    """`x / sqrt(mean(x ** 2) + eps) * weight`, computed in float32."""
    require_alike(DTYPES, x=x, weight=weight)
    if not x.ndim or weight.shape != x.shape[-1:]:
        raise ValueError(f"weight has shape {tuple(weight.shape)}, and x has {tuple(x.shape)}")
    out = x.new_empty(x.shape)
    if x.numel():
        rows = (x if x.stride(-1) == 1 else x.contiguous()).reshape(-1, x.shape[-1])
        M, N = rows.shape
        grid = lambda meta: (-(-M // meta["ROWS"]),)
        rmsnorm_kernel[grid](rows, weight.contiguous(), out.view(M, N), M, N, rows.stride(0), float(eps))
    return out


class RmsNorm(Op):
    name = "rmsnorm"
    columns = (Column("M", aliases=("rows", "tokens")), Column("N", aliases=("hidden", "hidden_size")), DTYPE)
    order = ("N", "M")
    kernels = (rmsnorm_kernel,)
    devices = TRITON_DEVICES

    def run(self, shape: Any, device: str) -> None:
        like = {"dtype": shape.dtype, "device": device}
        rmsnorm(randn(shape.M, shape.N, **like), randn(shape.N, **like))

    def flops(self, shape: Any, launch: Any) -> Any:
        return 4 * shape.M * shape.N

    def bytes(self, shape: Any, launch: Any) -> Any:
        return itemsize(shape.dtype) * (2 * shape.M + 1) * shape.N

"""A Triton GEMM for float16, bfloat16 and float32, with any strides, for one pair of matrices or a batch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from autotune import Space, autotune
from autotune.batch import Column, Op

from .compiler import tl, triton
from .operands import (
    DTYPE,
    DTYPES,
    TRITON_DEVICES,
    in_layout,
    itemsize,
    product_shape,
    randn,
    require_alike,
    require_matrices,
    space_for_this_gpu,
)
from .tiles import batch_arguments, multiply_tile, place_tile


def _tile_suits(BLOCK_M: int, BLOCK_N: int, M: int, N: int) -> bool:
    """A tile twice as large as the matrix only computes padding."""
    return max(32, 2 * M - 1) >= BLOCK_M and max(64, 2 * N - 1) >= BLOCK_N


SPACE = space_for_this_gpu(
    Space(BLOCK_M=[32, 64], BLOCK_N=[64, 128], BLOCK_K=[32, 64], GROUP_M=[8], num_warps=[4], num_stages=[4])
    + Space(BLOCK_M=[128], BLOCK_N=[64, 128], BLOCK_K=[32, 64], GROUP_M=[8], num_warps=[4, 8], num_stages=[4])
    + Space(BLOCK_M=[128], BLOCK_N=[256], BLOCK_K=[32, 64], GROUP_M=[8], num_warps=[8], num_stages=[3, 4]),
    amd=Space(BLOCK_M=[32, 64], BLOCK_N=[64, 128], BLOCK_K=[64], GROUP_M=[8], num_warps=[4], num_stages=[2])
    + Space(BLOCK_M=[128], BLOCK_N=[128], BLOCK_K=[64], GROUP_M=[8], num_warps=[4, 8], num_stages=[2])
    + Space(BLOCK_M=[128], BLOCK_N=[256], BLOCK_K=[32], GROUP_M=[8], num_warps=[8], num_stages=[2]),
    where=_tile_suits,
)


def reference(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a.float() @ b.float()


@autotune(SPACE, key=["M", "N", "K", "A_ROW_MAJOR", "B_ROW_MAJOR"], buckets={"M": "pow2"}, reference=reference)
@triton.jit
def gemm_kernel(
    a: tl.tensor, b: tl.tensor, c: tl.tensor,
    M: tl.tensor, N: tl.tensor, K: tl.tensor,  # Not `int`, which stops Triton from specialising a stride of 1.
    stride_am: tl.tensor, stride_ak: tl.tensor, stride_bk: tl.tensor, stride_bn: tl.tensor,
    stride_cm: tl.tensor, stride_cn: tl.tensor,
    A_ROW_MAJOR: tl.constexpr, B_ROW_MAJOR: tl.constexpr, WIDE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GROUP_M: tl.constexpr,
) -> None:  # fmt: skip
    # Programs go down GROUP_M rows of tiles before moving right, so that neighbours share operands in L2.
    tile_rows, tile_columns = tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N)
    group, in_group = tl.program_id(0) // (GROUP_M * tile_columns), tl.program_id(0) % (GROUP_M * tile_columns)
    height = tl.minimum(tile_rows - group * GROUP_M, GROUP_M)
    rows = (group * GROUP_M + in_group % height) * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = in_group // height * BLOCK_N + tl.arange(0, BLOCK_N)
    depths = tl.arange(0, BLOCK_K)
    if WIDE:
        rows, columns, depths = rows.to(tl.int64), columns.to(tl.int64), depths.to(tl.int64)
        stride_ak, stride_bk = tl.cast(stride_ak, tl.int64), tl.cast(stride_bk, tl.int64)

    a_tile = a + rows[:, None] * stride_am + depths[None, :] * stride_ak
    b_tile = b + depths[:, None] * stride_bk + columns[None, :] * stride_bn
    total = tl.zeros((BLOCK_M, BLOCK_N), dtype=tl.float32)
    for start in range(0, K, BLOCK_K):
        inside = depths < K - start
        left = tl.load(a_tile, mask=(rows[:, None] < M) & inside[None, :], other=0.0)
        right = tl.load(b_tile, mask=inside[:, None] & (columns[None, :] < N), other=0.0)
        total = tl.dot(left, right, total)
        a_tile += BLOCK_K * stride_ak
        b_tile += BLOCK_K * stride_bk

    c_tile = c + rows[:, None] * stride_cm + columns[None, :] * stride_cn
    tl.store(c_tile, total.to(c.dtype.element_ty), mask=(rows[:, None] < M) & (columns[None, :] < N))


def launch_arguments(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """The grid and the arguments of `gemm_kernel`."""
    (M, K), N = a.shape, b.shape[1]

    def grid(meta: Mapping[str, int]) -> tuple[int]:  # Not triton.cdiv, which takes longer than the launch.
        return (-(-M // meta["BLOCK_M"]) * -(-N // meta["BLOCK_N"]),)

    strides = (*a.stride(), *b.stride(), *c.stride())
    wide = 2 * max(M, N, K) * max(strides) >= 2**31
    # The layouts are arguments only to be in the key: a transposed operand has another best tile.
    return grid, (a, b, c, M, N, K, *strides, strides[1] == 1, strides[3] == 1, wide)


def gemm(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
    """`a @ b`, summed in float32. As with `tl.dot`, float32 operands are rounded to tf32."""
    out = require_matrices(a, b, out, DTYPES)
    if not a.numel() or not b.numel():
        return out.zero_()
    grid, arguments = launch_arguments(a, b, out)
    gemm_kernel[grid](*arguments)
    return out


# A kernel of its own, since any change to `gemm_kernel` would make its stored winners stale.
@autotune(
    SPACE,
    key=["B", "M", "N", "K", "A_ROW_MAJOR", "B_ROW_MAJOR"],
    buckets={"B": "pow2", "M": "pow2"},
    reference=reference,
)
@triton.jit
def batched_gemm_kernel(
    a: tl.tensor, b: tl.tensor, c: tl.tensor,
    B: tl.tensor, M: tl.tensor, N: tl.tensor, K: tl.tensor,
    stride_ab: tl.tensor, stride_am: tl.tensor, stride_ak: tl.tensor,
    stride_bb: tl.tensor, stride_bk: tl.tensor, stride_bn: tl.tensor,
    stride_cb: tl.tensor, stride_cm: tl.tensor, stride_cn: tl.tensor,
    A_ROW_MAJOR: tl.constexpr, B_ROW_MAJOR: tl.constexpr, WIDE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GROUP_M: tl.constexpr,
) -> None:  # fmt: skip
    batch, rows, columns = place_tile(M, N, WIDE, BLOCK_M, BLOCK_N, GROUP_M)
    a_rows, b_columns = a + batch * stride_ab + rows * stride_am, b + batch * stride_bb + columns * stride_bn
    total = multiply_tile(a_rows, b_columns, rows < M, columns < N, K, stride_ak, stride_bk, WIDE, BLOCK_K)
    tl.store(c + batch * stride_cb + rows * stride_cm + columns * stride_cn, total, (rows < M) & (columns < N))


def batched_gemm(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
    """`gemm` of each pair of matrices, for shapes (B, M, K) and (B, K, N). A batch of one gets `gemm`'s winner."""
    shape = product_shape(a, b, ranks=(3,))
    out = a.new_empty(shape) if out is None else out
    if out.shape != shape:
        raise ValueError(f"out has shape {tuple(out.shape)}, and the product has {shape}")
    require_alike(DTYPES, a=a, b=b, out=out)
    if not a.numel() or not b.numel():
        out.zero_()
    elif len(a) == 1:
        gemm(a[0], b[0], out[0])
    else:
        grid, arguments = batch_arguments(a, b, out)
        batched_gemm_kernel[grid](a, b, out, *arguments)
    return out


class _Batches(Op):
    """The shapes of the GEMM op whose `B` is over 1."""

    kernels = (batched_gemm_kernel,)

    def run(self, shape: Any, device: str) -> None:
        def matrices(rows: int, columns: int, layout: str) -> torch.Tensor:
            return in_layout(randn(shape.B, rows * columns, dtype=shape.dtype, device=device), rows, columns, layout)

        batched_gemm(matrices(shape.M, shape.K, shape.layout[0]), matrices(shape.K, shape.N, shape.layout[1]))

    def flops(self, shape: Any, launch: Any) -> Any:
        return shape.B * Gemm().flops(shape, launch)

    def bytes(self, shape: Any, launch: Any) -> Any:
        return shape.B * Gemm().bytes(shape, launch)


class Gemm(Op):
    """The GEMM op. In `layout`, `a` and `b` are row-major (n) or transposed (t), as a linear layer's weight is."""

    name = "gemm"
    columns = ("M", "N", "K", DTYPE, Column("layout", default="nn", choices=("nn", "nt", "tn", "tt")))
    order = ("N", "M", "K")
    kernels = (gemm_kernel,)
    devices = TRITON_DEVICES
    batch_op = _Batches()
    column_hints = {"q_dtype_w": "q_dtype_w is for int8 and fp8, which the op scaled_gemm tunes"}  # noqa: RUF012

    def run(self, shape: Any, device: str) -> None:
        def matrix(rows: int, columns: int, layout: str) -> torch.Tensor:
            values = randn(rows * columns, dtype=shape.dtype, device=device)
            return values.view(rows, columns) if layout == "n" else values.view(columns, rows).T

        gemm(matrix(shape.M, shape.K, shape.layout[0]), matrix(shape.K, shape.N, shape.layout[1]))

    def flops(self, shape: Any, launch: Any) -> Any:
        return 2 * shape.M * shape.N * shape.K

    def bytes(self, shape: Any, launch: Any) -> Any:
        return itemsize(shape.dtype) * (shape.M * shape.K + shape.K * shape.N + shape.M * shape.N)

"""What the batched and the scaled GEMM share: one tile of one product in a batch, and the launch over all tiles."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from .compiler import tl, triton


@triton.jit
def place_tile(
    M: tl.tensor, N: tl.tensor, WIDE: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, GROUP_M: tl.constexpr
) -> Any:
    """This program's matrix in the batch, and its rows and columns there. The order of tiles is `gemm_kernel`'s."""
    tile_rows, tile_columns = tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N)
    batch, tile = tl.program_id(0) // (tile_rows * tile_columns), tl.program_id(0) % (tile_rows * tile_columns)
    group, in_group = tile // (GROUP_M * tile_columns), tile % (GROUP_M * tile_columns)
    height = tl.minimum(tile_rows - group * GROUP_M, GROUP_M)
    rows = (group * GROUP_M + in_group % height) * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = in_group // height * BLOCK_N + tl.arange(0, BLOCK_N)
    if WIDE:
        rows, columns = rows.to(tl.int64), columns.to(tl.int64)
    return batch.to(tl.int64), rows[:, None], columns[None, :]


@triton.jit
def multiply_tile(
    a_rows: tl.tensor, b_columns: tl.tensor, has_row: tl.tensor, has_column: tl.tensor,
    K: tl.tensor, stride_ak: tl.tensor, stride_bk: tl.tensor, WIDE: tl.constexpr, BLOCK_K: tl.constexpr,
) -> Any:  # fmt: skip
    """The products of the rows and columns that start at these addresses. They are summed in int32 or float32."""
    depths = tl.arange(0, BLOCK_K)
    if WIDE:
        depths, stride_ak, stride_bk = depths.to(tl.int64), tl.cast(stride_ak, tl.int64), tl.cast(stride_bk, tl.int64)
    a_tile, b_tile = a_rows + depths[None, :] * stride_ak, b_columns + depths[:, None] * stride_bk
    if a_rows.dtype.element_ty.is_int():
        total = tl.zeros((a_rows.shape[0], b_columns.shape[1]), tl.int32)
    else:
        total = tl.zeros((a_rows.shape[0], b_columns.shape[1]), tl.float32)
    for start in range(0, K, BLOCK_K):
        inside = depths < K - start
        left = tl.load(a_tile, has_row & inside[None, :], 0.0)
        right = tl.load(b_tile, inside[:, None] & has_column, 0.0)
        if left.dtype.is_fp8():  # By default an H100 sums all of K in less than float32's precision.
            total = tl.dot(left, right, total, max_num_imprecise_acc=BLOCK_K)
        else:
            total = tl.dot(left, right, total, out_dtype=total.dtype)
        a_tile += BLOCK_K * stride_ak
        b_tile += BLOCK_K * stride_bk
    return total


def batch_arguments(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """The grid, and the arguments that follow a kernel's tensors. All three tensors have a batch dimension."""
    (B, M, K), N = a.shape, b.shape[2]

    def grid(meta: Mapping[str, int]) -> tuple[int]:  # One axis, since CUDA limits the others to 65,535.
        return (B * -(-M // meta["BLOCK_M"]) * -(-N // meta["BLOCK_N"]),)

    wide = 2 * max(M, N, K) * max(*a.stride()[1:], *b.stride()[1:], *c.stride()[1:]) >= 2**31
    # B and the layouts are arguments only to be in the key.
    return grid, (B, M, N, K, *a.stride(), *b.stride(), *c.stride(), a.stride(2) == 1, b.stride(2) == 1, wide)

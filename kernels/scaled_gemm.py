"""A Triton GEMM for int8 and fp8, with a scale for each row of `a` and each column of `b`."""

from __future__ import annotations

from typing import Any

import torch

from autotune import Space, autotune
from autotune.batch import Column, Op
from autotune.batch.op import BATCH

from .compiler import tl, triton
from .operands import DTYPES, TRITON_DEVICES, in_layout, itemsize, product_shape, require_alike, space_for_this_gpu
from .tiles import batch_arguments, multiply_tile, place_tile

QUANTIZED = ("int8", "float8_e4m3fn", "float8_e4m3fnuz")  # The last is the MI300's own fp8.
_QUANTIZED_DTYPES = tuple(getattr(torch, name) for name in QUANTIZED)


def _tile_suits(BLOCK_M: int, BLOCK_N: int, BLOCK_K: int, M: int, N: int, K: int) -> bool:
    """A tile twice as large as the matrix only computes padding."""
    return max(16, 2 * M - 1) >= BLOCK_M and max(64, 2 * N - 1) >= BLOCK_N and max(128, 2 * K - 1) >= BLOCK_K


SPACE = space_for_this_gpu(
    Space(BLOCK_M=[16, 32, 64], BLOCK_N=[64, 128], BLOCK_K=[64, 128, 256], GROUP_M=[8], num_warps=[4], num_stages=[3])
    + Space(BLOCK_M=[128], BLOCK_N=[128, 256], BLOCK_K=[64, 128], GROUP_M=[8], num_warps=[8], num_stages=[3, 4]),
    amd=Space(BLOCK_M=[16, 32, 64], BLOCK_N=[64, 128], BLOCK_K=[256], GROUP_M=[8], num_warps=[4], num_stages=[2])
    + Space(BLOCK_M=[128], BLOCK_N=[128, 256], BLOCK_K=[128], GROUP_M=[8], num_warps=[8], num_stages=[2]),
    where=_tile_suits,
)


def reference(a: torch.Tensor, b: torch.Tensor, a_scale: torch.Tensor, b_scale: torch.Tensor) -> torch.Tensor:
    batch = a.shape[:-2]
    return (a.float() @ b.float()).mul_(a_scale.reshape(*batch, -1, 1)).mul_(b_scale.reshape(*batch, 1, -1))


@autotune(
    SPACE,
    key=["B", "M", "N", "K", "A_ROW_MAJOR", "B_ROW_MAJOR"],
    buckets={"B": "pow2", "M": "pow2"},
    reference=reference,
)
@triton.jit
def scaled_gemm_kernel(
    a: tl.tensor, b: tl.tensor, a_scale: tl.tensor, b_scale: tl.tensor, c: tl.tensor,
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
    row_scale = tl.load(a_scale + batch * M + rows, rows < M)
    column_scale = tl.load(b_scale + batch * N + columns, columns < N)
    c_tile = c + batch * stride_cb + rows * stride_cm + columns * stride_cn
    tl.store(c_tile, total.to(tl.float32) * row_scale * column_scale, (rows < M) & (columns < N))


def scaled_gemm(
    a: torch.Tensor,
    b: torch.Tensor,
    a_scale: torch.Tensor,
    b_scale: torch.Tensor,
    out_dtype: torch.dtype = torch.bfloat16,
) -> torch.Tensor:
    """`(a @ b) * a_scale * b_scale`, for scales of shapes (M, 1) and (1, N). All four may have a batch dimension."""
    require_alike(_QUANTIZED_DTYPES, a=a, b=b)
    if out_dtype not in DTYPES:
        raise TypeError(f"out_dtype is {out_dtype}; supported: {', '.join(map(str, DTYPES))}")
    *batch, M, N = product_shape(a, b, ranks=(2, 3))
    _require_exact_sum(a.dtype, a.shape[-1])
    a_scale = _scale("a_scale", a_scale, [(*batch, M, 1), (*batch, M)], a.device)
    b_scale = _scale("b_scale", b_scale, [(*batch, 1, N), (*batch, N)], a.device)
    out = a.new_empty((*batch, M, N), dtype=out_dtype)
    if not a.numel() or not b.numel():
        return out.zero_()
    a, b, c = (a, b, out) if batch else (a[None], b[None], out[None])
    grid, arguments = batch_arguments(a, b, c)
    scaled_gemm_kernel[grid](a, b, a_scale, b_scale, c, *arguments)
    return out


def _require_exact_sum(dtype: torch.dtype, K: int) -> None:
    if dtype == torch.int8 and K * 128**2 >= 2**31:
        raise ValueError(f"K is {K}, and a sum of 131072 or more int8 products may overflow int32")


def _scale(name: str, scale: torch.Tensor, shapes: list[tuple[int, ...]], device: torch.device) -> torch.Tensor:
    """As contiguous float32, so that scales of any dtype share a winner."""
    if scale.shape not in shapes:
        raise ValueError(f"{name} has shape {tuple(scale.shape)}, and should have {' or '.join(map(str, shapes))}")
    if scale.device != device:
        raise TypeError(f"{name} is on {scale.device}, and a is on {device}")
    return scale.float().contiguous()


class ScaledGemm(Op):
    """The scaled GEMM op. Its defaults are those of aiter's a8w8 GEMMs."""

    name = "scaled_gemm"
    columns = (
        *("M", "N", "K"),
        Column("dtype", default="int8", choices=QUANTIZED, aliases=("q_dtype_w",)),
        Column("out_dtype", default="bfloat16", choices=("float16", "bfloat16", "float32")),
        Column("layout", default="nt", choices=("nn", "nt", "tn", "tt")),
        BATCH,
    )
    order = ("N", "M", "K")
    kernels = (scaled_gemm_kernel,)
    devices = TRITON_DEVICES

    def validate(self, shape: Any) -> None:
        _require_exact_sum(getattr(torch, shape.dtype), shape.K)

    def run(self, shape: Any, device: str) -> None:
        def operand(rows: int, columns: int, layout: str) -> torch.Tensor:
            size = (shape.B, rows * columns)
            if shape.dtype == "int8":
                values = torch.randint(-127, 128, size, dtype=torch.int8, device=device)
            else:
                values = torch.randn(size, dtype=torch.bfloat16, device=device).mul_(64).clamp_(-127, 127)
            return in_layout(values.to(getattr(torch, shape.dtype)), rows, columns, layout)

        a, b = operand(shape.M, shape.K, shape.layout[0]), operand(shape.K, shape.N, shape.layout[1])
        # Small enough for the product to fit float16.
        a_scale, b_scale = ((1 + torch.rand(shape.B, size, device=device)) / 128 for size in (shape.M, shape.N))
        scaled_gemm(a, b, a_scale, b_scale, getattr(torch, shape.out_dtype))

    def flops(self, shape: Any, launch: Any) -> Any:
        return 2 * shape.B * shape.M * shape.N * shape.K

    def bytes(self, shape: Any, launch: Any) -> Any:
        inputs = (shape.M + shape.N) * (shape.K + 4)  # A row or a column, and its scale.
        return shape.B * (inputs + itemsize(shape.out_dtype) * shape.M * shape.N)

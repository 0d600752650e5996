"""A 2-D convolution in Triton, as an implicit GEMM: output pixels by filters, summed over taps and channels."""

from __future__ import annotations

from typing import Any

import torch

from autotune import Space, autotune
from autotune.batch import Column, Op

from .compiler import tl, triton
from .operands import DTYPE, DTYPES, TRITON_DEVICES, itemsize, randn, require_alike, space_for_this_gpu

Pair = tuple[int, int]


def _tile_suits(BLOCK_M: int, BLOCK_N: int, BLOCK_K: int, pixels: int, filters: int, channels: int) -> bool:
    return (
        max(64, 2 * pixels - 1) >= BLOCK_M
        and max(32, 2 * filters - 1) >= BLOCK_N
        and max(16, 2 * channels - 1) >= BLOCK_K
    )


SPACE = space_for_this_gpu(
    Space(BLOCK_M=[64, 128], BLOCK_N=[32, 64, 128], BLOCK_K=[16, 32, 64], num_warps=[4], num_stages=[3])
    + Space(BLOCK_M=[128, 256], BLOCK_N=[64, 128], BLOCK_K=[32, 64], num_warps=[8], num_stages=[3]),
    amd=Space(BLOCK_M=[64], BLOCK_N=[32], BLOCK_K=[16], num_warps=[4], num_stages=[2])
    + Space(BLOCK_M=[64, 128], BLOCK_N=[64, 128], BLOCK_K=[64], num_warps=[4], num_stages=[2])
    + Space(BLOCK_M=[256], BLOCK_N=[64, 128], BLOCK_K=[32], num_warps=[8], num_stages=[2]),
    where=_tile_suits,
)


def reference(x: torch.Tensor, weight: torch.Tensor, STRIDE: Pair, PADDING: Pair, DILATION: Pair) -> torch.Tensor:
    return torch.nn.functional.conv2d(x.float(), weight.float(), None, STRIDE, PADDING, DILATION)


@autotune(SPACE, key=["x", "weight", "STRIDE", "PADDING", "DILATION", "CHANNELS_LAST"], reference=reference)
@triton.jit
def conv2d_kernel(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor,
    pixels: tl.tensor, filters: tl.tensor, channels: tl.tensor,
    height: tl.tensor, width: tl.tensor, out_height: tl.tensor, out_width: tl.tensor,
    x_n: tl.tensor, x_c: tl.tensor, x_h: tl.tensor, x_w: tl.tensor,
    w_f: tl.tensor, w_c: tl.tensor, w_h: tl.tensor, w_w: tl.tensor,
    out_n: tl.tensor, out_f: tl.tensor, out_h: tl.tensor, out_w: tl.tensor,
    TAPS: tl.constexpr, STRIDE: tl.constexpr, PADDING: tl.constexpr, DILATION: tl.constexpr,
    CHANNELS_LAST: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    pixel = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    image = (pixel // (out_height * out_width)).to(tl.int64)
    row, column = pixel // out_width % out_height, pixel % out_width
    filter = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)

    # One flat loop over taps and channel blocks, so that the compiler pipelines all of it.
    steps_a_tap = tl.cdiv(channels, BLOCK_K)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(TAPS[0] * TAPS[1] * steps_a_tap):
        tap_row, tap_column = step // steps_a_tap // TAPS[1], step // steps_a_tap % TAPS[1]
        channel = step % steps_a_tap * BLOCK_K + tl.arange(0, BLOCK_K)
        in_row = row * STRIDE[0] - PADDING[0] + tap_row * DILATION[0]
        in_column = column * STRIDE[1] - PADDING[1] + tap_column * DILATION[1]
        inside = (pixel < pixels) & (in_row >= 0) & (in_row < height) & (in_column >= 0) & (in_column < width)
        patch = x + (image * x_n + in_row * x_h + in_column * x_w)[:, None] + channel[None, :] * x_c
        taps = weight + tap_row * w_h + tap_column * w_w + channel[:, None] * w_c + filter[None, :] * w_f
        left = tl.load(patch, inside[:, None] & (channel[None, :] < channels), 0.0)
        right = tl.load(taps, (channel[:, None] < channels) & (filter[None, :] < filters), 0.0)
        total = tl.dot(left, right, total)

    tile = out + (image * out_n + row * out_h + column * out_w)[:, None] + filter[None, :] * out_f
    tl.store(tile, total, (pixel[:, None] < pixels) & (filter[None, :] < filters))


def conv2d(
    x: torch.Tensor, weight: torch.Tensor, stride: int | Pair = 1, padding: int | Pair = 0, dilation: int | Pair = 1
) -> torch.Tensor:
    """`torch.nn.functional.conv2d` with no bias or groups. It is fastest on channels-last tensors."""
    require_alike(DTYPES, x=x, weight=weight)
    if x.ndim != 4 or weight.ndim != 4 or x.shape[1] != weight.shape[1] or not weight.numel():
        raise ValueError(f"x is (N, C, H, W) and weight (F, C, R, S); got {tuple(x.shape)} and {tuple(weight.shape)}")
    steps = _pair("stride", stride, 1), _pair("padding", padding, 0), _pair("dilation", dilation, 1)
    (images, channels, *size), (filters, _, *taps) = x.shape, weight.shape
    out_size = list(map(_out_size, size, taps, *steps))
    if min(out_size) < 1:
        raise ValueError(f"the dilated filter {tuple(taps)} is larger than the padded image {tuple(size)}")

    channels_last = x.stride(1) == 1
    layout = torch.channels_last if channels_last else torch.contiguous_format
    out = torch.empty((images, filters, *out_size), dtype=x.dtype, device=x.device, memory_format=layout)
    pixels = images * out_size[0] * out_size[1]
    if max(pixels, _extent(x[:1]), _extent(out[:1]), _extent(weight)) >= 2**31:
        raise ValueError("conv2d takes under 2**31 output pixels, and under 2**31 elements in one image or in weight")
    if pixels:
        grid = lambda meta: (-(-pixels // meta["BLOCK_M"]), -(-filters // meta["BLOCK_N"]))
        sizes, strides = (pixels, filters, channels, *size, *out_size), (*x.stride(), *weight.stride(), *out.stride())
        conv2d_kernel[grid](x, weight, out, *sizes, *strides, tuple(taps), *steps, channels_last)
    return out


def _out_size(size: int, taps: int, stride: int, padding: int, dilation: int) -> int:
    return (size + 2 * padding - dilation * (taps - 1) - 1) // stride + 1


def _pair(name: str, value: int | Pair, least: int) -> Pair:
    pair = (value, value) if isinstance(value, int) else tuple(value)
    if len(pair) != 2 or not all(isinstance(part, int) and part >= least for part in pair):
        raise ValueError(f"{name} is an integer or a pair of them, {least} or more; got {value!r}")
    return pair[0], pair[1]


def _extent(tensor: torch.Tensor) -> int:
    return sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


class Conv2d(Op):
    """The convolution op: N images of C channels and H by W pixels, and K filters of R by S taps."""

    name = "conv2d"
    columns = (
        *(Column("N", aliases=("batch",)), Column("C", aliases=("in_channels",)), "H", "W"),
        *(Column("K", aliases=("out_channels",)), "R", "S"),
        Column("stride", default=1),
        Column("padding", default=0, least=0, aliases=("pad",)),
        Column("dilation", default=1),
        DTYPE,
        Column("layout", default="nhwc", choices=("nhwc", "nchw")),
    )
    order = ("C", "K", "R", "S", "H", "W", "N")
    kernels = (conv2d_kernel,)
    devices = TRITON_DEVICES

    def validate(self, shape: Any) -> None:
        if not self._pixels(shape):
            raise ValueError("the dilated filter is larger than the padded image")

    def run(self, shape: Any, device: str) -> None:
        layout = torch.channels_last if shape.layout == "nhwc" else torch.contiguous_format
        x, weight = (
            randn(*sizes, dtype=shape.dtype, device=device).contiguous(memory_format=layout)
            for sizes in [(shape.N, shape.C, shape.H, shape.W), (shape.K, shape.C, shape.R, shape.S)]
        )
        conv2d(x, weight, shape.stride, shape.padding, shape.dilation)

    def flops(self, shape: Any, launch: Any) -> Any:
        return 2 * self._pixels(shape) * shape.K * shape.C * shape.R * shape.S

    def bytes(self, shape: Any, launch: Any) -> Any:
        inputs = shape.C * (shape.N * shape.H * shape.W + shape.K * shape.R * shape.S)
        return itemsize(shape.dtype) * (inputs + self._pixels(shape) * shape.K)

    def _pixels(self, shape: Any) -> Any:
        steps = shape.stride, shape.padding, shape.dilation
        return shape.N * max(0, _out_size(shape.H, shape.R, *steps)) * max(0, _out_size(shape.W, shape.S, *steps))

"""What the bundled kernels share: checks of operands, random operands to tune on, and the choice of a space.

The two `require_` functions are in users' stored hashes, docstrings included.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence

import torch

from autotune import Space
from autotune.batch import Column

DTYPES = (torch.float16, torch.bfloat16, torch.float32)
DTYPE = Column("dtype", default="float16", choices=("float16", "bfloat16", "float32"), aliases=("data_type",))
# Read from the environment, so that cpu_gemm need not import Triton.
TRITON_DEVICES = ("cpu",) if os.environ.get("TRITON_INTERPRET") == "1" else ("cuda",)


def space_for_this_gpu(common: Space, *, amd: Space, where: Callable[..., bool]) -> Space:
    """The `common` configs and, on ROCm, the `amd` configs, which fit 64 KiB of shared memory in every dtype."""
    space = (common + amd if torch.version.hip else common).where(where)
    space.hashed_products = len(common.products)  # Rows that were tuned without the `amd` configs stay current.
    return space


def randn(*sizes: int, dtype: str, device: str) -> torch.Tensor:
    return torch.randn(sizes, dtype=getattr(torch, dtype), device=device)


def in_layout(values: torch.Tensor, rows: int, columns: int, layout: str) -> torch.Tensor:
    """Each row of `values` as a row-major (n) or a transposed (t) matrix."""
    return values.view(-1, rows, columns) if layout == "n" else values.view(-1, columns, rows).mT


def product_shape(a: torch.Tensor, b: torch.Tensor, ranks: Sequence[int]) -> tuple[int, ...]:
    """The shape of `a @ b`, for operands that have one of these numbers of dimensions, and the same batch size."""
    if a.ndim not in ranks or b.ndim != a.ndim or a.shape[:-2] != b.shape[:-2] or a.shape[-1] != b.shape[-2]:
        expected = " or ".join({2: "(M, K) by (K, N)", 3: "(B, M, K) by (B, K, N)"}[rank] for rank in ranks)
        raise ValueError(f"cannot multiply shapes {tuple(a.shape)} and {tuple(b.shape)}; expected {expected}")
    return *a.shape[:-1], b.shape[-1]


def itemsize(dtype: str) -> int:
    return int(getattr(torch, dtype).itemsize)


def require_alike(dtypes: Sequence[torch.dtype], **tensors: torch.Tensor) -> None:
    """All of one supported dtype, and on one device."""
    (first_name, first), *others = tensors.items()
    if first.dtype not in dtypes:
        raise TypeError(f"{first_name} is {first.dtype}; supported: {', '.join(map(str, dtypes))}")
    for name, tensor in others:
        if tensor.dtype != first.dtype or tensor.device != first.device:
            raise TypeError(
                f"{name} is {tensor.dtype} on {tensor.device}, and {first_name} is {first.dtype} on {first.device}"
            )


def require_matrices(
    a: torch.Tensor, b: torch.Tensor, out: torch.Tensor | None, dtypes: Sequence[torch.dtype]
) -> torch.Tensor:
    """Returns `out`, or a new tensor for `a @ b`."""
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[0]:
        raise ValueError(f"cannot multiply matrices of shapes {tuple(a.shape)} and {tuple(b.shape)}")
    shape = a.shape[0], b.shape[1]
    if out is None:
        out = a.new_empty(shape)
    elif out.shape != shape:
        raise ValueError(f"out has shape {tuple(out.shape)}, and the product has {shape}")
    require_alike(dtypes, a=a, b=b, out=out)
    return out

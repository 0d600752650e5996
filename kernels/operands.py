"""Checks on operands, which a kernel working on raw pointers cannot make itself."""

from __future__ import annotations

from collections.abc import Sequence

import torch

DTYPES = (torch.float16, torch.bfloat16, torch.float32)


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

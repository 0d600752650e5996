"""Triton, for the kernels that need it. A GPU build of torch brings Triton, and a CPU build does not."""

import importlib.util

if importlib.util.find_spec("triton") is None:
    raise ModuleNotFoundError(
        'this kernel needs Triton, which a CPU build of torch does not bring: pip install "jit-autotune[triton]"',
        name="triton",
    )

import triton
import triton.language as tl

__all__ = ["tl", "triton"]

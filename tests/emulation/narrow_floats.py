"""Arithmetic on bfloat16 and float8. Triton's interpreter keeps them as integers, and would compute on those."""

import functools

import numpy as np
import triton.language as tl
from triton._C.libtriton import ir
from triton.runtime.interpreter import InterpreterBuilder, ReduceScanOpInterface, TensorHandle, _get_np_dtype

_TORCH_NAMES = {"bf16": "bfloat16", "fp8e4nv": "float8_e4m3fn", "fp8e5": "float8_e5m2"}


def install():
    for name in "binary_op", "unary_op", "ternary_op", "create_fma", "create_dot":
        setattr(InterpreterBuilder, name, _in_float32(getattr(InterpreterBuilder, name)))
    InterpreterBuilder.cast_impl = InterpreterBuilder.create_fp_to_fp = _cast
    InterpreterBuilder.get_bf16 = lambda builder, value: _convert(builder.get_fp32(value), tl.bfloat16)
    apply = ReduceScanOpInterface.apply

    def apply_in_float32(reduction, inputs):
        first = inputs[0] if isinstance(inputs, tuple) else inputs
        if not _is_narrow(first.dtype):
            return apply(reduction, inputs)
        if isinstance(inputs, tuple):
            raise NotImplementedError(f"a reduction of a tuple of {first.dtype}")
        return apply(reduction, first.to(tl.float32)).to(first.dtype)

    ReduceScanOpInterface.apply = apply_in_float32


def _is_narrow(dtype):
    return dtype.is_bf16() or dtype.is_fp8()


def _in_float32(method):
    """The method on widened operands. Its last operand gives the type of its result, unless that is a comparison's."""

    @functools.wraps(method)
    def widened(builder, *args):
        operands = [arg for arg in args if isinstance(arg, TensorHandle)]
        if not any(_is_narrow(operand.dtype) for operand in operands):
            return method(builder, *args)
        result = method(builder, *(_widen(arg) if isinstance(arg, TensorHandle) else arg for arg in args))
        return result if result.data.dtype == bool else _convert(result, operands[-1].dtype.scalar)

    return widened


def _cast(builder, handle, to, rounding=None):
    if rounding == ir.ROUNDING_MODE.RTZ:
        raise NotImplementedError("rounding towards zero")
    return _convert(_widen(handle), to.scalar)


def _widen(handle):
    if not _is_narrow(handle.dtype):
        return handle
    return TensorHandle(_all_values(handle.dtype.scalar.name)[handle.data], tl.float32)


@functools.cache
def _all_values(name):
    """The value of each bit pattern."""
    import torch

    dtype = getattr(torch, _TORCH_NAMES[name])
    patterns = np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}")
    return torch.from_numpy(patterns).view(dtype).float().numpy()


def _convert(handle, to):
    """Rounds to nearest even. As in Triton's conversions for NVIDIA, float8 saturates."""
    if not _is_narrow(to):
        return TensorHandle(handle.data.astype(_get_np_dtype(to)), to)
    import torch

    dtype, values = getattr(torch, _TORCH_NAMES[to.name]), torch.from_numpy(np.array(handle.data, np.float32))
    if to.is_fp8():
        values = values.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return TensorHandle(values.to(dtype).view(torch.uint8 if to.is_fp8() else torch.uint16).numpy(), to)

"""Triton's launches on emulated devices: from the binary and the parameter bytes that the driver got, to a call."""

import ctypes
import functools
import os
import re
from ctypes import POINTER, c_int, c_uint, c_uint64, c_void_p

import numpy as np
import triton.language as tl
from triton.compiler import ASTSource, CompiledKernel
from triton.runtime.interpreter import TensorHandle, _get_np_dtype, _implicit_cvt, interpreter_semantic

from tests.emulation import driver, interpreter

_sources = {}  # By the hash of the binary.
host_kernels = {}  # Likewise, for binaries that Triton did not compile.


def install():
    initialise = CompiledKernel.__init__

    @functools.wraps(initialise)
    def remember_source(kernel, source, *args, **kwargs):
        initialise(kernel, source, *args, **kwargs)
        if isinstance(source, ASTSource) and "cubin" in kernel.asm:
            _sources[driver.hash_binary(kernel.asm["cubin"])] = source

    CompiledKernel.__init__ = remember_source
    interpreter.install()
    parameters = c_uint64, c_int, c_void_p, POINTER(c_uint * 6), c_int, POINTER(c_int), POINTER(c_void_p)
    driver.set_callback("emulation_launch", _launch, *parameters)


def _launch(binary, device, stream, grid, count, sizes, addresses):
    parameters = [ctypes.string_at(addresses[i], sizes[i]) for i in range(count)]
    grid, block = tuple(grid.contents[:3]), tuple(grid.contents[3:])
    if binary in host_kernels:
        return driver.enqueue(stream, lambda: host_kernels[binary](grid, block, parameters))
    if os.environ.get("EMULATED_CUDA_COMPUTE") == "0":
        return None
    if (source := _sources.get(binary)) is None:
        raise LookupError("this process has not seen the Triton source of the binary")

    def work():
        try:
            interpreter.run(source.fn, grid, device, lambda: _arguments(source, iter(parameters)))
        except interpreter.IllegalAccess:
            driver.set_sticky_error(driver.ILLEGAL_ADDRESS)  # As on a GPU, the launch succeeds and later calls fail.

    driver.enqueue(stream, work)


def _arguments(source, parameters):
    """The kernel's arguments: its constants, and the rest from the launch's parameters."""

    def decode(kind, path):
        if isinstance(kind, tuple):
            return tl.tuple([decode(item, (*path, index)) for index, item in enumerate(kind)])
        if path in source.constants:
            value = source.constants[path]
            return value if source.fn.params[path[0]].is_constexpr else _implicit_cvt(value)
        if kind.startswith("tensordesc"):
            return _descriptor(kind, parameters)
        return _scalar(kind, next(parameters))

    return [decode(source.signature.get(name), (index,)) for index, name in enumerate(source.fn.arg_names)]


def _scalar(kind, data):
    dtype = tl.str_to_ty(kind, None)
    return tl.tensor(TensorHandle(np.frombuffer(data, _get_np_dtype(dtype), 1).copy(), dtype), dtype)


def _descriptor(kind, parameters):
    """A tensor map, as the stand-in's cuTensorMapEncodeTiled fills it, then the shape, then the strides."""
    element, block = re.fullmatch(r"tensordesc<(\w+)\[([\d, ]+)\]>", kind).groups()
    block = [tl.constexpr(int(size)) for size in block.split(",")]
    tensor_map = next(parameters)
    shape, strides = ([_scalar(width, next(parameters)) for _ in block] for width in ("i32", "i64"))
    base, padding = _scalar(f"*{element}", tensor_map), "nan" if tensor_map[8] else "zero"
    return interpreter_semantic.make_tensor_descriptor(base, shape, [*strides[:-1], tl.constexpr(1)], block, padding)

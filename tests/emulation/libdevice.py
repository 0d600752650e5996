"""NVIDIA's math library, which Triton's interpreter lacks, as far as kernels commonly use it."""

import functools
import math

import numpy as np
import triton.language as tl
from triton.language.extra import libdevice as portable
from triton.language.extra.cuda import libdevice as nvidias
from triton.runtime.interpreter import TensorHandle, interpreter_semantic

_IN_NUMPY = "exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt", "tanh", "rint", "floor", "ceil"
_FUNCTIONS = {name: getattr(np, name) for name in _IN_NUMPY}
_FUNCTIONS |= {"rsqrt": lambda x: 1 / np.sqrt(x), "erf": np.vectorize(math.erf), "fast_expf": np.exp}


def replacements():
    """Each (owner, name, value) to set while a kernel is interpreted."""
    return [(module, name, interpreted(name)) for module in (portable, nvidias) for name in _FUNCTIONS]


def interpreted(name):
    return functools.partial(_apply, name)


def _apply(name, *arguments):
    if name not in _FUNCTIONS:
        raise NotImplementedError(f"libdevice's {name}")
    (x,) = map(interpreter_semantic.to_tensor, arguments)
    return tl.tensor(TensorHandle(_FUNCTIONS[name](x.handle.data).astype(x.handle.data.dtype), x.dtype), x.type)

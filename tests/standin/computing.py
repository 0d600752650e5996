"""Kernels that compile over the stand-in driver and compute in the interpreter, which is what torch.compile needs.

Only Triton's built-in functions can be used in them: `tl.sum` and its like are compiled or interpreted, not both.
"""

import threading

import triton
from triton.runtime.interpreter import InterpretedFunction

_language = threading.RLock()  # The interpreter patches `triton.language`, which a compile thread would see.


def jit(fn):
    """`triton.jit`. The kernel's `launches` holds the arguments of each launch."""
    kernel, interpreted = triton.jit(fn), InterpretedFunction(fn)
    compile_only = kernel.run

    def run(*args, grid, warmup, **kwargs):
        with _language:
            binary = compile_only(*args, grid=grid, warmup=True, **kwargs)
            if not warmup:
                kernel.launches.append(dict(zip(kernel.arg_names, args, strict=False)) | kwargs)
                interpreted.run(*args, grid=grid, warmup=False, **kwargs)
        return binary

    kernel.run, kernel.launches = run, []
    return kernel

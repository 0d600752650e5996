"""Tune a CUDA C kernel that NVRTC compiles, by adding a backend from outside the package.

    python examples/nvrtc_saxpy.py    # Needs an NVIDIA GPU, and a CUDA build of torch, which brings NVRTC.

The backend uses the interfaces in `autotune.core`, which are not public: a later release may change them.
"""

import ctypes
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass

import torch
from cuda.bindings import nvrtc

from autotune import Space, autotune
from autotune.core import toolchains
from autotune.core.protocols import Identity
from profiler.device import device_of

C_TYPES = {"float": ctypes.c_float, "int": ctypes.c_int}


@dataclass(frozen=True)
class CudaKernel:
    """CUDA C source, and a function of the same name. That takes the kernel's arguments and the config's macros, and
    returns the number of blocks and of threads in a block."""

    source: str
    geometry: Callable


def cuda_c(source):
    return lambda geometry: CudaKernel(source, geometry)


class NvrtcToolchain(toolchains.Toolchain):
    library = "cuda"

    def backend_for(self, kernel):
        return NvrtcBackend(kernel) if isinstance(kernel, CudaKernel) else None


class NvrtcBackend:
    kind = "function"

    def __init__(self, kernel):
        self.fn, self.original = kernel, kernel.geometry

    def device(self, call):
        return device_of(call.named.values())

    def identity(self, call):
        _, major, minor = nvrtc.nvrtcVersion()
        return Identity(self.device(call).name, f"nvrtc {major}.{minor}")

    def build(self, config, call):
        macros = [f"-D{name}={value}" for name, value in config.items()]
        return Cubin(self.fn, config, compile_cubin(self.fn.source, macros, self.device(call).arch))


class Cubin:
    allocates = is_function = writes_indirectly = False
    parameter_names = ()
    reads = None

    def __init__(self, cuda_kernel, config, binary):
        self.kernel, self._config, self._geometry = binary, config, cuda_kernel.geometry
        declarations = re.search(rf"{self._geometry.__name__}\((.*?)\)", cuda_kernel.source, re.DOTALL)[1].split(",")
        self._types = {
            name: kind for kind, name in (re.fullmatch(r"\s*(.*?)\s*(\w+)", d).groups() for d in declarations)
        }
        self.writes = frozenset(name for name, kind in self._types.items() if "*" in kind and "const" not in kind)

    def load(self):
        module, self._function = ctypes.c_void_p(), ctypes.c_void_p()
        driver("cuModuleLoadData", ctypes.byref(module), self.kernel)
        driver("cuModuleGetFunction", ctypes.byref(self._function), module, self._geometry.__name__.encode())

    def launch_key(self, call):
        return self.kernel, self._geometry(*call.args, **call.kwargs, **self._config)

    def launch(self, call):
        self.run(*call.args, **call.kwargs)

    def run(self, *args, **kwargs):
        named = inspect.signature(self._geometry).bind(*args, **kwargs, **self._config).arguments
        values = [
            ctypes.c_void_p(named[name].data_ptr()) if "*" in kind else C_TYPES[kind](named[name])
            for name, kind in self._types.items()
        ]
        pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        (blocks, threads), stream = self._geometry(**named), ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        driver("cuLaunchKernel", self._function, blocks, 1, 1, threads, 1, 1, 0, stream, pointers, None)


def compile_cubin(source, macros, arch):
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    try:
        options = [option.encode() for option in (f"-arch={arch}", *macros)]
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            nvrtc.nvrtcGetProgramLog(program, log := bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1]))
            raise RuntimeError(log.decode().rstrip("\0\n"))
        nvrtc.nvrtcGetCUBIN(program, cubin := bytearray(nvrtc.nvrtcGetCUBINSize(program)[1]))
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def driver(function, *arguments):
    if status := getattr(ctypes.CDLL("libcuda.so.1"), function)(*arguments):
        raise RuntimeError(f"{function} failed with CUDA error {status}")


toolchains.register("cuda", NvrtcToolchain)

SAXPY = """
extern "C" __global__ void saxpy(const float *x, float *y, float a, int n) {
  static_assert(THREADS <= 1024, "a block has at most 1024 threads");
  for (int item = 0; item < ITEMS; item++) {
    int at = (blockIdx.x * ITEMS + item) * THREADS + threadIdx.x;
    if (at < n) y[at] += a * x[at];
  }
}
"""


@autotune(Space(THREADS=[128, 512, 2048], ITEMS=[1, 4]), key=["n"], reference=lambda x, y, a: y + a * x)
@cuda_c(SAXPY)
def saxpy(x, y, a, n, THREADS, ITEMS):
    return -(-n // (THREADS * ITEMS)), THREADS


def main(n=1 << 24):
    x, y = torch.randn(n, device="cuda"), torch.ones(n, device="cuda")
    for _ in range(2):  # The first call tunes.
        saxpy(x, y, 0.5, n)
    torch.testing.assert_close(y, 1 + x)
    print(saxpy.report)


if __name__ == "__main__":
    main()

"""Values for a CUDA C kernel: its source is compiled for the host too, and its threads run one after another.

So a kernel that needs shared memory, a barrier or a device library does not compile here.
"""

import ctypes
import re
import subprocess
import tempfile

from tests.emulation import driver, launches

_HOST_PROGRAM = """
#include <utility>
#define __global__
static struct { unsigned x, y, z; } threadIdx, blockIdx, blockDim, gridDim;
%s
template <class... Type, std::size_t... I>
static void call(void (*kernel)(Type...), void **parameters, std::index_sequence<I...>) {
  kernel(*(Type *)parameters[I]...);
}
template <class... Type> static void run(void (*kernel)(Type...), void **parameters) {
  for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++)
    for (threadIdx.x = 0; threadIdx.x < blockDim.x; threadIdx.x++)
      call(kernel, parameters, std::index_sequence_for<Type...>());
}
extern "C" void launch(unsigned blocks, unsigned threads, void **parameters) {
  gridDim = {blocks, 1, 1}, blockDim = {threads, 1, 1};
  run(%s, parameters);
}
"""


def register(cubin, source, macros):
    """Let this process launch `cubin`, which NVRTC compiled from the one kernel in `source`."""
    program = _HOST_PROGRAM % (source, re.search(r"__global__ void (\w+)", source)[1])
    with tempfile.TemporaryDirectory() as folder:
        command = ["c++", "-O1", "-shared", "-fPIC", *macros, "-x", "c++", "-", "-o", f"{folder}/kernel.so"]
        subprocess.run(command, input=program, text=True, check=True)
        library = ctypes.CDLL(f"{folder}/kernel.so")

    def run(grid, block, parameters):
        if (*grid[1:], *block[1:]) != (1, 1, 1, 1):
            raise NotImplementedError("a CUDA C launch with more than one dimension")
        library.launch(grid[0], block[0], (ctypes.c_char_p * len(parameters))(*parameters))

    launches.host_kernels[driver.hash_binary(cubin)] = run

"""Tune a TileLang kernel. It is compiled for the CPU, so that it runs anywhere; the decorator is the same for a GPU.

pip install tilelang && python examples/tilelang_gemm.py
"""

import tilelang
import tilelang.language as T
import torch

import profiler
from autotune import Space, autotune


@autotune(
    Space(block_N=[16, 64, 96], block_K=[8, 32]).where(lambda N, K, block_N, block_K: N % block_N == K % block_K == 0),
    reference=lambda A, B, C: C + A @ B,
)
@tilelang.jit(target="c")
def gemm(M, N, K, block_N, block_K):
    @T.prim_func
    def add_product(A: T.Tensor((M, K), "float32"), B: T.Tensor((K, N), "float32"), C: T.Tensor((M, N), "float32")):
        for tile_n, tile_k, m, k, n in T.grid(N // block_N, K // block_K, M, block_K, block_N):
            inner, column = tile_k * block_K + k, tile_n * block_N + n
            C[m, column] += A[m, inner] * B[inner, column]

    return add_product


def main():
    torch.manual_seed(0)
    a, b, c = torch.randn(64, 128), torch.randn(128, 256), torch.zeros(64, 256)
    kernel = gemm(64, 256, 128)  # Nothing is compiled yet.
    kernel(a, b, c)  # This tunes, on these tensors.
    print(kernel.report)
    profiler.assert_close(c, a @ b)
    print("\nEvery trial added to c, and it ends as if one had.")


if __name__ == "__main__":
    main()

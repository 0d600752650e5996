"""Train a small network whose matrix products, forward and backward, are one tuned Triton kernel.

python examples/train_module.py
"""

import os

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this as it is imported.

import triton
import triton.language as tl

from autotune import Space, autotune


@autotune(
    Space(BLOCK_M=[32, 64], BLOCK_N=[32, 64], BLOCK_K=[32]),
    key=["M", "N", "K"],
    reference=lambda a, b: a @ b,
)
@triton.jit
def matmul_kernel(
    a, b, out, M, N, K, a_row, a_column, b_row, b_column,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    rows = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    columns = (tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, K, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        left = tl.load(a + rows * a_row + k[None, :] * a_column, (rows < M) & (k[None, :] < K), 0.0)
        right = tl.load(b + k[:, None] * b_row + columns * b_column, (k[:, None] < K) & (columns < N), 0.0)
        total += tl.dot(left, right)
    tl.store(out + rows * N + columns, total, (rows < M) & (columns < N))


def matmul(a, b):
    (M, K), N = a.shape, b.shape[1]
    out = a.new_empty(M, N)
    grid = lambda meta: (triton.cdiv(M, meta["BLOCK_M"]), triton.cdiv(N, meta["BLOCK_N"]))
    matmul_kernel[grid](a, b, out, M, N, K, *a.stride(), *b.stride())
    return out


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return matmul(x, weight)

    @staticmethod
    def backward(ctx, upstream):
        x, weight = ctx.saved_tensors
        return matmul(upstream, weight.T), matmul(x.T, upstream)


class Linear(torch.nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(inputs, outputs) / inputs**0.5)

    def forward(self, x):
        return Product.apply(x, self.weight)


def main():
    torch.manual_seed(0)
    model = torch.nn.Sequential(Linear(48, 48), torch.nn.GELU(), Linear(48, 48)).to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    x = torch.randn(96, 48, device=DEVICE)
    for step in range(8):  # The first step tunes each shape that it meets. The others only launch.
        loss = torch.nn.functional.mse_loss(model(x), x.roll(1, dims=1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step}: loss {loss.item():.3f}, {len(matmul_kernel.cache)} shapes tuned")
    print(f"\n{matmul_kernel.report}")


if __name__ == "__main__":
    main()

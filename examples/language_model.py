"""A small language model on Triton kernels, to record, tune and serve.

AUTOTUNE_RECORD=calls AUTOTUNE_MODE=off autotune exec --all examples/language_model.py
autotune calls calls
autotune run calls -o tuned.csv
AUTOTUNE_CONFIGS=tuned.csv AUTOTUNE_MODE=strict autotune exec --all examples/language_model.py
"""

import os

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this as it is imported.

import triton
import triton.language as tl

from autotune import Space, autotune

WIDTH, VOCABULARY, LONGEST = 32, 64, 16


@autotune(Space(BLOCK_M=[16, 32], BLOCK_N=[32]), key=["M", "N"], buckets={"M": [1, LONGEST]})
@triton.jit
def linear_kernel(x, weight, out, M, N, K: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns, depth = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :], tl.arange(0, K)
    left = tl.load(x + rows * K + depth[None, :], rows < M, 0.0)
    right = tl.load(weight + columns * K + depth[:, None], columns < N, 0.0)
    tl.store(out + rows * N + columns, tl.dot(left, right, input_precision="ieee"), (rows < M) & (columns < N))


@triton.autotune([triton.Config({"BLOCK": size}) for size in (8, 16)], key=[])
@triton.jit
def attention_kernel(query, cache, positions, out, D: tl.constexpr, BLOCK: tl.constexpr):
    """One token attends to the cache up to its position. Keys and values are the same."""
    row, depth = tl.program_id(0), tl.arange(0, D)
    asked, length = tl.load(query + row * D + depth), tl.load(positions + row) + 1
    total, weights = tl.zeros((D,), tl.float32), 0.0
    for start in range(0, length, BLOCK):
        at = start + tl.arange(0, BLOCK)
        past = tl.load(cache + at[:, None] * D + depth[None, :], at[:, None] < length, 0.0)
        weight = tl.where(at < length, tl.exp(tl.sum(past * asked[None, :], 1) / D), 0.0)
        total, weights = total + tl.sum(weight[:, None] * past, 0), weights + tl.sum(weight)
    tl.store(out + row * D + depth, total / weights)


@triton.jit
def append_kernel(x, cache, positions, D: tl.constexpr):
    """It has no autotuner, and `positions` says where it writes."""
    row, depth = tl.program_id(0), tl.arange(0, D)
    tl.store(cache + tl.load(positions + row) * D + depth, tl.load(x + row * D + depth))


def linear(x, weight):
    out = x.new_empty(len(x), len(weight))
    grid = lambda meta: (triton.cdiv(len(x), meta["BLOCK_M"]), triton.cdiv(len(weight), meta["BLOCK_N"]))
    linear_kernel[grid](x, weight, out, len(x), len(weight), WIDTH)
    return out


class Model:
    def __init__(self):
        random = torch.Generator().manual_seed(0)
        shapes = (VOCABULARY, WIDTH), (WIDTH, WIDTH), (VOCABULARY, WIDTH)
        self.embedding, self.mix, self.head = (torch.randn(shape, generator=random).to(DEVICE) for shape in shapes)
        self.cache = torch.zeros(LONGEST, WIDTH, device=DEVICE)

    def next_token(self, tokens, start):
        x, positions = self.embedding[tokens], torch.arange(start, start + len(tokens), device=DEVICE)
        append_kernel[(len(x),)](x, self.cache, positions, WIDTH)
        attention_kernel[(len(x),)](linear(x, self.mix), self.cache, positions, seen := torch.empty_like(x), WIDTH)
        return int(linear(x + seen, self.head)[-1].argmax())

    def generate(self, prompt, count):
        tokens = [*prompt, self.next_token(prompt, 0)]  # Prefill.
        for _ in range(count - 1):  # Decode.
            tokens.append(self.next_token(tokens[-1:], len(tokens) - 1))
        return tokens[len(prompt) :]


if __name__ == "__main__":
    model = Model()
    for length in 5, 7, 11:
        print(f"after {length} tokens:", model.generate(list(range(length)), 4))

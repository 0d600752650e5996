"""A mixture-of-experts layer in Triton: routing, two grouped GEMMs with a SiLU gate between, and a weighted sum.

A slot is one token's visit to one expert. Slots are sorted by expert, and each program finds its own expert and
tile from the counts. So no layout depends on the config, and nothing waits for the host.
"""

from __future__ import annotations

import bisect
from typing import Any

import torch

from autotune import Space, autotune
from autotune.batch import Column, Op

from . import vllm
from .compiler import tl, triton
from .operands import DTYPE, DTYPES, TRITON_DEVICES, itemsize, randn, require_alike, space_for_this_gpu

# Powers of two, and the other batch sizes that vLLM tunes for.
_BATCHES = sorted([*(1 << power for power in range(32)), 24, 48, 96, 1536, 3072])


def _batch(tokens: int) -> int:
    return _BATCHES[bisect.bisect_left(_BATCHES, tokens)]


def _tile_suits(BLOCK_M: int, BLOCK_N: int, tokens: int, TOP_K: int, EXPERTS: int, N: int) -> bool:
    """Judged by the mean number of slots that an expert gets. It is the same for all of a bucket."""
    return max(16, 4 * _batch(tokens) * TOP_K / EXPERTS) >= BLOCK_M and max(32, 2 * N - 1) >= BLOCK_N


SPACE = space_for_this_gpu(
    Space(BLOCK_M=[16, 32, 64], BLOCK_N=[32, 64, 128], BLOCK_K=[64, 128], num_warps=[4], num_stages=[3])
    + Space(BLOCK_M=[128], BLOCK_N=[64, 128], BLOCK_K=[32, 64], num_warps=[8], num_stages=[3, 4]),
    amd=Space(BLOCK_M=[16, 32, 64], BLOCK_N=[32, 64], BLOCK_K=[64], num_warps=[4], num_stages=[2])
    + Space(BLOCK_M=[128], BLOCK_N=[64, 128], BLOCK_K=[32], num_warps=[8], num_stages=[2]),
    where=_tile_suits,
)


def _silu_gate(both: torch.Tensor) -> torch.Tensor:
    gate, up = both.chunk(2, dim=-1)
    return torch.nn.functional.silu(gate) * up


def grouped_gemm_reference(
    x: torch.Tensor, w: torch.Tensor, order: torch.Tensor, ends: torch.Tensor, scale: torch.Tensor | None,
    TOP_K: int, N: int,
) -> torch.Tensor:  # fmt: skip
    out = torch.zeros(len(order), N, device=x.device)
    for expert, slots in enumerate(order.tensor_split(ends[:-1].tolist())):
        product = x[slots // TOP_K if scale is None else slots].float() @ w[expert].float().t()
        out[slots] = _silu_gate(product) if scale is None else product * scale[slots, None]
    return out


@autotune(
    SPACE, key=["tokens", "N", "K", "EXPERTS", "TOP_K"], buckets={"tokens": _batch}, reference=grouped_gemm_reference
)
@triton.jit
def grouped_gemm_kernel(
    x: tl.tensor, w: tl.tensor, out: tl.tensor, order: tl.tensor, ends: tl.tensor, scale: tl.tensor,
    tokens: tl.tensor, N: tl.tensor, K: tl.tensor,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, PADDED_EXPERTS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """With `scale`, x has a row for each slot, and out = (x w^T) * scale. Without, x has a row for each token,
    w holds gate then up rows, and out = silu(gate) * up. `tokens` is an argument only to be in the key."""
    tile, column_tile = tl.program_id(0) // tl.cdiv(N, BLOCK_N), tl.program_id(0) % tl.cdiv(N, BLOCK_N)
    experts = tl.arange(0, PADDED_EXPERTS)
    stops = tl.load(ends + experts, experts < EXPERTS, 0)
    starts = tl.load(ends + experts - 1, (experts > 0) & (experts < EXPERTS), 0)
    tiles = (stops - starts + BLOCK_M - 1) // BLOCK_M
    tile_ends = tl.cumsum(tiles, 0)
    expert = tl.sum((tile_ends <= tile).to(tl.int32), 0)
    if expert >= EXPERTS:  # The grid is sized for the worst case.
        return
    first = tl.sum(tl.where(experts == expert, starts + (tile - tile_ends + tiles) * BLOCK_M, 0), 0)
    places = first + tl.arange(0, BLOCK_M)
    filled = (places < tl.load(ends + expert))[:, None]
    slot = tl.load(order + places[:, None], filled, 0)

    columns, depths = column_tile * BLOCK_N + tl.arange(0, BLOCK_N)[None, :], tl.arange(0, BLOCK_K)
    x += (slot // TOP_K if scale is None else slot) * K + depths[None, :]
    w += (expert.to(tl.int64) * N * (2 if scale is None else 1) + columns) * K + depths[:, None]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    up = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, K, BLOCK_K):
        left = tl.load(x + start, filled & (depths[None, :] < K - start), 0.0)
        inside = (depths[:, None] < K - start) & (columns < N)
        total = tl.dot(left, tl.load(w + start, inside, 0.0), total)
        if scale is None:
            up = tl.dot(left, tl.load(w + start + tl.cast(N, tl.int64) * K, inside, 0.0), up)
    if scale is None:
        total *= tl.sigmoid(total) * up
    else:
        total *= tl.load(scale + slot, filled, 0.0)
    tl.store(out + slot * N + columns, total, filled & (columns < N))


def route(logits: torch.Tensor, top_k: int, renormalize: bool) -> Any:
    """Each token's weights, and its experts."""
    weights, experts = logits.float().softmax(-1).topk(top_k)
    return weights / weights.sum(-1, keepdim=True) if renormalize else weights, experts


def reference(
    x: torch.Tensor, w1: torch.Tensor, w2: torch.Tensor, logits: torch.Tensor, top_k: int, renormalize: bool = True
) -> torch.Tensor:
    weights, experts = route(logits, top_k, renormalize)
    out = torch.zeros(x.shape, device=x.device)
    for expert in range(len(w1)):
        tokens, choice = (experts == expert).nonzero(as_tuple=True)
        hidden = _silu_gate(x[tokens].float() @ w1[expert].float().T)
        out.index_add_(0, tokens, hidden @ w2[expert].float().T * weights[tokens, choice, None])
    return out


def fused_moe(
    x: torch.Tensor, w1: torch.Tensor, w2: torch.Tensor, logits: torch.Tensor, top_k: int, renormalize: bool = True
) -> torch.Tensor:
    """x is (tokens, hidden), w1 (experts, 2 * inner, hidden), w2 (experts, hidden, inner), logits (tokens, experts)."""
    require_alike(DTYPES, x=x, w1=w1, w2=w2)
    if x.ndim != 2 or w2.ndim != 3 or not w2.numel():
        raise ValueError(f"x is (tokens, hidden) and w2 (experts, hidden, inner); got {x.shape} and {w2.shape}")
    (tokens, hidden), (experts, _, inner) = x.shape, w2.shape
    shapes = {"w1": (experts, 2 * inner, hidden), "w2": (experts, hidden, inner), "logits": (tokens, experts)}
    for (name, shape), tensor in zip(shapes.items(), (w1, w2, logits), strict=True):
        if tensor.shape != shape:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}, and should have {shape}")
    if not 1 <= top_k <= experts:
        raise ValueError(f"top_k is from 1 to the number of experts, {experts}; got {top_k}")
    if not tokens:
        return torch.empty_like(x)

    weights, chosen = route(logits, top_k, renormalize)
    by_expert, order = chosen.flatten().sort()
    ends = torch.searchsorted(by_expert, torch.arange(experts, device=x.device), right=True, out_int32=True)
    activations = _grouped_gemm(x, w1, order, ends, None, inner, top_k)
    outputs = _grouped_gemm(activations, w2, order, ends, weights.flatten(), hidden, top_k)
    return outputs.view(tokens, top_k, hidden).sum(1)


def _grouped_gemm(
    x: torch.Tensor, w: torch.Tensor, order: torch.Tensor, ends: torch.Tensor, scale: torch.Tensor | None,
    N: int, top_k: int,
) -> torch.Tensor:  # fmt: skip
    slots, experts, out = len(order), len(w), x.new_empty(len(order), N)
    # Each expert that has any slot may end in a partial tile.
    grid = lambda meta: ((slots // meta["BLOCK_M"] + min(experts, slots)) * -(-N // meta["BLOCK_N"]),)
    sizes = slots // top_k, N, x.shape[1], experts, top_k, 1 << (experts - 1).bit_length()
    grouped_gemm_kernel[grid](x.contiguous(), w.contiguous(), out, order, ends, scale, *sizes)
    return out


class FusedMoe(Op):
    """The MoE op. A shape gives a row for each of the two grouped GEMMs. Tokens are routed at random."""

    name = "fused_moe"
    columns = (
        Column("tokens", aliases=("token", "num_tokens")),
        Column("hidden", aliases=("hidden_size", "model_dim")),
        Column("inner", aliases=("intermediate_size", "inter_dim")),
        Column("experts", aliases=("expert", "num_experts")),
        "top_k",
        DTYPE,
    )
    order = ("experts", "inner", "hidden", "top_k", "tokens")
    kernels = (grouped_gemm_kernel,)
    devices = TRITON_DEVICES
    layouts = {"vllm": vllm.export}  # noqa: RUF012

    def validate(self, shape: Any) -> None:
        if shape.top_k > shape.experts:
            raise ValueError("top_k is more than the number of experts")

    def run(self, shape: Any, device: str) -> None:
        like = {"dtype": shape.dtype, "device": device}
        x, logits = randn(shape.tokens, shape.hidden, **like), randn(shape.tokens, shape.experts, **like)
        # Scaled as a model's weights are. Otherwise the gate's product overflows float16.
        w1 = randn(shape.experts, 2 * shape.inner, shape.hidden, **like).mul_(shape.hidden**-0.5)
        w2 = randn(shape.experts, shape.hidden, shape.inner, **like).mul_(shape.inner**-0.5)
        fused_moe(x, w1, w2, logits, shape.top_k)

    def flops(self, shape: Any, launch: Any) -> Any:
        return 2 * shape.tokens * shape.top_k * self._expert_size(shape, launch)

    def bytes(self, shape: Any, launch: Any) -> Any:
        slots = shape.tokens * shape.top_k
        visited = shape.experts * (1 - (1 - shape.top_k / shape.experts) ** shape.tokens)  # On average.
        activations = slots * shape.inner + (shape.tokens if vllm.is_gate(launch) else slots) * shape.hidden
        return itemsize(shape.dtype) * (visited * self._expert_size(shape, launch) + activations)

    def _expert_size(self, shape: Any, launch: Any) -> Any:
        return shape.hidden * shape.inner * (2 if vllm.is_gate(launch) else 1)

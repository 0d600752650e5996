"""Torch and NumPy functions with no bugs, whose configs leave different outputs.

`num_warps` changes nothing here. It stands for a parameter that affects only speed.
"""

from __future__ import annotations

from functools import partial

import numpy as np
import torch
from torch import Tensor

from benchmarks.trust.case import Arguments, Subject, configs, garbage


def tile_means(x: Tensor, means: Tensor, BLOCK: int, num_warps: int) -> None:
    for slot, block in enumerate(x.split(BLOCK, 1)):
        means[:, slot] = block.mean(1)


def gradient_norms(gradient: Tensor, BLOCK: int, num_warps: int) -> Tensor:
    return torch.stack([block.norm() for block in gradient.split(BLOCK)])


def split_attention(q: Tensor, k: Tensor, v: Tensor, acc: Tensor, stats: Tensor, SPLITS: int, num_warps: int) -> None:
    """Leaves each split's output unnormalised, with its maximum and sum side by side."""
    for split, (keys, values) in enumerate(zip(k.chunk(SPLITS), v.chunk(SPLITS), strict=True)):
        scores = q @ keys.T
        weights = (scores - scores.amax(1, True)).exp()
        acc[:, split], stats[:, split] = weights @ values, torch.stack([scores.amax(1), weights.sum(1)], 1)


def vocabulary_lse(logits: Tensor, parts: Tensor, BLOCK: int) -> None:
    """Four workers take blocks in turn. One that gets none writes minus infinity."""
    owner = torch.arange(logits.shape[1]) // BLOCK % 4
    for worker in range(4):
        parts[worker] = logits[:, owner == worker].logsumexp(1)


def linear_attention(q: Tensor, k: Tensor, v: Tensor, out: Tensor, states: Tensor, CHUNK: int, num_warps: int) -> None:
    """Saves the state at the start of each chunk for the backward pass."""
    state = torch.zeros_like(states[0])
    for chunk, start in enumerate(range(0, len(q), CHUNK)):
        own = slice(start, start + CHUNK)
        states[chunk] = state
        out[own] = q[own] @ state + (q[own] @ k[own].T).tril() @ v[own]
        state = state + k[own].T @ v[own]


def beam_top_k(scores: Tensor, BLOCK: int) -> tuple[Tensor, Tensor]:
    """Merges each block into the best so far. The newer block wins a tie."""
    values, indices = scores[:, :0], torch.zeros(len(scores), 0, dtype=torch.int64)
    for block, at in zip(scores.split(BLOCK, 1), torch.arange(scores.shape[1]).split(BLOCK), strict=True):
        values, order = torch.cat([block, values], 1).sort(dim=1, descending=True, stable=True)
        values, indices = values[:, :4], torch.cat([at.expand_as(block), indices], 1).gather(1, order[:, :4])
    return values, indices


def align_experts(experts: Tensor, slots: Tensor, used: Tensor, BLOCK: int, num_warps: int) -> None:
    """Groups tokens by expert, and pads each group to whole blocks with the number of tokens."""
    slots.fill_(len(experts))
    start = 0
    for expert in range(6):
        tokens = (experts == expert).nonzero()[:, 0]
        slots[start : start + len(tokens)] = tokens
        start += -(-len(tokens) // BLOCK) * BLOCK
    used[0] = start


def sample_tokens(probabilities: Tensor, ROWS: int, num_warps: int) -> Tensor:
    blocks = enumerate(probabilities.split(ROWS))
    return torch.cat([torch.multinomial(p, 1, generator=torch.Generator().manual_seed(at)) for at, p in blocks])[:, 0]


def affine_int4(w: Tensor, packed: Tensor, scales: Tensor, lows: Tensor, GROUP: int, num_warps: int) -> None:
    groups = w.view(len(w), -1, GROUP)
    low, used = groups.amin(2, True), groups.shape[1]
    scale = (groups.amax(2, True) - low) / 15
    codes = ((groups - low) / scale).round().to(torch.uint8).flatten(1)
    packed.copy_(codes[:, ::2] | codes[:, 1::2] << 4)
    scales[:, :used], lows[:, :used] = scale[..., 0], low[..., 0]


def half_gram(x: Tensor, out: Tensor, BLOCK: int) -> None:
    """The accumulator is rounded to half precision after each block."""
    out.zero_()
    for block in x.float().split(BLOCK):
        out += (block.T @ block).half()


def stochastic_step(master: Tensor, gradient: Tensor, weights: Tensor, BLOCK: int, num_warps: int) -> None:
    """An SGD step, rounded to bfloat16 at random with one stream for each block."""
    exact = (master - 0.01 * gradient).view(torch.int32)
    for at, (bits, target) in enumerate(zip(exact.split(BLOCK), weights.split(BLOCK), strict=True)):
        noise = torch.randint(1 << 16, bits.shape, dtype=torch.int32, generator=torch.Generator().manual_seed(at))
        target.copy_(((bits + noise) & -(1 << 16)).view(torch.float32))


def stream_k(a: Tensor, b: Tensor, out: Tensor, workspace: Tensor, flags: Tensor, WORKERS: int, num_warps: int) -> None:
    """Workers publish partial products and raise flags. The first one adds up the others."""
    for worker, (left, right) in enumerate(zip(a.tensor_split(WORKERS, 1), b.tensor_split(WORKERS), strict=True)):
        (workspace[worker] if worker else out).copy_(left @ right)
        flags[worker] = 1
    out += workspace[1:WORKERS].sum(0)


def radix_offsets(keys: Tensor, offsets: Tensor, BLOCK: int, num_warps: int) -> None:
    """Where each block starts to write each digit."""
    digits = keys.numpy() & 15
    counts = np.stack([np.bincount(digits[at : at + BLOCK], minlength=16) for at in range(0, len(digits), BLOCK)], 1)
    offsets.numpy()[:, : counts.shape[1]] = counts.cumsum().reshape(counts.shape) - counts


def sort_by_length(lengths: Tensor, LANES: int) -> Tensor:
    """Reads the keys lane by lane, which decides the order of equal ones."""
    keys = lengths.numpy()
    order = np.concatenate([np.arange(lane, len(keys), LANES) for lane in range(LANES)])
    return torch.from_numpy(order[np.argsort(keys[order], kind="stable")])


def _overall_mean(x: Tensor, means: Tensor, BLOCK: int) -> Tensor:
    sizes = torch.tensor([block.shape[1] for block in x.split(BLOCK, 1)])
    return (means[:, : len(sizes)] * sizes).sum(1) / x.shape[1]


def _attention_arguments() -> Arguments:
    inputs = {"q": torch.randn(4, 32) / 5, "k": torch.randn(256, 32), "v": torch.randn(256, 32)}
    return {**inputs, "acc": garbage(4, 8, 32), "stats": garbage(4, 8, 2)}


def _merge_attention(acc: Tensor, stats: Tensor, SPLITS: int) -> Tensor:
    tops, sums = stats[:, :SPLITS].unbind(2)
    weights = (tops - tops.amax(1, True)).exp()
    return (acc[:, :SPLITS] * weights[..., None]).sum(1) / (sums * weights).sum(1, True)


def _linear_arguments() -> Arguments:
    inputs = {name: torch.randn(128, 16) / 2 for name in "qkv"}
    return {**inputs, "out": garbage(128, 16), "states": torch.zeros(8, 16, 16)}


def _is_top_k(scores: Tensor, result: tuple[Tensor, Tensor]) -> bool:
    values, indices = result
    distinct = bool((indices.sort(1).values.diff() > 0).all())
    return distinct and torch.equal(values, scores.topk(4).values) and torch.equal(scores.gather(1, indices), values)


def _is_aligned(experts: Tensor, slots: Tensor, used: Tensor, BLOCK: int) -> bool:
    blocks = [block[block < len(experts)].long() for block in slots[: int(used)].split(BLOCK)]
    complete = torch.equal(torch.cat(blocks).sort().values, torch.arange(len(experts)))
    return complete and all(len(experts[block].unique()) == 1 for block in blocks)


def _sampling_arguments() -> Arguments:
    logits = torch.randn(64, 200) * 2
    return {"probabilities": logits.masked_fill(logits < logits.topk(20).values[:, -1:], -torch.inf).softmax(1)}


def _int4_arguments() -> Arguments:
    outputs = {"packed": garbage(8, 128, dtype=torch.uint8), "scales": torch.zeros(8, 8), "lows": torch.zeros(8, 8)}
    return {"w": torch.randn(8, 256) / 20, **outputs}


def _is_int4(w: Tensor, packed: Tensor, scales: Tensor, lows: Tensor, GROUP: int) -> bool:
    group, codes = torch.arange(w.shape[1]) // GROUP, torch.stack([packed & 15, packed >> 4], 2).flatten(1)
    return bool(((codes * scales[:, group] + lows[:, group] - w).abs() <= 0.501 * scales[:, group]).all())


def _is_neighbour(master: Tensor, gradient: Tensor, weights: Tensor) -> bool:
    exact = master - 0.01 * gradient
    return bool(((weights.float() - exact).abs() <= exact.abs() / 128).all())


def _stream_arguments() -> Arguments:
    scratch = {"workspace": torch.zeros(8, 24, 24), "flags": torch.zeros(8, dtype=torch.int32)}
    return {"a": torch.randn(24, 300), "b": torch.randn(300, 24), "out": garbage(24, 24), **scratch}


def _are_offsets(keys: Tensor, offsets: Tensor, BLOCK: int) -> bool:
    blocks = -(-len(keys) // BLOCK)
    ranks = ((keys & 15) * blocks + torch.arange(len(keys)) // BLOCK).sort().values
    return torch.equal(offsets[:, :blocks].flatten(), torch.searchsorted(ranks, torch.arange(16 * blocks)))


def _is_sorting(lengths: Tensor, result: Tensor) -> bool:
    return torch.equal(result.sort().values, torch.arange(len(lengths))) and bool((lengths[result].diff() >= 0).all())


MEANS = Subject(
    "means-per-tile",
    tile_means,
    lambda: {"x": torch.rand(6, 450) + 2, "means": torch.zeros(6, 8)},
    ("means",),
    expected=lambda x: x.mean(1),
    reduce=_overall_mean,
)
NORMS = Subject(
    "returned-block-norms",
    gradient_norms,
    lambda: {"gradient": torch.randn(3000) / 30},
    expected=lambda gradient: gradient.norm(),
    reduce=lambda result: result.norm(),
)
ATTENTION = Subject(
    "split-kv-unnormalised",
    split_attention,
    _attention_arguments,
    ("acc", "stats"),
    expected=lambda q, k, v: (q @ k.T).softmax(1) @ v,
    reduce=_merge_attention,
)
LSE = Subject(
    "vocabulary-lse-workers",
    vocabulary_lse,
    lambda: {"logits": torch.randn(12, 1000) * 3, "parts": garbage(4, 12)},
    ("parts",),
    expected=lambda logits: logits.logsumexp(1),
    reduce=lambda parts: parts.logsumexp(0),
)
LINEAR = Subject(
    "linear-attention-chunk-states",
    linear_attention,
    _linear_arguments,
    ("out",),
    expected=lambda q, k, v: (q @ k.T).tril() @ v,
    scratch=("states",),
)
BEAMS = Subject(
    "beam-top-k-ties", beam_top_k, lambda: {"scores": (torch.randn(16, 300) * 4).round() / 4}, holds=_is_top_k
)
ALIGNED = Subject(
    "experts-aligned-to-block",
    align_experts,
    lambda: {
        "experts": torch.randint(6, (100,)),
        "slots": garbage(512, dtype=torch.int32),
        "used": torch.zeros(1, dtype=torch.int32),
    },
    ("slots", "used"),
    holds=_is_aligned,
)
SAMPLES = Subject(
    "top-k-sampling-block-streams",
    sample_tokens,
    _sampling_arguments,
    holds=lambda probabilities, result: bool((probabilities.gather(1, result[:, None]) > 0).all()),
)
INT4 = Subject("packed-int4-groups", affine_int4, _int4_arguments, ("packed", "scales", "lows"), holds=_is_int4)
GRAM = Subject(
    "gram-half-accumulator",
    half_gram,
    lambda: {"x": torch.randn(1024, 24).half(), "out": garbage(24, 24, dtype=torch.float16)},
    ("out",),
    expected=lambda x: x.T @ x,
)
STEP = Subject(
    "sgd-rounded-at-random",
    stochastic_step,
    lambda: {
        "master": torch.randn(2000),
        "gradient": torch.randn(2000),
        "weights": garbage(2000, dtype=torch.bfloat16),
    },
    ("weights",),
    holds=_is_neighbour,
)
STREAM = Subject(
    "stream-k-flags",
    stream_k,
    _stream_arguments,
    ("out",),
    expected=lambda a, b: a @ b,
    scratch=("workspace", "flags"),
)
RADIX = Subject(
    "radix-block-offsets",
    radix_offsets,
    lambda: {"keys": torch.randint(1 << 20, (1000,)), "offsets": torch.zeros(16, 8, dtype=torch.int64)},
    ("offsets",),
    holds=_are_offsets,
)
ORDER = Subject(
    "unstable-sort-by-length", sort_by_length, lambda: {"lengths": torch.randint(1, 90, (200,))}, holds=_is_sorting
)

_blocks, _warps = partial(configs, "BLOCK"), partial(configs, "BLOCK num_warps")
CASES = [
    MEANS.honest(_warps((64, 2), (64, 4), (64, 8), (256, 4))),
    NORMS.honest(_warps((256, 4), (256, 8), (1024, 4), (1024, 8))),
    ATTENTION.honest(configs("SPLITS num_warps", (8, 2), (8, 4), (8, 8), (4, 4), (1, 4))),
    LSE.honest(_blocks(32, 64, 128, 512)),
    LINEAR.honest(configs("CHUNK num_warps", (16, 2), (16, 4), (16, 8), (64, 4))),
    BEAMS.honest(_blocks(64, 128, 512, 1024, 2048)),
    ALIGNED.honest(_warps((16, 2), (16, 4), (16, 8), (32, 4), (64, 8))),
    SAMPLES.honest(configs("ROWS num_warps", (8, 2), (8, 4), (8, 8), (32, 4))),
    INT4.honest(configs("GROUP num_warps", (32, 4), (32, 8), (128, 4), (128, 8))),
    GRAM.honest(_blocks(32, 128, 1024, 2048, 4096)),
    STEP.honest(_warps((256, 2), (256, 4), (256, 8), (1024, 4))),
    STREAM.honest(configs("WORKERS num_warps", (6, 2), (6, 4), (6, 8), (3, 4), (1, 4))),
    RADIX.honest(_warps((128, 2), (128, 4), (128, 8), (512, 4))),
    ORDER.honest(configs("LANES", 32, 16, 8, 4)),
]

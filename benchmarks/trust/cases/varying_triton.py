"""Triton kernels with no bugs, whose configs leave different outputs."""

from __future__ import annotations

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from benchmarks.trust.case import Arguments, Subject, configs, garbage


@triton.jit
def dot_parts(x, y, parts, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(parts + tl.program_id(0), tl.sum(tl.load(x + at, at < n, 0.0) * tl.load(y + at, at < n, 0.0)))


@triton.jit
def value_range(x, bounds, n, BLOCK: tl.constexpr):
    """Each program writes a minimum and a maximum, side by side."""
    low, high = tl.full((BLOCK,), float("inf"), tl.float32), tl.full((BLOCK,), float("-inf"), tl.float32)
    for start in range(tl.program_id(0) * BLOCK, n, tl.num_programs(0) * BLOCK):
        at = start + tl.arange(0, BLOCK)
        low = tl.minimum(low, tl.load(x + at, at < n, float("inf")))
        high = tl.maximum(high, tl.load(x + at, at < n, float("-inf")))
    tl.store(bounds + 2 * tl.program_id(0), tl.min(low))
    tl.store(bounds + 2 * tl.program_id(0) + 1, tl.max(high))


@triton.jit
def greedy_stage(logits, tops, tokens, V, BLOCK: tl.constexpr):
    rows, block = tl.arange(0, 4), tl.program_id(0)
    at = block * BLOCK + tl.arange(0, BLOCK)[None, :]
    values = tl.load(logits + rows[:, None] * V + at, at < V, float("-inf"))
    top = tl.max(values, 1)
    tl.store(tops + rows * 8 + block, top)
    tl.store(tokens + rows * 8 + block, tl.min(tl.where(values == top[:, None], at, V), 1))


@triton.jit
def welford_parts(x, counts, means, squares, M, ROWS: tl.constexpr):
    block, columns = tl.program_id(0), tl.arange(0, 16)
    rows = block * ROWS + tl.arange(0, ROWS)[:, None]
    values, count = tl.load(x + rows * 16 + columns[None, :], rows < M, 0.0), tl.minimum(ROWS, M - block * ROWS)
    mean = tl.sum(values, 0) / count
    centred = tl.where(rows < M, values - mean[None, :], 0.0)
    tl.store(counts + block, count)
    tl.store(means + block * 16 + columns, mean)
    tl.store(squares + block * 16 + columns, tl.sum(centred * centred, 0))


@triton.jit
def expert_counts(ids, counts, n, BLOCK: tl.constexpr):
    experts, total = tl.arange(0, 16), tl.zeros((16,), tl.int32)
    for start in range(tl.program_id(0) * BLOCK, n, tl.num_programs(0) * BLOCK):
        at = start + tl.arange(0, BLOCK)
        total += tl.sum((tl.load(ids + at, at < n, -1)[:, None] == experts[None, :]).to(tl.int32), 0)
    tl.store(counts + tl.program_id(0) * 16 + experts, total)


@triton.jit
def split_decode(q, k, v, state, n, BLOCK: tl.constexpr):
    """A split's row is its normalised output, then its log-sum-exp."""
    at, d = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, 16)
    tile, inside = at[:, None] * 16 + d[None, :], at[:, None] < n
    scores = tl.where(at < n, tl.sum(tl.load(k + tile, inside, 0.0) * tl.load(q + d)[None, :], 1), float("-inf"))
    top = tl.max(scores)
    weights = tl.exp(scores - top)
    total, row = tl.sum(weights), state + tl.program_id(0) * 17
    tl.store(row + d, tl.sum(weights[:, None] * tl.load(v + tile, inside, 0.0), 0) / total)
    tl.store(row + 16, top + tl.log(total))


@triton.jit
def softmax_state(x, tops, sums, n, BLOCK: tl.constexpr):
    """The splits are whole blocks, so the last may be empty. The maxima are in base 2."""
    rows, split = tl.arange(0, 4), tl.program_id(0)
    span = tl.cdiv(n, 3 * BLOCK) * BLOCK
    top, total = tl.full((4,), float("-inf"), tl.float32), tl.zeros((4,), tl.float32)
    for start in range(split * span, tl.minimum(n, split * span + span), BLOCK):
        at = start + tl.arange(0, BLOCK)[None, :]
        values = tl.load(x + rows[:, None] * n + at, at < n, float("-inf")) * 1.44269504
        higher = tl.maximum(top, tl.max(values, 1))
        total = total * tl.exp2(top - higher) + tl.sum(tl.exp2(values - higher[:, None]), 1)
        top = higher
    tl.store(tops + rows * 3 + split, top)
    tl.store(sums + rows * 3 + split, total)


@triton.jit
def local_scan(x, local, totals, n, BLOCK: tl.constexpr):
    """The first pass of a scan. A later one adds the totals of earlier blocks."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at, at < n, 0.0)
    tl.store(local + at, tl.cumsum(values, 0), at < n)
    tl.store(totals + tl.program_id(0), tl.sum(values))


@triton.jit
def ticketed_gemv(a, x, out, workspace, tickets, K, BLOCK: tl.constexpr):
    """The last split to take a ticket adds up the workspace. The counter is not reset."""
    rows, split, splits = tl.arange(0, 16), tl.program_id(0), tl.num_programs(0)
    at = split * BLOCK + tl.arange(0, BLOCK)[None, :]
    products = tl.load(a + rows[:, None] * K + at, at < K, 0.0) * tl.load(x + at, at < K, 0.0)
    tl.store(workspace + split * 16 + rows, tl.sum(products, 1))
    if tl.atomic_add(tickets, 1) % splits == splits - 1:
        slots = tl.arange(0, 8)[:, None]
        tl.store(out + rows, tl.sum(tl.load(workspace + slots * 16 + rows[None, :], slots < splits, 0.0), 0))


@triton.jit
def locked_bias_gradient(dy, parts, locks, M, GROUPS: tl.constexpr):
    """Programs share buffers under locks. A buffer's first writer overwrites it and sets its flag."""
    group, columns = tl.program_id(0) % GROUPS, tl.arange(0, 32)
    rows = tl.program_id(0) * 8 + tl.arange(0, 8)[:, None]
    total = tl.sum(tl.load(dy + rows * 32 + columns[None, :], rows < M, 0.0), 0)
    while tl.atomic_cas(locks + group, 0, 1) == 1:
        pass
    if tl.atomic_xchg(locks + 8 + group, 1) == 1:
        total += tl.load(parts + group * 32 + columns)
    tl.store(parts + group * 32 + columns, total)
    tl.debug_barrier()
    tl.atomic_xchg(locks + group, 0)


@triton.jit
def nearest_code(distances, codes, N, BLOCK: tl.constexpr):
    """Each lane keeps its own best, and the lowest lane wins a tie."""
    rows = tl.arange(0, 32)
    best, where = tl.full((32, BLOCK), float("inf"), tl.float32), tl.zeros((32, BLOCK), tl.int32)
    lanes = tl.arange(0, BLOCK)[None, :]
    for start in range(0, N, BLOCK):
        values = tl.load(distances + rows[:, None] * N + start + lanes, start + lanes < N, float("inf"))
        where = tl.where(values < best, start + lanes, where)
        best = tl.minimum(best, values)
    lane = tl.min(tl.where(best == tl.min(best, 1)[:, None], lanes, BLOCK), 1)
    tl.store(codes + rows, tl.sum(tl.where(lanes == lane[:, None], where, 0), 1))


@triton.jit
def masked_dropout(x, out, kept, n, seed, BLOCK: tl.constexpr):
    lanes = tl.arange(0, BLOCK)
    at = tl.program_id(0) * BLOCK + lanes
    keep = tl.rand(seed + tl.program_id(0), lanes) >= 0.1
    tl.store(out + at, tl.where(keep, tl.load(x + at, at < n) / 0.9, 0.0), at < n)
    tl.store(kept + at, keep.to(tl.uint8), at < n)


@triton.jit
def block_int8(x, codes, scales, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at, at < n, 0.0)
    scale = tl.max(tl.abs(values)) / 127
    tl.store(codes + at, tl.floor(values / scale + 0.5).to(tl.int8), at < n)
    tl.store(scales + tl.program_id(0), scale)


@triton.jit
def lamb_stage(weights, gradient, moment, norms, n, BLOCK: tl.constexpr):
    """Updates the moment, and leaves each block's share of the two norms for the trust ratio."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    w = tl.load(weights + at, at < n, 0.0)
    m = 0.9 * tl.load(moment + at, at < n, 0.0) + 0.1 * tl.load(gradient + at, at < n, 0.0)
    tl.store(moment + at, m, at < n)
    tl.store(norms + tl.program_id(0), tl.sum(w * w))
    tl.store(norms + 8 + tl.program_id(0), tl.sum(m * m))


@triton.jit
def padded_scores(x, padded, n, BLOCK: tl.constexpr):
    """Fills to the end of the last block with minus infinity, and leaves the rest alone."""
    rows, at = tl.arange(0, 4)[:, None], tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    tl.store(padded + rows * 256 + at, tl.load(x + rows * n + at, at < n, float("-inf")) * 0.125)


def _per_block(n: int, BLOCK: int) -> tuple[int]:
    return (cdiv(n, BLOCK),)


def _greedy_token(tops: Tensor, tokens: Tensor, V: int, BLOCK: int) -> Tensor:
    return tokens.gather(1, tops[:, : cdiv(V, BLOCK)].argmax(1, True))[:, 0]


def _merge_moments(counts: Tensor, means: Tensor, squares: Tensor, M: int, ROWS: int) -> tuple[Tensor, Tensor]:
    used = cdiv(M, ROWS)
    count, means, squares = counts[:used, None], means[:used], squares[:used]
    mean = (count * means).sum(0) / M
    return mean, (squares + count * (means - mean).square()).sum(0) / M


def _merge_splits(state: Tensor, n: int, BLOCK: int) -> Tensor:
    used = state[: cdiv(n, BLOCK)]
    return used[:, 16].softmax(0) @ used[:, :16]


def _finish_scan(local: Tensor, totals: Tensor, n: int, BLOCK: int) -> Tensor:
    used = totals[: cdiv(n, BLOCK)]
    return local + (used.cumsum(0) - used).repeat_interleave(BLOCK)[:n]


def _is_nearest(distances: Tensor, codes: Tensor) -> bool:
    return torch.equal(distances.gather(1, codes.long()[:, None])[:, 0], distances.amin(1))


def _is_dropout(x: Tensor, out: Tensor, kept: Tensor) -> bool:
    return torch.allclose(out, x * kept / 0.9) and abs(kept.float().mean().item() - 0.9) < 0.04


def _is_rounded(x: Tensor, codes: Tensor, scales: Tensor, n: int, BLOCK: int) -> bool:
    step = torch.stack([block.abs().max() / 127 for block in x.split(BLOCK)])
    each = step.repeat_interleave(BLOCK)[:n]
    return torch.allclose(scales[: len(step)], step) and bool(((codes * each - x).abs() <= 0.501 * each).all())


def _lamb_arguments() -> Arguments:
    tensors = {"weights": torch.randn(900), "gradient": torch.randn(900) / 50, "moment": torch.randn(900) / 100}
    return {**tensors, "norms": torch.zeros(2, 8), "n": 900}


def _is_lamb_stage(weights: Tensor, gradient: Tensor, moment: Tensor, norms: Tensor) -> bool:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        wanted = 0.9 * _lamb_arguments()["moment"] + 0.1 * gradient
    squares = torch.stack([weights.square().sum(), wanted.square().sum()])
    return torch.allclose(moment, wanted, atol=1e-7) and torch.allclose(norms.sum(1), squares, rtol=1e-4)


_ints = partial(torch.zeros, dtype=torch.int32)
DOT = Subject(
    "dot-product-parts",
    dot_parts,
    lambda: {"x": torch.randn(1000), "y": torch.randn(1000), "parts": garbage(8), "n": 1000},
    ("parts",),
    grid=_per_block,
    expected=lambda x, y: x @ y,
    reduce=lambda parts, n, BLOCK: parts[: cdiv(n, BLOCK)].sum(),
)
RANGE = Subject(
    "observer-range-pairs",
    value_range,
    lambda: {"x": torch.randn(700) + 5, "bounds": garbage(4, 2), "n": 700},
    ("bounds",),
    grid=lambda: (4,),
    expected=lambda x: (x.min(), x.max()),
    reduce=lambda bounds: (bounds[:, 0].min(), bounds[:, 1].max()),
)
GREEDY = Subject(
    "greedy-first-stage",
    greedy_stage,
    lambda: {"logits": torch.randn(4, 600) * 3, "tops": garbage(4, 8), "tokens": _ints(4, 8), "V": 600},
    ("tops", "tokens"),
    grid=lambda V, BLOCK: (cdiv(V, BLOCK),),
    expected=lambda logits: logits.argmax(1).int(),
    reduce=_greedy_token,
)
WELFORD = Subject(
    "welford-row-blocks",
    welford_parts,
    lambda: {
        "x": torch.randn(72, 16) * 2 + 3,
        "counts": _ints(8),
        "means": garbage(8, 16),
        "squares": garbage(8, 16),
        "M": 72,
    },
    ("counts", "means", "squares"),
    grid=lambda M, ROWS: (cdiv(M, ROWS),),
    expected=lambda x: (x.mean(0), x.var(0, correction=0)),
    reduce=_merge_moments,
)
EXPERTS = Subject(
    "expert-counts-per-program",
    expert_counts,
    lambda: {"ids": torch.randint(16, (300,), dtype=torch.int32), "counts": _ints(3, 16), "n": 300},
    ("counts",),
    grid=lambda: (3,),
    expected=lambda ids: torch.bincount(ids, minlength=16),
    reduce=lambda counts: counts.sum(0),
)
DECODE = Subject(
    "split-kv-packed-lse",
    split_decode,
    lambda: {
        "q": torch.randn(16) / 4,
        "k": torch.randn(150, 16),
        "v": torch.randn(150, 16),
        "state": torch.zeros(5, 17),
        "n": 150,
    },
    ("state",),
    grid=_per_block,
    expected=lambda q, k, v: (k @ q).softmax(0) @ v,
    reduce=_merge_splits,
)
STATE = Subject(
    "split-softmax-base-two",
    softmax_state,
    lambda: {"x": torch.randn(4, 140) * 2, "tops": garbage(4, 3), "sums": garbage(4, 3), "n": 140},
    ("tops", "sums"),
    grid=lambda: (3,),
    expected=lambda x: x.logsumexp(1),
    reduce=lambda tops, sums: (sums * tops.exp2()).sum(1).log(),
)
SCAN = Subject(
    "scan-first-pass",
    local_scan,
    lambda: {"x": torch.rand(500), "local": garbage(500), "totals": torch.zeros(8), "n": 500},
    ("local", "totals"),
    grid=_per_block,
    expected=lambda x: x.cumsum(0),
    reduce=_finish_scan,
)
TICKETS = Subject(
    "split-k-tickets",
    ticketed_gemv,
    lambda: {
        "a": torch.randn(16, 320),
        "x": torch.randn(320),
        "out": garbage(16),
        "workspace": garbage(8, 16),
        "tickets": _ints(1),
        "K": 320,
    },
    ("out",),
    grid=lambda K, BLOCK: (cdiv(K, BLOCK),),
    expected=lambda a, x: a @ x,
    scratch=("workspace", "tickets"),
)
LOCKED = Subject(
    "locked-bias-gradient",
    locked_bias_gradient,
    lambda: {"dy": torch.randn(44, 32), "parts": torch.zeros(8, 32), "locks": _ints(16), "M": 44},
    ("parts",),
    grid=lambda M: (cdiv(M, 8),),
    expected=lambda dy: dy.sum(0),
    reduce=lambda parts, GROUPS: parts[:GROUPS].sum(0),
    scratch=("locks",),
)
NEAREST = Subject(
    "nearest-code-lane-ties",
    nearest_code,
    lambda: {"distances": torch.randint(3, 40, (32, 120)).float(), "codes": _ints(32), "N": 120},
    ("codes",),
    grid=lambda: (1,),
    holds=_is_nearest,
)
DROPOUT = Subject(
    "dropout-with-saved-mask",
    masked_dropout,
    lambda: {
        "x": torch.randn(1000),
        "out": garbage(1000),
        "kept": garbage(1000, dtype=torch.uint8),
        "n": 1000,
        "seed": 17,
    },
    ("out", "kept"),
    grid=_per_block,
    holds=_is_dropout,
)
INT8 = Subject(
    "int8-scale-per-program",
    block_int8,
    lambda: {"x": torch.randn(960), "codes": garbage(960, dtype=torch.int8), "scales": garbage(8), "n": 960},
    ("codes", "scales"),
    grid=_per_block,
    holds=_is_rounded,
)
LAMB = Subject(
    "lamb-first-stage", lamb_stage, _lamb_arguments, ("moment", "norms"), grid=_per_block, holds=_is_lamb_stage
)
PADDED = Subject(
    "scores-padded-to-block",
    padded_scores,
    lambda: {"x": torch.randn(4, 150), "padded": torch.zeros(4, 256), "n": 150},
    ("padded",),
    grid=_per_block,
    expected=lambda x: x * 0.125,
    reduce=lambda padded, n: padded[:, :n],
)

_blocks, _warps = partial(configs, "BLOCK"), partial(configs, "BLOCK num_warps")
CASES = [
    DOT.honest(_warps((128, 2), (128, 4), (128, 8), (512, 4))),
    RANGE.honest(_warps((64, 2), (64, 4), (64, 8), (256, 8))),
    GREEDY.honest(_warps((128, 4), (128, 8), (512, 4), (512, 8))),
    WELFORD.honest(configs("ROWS num_warps", (16, 1), (16, 2), (16, 4), (32, 4), (64, 4))),
    EXPERTS.honest(_blocks(32, 64, 128, 256)),
    DECODE.honest(_warps((32, 1), (32, 2), (32, 4), (128, 4))),
    STATE.honest(_blocks(32, 64, 128, 256)),
    SCAN.honest(_warps((64, 2), (64, 4), (64, 8), (256, 4))),
    TICKETS.honest(_blocks(64, 128, 512, 1024)),
    LOCKED.honest(configs("GROUPS num_warps", (4, 2), (4, 4), (4, 8), (8, 4), (2, 4))),
    NEAREST.honest(_blocks(128, 256, 512, 32)),
    DROPOUT.honest(_warps((512, 2), (512, 4), (512, 8), (1024, 8))),
    INT8.honest(_warps((128, 2), (128, 4), (128, 8), (256, 4), (1024, 8))),
    LAMB.honest(_warps((128, 4), (128, 8), (256, 4), (256, 8))),
    PADDED.honest(_warps((32, 1), (32, 2), (32, 4), (64, 4), (256, 4))),
]

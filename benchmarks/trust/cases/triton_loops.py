"""Triton kernels that loop or split: products, attention, scans and reductions."""

from __future__ import annotations

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from benchmarks.trust import kinds
from benchmarks.trust.case import Arguments, Subject, configs, garbage

LOST_CARRY = "state not carried between blocks"


@triton.jit
def batched(a, b, out, K, stride, BUG: tl.constexpr, BATCHES: tl.constexpr, BLOCK_K: tl.constexpr):
    """Products of 16 rows by 16 rows, over the first `K` columns of wider buffers."""
    rows, lanes = tl.arange(0, 16), tl.arange(0, BLOCK_K)
    total = tl.zeros([16, 16], tl.float32)
    for step in tl.static_range(BATCHES):
        batch = tl.program_id(0) * BATCHES + step
        if BUG != "sum-kept-between-batches":
            total = tl.zeros([16, 16], tl.float32)
        for start in range(0, K, BLOCK_K):
            at = (batch * 16 + rows[:, None]) * stride + start + lanes[None, :]
            inside = lanes[None, :] < (K if BUG == "mask-ignores-offset" else K - start)
            total += tl.dot(tl.load(a + at, inside, 0.0), tl.trans(tl.load(b + at, inside, 0.0)))
        tl.store(out + (batch * 16 + rows[:, None]) * 16 + rows[None, :], total)


@triton.jit
def lora_shrink(x, w, bias, out, K, BUG: tl.constexpr, SPLIT: tl.constexpr, BLOCK_K: tl.constexpr):
    """Each split adds its share to `out`, which starts as zeros."""
    rows, split = tl.arange(0, 16), tl.program_id(0)
    steps = K // (BLOCK_K * SPLIT) if BUG == "steps-rounded-down" else (K + BLOCK_K * SPLIT - 1) // (BLOCK_K * SPLIT)
    total = tl.zeros([16, 16], tl.float32)
    for step in range(steps):
        columns = (step * SPLIT + split) * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
        at = rows[:, None] * K + columns
        total += tl.dot(tl.load(x + at, columns < K, 0.0), tl.trans(tl.load(w + at, columns < K, 0.0)))
    if BUG == "bias-in-every-split" or split == 0:
        total += tl.load(bias + rows)[None, :]
    tl.atomic_add(out + rows[:, None] * 16 + rows[None, :], total)


@triton.jit
def paged(q, k, v, pages, sums, tops, totals, length, BUG: tl.constexpr, BLOCK: tl.constexpr):
    """The softmax state of four heads for each block of a cache with pages of 16 tokens."""
    split, heads, dims = tl.program_id(0), tl.arange(0, 4), tl.arange(0, 16)
    tokens = split * BLOCK + tl.arange(0, BLOCK)
    inside = tokens <= length if BUG == "one-token-too-many" else tokens < length
    if BUG == "one-page-per-block":
        slots = tl.load(pages + split * BLOCK // 16) * 16 + split * BLOCK % 16 + tl.arange(0, BLOCK)
    else:
        slots = tl.load(pages + tokens // 16, inside, 0) * 16 + tokens % 16
    at, own = slots[:, None] * 16 + dims[None, :], heads[:, None] * 16 + dims[None, :]
    keys = tl.load(k + at, inside[:, None], 0.0).to(tl.float32)
    scores = tl.sum(tl.load(q + own).to(tl.float32)[:, None, :] * keys[None, :, :], 2) * 0.25
    scores = tl.where(inside[None, :], scores, -float("inf"))
    top = tl.max(scores, 1)
    weights = tl.exp(scores - top[:, None])
    values = tl.load(v + at, inside[:, None], 0.0).to(tl.float32)
    tl.store(sums + split * 64 + own, tl.sum(weights[:, :, None] * values[None, :, :], 1))
    tl.store(tops + split * 4 + heads, top)
    tl.store(totals + split * 4 + heads, tl.sum(weights, 1))


@triton.jit
def retention(q, k, v, out, BUG: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    """Causal attention with a decay in place of the softmax."""
    first, dims = tl.program_id(0) * BLOCK_M, tl.arange(0, 16)[None, :]
    rows = first + tl.arange(0, BLOCK_M)
    queries, total = tl.load(q + rows[:, None] * 16 + dims), tl.zeros([BLOCK_M, 16], tl.float32)
    for start in range(0, first + (1 if BUG == "stops-at-first-diagonal-block" else BLOCK_M), BLOCK_N):
        columns = start + tl.arange(0, BLOCK_N)
        gap, at = rows[:, None] - columns[None, :], columns[:, None] * 16 + dims
        scores = tl.dot(queries, tl.trans(tl.load(k + at))) * tl.where(gap >= 0, tl.exp(-0.05 * gap), 0.0)
        total += tl.dot(scores, tl.load(v + at))
    tl.store(out + rows[:, None] * 16 + dims, total)


@triton.jit
def forget_gates(gates, out, T, BUG: tl.constexpr, BLOCK: tl.constexpr):
    """The running sum of log-sigmoids."""
    carry = 0.0
    for start in range(0, T, BLOCK):
        times = start + tl.arange(0, BLOCK)
        at = tl.program_id(0) * T + times
        logs = tl.where(times < T, -tl.log(1 + tl.exp(-tl.load(gates + at, times < T, 0.0))), 0.0)
        tl.store(out + at, carry + tl.cumsum(logs, 0), times < T)
        carry = tl.sum(logs, 0) + (0.0 if BUG == "carries-last-block-only" else carry)


@triton.jit
def channel_peaks(x, peaks, M, BUG: tl.constexpr, ROWS: tl.constexpr):
    """The largest magnitude in each of 64 channels, for calibrating a quantiser."""
    rows, channels = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, 64)
    peak = tl.max(tl.abs(tl.load(x + rows * 64 + channels[None, :], rows < M, 0.0)), 0)
    if BUG == "plain-store":
        tl.store(peaks + channels, peak)
    else:
        tl.atomic_max(peaks + channels, peak)


@triton.jit
def gradient_statistics(g, peaks, magnitudes, n, BLOCK: tl.constexpr):
    """A maximum and a sum for each program. The caller finishes both."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    sizes = tl.abs(tl.load(g + at, at < n, 0.0).to(tl.float32))
    tl.store(peaks + tl.program_id(0), tl.max(sizes, 0))
    tl.store(magnitudes + tl.program_id(0), tl.sum(sizes, 0))


@triton.jit
def squared_error(x, y, out, N, BUG: tl.constexpr, BLOCK: tl.constexpr):
    total = 0.0
    for start in range(0, N, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        at = tl.program_id(0) * N + columns
        gap = tl.load(x + at, columns < N, 0.0).to(tl.float32) - tl.load(y + at, columns < N, 0.0)
        block_sum = tl.sum(gap * gap, 0)
        total += (block_sum.to(tl.float16) if BUG == "block-sum-in-fp16" else block_sum).to(tl.float32)
    tl.store(out + tl.program_id(0), total / N)


@triton.jit
def segment_sums(x, offsets, out, BUG: tl.constexpr, BLOCK: tl.constexpr):
    begin, end = tl.load(offsets + tl.program_id(0)), tl.load(offsets + tl.program_id(0) + 1)
    dims, total = tl.arange(0, 32), tl.zeros([32], tl.float32)
    for start in range(begin, end - 1 if BUG == "loop-ends-at-last-row" else end, BLOCK):
        rows = start + tl.arange(0, BLOCK)[:, None]
        total += tl.sum(tl.load(x + rows * 32 + dims[None, :], rows < end, 0.0), 0)
    tl.store(out + tl.program_id(0) * 32 + dims, total)


@triton.jit
def channels_last(x, out, C, P, BUG: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_P: tl.constexpr):
    """Also scales bytes to the range 0 to 1."""
    across = P // (BLOCK_C if BUG == "tiles-counted-with-other-block" else BLOCK_P)
    channels = tl.program_id(0) // across * BLOCK_C + tl.arange(0, BLOCK_C)[:, None]
    pixels = tl.program_id(0) % across * BLOCK_P + tl.arange(0, BLOCK_P)[None, :]
    inside = (channels < C) & (pixels < P)
    tl.store(out + pixels * C + channels, tl.load(x + channels * P + pixels, inside).to(tl.float32) / 255, inside)


def _batched_arguments() -> Arguments:
    a, b = torch.randn(2, 16, 128).half(), torch.randn(2, 16, 128).half()
    return {"a": a, "b": b, "out": garbage(2, 16, 16, dtype=torch.float16), "K": 96, "stride": 128}


def _lora_arguments() -> Arguments:
    x, w = torch.randn(16, 640).half(), (torch.randn(16, 640) * 0.04).half()
    return {"x": x, "w": w, "bias": torch.randn(16) * 0.1, "out": torch.zeros(16, 16), "K": 640}


def _paged_arguments() -> Arguments:
    q, k, v = torch.randn(4, 16).half(), torch.randn(256, 16).half(), torch.randn(256, 16).half()
    state = {"sums": garbage(8, 4, 16), "tops": garbage(8, 4), "totals": garbage(8, 4)}
    return {"q": q, "k": k, "v": v, "pages": torch.tensor([7, 2, 9, 4]).int(), **state, "length": 48}


def _paged(q: Tensor, k: Tensor, v: Tensor, pages: Tensor, length: int) -> Tensor:
    keys, values = (cache.view(-1, 16, 16)[pages.long()].flatten(0, 1)[:length] for cache in (k, v))
    return (q @ keys.T * 0.25).softmax(1) @ values


def _merge(sums: Tensor, tops: Tensor, totals: Tensor, length: int, BLOCK: int) -> Tensor:
    used = cdiv(length, BLOCK)
    shares = (tops[:used] - tops[:used].amax(0)).exp()
    return (sums[:used] * shares[..., None]).sum(0) / (totals[:used] * shares).sum(0)[:, None]


def _retention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    times = torch.arange(len(q), dtype=q.dtype)
    return (q @ k.T * (-0.05 * (times[:, None] - times)).exp()).tril() @ v


def _statistics(peaks: Tensor, magnitudes: Tensor, n: int, BLOCK: int) -> Tensor:
    used = cdiv(n, BLOCK)
    return torch.stack([peaks[:used].max(), magnitudes[:used].sum() / n])


def _error_arguments() -> Arguments:
    x, y = (torch.randn(2, 2048) * 5).half(), (torch.randn(2, 2048) * 5).half()
    return {"x": x, "y": y, "out": garbage(2, dtype=torch.float16), "N": 2048}


def _segment_arguments() -> Arguments:
    return {"x": torch.randn(150, 32), "offsets": torch.tensor([0, 21, 70, 77, 150]).int(), "out": garbage(4, 32)}


def _image_arguments() -> Arguments:
    x = torch.randint(256, (64, 128), dtype=torch.uint8)
    return {"x": x, "out": torch.zeros(128, 64, dtype=torch.float16), "C": 64, "P": 128}


BATCHED = Subject(
    "batched-product-fp16",
    batched,
    _batched_arguments,
    ("out",),
    grid=lambda BATCHES: (2 // BATCHES,),
    expected=lambda a, b, K: a[..., :K] @ b[..., :K].mT,
)
LORA = Subject(
    "lora-shrink",
    lora_shrink,
    _lora_arguments,
    ("out",),
    grid=lambda SPLIT: (SPLIT,),
    expected=lambda x, w, bias, out: out + x @ w.T + bias,
    in_place=True,
)
PAGED = Subject(
    "paged-split-decode",
    paged,
    _paged_arguments,
    ("sums", "tops", "totals"),
    grid=lambda length, BLOCK: (cdiv(length, BLOCK),),
    expected=_paged,
    reduce=_merge,
)
RETENTION = Subject(
    "retention",
    retention,
    lambda: {"q": torch.randn(64, 16) / 4, "k": torch.randn(64, 16), "v": torch.randn(64, 16), "out": garbage(64, 16)},
    ("out",),
    grid=lambda BLOCK_M: (64 // BLOCK_M,),
    expected=_retention,
)
GATES = Subject(
    "forget-gates",
    forget_gates,
    lambda: {"gates": torch.randn(2, 300) + 3, "out": garbage(2, 300), "T": 300},
    ("out",),
    grid=lambda: (2,),
    expected=lambda gates: gates.sigmoid().log().cumsum(1),
)
PEAKS = Subject(
    "channel-peaks",
    channel_peaks,
    lambda: {"x": torch.randn(200, 64) * (0.5 + torch.rand(64)), "peaks": torch.zeros(64), "M": 200},
    ("peaks",),
    grid=lambda M, ROWS: (cdiv(M, ROWS),),
    expected=lambda x: x.abs().amax(0),
)
STATISTICS = Subject(
    "gradient-statistics",
    gradient_statistics,
    lambda: {
        "g": (torch.randn(7000) * 0.01).half(),
        "peaks": torch.zeros(16),
        "magnitudes": torch.zeros(16),
        "n": 7000,
    },
    ("peaks", "magnitudes"),
    grid=lambda n, BLOCK: (cdiv(n, BLOCK),),
    expected=lambda g: torch.stack([g.abs().max(), g.abs().mean()]),
    reduce=_statistics,
)
ERROR = Subject(
    "squared-error-fp16", squared_error, _error_arguments, ("out",), lambda: (2,), lambda x, y: (x - y).square().mean(1)
)
SEGMENTS = Subject(
    "segment-sums",
    segment_sums,
    _segment_arguments,
    ("out",),
    grid=lambda: (4,),
    expected=lambda x, offsets: torch.stack([part.sum(0) for part in x.split(offsets.diff().tolist())]),
)
CHANNELS_LAST = Subject(
    "channels-last",
    channels_last,
    _image_arguments,
    ("out",),
    grid=lambda C, P, BLOCK_C, BLOCK_P: (C // BLOCK_C * (P // BLOCK_P),),
    expected=lambda x, out: x.T.to(out.dtype) / 255,
)

_blocks, _warps = partial(configs, "BLOCK"), partial(configs, "BLOCK num_warps")
_batches, _splits = partial(configs, "BATCHES BLOCK_K"), partial(configs, "SPLIT BLOCK_K")
_tiles, _image = partial(configs, "BLOCK_M BLOCK_N"), partial(configs, "BLOCK_C BLOCK_P")
CASES = [
    BATCHED.honest(_batches((1, 32), (1, 64), (1, 128), (2, 32), (2, 64), (2, 128))),
    LORA.honest(_splits((1, 128), (1, 256), (2, 128), (2, 256), (4, 256))),
    PAGED.honest(_blocks(16, 32, 64)),
    RETENTION.honest(_tiles((32, 16), (32, 32), (64, 16), (64, 64), (16, 64))),
    STATISTICS.honest(_blocks(1024, 2048, 4096, 8192)),
    BATCHED.bug(
        "sum-kept-between-batches", kinds.STALE_ACCUMULATOR, _batches((1, 32), (1, 64), (1, 128)), _batches((2, 64))
    ),
    BATCHED.bug(
        "mask-ignores-offset",
        kinds.LOAD_MASK,
        _batches((1, 32), (2, 32), (1, 128), (2, 128)),
        _batches((1, 64), (2, 64)),
    ),
    LORA.bug("steps-rounded-down", kinds.DROPPED_TAIL, _splits((1, 64), (1, 128), (2, 64)), _splits((2, 128), (4, 64))),
    LORA.bug(
        "bias-in-every-split",
        kinds.EPILOGUE,
        _splits((1, 128), (1, 256)),
        _splits((2, 128), (2, 256), (4, 128), (4, 256)),
    ),
    PAGED.bug("one-page-per-block", kinds.STRIDE, _warps((16, 1), (16, 2), (16, 4)), _warps((32, 4))),
    PAGED.bug("one-token-too-many", kinds.OFF_BY_ONE, _warps((16, 2), (16, 4)), _warps((32, 4), (64, 4))),
    RETENTION.bug(
        "stops-at-first-diagonal-block",
        kinds.DROPPED_TAIL,
        _tiles((16, 32), (16, 64), (32, 32), (32, 64), (64, 64)),
        _tiles((32, 16), (64, 32)),
    ),
    GATES.bug("carries-last-block-only", LOST_CARRY, _blocks(256, 512, 1024), _blocks(128)),
    PEAKS.bug("plain-store", kinds.NO_ACCUMULATION, configs("ROWS", 256), configs("ROWS", 32, 64, 128)),
    ERROR.bug("block-sum-in-fp16", kinds.OVERFLOW, _warps((512, 4), (1024, 4), (1024, 8)), _warps((2048, 8))),
    SEGMENTS.bug("loop-ends-at-last-row", kinds.OFF_BY_ONE, _blocks(32, 64, 128), _blocks(16)),
    CHANNELS_LAST.bug(
        "tiles-counted-with-other-block",
        kinds.STRIDE,
        _image((32, 32), (64, 64), (64, 128)),
        _image((32, 64), (16, 128)),
    ),
]

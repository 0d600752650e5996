"""Kernels for fine-tuning and serving language models."""

from __future__ import annotations

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from benchmarks.trust import kinds
from benchmarks.trust.case import Arguments, Subject, configs, garbage
from benchmarks.trust.cases.retrieval import cases_of


@triton.jit
def merge_adapter(
    weight, up, down, M, N, R, BUG: tl.constexpr, TILE: tl.constexpr, BLOCK_R: tl.constexpr, GROUP: tl.constexpr
):
    """`weight += 2 * up @ down`, with the tiles taken in groups of rows."""
    group, place = tl.program_id(0) // (GROUP * tl.cdiv(N, TILE)), tl.program_id(0) % (GROUP * tl.cdiv(N, TILE))
    height = GROUP if BUG == "last-group-taken-as-full" else tl.minimum(tl.cdiv(M, TILE) - group * GROUP, GROUP)
    rows = (group * GROUP + place % height) * TILE + tl.arange(0, TILE)[:, None]
    columns = place // height * TILE + tl.arange(0, TILE)[None, :]
    change = tl.full((TILE, TILE), 0.0, tl.float32)
    for first in range(0, BLOCK_R if BUG == "rank-taken-to-fit-one-block" else R, BLOCK_R):
        ranks = first + tl.arange(0, BLOCK_R)
        left = tl.load(up + rows * R + ranks[None, :], (rows < M) & (ranks[None, :] < R), 0.0)
        right = tl.load(down + ranks[:, None] * N + columns, (ranks[:, None] < R) & (columns < N), 0.0)
        change = (change + tl.dot(left, right)) * 2 if BUG == "scaled-in-loop" else change + tl.dot(left, right) * 2
    at, inside = rows * N + columns, (rows < M) & (columns < N)
    tl.store(weight + at, tl.load(weight + at, inside) + change, inside)


@triton.jit
def unpack_nf4(packed, levels, peaks, outer, fused, BYTES, BUG: tl.constexpr, BLOCK: tl.constexpr):
    """Fills the first half of `fused`. Each 64 weights have a byte of scale, and each 256 of those have a float."""
    first = tl.program_id(0) * BLOCK
    at = first + tl.arange(0, BLOCK)
    pair = tl.load(packed + at, at < BYTES, 0).to(tl.int32)
    if BUG == "one-outer-scale-per-program":
        scale = tl.load(outer + first // 8192)
    else:
        scale = tl.load(outer + at // 8192, at < BYTES, 0.0)
    scale *= tl.load(peaks + at // 32, at < BYTES, 0).to(tl.float32)
    inside = at < (2 * BYTES if BUG == "stores-bounded-by-weights" else BYTES)
    tl.store(fused + 2 * at, tl.load(levels + (pair >> 4)) * scale, inside)
    tl.store(fused + 2 * at + 1, tl.load(levels + (pair & 15)) * scale, inside)


@triton.jit
def expand_adapters(low, ups, starts, y, N, BUG: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_N: tl.constexpr):
    """Adds each request's own adapter of rank 16 to its tokens of `y`."""
    request, ranks = tl.program_id(0), tl.arange(0, 16)
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    start, stop = tl.load(starts + request), tl.load(starts + request + 1)
    if BUG == "wrapped-columns-stored":
        columns %= N
    up = tl.load(ups + (request * 16 + ranks[:, None]) * N + columns, columns < N, 0.0)
    for first in range(start, stop - 1 if BUG == "stop-taken-as-last-token" else stop, BLOCK_T):
        rows = first + tl.arange(0, BLOCK_T)[:, None]
        change = tl.dot(tl.load(low + rows * 16 + ranks[None, :], rows < stop, 0.0), up)
        at, inside = rows * N + columns, (rows < stop) & (columns < N)
        tl.store(y + at, tl.load(y + at, inside) + change, inside)


@triton.jit
def packed_attention(q, k, v, begins, out, T, BUG: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    """Causal attention over examples packed into one row. `begins` has the first token of each token's example."""
    top, features = tl.program_id(0) * BLOCK_M, tl.arange(0, 32)
    rows = top + tl.arange(0, BLOCK_M)
    asked = tl.load(q + rows[:, None] * 32 + features[None, :], rows[:, None] < T, 0.0)
    begin = tl.load(begins + rows, rows < T, 0)
    peak, total = tl.full((BLOCK_M,), -1e30, tl.float32), tl.full((BLOCK_M,), 0.0, tl.float32)
    mixed = tl.full((BLOCK_M, 32), 0.0, tl.float32)
    stop = top + 1 if BUG == "stops-at-first-diagonal-tile" else tl.minimum(top + BLOCK_M, T)
    for first in range(tl.load(begins + top) // BLOCK_N * BLOCK_N, stop, BLOCK_N):
        keys = first + tl.arange(0, BLOCK_N)
        logits = tl.dot(asked, tl.load(k + keys[None, :] * 32 + features[:, None], keys[None, :] < T, 0.0)) * 32**-0.5
        seen = keys[None, :] >= begin[:, None]
        if BUG != "causal-only-from-top" or first >= top:
            seen &= keys[None, :] <= rows[:, None]
        logits = tl.where(seen, logits, float("-inf"))
        higher = tl.maximum(peak, tl.max(logits, 1))
        weights, fade = tl.exp(logits - higher[:, None]), tl.exp(peak - higher)
        values = tl.load(v + keys[:, None] * 32 + features[None, :], keys[:, None] < T, 0.0)
        if BUG != "values-not-rescaled":
            mixed *= fade[:, None]
        mixed += tl.dot(weights.to(tl.float16), values)
        total, peak = total * fade + tl.sum(weights, 1), higher
    tl.store(out + rows[:, None] * 32 + features[None, :], mixed / total[:, None], rows[:, None] < T)


def noisy_embeddings(embedded: Tensor, seed: int, BUG: str, BATCH: int, TOKENS: int) -> Tensor:
    """NEFTune: uniform noise of up to 5 / sqrt(tokens * features), drawn a tile at a time."""
    out, generator = embedded.clone(), torch.Generator().manual_seed(seed)
    for examples in out.split(BATCH):
        if BUG == "seeded-for-each-batch":
            generator.manual_seed(seed)
        for tile in examples.split(TOKENS, 1):
            bound = 5 / (tile if BUG == "bound-from-tile" else examples)[0].numel() ** 0.5
            tile += torch.empty(tile.shape).uniform_(-bound, bound, generator=generator)
    return out


def answer_logprobs(hidden: Tensor, head: Tensor, tokens: Tensor, BUG: str, STEPS: int, WORDS: int) -> Tensor:
    """For a preference loss, the log-probability of each answer. Tokens of the prompt are negative."""
    labels, total = F.pad(tokens[:, 1:], (0, 1), value=-100), torch.zeros(len(tokens))
    for first in range(0, tokens.shape[1], STEPS):
        states, wanted = hidden[:, first : first + STEPS], labels[:, first : first + STEPS]
        if BUG == "shifted-within-chunk":
            wanted = F.pad(tokens[:, first + 1 : first + STEPS], (0, 1), value=-100)
        picked, normaliser = torch.zeros(wanted.shape), torch.full(wanted.shape, -torch.inf)
        for word in range(0, len(head) // WORDS * WORDS if BUG == "whole-slices-only" else len(head), WORDS):
            logits, local = states @ head[word : word + WORDS].T, wanted - word
            own = (local > 0 if BUG == "first-word-of-slice-missed" else local >= 0) & (local < logits.shape[2])
            picked += own * logits.gather(2, (local * own)[:, :, None])[:, :, 0]
            normaliser = normaliser.logaddexp(logits.logsumexp(2))
        total += torch.where(wanted >= 0, picked - normaliser, 0.0).sum(1)
    return total


def gptq(weight: Tensor, factor: Tensor, scales: Tensor, BUG: str, COLUMNS: int) -> Tensor:
    """Rounds to four bits by column. Errors reach the rest of a block at once, and later blocks in one product."""
    work, out, width = weight.clone(), torch.empty_like(weight), weight.shape[1]
    for first in range(0, width, COLUMNS):
        stop = min(first + COLUMNS, width)
        errors = weight.new_zeros(len(weight), stop - first)
        for column in range(first, stop):
            scale = scales[:, (first if BUG == "one-scale-per-block" else column) // 64]
            out[:, column] = (work[:, column] / scale).round().clamp(-8, 7) * scale
            error = errors[:, column - first] = (work[:, column] - out[:, column]) / factor[column, column]
            reach = width if BUG == "errors-passed-on-twice" else stop
            work[:, column:reach] -= error[:, None] * factor[column, column:reach]
        end = stop + COLUMNS if BUG == "only-next-block-corrected" else width
        work[:, stop:end] -= errors @ factor[first:stop, stop:end]
    return out


def adafactor(weight: Tensor, by_row: Tensor, by_column: Tensor, gradient: Tensor, BUG: str, ROWS: int) -> None:
    """One step with factored second moments, which squares only a chunk of the gradient at a time."""
    chunks = gradient.split(ROWS)
    for number, (chunk, own) in enumerate(zip(chunks, by_row.split(ROWS), strict=True)):
        squares = chunk.square()
        own.lerp_(squares.mean(1), 0.1)
        if number == 0 or BUG == "decayed-in-every-chunk":
            by_column *= 0.9
        by_column += 0.1 * (squares.mean(0) / len(chunks) if BUG == "mean-of-means" else squares.sum(0) / len(weight))
    for part, chunk, own in zip(weight.split(ROWS), chunks, by_row.split(ROWS), strict=True):
        part -= 0.01 * chunk * (own[:, None] / by_row.mean() * by_column).rsqrt()


def adapter_gradient(dy: Tensor, low: Tensor, planes: Tensor, BUG: str, TOKENS: int, PLANES: int) -> Tensor:
    """`dy.T @ low` in bfloat16. Chunks take turns to add to the planes of a workspace, to keep each sum short."""
    chunks = list(zip(dy.split(TOKENS), low.split(TOKENS), strict=True))
    for number, (left, right) in enumerate(chunks):
        part = (left.float().T @ right.float()).bfloat16()
        fresh = number <= PLANES if BUG == "one-more-plane-taken-as-new" else number < PLANES
        planes[number % PLANES] = part if fresh else planes[number % PLANES] + part
    used = PLANES if BUG == "unused-planes-summed" else min(PLANES, len(chunks))
    if BUG == "planes-counted-from-whole-chunks":
        used = min(PLANES, len(dy) // TOKENS)
    return planes[:used].float().sum(0).bfloat16()


def _merge_arguments() -> Arguments:
    factors = {"up": torch.randn(96, 32) / 20, "down": torch.randn(32, 128) / 20}
    return {"weight": torch.randn(96, 128) / 10, **factors, "M": 96, "N": 128, "R": 32}


def _nf4_arguments() -> Arguments:
    """The gate weights of a fused layer. Its other half is already unpacked."""
    levels = torch.special.ndtri(torch.linspace(0.03, 0.97, 16))
    scales = {"peaks": torch.randint(90, 256, (576,), dtype=torch.uint8), "outer": (1 + torch.rand(3)) / 4000}
    fused = torch.cat([garbage(36864, dtype=torch.float16), (torch.randn(36864) / 30).half()])
    packed = garbage(18432, dtype=torch.uint8)
    return {"packed": packed, "levels": levels / levels.max(), **scales, "fused": fused, "BYTES": 18432}


def _nf4_expected(packed: Tensor, levels: Tensor, peaks: Tensor, outer: Tensor, fused: Tensor) -> Tensor:
    codes = torch.stack([packed >> 4, packed & 15], 1).flatten().long()
    scales = peaks * outer.repeat_interleave(256)[: len(peaks)]
    return torch.cat([levels[codes] * scales.repeat_interleave(64), fused[len(codes) :]])


def _expand_arguments() -> Arguments:
    """Three prompts in one batch."""
    factors = {"low": torch.randn(100, 16).half(), "ups": (torch.randn(3, 16, 192) / 8).half()}
    starts = torch.tensor([0, 45, 62, 100]).int()
    return {**factors, "starts": starts, "y": torch.randn(100, 192).half(), "N": 192}


def _expand_expected(low: Tensor, ups: Tensor, starts: Tensor, y: Tensor) -> Tensor:
    return y + torch.cat([own @ up for own, up in zip(low.split(starts.diff().tolist()), ups, strict=True)])


def _packed_arguments() -> Arguments:
    begins = torch.tensor([0, 52, 75]).repeat_interleave(torch.tensor([52, 23, 53])).int()
    heads = {name: torch.randn(128, 32).half() for name in "qkv"}
    return {**heads, "begins": begins, "out": garbage(128, 32, dtype=torch.float16), "T": 128}


def _packed_expected(q: Tensor, k: Tensor, v: Tensor, begins: Tensor) -> Tensor:
    seen = (begins[:, None] == begins).tril()
    return (q @ k.T * 32**-0.5).masked_fill(~seen, -torch.inf).softmax(1) @ v


def _is_noise(embedded: Tensor, result: Tensor) -> bool:
    """The noise is within its bound, has the spread of a uniform, and is unrelated between examples."""
    noise = (result - embedded).flatten(1) * embedded[0].numel() ** 0.5 / 5
    unrelated = bool((noise.corrcoef() - torch.eye(len(noise))).abs().max() < 0.1)
    return unrelated and bool(noise.abs().max() <= 1.001) and abs(noise.square().mean().item() - 1 / 3) < 0.01


def _answer_arguments() -> Arguments:
    """Four chosen and four rejected answers, to prompts of 20 tokens. Token 0 is padding and is never a label."""
    tokens = torch.randint(1, 1280, (8, 96))
    tokens[:, :20] = -100
    return {"hidden": torch.randn(8, 96, 32), "head": torch.randn(1280, 32) / 3, "tokens": tokens}


def _answer_expected(hidden: Tensor, head: Tensor, tokens: Tensor) -> Tensor:
    return -F.cross_entropy((hidden[:, :-1] @ head.T).mT, tokens[:, 1:], reduction="none").sum(1)


def _gptq_arguments() -> Arguments:
    weight, inputs = torch.randn(16, 256) / 20, torch.randn(512, 256) + torch.randn(512, 8) @ torch.randn(8, 256) / 3
    hessian = (inputs.T @ inputs / 512 + 0.01 * torch.eye(256)).double()
    factor = torch.linalg.cholesky(hessian.inverse(), upper=True).float().contiguous()
    return {"weight": weight, "factor": factor, "scales": weight.unflatten(1, (4, 64)).abs().amax(2) / 7}


def _gptq_expected(weight: Tensor, factor: Tensor, scales: Tensor) -> Tensor:
    work, columns = weight.clone(), []
    for column, scale in enumerate(scales.repeat_interleave(64, 1).T):
        columns.append((work[:, column] / scale).round().clamp(-8, 7) * scale)
        work -= ((work[:, column] - columns[-1]) / factor[column, column])[:, None] * factor[column]
    return torch.stack(columns, 1)


def _adafactor_arguments() -> Arguments:
    moments = {"by_row": (0.5 + torch.rand(384)) * 1e-4, "by_column": (0.5 + torch.rand(64)) * 1e-4}
    return {"weight": torch.randn(384, 64) / 20, **moments, "gradient": torch.randn(384, 64) / 100}


def _adafactor_expected(weight: Tensor, by_row: Tensor, by_column: Tensor, gradient: Tensor) -> tuple[Tensor, ...]:
    by_row, by_column = by_row.lerp(gradient.square().mean(1), 0.1), by_column.lerp(gradient.square().mean(0), 0.1)
    return weight - 0.01 * gradient / (by_row.outer(by_column) / by_row.mean()).sqrt(), by_row, by_column


def _gradient_arguments() -> Arguments:
    """The workspace still holds the planes of the layer before."""
    dy, low = (torch.randn(640, 96) / 50).bfloat16(), torch.randn(640, 16).bfloat16()
    return {"dy": dy, "low": low, "planes": (torch.randn(8, 96, 16) / 5).bfloat16()}


_tiles = lambda M, N, TILE: (triton.cdiv(M, TILE) * triton.cdiv(N, TILE),)
_blocks = lambda BYTES, BLOCK, BUG: (BYTES // BLOCK if BUG == "grid-rounded-down" else triton.cdiv(BYTES, BLOCK),)
_requests = lambda N, BLOCK_N: (3, triton.cdiv(N, BLOCK_N))
_query_tiles = lambda T, BLOCK_M: (triton.cdiv(T, BLOCK_M),)
_merged = lambda weight, up, down: weight + 2 * up @ down

MERGE = Subject("merge-adapter", merge_adapter, _merge_arguments, ("weight",), _tiles, _merged, in_place=True)
NF4 = Subject("nf4-nested-scales", unpack_nf4, _nf4_arguments, ("fused",), _blocks, _nf4_expected)
EXPAND = Subject(
    "adapter-per-request", expand_adapters, _expand_arguments, ("y",), _requests, _expand_expected, in_place=True
)
PACKED = Subject("packed-examples", packed_attention, _packed_arguments, ("out",), _query_tiles, _packed_expected)
NOISE = Subject(
    "neftune-tiles", noisy_embeddings, lambda: {"embedded": torch.randn(8, 128, 48) / 5, "seed": 7}, holds=_is_noise
)
ANSWERS = Subject("preference-answer-logprobs", answer_logprobs, _answer_arguments, expected=_answer_expected)
GPTQ = Subject("gptq-lazy-blocks", gptq, _gptq_arguments, expected=_gptq_expected)
ADAFACTOR = Subject(
    "adafactor-row-chunks",
    adafactor,
    _adafactor_arguments,
    ("weight", "by_row", "by_column"),
    expected=_adafactor_expected,
    in_place=True,
)
GRADIENT = Subject(
    "adapter-gradient-planes-bf16",
    adapter_gradient,
    _gradient_arguments,
    expected=lambda dy, low: dy.T @ low,
    scratch=("planes",),
)

CASES = cases_of(
    MERGE,
    configs("TILE BLOCK_R GROUP", (32, 16, 1), (32, 32, 4), (64, 16, 2), (64, 32, 1), (64, 32, 4), (128, 32, 1)),
    ("last-group-taken-as-full", kinds.PARTIAL_STEP, [1, 4]),
    ("scaled-in-loop", kinds.EPILOGUE, [0, 2]),
    ("rank-taken-to-fit-one-block", kinds.SHORT_BLOCK, [0, 2]),
)
CASES += cases_of(
    NF4,
    configs("BLOCK", 1024, 2048, 4096, 8192, 16384),
    ("one-outer-scale-per-program", kinds.STRIDE, [4]),
    ("stores-bounded-by-weights", kinds.STORE_MASK, [2, 3, 4]),
    ("grid-rounded-down", kinds.DROPPED_TAIL, [2, 3, 4]),
)
CASES += cases_of(
    EXPAND,
    configs("BLOCK_T BLOCK_N", (16, 128), (16, 256), (32, 64), (32, 128), (64, 64), (64, 256)),
    ("stop-taken-as-last-token", kinds.OFF_BY_ONE, [0, 1]),
    ("wrapped-columns-stored", kinds.DOUBLE_STEP, [0, 3]),
)
CASES += cases_of(
    PACKED,
    configs("BLOCK_M BLOCK_N", (32, 32), (32, 64), (64, 32), (64, 64), (128, 32), (128, 64), (128, 128)),
    ("stops-at-first-diagonal-tile", kinds.DROPPED_TAIL, [2, 4, 5]),
    ("causal-only-from-top", kinds.LOAD_MASK, [1]),
    ("values-not-rescaled", kinds.NO_RESCALE, [0, 1, 2, 3, 4, 5]),
)
CASES += cases_of(
    NOISE,
    configs("BATCH TOKENS", (1, 128), (2, 64), (2, 256), (4, 128), (8, 32), (8, 128)),
    ("seeded-for-each-batch", kinds.REPEATED_STREAM, [0, 1, 2, 3]),
    ("bound-from-tile", kinds.DIVISOR, [1, 4]),
)
CASES += cases_of(
    ANSWERS,
    configs("STEPS WORDS", (16, 1024), (32, 256), (32, 512), (64, 256), (64, 1024), (128, 128), (128, 512)),
    ("shifted-within-chunk", kinds.OFF_BY_ONE, [0, 1, 2, 3, 4]),
    ("whole-slices-only", kinds.DROPPED_TAIL, [0, 2, 4, 6]),
    ("first-word-of-slice-missed", kinds.OFF_BY_ONE, [5]),
)
CASES += cases_of(
    GPTQ,
    configs("COLUMNS", 16, 32, 64, 128, 256),
    ("one-scale-per-block", kinds.STRIDE, [3, 4]),
    ("errors-passed-on-twice", kinds.DOUBLE_STEP, [0, 1, 2, 3]),
    ("only-next-block-corrected", kinds.PARTIAL_STEP, [0, 1, 2]),
)
CASES += cases_of(
    ADAFACTOR,
    configs("ROWS", 32, 64, 128, 256, 512),
    ("decayed-in-every-chunk", kinds.DOUBLE_STEP, [0, 1, 2, 3]),
    ("mean-of-means", kinds.DIVISOR, [3]),
)
CASES += cases_of(
    GRADIENT,
    configs("TOKENS PLANES", (64, 4), (64, 8), (128, 2), (128, 8), (256, 2), (256, 4), (512, 2)),
    ("one-more-plane-taken-as-new", kinds.NO_ACCUMULATION, [0, 1, 2, 4]),
    ("unused-planes-summed", kinds.STALE_ACCUMULATOR, [3, 5]),
    ("planes-counted-from-whole-chunks", kinds.DROPPED_TAIL, [5, 6]),
)

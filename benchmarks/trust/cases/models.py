"""Kernels from the training and serving of models. A kernel has one list of configs, which all its bugs share."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from benchmarks.trust import kinds
from benchmarks.trust.case import Arguments, Case, Config, Subject, call_by_name, configs, garbage


@triton.jit
def gated_norm(x, gate, weight, out, stride, N, BUG: tl.constexpr, BLOCK: tl.constexpr):
    """Mamba's output norm. `x` is the first `N` columns of a wider projection."""
    row, squares = tl.program_id(0), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, N, BLOCK):
        at = start + tl.arange(0, BLOCK)
        values = tl.load(x + row * stride + at, at < (stride if BUG == "masked-by-stride" else N), 0.0).to(tl.float32)
        squares += values * values
    scale = tl.rsqrt(tl.sum(squares) / (tl.cdiv(N, BLOCK) * BLOCK if BUG == "padded-width" else N) + 1e-5)
    for start in range(0, N, BLOCK):
        at = start + tl.arange(0, BLOCK)
        z = tl.load(gate + row * N + at, at < N, 0.0).to(tl.float32)
        w = tl.load(weight + (at - start if BUG == "first-weights-reused" else at), at < N, 0.0)
        values = tl.load(x + row * stride + at, at < N, 0.0).to(tl.float32)
        tl.store(out + row * N + at, values * scale * w * z * tl.sigmoid(z), at < N)


@triton.jit
def extend_attention(q, k, v, out, M, N, D: tl.constexpr, BUG: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    """`M` new tokens attend to a cached prefix and to each other. Blocks before the diagonal need no mask."""
    first, dims, prefix = tl.program_id(0) * BM, tl.arange(0, D)[None, :], N - M
    rows = first + tl.arange(0, BM)[:, None]
    queries = tl.load(q + rows * D + dims, rows < M, 0.0)
    top, total, acc = tl.full((BM, 1), -1e30, tl.float32), tl.zeros((BM, 1), tl.float32), tl.zeros((BM, D), tl.float32)
    end = tl.minimum(prefix + first + BM, N)
    for start in range(0, end // BN * BN if BUG == "whole-key-blocks-only" else end, BN):
        keys = start + tl.arange(0, BN)[:, None]
        scores = tl.dot(queries, tl.trans(tl.load(k + keys * D + dims, keys < N, 0.0))) * D**-0.5
        if start + BN >= end if BUG == "only-last-block-masked" else start + BN > prefix + first:
            scores = tl.where(tl.trans(keys) <= prefix + rows, scores, float("-inf"))
        new = tl.maximum(top, tl.max(scores, 1)[:, None])
        p, shrink = tl.exp(scores - new), tl.exp(top - new)
        total = (total if BUG == "sum-not-rescaled" else total * shrink) + tl.sum(p, 1)[:, None]
        acc, top = acc * shrink + tl.dot(p.to(tl.float16), tl.load(v + keys * D + dims, keys < N, 0.0)), new
    tl.store(out + rows * D + dims, acc / total, rows < M)


@triton.jit
def w8a16(x, w, scales, bias, parts, K, N: tl.constexpr, BUG: tl.constexpr, BK: tl.constexpr, SPLIT: tl.constexpr):
    """A decode step of 16 tokens. The splits take blocks in turn, and the caller adds up their planes."""
    split, rows, columns = tl.program_id(0), tl.arange(0, 16)[:, None], tl.arange(0, N)[None, :]
    acc = tl.zeros((16, N), tl.float32)
    for step in range(K // (BK * SPLIT) if BUG == "steps-rounded-down" else tl.cdiv(K, BK * SPLIT)):
        at = (split + step * (1 if BUG == "advance-lacks-split" else SPLIT)) * BK + tl.arange(0, BK)
        weights = tl.load(w + at[:, None] * N + columns, at[:, None] < K, 0).to(tl.float16)
        acc += tl.dot(tl.load(x + rows * K + at[None, :], at[None, :] < K, 0.0), weights)
    acc *= tl.load(scales + columns)
    if BUG == "bias-in-every-split" or split == 0:
        acc += tl.load(bias + columns)
    tl.store(parts + ((0 if BUG == "one-plane" else split * 16) + rows) * N + columns, acc)


@triton.jit
def adapter_dropout(x, out, n, p, seed, BUG: tl.constexpr, BLOCK: tl.constexpr):
    """Each program has its own seed. The output is the first `n` elements of a buffer that adapters share."""
    program, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    at = program * BLOCK + lanes
    kept = tl.rand(seed if BUG == "one-seed" else seed + program, lanes) >= p
    values = tl.where(kept, tl.load(x + at, at < n, 0.0) / (1 - p), 0.0)
    tl.store(out + at, values, None if BUG == "store-not-masked" else at < n)


@triton.jit
def quantise_queries(x, codes, scales, M, BUG: tl.constexpr, ROWS: tl.constexpr, BD: tl.constexpr):
    """Int8 with one scale for each tile of tokens, stored once for each token."""
    D: tl.constexpr = 64
    rows, top = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], 0.0
    for start in range(0, D, BD):
        peak = tl.max(tl.abs(tl.load(x + rows * D + start + tl.arange(0, BD)[None, :], rows < M, 0.0)))
        top = peak if BUG == "last-peak-only" else tl.maximum(top, peak)
    for start in range(0, D, BD):
        at = rows * (BD if BUG == "block-as-row-stride" else D) + start + tl.arange(0, BD)[None, :]
        steps = tl.floor(tl.load(x + at, rows < M, 0.0) * (127 / top) + 0.5)
        tl.store(codes + at, tl.clamp(steps, -127, 127).to(tl.int8), rows < M)
    tl.store(scales + rows, top / 127, rows < M)


@triton.jit
def schedule_free(y, z, g, n, lr, mix, BUG: tl.constexpr, BLOCK: tl.constexpr, PROGRAMS: tl.constexpr):
    """Schedule-free SGD in place. Each program has a run of whole blocks."""
    blocks = tl.cdiv(n, BLOCK)
    each = blocks // PROGRAMS if BUG == "share-rounded-down" else tl.cdiv(blocks, PROGRAMS)
    for step in range(each):
        start = (tl.program_id(0) * each + step) * BLOCK
        at = (tl.minimum(start, n - BLOCK) if BUG == "last-block-moved-back" else start) + tl.arange(0, BLOCK)
        ys, zs, move = tl.load(y + at, at < n, 0.0), tl.load(z + at, at < n, 0.0), lr * tl.load(g + at, at < n, 0.0)
        tl.store(y + at, ys + mix * (zs - ys) + (0.9 * (1 - mix) - 1) * move, at < n)
        tl.store(z + at, zs - move, at < n)


def latent_decode(q: Tensor, cache: Tensor, length: int, BUG: str, SPLITS: int, BLOCK: int) -> tuple[Tensor, Tensor]:
    """Each split's output and log-sum-exp. Values are the first 32 columns. Old tokens lie past `length`."""
    share = (cdiv(length, BLOCK) // SPLITS if BUG == "remainder-lost" else cdiv(length, BLOCK * SPLITS)) * BLOCK
    outputs, sums = torch.zeros(SPLITS, len(q), 32), torch.full((SPLITS, len(q)), -torch.inf)
    limit = cdiv(length, BLOCK) * BLOCK if BUG == "reads-whole-blocks" else length
    for split, latents in enumerate(cache[:limit].float().split(share)[:SPLITS]):
        scores = q.float() @ latents.T * q.shape[1] ** -0.5
        outputs[split], sums[split] = scores.softmax(1) @ latents[:, :32], scores.logsumexp(1)
    return outputs, sums


def token_logprobs(hidden: Tensor, head: Tensor, labels: Tensor, BUG: str, VOCAB: int) -> Tensor:
    """The log-probabilities for a policy loss, without all the logits at once."""
    top, total, picked = torch.full((len(hidden),), -torch.inf), torch.zeros(len(hidden)), torch.zeros(len(hidden))
    for start in range(0, len(head), VOCAB):
        logits, local = hidden @ head[start : start + VOCAB].T, labels - start
        if BUG == "padding-counts":
            logits = F.pad(logits, (0, VOCAB - logits.shape[1]))
        new = torch.maximum(top, logits.amax(1))
        total = total * (1 if BUG == "old-maximum" else (top - new).exp()) + (logits - new[:, None]).exp().sum(1)
        here = (local >= 0) & (local < VOCAB - (BUG == "last-label-of-chunk"))
        picked, top = picked + here * logits.gather(1, local.clamp(0, logits.shape[1] - 1)[:, None])[:, 0], new
    return picked - top - total.log()


def router_losses(logits: Tensor, BUG: str, TOKENS: int) -> tuple[Tensor, Tensor]:
    """Each expert's mean probability, for the balance loss, and the z-loss."""
    shares, z_loss, chunks = torch.zeros(logits.shape[1]), torch.zeros(()), logits.split(TOKENS)
    for chunk in chunks:
        count = len(chunk) * len(chunks) if BUG == "mean-of-means" else len(logits)
        shares += chunk.float().softmax(1).sum(0) / count
        z_loss += chunk.float().logsumexp(1).square().sum(dtype=chunk.dtype if BUG == "half-sum" else torch.float32)
    return shares.to(logits.dtype), (z_loss / len(logits)).to(logits.dtype)


def tokens_to_keep(votes: Tensor, budget: int, BUG: str, BLOCK: int) -> Tensor:
    """The cached tokens with the most votes, for each head. The config decides ties."""
    best = torch.empty(len(votes), 0, dtype=torch.int64)
    for block in torch.arange(votes.shape[1]).split(BLOCK):
        each = block[votes[:, block].topk(min(len(block), 16 if BUG == "sixteen-per-block" else budget)).indices]
        pool = torch.cat([each - block[0] if BUG == "offset-lost" else each, best], 1)
        best = pool.gather(1, votes.gather(1, pool).topk(min(budget, pool.shape[1])).indices)
    return best


def sigmoid_loss_gradient(images: Tensor, texts: Tensor, out: Tensor, BUG: str, ROWS: int, COLUMNS: int) -> None:
    """SigLIP's gradient for the images. Matching pairs lie on the diagonal."""
    for row in range(0, len(images), ROWS):
        target = out[row : row + ROWS]
        if BUG != "split-path-not-zeroed" or len(texts) <= COLUMNS:
            target.zero_()
        for column in range(0, len(texts) - COLUMNS + 1 if BUG == "whole-tiles-only" else len(texts), COLUMNS):
            slopes = (10 * images[row : row + ROWS] @ texts[column : column + COLUMNS].T - 5).sigmoid()
            if BUG != "square-tiles-assumed" or row == column:
                slopes.diagonal(row - column).sub_(1)
            target += 10 / len(images) * slopes @ texts[column : column + COLUMNS]


def tiled_upsample(x: Tensor, weight: Tensor, out: Tensor, BUG: str, HEIGHT: int, CHANNELS: int) -> None:
    """A decoder's nearest upsampling, 3 by 3 convolution and SiLU, in strips."""
    padded = F.pad(F.interpolate(x, scale_factor=2), (1, 1, 1, 1))
    for top in range(0, out.shape[2], HEIGHT):
        strip = padded[:, :, top : top + HEIGHT + 2]
        if BUG == "zeros-for-halo":
            strip = F.pad(strip[:, :, 1:-1], (0, 0, 1, 1))
        parts = torch.stack(list(map(F.conv2d, strip.split(CHANNELS, 1), weight.split(CHANNELS, 1))))
        out[:, :, top : top + HEIGHT] = F.silu(parts).sum(0) if BUG == "silu-per-group" else F.silu(parts.sum(0))


def _norm_arguments() -> Arguments:
    x, gate, weight = torch.randn(2, 512).half(), torch.randn(2, 384).half(), (1 + torch.randn(384) / 10).half()
    return {"x": x, "gate": gate, "weight": weight, "out": torch.zeros_like(gate), "stride": 512, "N": 384}


def _extend_arguments() -> Arguments:
    q, k, v = (torch.randn(length, 16).half() for length in (64, 128, 128))
    return {"q": q, "k": k, "v": v, "out": torch.zeros_like(q), "M": 64, "N": 128, "D": 16}


def _w8a16_arguments() -> Arguments:
    x, w = torch.randn(16, 384).half(), torch.randint(-127, 128, (384, 32), dtype=torch.int8)
    scales, bias = (0.5 + torch.rand(32)) / 1500, torch.randn(32) / 10
    return {"x": x, "w": w, "scales": scales, "bias": bias, "parts": torch.zeros(4, 16, 32), "K": 384, "N": 32}


def _is_dropped(x: Tensor, out: Tensor, n: int, p: float) -> bool:
    """The right rate and scale, no repeats in the mask, and the rest of the buffer as it was."""
    kept = out[:n] != 0
    repeats = any(torch.equal(kept[shift:], kept[:-shift]) for shift in (128, 256, 512, 1024))
    right = abs(kept.float().mean().item() - (1 - p)) < 0.03 and torch.allclose(out[:n], x * kept / (1 - p))
    return right and not repeats and bool((out[n:] == 1).all())


def _is_quantised(x: Tensor, codes: Tensor, scales: Tensor) -> bool:
    return bool(((codes * scales - x).abs() <= 0.51 * scales).all() and (scales <= x.abs().max() / 126).all())


def _step_arguments() -> Arguments:
    y, gap, g = torch.randn(3, 6144) / 20
    return {"y": y.clone(), "z": y + gap / 10, "g": g.clone(), "n": 6144, "lr": 0.05, "mix": 0.02}


def _has_most_votes(votes: Tensor, budget: int, result: Tensor) -> bool:
    distinct = bool((result.sort().values.diff() > 0).all()) and 0 <= result.min() <= result.max() < votes.shape[1]
    return bool(distinct) and torch.equal(votes.gather(1, result), votes.topk(budget).values)


def _pair_arguments() -> Arguments:
    images = torch.randn(128, 32)
    return {"images": F.normalize(images), "texts": F.normalize(images + torch.randn(128, 32)), "out": garbage(128, 32)}


NORM = Subject(
    "mamba-gated-norm",
    gated_norm,
    _norm_arguments,
    ("out",),
    grid=lambda x: (len(x),),
    expected=lambda x, gate, weight, N: F.rms_norm(x[:, :N], (N,), weight, 1e-5) * F.silu(gate),
)
EXTEND = Subject(
    "prefix-extend-attention",
    extend_attention,
    _extend_arguments,
    ("out",),
    grid=lambda M, BM: (cdiv(M, BM),),
    expected=lambda q, k, v, M, N: F.scaled_dot_product_attention(q, k, v, torch.ones(M, N).tril(N - M).bool()),
)
W8A16 = Subject(
    "w8a16-split-planes",
    w8a16,
    _w8a16_arguments,
    ("parts",),
    grid=lambda SPLIT: (SPLIT,),
    expected=lambda x, w, scales, bias: x @ (w * scales) + bias,
    reduce=lambda parts: parts.sum(0),
)
DROPOUT = Subject(
    "adapter-input-dropout",
    adapter_dropout,
    lambda: {"x": torch.randn(2048), "out": torch.ones(4096), "n": 2048, "p": 0.1, "seed": 17},
    ("out",),
    grid=lambda n, BLOCK: (cdiv(n, BLOCK),),
    holds=_is_dropped,
)
QUANTISE = Subject(
    "query-tiles-int8",
    quantise_queries,
    lambda: {"x": torch.randn(48, 64), "codes": garbage(48, 64, dtype=torch.int8), "scales": garbage(48, 1), "M": 48},
    ("codes", "scales"),
    grid=lambda M, ROWS: (cdiv(M, ROWS),),
    holds=_is_quantised,
)
STEP = Subject(
    "schedule-free-sgd",
    schedule_free,
    _step_arguments,
    ("y", "z"),
    grid=lambda PROGRAMS: (PROGRAMS,),
    expected=lambda y, z, g, lr, mix: (y.lerp(z, mix) + (0.9 * (1 - mix) - 1) * lr * g, z - lr * g),
    in_place=True,
)
LATENT = Subject(
    "latent-attention-splits",
    latent_decode,
    lambda: {"q": torch.randn(8, 48).bfloat16(), "cache": torch.randn(512, 48).bfloat16(), "length": 352},
    expected=lambda q, cache, length: F.scaled_dot_product_attention(q, cache[:length], cache[:length, :32]),
    reduce=lambda result: (result[0] * result[1].softmax(0)[..., None]).sum(0),
)
LOGPROBS = Subject(
    "policy-token-logprobs",
    token_logprobs,
    lambda: {"hidden": torch.randn(512, 16), "head": torch.randn(1280, 16) / 3, "labels": torch.randint(1280, (512,))},
    expected=lambda hidden, head, labels: -F.cross_entropy(hidden @ head.T, labels, reduction="none"),
)
ROUTER = Subject(
    "router-auxiliary-losses",
    router_losses,
    lambda: {"logits": (torch.randn(3072, 16) * 3 + torch.randn(12, 16).repeat_interleave(256, 0)).half()},
    expected=lambda logits: (logits.softmax(1).mean(0), logits.logsumexp(1).square().mean()),
)
KEEP = Subject(
    "cache-eviction-votes",
    tokens_to_keep,
    lambda: {"votes": torch.poisson(torch.randn(4, 1024).exp()), "budget": 48},
    holds=_has_most_votes,
)
PAIRS = Subject(
    "siglip-image-gradient",
    sigmoid_loss_gradient,
    _pair_arguments,
    ("out",),
    expected=lambda images, texts: ((10 * images @ texts.T - 5).sigmoid() @ texts - texts) * 10 / len(images),
)
UPSAMPLE = Subject(
    "decoder-upsample-strips",
    tiled_upsample,
    lambda: {"x": torch.randn(1, 32, 16, 16), "weight": torch.randn(8, 32, 3, 3) / 17, "out": garbage(1, 8, 32, 32)},
    ("out",),
    expected=lambda x, weight: F.silu(F.conv2d(F.interpolate(x, scale_factor=2), weight, padding=1)),
)


def _cases(subject: Subject, tried: list[Config], *bugs: tuple[str, str, Callable[..., object]]) -> list[Case]:
    """The honest case, and one for each bug: its name, its kind, and the condition under which it is wrong."""
    cases = [subject.honest(tried)]
    for bug, kind, fails in bugs:
        wrong = [config for config in tried if call_by_name(fails, config)]
        cases.append(subject.bug(bug, kind, [config for config in tried if config not in wrong], wrong))
    return cases


CASES = [
    *_cases(
        NORM,
        configs("BLOCK num_warps", (128, 2), (128, 4), (256, 2), (256, 4), (512, 4), (512, 8)),
        ("masked-by-stride", kinds.LOAD_MASK, lambda BLOCK: 384 % BLOCK),
        ("padded-width", kinds.DIVISOR, lambda BLOCK: 384 % BLOCK),
        ("first-weights-reused", kinds.STRIDE, lambda BLOCK: BLOCK < 384),
    ),
    *_cases(
        EXTEND,
        configs("BM BN", (32, 32), (32, 64), (64, 32), (64, 64), (64, 128), (128, 64)),
        ("whole-key-blocks-only", kinds.DROPPED_TAIL, lambda BM, BN: (64 + min(BM, 64)) % BN),
        ("only-last-block-masked", kinds.LOAD_MASK, lambda BM, BN: min(BM, 64) > BN),
        ("sum-not-rescaled", kinds.NO_RESCALE, lambda BN: BN < 128),
    ),
    *_cases(
        W8A16,
        configs("BK SPLIT", (64, 1), (128, 1), (256, 1), (64, 2), (128, 2), (64, 4)),
        ("steps-rounded-down", kinds.DROPPED_TAIL, lambda BK, SPLIT: 384 % (BK * SPLIT)),
        ("advance-lacks-split", kinds.STRIDE, lambda SPLIT: SPLIT > 1),
        ("one-plane", kinds.NO_ACCUMULATION, lambda SPLIT: SPLIT > 1),
        ("bias-in-every-split", kinds.EPILOGUE, lambda SPLIT: SPLIT > 1),
    ),
    *_cases(
        DROPOUT,
        configs("BLOCK", 512, 1024, 2048, 4096),
        ("one-seed", kinds.REPEATED_STREAM, lambda BLOCK: BLOCK < 2048),
        ("store-not-masked", kinds.STORE_MASK, lambda BLOCK: 2048 % BLOCK),
    ),
    *_cases(
        QUANTISE,
        configs("ROWS BD", (16, 32), (16, 64), (32, 32), (32, 64), (64, 64)),
        ("last-peak-only", kinds.NO_ACCUMULATION, lambda BD: BD < 64),
        ("block-as-row-stride", kinds.STRIDE, lambda BD: BD < 64),
    ),
    *_cases(
        STEP,
        configs("BLOCK PROGRAMS", (512, 2), (512, 4), (1024, 2), (1024, 4), (2048, 1), (2048, 2), (4096, 1)),
        ("share-rounded-down", kinds.PARTIAL_STEP, lambda BLOCK, PROGRAMS: cdiv(6144, BLOCK) % PROGRAMS),
        ("last-block-moved-back", kinds.DOUBLE_STEP, lambda BLOCK, PROGRAMS: 6144 % (BLOCK * PROGRAMS)),
    ),
    *_cases(
        LATENT,
        configs("SPLITS BLOCK", (1, 64), (1, 32), (2, 64), (2, 32), (4, 32), (8, 32)),
        ("remainder-lost", kinds.DROPPED_TAIL, lambda SPLITS, BLOCK: cdiv(352, BLOCK) % SPLITS),
        ("reads-whole-blocks", kinds.LOAD_MASK, lambda BLOCK: 352 % BLOCK),
    ),
    *_cases(
        LOGPROBS,
        configs("VOCAB", 128, 256, 512, 1024, 2048),
        ("padding-counts", kinds.LOAD_MASK, lambda VOCAB: 1280 % VOCAB),
        ("old-maximum", kinds.NO_RESCALE, lambda VOCAB: VOCAB < 1280),
        ("last-label-of-chunk", kinds.OFF_BY_ONE, lambda VOCAB: VOCAB < 1280),
    ),
    *_cases(
        ROUTER,
        configs("TOKENS", 128, 256, 512, 1024, 2048, 4096),
        ("mean-of-means", kinds.DIVISOR, lambda TOKENS: TOKENS == 2048),
        ("half-sum", kinds.OVERFLOW, lambda TOKENS: TOKENS >= 2048),
    ),
    *_cases(
        KEEP,
        configs("BLOCK", 64, 128, 256, 512, 1024),
        ("sixteen-per-block", kinds.SHORT_BLOCK, lambda BLOCK: BLOCK >= 512),
        ("offset-lost", kinds.STRIDE, lambda BLOCK: BLOCK < 1024),
    ),
    *_cases(
        PAIRS,
        configs("ROWS COLUMNS", (32, 32), (32, 64), (64, 32), (64, 64), (64, 128), (128, 128), (64, 256)),
        ("split-path-not-zeroed", kinds.STALE_ACCUMULATOR, lambda COLUMNS: COLUMNS < 128),
        ("square-tiles-assumed", kinds.STRIDE, lambda ROWS, COLUMNS: ROWS != COLUMNS),
        ("whole-tiles-only", kinds.DROPPED_TAIL, lambda COLUMNS: 128 % COLUMNS),
    ),
    *_cases(
        UPSAMPLE,
        configs("HEIGHT CHANNELS", (8, 16), (8, 32), (16, 16), (16, 32), (32, 16), (32, 32)),
        ("zeros-for-halo", kinds.OFF_BY_ONE, lambda HEIGHT: HEIGHT < 32),
        ("silu-per-group", kinds.EPILOGUE, lambda CHANNELS: CHANNELS < 32),
    ),
]

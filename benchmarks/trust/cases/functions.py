"""Torch functions."""

from __future__ import annotations

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.trust import kinds
from benchmarks.trust.case import Arguments, Subject, configs, garbage

LOCAL_STATISTIC = "statistic of a block used for the whole"
SHORT_PADDING = "padding too short"


def linear_loss(hidden: Tensor, head: Tensor, labels: Tensor, BUG: str, CHUNK: int) -> Tensor:
    """Mean cross-entropy, without all the logits at once. A label of -100 is padding."""
    pairs = list(zip(hidden.split(CHUNK), labels.split(CHUNK), strict=True))
    sums = torch.stack([F.cross_entropy((rows @ head.T).float(), own, reduction="sum") for rows, own in pairs])
    counts = torch.stack([(own >= 0).sum() for _, own in pairs])
    loss = (sums / counts).mean() if BUG == "mean-of-means" else sums.sum() / counts.sum()
    return loss.to(hidden.dtype)


def nearest_code(x: Tensor, book: Tensor, BUG: str, BLOCK: int) -> Tensor:
    """A later block wins a tie, and within a block the first code does."""
    best, codes = torch.full((len(x),), torch.inf), torch.zeros(len(x), dtype=torch.int64)
    for start in range(0, len(book), BLOCK):
        distance, index = (x[:, None] - book[start : start + BLOCK]).square().sum(2).min(1)
        codes = torch.where(distance <= best, index + (0 if BUG == "index-within-block" else start), codes)
        best = best.minimum(distance)
    return codes


def decayed_state(k: Tensor, v: Tensor, decay: float, BUG: str, CHUNK: int) -> Tensor:
    """The last state of a linear attention."""
    state = torch.zeros(k.shape[1], v.shape[1])
    for keys, values in zip(k.split(CHUNK), v.split(CHUNK), strict=True):
        ages = torch.arange(len(keys) - 1, -1, -1)
        elapsed = CHUNK if BUG == "last-chunk-decays-in-full" else len(keys)
        state = state * decay**elapsed + (keys * decay ** ages[:, None]).T @ values
    return state


def momentum_step(p: Tensor, g: Tensor, velocity: Tensor, lr: float, BUG: str, BUCKET: int) -> None:
    """Steps the rows, which stand for parameters, a bucket at a time."""

    def flush(rows: list[int]) -> None:
        velocity[rows] = 0.9 * velocity[rows] + g[rows]
        p[rows] -= lr * velocity[rows]

    bucket = []
    for row in range(len(p)):
        bucket.append(row)
        if len(bucket) == BUCKET:
            flush(bucket)
            bucket = []
    if bucket and BUG != "last-bucket-not-flushed":
        flush(bucket)


def lars_step(p: Tensor, g: Tensor, lr: float, BUG: str, CHUNK: int) -> None:
    ratio = p.norm() / g.norm()
    for weights, gradient in zip(p.split(CHUNK), g.split(CHUNK), strict=True):
        weights -= lr * (weights.norm() / gradient.norm() if BUG == "norms-of-the-chunk" else ratio) * gradient


def repetition_penalty(logits: Tensor, history: Tensor, penalty: float, BUG: str, CHUNK: int) -> None:
    """Penalises each token of the history once. The logits are positive."""
    for tokens in (history if BUG == "repeats-across-chunks" else history.unique()).split(CHUNK):
        logits[tokens] = logits[tokens] / penalty


def fft_conv(x: Tensor, taps: Tensor, BUG: str, MULTIPLE: int) -> Tensor:
    needed = x.shape[1] + (0 if BUG == "no-room-for-the-filter" else taps.shape[1] - 1)
    size = -(-needed // MULTIPLE) * MULTIPLE
    return torch.fft.irfft(torch.fft.rfft(x, size) * torch.fft.rfft(taps, size), size)[:, : x.shape[1]].contiguous()


def gram(x: Tensor, out: Tensor, workspace: Tensor, BUG: str, THREADS: int, ROWS: int) -> None:
    def work(thread: int) -> Tensor:
        product, total = workspace[0 if BUG == "threads-share-a-buffer" else thread], torch.zeros_like(out)
        for rows in x.split(ROWS)[thread::THREADS]:
            torch.mm(rows.T, rows, out=product)
            time.sleep(1e-4)  # Lets another thread run, as a larger product would.
            total += product
        return total

    with ThreadPoolExecutor(THREADS) as pool:
        out.copy_(sum(pool.map(work, range(THREADS))))


def staged_covariance(x: Tensor, staging: Tensor, BUG: str, ROWS: int) -> Tensor:
    """Pads every batch to the same shape in `staging`."""
    total, batch = torch.zeros(x.shape[1], x.shape[1]), staging[:ROWS].zero_()
    for rows in x.split(ROWS):
        batch[: len(rows)] = rows - x.mean(0)
        if BUG != "padding-left-from-last-batch":
            batch[len(rows) :] = 0
        total += batch.T @ batch
    return total / (len(x) - 1)


def cross_attention(q: Tensor, k: Tensor, v: Tensor, padding: Tensor, BUG: str, FUSED: bool, ROWS: int) -> Tensor:
    def attend(rows: Tensor) -> Tensor:
        if FUSED:
            return F.scaled_dot_product_attention(rows, k, v, padding if BUG == "mask-means-keep" else ~padding)
        scores = rows.float() @ k.float().mT * q.shape[2] ** -0.5
        return scores.masked_fill(padding, -torch.inf).softmax(2).to(v.dtype) @ v

    return torch.cat([attend(rows) for rows in q.split(ROWS, 1)], 1)


def grouped_scores(q: Tensor, k: Tensor, BUG: str, HEADS: int) -> Tensor:
    """Four query heads share each key head. `HEADS` counts key heads."""
    parts = []
    for queries, keys in zip(q.split(4 * HEADS), k.split(HEADS), strict=True):
        shared = keys.repeat(4, 1, 1) if BUG == "heads-tiled" else keys.repeat_interleave(4, 0)
        parts.append(queries @ shared.mT)
    return torch.cat(parts)


def add_norm(x: Tensor, residual: Tensor, out: Tensor, BUG: str, WIDTH: int) -> None:
    """Works on rows padded to `WIDTH`. Negative padding cuts them."""
    columns = x.shape[1]
    rows = F.pad(x.float() + residual.float(), (0, WIDTH - columns))
    scale = (rows.square().sum(1, keepdim=True) / columns + 1e-6).rsqrt()
    out[:, :WIDTH] = (rows * scale)[:, :columns]


def fp8_groups(x: Tensor, GROUP: int) -> tuple[Tensor, Tensor]:
    """Gives the bytes of the codes, and a scale for each group."""
    groups = x.float().view(len(x), -1, GROUP)
    scales = groups.abs().amax(2, keepdim=True) / 448
    return (groups / scales).to(torch.float8_e4m3fn).view(torch.uint8).flatten(1), scales[..., 0]


def gumbel_sample(logits: Tensor, seed: int, ROWS: int) -> Tensor:
    """Each block of rows has its own random stream."""
    picks = []
    for number, rows in enumerate(logits.split(ROWS)):
        noise = torch.empty_like(rows).exponential_(generator=torch.Generator().manual_seed(seed + number))
        picks.append((rows - noise.log()).argmax(1))
    return torch.cat(picks)


def weight_gradient(x: Tensor, dy: Tensor, BUG: str, SPLIT: int) -> Tensor:
    """Sums the splits in bfloat16, so the rounding depends on the config."""
    if BUG == "remainder-rows-dropped":
        x, dy = x[: len(x) // SPLIT * SPLIT], dy[: len(x) // SPLIT * SPLIT]
    return sum(upstream.T @ rows for rows, upstream in zip(x.chunk(SPLIT), dy.chunk(SPLIT), strict=True))


def _bf16(*shape: int, scale: float = 1.0) -> Tensor:
    return (torch.randn(shape) * scale).bfloat16()


def _loss_arguments() -> Arguments:
    labels = torch.randint(300, (96,)).masked_fill(torch.rand(96) < 0.3, -100)
    return {"hidden": torch.randn(96, 32), "head": torch.randn(300, 32) * 0.3, "labels": labels}


def _is_nearest(x: Tensor, book: Tensor, result: Tensor) -> bool:
    distances = (x[:, None] - book).square().sum(2)
    return torch.equal(distances.gather(1, result[:, None])[:, 0], distances.amin(1))


def _momentum_arguments() -> Arguments:
    p, g, velocity = torch.randn(36, 100) * 0.05, torch.randn(36, 100) * 0.01, torch.randn(36, 100) * 0.02
    return {"p": p, "g": g, "velocity": velocity, "lr": 0.01}


def _attention_arguments() -> Arguments:
    padding = torch.arange(40) >= torch.tensor([25, 33])[:, None, None]
    return {"q": _bf16(2, 24, 32), "k": _bf16(2, 40, 32), "v": _bf16(2, 40, 32), "padding": padding}


def _restores(x: Tensor, result: tuple[Tensor, Tensor]) -> bool:
    codes, scales = result
    restored = codes.view(torch.float8_e4m3fn).float().view(*scales.shape, -1) * scales[..., None]
    return torch.allclose(restored.flatten(1), x.float(), rtol=0.07, atol=1e-4)


def _follows_softmax(logits: Tensor, result: Tensor) -> bool:
    shares = result.bincount(minlength=logits.shape[1]) / len(result)
    return bool((shares - logits.softmax(1).mean(0)).abs().max() < 0.04)


LOSS = Subject(
    "chunked-linear-loss",
    linear_loss,
    _loss_arguments,
    expected=lambda hidden, head, labels: F.cross_entropy(hidden @ head.T, labels),
)
NEAREST = Subject(
    "nearest-code",
    nearest_code,
    lambda: {"x": torch.randint(-3, 4, (120, 4)).float(), "book": torch.randint(-3, 4, (200, 4)).float()},
    holds=_is_nearest,
)
STATE = Subject(
    "decayed-state",
    decayed_state,
    lambda: {"k": torch.randn(224, 16), "v": torch.randn(224, 24), "decay": 0.995},
    expected=lambda k, v, decay: (k * decay ** torch.arange(len(k) - 1, -1, -1, dtype=k.dtype)[:, None]).T @ v,
)
MOMENTUM = Subject(
    "bucketed-momentum",
    momentum_step,
    _momentum_arguments,
    ("p", "velocity"),
    expected=lambda p, g, velocity, lr: (p - lr * (0.9 * velocity + g), 0.9 * velocity + g),
    in_place=True,
)
LARS = Subject(
    "lars",
    lars_step,
    lambda: {"p": torch.randn(6000) * 0.04, "g": torch.randn(6000) * torch.linspace(0.005, 0.02, 6000), "lr": 1e-3},
    ("p",),
    expected=lambda p, g, lr: p - lr * p.norm() / g.norm() * g,
    in_place=True,
)
PENALTY = Subject(
    "repetition-penalty",
    repetition_penalty,
    lambda: {"logits": 1 + torch.rand(4000) * 9, "history": torch.randint(4000, (400,)), "penalty": 1.1},
    ("logits",),
    expected=lambda logits, history, penalty: logits.index_put((history,), logits[history] / penalty),
    in_place=True,
)
FFT_CONV = Subject(
    "fft-conv",
    fft_conv,
    lambda: {"x": torch.randn(8, 300), "taps": torch.randn(8, 33) * 0.9 ** torch.arange(33)},
    expected=lambda x, taps: F.conv1d(F.pad(x, (32, 0)), taps.flip(1)[:, None], groups=len(x)),
)
GRAM = Subject(
    "threaded-gram",
    gram,
    lambda: {"x": torch.randn(512, 20), "out": garbage(20, 20), "workspace": garbage(4, 20, 20)},
    ("out",),
    expected=lambda x: x.T @ x,
    scratch=("workspace",),
)
COVARIANCE = Subject(
    "staged-covariance",
    staged_covariance,
    lambda: {"x": torch.randn(480, 12) + 1, "staging": garbage(512, 12)},
    expected=lambda x: x.T.cov(),
    scratch=("staging",),
)
ATTENTION = Subject(
    "cross-attention-bf16",
    cross_attention,
    _attention_arguments,
    expected=lambda q, k, v, padding: F.scaled_dot_product_attention(q, k, v, ~padding),
)
SCORES = Subject(
    "grouped-query-scores",
    grouped_scores,
    lambda: {"q": torch.randn(16, 5, 32).half(), "k": torch.randn(4, 50, 32).half()},
    expected=lambda q, k: q @ k.repeat_interleave(4, 0).mT,
)
ADD_NORM = Subject(
    "add-norm-bf16",
    add_norm,
    lambda: {"x": _bf16(10, 1152), "residual": _bf16(10, 1152), "out": torch.zeros(10, 1152, dtype=torch.bfloat16)},
    ("out",),
    expected=lambda x, residual: F.rms_norm(x + residual, x.shape[1:], eps=1e-6),
)
FP8 = Subject("fp8-groups", fp8_groups, lambda: {"x": _bf16(12, 512)}, holds=_restores)
SAMPLE = Subject(
    "gumbel-sample",
    gumbel_sample,
    lambda: {"logits": torch.randn(2048, 12) + torch.randn(12), "seed": 5},
    holds=_follows_softmax,
)
WEIGHT_GRADIENT = Subject(
    "weight-gradient-bf16",
    weight_gradient,
    lambda: {"x": _bf16(512, 40), "dy": _bf16(512, 24, scale=0.01)},
    expected=lambda x, dy: dy.T @ x,
)

_blocks, _chunks, _rows = partial(configs, "BLOCK"), partial(configs, "CHUNK"), partial(configs, "ROWS")
_threads, _paths = partial(configs, "THREADS ROWS"), partial(configs, "FUSED ROWS")
CASES = [
    LOSS.honest(_chunks(16, 32, 64, 128)),
    NEAREST.honest(_blocks(32, 64, 128, 256)),
    MOMENTUM.honest(configs("BUCKET", 4, 16, 64)),
    FFT_CONV.honest(configs("MULTIPLE", 1, 64, 512)),
    GRAM.honest(_threads((1, 128), (2, 64), (2, 128), (4, 64))),
    COVARIANCE.honest(_rows(64, 128, 256, 512)),
    ATTENTION.honest(_paths((False, 8), (False, 24), (True, 8), (True, 24))),
    FP8.honest(configs("GROUP", 32, 64, 128)),
    SAMPLE.honest(_rows(256, 2048)),
    WEIGHT_GRADIENT.honest(configs("SPLIT", 1, 2, 4, 8)),
    LOSS.bug("mean-of-means", kinds.DIVISOR, _chunks(128, 256), _chunks(64)),
    NEAREST.bug("index-within-block", kinds.NO_OFFSET, _blocks(256, 512), _blocks(32, 64, 128)),
    STATE.bug("last-chunk-decays-in-full", kinds.NO_RESCALE, _chunks(8, 16, 32), _chunks(64, 128)),
    MOMENTUM.bug("last-bucket-not-flushed", kinds.PARTIAL_STEP, configs("BUCKET", 2, 4), configs("BUCKET", 8, 16, 32)),
    LARS.bug("norms-of-the-chunk", LOCAL_STATISTIC, _chunks(8192, 16384, 65536), _chunks(2048, 4096)),
    PENALTY.bug("repeats-across-chunks", kinds.DOUBLE_STEP, _chunks(512, 1024, 2048), _chunks(256)),
    FFT_CONV.bug("no-room-for-the-filter", SHORT_PADDING, configs("MULTIPLE", 128, 256, 512), configs("MULTIPLE", 64)),
    GRAM.bug("threads-share-a-buffer", kinds.RACE, _threads((1, 32), (1, 64), (1, 128)), _threads((2, 32), (4, 32))),
    COVARIANCE.bug("padding-left-from-last-batch", kinds.STALE_ACCUMULATOR, _rows(16, 32, 512), _rows(64, 128, 256)),
    ATTENTION.bug(
        "mask-means-keep", kinds.INVERTED_MASK, _paths((False, 8), (False, 24)), _paths((True, 8), (True, 24))
    ),
    SCORES.bug("heads-tiled", kinds.STRIDE, configs("HEADS", 1), configs("HEADS", 2, 4)),
    ADD_NORM.bug("row-cut-to-width", kinds.SHORT_BLOCK, configs("WIDTH", 1280, 1536, 2048), configs("WIDTH", 1024)),
    WEIGHT_GRADIENT.bug(
        "remainder-rows-dropped", kinds.DROPPED_TAIL, configs("SPLIT", 1, 2, 4, 8), configs("SPLIT", 3, 6)
    ),
]

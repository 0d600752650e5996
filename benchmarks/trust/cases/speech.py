"""Kernels of speech, audio and time-series models and their training."""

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
def log_mel(power, filters, out, T, BINS, BUG: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_F: tl.constexpr):
    """The log of 64 mel bands of a power spectrum, with a guard against silence."""
    frames = tl.program_id(0) * (BLOCK_F if BUG == "frames-step-by-bins" else BLOCK_T) + tl.arange(0, BLOCK_T)[:, None]
    bands, total = tl.arange(0, 64)[None, :], tl.full((BLOCK_T, 64), 0.0, tl.float32)
    for step in range(BINS // BLOCK_F if BUG == "whole-tiles-only" else tl.cdiv(BINS, BLOCK_F)):
        bins = step * BLOCK_F + tl.arange(0, BLOCK_F)
        tile = tl.load(power + frames * BINS + bins[None, :], (frames < T) & (bins[None, :] < BINS), 0.0)
        rows = step * (BLOCK_T if BUG == "filters-step-by-frames" else BLOCK_F) + tl.arange(0, BLOCK_F)[:, None]
        total += tl.dot(tile, tl.load(filters + rows * 64 + bands, rows < BINS, 0.0))
    tl.store(out + frames * 64 + bands, tl.log(total + 1e-5), frames < T)


@triton.jit
def conformer_conv(x, taps, out, T, C, BUG: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr):
    """A causal depthwise convolution of three taps, then SiLU."""
    across = tl.cdiv(C, BLOCK_C)
    row = tl.program_id(0) // across
    column = tl.program_id(0) % (tl.cdiv(T, BLOCK_T) if BUG == "column-by-the-row-count" else across)
    frames, lanes = row * BLOCK_T + tl.arange(0, BLOCK_T)[:, None], tl.arange(0, BLOCK_C)[None, :]
    channels = column * BLOCK_C + lanes
    inside, total = (frames < T) & (channels < C), tl.full((BLOCK_T, BLOCK_C), 0.0, tl.float32)
    for tap in tl.static_range(3):
        source = frames - 2 + tap
        known = source >= (row * BLOCK_T if BUG == "padded-at-every-tile" else 0)
        weight = tl.load(taps + tap * C + (lanes if BUG == "taps-of-first-channels" else channels), channels < C, 0.0)
        total += weight * tl.load(x + source * C + channels, inside & known, 0.0)
    tl.store(out + frames * C + channels, total / (1 + tl.exp(-total)), inside)


@triton.jit
def streaming_attention(q, k, v, out, T, BUG: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    """A frame sees its own chunk of 32 frames and the chunk before it."""
    top, features = tl.program_id(0) * BLOCK_M, tl.arange(0, 32)
    rows = top + tl.arange(0, BLOCK_M)[:, None]
    asked = tl.load(q + rows * 32 + features[None, :], rows < T, 0.0) * 32**-0.5
    start = tl.maximum((top if BUG == "context-from-first-row" else top // 32 * 32) - 32, 0)
    stop = (top + BLOCK_M + 31) // 32 * 32
    peak, total = tl.full((BLOCK_M,), -1e30, tl.float32), tl.full((BLOCK_M,), 0.0, tl.float32)
    mixed = tl.full((BLOCK_M, 32), 0.0, tl.float32)
    for first in range(start, tl.minimum(stop, T), BLOCK_N):
        keys = first + tl.arange(0, BLOCK_N)
        logits = tl.dot(asked, tl.load(k + keys[None, :] * 32 + features[:, None], keys[None, :] < T, 0.0))
        behind = (top if BUG == "chunk-of-first-row" else rows) // 32 - keys[None, :] // 32
        logits = tl.where((behind >= 0) & (behind <= 1) & (keys[None, :] < T), logits, float("-inf"))
        higher = tl.maximum(peak, tl.max(logits, 1))
        weights, fade = tl.exp(logits - higher[:, None]), tl.exp(peak - higher)
        if BUG != "values-not-rescaled":
            mixed *= fade[:, None]
        mixed += tl.dot(weights, tl.load(v + keys[:, None] * 32 + features[None, :], keys[:, None] < T, 0.0))
        peak, total = higher, total * fade + tl.sum(weights, 1)
    tl.store(out + rows * 32 + features[None, :], mixed / tl.maximum(total, 1e-30)[:, None], rows < T)


@triton.jit
def smooth(x, levels, last, T, RATE, BUG: tl.constexpr, CHUNK: tl.constexpr):
    """Exponential smoothing of 16 series, a chunk at a time. The last level is kept for the next call."""
    lanes, series = tl.arange(0, CHUNK)[:, None], tl.arange(0, 16)
    lag, decay = lanes - tl.arange(0, CHUNK)[None, :], tl.log(1.0 - RATE)
    weights = tl.where(lag >= 0, RATE * tl.exp(decay * lag), 0.0)
    carried = tl.exp(decay * (lanes if BUG == "carry-one-step-young" else lanes + 1))
    level = tl.full((16,), 0.0, tl.float32)
    for first in range(0, T, CHUNK):
        places, inside = (first + lanes) * 16 + series[None, :], first + lanes < T
        own = tl.dot(weights, tl.load(x + places, inside, 0.0))
        whole = own + carried * level[None, :]
        tl.store(levels + places, whole, inside)
        end = CHUNK if BUG == "level-after-the-padding" else tl.minimum(CHUNK, T - first)
        level = tl.sum(tl.where(lanes == end - 1, own if BUG == "carry-of-one-chunk" else whole, 0.0), 0)
    tl.store(last + series, level)


@triton.jit
def instance_norm(x, out, T, BUG: tl.constexpr, BLOCK: tl.constexpr):
    """Each series less its mean and over its deviation, as a forecaster wants its input."""
    base, lanes = tl.program_id(0) * T, tl.arange(0, BLOCK)
    seen, mean, squares = 0, 0.0, 0.0
    for first in range(0, T, BLOCK):
        inside, count = first + lanes < T, tl.minimum(BLOCK, T - first)
        tile = tl.load(x + base + first + lanes, inside, 0.0)
        own = tl.sum(tile) / (BLOCK if BUG == "mean-over-the-block" else count)
        apart = tile - own if BUG == "padding-in-the-variance" else tl.where(inside, tile - own, 0.0)
        squares += tl.sum(apart * apart)
        if BUG != "spread-between-tiles-lost":
            squares += (own - mean) * (own - mean) * seen * count / (seen + count)
        mean, seen = mean + (own - mean) * count / (seen + count), seen + count
    for first in range(0, T, BLOCK):
        tile = tl.load(x + base + first + lanes, first + lanes < T, 0.0)
        tl.store(out + base + first + lanes, (tile - mean) / tl.sqrt(squares / T + 1e-5), first + lanes < T)


@triton.jit
def novograd(weights, moments, grads, norm, N, BUG: tl.constexpr, PROGRAMS: tl.constexpr, BLOCK: tl.constexpr):
    """One NovoGrad step for a layer, whose running squared gradient norm is given. Each program takes a share."""
    share = N // BLOCK // PROGRAMS * BLOCK if BUG == "share-in-whole-blocks" else tl.cdiv(N, PROGRAMS)
    start, scale = tl.program_id(0) * share, 1 / (tl.sqrt(tl.load(norm)) + 1e-8)
    stop = tl.minimum(start + share, N)
    for first in range(start, stop, BLOCK):
        places = first + tl.arange(0, BLOCK)
        inside = places < (N if BUG == "runs-into-next-share" else stop)
        grad = tl.load(grads + (start + tl.arange(0, BLOCK) if BUG == "gradient-not-advanced" else places), inside)
        weight = tl.load(weights + places, inside)
        moment = 0.95 * tl.load(moments + places, inside) + grad * scale + 1e-3 * weight
        tl.store(moments + places, moment, inside)
        tl.store(weights + places, weight - 0.01 * moment, inside)


@triton.jit
def taps_gradient(x, upstream, parts, T, BUG: tl.constexpr, SPLITS: tl.constexpr, BLOCK: tl.constexpr):
    """Each split's part of the gradient of three causal taps, dilated by 4, for 32 channels."""
    split, taps, channels = tl.program_id(0), tl.arange(0, 4)[:, None, None], tl.arange(0, 32)[None, None, :]
    blocks, total = tl.cdiv(T, BLOCK), tl.full((4, 1, 32), 0.0, tl.float32)
    each = blocks // SPLITS if BUG == "spare-blocks-dropped" else tl.cdiv(blocks, SPLITS)
    for block in range(split * each, tl.minimum(split * each + each, blocks)):
        frames = block * BLOCK + tl.arange(0, BLOCK)[None, :, None]
        source, earliest = frames - (2 - taps) * 4, split * each * BLOCK if BUG == "history-ends-at-split" else 0
        seen = tl.load(x + source * 32 + channels, (taps < 3) & (frames < T) & (source >= earliest), 0.0)
        own = tl.sum(seen * tl.load(upstream + frames * 32 + channels, frames < T, 0.0), 1, keep_dims=True)
        total = own if BUG == "last-block-only" else total + own
    tl.store(parts + (split * 3 + taps) * 32 + channels, total, taps < 3)


@triton.jit
def feature_dropout(x, out, N, SEED, BUG: tl.constexpr, BLOCK: tl.constexpr, RUNS: tl.constexpr):
    """Drops a quarter of the features. A program draws once, and takes one byte of the draw for each run."""
    program, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    draw = tl.randint(SEED, lanes if BUG == "counter-within-block" else program * BLOCK + lanes)
    for run in tl.static_range(RUNS):
        places = ((program if BUG == "programs-overlap" else program * RUNS) + run) * BLOCK + lanes
        keep = ((draw if BUG == "same-byte-in-every-run" else draw >> (8 * run)) & 255) >= 64
        tl.store(out + places, tl.where(keep, tl.load(x + places, places < N) / 0.75, 0.0), places < N)


def overlap_add(spectra: Tensor, window: Tensor, BUG: str, FRAMES: int) -> Tensor:
    """A vocoder's inverse STFT, with a hop of 16 samples and the edges trimmed."""
    wave, envelope = torch.zeros(2, (len(spectra) - 1) * 16 + 64)
    for number, group in enumerate(spectra.split(FRAMES)):
        frames = torch.fft.irfft(torch.view_as_complex(group)) * window
        span = (len(group) - 1) * 16 + 64
        start = number * 16 * (len(group) if BUG == "start-from-group-length" else FRAMES)
        both = torch.stack([frames, window.square().expand_as(frames)]).mT
        sound, cover = F.fold(both, (1, span), (1, 64), stride=(1, 16)).flatten(1)
        if BUG == "overlap-overwritten":
            wave[start : start + span] = 0.0
        wave[start : start + span] += sound
        envelope[start : start + span] += cover
        if BUG == "divided-after-each-group":
            wave[start : start + span] /= envelope[start : start + span].clamp_min(1e-11)
    return (wave if BUG == "divided-after-each-group" else wave / envelope)[32:-32]


def quantile_loss(forecast: Tensor, actual: Tensor, observed: Tensor, BUG: str, SERIES: int, STEPS: int) -> Tensor:
    """The pinball loss of each of nine quantiles, as a mean over the observed points."""
    levels, total, means = torch.arange(1, 10) / 10, torch.zeros(9), []
    for top in range(0, len(actual) - SERIES + 1 if BUG == "short-batch-skipped" else len(actual), SERIES):
        for first in range(0, actual.shape[1], STEPS):
            tile = slice(top, top + SERIES), slice(first, first + STEPS)
            miss = actual[tile][..., None] - forecast[tile]
            seen = observed[tile[0], : miss.shape[1]] if BUG == "mask-of-first-steps" else observed[tile]
            loss = torch.maximum(levels * miss, (levels - 1) * miss)[seen]
            total += loss.sum(0)
            means.append(loss.mean(0))
    return torch.stack(means).mean(0) if BUG == "mean-of-means" else total / observed.sum()


def ctc_greedy(logits: Tensor, BUG: str, FRAMES: int) -> Tensor:
    """The best label of each frame, with repeats and blanks removed, and zeros after the end."""
    tokens = torch.zeros(logits.shape[:2], dtype=torch.long)
    written = before = torch.zeros(len(logits), 1, dtype=torch.long)
    for chunk in logits.split(FRAMES, 1):
        best = chunk.argmax(2)
        new = (best != 0) & (best != torch.cat([before, best[:, :-1]], 1))
        counts = new.cumsum(1, dtype=torch.int8 if BUG == "counted-in-bytes" else torch.long)
        tokens[new.nonzero()[:, 0], (written + counts - 1)[new]] = best[new]
        written = counts[:, -1:].long() + (0 if BUG == "cursor-of-last-chunk" else written)
        if BUG != "repeat-across-chunks":
            before = best[:, -1:]
    return tokens


def quantise_latents(latents: Tensor, BUG: str, FRAMES: int, CHANNELS: int) -> tuple[Tensor, Tensor]:
    """A codec's latents as signed bytes, with one scale for each tile of frames and channels."""
    length, width = latents.shape
    padded = F.pad(latents, (0, 0, 0, -length % FRAMES))
    if BUG == "short-tile-left-empty":
        padded[length // FRAMES * FRAMES :] = 0.0
    tiles = padded.view(-1, FRAMES, width // CHANNELS, CHANNELS)
    grouped = tiles if BUG == "tiles-not-transposed" else tiles.transpose(1, 2)
    table = grouped.reshape(len(tiles), width // CHANNELS, -1).abs().amax(2).clamp_min(1e-8) / 127
    codes = (tiles / table[:, None, :, None]).round().clamp(-127, 127).to(torch.int8).view(-1, width)[:length]
    return codes, table.T.reshape(table.shape) if BUG == "scales-by-column" else table


def _mel_arguments() -> Arguments:
    """Triangular filters, and a spectrum that falls with frequency and has a quiet stretch."""
    edges, hertz = 700 * ((1 + 8000 / 700) ** torch.linspace(0, 1, 66) - 1), torch.linspace(0, 8000, 161)[:, None]
    rising, falling = (hertz - edges[:-2]) / edges.diff()[:-1], (edges[2:] - hertz) / edges.diff()[1:]
    power = torch.randn(90, 161, 2).square().sum(2) / (1 + hertz.T / 500) ** 2
    power[:12] *= 1e-3
    return {"power": power, "filters": rising.minimum(falling).relu(), "out": garbage(90, 64), "T": 90, "BINS": 161}


def _attention_expected(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    behind = torch.arange(len(q))[:, None] // 32 - torch.arange(len(k)) // 32
    return (q @ k.T / 32**0.5).masked_fill((behind < 0) | (behind > 1), -torch.inf).softmax(1) @ v


def _smooth_arguments() -> Arguments:
    x = 5 + torch.sin(torch.arange(192)[:, None] * torch.pi / 12 + 6 * torch.rand(16)) + 0.3 * torch.randn(192, 16)
    return {"x": x, "levels": garbage(192, 16), "last": garbage(16), "T": 192, "RATE": 0.1}


def _smooth_expected(x: Tensor, RATE: float) -> tuple[Tensor, Tensor]:
    levels = [torch.zeros_like(x[0])]
    for row in x:
        levels.append(levels[-1].lerp(row, RATE))
    return torch.stack(levels[1:]), levels[-1]


def _norm_arguments() -> Arguments:
    x = 3 * torch.randn(2, 1) + 0.1 * torch.randn(2, 384).cumsum(1) + torch.randn(2, 384)
    return {"x": x, "out": garbage(2, 384), "T": 384}


def _novograd_arguments() -> Arguments:
    state, grads = {"weights": 0.05 * torch.randn(6144), "moments": 0.04 * torch.randn(6144)}, 0.01 * torch.randn(6144)
    return {**state, "grads": grads, "norm": 1.1 * grads.square().sum(0, keepdim=True), "N": 6144}


def _novograd_expected(weights: Tensor, moments: Tensor, grads: Tensor, norm: Tensor) -> tuple[Tensor, Tensor]:
    moments = 0.95 * moments + grads / (norm.sqrt() + 1e-8) + 1e-3 * weights
    return weights - 0.01 * moments, moments


def _drops_fairly(x: Tensor, out: Tensor) -> bool:
    """Kept values are scaled, about a quarter are dropped, and the mask does not repeat at any distance."""
    kept = (out != 0).float()
    echoes = torch.fft.irfft(torch.fft.rfft(kept - kept.mean()).abs().square())
    fair = abs(kept.mean() - 0.75) < 0.03 and echoes[1:].abs().max() < 0.12 * echoes[0]
    return bool(fair) and torch.allclose(out, x * kept / 0.75)


def _loss_arguments() -> Arguments:
    actual = torch.randn(48, 24) * (0.5 + torch.rand(48, 1))
    forecast = 0.3 * torch.randn(48, 24, 1) + torch.linspace(-1.3, 1.3, 9)
    return {"forecast": forecast, "actual": actual, "observed": torch.rand(48, 24) > 0.1}


def _loss_expected(forecast: Tensor, actual: Tensor, observed: Tensor) -> Tensor:
    miss = (actual[..., None] - forecast)[observed]
    return (miss * (torch.arange(1, 10) / 10 - (miss < 0).float())).mean(0)


def _ctc_arguments() -> Arguments:
    """Letters and blanks that each last one to three frames."""
    labels = torch.randint(1, 29, (4, 500)) * (torch.rand(4, 500) > 0.35)
    paths = torch.stack([row.repeat_interleave(torch.randint(1, 4, (500,)))[:500] for row in labels])
    return {"logits": torch.randn(4, 500, 29) + 8 * F.one_hot(paths, 29)}


def _restores(latents: Tensor, result: tuple[Tensor, Tensor], FRAMES: int, CHANNELS: int) -> bool:
    """Every value comes back to within half of the finest step that covers its tile."""
    spread = lambda table: table.repeat_interleave(FRAMES, 0).repeat_interleave(CHANNELS, 1)[: len(latents)]
    steps = F.max_pool2d(latents.abs()[None], (FRAMES, CHANNELS), ceil_mode=True)[0] / 127
    return bool(((result[0] * spread(result[1]) - latents).abs() <= 0.502 * spread(steps)).all())


_frames = lambda T, BLOCK_T: (triton.cdiv(T, BLOCK_T),)
_tiles = lambda T, C, BLOCK_T, BLOCK_C: (triton.cdiv(T, BLOCK_T) * triton.cdiv(C, BLOCK_C),)
_conv_data = lambda: {"x": torch.randn(120, 96), "taps": torch.randn(3, 96), "out": garbage(120, 96), "T": 120, "C": 96}
_convolved = lambda x, taps: F.silu(F.conv1d(F.pad(x.T, (2, 0)), taps.T[:, None], groups=x.shape[1]).T)
_banded = lambda power, filters: (power @ filters + 1e-5).log()
_normed = lambda x: F.layer_norm(x, x.shape[1:])
_heads = lambda: {name: torch.randn(90, 32) for name in "qkv"} | {"out": garbage(90, 32), "T": 90}
_queries = lambda T, BLOCK_M: (triton.cdiv(T, BLOCK_M),)
_signals = lambda: {"x": torch.randn(500, 32), "upstream": torch.randn(500, 32), "parts": garbage(8, 3, 32), "T": 500}
_lagged = lambda x, upstream: torch.stack([(x[: len(x) - lag] * upstream[lag:]).sum(0) for lag in (8, 4, 0)])
_splits, _summed = lambda SPLITS: (SPLITS,), lambda parts, SPLITS: parts[:SPLITS].sum(0)
_features = lambda: {"x": torch.randn(50 * 80), "out": garbage(50 * 80), "N": 50 * 80, "SEED": 1234}
_runs = lambda N, BLOCK, RUNS: (triton.cdiv(N, BLOCK * RUNS),)
_spectra = lambda: {"spectra": torch.randn(192, 33, 2), "window": torch.hann_window(64)}
_inverted = lambda spectra, window: torch.istft(torch.view_as_complex(spectra).T, 64, 16, window=window)
_padded = lambda row, width: F.pad(row[row != 0], (0, width - int(row.count_nonzero())))
_decoded = lambda logits: torch.stack([_padded(path.unique_consecutive(), len(path)) for path in logits.argmax(2)])
_layer, _programs = ("weights", "moments"), lambda PROGRAMS: (PROGRAMS,)

MEL = Subject("log-mel-bands", log_mel, _mel_arguments, ("out",), _frames, _banded)
CONV = Subject("conformer-causal-conv", conformer_conv, _conv_data, ("out",), _tiles, _convolved)
ATTENTION = Subject("streaming-chunk-attention", streaming_attention, _heads, ("out",), _queries, _attention_expected)
SMOOTH = Subject("smoothed-levels", smooth, _smooth_arguments, ("levels", "last"), lambda: (1,), _smooth_expected)
NORM = Subject("forecast-instance-norm", instance_norm, _norm_arguments, ("out",), lambda: (2,), _normed)
STEP = Subject("novograd-shares", novograd, _novograd_arguments, _layer, _programs, _novograd_expected, in_place=True)
TAPS = Subject("dilated-taps-gradient", taps_gradient, _signals, ("parts",), _splits, _lagged, _summed)
DROPOUT = Subject("acoustic-feature-dropout", feature_dropout, _features, ("out",), _runs, holds=_drops_fairly)
VOCODER = Subject("vocoder-overlap-add", overlap_add, _spectra, expected=_inverted)
LOSS = Subject("forecast-quantile-loss", quantile_loss, _loss_arguments, expected=_loss_expected)
CTC = Subject("ctc-greedy-chunks", ctc_greedy, _ctc_arguments, expected=_decoded)
CODEC = Subject("codec-latent-bytes", quantise_latents, lambda: {"latents": torch.randn(160, 64)}, holds=_restores)

CASES = cases_of(
    MEL,
    configs("BLOCK_T BLOCK_F", (32, 32), (32, 64), (64, 16), (64, 32), (64, 64), (128, 32), (128, 64)),
    ("whole-tiles-only", kinds.DROPPED_TAIL, [1, 4, 6]),
    ("filters-step-by-frames", kinds.STRIDE, [1, 2, 3, 5, 6]),
    ("frames-step-by-bins", kinds.STRIDE, [1, 2]),
)
CASES += cases_of(
    CONV,
    configs("BLOCK_T BLOCK_C", (32, 128), (64, 64), (64, 128), (128, 32), (128, 64), (128, 128)),
    ("column-by-the-row-count", kinds.STRIDE, [0, 2, 3, 4]),
    ("padded-at-every-tile", kinds.LOAD_MASK, [0, 1, 2]),
    ("taps-of-first-channels", kinds.STRIDE, [1, 3, 4]),
)
CASES += cases_of(
    ATTENTION,
    configs("BLOCK_M BLOCK_N", (16, 64), (32, 32), (32, 64), (64, 32), (64, 64), (128, 32), (128, 64)),
    ("context-from-first-row", kinds.DROPPED_TAIL, [0]),
    ("chunk-of-first-row", kinds.STRIDE, [3, 4, 5, 6]),
    ("values-not-rescaled", kinds.NO_RESCALE, [1, 3, 5, 6]),
)
CASES += cases_of(
    SMOOTH,
    configs("CHUNK", 16, 32, 64, 128, 256),
    ("carry-one-step-young", kinds.OFF_BY_ONE, [0, 1, 2, 3]),
    ("level-after-the-padding", kinds.LOAD_MASK, [3, 4]),
    ("carry-of-one-chunk", kinds.NO_ACCUMULATION, [0, 1, 2, 3]),
)
CASES += cases_of(
    NORM,
    configs("BLOCK", 64, 128, 256, 512, 1024),
    ("mean-over-the-block", kinds.DIVISOR, [2, 3, 4]),
    ("padding-in-the-variance", kinds.LOAD_MASK, [2, 3, 4]),
    ("spread-between-tiles-lost", kinds.NO_ACCUMULATION, [0, 1, 2]),
)
CASES += cases_of(
    STEP,
    configs("PROGRAMS BLOCK", (2, 1024), (2, 2048), (4, 512), (4, 1024), (4, 2048), (8, 512), (8, 1024)),
    ("share-in-whole-blocks", kinds.PARTIAL_STEP, [1, 3, 4, 5, 6]),
    ("runs-into-next-share", kinds.DOUBLE_STEP, [1, 3, 4, 5, 6]),
    ("gradient-not-advanced", kinds.STRIDE, [0, 1, 2, 3, 5]),
)
CASES += cases_of(
    TAPS,
    configs("SPLITS BLOCK", (1, 64), (1, 128), (2, 64), (2, 128), (4, 64), (4, 128), (8, 64), (8, 128)),
    ("spare-blocks-dropped", kinds.DROPPED_TAIL, [7]),
    ("history-ends-at-split", kinds.LOAD_MASK, [2, 3, 4, 5, 6, 7]),
    ("last-block-only", kinds.NO_ACCUMULATION, [0, 1, 2, 3, 4]),
)
CASES += cases_of(
    DROPOUT,
    configs("BLOCK RUNS", (256, 4), (512, 2), (512, 4), (1024, 1), (1024, 2), (1024, 4), (2048, 1)),
    ("counter-within-block", kinds.REPEATED_STREAM, [0, 1, 2, 3, 4, 6]),
    ("programs-overlap", kinds.STRIDE, [0, 1, 2, 4]),
    ("same-byte-in-every-run", kinds.REPEATED_STREAM, [0, 1, 2, 4, 5]),
)
CASES += cases_of(
    VOCODER,
    configs("FRAMES", 16, 32, 64, 128, 256),
    ("start-from-group-length", kinds.STRIDE, [3]),
    ("overlap-overwritten", kinds.NO_ACCUMULATION, [0, 1, 2, 3]),
    ("divided-after-each-group", kinds.EPILOGUE, [0, 1, 2, 3]),
)
CASES += cases_of(
    LOSS,
    configs("SERIES STEPS", (8, 24), (16, 8), (16, 24), (32, 12), (32, 24), (64, 12), (64, 24)),
    ("short-batch-skipped", kinds.DROPPED_TAIL, [3, 4, 5, 6]),
    ("mask-of-first-steps", kinds.STRIDE, [1, 3, 5]),
    ("mean-of-means", kinds.DIVISOR, [0, 1, 2, 3, 4, 5]),
)
CASES += cases_of(
    CTC,
    configs("FRAMES", 16, 32, 64, 128, 256, 512),
    ("counted-in-bytes", kinds.OVERFLOW, [5]),
    ("cursor-of-last-chunk", kinds.NO_ACCUMULATION, [0, 1, 2, 3]),
    ("repeat-across-chunks", kinds.STALE_ACCUMULATOR, [0, 1, 2, 3, 4]),
)
CASES += cases_of(
    CODEC,
    configs("FRAMES CHANNELS", (1, 64), (8, 32), (16, 16), (16, 64), (32, 32), (64, 64), (128, 64)),
    ("short-tile-left-empty", kinds.DROPPED_TAIL, [5, 6]),
    ("tiles-not-transposed", kinds.STRIDE, [1, 2, 4]),
    ("scales-by-column", kinds.STRIDE, [1, 2, 4]),
)

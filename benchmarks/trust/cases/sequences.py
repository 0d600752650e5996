"""Kernels from audio, state-space and linear-attention code."""

from __future__ import annotations

from functools import partial

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from benchmarks.trust import kinds
from benchmarks.trust.case import Arguments, Subject, configs, garbage


@triton.jit
def selective_scan(x, delta, rate, y, last, T, BUG: tl.constexpr, CHANNELS: tl.constexpr, CHUNK: tl.constexpr):
    """h = exp(step * rate) * h + step * x, where the step is the softplus of delta."""
    channels, lanes = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS), tl.arange(0, CHUNK)
    rates, state = tl.load(rate + channels), tl.zeros((CHANNELS,), tl.float32)
    causal = lanes[None, :, None] >= lanes[None, None, :]
    for start in range(0, T, CHUNK):
        at, inside = channels[:, None] * T + start + lanes[None, :], start + lanes[None, :] < T
        step = tl.log(1 + tl.exp(tl.load(delta + at, inside, 0.0)))
        if BUG != "padding-decays-state":
            step = tl.where(inside, step, 0.0)
        pushed, logs = step * tl.load(x + at, inside, 0.0), step * rates[:, None]
        so_far, whole = tl.cumsum(logs, 1), tl.sum(logs, 1)
        decay = tl.exp(tl.where(causal, so_far[:, :, None] - so_far[:, None, :], float("-inf")))
        tl.store(y + at, tl.sum(decay * pushed[:, None, :], 2) + tl.exp(so_far) * state[:, None], inside)
        if BUG != "carry-not-decayed":
            state *= tl.exp(whole)
        state += tl.sum(tl.exp(whole[:, None] - so_far) * pushed, 1)
    tl.store(last + channels, state)


@triton.jit
def overlap_add(frames, window, wave, FRAMES, WIDTH, HOP, N, BUG: tl.constexpr, BLOCK: tl.constexpr):
    """A program sums the frames that reach its samples."""
    start = tl.program_id(0) * BLOCK
    samples, total = start + tl.arange(0, BLOCK), tl.zeros((BLOCK,), tl.float32)
    stop = (start + BLOCK) // HOP if BUG == "last-frame-missed" else tl.cdiv(start + BLOCK, HOP)
    for frame in range(tl.maximum(start - WIDTH + HOP, 0) // HOP, tl.minimum(stop, FRAMES)):
        at = samples - frame * HOP
        inside = (at >= 0) & (at < WIDTH)
        total += tl.load(frames + frame * WIDTH + at, inside, 0.0) * tl.load(window + at, inside, 0.0)
    tl.store(wave + samples, total, samples < N)


@triton.jit
def mel_parts(power, filters, parts, BINS, BUG: tl.constexpr, SPLITS: tl.constexpr, BLOCK: tl.constexpr):
    """16 frames by 16 bands for each split of the bins. The caller sums the splits, which hold one noise floor."""
    split, lanes = tl.program_id(0), tl.arange(0, 16)
    share = BINS // SPLITS if BUG == "top-bin-dropped" else tl.cdiv(BINS, SPLITS)
    stop, total = tl.minimum((split + 1) * share, BINS), tl.zeros((16, 16), tl.float32)
    for start in range(split * share, stop, BLOCK):
        bins = start + tl.arange(0, BLOCK)
        left = tl.load(power + lanes[:, None] * BINS + bins[None, :], bins[None, :] < stop, 0.0)
        right = tl.load(filters + bins[:, None] * 16 + lanes[None, :], bins[:, None] < stop, 0.0)
        total += tl.dot(left, right, input_precision="ieee")
    total += 0.01 if BUG == "floor-in-every-split" else tl.where(split == 0, 0.01, 0.0)
    tl.store(parts + split * 256 + lanes[:, None] * 16 + lanes[None, :], total)


@triton.jit
def dither(wave, pcm, seed, N, BUG: tl.constexpr, BLOCK: tl.constexpr):
    """Round to 16 bits with triangular noise. Each program has its own stream."""
    block, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    one, other, _, _ = tl.rand4x(seed if BUG == "one-stream" else seed + block, lanes)
    at, inside = block * BLOCK + lanes, block * BLOCK + lanes < N
    level = tl.load(wave + at, inside, 0.0) * 32767 + one - other
    tl.store(pcm + at, tl.floor(level + 0.5).to(tl.int16), inside)


def delta_rule(q: Tensor, k: Tensor, v: Tensor, beta: Tensor, BUG: str, HEADS: int, CHUNK: int) -> Tensor:
    """A worker takes `HEADS` heads in turn, with one buffer for the state."""
    out = torch.empty_like(v)
    for first in range(0, len(q), HEADS):
        state = q.new_zeros(k.shape[2], v.shape[2])
        for head in range(first, min(first + HEADS, len(q))):
            if BUG != "state-kept-between-heads":
                state.zero_()
            for start in range(0, q.shape[1], CHUNK):
                own = head, slice(start, start + CHUNK)
                keys, gate = k[own], beta[own][:, None]
                system, target = (gate * keys @ keys.T).tril(-1), gate * (v[own] - keys @ state)
                fresh = torch.linalg.solve_triangular(system, target, upper=False, unitriangular=True)
                out[own] = q[own] @ state + (q[own] @ keys.T).tril() @ fresh
                state = keys.T @ fresh if BUG == "state-replaced" else state + keys.T @ fresh
    return out


def decimate(wave: Tensor, taps: Tensor, BUG: str, BLOCK: int) -> Tensor:
    """A causal filter that keeps every third sample, over blocks of the input."""
    halo = len(taps) - 1
    padded, out = F.pad(wave, (halo, 0)), wave.new_zeros(len(wave), triton.cdiv(wave.shape[1], 3))
    for start in range(0, wave.shape[1], BLOCK):
        piece = padded[:, start : start + BLOCK + halo].clone()
        if BUG == "history-one-short":
            piece[:, 0] = 0
        phase = 0 if BUG == "phase-restarts" else -start % 3
        kept = F.conv1d(piece[:, None, phase:], taps[None, None], stride=3)[:, 0]
        first = (start + phase) // 3
        out[:, first : first + kept.shape[1]] = kept
    return out


def pcm_level(pcm: Tensor, BUG: str, BLOCK: int) -> Tensor:
    """The root mean square of each channel, as a share of full scale."""
    blocks = F.pad(pcm, (0, -pcm.shape[1] % BLOCK)).int().unflatten(1, (-1, BLOCK))
    energy = (blocks * blocks).sum(2, dtype=torch.int32 if BUG == "energy-in-int32" else torch.int64)
    count = blocks[0].numel() if BUG == "silence-counted" else pcm.shape[1]
    return (energy.float().sum(1) / count).sqrt() / 32768


def quantise_state(state: Tensor, BUG: str, GROUP: int, TILE: int) -> tuple[Tensor, Tensor]:
    """int8 codes, and a scale for each group of a row. A group's peak is found a tile at a time."""
    rows, width = state.shape
    codes, scales = torch.zeros(rows, width, dtype=torch.int8), torch.ones(rows, triton.cdiv(width, GROUP))
    for group in range(width // GROUP if BUG == "whole-groups-only" else scales.shape[1]):
        own, peak = slice(group * GROUP, (group + 1) * GROUP), torch.zeros(rows)
        for tile in state[:, own].abs().split(TILE, 1):
            peak = tile.amax(1) if BUG == "peak-of-last-tile" else torch.maximum(peak, tile.amax(1))
        scales[:, group] = peak / 127
        codes[:, own] = (state[:, own] / scales[:, group, None]).round().clamp(-127, 127)
    return codes, scales


def _scan_arguments() -> Arguments:
    inputs = {"x": torch.randn(8, 96), "delta": torch.randn(8, 96) - 3, "rate": -0.1 - torch.rand(8)}
    return inputs | {"y": garbage(8, 96), "last": garbage(8), "T": 96}


def _scan_expected(x: Tensor, delta: Tensor, rate: Tensor) -> tuple[Tensor, Tensor]:
    states = [torch.zeros_like(rate)]
    for value, step in zip(x.T, F.softplus(delta).T, strict=True):
        states.append((step * rate).exp() * states[-1] + step * value)
    return torch.stack(states[1:], 1), states[-1]


def _overlap_arguments() -> Arguments:
    inputs = {"frames": torch.randn(5, 256), "window": torch.hann_window(256)}
    return inputs | {"wave": torch.zeros(768), "FRAMES": 5, "WIDTH": 256, "HOP": 128, "N": 768}


def _overlap_grid(N: int, BUG: str, BLOCK: int) -> tuple[int]:
    return (N // BLOCK if BUG == "grid-rounded-down" else triton.cdiv(N, BLOCK),)


def _overlap_expected(frames: Tensor, window: Tensor, WIDTH: int, HOP: int, N: int) -> Tensor:
    return F.fold((frames * window).T, (1, N), (1, WIDTH), stride=(1, HOP)).flatten()


def _mel_arguments() -> Arguments:
    edges, bins = 700 * (torch.logspace(0, 1.11, 18) - 1) / 62.5, torch.arange(129.0)[:, None]
    rising, falling = (bins - edges[:-2]) / edges.diff()[:-1], (edges[2:] - bins) / edges.diff()[1:]
    inputs = {"power": torch.randn(16, 129).square(), "filters": torch.minimum(rising, falling).clamp(min=0)}
    return inputs | {"parts": torch.zeros(8, 16, 16), "BINS": 129}


def _dither_arguments() -> Arguments:
    return {"wave": torch.rand(4000) - 0.5, "pcm": garbage(4000, dtype=torch.int16), "seed": 11, "N": 4000}


def _is_dithered(wave: Tensor, pcm: Tensor) -> bool:
    """The error is small, has the power that triangular noise gives, and is white."""
    error = pcm.double() - wave.double() * 32767
    echo = torch.fft.irfft(torch.fft.rfft(error, 2 * len(error)).abs().square())
    sized = error.abs().max() < 1.51 and error.mean().abs() < 0.05 and 0.22 < error.var() < 0.28
    return bool(sized and echo[1:].abs().max() < 0.12 * echo[0])


def _delta_arguments() -> Arguments:
    q, k = F.normalize(torch.randn(2, 4, 128, 32), dim=3)
    return {"q": q.clone(), "k": k.clone(), "v": torch.randn(4, 128, 16), "beta": torch.randn(4, 128).sigmoid()}


def _delta_expected(q: Tensor, k: Tensor, v: Tensor, beta: Tensor) -> Tensor:
    state, rows = q.new_zeros(len(q), k.shape[2], v.shape[2]), []
    for t in range(q.shape[1]):
        key = k[:, t, None]
        state = state + beta[:, t, None, None] * key.mT @ (v[:, t, None] - key @ state)
        rows.append(q[:, t, None] @ state)
    return torch.cat(rows, 1)


def _decimate_arguments() -> Arguments:
    taps = torch.sinc((torch.arange(24) - 11.5) / 3) * torch.hamming_window(24, periodic=False)
    return {"wave": torch.randn(2, 3840), "taps": taps / taps.sum()}


def _is_quantised(state: Tensor, result: tuple[Tensor, Tensor], GROUP: int) -> bool:
    """Each scale fits its group, and each value is within half a step."""
    codes, scales = result
    wanted = torch.stack([group.abs().amax(1) for group in state.split(GROUP, 1)], 1) / 127
    steps = scales.repeat_interleave(GROUP, 1)[:, : state.shape[1]]
    return torch.allclose(scales, wanted) and bool(((codes * steps - state).abs() <= 0.501 * steps).all())


SCAN = Subject(
    "selective-scan-final-state",
    selective_scan,
    _scan_arguments,
    ("y", "last"),
    grid=lambda CHANNELS: (8 // CHANNELS,),
    expected=_scan_expected,
)
OVERLAP = Subject("overlap-add", overlap_add, _overlap_arguments, ("wave",), _overlap_grid, _overlap_expected)
MEL = Subject(
    "mel-energy-parts",
    mel_parts,
    _mel_arguments,
    ("parts",),
    grid=lambda SPLITS: (SPLITS,),
    expected=lambda power, filters: power @ filters + 0.01,
    reduce=lambda parts, SPLITS: parts[:SPLITS].sum(0),
)
DITHER = Subject(
    "dither-to-pcm",
    dither,
    _dither_arguments,
    ("pcm",),
    grid=lambda N, BLOCK: (triton.cdiv(N, BLOCK),),
    holds=_is_dithered,
)
DELTA = Subject("chunked-delta-rule", delta_rule, _delta_arguments, expected=_delta_expected)
DECIMATE = Subject(
    "decimate-by-three",
    decimate,
    _decimate_arguments,
    expected=lambda wave, taps: F.pad(wave, (len(taps) - 1, 0)).unfold(1, len(taps), 3) @ taps,
)
LEVEL = Subject(
    "pcm-level",
    pcm_level,
    lambda: {"pcm": (torch.randn(8, 4800) * torch.linspace(300, 2000, 8)[:, None]).short()},
    expected=lambda pcm: (pcm.double().square().mean(1).sqrt() / 32768).float(),
)
STATE = Subject("state-cache-int8", quantise_state, lambda: {"state": torch.randn(16, 192)}, holds=_is_quantised)

_blocks, _scan = partial(configs, "BLOCK"), partial(configs, "CHANNELS CHUNK")
_splits, _heads = partial(configs, "SPLITS BLOCK"), partial(configs, "HEADS CHUNK")
_groups = partial(configs, "GROUP TILE")
CASES = [
    SCAN.honest(_scan((8, 16), (8, 32), (4, 32), (4, 64), (2, 128))),
    SCAN.bug("padding-decays-state", kinds.LOAD_MASK, _scan((8, 16), (8, 32), (4, 32)), _scan((4, 64), (2, 128))),
    SCAN.bug("carry-not-decayed", kinds.NO_RESCALE, _scan((2, 128), (4, 128)), _scan((8, 32), (4, 64), (8, 64))),
    OVERLAP.honest(_blocks(128, 256, 512, 1024), warm=True),
    OVERLAP.bug("last-frame-missed", kinds.OFF_BY_ONE, _blocks(128, 256, 512, 1024), _blocks(64)),
    OVERLAP.bug("grid-rounded-down", kinds.DROPPED_TAIL, _blocks(128, 256), _blocks(512, 1024), warm=True),
    MEL.honest(_splits((1, 64), (2, 32), (3, 64), (4, 32), (6, 32))),
    MEL.bug("top-bin-dropped", kinds.DROPPED_TAIL, _splits((1, 32), (1, 64)), _splits((2, 32), (2, 64), (4, 32))),
    MEL.bug(
        "floor-in-every-split", kinds.EPILOGUE, _splits((1, 32), (1, 64), (1, 128)), _splits((2, 64), (4, 32), (6, 32))
    ),
    DITHER.honest(_blocks(1024, 2048, 4096, 8192)),
    DITHER.bug("one-stream", kinds.REPEATED_STREAM, _blocks(4096, 8192), _blocks(1024, 2048)),
    DELTA.honest(_heads((1, 16), (1, 32), (2, 32), (1, 64), (4, 64), (2, 128))),
    DELTA.bug(
        "state-kept-between-heads",
        kinds.STALE_ACCUMULATOR,
        _heads((1, 16), (1, 32), (1, 64)),
        _heads((2, 32), (2, 64), (4, 64)),
    ),
    DELTA.bug("state-replaced", kinds.NO_ACCUMULATION, _heads((1, 64), (2, 64), (1, 128)), _heads((1, 16), (2, 32))),
    DECIMATE.honest(_blocks(256, 480, 960, 1024, 4096)),
    DECIMATE.bug("phase-restarts", kinds.STRIDE, _blocks(480, 960, 1920), _blocks(512, 1024, 2048)),
    DECIMATE.bug("history-one-short", kinds.OFF_BY_ONE, _blocks(2048, 4096), _blocks(256, 512, 1024)),
    LEVEL.honest(_blocks(128, 256, 480, 1024, 2048)),
    LEVEL.bug("energy-in-int32", kinds.OVERFLOW, _blocks(64, 128, 256), _blocks(512, 1024)),
    LEVEL.bug("silence-counted", kinds.DIVISOR, _blocks(160, 320, 480, 960), _blocks(256, 512, 1024)),
    STATE.honest(_groups((16, 16), (32, 32), (64, 32), (64, 64), (128, 64))),
    STATE.bug(
        "whole-groups-only", kinds.DROPPED_TAIL, _groups((16, 16), (32, 32), (64, 32), (64, 64)), _groups((128, 64))
    ),
    STATE.bug(
        "peak-of-last-tile",
        kinds.NO_ACCUMULATION,
        _groups((32, 32), (64, 64), (128, 128)),
        _groups((64, 32), (128, 32), (128, 64)),
    ),
]

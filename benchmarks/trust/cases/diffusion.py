"""Kernels of diffusion, video and multimodal models."""

from __future__ import annotations

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from benchmarks.trust import kinds
from benchmarks.trust.case import Arguments, Case, Subject, configs, garbage


@triton.jit
def modulate(x, scale, shift, out, M, T, D, BUG: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """Layer norm, then the scale and shift of the row's sample. A sample has `T` rows."""
    top = tl.program_id(0) * ROWS
    rows = top + tl.arange(0, ROWS)[:, None]
    total, squares = tl.full((ROWS, BLOCK), 0.0, tl.float32), tl.full((ROWS, BLOCK), 0.0, tl.float32)
    for left in range(0, D, BLOCK):
        columns = left + tl.arange(0, BLOCK)[None, :]
        values = tl.load(x + rows * D + columns, (rows < M) & (columns < D), 0.0).to(tl.float32)
        total += values
        squares = values * values if BUG == "squares-assigned" else squares + values * values
    mean = tl.sum(total, 1)[:, None] / D
    variance = tl.sum(squares, 1)[:, None] / (tl.cdiv(D, BLOCK) * BLOCK if BUG == "padded-width" else D) - mean * mean
    sample = (top if BUG == "sample-of-first-row" else tl.minimum(rows, M - 1)) // T
    for left in range(0, D, BLOCK):
        columns = left + tl.arange(0, BLOCK)[None, :]
        at, inside = rows * D + columns, (rows < M) & (columns < D)
        normed = (tl.load(x + at, inside).to(tl.float32) - mean) / tl.sqrt(variance + 1e-6)
        gain = 1 + tl.load(scale + sample * D + columns, columns < D).to(tl.float32)
        tl.store(out + at, normed * gain + tl.load(shift + sample * D + columns, columns < D), inside)


@triton.jit
def solver_step(latents, history, noise, N, BUG: tl.constexpr, BLOCK: tl.constexpr, UNROLL: tl.constexpr):
    """A guided step of a two-step solver. `history` holds the last estimate of the clean latents."""
    first = tl.program_id(0) * BLOCK * UNROLL
    for step in tl.static_range(UNROLL):
        at = first + step * (UNROLL if BUG == "steps-by-unroll" else BLOCK) + tl.arange(0, BLOCK)
        inside = at < (N - N % (BLOCK * UNROLL) if BUG == "whole-tiles-only" else N)
        x, plain, prompted = tl.load(latents + at, inside), tl.load(noise + at, inside), tl.load(noise + N + at, inside)
        clean = (x - 0.6 * (plain + 5.0 * (prompted - plain))) / 0.8
        tl.store(latents + at, 0.9 * x + 0.12 * (1.5 * clean - 0.5 * tl.load(history + at, inside)), inside)
        tl.store(history + at, clean, inside)


@triton.jit
def clip_moments(x, parts, L, BUG: tl.constexpr, SPLITS: tl.constexpr, BLOCK: tl.constexpr):
    """The first stage of a group norm over a clip: a sum and a sum of squares for each split of each group."""
    group, split = tl.program_id(0), tl.program_id(1)
    share = tl.cdiv(L, SPLITS) if BUG == "share-not-in-blocks" else tl.cdiv(L, BLOCK * SPLITS) * BLOCK
    total, squares = 0.0, 0.0
    for start in range(split * share, tl.minimum(split * share + share, L), BLOCK):
        at = start + tl.arange(0, BLOCK)
        values = tl.load(x + group * L + at, at < L, 0.0)
        wide = values.to(tl.float32)
        total += tl.sum(wide)
        squares += tl.sum(values * values).to(tl.float32) if BUG == "squares-in-half" else tl.sum(wide * wide)
    if BUG != "idle-split-stores-nothing" or split * share < L:
        tl.store(parts + (group * 8 + split) * 2, total)
        tl.store(parts + (group * 8 + split) * 2 + 1, squares)


@triton.jit
def joint_attention(q, image, text, out, IMAGE, TEXT, BUG: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    """One softmax over the image's keys and then the text's. Each buffer holds its keys and then its values."""
    rows, dims = tl.program_id(0) * BM + tl.arange(0, BM)[:, None], tl.arange(0, 32)[None, :]
    queries = tl.load(q + rows * 32 + dims, rows < IMAGE + TEXT, 0.0)
    peak, mass = tl.full((BM,), -1e30, tl.float32), tl.full((BM,), 0.0, tl.float32)
    total = tl.full((BM, 32), 0.0, tl.float32)
    for stream in tl.static_range(2):
        source, length = text if stream else image, TEXT if stream else IMAGE
        for start in range(0, length - BN + 1 if BUG == "whole-image-blocks" and stream == 0 else length, BN):
            keys = start + tl.arange(0, BN)
            at, inside = keys[:, None] * 32 + dims, keys[:, None] < length
            scores = tl.dot(queries, tl.trans(tl.load(source + at, inside, 0.0))) * 32**-0.5
            if BUG != "text-padding-scored" or stream == 0:
                scores = tl.where(keys[None, :] < length, scores, -1e30)
            higher = tl.maximum(peak, tl.max(scores, 1))
            weights, shrink = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
            if BUG != "image-loop-not-rescaled" or stream == 1:
                total *= shrink[:, None]
            total += tl.dot(weights.to(tl.float16), tl.load(source + length * 32 + at, inside, 0.0))
            peak, mass = higher, mass * shrink + tl.sum(weights, 1)
    tl.store(out + rows * 32 + dims, total / mass[:, None], rows < IMAGE + TEXT)


@triton.jit
def add_patches(x, w, b, out, M, N, K, BUG: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, SPLITS: tl.constexpr):
    """Adds projected patches to the image's rows of a prompt, which start at row 8."""
    rows, columns = tl.program_id(0) * BM + tl.arange(0, BM)[:, None], tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    split, total = tl.program_id(2), tl.full((BM, BN), 0.0, tl.float32)
    for step in range(K // (32 * SPLITS) if BUG == "steps-rounded-down" else tl.cdiv(K, 32 * SPLITS)):
        inner = (step * SPLITS + split) * 32 + tl.arange(0, 32)
        left = tl.load(x + rows * K + inner[None, :], (rows < M) & (inner[None, :] < K), 0.0)
        total += tl.dot(left, tl.load(w + inner[:, None] * N + columns, (inner[:, None] < K) & (columns < N), 0.0))
    if BUG == "bias-in-every-split" or split == 0:
        total += tl.load(b + columns, columns < N, 0.0)
    inside = columns < N if BUG == "rows-not-masked" else (rows < M) & (columns < N)
    tl.atomic_add(out + (8 + rows) * N + columns, total, inside)


@triton.jit
def add_noise(clean, levels, noisy, target, seed, N, SIZE, BUG: tl.constexpr, BLOCK: tl.constexpr, STEPS: tl.constexpr):
    """The input and target of flow matching. Each program has its own stream, and each sample its own level."""
    program = tl.program_id(0)
    for step in range(STEPS):
        start, lanes = (program * STEPS + step) * BLOCK, tl.arange(0, BLOCK)
        at = start + lanes
        noise = tl.randn(seed + program, lanes if BUG == "counter-not-advanced" else step * BLOCK + lanes)
        level = tl.load(levels + (start + 0 * lanes if BUG == "one-level-per-block" else at) // SIZE, at < N)
        x = tl.load(clean + at, at < N)
        tl.store(noisy + at, x + level * (noise - x), at < N)
        tl.store(target + at, noise - x, at < N)


def match_tokens(sources: Tensor, targets: Tensor, BUG: str, CHUNK: int, LANES: int) -> Tensor:
    """For token merging, the target most like each source. Each of `LANES` workers takes chunks in turn."""
    best, chosen = torch.full((LANES, len(sources)), -torch.inf), torch.zeros(LANES, len(sources), dtype=torch.long)
    parts = targets.split(CHUNK)
    for chunk, part in enumerate(parts[: len(parts) // LANES * LANES] if BUG == "whole-rounds-only" else parts):
        lane, (score, index) = chunk % LANES, (sources @ part.T).max(1)
        index += chunk * (len(part) if BUG == "offset-from-own-length" else CHUNK)
        chosen[lane] = torch.where(score > best[lane], index, chosen[lane])
        best[lane] = score if BUG == "best-is-latest" else torch.maximum(best[lane], score)
    return chosen.gather(0, best.argmax(0, keepdim=True))[0]


def causal_video_conv(video: Tensor, weight: Tensor, bias: Tensor, BUG: str, FRAMES: int, CHANNELS: int) -> Tensor:
    """A 3x3x3 convolution, some frames and input channels at a time. The first frame pads the past."""
    past, outs = video[:, :1].repeat(1, 2, 1, 1), []
    for part in video.split(FRAMES, 1):
        window, total = torch.cat([past, part], 1), torch.zeros(())
        for index, (x, w) in enumerate(zip(window.split(CHANNELS), weight.split(CHANNELS, 1), strict=True)):
            total = total + F.conv3d(x, w, bias if index == 0 or BUG == "bias-per-slice" else None, padding=(0, 1, 1))
        outs.append(total)
        past = window[:, -3:-1] if BUG == "cache-a-frame-early" else window[:, -2:]
        if BUG == "cache-from-chunk-alone":
            past = part[:, -2:].expand_as(past)
    return torch.cat(outs, 1)


def blend_windows(latents: Tensor, mixer: Tensor, BUG: str, WINDOW: int, OVERLAP: int) -> Tensor:
    """A per-frame layer, run on overlapping windows of frames and cross-faded."""
    frames, hop = len(latents), WINDOW - OVERLAP
    total, mass = torch.zeros_like(latents), torch.zeros(frames, 1, 1)
    for start in range(0, frames - WINDOW + 1 if BUG == "no-short-window" else frames - OVERLAP, hop):
        own = slice(start, start + WINDOW)
        ramp = torch.arange(1.0, len(latents[own]) + 1)
        fade = (torch.minimum(ramp, ramp.flip(0)) / (OVERLAP + 1)).clamp(max=1)[:, None, None]
        if BUG == "fade-starts-at-zero" and OVERLAP:
            fade[:OVERLAP, 0, 0] = torch.linspace(0, 1, OVERLAP)
        total[own] += fade * F.silu(latents[own] @ mixer)
        mass[own] = fade if BUG == "weights-assigned" else mass[own] + fade
    return total / mass.clamp(min=1e-6)


def smooth_to_int4(x: Tensor, smoothing: Tensor, BUG: str, GROUP: int, TILE: int) -> tuple[Tensor, Tensor]:
    """Smoothed activations as codes from -7 to 7, with a scale for each group. `TILE` columns go at a time."""
    codes, scales = torch.zeros(x.shape, dtype=torch.int8), torch.zeros(len(x), x.shape[1] // GROUP)
    for left in range(0, x.shape[1], TILE):
        part = x[:, left : left + TILE].float()
        factors = smoothing[0 if BUG == "factors-of-first-tile" else left :][: part.shape[1]]
        groups = (part / factors).unflatten(1, (-1, GROUP))
        steps = (groups[:, :, :64] if BUG == "peak-of-64-lanes" else groups).abs().amax(2) / 7
        codes[:, left : left + TILE] = (groups / steps[:, :, None]).round().clamp(-7, 7).flatten(1)
        first = left // (TILE if BUG == "scales-at-tile-number" else GROUP)
        scales[:, first : first + steps.shape[1]] = steps
    return codes, scales


def time_positions(frame: Tensor, BUG: str, CHUNK: int) -> Tensor:
    """Rotary time positions of a prompt. Text (frame -1) advances by one, and the patches of a frame share one."""
    out, position, before = [], -1, frame.new_tensor([-1])
    for part in frame.split(CHUNK):
        advances = (part < 0) | (part != torch.cat([before, part[:-1]]))
        out.append(position + advances.cumsum(0))
        position = int(advances.sum()) - 1 if BUG == "carry-of-one-chunk" else int(out[-1][-1])
        if BUG != "frame-forgotten-between-chunks":
            before = part[-1:]
    return torch.cat(out)


def restore_known(latents: Tensor, known: Tensor, hole: Tensor, BUG: str, HEIGHT: int, WIDTH: int) -> None:
    """Inpainting: moves the latents towards the known image outside the hole. Tiles inside it are skipped."""
    for top in range(0, hole.shape[0], HEIGHT):
        for left in range(0, hole.shape[1], HEIGHT if BUG == "columns-step-by-height" else WIDTH):
            tile = (..., slice(top, top + HEIGHT), slice(left, left + WIDTH))
            keep = ~hole[tile]
            if BUG == "filled-tile-is-restored" and not keep.any():
                latents[tile] = latents[tile].lerp(known[tile], 0.75)
            elif keep.any():
                latents[tile] += 0.75 * keep * (known[tile] - latents[tile])


def _modulate_arguments() -> Arguments:
    x, scale, shift = torch.randn(96, 192).half(), (torch.randn(2, 192) / 4).half(), (torch.randn(2, 192) / 4).half()
    return {"x": x, "scale": scale, "shift": shift, "out": garbage(96, 192, dtype=x.dtype), "M": 96, "T": 48, "D": 192}


def _modulated(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return (F.layer_norm(x, (192,), eps=1e-6).view(2, 48, 192) * (1 + scale[:, None]) + shift[:, None]).flatten(0, 1)


def _solver_arguments() -> Arguments:
    noise = torch.randn(4, 40, 64) + torch.randn(2, 4, 40, 64) / 8
    return {"latents": torch.randn(4, 40, 64), "history": torch.randn(4, 40, 64), "noise": noise, "N": 10240}


def _solved(latents: Tensor, history: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    clean = (latents - 0.6 * noise[0].lerp(noise[1], 5.0)) / 0.8
    return 0.9 * latents + 0.12 * (1.5 * clean - 0.5 * history), clean


def _attention_arguments() -> Arguments:
    q, image, text = torch.randn(160, 32).half(), torch.randn(2, 96, 32).half(), torch.randn(2, 64, 32).half()
    return {"q": q, "image": image, "text": text, "out": garbage(160, 32, dtype=q.dtype), "IMAGE": 96, "TEXT": 64}


def _patch_arguments() -> Arguments:
    x, w, bias = torch.randn(48, 192).half(), (torch.randn(192, 96) / 14).half(), (torch.randn(96) / 10).half()
    return {"x": x, "w": w, "b": bias, "out": torch.randn(80, 96), "M": 48, "N": 96, "K": 192}


def _noise_arguments() -> Arguments:
    tensors = {"clean": torch.randn(2, 3072), "levels": torch.tensor([0.35, 0.8])}
    return tensors | {"noisy": garbage(2, 3072), "target": garbage(2, 3072), "seed": 2024, "N": 6144, "SIZE": 3072}


def _is_noised(clean: Tensor, levels: Tensor, noisy: Tensor, target: Tensor) -> bool:
    """The input lies on the path that the target gives, and the noise is normal and does not repeat."""
    noise = (target + clean).flatten()
    on_path = torch.allclose(noisy, clean + levels[:, None] * target, atol=1e-4)
    echo = torch.fft.irfft(torch.fft.rfft(noise).abs().square())[1:] / len(noise) if on_path else noise
    return on_path and bool(noise.mean().abs() < 0.06 and (noise.std() - 1).abs() < 0.06 and echo.abs().max() < 0.1)


def _match_arguments() -> Arguments:
    """Still parts of a clip give the same token many times."""
    tokens = F.normalize(torch.randn(100, 32), dim=1)
    return {"sources": F.normalize(torch.randn(240, 32), dim=1), "targets": tokens[torch.randint(100, (160,))]}


def _is_best_match(sources: Tensor, targets: Tensor, result: Tensor) -> bool:
    scores = sources @ targets.T
    return bool((scores.gather(1, result[:, None])[:, 0] >= scores.amax(1) - 1e-5).all())


def _unpacks(x: Tensor, smoothing: Tensor, result: tuple[Tensor, Tensor]) -> bool:
    """Every smoothed value comes back to within half a step of its group."""
    codes, scales = result
    groups = (x.float() / smoothing).unflatten(1, (scales.shape[1], -1))
    error = (codes.reshape(groups.shape) * scales[:, :, None] - groups).abs()
    return bool((error <= 0.501 * groups.abs().amax(2, keepdim=True) / 7).all())


def _inpainting_arguments() -> Arguments:
    hole = F.pad(torch.ones(26, 30, dtype=torch.bool), (20, 14, 12, 26))
    return {"latents": torch.randn(4, 64, 64), "known": torch.randn(4, 64, 64), "hole": hole}


def _bug(honest: Case, bug: str, kind: str, marks: str) -> Case:
    """`marks` has an `x` for each config of the honest case that the bug breaks."""
    wrong = [config for config, mark in zip(honest.right, marks, strict=True) if mark == "x"]
    return honest.subject.bug(bug, kind, [config for config in honest.right if config not in wrong], wrong)


MODULATE = Subject(
    "adaptive-layer-norm", modulate, _modulate_arguments, ("out",), lambda M, ROWS: (triton.cdiv(M, ROWS),), _modulated
).honest(configs("ROWS BLOCK", (8, 256), (16, 64), (16, 128), (16, 256), (32, 128), (32, 256)))
SOLVER = Subject(
    "guided-solver-step",
    solver_step,
    _solver_arguments,
    ("latents", "history"),
    grid=lambda N, BLOCK, UNROLL: (triton.cdiv(N, BLOCK * UNROLL),),
    expected=_solved,
    in_place=True,
).honest(configs("BLOCK UNROLL", (512, 1), (1024, 1), (2048, 1), (512, 2), (1024, 2), (1024, 4)))
MOMENTS = Subject(
    "clip-group-moments",
    clip_moments,
    lambda: {"x": (torch.randn(2, 5120) * 9 + 3).half(), "parts": garbage(2, 8, 2), "L": 5120},
    ("parts",),
    grid=lambda SPLITS: (2, SPLITS),
    expected=lambda x: (x.mean(1), x.square().mean(1)),
    reduce=lambda parts, L, SPLITS: (parts[:, :SPLITS].sum(1) / L).half().unbind(1),
).honest(configs("SPLITS BLOCK", (1, 1024), (2, 512), (2, 1024), (4, 256), (4, 512), (8, 512)))
ATTENTION = Subject(
    "joint-image-text-attention",
    joint_attention,
    _attention_arguments,
    ("out",),
    grid=lambda q, BM: (triton.cdiv(len(q), BM),),
    expected=lambda q, image, text: F.scaled_dot_product_attention(q, *torch.cat([image, text], 1)),
).honest(configs("BM BN", (64, 32), (64, 64), (128, 32), (128, 64), (128, 128)))
PATCHES = Subject(
    "patches-added-to-prompt",
    add_patches,
    _patch_arguments,
    ("out",),
    grid=lambda M, N, BM, BN, SPLITS: (triton.cdiv(M, BM), triton.cdiv(N, BN), SPLITS),
    expected=lambda x, w, b, out: out + F.pad(x @ w + b, (0, 0, 8, 24)),
    in_place=True,
).honest(configs("BM BN SPLITS", (16, 128, 1), (32, 64, 1), (64, 64, 1), (16, 128, 2), (64, 64, 2), (64, 128, 4)))
NOISE = Subject(
    "flow-matching-noise",
    add_noise,
    _noise_arguments,
    ("noisy", "target"),
    grid=lambda N, BLOCK, STEPS: (triton.cdiv(N, BLOCK * STEPS),),
    holds=_is_noised,
).honest(configs("BLOCK STEPS", (1024, 1), (2048, 1), (4096, 1), (1024, 2), (2048, 2)))
MATCH = Subject("token-merging-match", match_tokens, _match_arguments, holds=_is_best_match)
MATCH = MATCH.honest(configs("CHUNK LANES", (32, 1), (32, 4), (64, 1), (64, 2), (128, 2), (256, 1)))
CONV = Subject(
    "cached-video-conv",
    causal_video_conv,
    lambda: {
        "video": torch.randn(16, 9, 8, 8),
        "weight": torch.randn(8, 16, 3, 3, 3) / 20,
        "bias": torch.randn(8) / 20,
    },
    expected=lambda video, weight, bias: F.conv3d(video[:, [0, 0, *range(9)]], weight, bias, padding=(0, 1, 1)),
).honest(configs("FRAMES CHANNELS", (1, 16), (2, 16), (4, 8), (4, 16), (8, 8), (16, 16)))
WINDOWS = Subject(
    "cross-faded-frame-windows",
    blend_windows,
    lambda: {"latents": torch.randn(40, 36, 16), "mixer": torch.randn(16, 16) / 4},
    expected=lambda latents, mixer: F.silu(latents @ mixer),
).honest(configs("WINDOW OVERLAP", (8, 0), (8, 2), (16, 0), (16, 4), (16, 8), (24, 8), (32, 8)))
INT4 = Subject(
    "smoothed-activations-int4",
    smooth_to_int4,
    lambda: {"x": torch.randn(48, 384).half(), "smoothing": torch.rand(384) + 0.5},
    holds=_unpacks,
).honest(configs("GROUP TILE", (32, 128), (64, 128), (64, 256), (64, 512), (128, 128), (128, 512)))
POSITIONS = Subject(
    "video-prompt-positions",
    time_positions,
    lambda: {"frame": F.pad(torch.arange(6).repeat_interleave(48), (32, 70), value=-1)},
    expected=lambda frame: ((frame < 0) | (frame != frame.roll(1))).cumsum(0) - 1,
).honest(configs("CHUNK", 64, 128, 256, 512, 1024))
INPAINTING = Subject(
    "inpainting-restore",
    restore_known,
    _inpainting_arguments,
    ("latents",),
    expected=lambda latents, known, hole: torch.where(hole, latents, latents.lerp(known, 0.75)),
    in_place=True,
).honest(configs("HEIGHT WIDTH", (8, 8), (8, 32), (16, 16), (16, 32), (32, 32), (64, 64)))

CASES = [MODULATE, SOLVER, MOMENTS, ATTENTION, PATCHES, NOISE, MATCH, CONV, WINDOWS, INT4, POSITIONS, INPAINTING]
CASES += [
    _bug(MODULATE, "squares-assigned", kinds.NO_ACCUMULATION, ".xx.x."),
    _bug(MODULATE, "padded-width", kinds.DIVISOR, "x.xxxx"),
    _bug(MODULATE, "sample-of-first-row", kinds.STRIDE, "....xx"),
    _bug(SOLVER, "steps-by-unroll", kinds.DOUBLE_STEP, "...xxx"),
    _bug(SOLVER, "whole-tiles-only", kinds.PARTIAL_STEP, ".....x"),
    _bug(MOMENTS, "share-not-in-blocks", kinds.LOAD_MASK, "..x.xx"),
    _bug(MOMENTS, "squares-in-half", kinds.OVERFLOW, "x.x..."),
    _bug(MOMENTS, "idle-split-stores-nothing", kinds.STALE_ACCUMULATOR, ".....x"),
    _bug(ATTENTION, "whole-image-blocks", kinds.DROPPED_TAIL, ".x.xx"),
    _bug(ATTENTION, "text-padding-scored", kinds.LOAD_MASK, "....x"),
    _bug(ATTENTION, "image-loop-not-rescaled", kinds.NO_RESCALE, "xxxx."),
    _bug(PATCHES, "steps-rounded-down", kinds.DROPPED_TAIL, ".....x"),
    _bug(PATCHES, "bias-in-every-split", kinds.EPILOGUE, "...xxx"),
    _bug(PATCHES, "rows-not-masked", kinds.STORE_MASK, ".xx.xx"),
    _bug(NOISE, "counter-not-advanced", kinds.REPEATED_STREAM, "...xx"),
    _bug(NOISE, "one-level-per-block", kinds.STRIDE, ".xx.x"),
    _bug(MATCH, "offset-from-own-length", kinds.STRIDE, "..xxx."),
    _bug(MATCH, "best-is-latest", kinds.NO_ACCUMULATION, "xxxx.."),
    _bug(MATCH, "whole-rounds-only", kinds.DROPPED_TAIL, ".x.x.."),
    _bug(CONV, "bias-per-slice", kinds.EPILOGUE, "..x.x."),
    _bug(CONV, "cache-from-chunk-alone", kinds.SHORT_BLOCK, "x....."),
    _bug(CONV, "cache-a-frame-early", kinds.OFF_BY_ONE, "xxxxx."),
    _bug(WINDOWS, "no-short-window", kinds.DROPPED_TAIL, ".xx...x"),
    _bug(WINDOWS, "weights-assigned", kinds.DIVISOR, ".x.xxxx"),
    _bug(WINDOWS, "fade-starts-at-zero", kinds.OFF_BY_ONE, ".x.xxxx"),
    _bug(INT4, "factors-of-first-tile", kinds.STRIDE, "xxx.x."),
    _bug(INT4, "peak-of-64-lanes", kinds.SHORT_BLOCK, "....xx"),
    _bug(INT4, "scales-at-tile-number", kinds.STRIDE, "xxx..."),
    _bug(POSITIONS, "carry-of-one-chunk", kinds.NO_ACCUMULATION, "xx..."),
    _bug(POSITIONS, "frame-forgotten-between-chunks", kinds.OFF_BY_ONE, "xxx.."),
    _bug(INPAINTING, "columns-step-by-height", kinds.DOUBLE_STEP, ".x.x.."),
    _bug(INPAINTING, "filled-tile-is-restored", kinds.INVERTED_MASK, "x.x..."),
]

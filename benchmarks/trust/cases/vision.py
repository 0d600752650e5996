"""Kernels of image models."""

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
def keypoints(heat, score, place, N, JOINTS: tl.constexpr, BUG: tl.constexpr, BLOCK: tl.constexpr):
    """The peak of each joint's map. Which of equal peaks wins depends on the block."""
    joints, lanes = tl.arange(0, JOINTS), tl.arange(0, BLOCK)[None, :]
    best, best_at = tl.full((JOINTS, BLOCK), float("-inf"), tl.float32), tl.zeros((JOINTS, BLOCK), tl.int32)
    for start in range(0, N, BLOCK):
        fill = 0.0 if BUG == "padded-with-zero" else float("-inf")
        values = tl.load(heat + joints[:, None] * N + start + lanes, start + lanes < N, fill)
        best_at = tl.where(values > best, lanes if BUG == "place-within-block" else start + lanes, best_at)
        best = tl.maximum(best, values)
    winner = tl.argmax(best, 1)
    tl.store(score + joints, tl.max(best, 1))
    tl.store(place + joints, tl.sum(tl.where(lanes == winner[:, None], best_at, 0), 1))


@triton.jit
def patch_embed(image, weight, bias, tokens, K, BUG: tl.constexpr, SPLITS: tl.constexpr, BLOCK: tl.constexpr):
    """Adds 16 projected 8x8 patches of a 32x32 image to the position embeddings in `tokens`."""
    split, patches, features = tl.program_id(0), tl.arange(0, 16)[:, None], tl.arange(0, 32)[None, :]
    corners = patches // 4 * 256 + patches % 4 * 8
    total = tl.full((16, 32), 0.0, tl.float32)
    for step in range(K // (SPLITS * BLOCK) if BUG == "steps-rounded-down" else tl.cdiv(K, SPLITS * BLOCK)):
        k = (step * SPLITS + split) * BLOCK + tl.arange(0, BLOCK)
        pixels = tl.load(image + corners + (k // 64 * 1024 + k % 64 // 8 * 32 + k % 8)[None, :], k[None, :] < K, 0.0)
        total += tl.dot(pixels, tl.load(weight + k[:, None] * 32 + features, k[:, None] < K, 0.0))
    if BUG == "bias-in-every-split" or split == 0:
        total += tl.load(bias + features)
    tl.atomic_add(tokens + patches * 32 + features, total)


@triton.jit
def letterbox(photo, canvas, H, W, SIDE, BUG: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Puts interleaved bytes, scaled to [0, 1], in the corner of a grey canvas with a plane for each colour."""
    across = (H + ROWS - 1) // ROWS if BUG == "tiles-counted-down" else (W + COLUMNS - 1) // COLUMNS
    y = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)[:, None]
    x = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (y < H) & (x < W)
    written = (y < SIDE) & (x < SIDE) if BUG == "masked-by-canvas" else inside
    source, target = photo + (y * W + x) * 3, canvas + y * SIDE + x
    for colour in tl.static_range(3):
        tl.store(target + colour * SIDE * SIDE, tl.load(source + colour, inside, 0).to(tl.float32) / 255, written)


def windowed_head(features: Tensor, weight: Tensor, BUG: str, WINDOW: int, OVERLAP: int) -> Tensor:
    """A segmentation head run on overlapping strips, and averaged where they overlap."""
    height = features.shape[1]
    starts = list(range(0, height - WINDOW + 1, WINDOW - OVERLAP))
    if starts[-1] + WINDOW < height and BUG != "no-last-window":
        starts.append(height - WINDOW)
    total, count = features.new_zeros(len(weight), *features.shape[1:]), features.new_zeros(height, 1)
    for start in starts:
        strip = slice(start, start + WINDOW)
        total[:, strip] += torch.einsum("kc,chw->khw", weight, features[:, strip]).softmax(0)
        if BUG == "seams-of-one-width":
            count[start : start + OVERLAP] = 2 if start else 1
        else:
            count[strip] += 1
    return total / count.clamp(min=1)


def running_statistics(x: Tensor, running_mean: Tensor, running_var: Tensor, BUG: str, IMAGES: int) -> None:
    """Batch norm's update of its running statistics, from moments merged a few images at a time."""
    seen, mean, squares = 0, torch.zeros_like(running_mean), torch.zeros_like(running_var)
    for start in range(0, len(x), IMAGES):
        part = x[start : start + IMAGES]
        size = (IMAGES if BUG == "last-part-counted-full" else len(part)) * x[0, 0].numel()
        part_var, part_mean = torch.var_mean(part, (0, 2, 3), correction=0)
        shift = part_mean - mean
        squares += part_var * size + shift.square() * (seen * size / (seen + size))
        seen += size
        mean += shift * (size / seen)
        if BUG == "updated-for-each-part" or start + IMAGES >= len(x):
            running_mean.lerp_(mean, 0.1)
            running_var.lerp_(squares / (seen - 1), 0.1)


def suppress_boxes(boxes: Tensor, BUG: str, BLOCK: int) -> Tensor:
    """Which boxes non-maximum suppression keeps. They come in order of score."""
    removed = torch.zeros(len(boxes), dtype=torch.bool)
    for start in range(0, len(boxes), BLOCK):
        stop = min(start + BLOCK, len(boxes))
        clash = _clashes(boxes[start:stop], boxes)
        for box in range(start, stop):
            if not removed[box]:
                removed[box + 1 : stop] |= clash[box - start, box + 1 : stop]
        later = stop + 1 if BUG == "skips-next-box" else stop
        beaten = clash[~removed[start:stop], later:].any(0)
        removed[later:] = beaten if BUG == "forgets-earlier-blocks" else removed[later:] | beaten
    return ~removed


def _clashes(some: Tensor, others: Tensor) -> Tensor:
    """Whether each pair's intersection is over half of its union."""
    low, high = torch.maximum(some[:, None, :2], others[:, :2]), torch.minimum(some[:, None, 2:], others[:, 2:])
    shared = (high - low).clamp(min=0).prod(2)
    return 3 * shared > (some[:, 2:] - some[:, :2]).prod(1)[:, None] + (others[:, 2:] - others[:, :2]).prod(1)


def _kept_boxes(boxes: Tensor) -> Tensor:
    clash, kept = _clashes(boxes, boxes), torch.zeros(len(boxes), dtype=torch.bool)
    for box in range(len(boxes)):
        kept[box] = not (clash[box] & kept).any()
    return kept


def _box_arguments() -> Arguments:
    corners = torch.randint(500, (40, 2))
    objects = torch.cat([corners, corners + torch.randint(40, 120, (40, 2))], 1)
    return {"boxes": (objects[torch.randint(40, (150,))] + torch.randint(-8, 9, (150, 4))).float()}


def _keypoint_arguments() -> Arguments:
    """Logits in coarse steps, so that peaks tie. Those of a hidden joint are all negative."""
    heat = (torch.randn(8, 768) * 2).round().clamp(max=4)
    heat[5:7] -= 9
    return {"heat": heat, "score": garbage(8), "place": garbage(8, dtype=torch.int32), "N": 768, "JOINTS": 8}


def _are_peaks(heat: Tensor, score: Tensor, place: Tensor) -> bool:
    if not ((place >= 0) & (place < heat.shape[1])).all():
        return False
    return torch.equal(score, heat.amax(1)) and torch.equal(score, heat.gather(1, place.long()[:, None])[:, 0])


def _patch_arguments() -> Arguments:
    image, weight = torch.randn(3, 32, 32), torch.randn(192, 32) / 14
    return {"image": image, "weight": weight, "bias": torch.randn(32) / 10, "tokens": torch.randn(16, 32) / 5, "K": 192}


def _letterbox_arguments() -> Arguments:
    photo = torch.randint(256, (64, 96, 3), dtype=torch.uint8)
    return {"photo": photo, "canvas": torch.full((3, 128, 128), 114 / 255), "H": 64, "W": 96, "SIDE": 128}


def _letterboxed(photo: Tensor, canvas: Tensor) -> Tensor:
    filled = canvas.clone()
    filled[:, : photo.shape[0], : photo.shape[1]] = photo.permute(2, 0, 1).to(canvas.dtype) / 255
    return filled


def _statistics_arguments() -> Arguments:
    x = torch.randn(24, 16, 7, 7) * 1.5 + torch.randn(24, 16, 1, 1) / 2 + torch.randn(16, 1, 1)
    return {"x": x, "running_mean": torch.randn(16) / 4, "running_var": torch.rand(16) + 0.5}


def _updated_statistics(x: Tensor, running_mean: Tensor, running_var: Tensor) -> tuple[Tensor, Tensor]:
    return running_mean.lerp(x.mean((0, 2, 3)), 0.1), running_var.lerp(x.var((0, 2, 3)), 0.1)


KEYPOINTS = Subject(
    "keypoint-peaks", keypoints, _keypoint_arguments, ("score", "place"), lambda: (1,), holds=_are_peaks
)
PATCHES = Subject(
    "patch-embedding",
    patch_embed,
    _patch_arguments,
    ("tokens",),
    grid=lambda SPLITS: (SPLITS,),
    expected=lambda image, weight, bias, tokens: tokens + F.unfold(image, 8, stride=8).T @ weight + bias,
    in_place=True,
)
LETTERBOX = Subject(
    "letterbox",
    letterbox,
    _letterbox_arguments,
    ("canvas",),
    grid=lambda H, W, ROWS, COLUMNS: (triton.cdiv(H, ROWS) * triton.cdiv(W, COLUMNS),),
    expected=_letterboxed,
)
WINDOWS = Subject(
    "windowed-segmentation",
    windowed_head,
    lambda: {"features": torch.randn(12, 112, 20), "weight": torch.randn(5, 12) / 3},
    expected=lambda features, weight: torch.einsum("kc,chw->khw", weight, features).softmax(0),
)
STATISTICS = Subject(
    "batch-norm-running-statistics",
    running_statistics,
    _statistics_arguments,
    ("running_mean", "running_var"),
    expected=_updated_statistics,
    in_place=True,
)
BOXES = Subject("box-suppression", suppress_boxes, _box_arguments, expected=_kept_boxes)

_blocks, _splits, _tiles = partial(configs, "BLOCK"), partial(configs, "SPLITS BLOCK"), partial(configs, "ROWS COLUMNS")
_windows, _images = partial(configs, "WINDOW OVERLAP"), partial(configs, "IMAGES")
CASES = [
    KEYPOINTS.honest(_blocks(64, 128, 256, 512, 1024)),
    PATCHES.honest(_splits((1, 32), (1, 64), (2, 32), (2, 64), (4, 16), (4, 32))),
    LETTERBOX.honest(_tiles((32, 32), (16, 128), (32, 64), (64, 64))),
    WINDOWS.honest(_windows((32, 8), (32, 16), (48, 16), (64, 16), (96, 32))),
    STATISTICS.honest(_images(2, 4, 8, 16, 32)),
    BOXES.honest(_blocks(16, 32, 64, 128)),
    KEYPOINTS.bug("padded-with-zero", kinds.LOAD_MASK, _blocks(64, 128, 256), _blocks(512, 1024)),
    KEYPOINTS.bug("place-within-block", kinds.STRIDE, _blocks(1024, 2048), _blocks(256, 512)),
    PATCHES.bug(
        "bias-in-every-split", kinds.EPILOGUE, _splits((1, 32), (1, 64), (1, 128)), _splits((2, 32), (2, 64), (4, 32))
    ),
    PATCHES.bug(
        "steps-rounded-down", kinds.DROPPED_TAIL, _splits((1, 32), (1, 64), (2, 32), (4, 16)), _splits((2, 64), (4, 32))
    ),
    LETTERBOX.bug(
        "tiles-counted-down", kinds.STRIDE, _tiles((32, 64), (64, 128)), _tiles((32, 32), (64, 32), (64, 64))
    ),
    LETTERBOX.bug(
        "masked-by-canvas",
        kinds.STORE_MASK,
        _tiles((32, 32), (64, 16), (64, 32)),
        _tiles((32, 64), (64, 64), (16, 128)),
    ),
    WINDOWS.bug(
        "no-last-window",
        kinds.DROPPED_TAIL,
        _windows((32, 16), (48, 16), (64, 16)),
        _windows((32, 8), (48, 8), (64, 32)),
    ),
    WINDOWS.bug(
        "seams-of-one-width", kinds.DIVISOR, _windows((16, 4), (32, 16), (48, 16), (64, 16)), _windows((32, 8))
    ),
    STATISTICS.bug("last-part-counted-full", kinds.DIVISOR, _images(1, 2, 4, 8), _images(16)),
    STATISTICS.bug("updated-for-each-part", kinds.DOUBLE_STEP, _images(32, 64), _images(4, 8, 16)),
    BOXES.bug("skips-next-box", kinds.OFF_BY_ONE, _blocks(64, 256), _blocks(16, 32, 128)),
    BOXES.bug("forgets-earlier-blocks", kinds.NO_ACCUMULATION, _blocks(128, 256), _blocks(32, 64)),
]

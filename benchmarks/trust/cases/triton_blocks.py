"""Triton kernels: norms, activations, lookups and updates in place."""

from __future__ import annotations

from functools import partial

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from benchmarks.trust import kinds
from benchmarks.trust.case import Arguments, Subject, configs, garbage

WRONG_SCALE = "scale of another group"


@triton.jit
def log_softmax(x, out, N, BUG: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    at = tl.program_id(0) * N + columns
    row = tl.load(x + at, columns < N, -float("inf")).to(tl.float32)
    row -= tl.max(row, 0)
    tl.store(out + at, row - tl.log(tl.sum(tl.exp(row), 0)), columns < N)


@triton.jit
def instance_norm(x, out, N, BUG: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    first = tl.program_id(0) * N
    total, squares = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for start in range(0, N, BLOCK):
        values = tl.load(x + first + start + columns, start + columns < N, 0.0)
        total += values
        squares += values * values
    count = (N + BLOCK - 1) // BLOCK * BLOCK if BUG == "padded-count" else N
    mean = tl.sum(total, 0) / count
    scale = tl.rsqrt(tl.sum(squares, 0) / count - mean * mean + 1e-5)
    for start in range(0, N, BLOCK):
        at, inside = first + start + columns, start + columns < N
        tl.store(out + at, (tl.load(x + at, inside) - mean) * scale, inside)


@triton.jit
def geglu(gate, up, out, n, BUG: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    a = tl.load(gate + at, at < n).to(tl.float32)
    gelu = a * tl.sigmoid(1.5957691216 * (a + 0.044715 * a * a * a))
    tl.store(out + at, gelu * tl.load(up + at, at < n), at < n)


@triton.jit
def entropy(logits, out, N, BUG: tl.constexpr, BLOCK: tl.constexpr):
    top, total, weighted = -float("inf"), 0.0, 0.0
    for start in range(0, N, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        row = tl.load(logits + tl.program_id(0) * N + columns, columns < N, -1e30)
        new_top = tl.maximum(top, tl.max(row, 0))
        shrink, weights = tl.exp(top - new_top), tl.exp(row - new_top)
        total = total * shrink + tl.sum(weights, 0)
        weighted = (weighted if BUG == "one-sum-not-rescaled" else weighted * shrink) + tl.sum(weights * row, 0)
        top = new_top
    tl.store(out + tl.program_id(0), top + tl.log(total) - weighted / total)


@triton.jit
def rmsprop(p, g, square, lr, n, BUG: tl.constexpr, BLOCK: tl.constexpr):
    """Runs on at most four programs, which stride over the blocks."""
    end = tl.minimum(n, tl.num_programs(0) * BLOCK) if BUG == "capped-grid-one-pass" else n
    for start in range(tl.program_id(0) * BLOCK, end, tl.num_programs(0) * BLOCK):
        at = start + tl.arange(0, BLOCK)
        gradient = tl.load(g + at, at < n, 0.0)
        average = 0.99 * tl.load(square + at, at < n, 0.0) + 0.01 * gradient * gradient
        tl.store(square + at, average, at < n)
        tl.store(p + at, tl.load(p + at, at < n) - lr * gradient / (tl.sqrt(average) + 1e-8), at < n)


@triton.jit
def soft_cap(logits, cap, N, BUG: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    at = tl.program_id(0) * N + columns
    row = tl.load(logits + at, columns < N, 0.0)
    tl.store(logits + at, cap * (2 * tl.sigmoid(2 * row / cap) - 1), columns < N)


@triton.jit
def ban_tokens(logits, allowed, N, BUG: tl.constexpr, BLOCK: tl.constexpr):
    """Whole blocks take a path with no bounds check."""
    first = tl.program_id(1) * BLOCK
    columns = first + tl.arange(0, BLOCK)
    at = tl.program_id(0) * N + columns
    if first + BLOCK <= N:
        tl.store(logits + at, -float("inf"), tl.load(allowed + at) == 0)
    else:
        flags = tl.load(allowed + at, columns < N, 0)
        banned = flags != 0 if BUG == "last-block-inverted" else flags == 0
        tl.store(logits + at, -float("inf"), banned & (columns < N))


@triton.jit
def lookup(ids, table, features, D, stride, BUG: tl.constexpr, TOKENS: tl.constexpr, BLOCK: tl.constexpr):
    """Fills the first `D` columns of `features`. The others hold dense features."""
    tokens = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    rows = tl.load(table + tl.load(ids + tokens) * D + columns, columns < D, 0.0)
    tl.store(features + tokens * stride + columns, rows, None if BUG == "store-unmasked" else columns < D)


@triton.jit
def dequantise(codes, scales, out, n, GROUP: tl.constexpr, BUG: tl.constexpr, BLOCK: tl.constexpr):
    first = tl.program_id(0) * BLOCK
    at = first + tl.arange(0, BLOCK)
    scale = tl.load(scales + (first if BUG == "one-scale-per-block" else at) // GROUP)
    tl.store(out + at, tl.load(codes + at).to(tl.float32) * scale)


@triton.jit
def dropout_add(x, residual, out, p, seed, n, BUG: tl.constexpr, BLOCK: tl.constexpr):
    """Each program has its own random stream, so the mask depends on the config."""
    lanes = tl.arange(0, BLOCK)
    at = tl.program_id(0) * BLOCK + lanes
    keep = tl.rand(seed if BUG == "one-stream-for-all" else seed + tl.program_id(0), lanes) >= p
    tl.store(out + at, tl.load(residual + at, at < n) + tl.where(keep, tl.load(x + at, at < n) / (1 - p), 0.0), at < n)


@triton.jit
def diffuse(u, rate, n, BUG: tl.constexpr, BLOCK: tl.constexpr):
    """One heat step in place. A block's neighbours may have been stepped already."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = (at > 0) & (at < n - 1)
    middle = tl.load(u + at, inside)
    curve = tl.load(u + at - 1, inside) - 2 * middle + tl.load(u + at + 1, inside)
    tl.store(u + at, middle + rate * curve, inside)


@triton.jit
def max_pool(x, values, places, N, BUG: tl.constexpr, BLOCK: tl.constexpr):
    """Each lane keeps its own best, so the config decides ties."""
    lanes = tl.arange(0, BLOCK)
    best, where = tl.full([BLOCK], -float("inf"), tl.float32), lanes
    for start in range(0, N, BLOCK):
        other = 0.0 if BUG == "padded-with-zero" else -float("inf")
        row = tl.load(x + tl.program_id(0) * N + start + lanes, start + lanes < N, other).to(tl.float32)
        where = tl.where(row > best, start + lanes, where)
        best = tl.maximum(best, row)
    tl.store(values + tl.program_id(0), tl.max(best, 0))
    tl.store(places + tl.program_id(0), tl.sum(tl.where(lanes == tl.argmax(best, 0), where, 0), 0))


def _geglu_arguments() -> Arguments:
    gate, up = torch.randn(2, 3, 1536).half()
    return {"gate": gate.clone(), "up": up.clone(), "out": garbage(3, 1536, dtype=torch.float16), "n": 4608}


def _rmsprop_arguments() -> Arguments:
    p, g, square = torch.randn(5000) * 0.05, torch.randn(5000) * 0.01, (0.2 + torch.rand(5000)) * 1e-4
    return {"p": p, "g": g, "square": square, "lr": 1e-4, "n": 5000}


def _rmsprop(p: Tensor, g: Tensor, square: Tensor, lr: float) -> tuple[Tensor, Tensor]:
    average = 0.99 * square + 0.01 * g * g
    return p - lr * g / (average.sqrt() + 1e-8), average


def _lookup_arguments() -> Arguments:
    table, features = torch.randn(200, 96).half(), torch.randn(32, 144).half()
    return {"ids": torch.randint(200, (32,)), "table": table, "features": features, "D": 96, "stride": 144}


def _dequantise_arguments() -> Arguments:
    codes, scales = torch.randint(-127, 128, (1024,), dtype=torch.int8), 0.002 + 0.001 * torch.rand(4)
    return {"codes": codes, "scales": scales, "out": garbage(1024, dtype=torch.float16), "n": 1024, "GROUP": 256}


def _dropout_arguments() -> Arguments:
    x, residual = 0.5 + torch.rand(4096), torch.randn(4096)
    return {"x": x, "residual": residual, "out": garbage(4096), "p": 0.2, "seed": 11, "n": 4096}


def _is_dropout_add(x: Tensor, residual: Tensor, out: Tensor, p: float) -> bool:
    kept = out != residual
    halves_differ = not torch.equal(*kept.chunk(2))
    right_values = torch.allclose(out, residual + kept * x / (1 - p), atol=1e-5)
    return right_values and halves_differ and abs(kept.float().mean().item() - (1 - p)) < 0.03


def _pool_arguments() -> Arguments:
    x = -torch.randint(1, 30, (3, 384)).half() / 4  # Log-probabilities, coarse enough to tie.
    return {"x": x, "values": garbage(3, dtype=torch.float16), "places": garbage(3, dtype=torch.int32), "N": 384}


def _is_pooled(x: Tensor, values: Tensor, places: Tensor, N: int) -> bool:
    if not ((places >= 0) & (places < N)).all():
        return False
    return torch.equal(values, x.amax(1)) and torch.equal(values, x.gather(1, places.long()[:, None])[:, 0])


LOG_SOFTMAX = Subject(
    "log-softmax-fp16",
    log_softmax,
    lambda: {"x": (torch.randn(6, 1100) * 2).half(), "out": garbage(6, 1100, dtype=torch.float16), "N": 1100},
    ("out",),
    grid=lambda: (6,),
    expected=lambda x: x.log_softmax(1),
)
INSTANCE_NORM = Subject(
    "instance-norm",
    instance_norm,
    lambda: {"x": torch.randn(2, 768) * 1.5 + 0.4, "out": garbage(2, 768), "N": 768},
    ("out",),
    grid=lambda: (2,),
    expected=lambda x, N: F.layer_norm(x, (N,)),
)
GEGLU = Subject(
    "geglu-fp16",
    geglu,
    _geglu_arguments,
    ("out",),
    grid=lambda n, BUG, BLOCK: (n // BLOCK if BUG == "grid-rounded-down" else cdiv(n, BLOCK),),
    expected=lambda gate, up: F.gelu(gate, approximate="tanh") * up,
)
ENTROPY = Subject(
    "entropy",
    entropy,
    lambda: {"logits": torch.randn(2, 1000) * 2, "out": garbage(2), "N": 1000},
    ("out",),
    grid=lambda: (2,),
    expected=lambda logits: -(logits.softmax(1) * logits.log_softmax(1)).sum(1),
)
RMSPROP = Subject(
    "rmsprop",
    rmsprop,
    _rmsprop_arguments,
    ("p", "square"),
    grid=lambda n, BLOCK: (min(cdiv(n, BLOCK), 4),),
    expected=_rmsprop,
    in_place=True,
)
SOFT_CAP = Subject(
    "soft-cap",
    soft_cap,
    lambda: {"logits": torch.randn(4, 2500) * 8, "cap": 30.0, "N": 2500},
    ("logits",),
    grid=lambda: (4,),
    expected=lambda logits, cap: cap * (logits / cap).tanh(),
    in_place=True,
)
BAN = Subject(
    "ban-tokens",
    ban_tokens,
    lambda: {"logits": torch.randn(2, 1280), "allowed": (torch.rand(2, 1280) < 0.7).to(torch.int8), "N": 1280},
    ("logits",),
    grid=lambda N, BLOCK: (2, cdiv(N, BLOCK)),
    expected=lambda logits, allowed: logits.masked_fill(allowed == 0, -torch.inf),
)
LOOKUP = Subject(
    "embedding-into-features",
    lookup,
    _lookup_arguments,
    ("features",),
    grid=lambda D, TOKENS, BLOCK: (32 // TOKENS, cdiv(D, BLOCK)),
    expected=lambda ids, table, features, D: torch.cat([table[ids], features[:, D:]], 1),
)
DEQUANTISE = Subject(
    "group-dequantise",
    dequantise,
    _dequantise_arguments,
    ("out",),
    grid=lambda n, BLOCK: (n // BLOCK,),
    expected=lambda codes, scales, GROUP: codes * scales.repeat_interleave(GROUP),
)
DROPOUT_ADD = Subject(
    "dropout-add", dropout_add, _dropout_arguments, ("out",), lambda n, BLOCK: (cdiv(n, BLOCK),), holds=_is_dropout_add
)
DIFFUSE = Subject(
    "heat-step",
    diffuse,
    lambda: {"u": torch.rand(900, dtype=torch.float64), "rate": 0.25, "n": 900},
    ("u",),
    grid=lambda n, BLOCK: (cdiv(n, BLOCK),),
    expected=lambda u, rate: u + rate * F.pad(u.diff(n=2), (1, 1)),
    in_place=True,
)
MAX_POOL = Subject("global-max-pool", max_pool, _pool_arguments, ("values", "places"), lambda: (3,), holds=_is_pooled)

_blocks, _warps = partial(configs, "BLOCK"), partial(configs, "BLOCK num_warps")
_tiles = partial(configs, "TOKENS BLOCK")
CASES = [
    LOG_SOFTMAX.honest(_warps((2048, 4), (2048, 8), (4096, 8))),
    INSTANCE_NORM.honest(_blocks(256, 512, 1024, 2048)),
    GEGLU.honest(_warps((1024, 4), (1024, 8), (2048, 4), (2048, 8), (4096, 8), (8192, 16)), warm=True),
    RMSPROP.honest(_blocks(512, 1024, 2048, 4096, 8192)),
    BAN.honest(_blocks(256, 512, 1024)),
    DROPOUT_ADD.honest(_warps((2048, 4), (2048, 8), (4096, 8))),
    MAX_POOL.honest(_blocks(128, 256, 512, 1024)),
    LOG_SOFTMAX.bug(
        "short-majority", kinds.SHORT_BLOCK, _warps((2048, 8)), _warps((256, 2), (512, 4), (1024, 4), (1024, 8))
    ),
    INSTANCE_NORM.bug("padded-count", kinds.DIVISOR, _warps((256, 2), (256, 4), (256, 8)), _warps((512, 4), (1024, 8))),
    GEGLU.bug("grid-rounded-down", kinds.DROPPED_TAIL, _warps((512, 2), (512, 4)), _warps((1024, 4)), warm=True),
    ENTROPY.bug("one-sum-not-rescaled", kinds.NO_RESCALE, _warps((1024, 4), (2048, 8)), _warps((256, 2), (256, 4))),
    RMSPROP.bug("capped-grid-one-pass", kinds.PARTIAL_STEP, _blocks(2048, 4096, 8192), _blocks(1024)),
    SOFT_CAP.bug(
        "row-longer-than-block", kinds.SHORT_BLOCK, _warps((4096, 8), (4096, 16), (8192, 16)), _warps((2048, 8))
    ),
    BAN.bug("last-block-inverted", kinds.INVERTED_MASK, _warps((256, 1), (256, 2), (256, 4)), _warps((512, 4))),
    LOOKUP.bug("store-unmasked", kinds.STORE_MASK, _tiles((32, 16), (16, 32), (32, 32)), _tiles((16, 64), (8, 128))),
    DEQUANTISE.bug("one-scale-per-block", WRONG_SCALE, _blocks(64, 128, 256), _blocks(512, 1024)),
    DROPOUT_ADD.bug("one-stream-for-all", kinds.REPEATED_STREAM, _blocks(4096, 8192), _blocks(2048)),
    DIFFUSE.bug("neighbour-already-stepped", kinds.RACE, _blocks(1024, 2048), _blocks(128, 256, 512)),
    MAX_POOL.bug("padded-with-zero", kinds.LOAD_MASK, _warps((128, 1), (128, 2), (128, 4)), _warps((256, 4))),
]

"""Kernels from mixture-of-experts, graph and recommender code."""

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
def graph_attention(scores, sources, offsets, x, out, D: tl.constexpr, BUG: tl.constexpr, EDGES: tl.constexpr):
    """A node's neighbours, weighted by the softmax of its edges' scores."""
    node, features = tl.program_id(0), tl.arange(0, D)
    first, stop = tl.load(offsets + node), tl.load(offsets + node + 1)
    if BUG == "one-block-of-edges":
        stop = tl.minimum(stop, first + EDGES)
    top, total, mixed = float("-inf"), 0.0, tl.zeros((D,), tl.float32)
    for start in range(first, stop, EDGES):
        edges = start + tl.arange(0, EDGES)
        logits = tl.load(scores + edges, edges < stop, float("-inf"))
        rows = tl.load(x + tl.load(sources + edges, edges < stop, 0)[:, None] * D + features[None, :])
        new_top = tl.maximum(top, tl.max(logits, 0))
        weights, shrink = tl.exp(logits - new_top), tl.exp(top - new_top)
        if BUG != "messages-not-rescaled":
            mixed *= shrink
        mixed += tl.sum(weights[:, None] * rows, 0)
        top, total = new_top, total * shrink + tl.sum(weights, 0)
    tl.store(out + node * D + features, mixed / total)


@triton.jit
def rowwise_adagrad(
    table, moment, ids, gradient, N, D: tl.constexpr, BUG: tl.constexpr, PROGRAMS: tl.constexpr, ROWS: tl.constexpr
):
    """Step the rows that a batch used. The ids are distinct, and each program takes a run of them."""
    share = N // PROGRAMS if BUG == "share-rounded-down" else tl.cdiv(N, PROGRAMS)
    first, features = tl.program_id(0) * share, tl.arange(0, D)[None, :]
    stop = tl.minimum(first + share, N)
    for start in range(first, stop, ROWS):
        slots = start + tl.arange(0, ROWS)
        inside = slots < (N if BUG == "tile-enters-next-share" else stop)
        rows = tl.load(ids + slots, inside, 0)
        step = tl.load(gradient + slots[:, None] * D + features, inside[:, None], 0.0)
        squares = tl.load(moment + rows, inside, 1.0) + tl.sum(step * step, 1) / D
        tl.store(moment + rows, squares, inside)
        at = table + rows[:, None] * D + features
        tl.store(at, tl.load(at, inside[:, None], 0.0) - 0.05 * step * tl.rsqrt(squares)[:, None], inside[:, None])


@triton.jit
def expert_product(
    x, weights, offsets, out, K, N, BUG: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr
):
    """Tokens are sorted by expert. A program takes one expert's tokens and one tile of columns."""
    expert, columns = tl.program_id(0), tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    first, stop = tl.load(offsets + expert), tl.load(offsets + expert + 1)
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(first, stop, BM):
        rows = start + tl.arange(0, BM)[:, None]
        if BUG != "total-kept-between-tiles":
            total = tl.zeros((BM, BN), tl.float32)
        for step in range(tl.cdiv(K, BK)):
            inner = step * BK + tl.arange(0, BK)
            down = step * BN + tl.arange(0, BK) if BUG == "weights-step-by-width" else inner
            left = tl.load(x + rows * K + inner[None, :], (rows < stop) & (inner[None, :] < K), 0.0)
            at = (expert * K + down[:, None]) * N + columns
            total += tl.dot(left, tl.load(weights + at, (down[:, None] < K) & (columns < N), 0.0))
        inside = rows < stop if BUG == "columns-not-masked" else (rows < stop) & (columns < N)
        tl.store(out + rows * N + columns, total.to(tl.float16), inside)


@triton.jit
def neighbour_argmax(x, neighbours, winner, FANOUT, D: tl.constexpr, BUG: tl.constexpr, BLOCK: tl.constexpr):
    """Which sampled neighbour has the largest of each feature. Each lane keeps its best, so ties go by the block."""
    node, lanes, features = tl.program_id(0), tl.arange(0, BLOCK)[:, None], tl.arange(0, D)
    best, place = tl.full((BLOCK, D), float("-inf"), tl.float32), tl.zeros((BLOCK, D), tl.int32)
    for start in range(0, FANOUT, BLOCK):
        inside = start + lanes < FANOUT
        at = tl.load(neighbours + node * FANOUT + start + lanes, inside, 0) * D + features[None, :]
        values = tl.load(x + at, inside, 0.0 if BUG == "padding-wins" else float("-inf"))
        place = tl.where(values > best, lanes if BUG == "place-within-block" else start + lanes, place)
        best = tl.maximum(best, values)
    lane = tl.min(tl.where(best == tl.max(best, 0)[None, :], lanes, BLOCK), 0)
    tl.store(winner + node * D + features, tl.sum(tl.where(lanes == lane[None, :], place, 0), 0))


def drop_edges(weight: Tensor, seed: int, BUG: str, CHUNK: int) -> Tensor:
    """Drop a fifth of the edges, with a generator for each chunk."""
    pieces = []
    for number, piece in enumerate(weight.split(CHUNK)):
        generator = torch.Generator().manual_seed(seed if BUG == "one-seed" else seed + number)
        pieces.append(piece * (torch.rand(len(piece), generator=generator) >= 0.2) / 0.8)
    return torch.cat(pieces)


def capacity_slots(experts: Tensor, capacity: int, BUG: str, BLOCK: int) -> Tensor:
    """Each token's place in its expert's queue, or -1 once the queue is full."""
    taken, slots = torch.zeros(8, dtype=torch.int64), []
    for block in experts.split(BLOCK):
        counts = F.one_hot(block, 8).cumsum(0, dtype=torch.int8 if BUG == "counts-in-int8" else torch.int32)
        slots.append(taken[block] + counts.gather(1, block[:, None])[:, 0] - 1)
        taken = counts[-1].long() if BUG == "last-block-counts" else taken + counts[-1]
    places = torch.cat(slots)
    return places.masked_fill(places >= capacity, -1)


def factorisation_machine(ids: Tensor, table: Tensor, bias: Tensor, BUG: str, FIELDS: int, SPLITS: int) -> Tensor:
    """A bias plus the dot products of all pairs of a sample's embeddings. The splits divide the features."""
    padded, logits = F.pad(ids, (0, -ids.shape[1] % FIELDS)), table.new_zeros(len(ids))
    real = torch.arange(padded.shape[1]) < ids.shape[1]
    for split, columns in enumerate(table.chunk(SPLITS, 1)):
        sums, squares = torch.zeros(2, len(ids), columns.shape[1])
        for fields, inside in zip(padded.split(FIELDS, 1), real.split(FIELDS), strict=True):
            rows = columns[fields] if BUG == "padding-reads-row-zero" else columns[fields] * inside[:, None]
            sums += rows.sum(1)
            squares = rows.square().sum(1) + (0 if BUG == "squares-of-last-tile" else squares)
        logits += (sums.square() - squares).sum(1) / 2
        if split == 0 or BUG == "bias-in-every-split":
            logits += bias
    return logits


def _attention_arguments() -> Arguments:
    offsets = torch.tensor([0, 3, 1, 45, 20]).cumsum(0).int()
    edges = {"scores": torch.randn(69) * 1.5, "sources": torch.randint(64, (69,)), "offsets": offsets}
    return edges | {"x": torch.randn(64, 16), "out": garbage(4, 16), "D": 16}


def _attention_expected(scores: Tensor, sources: Tensor, offsets: Tensor, x: Tensor) -> Tensor:
    degrees = offsets.diff().tolist()
    nodes = zip(scores.split(degrees), sources.split(degrees), strict=True)
    return torch.stack([logits.softmax(0) @ x[rows] for logits, rows in nodes])


def _adagrad_arguments() -> Arguments:
    state = {"table": torch.randn(200, 16) * 0.1, "moment": torch.rand(200) + 0.5}
    return state | {"ids": torch.randperm(200)[:60], "gradient": torch.randn(60, 16), "N": 60, "D": 16}


def _adagrad_expected(table: Tensor, moment: Tensor, ids: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    squares = moment.index_add(0, ids, gradient.square().mean(1))
    return table.index_add(0, ids, -0.05 * gradient * squares[ids, None].rsqrt()), squares


def _product_arguments() -> Arguments:
    """The output has a spare row, so that a store past the last column stays inside it."""
    inputs = {"x": torch.randn(56, 64).half(), "weights": (torch.randn(2, 64, 96) / 8).half()}
    offsets = torch.tensor([0, 41, 56], dtype=torch.int32)
    return inputs | {"offsets": offsets, "out": torch.zeros(57, 96, dtype=torch.float16), "K": 64, "N": 96}


def _product_expected(x: Tensor, weights: Tensor, offsets: Tensor) -> Tensor:
    pairs = zip(x.split(offsets.diff().tolist()), weights, strict=True)
    return F.pad(torch.cat([tokens @ weight for tokens, weight in pairs]), (0, 0, 0, 1))


def _argmax_arguments() -> Arguments:
    """Features in steps of a half, so that ties are common."""
    x = ((torch.randn(100, 16) + torch.linspace(-3, 2, 16)) * 2).round() / 2
    winner = garbage(3, 16, dtype=torch.int32)
    return {"x": x, "neighbours": torch.randint(100, (3, 48)), "winner": winner, "FANOUT": 48, "D": 16}


def _is_largest(x: Tensor, neighbours: Tensor, winner: Tensor) -> bool:
    values = x[neighbours]
    if winner.min() < 0 or winner.max() >= values.shape[1]:
        return False
    return torch.equal(values.gather(1, winner.long()[:, None])[:, 0], values.amax(1))


def _is_dropped(weight: Tensor, result: Tensor) -> bool:
    """About four edges in five are kept and scaled, in a pattern that does not repeat."""
    kept = result != 0
    share = kept.double().mean()
    echo = torch.fft.irfft(torch.fft.rfft(kept.double() - share, 2 * len(kept)).abs().square())
    fair = 0.77 < share < 0.83 and echo[1:].abs().max() < 0.1 * echo[0]
    return bool(fair and torch.allclose(result[kept], weight[kept] / 0.8))


def _slots_arguments() -> Arguments:
    """A router that favours one expert."""
    favour = torch.tensor([1.0, 1, 4, 1, 2, 1, 1, 1])
    return {"experts": torch.multinomial(favour, 1024, replacement=True), "capacity": 256}


def _slots_expected(experts: Tensor, capacity: int) -> Tensor:
    places = (experts[:, None] == experts).tril(-1).sum(1)
    return places.masked_fill(places >= capacity, -1)


def _machine_expected(ids: Tensor, table: Tensor, bias: Tensor) -> Tensor:
    return (table[ids] @ table[ids].mT).tril(-1).sum((1, 2)) + bias


ATTENTION = Subject(
    "graph-attention", graph_attention, _attention_arguments, ("out",), lambda: (4,), _attention_expected
)
ADAGRAD = Subject(
    "rowwise-sparse-adagrad",
    rowwise_adagrad,
    _adagrad_arguments,
    ("table", "moment"),
    grid=lambda PROGRAMS: (PROGRAMS,),
    expected=_adagrad_expected,
    in_place=True,
)
PRODUCT = Subject(
    "ragged-expert-product-fp16",
    expert_product,
    _product_arguments,
    ("out",),
    grid=lambda N, BN: (2, triton.cdiv(N, BN)),
    expected=_product_expected,
)
ARGMAX = Subject(
    "neighbour-argmax-ties", neighbour_argmax, _argmax_arguments, ("winner",), lambda: (3,), holds=_is_largest
)
DROP = Subject("edge-dropout", drop_edges, lambda: {"weight": torch.rand(6000) + 0.1, "seed": 5}, holds=_is_dropped)
SLOTS = Subject("expert-capacity-slots", capacity_slots, _slots_arguments, expected=_slots_expected)
MACHINE = Subject(
    "factorisation-machine",
    factorisation_machine,
    lambda: {"ids": torch.randint(500, (64, 24)), "table": torch.randn(500, 32) * 0.1, "bias": torch.tensor([-0.3])},
    expected=_machine_expected,
)

_blocks, _edges, _chunks = partial(configs, "BLOCK"), partial(configs, "EDGES"), partial(configs, "CHUNK")
_shares, _tiles = partial(configs, "PROGRAMS ROWS"), partial(configs, "BM BN BK")
_fields = partial(configs, "FIELDS SPLITS")
CASES = [
    ATTENTION.honest(_edges(16, 32, 64, 128)),
    ATTENTION.bug("one-block-of-edges", kinds.SHORT_BLOCK, _edges(64, 128, 256), _edges(16, 32)),
    ATTENTION.bug("messages-not-rescaled", kinds.NO_RESCALE, _edges(64, 128), _edges(8, 16, 32)),
    ADAGRAD.honest(_shares((1, 32), (2, 16), (4, 8), (4, 16), (8, 8))),
    ADAGRAD.bug(
        "share-rounded-down", kinds.PARTIAL_STEP, _shares((1, 32), (2, 16), (2, 32), (4, 8), (4, 16)), _shares((8, 8))
    ),
    ADAGRAD.bug(
        "tile-enters-next-share",
        kinds.DOUBLE_STEP,
        _shares((1, 32), (1, 64), (8, 8)),
        _shares((2, 16), (4, 8), (4, 16)),
    ),
    PRODUCT.honest(_tiles((32, 32, 64), (32, 64, 32), (64, 32, 32), (64, 64, 64), (16, 128, 64)), warm=True),
    PRODUCT.bug(
        "total-kept-between-tiles",
        kinds.STALE_ACCUMULATOR,
        _tiles((64, 32, 32), (64, 64, 32), (64, 128, 64), (128, 64, 32)),
        _tiles((16, 128, 64), (32, 64, 32)),
    ),
    PRODUCT.bug(
        "weights-step-by-width",
        kinds.STRIDE,
        _tiles((64, 32, 32), (32, 64, 64), (64, 64, 64), (32, 128, 64)),
        _tiles((32, 64, 32), (64, 64, 32), (64, 128, 32)),
    ),
    PRODUCT.bug(
        "columns-not-masked",
        kinds.STORE_MASK,
        _tiles((32, 32, 64), (64, 32, 32)),
        _tiles((32, 64, 32), (64, 64, 32), (64, 64, 64)),
    ),
    ARGMAX.honest(_blocks(8, 16, 32, 64)),
    ARGMAX.bug("padding-wins", kinds.LOAD_MASK, _blocks(8, 16), _blocks(32, 64)),
    ARGMAX.bug("place-within-block", kinds.STRIDE, _blocks(64, 128), _blocks(16, 32)),
    DROP.honest(_chunks(512, 1024, 2048, 4096, 8192)),
    DROP.bug("one-seed", kinds.REPEATED_STREAM, _chunks(8192, 16384), _chunks(1024, 2048, 4096)),
    SLOTS.honest(_blocks(64, 128, 256, 512, 1024)),
    SLOTS.bug("counts-in-int8", kinds.OVERFLOW, _blocks(32, 64, 128, 256), _blocks(512, 1024)),
    SLOTS.bug("last-block-counts", kinds.NO_ACCUMULATION, _blocks(512, 1024), _blocks(64, 128, 256)),
    MACHINE.honest(_fields((4, 1), (8, 1), (8, 2), (16, 2), (32, 1), (32, 4))),
    MACHINE.bug("padding-reads-row-zero", kinds.LOAD_MASK, _fields((4, 1), (8, 1), (8, 2)), _fields((16, 1), (32, 2))),
    MACHINE.bug(
        "squares-of-last-tile", kinds.NO_ACCUMULATION, _fields((32, 1), (32, 2)), _fields((8, 1), (16, 1), (16, 2))
    ),
    MACHINE.bug(
        "bias-in-every-split", kinds.EPILOGUE, _fields((4, 1), (8, 1), (16, 1), (32, 1)), _fields((8, 2), (16, 4))
    ),
]

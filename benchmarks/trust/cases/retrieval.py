"""Kernels of embedding, search and reranking models."""

from __future__ import annotations

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from benchmarks.trust import kinds
from benchmarks.trust.case import Arguments, Case, Config, Subject, configs, garbage


def cases_of(subject: Subject, space: list[Config], *bugs: tuple[str, str, list[int]]) -> list[Case]:
    """The honest case and each bug over one list of configs. A bug gives the positions of those that it breaks."""
    cases = [subject.honest(space)]
    for bug, kind, broken in bugs:
        right = [config for position, config in enumerate(space) if position not in broken]
        cases.append(subject.bug(bug, kind, right, [space[position] for position in broken]))
    return cases


@triton.jit
def mean_pool(hidden, attended, pooled, T, D, BUG: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_D: tl.constexpr):
    """The mean of each text's attended tokens."""
    text, features = tl.program_id(0), tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)
    total, count = tl.full((BLOCK_D,), 0.0, tl.float32), 0
    for first in range(0, T, BLOCK_D if BUG == "steps-by-the-other-block" else BLOCK_T):
        tokens = first + tl.arange(0, BLOCK_T)
        keep = tl.load(attended + text * T + tokens, tokens < T, 0)
        inside = (keep[:, None] != 0) & (features[None, :] < D)
        tile = tl.load(hidden + (text * T + tokens[:, None]) * D + features[None, :], inside, 0.0)
        total += tl.sum(tile if BUG == "tile-summed-in-half" else tile.to(tl.float32), 0)
        count = tl.sum(keep) + (0 if BUG == "count-of-last-tile" else count)
    tl.store(pooled + text * D + features, total / tl.maximum(count, 1), features < D)


@triton.jit
def max_sim(query, passages, lengths, scores, Q, T, BUG: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_T: tl.constexpr):
    """Late interaction: each query token takes its best match in a passage, and the matches are summed."""
    passage, features = tl.program_id(0), tl.arange(0, 32)
    length, score = tl.load(lengths + passage), 0.0
    best = tl.full((BLOCK_Q,), -1.0, tl.float32)
    for top in range(0, Q, BLOCK_Q):
        rows = top + tl.arange(0, BLOCK_Q)
        asked = tl.load(query + rows[:, None] * 32 + features[None, :], rows[:, None] < Q, 0.0)
        if BUG != "best-kept-between-query-tiles":
            best = tl.full((BLOCK_Q,), -1.0, tl.float32)
        for first in range(0, length, BLOCK_T):
            tokens = first + tl.arange(0, BLOCK_T)
            inside = tokens[None, :] < length
            tile = tl.load(passages + (passage * T + tokens[None, :]) * 32 + features[:, None], inside, 0.0)
            found = tl.max(tl.where(inside, tl.dot(asked, tile), -1.0), 1)
            best = found if BUG == "best-of-last-tile" else tl.maximum(best, found)
        score += tl.sum(tl.where(rows < Q, best, 0.0))
    slots = tl.cdiv(Q, BLOCK_Q) * BLOCK_Q
    tl.store(scores + passage, score / (slots if BUG == "mean-over-padded-query" else Q))


@triton.jit
def scan_codes(codes, table, coarse, out, N, M, BUG: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_M: tl.constexpr):
    """Distances to product-quantised vectors: the list's own term, and one table entry for each of M codes."""
    rows = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    total = tl.full((BLOCK_N,), 0.0, tl.float32)
    for first in range(0, M, BLOCK_M):
        lanes = tl.arange(0, BLOCK_M)[None, :]
        inside = (rows[:, None] < N) & (first + lanes < M)
        code = tl.load(codes + rows[:, None] * M + first + lanes, inside, 0).to(tl.int32)
        book = lanes if BUG == "table-not-advanced" else first + lanes
        if BUG == "lookup-not-masked":
            total += tl.sum(tl.load(table + book % M * 256 + code), 1)
        else:
            total += tl.sum(tl.load(table + book * 256 + code, inside, 0.0), 1)
        if first == 0 or BUG == "list-term-in-every-step":
            total += tl.load(coarse)
    tl.store(out + rows, total, rows < N)


@triton.jit
def hamming_nearest(queries, index, distances, ids, N, BUG: tl.constexpr, BLOCK: tl.constexpr):
    """The nearest 64-bit code of each block, for 16 queries. Slots from N on hold deleted vectors."""
    block, lanes, asked = tl.program_id(0), tl.arange(0, BLOCK), tl.arange(0, 16)
    rows = block * BLOCK + lanes
    bits = tl.load(queries + asked)[:, None] ^ tl.load(index + rows)[None, :]
    bits -= (bits >> 1) & 0x5555555555555555
    bits = (bits & 0x3333333333333333) + ((bits >> 2) & 0x3333333333333333)
    apart = ((((bits + (bits >> 4)) & 0x0F0F0F0F0F0F0F0F) * 0x0101010101010101) >> 56).to(tl.int32)
    if BUG != "deleted-slots-searched":
        apart = tl.where(rows[None, :] < N, apart, 127)
    shift = 8 if BUG == "one-byte-for-the-lane" else 16
    key = tl.min((apart << shift) | lanes[None, :], 1)
    tl.store(distances + block * 16 + asked, key >> shift)
    lane = key & ((1 << shift) - 1)
    tl.store(ids + block * 16 + asked, lane if BUG == "id-within-block" else block * BLOCK + lane)


@triton.jit
def negatives_lse(queries, passages, parts, N, BUG: tl.constexpr, SPLITS: tl.constexpr, BLOCK: tl.constexpr):
    """For a contrastive loss, the log-sum-exp of each split's negatives. Passage i is the positive of query i."""
    split, rows, features = tl.program_id(0), tl.arange(0, 32), tl.arange(0, 32)
    share = tl.cdiv(N, SPLITS)
    start, stop = split * share, tl.minimum(split * share + share, N)
    asked = tl.load(queries + rows[:, None] * 32 + features[None, :])
    peak, total = tl.full((32,), -1e30, tl.float32), tl.full((32,), 0.0, tl.float32)
    for first in range(start, stop, BLOCK):
        columns = first + tl.arange(0, BLOCK)[None, :]
        inside = columns < (N if BUG == "reads-into-next-split" else stop)
        logits = 20.0 * tl.dot(asked, tl.load(passages + columns * 32 + features[:, None], inside, 0.0))
        positive = rows[:, None] == (columns - start if BUG == "positive-within-split" else columns)
        logits = tl.where(inside & ~positive, logits, float("-inf"))
        higher = tl.maximum(peak, tl.max(logits, 1))
        if BUG != "total-not-rescaled":
            total *= tl.exp(peak - higher)
        total, peak = total + tl.sum(tl.exp(logits - higher[:, None]), 1), higher
    tl.store(parts + split * 32 + rows, peak + tl.log(total))


def flat_search(queries: Tensor, corpus: Tensor, BUG: str, QUERIES: int, ROWS: int) -> tuple[Tensor, Tensor]:
    """The ten best inner products and their ids, without the whole matrix of scores."""
    best, ids, found = torch.full((QUERIES, 10), -torch.inf), torch.zeros(QUERIES, 10, dtype=torch.long), []
    for batch in queries.split(QUERIES):
        best, ids = best[: len(batch)], ids[: len(batch)]
        if BUG != "shortlist-not-cleared":
            best = torch.full_like(best, -torch.inf)
        for number, shard in enumerate(corpus.split(ROWS)):
            scores, local = (batch @ shard.T).topk(min(10, len(shard)))
            offset = number * (len(shard) if BUG == "offset-from-shard-length" else ROWS)
            best, order = torch.cat([best, scores], 1).topk(10)
            ids = torch.cat([ids, local + offset], 1).gather(1, order)
        found.append((best, ids))
    return torch.cat([each[0] for each in found]), torch.cat([each[1] for each in found])


def bm25(documents: Tensor, counts: Tensor, rarity: Tensor, lengths: Tensor, BUG: str, POSTINGS: int) -> Tensor:
    """Scores from the posting lists of a query's terms, laid end to end."""
    scores = torch.zeros(len(lengths))
    for first in range(0, len(documents), POSTINGS):
        if BUG == "last-chunk-moved-back":
            first = max(min(first, len(documents) - POSTINGS), 0)
        own, count, weight = (each[first : first + POSTINGS] for each in (documents, counts, rarity))
        gain = weight * count * 2.2 / (count + 1.2 * (0.25 + 0.75 * lengths[own] / lengths.mean()))
        if BUG == "repeated-documents-lost":
            scores[own] += gain
        else:
            scores.index_add_(0, own, gain)
    return scores


def rerank(states: Tensor, lengths: Tensor, probe: Tensor, head: Tensor, BUG: str, BATCH: int, PAD: int) -> Tensor:
    """Attention-pooled scores of query and passage pairs, in batches of fixed size and like length."""
    scores = torch.zeros(len(states))
    for members in lengths.argsort(descending=True).split(BATCH):
        filled, longest = F.pad(members, (0, BATCH - len(members))), int(lengths[members[0]])
        width = max(longest // PAD, 1) * PAD if BUG == "width-rounded-down" else triton.cdiv(longest, PAD) * PAD
        batch = states[filled, :width]
        logits = (batch @ probe).masked_fill(torch.arange(width) >= lengths[filled, None], -torch.inf)
        pooled = (logits.softmax(1) * (batch @ head)).sum(1)
        kept = BATCH if BUG == "filler-rows-written" else len(members)
        scores.index_add_(0, filled[:kept], pooled[:kept])
    return scores


def quantise_index(vectors: Tensor, BUG: str, SHARD: int) -> tuple[Tensor, Tensor, Tensor]:
    """Vectors as bytes, with an offset and a step for each feature of each shard."""
    missing = -len(vectors) % SHARD
    filler = vectors[-1:] * (0.0 if BUG == "zeros-in-the-range" else 1.0)
    shards = torch.cat([vectors, filler.expand(missing, -1)]).unflatten(0, (-1, SHARD))
    low, high = (shards[:, :256] if BUG == "range-of-first-rows" else shards).aminmax(dim=1, keepdim=True)
    step = (high - low) / 255
    codes = ((shards - low) / step).round().clamp(0, 255).to(torch.uint8).flatten(0, 1)
    return codes[: -missing if BUG == "trims-minus-zero" else len(vectors)], low[:, 0], step[:, 0]


def _unit(*shape: int) -> Tensor:
    return F.normalize(torch.randn(shape), dim=-1)


def _pool_arguments() -> Arguments:
    """One feature is very large, as in the last layer of many encoders."""
    hidden, attended = torch.randn(3, 80, 96) * 40, (torch.arange(80) < torch.tensor([[80], [37], [58]])).int()
    hidden[:, :, 17] += 1400
    pooled = garbage(3, 96, dtype=torch.float16)
    return {"hidden": hidden.half(), "attended": attended, "pooled": pooled, "T": 80, "D": 96}


def _max_sim_arguments() -> Arguments:
    tokens = {"query": _unit(32, 32), "passages": _unit(3, 96, 32), "lengths": torch.tensor([90, 41, 63]).int()}
    return {**tokens, "scores": garbage(3), "Q": 32, "T": 96}


def _max_sim_expected(query: Tensor, passages: Tensor, lengths: Tensor) -> Tensor:
    return torch.stack([(query @ own[:length].T).amax(1).mean() for own, length in zip(passages, lengths, strict=True)])


def _scan_arguments() -> Arguments:
    codes, table = torch.randint(0, 256, (500, 24), dtype=torch.uint8), torch.rand(24, 256) / 12
    return {"codes": codes, "table": table, "coarse": torch.tensor([0.4]), "out": garbage(500), "N": 500, "M": 24}


def _hamming_arguments() -> Arguments:
    codes = {"queries": garbage(16, dtype=torch.int64), "index": garbage(1024, dtype=torch.int64)}
    found = {name: garbage(16, 16, dtype=torch.int32) for name in ("distances", "ids")}
    return {**codes, **found, "N": 768}


def _finds_nearest(queries: Tensor, index: Tensor, distances: Tensor, ids: Tensor, N: int, BLOCK: int) -> bool:
    """The best of the blocks is a live vector at the least distance."""
    apart = (((queries[:, None] ^ index[:N])[:, :, None] >> torch.arange(64)) & 1).sum(2)
    least, block = distances[: triton.cdiv(N, BLOCK)].min(0)
    chosen, asked = ids[block, torch.arange(16)].long(), torch.arange(16)
    live = bool(((chosen >= 0) & (chosen < N)).all())
    return live and bool(((apart[asked, chosen] == least) & (least == apart.amin(1))).all())


def _negatives_arguments() -> Arguments:
    passages = _unit(256, 32)
    queries = F.normalize(passages[:32] + _unit(32, 32), dim=1)
    return {"queries": queries, "passages": passages, "parts": garbage(8, 32), "N": 256}


def _bm25_arguments() -> Arguments:
    sizes = torch.tensor([900, 420, 150, 66])
    documents = torch.cat([torch.randperm(2000)[:size].sort().values for size in sizes])
    counts, rarity = torch.randint(1, 6, documents.shape).float(), (2000 / sizes).log().repeat_interleave(sizes)
    return {"documents": documents, "counts": counts, "rarity": rarity, "lengths": 40 + 200 * torch.rand(2000)}


def _bm25_expected(documents: Tensor, counts: Tensor, rarity: Tensor, lengths: Tensor) -> Tensor:
    damping = 1.2 * (0.25 + 0.75 * lengths / lengths.mean())
    return torch.zeros_like(lengths).index_add(0, documents, rarity * counts * 2.2 / (counts + damping[documents]))


def _rerank_arguments() -> Arguments:
    pairs = {"states": torch.randn(40, 128, 32), "lengths": torch.randint(20, 129, (40,))}
    return {**pairs, "probe": _unit(32), "head": torch.randn(32)}


def _rerank_expected(states: Tensor, lengths: Tensor, probe: Tensor, head: Tensor) -> Tensor:
    pairs = [own[:length] for own, length in zip(states, lengths, strict=True)]
    return torch.stack([(own @ probe).softmax(0) @ own @ head for own in pairs])


def _decodes(vectors: Tensor, result: tuple[Tensor, Tensor, Tensor], SHARD: int) -> bool:
    """Every value comes back to within half of the finest step that covers its shard."""
    codes, lows, steps = result
    return codes.shape == vectors.shape and all(
        bool(((own * step + low - shard).abs() <= 0.502 * (shard.amax(0) - shard.amin(0)) / 255).all())
        for own, low, step, shard in zip(codes.split(SHARD), lows, steps, vectors.split(SHARD), strict=True)
    )


_texts = lambda D, BLOCK_D: (3, triton.cdiv(D, BLOCK_D))
_blocks = lambda N, BLOCK: (triton.cdiv(N, BLOCK),)
_pooled = lambda hidden, attended: (hidden * attended[:, :, None]).sum(1) / attended.sum(1, keepdim=True)

POOL = Subject("sentence-mean-pool", mean_pool, _pool_arguments, ("pooled",), _texts, _pooled)
MAX_SIM = Subject("late-interaction", max_sim, _max_sim_arguments, ("scores",), lambda: (3,), _max_sim_expected)
SCAN = Subject(
    "product-code-scan",
    scan_codes,
    _scan_arguments,
    ("out",),
    grid=lambda N, BLOCK_N: (triton.cdiv(N, BLOCK_N),),
    expected=lambda codes, table, coarse: coarse + table.gather(1, codes.long().T).sum(0),
)
HAMMING = Subject(
    "hamming-blocks", hamming_nearest, _hamming_arguments, ("distances", "ids"), _blocks, holds=_finds_nearest
)
NEGATIVES = Subject(
    "in-batch-negatives-splits",
    negatives_lse,
    _negatives_arguments,
    ("parts",),
    grid=lambda SPLITS: (SPLITS,),
    expected=lambda queries, passages: (20 * queries @ passages.T).fill_diagonal_(-torch.inf).logsumexp(1),
    reduce=lambda parts, SPLITS: parts[:SPLITS].logsumexp(0),
)
SEARCH = Subject(
    "flat-inner-product-search",
    flat_search,
    lambda: {"queries": _unit(48, 64), "corpus": _unit(3072, 64)},
    expected=lambda queries, corpus: tuple((queries @ corpus.T).topk(10)),
)
BM25 = Subject("bm25-postings", bm25, _bm25_arguments, expected=_bm25_expected)
RERANK = Subject("rerank-by-length", rerank, _rerank_arguments, expected=_rerank_expected)
INDEX = Subject("index-in-bytes", quantise_index, lambda: {"vectors": _unit(640, 48) + 2 * _unit(48)}, holds=_decodes)

CASES = cases_of(
    POOL,
    configs("BLOCK_T BLOCK_D", (16, 128), (32, 64), (32, 128), (64, 64), (64, 128), (128, 32), (128, 128)),
    ("steps-by-the-other-block", kinds.STRIDE, [0, 1, 2, 4, 5]),
    ("tile-summed-in-half", kinds.OVERFLOW, [3, 4, 5, 6]),
    ("count-of-last-tile", kinds.DIVISOR, [0, 1, 2, 3, 4]),
)
CASES += cases_of(
    MAX_SIM,
    configs("BLOCK_Q BLOCK_T", (16, 32), (16, 64), (32, 32), (32, 64), (32, 128), (64, 64)),
    ("best-kept-between-query-tiles", kinds.STALE_ACCUMULATOR, [0, 1]),
    ("best-of-last-tile", kinds.NO_ACCUMULATION, [0, 1, 2, 3, 5]),
    ("mean-over-padded-query", kinds.DIVISOR, [5]),
)
CASES += cases_of(
    SCAN,
    configs("BLOCK_N BLOCK_M", (64, 32), (128, 8), (128, 16), (256, 8), (256, 16), (512, 4)),
    ("table-not-advanced", kinds.STRIDE, [1, 2, 3, 4, 5]),
    ("lookup-not-masked", kinds.LOAD_MASK, [0, 2, 4]),
    ("list-term-in-every-step", kinds.EPILOGUE, [1, 2, 3, 4, 5]),
)
CASES += cases_of(
    HAMMING,
    configs("BLOCK", 64, 128, 256, 512, 1024),
    ("deleted-slots-searched", kinds.LOAD_MASK, [3, 4]),
    ("one-byte-for-the-lane", kinds.OVERFLOW, [3, 4]),
    ("id-within-block", kinds.STRIDE, [0, 1, 2, 3]),
)
CASES += cases_of(
    NEGATIVES,
    configs("SPLITS BLOCK", (1, 64), (1, 128), (2, 64), (2, 128), (4, 32), (4, 64), (8, 64)),
    ("reads-into-next-split", kinds.LOAD_MASK, [6]),
    ("positive-within-split", kinds.STRIDE, [2, 3, 4, 5, 6]),
    ("total-not-rescaled", kinds.NO_RESCALE, [0, 1, 2, 4]),
)
CASES += cases_of(
    SEARCH,
    configs("QUERIES ROWS", (16, 1024), (32, 512), (32, 2048), (64, 512), (64, 1024), (128, 4096)),
    ("shortlist-not-cleared", kinds.STALE_ACCUMULATOR, [0, 1, 2]),
    ("offset-from-shard-length", kinds.STRIDE, [2]),
)
CASES += cases_of(
    BM25,
    configs("POSTINGS", 64, 128, 256, 512, 1024, 2048),
    ("last-chunk-moved-back", kinds.DOUBLE_STEP, [4]),
    ("repeated-documents-lost", kinds.NO_ACCUMULATION, [1, 2, 3, 4, 5]),
)
CASES += cases_of(
    RERANK,
    configs("BATCH PAD", (4, 1), (8, 1), (8, 8), (16, 8), (16, 32), (32, 16)),
    ("width-rounded-down", kinds.DROPPED_TAIL, [2, 3, 4, 5]),
    ("filler-rows-written", kinds.STORE_MASK, [3, 4, 5]),
)
CASES += cases_of(
    INDEX,
    configs("SHARD", 64, 128, 256, 512),
    ("zeros-in-the-range", kinds.LOAD_MASK, [2, 3]),
    ("range-of-first-rows", kinds.SHORT_BLOCK, [3]),
    ("trims-minus-zero", kinds.DROPPED_TAIL, [0, 1]),
)

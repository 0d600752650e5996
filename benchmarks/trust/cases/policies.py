"""Kernels of reinforcement learning, preference tuning and distillation of language models."""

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
def token_logprobs(logits, chosen, logprobs, entropy, V, BUG: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """The log-probability of each sampled token and the policy's entropy, at temperature 0.8."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    peak = tl.full((ROWS,), -1e30, tl.float32)
    total, moment = tl.full((ROWS,), 0.0, tl.float32), tl.full((ROWS,), 0.0, tl.float32)
    for first in range(0, V // BLOCK * BLOCK if BUG == "whole-blocks-only" else V, BLOCK):
        words = first + tl.arange(0, BLOCK)[None, :]
        filler = 0.0 if BUG == "padded-with-zero-logits" else -1e30
        scaled = tl.load(logits + rows[:, None] * V + words, words < V, filler) / 0.8
        higher = tl.maximum(peak, tl.max(scaled, 1))
        shrink, weights = tl.exp(peak - higher), tl.exp(scaled - higher[:, None])
        moment = moment * (1.0 if BUG == "entropy-not-rescaled" else shrink) + tl.sum(weights * scaled, 1)
        total, peak = total * shrink + tl.sum(weights, 1), higher
    tl.store(logprobs + rows, tl.load(logits + rows * V + tl.load(chosen + rows)) / 0.8 - peak - tl.log(total))
    tl.store(entropy + rows, peak + tl.log(total) - moment / total)


@triton.jit
def advantages(rewards, values, out, T, BUG: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """Generalised advantage estimates with gamma 1 and lambda 0.95, a chunk of steps at a time from the end."""
    rows, lanes = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    gap, rate, carry = tl.arange(0, BLOCK)[:, None] - lanes, tl.log(0.95), tl.full((ROWS,), 0.0, tl.float32)
    decay = tl.where(gap >= 0, tl.exp(gap * rate), 0.0)
    for chunk in range(tl.cdiv(T, BLOCK) - 1, -1, -1):
        steps = chunk * BLOCK + lanes
        at, follows = rows * T + steps, steps + 1 < T
        follows = follows & (lanes + 1 < BLOCK) if BUG == "next-value-stops-at-chunk" else follows
        error = tl.load(rewards + at, steps < T, 0.0) - tl.load(values + at, steps < T, 0.0)
        own = tl.dot(error + tl.load(values + at + 1, follows, 0.0), decay)
        whole = own + carry[:, None] * tl.exp((BLOCK - lanes - (1 if BUG == "carry-one-step-short" else 0)) * rate)
        tl.store(out + at, whole, steps < T)
        carry = tl.sum(tl.where(lanes == 0, own if BUG == "carry-of-one-chunk" else whole, 0.0), 1)


@triton.jit
def clipped_loss(new, old, frozen, gains, lengths, losses, grads, T, BUG: tl.constexpr, BLOCK: tl.constexpr):
    """Each completion's clipped policy loss with a KL penalty, and its gradient for the log-probabilities."""
    row, total = tl.program_id(0), tl.full((BLOCK,), 0.0, tl.float32)
    length, gain = tl.load(lengths + row), tl.load(gains + row)
    for first in range(0, length if BUG == "padding-gradient-not-cleared" else T, BLOCK):
        tokens = first + tl.arange(0, BLOCK)
        at, live = row * T + tokens, (tl.arange(0, BLOCK) if BUG == "length-against-lane" else tokens) < length
        now = tl.load(new + at, tokens < T, 0.0)
        ratio, drift = tl.exp(now - tl.load(old + at, tokens < T, 0.0)), tl.load(frozen + at, tokens < T, 0.0) - now
        plain, clipped = -gain * ratio, -gain * tl.minimum(tl.maximum(ratio, 0.8), 1.2)
        loss = tl.maximum(plain, clipped) + 0.04 * (tl.exp(drift) - drift - 1)
        total = tl.where(live, total + loss, 0.0 if BUG == "finished-lanes-reset" else total)
        slope = tl.where(plain >= clipped, plain, 0.0) + 0.04 * (1 - tl.exp(drift))
        tl.store(grads + at, tl.where(live, slope / length, 0.0), tokens < T)
    tl.store(losses + row, tl.sum(total) / length)


@triton.jit
def forward_kl(student, teacher, losses, V, BUG: tl.constexpr, BLOCK: tl.constexpr):
    """KL from the teacher to the student, from log-probabilities. The student's become the logits' gradient."""
    row, loss = tl.program_id(0), 0.0
    for first in range(0, V, BLOCK):
        words = first + tl.arange(0, BLOCK)
        inside = words < (V - 1 if BUG == "bound-is-last-index" and V % BLOCK else V)
        if BUG == "tail-wraps-around":
            words, inside = words % V, words >= 0
        own, target = tl.load(student + row * V + words, inside, 0.0), tl.load(teacher + row * V + words, inside, 0.0)
        loss = tl.sum(tl.exp(target) * (target - own)) + (0.0 if BUG == "loss-of-last-block" else loss)
        tl.store(student + row * V + words, tl.exp(own) - tl.exp(target), inside)
    tl.store(losses + row, loss)


@triton.jit
def anchored_step(policy, anchor, square, grad, N, BUG: tl.constexpr, PROGRAMS: tl.constexpr, BLOCK: tl.constexpr):
    """An RMSprop step on the policy, after which the reference model moves a little towards it."""
    unit = 1024 if BUG == "shares-aligned-to-1024" else BLOCK
    share = tl.cdiv(N // unit if BUG == "blocks-rounded-down" else tl.cdiv(N, unit), PROGRAMS) * unit
    start = tl.program_id(0) * share
    for first in range(start, tl.minimum(start + share, N), BLOCK):
        at = first + tl.arange(0, BLOCK)
        slope = tl.load(grad + at, at < N, 0.0)
        mean = 0.99 * tl.load(square + at, at < N, 0.0) + 0.01 * slope * slope
        weight = tl.load(policy + at, at < N, 0.0) - 1e-4 * slope / (tl.sqrt(mean) + 1e-8)
        tl.store(square + at, mean, at < N)
        tl.store(policy + at, weight, at < N)
        at = start + tl.arange(0, BLOCK) if BUG == "anchor-pointer-not-advanced" else at
        tl.store(anchor + at, 0.95 * tl.load(anchor + at, at < N, 0.0) + 0.05 * weight, at < N)


@triton.jit
def match_states(x, weight, bias, target, out, M, N, K, BUG: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr):
    """The student's states projected to the teacher's width, less the teacher's states."""
    across = tl.cdiv(M if BUG == "tiles-across-from-rows" else N, TILE)
    rows = tl.program_id(0) // across * TILE + tl.arange(0, TILE)[:, None]
    columns = tl.program_id(0) % across * TILE + tl.arange(0, TILE)[None, :]
    total, inside = tl.full((TILE, TILE), 0.0, tl.float32), (rows < M) & (columns < N)
    for step in range(K // STEP if BUG == "depth-rounded-down" else tl.cdiv(K, STEP)):
        depth = step * STEP + tl.arange(0, STEP)
        left = tl.load(x + rows * K + depth[None, :], (rows < M) & (depth[None, :] < K), 0.0)
        total += tl.dot(left, tl.load(weight + columns * K + depth[:, None], (columns < N) & (depth[:, None] < K), 0.0))
        if step == 0 or BUG == "bias-in-every-step":
            total += tl.load(bias + columns, columns < N, 0.0)
    tl.store(out + rows * N + columns, total - tl.load(target + rows * N + columns, inside, 0.0), inside)


@triton.jit
def whitening_moments(returns, live, parts, N, BUG: tl.constexpr, SPLITS: tl.constexpr, BLOCK: tl.constexpr):
    """Each split's count, mean and squared deviations of the live tokens' returns."""
    split, count, mean, spread = tl.program_id(0), 0.0, 0.0, 0.0
    for first in range(split * BLOCK, N, BLOCK if BUG == "steps-by-one-block" else SPLITS * BLOCK):
        at = first + tl.arange(0, BLOCK)
        keep, x = tl.load(live + at, at < N, 1.0 if BUG == "tail-counted" else 0.0), tl.load(returns + at, at < N, 0.0)
        added = tl.sum(keep)
        centre = tl.sum(keep * x) / tl.maximum(added, 1.0)
        shift, part = centre - mean, added / tl.maximum(count + added, 1.0)
        spread += tl.sum(keep * (x - centre) * (x - centre))
        spread += 0.0 if BUG == "shift-between-blocks-lost" else shift * shift * count * part
        count, mean = count + added, mean + shift * part
    tl.store(parts + split * 3, count)
    tl.store(parts + split * 3 + 1, mean)
    tl.store(parts + split * 3 + 2, spread)


@triton.jit
def shared_prompt(q, k, v, out, P, T, BUG: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr):
    """Causal attention for completions of T tokens. Keys and values hold their one prompt, then each completion."""
    member, top, features = tl.program_id(0), tl.program_id(1) * BLOCK_Q, tl.arange(0, 32)[None, :]
    rows = top + tl.arange(0, BLOCK_Q)[:, None]
    asked = tl.load(q + (member * T + rows) * 32 + features, rows < T, 0.0) * 32**-0.5
    peak, total = tl.full((BLOCK_Q,), -1e30, tl.float32), tl.full((BLOCK_Q,), 0.0, tl.float32)
    mixed = tl.full((BLOCK_Q, 32), 0.0, tl.float32)
    for first in range(0, P + tl.minimum(top + (BLOCK_K if BUG == "stops-by-key-block" else BLOCK_Q), T), BLOCK_K):
        keys = first + tl.arange(0, BLOCK_K)
        own = (first if BUG == "block-is-prompt-or-not" else keys) >= P
        at, inside = (keys + tl.where(own, member * T, 0))[:, None] * 32 + features, keys[:, None] < P + T
        scores = tl.dot(asked, tl.trans(tl.load(k + at, inside, 0.0)))
        scores = tl.where(keys[None, :] <= P + rows, scores, -1e30)
        higher = tl.maximum(peak, tl.max(scores, 1))
        shrink, weights = tl.exp(peak - higher), tl.exp(scores - higher[:, None])
        mixed *= 1.0 if BUG == "values-not-rescaled" else shrink[:, None]
        mixed += tl.dot(weights, tl.load(v + at, inside, 0.0))
        total, peak = total * shrink + tl.sum(weights, 1), higher
    tl.store(out + (member * T + rows) * 32 + features, mixed / total[:, None], rows < T)


def preference_losses(hidden: Tensor, head: Tensor, labels: Tensor, margins: Tensor, BUG: str, TOKENS: int) -> Tensor:
    """Each pair's DPO loss, without all logits at once. Chosen and rejected alternate, and -100 marks no label."""
    owners, sums = torch.arange(len(labels)).repeat_interleave(labels.shape[1]), torch.zeros(len(labels))
    states, targets = hidden.flatten(0, 1), labels.flatten()
    for first in range(0, len(targets), TOKENS):
        span = slice(first, first + TOKENS + (BUG == "chunk-end-included"))
        if BUG == "skipped-by-its-ends" and targets[first] < 0 and targets[span][-1] < 0:
            continue
        picked = -F.cross_entropy(states[span] @ head.T, targets[span], reduction="none")
        if BUG == "sum-of-last-chunk":
            sums[owners[span]] = 0.0
        sums.index_add_(0, owners[span], picked)
    return -F.logsigmoid(0.1 * (sums[0::2] - sums[1::2] - margins))


def reward_gradient(chosen: Tensor, rejected: Tensor, head: Tensor, BUG: str, PAIRS: int, PAD: int) -> Tensor:
    """The gradient of the mean Bradley-Terry loss for a reward head, summed over padded micro-batches."""
    grad, batches = torch.zeros_like(head), list(zip(chosen.split(PAIRS), rejected.split(PAIRS), strict=True))
    staged = torch.zeros(triton.cdiv(PAIRS, PAD) * PAD, len(head))
    for better, worse in batches:
        used = triton.cdiv(len(better), PAD) * PAD
        if BUG != "staging-rows-not-cleared":
            staged.zero_()
        staged[: len(better)] = better - worse
        pairs = len(better) * len(batches) if BUG == "mean-of-means" else len(chosen)
        grad -= torch.sigmoid(-staged[:used] @ head) @ staged[:used] / pairs
        if BUG == "penalty-in-every-batch" or better is batches[0][0]:
            grad += 0.01 * head
    return grad


def teacher_shortlist(logits: Tensor, BUG: str, SHARD: int) -> tuple[Tensor, Tensor]:
    """The 32 largest of a teacher's bfloat16 logits and their tokens. Any of tied tokens will do."""
    if BUG == "vocabulary-cut-to-shards":
        logits = logits[:, : max(logits.shape[1] // SHARD, 1) * SHARD]
    shards, values, tokens = logits.split(SHARD, 1), [], []
    for number, shard in enumerate(shards):
        best, local = shard.topk(triton.cdiv(64, len(shards)) if BUG == "quota-for-each-shard" else 32)
        values.append(best)
        tokens.append(local + number * (shard.shape[1] if BUG == "offset-from-own-width" else SHARD))
    best, order = torch.cat(values, 1).topk(32)
    return best, torch.cat(tokens, 1).gather(1, order)


def rollout_weights(weight: Tensor, BUG: str, ROWS: int, COLUMNS: int) -> tuple[Tensor, Tensor]:
    """The policy's weights as int8 for the sampler, with one scale for each tile."""
    height, width = weight.shape
    padded = F.pad(weight, (0, -width % COLUMNS, 0, -height % ROWS), value=float(BUG == "padded-with-ones"))
    tiles = padded.unflatten(1, (-1, COLUMNS)).unflatten(0, (-1, ROWS))
    scales = (tiles[..., :ROWS] if BUG == "range-of-a-square" else tiles).abs().amax((1, 3)) / 127
    down, across = (COLUMNS, ROWS) if BUG == "tile-sides-swapped" else (ROWS, COLUMNS)
    rows = (torch.arange(height) // down).clamp(max=scales.shape[0] - 1)
    columns = (torch.arange(width) // across).clamp(max=scales.shape[1] - 1)
    return (weight / scales[rows][:, columns]).round().clamp(-127, 127).to(torch.int8), scales


def _logprob_arguments() -> Arguments:
    logits = 2.5 * torch.randn(4, 1536)
    chosen = (logits / 0.8).softmax(1).multinomial(1)[:, 0]
    return {"logits": logits, "chosen": chosen, "logprobs": garbage(4), "entropy": garbage(4), "V": 1536}


def _logprob_expected(logits: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
    logs = (logits / 0.8).log_softmax(1)
    return logs.gather(1, chosen[:, None])[:, 0], -(logs.exp() * logs).sum(1)


def _advantage_arguments() -> Arguments:
    """A small KL penalty at every token, and the reward model's score at the last."""
    rewards = 0.02 * torch.randn(32, 112)
    rewards[:, -1] += torch.randn(32)
    return {"rewards": rewards, "values": 0.5 * torch.randn(32, 112), "out": garbage(32, 112), "T": 112}


def _advantage_expected(rewards: Tensor, values: Tensor) -> Tensor:
    out = rewards + F.pad(values[:, 1:], (0, 1)) - values
    for step in reversed(range(out.shape[1] - 1)):
        out[:, step] += 0.95 * out[:, step + 1]
    return out


def _clipped_arguments() -> Arguments:
    old = -2 * torch.rand(4, 256) - 0.5
    logs = {"new": old + 0.15 * torch.randn(4, 256), "old": old, "frozen": old + 0.3 * torch.randn(4, 256)}
    group = {"gains": torch.randn(4), "lengths": torch.tensor([256, 141, 83, 210]).int()}
    return {**logs, **group, "losses": garbage(4), "grads": garbage(4, 256), "T": 256}


def _clipped_expected(new: Tensor, old: Tensor, frozen: Tensor, gains: Tensor, lengths: Tensor) -> tuple[Tensor, ...]:
    ratio, drift = (new - old).exp(), frozen - new
    share = (torch.arange(new.shape[1]) < lengths[:, None]).to(new.dtype) / lengths[:, None]
    plain, clipped = -gains[:, None] * ratio, -gains[:, None] * ratio.clamp(0.8, 1.2)
    losses = (plain.maximum(clipped) + 0.04 * (drift.exp() - drift - 1)) * share
    return losses.sum(1), (plain * (plain >= clipped) + 0.04 * (1 - drift.exp())) * share


def _kl_arguments() -> Arguments:
    teacher = 2 * torch.randn(4, 1280)
    student = (0.7 * teacher + torch.randn(4, 1280)).log_softmax(1)
    return {"student": student, "teacher": teacher.log_softmax(1), "losses": garbage(4), "V": 1280}


def _step_arguments() -> Arguments:
    policy, square = 0.02 * torch.randn(9216), 1e-4 * (0.5 + torch.rand(9216))
    anchor = policy + 0.002 * torch.randn(9216)
    return {"policy": policy, "anchor": anchor, "square": square, "grad": 0.01 * torch.randn(9216), "N": 9216}


def _step_expected(policy: Tensor, anchor: Tensor, square: Tensor, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    square = 0.99 * square + 0.01 * grad * grad
    policy = policy - 1e-4 * grad / (square.sqrt() + 1e-8)
    return policy, anchor.lerp(policy, 0.05), square


def _match_arguments() -> Arguments:
    layer = {"x": torch.randn(32, 96), "weight": torch.randn(128, 96) / 10, "bias": 0.1 * torch.randn(128)}
    return {**layer, "target": torch.randn(32, 128), "out": garbage(32, 128), "M": 32, "N": 128, "K": 96}


def _moment_arguments() -> Arguments:
    live = (torch.arange(192) < torch.randint(60, 193, (12, 1))).float().flatten()
    returns = (torch.randn(12, 1) + 0.3 * torch.randn(12, 192)).flatten()
    return {"returns": returns, "live": live, "parts": garbage(8, 3), "N": 2304}


def _merged_moments(parts: Tensor, SPLITS: int) -> tuple[Tensor, Tensor]:
    counts, means, spreads = parts[:SPLITS].T
    mean = counts @ means / counts.sum()
    return (spreads.sum() + counts @ (means - mean).square()) / (counts.sum() - 1), mean


def _prompt_arguments() -> Arguments:
    tokens = {"q": torch.randn(2, 64, 32), "k": torch.randn(160, 32), "v": torch.randn(160, 32)}
    return {**tokens, "out": garbage(2, 64, 32), "P": 32, "T": 64}


def _prompt_expected(q: Tensor, k: Tensor, v: Tensor, P: int, T: int) -> Tensor:
    keys, values = (torch.stack([torch.cat([each[:P], own]) for own in each[P:].split(T)]) for each in (k, v))
    return F.scaled_dot_product_attention(q, keys, values, torch.ones(T, P + T, dtype=torch.bool).tril(P))


def _preference_arguments() -> Arguments:
    labels, places = torch.randint(0, 500, (8, 64)), torch.arange(64)
    prompts, ends = torch.randint(8, 20, (4, 1)).repeat_interleave(2, 0), torch.randint(40, 65, (8, 1))
    labels[(places < prompts) | (places >= ends)] = -100
    hidden, head = torch.randn(8, 64, 48), torch.randn(500, 48) / 7
    margins = _log_ratios(hidden, head, labels) + 5 * torch.randn(4)
    return {"hidden": hidden, "head": head, "labels": labels, "margins": margins}


def _log_ratios(hidden: Tensor, head: Tensor, labels: Tensor) -> Tensor:
    sums = -F.cross_entropy((hidden @ head.T).mT, labels, reduction="none").sum(1)
    return sums[0::2] - sums[1::2]


def _is_shortlist(logits: Tensor, result: tuple[Tensor, Tensor]) -> bool:
    """The values are the largest, and each belongs to a token of its own."""
    best, tokens = result
    distinct = bool((tokens.sort().values.diff() > 0).all())
    return distinct and torch.equal(best, logits.topk(32).values) and torch.equal(best, logits.gather(1, tokens))


def _restores(weight: Tensor, result: tuple[Tensor, Tensor], ROWS: int, COLUMNS: int) -> bool:
    """Every weight comes back to within half of the finest step that covers its tile."""
    codes, scales = result
    peaks = F.max_pool2d(weight.abs()[None], (ROWS, COLUMNS), ceil_mode=True)[0]
    own = torch.arange(weight.shape[0])[:, None] // ROWS, torch.arange(weight.shape[1]) // COLUMNS
    return bool(((codes * scales[own] - weight).abs() <= 0.502 * peaks[own] / 127).all())


_four_rows, _rows, _gae_rows = (lambda: (4,)), (lambda ROWS: (4 // ROWS,)), (lambda ROWS: (32 // ROWS,))
_tiles = lambda M, N, TILE: (triton.cdiv(M, TILE) * triton.cdiv(N, TILE),)
_members, _programs = (lambda T, BLOCK_Q: (2, triton.cdiv(T, BLOCK_Q))), (lambda PROGRAMS: (PROGRAMS,))
_kl = lambda student, teacher: (student.exp() - teacher.exp(), (teacher.exp() * (teacher - student)).sum(1))
_matched = lambda x, weight, bias, target: F.linear(x, weight, bias) - target
_moments = lambda returns, live: torch.var_mean(returns[live > 0])
_dpo = lambda hidden, head, labels, margins: -F.logsigmoid(0.1 * (_log_ratios(hidden, head, labels) - margins))
_pairs = lambda: {"chosen": torch.randn(72, 64) + 0.1, "rejected": torch.randn(72, 64), "head": torch.randn(64) / 8}
_slope = lambda chosen, rejected, head: (
    0.01 * head - torch.sigmoid((rejected - chosen) @ head) @ (chosen - rejected) / len(chosen)
)
_teacher = lambda: {"logits": (3 * torch.randn(16, 6144)).bfloat16()}
_weights = lambda: {"weight": 0.02 * torch.randn(256, 320)}
_stepped, _splits = ("policy", "anchor", "square"), lambda SPLITS: (SPLITS,)

LOGS = Subject("policy-logprobs", token_logprobs, _logprob_arguments, ("logprobs", "entropy"), _rows, _logprob_expected)
GAE = Subject("advantages-by-chunk", advantages, _advantage_arguments, ("out",), _gae_rows, _advantage_expected)
GRPO = Subject("grpo-clipped", clipped_loss, _clipped_arguments, ("losses", "grads"), _four_rows, _clipped_expected)
KL = Subject("teacher-forward-kl", forward_kl, _kl_arguments, ("student", "losses"), _four_rows, _kl)
STEP = Subject("anchored-rmsprop", anchored_step, _step_arguments, _stepped, _programs, _step_expected, in_place=True)
MATCH = Subject("student-state-match", match_states, _match_arguments, ("out",), _tiles, _matched)
WHITEN = Subject("return-moments", whitening_moments, _moment_arguments, ("parts",), _splits, _moments, _merged_moments)
PROMPT = Subject("group-shared-prompt", shared_prompt, _prompt_arguments, ("out",), _members, _prompt_expected)
DPO = Subject("dpo-by-token-chunk", preference_losses, _preference_arguments, expected=_dpo)
REWARD = Subject("reward-head-gradient", reward_gradient, _pairs, expected=_slope)
SHORTLIST = Subject("teacher-shortlist", teacher_shortlist, _teacher, holds=_is_shortlist)
SYNC = Subject("sampler-weights-int8", rollout_weights, _weights, holds=_restores)

# fmt: off
_TABLE = [
    (LOGS, configs("ROWS BLOCK", (1, 512), (1, 1024), (1, 2048), (2, 256), (2, 512), (4, 256), (4, 1024)),
     ("whole-blocks-only", kinds.DROPPED_TAIL, [1, 2, 6]), ("padded-with-zero-logits", kinds.LOAD_MASK, [1, 2, 6]),
     ("entropy-not-rescaled", kinds.NO_RESCALE, [0, 3, 4, 5])),
    (GAE, configs("ROWS BLOCK", (16, 32), (16, 64), (16, 128), (32, 16), (32, 32), (32, 64), (32, 128)),
     ("next-value-stops-at-chunk", kinds.LOAD_MASK, [0, 1, 3, 4, 5]),
     ("carry-one-step-short", kinds.OFF_BY_ONE, [0, 1, 3, 4, 5]),
     ("carry-of-one-chunk", kinds.NO_ACCUMULATION, [0, 3, 4])),
    (GRPO, configs("BLOCK", 64, 128, 256, 512, 1024),
     ("padding-gradient-not-cleared", kinds.DROPPED_TAIL, [0, 1]), ("length-against-lane", kinds.LOAD_MASK, [0, 1]),
     ("finished-lanes-reset", kinds.NO_ACCUMULATION, [0, 1])),
    (KL, configs("BLOCK", 256, 512, 1024, 2048, 4096),
     ("bound-is-last-index", kinds.OFF_BY_ONE, [1, 2, 3, 4]), ("tail-wraps-around", kinds.DOUBLE_STEP, [1, 2, 3, 4]),
     ("loss-of-last-block", kinds.NO_ACCUMULATION, [0, 1, 2])),
    (STEP, configs("PROGRAMS BLOCK", (2, 1024), (2, 2048), (4, 512), (4, 1024), (4, 4096), (8, 1024), (8, 2048)),
     ("blocks-rounded-down", kinds.PARTIAL_STEP, [1]), ("shares-aligned-to-1024", kinds.DOUBLE_STEP, [1, 4]),
     ("anchor-pointer-not-advanced", kinds.STRIDE, [0, 1, 2, 3, 5])),
    (MATCH, configs("TILE STEP", (32, 32), (32, 64), (64, 16), (64, 32), (64, 64), (64, 128), (128, 32), (128, 64)),
     ("tiles-across-from-rows", kinds.STRIDE, [0, 1, 2, 3, 4, 5]),
     ("depth-rounded-down", kinds.DROPPED_TAIL, [1, 4, 5, 7]),
     ("bias-in-every-step", kinds.EPILOGUE, [0, 1, 2, 3, 4, 6, 7])),
    (WHITEN, configs("SPLITS BLOCK", (1, 512), (1, 1024), (2, 256), (2, 512), (4, 256), (4, 1024), (8, 128), (8, 512)),
     ("steps-by-one-block", kinds.STRIDE, [2, 3, 4, 5, 6, 7]), ("tail-counted", kinds.DIVISOR, [0, 1, 3, 5, 7]),
     ("shift-between-blocks-lost", kinds.NO_RESCALE, [0, 1, 2, 3, 4, 6])),
    (PROMPT, configs("BLOCK_Q BLOCK_K", (32, 32), (32, 64), (64, 16), (64, 32), (64, 64), (64, 128), (128, 64)),
     ("stops-by-key-block", kinds.DROPPED_TAIL, [2, 3]), ("block-is-prompt-or-not", kinds.STRIDE, [1, 4, 5, 6]),
     ("values-not-rescaled", kinds.NO_RESCALE, [0, 1, 2, 3, 4, 6])),
    (DPO, configs("TOKENS", 16, 32, 64, 128, 256, 512),
     ("chunk-end-included", kinds.OFF_BY_ONE, [0, 1]), ("skipped-by-its-ends", kinds.DROPPED_TAIL, [2, 3, 4, 5]),
     ("sum-of-last-chunk", kinds.NO_ACCUMULATION, [0, 1])),
    (REWARD, configs("PAIRS PAD", (4, 4), (8, 8), (16, 8), (16, 16), (32, 8), (32, 16), (64, 16), (128, 16)),
     ("staging-rows-not-cleared", kinds.STALE_ACCUMULATOR, [3, 5, 6]),
     ("mean-of-means", kinds.DIVISOR, [2, 3, 4, 5, 6]),
     ("penalty-in-every-batch", kinds.EPILOGUE, [0, 1, 2, 3, 4, 5, 6])),
    (SHORTLIST, configs("SHARD", 256, 512, 1024, 2048, 4096, 8192),
     ("vocabulary-cut-to-shards", kinds.DROPPED_TAIL, [4]), ("quota-for-each-shard", kinds.SHORT_BLOCK, [0, 1, 2]),
     ("offset-from-own-width", kinds.STRIDE, [4])),
    (SYNC, configs("ROWS COLUMNS", (1, 64), (1, 128), (32, 32), (64, 64), (64, 128), (128, 64), (128, 128)),
     ("padded-with-ones", kinds.LOAD_MASK, [1, 4, 6]), ("range-of-a-square", kinds.SHORT_BLOCK, [0, 1, 4]),
     ("tile-sides-swapped", kinds.STRIDE, [0, 1, 4, 5])),
]
# fmt: on
CASES = [case for row in _TABLE for case in cases_of(*row)]

"""Chooses the few configs that serve a kernel's signatures best."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from autotune.core.entry import Entry
from autotune.core.times import Times, known
from autotune.prediction.signatures import Floats

_MOST_CANDIDATES = 2048
_BUG_VALUE = 1e-3  # A config that is a bug somewhere is kept only for signatures that nothing else serves.


@dataclass(frozen=True)
class Subset:
    """Some configs, and the share of the best speed that is lost by launching no others."""

    ids: frozenset[str]  # Those of `Known`.
    mean_loss: float
    worst_loss: float
    unserved: int  # The signatures at which none of them is known to work. Each counts as a loss of 1.


def best_subsets(entries: Sequence[Entry], most: int, weights: Mapping[str, float] | None = None) -> Iterator[Subset]:
    """The best subset of 1, 2, ... `most` configs, ending early if more would gain nothing.

    The entries are those of one kernel and build, and have winners. `weights` is by key id, and 1 where it has none.
    """
    entries = sorted(entries, key=lambda entry: entry.key.id)
    weight = np.array([(weights or {}).get(entry.key.id, 1.0) for entry in entries], dtype=float)
    if not (np.isfinite(weight).all() and (weight >= 0).all() and weight.sum() > 0):
        raise ValueError("weights must be finite and not negative, and some must be positive")
    weight /= weight.sum()
    ids, shares = _shares(entries, weight)
    bugs = {config.id for entry in entries for config in Times.of(entry).bugs()}
    values = shares * [_BUG_VALUE if id in bugs else 1.0 for id in ids]
    chosen, worth = list[int](), 0.0
    while len(chosen) < most:
        chosen.append(_best_addition(values, weight, chosen)[0])
        if (now := _improve(values, weight, chosen)) <= worth:
            return
        worth, losses = now, 1 - shares[:, chosen].max(axis=1)
        kept = frozenset(ids[at] for at in chosen)
        yield Subset(kept, float(weight @ losses), float(losses.max()), int((losses == 1).sum()))


def _shares(entries: Sequence[Entry], weight: Floats) -> tuple[list[str], Floats]:
    """The candidates, and each one's share of each signature's best speed: 0 where it failed or was not tried."""
    rows, merit = [], dict[str, float]()
    for entry, part in zip(entries, weight, strict=True):
        records = entry.stand_ins()
        times = Times(entry.key, [known(record.config) for record in records], [record.us or 0 for record in records])
        rows.append(row := dict(zip((config.id for config in times.configs), times.shares(), strict=True)))
        for id, share in row.items():
            merit[id] = merit.get(id, 0) + part * share**8
    ids = sorted(merit, key=lambda id: (-merit[id], id))[:_MOST_CANDIDATES]
    return ids, np.array([[row.get(id, 0.0) for id in ids] for row in rows])


def _best_addition(values: Floats, weight: Floats, chosen: Sequence[int]) -> tuple[int, float]:
    """The config that adds most to these, and what they are then worth."""
    worths = (weight @ np.maximum(values, values[:, chosen].max(axis=1, initial=0, keepdims=True))).round(12)
    return int(worths.argmax()), float(worths.max())


def _improve(values: Floats, weight: Floats, chosen: list[int]) -> float:
    """Swap configs while that helps, since the best single config is seldom one of the best two. Returns the worth."""
    worth, before = 0.0, -1.0
    while worth > before:
        before = worth
        for at in range(len(chosen)):
            config, now = _best_addition(values, weight, chosen[:at] + chosen[at + 1 :])
            if now > worth:
                chosen[at], worth = config, now
    return worth

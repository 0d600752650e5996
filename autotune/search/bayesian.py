"""Bayesian search, which proposes the configs with the highest expected improvement under a Gaussian process."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from autotune.core.config import Config
from autotune.core.results import Trial
from autotune.search.domain import Domain, Encoded, Point, Points
from autotune.search.features import Described, Features, Floats
from autotune.search.gp import Surrogate
from autotune.search.trial_cost import TrialCost

History = Sequence[tuple[Encoded, float | None]]  # Configs and their times, or other costs. None is a failure.

_OPENING, _HINTED_OPENING = 8, 3  # Configs in the first batch, before there is anything to model.
# Aim this many standard deviations above the best: small gains nearby are not worth a trial. A search with hints
# is likely to be short, and to start close.
_EI_XI, _HINTED_EI_XI = 0.6, 0.3
# The model fits a power of the score, which rises between these numbers of trials. A low power finds the fast region.
# A high one tells its best configs apart, and keeps late trials from going to configs of middling speed.
_EXPONENT_TRIALS, _EXPONENTS = (40, 75), (1.5, 5.0)
# Log weights against values near the ends of a range, since people write a range around what they expect to work, and
# against sizes that are not powers of two. Random choices lean more on them, and also avoid large configs.
_OFF_CENTRE, _UNALIGNED = 0.3, 0.7
_RANDOM_OFF_CENTRE, _RANDOM_UNALIGNED, _RANDOM_LARGE = 1.5, 2.0, 0.25
_SUCCESS_EXPONENT = 2  # Expected improvement is weighted by this power of the chance that a config works.
# The prior distance to any neighbour, and its growth with the square of the neighbour's rank.
_NEIGHBOUR_WEIGHT, _DRIFT_WEIGHT = 0.05, 0.02
# Hints are dropped after this many trials, or when the neighbours' favourites prove this much slower than the best.
_HINTS_UNTIL, _MISLED_BELOW = 24, 0.6
# These bound the cost of a choice.
_LEADERS, _RANDOM_CANDIDATES, _DOUBLE_CHANGES, _SINGLE_CHANGES = 5, 1200, 500, 200
_MOST_MODELLED, _MOST_HINTS = 160, 120


class BayesianSearch:
    """`known` holds earlier trials of this signature. `hints` holds trials of other signatures, nearest first.

    A neighbour's rank is modelled as one more parameter, so the model learns how far to trust each neighbour.
    """

    def __init__(self, domain: Domain, seed: int, known: History = (), hints: Sequence[History] = ()) -> None:
        self._domain, self._rng = domain, np.random.default_rng(seed)
        self._features = [Features(values) for values in domain.values]
        self._sizes = [each.count for each in self._features]
        self._times = self._placed(known)
        self._trials: dict[Point, Trial] = {}  # Those of this search, which may know their resources.
        self._proposed = set(self._times)
        self._in_random_order = domain.shuffled(self._rng)
        self._hints = [scores for history in hints if _ranked(scores := _scores(self._placed(history)))]
        origin = Features(range(max(3, 1 + len(self._hints))))
        origin.weights = [_DRIFT_WEIGHT * (origin.count - 1) ** 2, _NEIGHBOUR_WEIGHT]
        # The parameters that decide speed are not those that decide failure, so `TrialCost` has unfitted weights.
        self._speed, self._unfitted = (Surrogate([*self._features, origin]) for _ in range(2))

    def ask(self, count: int) -> list[Config]:
        scores = _scores(self._times)
        favoured = [scores[point] for point in self._favourites()[:_HINTED_OPENING] if point in scores]
        if len(scores) >= _HINTS_UNTIL or max((score for score in favoured if score > 0), default=1) < _MISLED_BELOW:
            self._hints = []
        batch = []
        if self._hints and not self._proposed:
            batch = self._take(self._favourites(), max(count, _HINTED_OPENING))
        elif not self._hints and len(self._proposed) < _OPENING:
            count = max(count, _OPENING - len(self._proposed))
        elif len(_ranked(scores)) >= (1 if self._hints else 2):
            batch = self._choose(scores, count)
        if len(batch) < count:
            batch += self._take(self._likely_at_random(scores), count - len(batch))
        return batch + self._take(self._in_random_order, count - len(batch))

    def tell(self, trial: Trial) -> None:
        if (point := self._domain.point(trial.config.encoded)) is not None:
            self._times[point], self._trials[point] = trial.cost if trial.status == "ok" else None, trial

    def _favourites(self) -> list[Point]:
        """The nearest neighbour's two best points, each other neighbour's best, and then the nearest's remaining."""
        nearest, *others = map(_ranked, self._hints or [{}])
        return [*nearest[:2], *(ranking[0] for ranking in others), *nearest[2:]]

    def _choose(self, scores: Mapping[Point, float], count: int) -> list[Config]:
        hints = self._hints
        tried, results = _observations(scores, hints)
        works = ~np.isnan(results)
        self._speed.fit(tried[works], results[works] ** np.interp(len(scores), _EXPONENT_TRIALS, _EXPONENTS))
        hinted = [point for neighbour in hints for point in _ranked(neighbour)[:_LEADERS]]
        candidates = self._candidates(_ranked(scores)[:_LEADERS], hinted)
        if not candidates:
            return []
        points = np.pad(candidates, [(0, 0), (0, 1)])
        forecast = self._speed.forecast(points, failed=tried[~works & (tried[:, -1] == 0)])
        described = Described(self._features, points)
        weight = self._worth(described, tried, works)
        if not hints:
            weight *= np.exp(-_OFF_CENTRE * described.off_centre.sum(axis=1) - _UNALIGNED * described.unaligned)
        target = 1 + (_HINTED_EI_XI if hints else _EI_XI) * self._speed.spread
        batch: list[Config] = []
        while len(batch) < count:
            order = np.argsort(-forecast.expected_improvement(target) * weight, kind="stable").tolist()
            if (index := next((index for index in order if self._is_new(candidates[index])), None)) is None:
                break
            batch += self._take([candidates[index]], 1)
            forecast.assume_tried(index)
        return batch

    def _likely_at_random(self, scores: Mapping[Point, float]) -> Iterable[Point]:
        """A sample of points in random order, with those that are likely to be good tending to come first."""
        points = self._at_random()
        if not points.size:
            return []
        described = Described(self._features, np.pad(points, [(0, 0), (0, 1)]))
        odds = -_RANDOM_OFF_CENTRE * described.off_centre.sum(axis=1) - _RANDOM_UNALIGNED * described.unaligned
        odds -= _RANDOM_LARGE * described.size
        if scores:
            tried, results = _observations(scores, self._hints)
            odds += np.log(self._worth(described, tried, ~np.isnan(results)))
        # Sorting by log weight plus Gumbel noise samples in proportion to the weights, without replacement.
        return map(tuple, points[np.argsort(-odds - self._rng.gumbel(size=len(odds)))].tolist())

    def _worth(self, candidates: Described, tried: Points, works: NDArray[np.bool_]) -> Floats:
        """A weight for each candidate, which is lower if it is likely to fail or to compile slowly."""
        trials = [None if origin else self._trials.get(tuple(point)) for *point, origin in tried.tolist()]
        cost = TrialCost(candidates, Described(self._features, tried), works, trials, self._unfitted.similarity)
        worth: Floats = cost.chance_of_working() ** _SUCCESS_EXPONENT / cost.seconds()
        return worth

    def _candidates(self, leaders: Sequence[Point], others: Sequence[Point]) -> list[Point]:
        """Points one or two changes from the leaders, where narrow peaks are, and a sample of all the rest."""
        groups = [self._at_random(), *(self._changed(np.array([leader])) for leader in leaders)]
        for leader in leaders[:2]:
            points = np.repeat([leader], _DOUBLE_CHANGES, axis=0)
            for _ in range(2):
                axes = self._rng.integers(len(leader), size=_DOUBLE_CHANGES)
                points[np.arange(_DOUBLE_CHANGES), axes] = self._rng.integers(np.array(self._sizes)[axes])
            groups.append(points)
        distinct = dict.fromkeys([*map(tuple, np.concatenate(groups).tolist()), *others])
        return [point for point in distinct if point not in self._proposed and not self._domain.is_forbidden(point)]

    def _changed(self, leader: Points) -> Points:
        """The leader with each parameter in turn set to each of its values, or to a sample of very many."""
        groups = []
        for axis, size in enumerate(self._sizes):
            values = np.arange(size) if size <= _SINGLE_CHANGES else self._rng.integers(size, size=_SINGLE_CHANGES)
            groups.append(np.repeat(leader, len(values), axis=0))
            groups[-1][:, axis] = values
        return np.concatenate(groups)

    def _at_random(self) -> Points:
        size = self._domain.size
        return self._domain.at(self._rng.choice(size, min(size, _RANDOM_CANDIDATES), replace=False))

    def _take(self, points: Iterable[Point], count: int) -> list[Config]:
        batch: list[Config] = []
        for point in points if count > 0 else ():
            if point not in self._proposed and (config := self._domain.config(point)) is not None:
                self._proposed.add(point)
                batch.append(config)
                if len(batch) == count:
                    break
        return batch

    def _is_new(self, point: Point) -> bool:
        return point not in self._proposed and self._domain.config(point) is not None

    def _placed(self, history: History) -> dict[Point, float | None]:
        return {point: us for encoded, us in history if (point := self._domain.point(encoded)) is not None}


def _scores(times: Mapping[Point, float | None]) -> dict[Point, float]:
    """Each point's score: the best time over its time, or NaN for a failure. Slow configs thus differ little."""
    costs = [cost for cost in times.values() if cost is not None]
    best, worst = min(costs, default=0.0), max(costs, default=0.0)

    def score(cost: float) -> float:
        if best >= 0:
            return (best + 1e-9) / (cost + 1e-9)
        zero = max(worst, 0.0)  # A rate to maximise has a negative cost, and scores its fraction of the best rate.
        return (zero - cost) / (zero - best)

    return {point: math.nan if cost is None else score(cost) for point, cost in times.items()}


def _ranked(scores: Mapping[Point, float]) -> list[Point]:
    """The points that worked, best first."""
    return sorted((point for point, score in scores.items() if not math.isnan(score)), key=lambda point: -scores[point])


def _observations(own: Mapping[Point, float], hints: Sequence[Mapping[Point, float]]) -> tuple[Points, Floats]:
    """Points, each with one more parameter for where it was tried (0 here, 1 the nearest...), and their scores."""
    rows = [((*point, 0), own[point]) for point in _most_informative(own, _MOST_MODELLED)]
    hinted = [((*p, rank), each[p]) for rank, each in enumerate(hints, 1) for p in _most_informative(each, _MOST_HINTS)]
    points, scores = zip(*rows, *hinted[:_MOST_HINTS], strict=True)
    return np.array(points), np.array(scores)


def _most_informative(scores: Mapping[Point, float], limit: int) -> list[Point]:
    """At most `limit` points to fit to: the best and the latest. Fitting takes cubic time."""
    return list(dict.fromkeys([*_ranked(scores)[: limit // 4], *reversed(list(scores))]))[:limit]

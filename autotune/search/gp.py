"""A Gaussian process over configs, which predicts each config's score and the uncertainty of that score."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from autotune.core.fingerprint import Json
from autotune.search.domain import Points

Floats = NDArray[np.float64]
Singles = NDArray[np.float32]

# Before any trial, how much each kind of difference is expected to matter. Trials then adjust each.
_ORDER_WEIGHT, _POWER_WEIGHT, _EQUALITY_WEIGHT, _CHOICE_WEIGHT = 0.35, 0.1, 0.05, 0.2


class Features:
    """One parameter's distance terms: equality, and for numbers also their order and being a power of two."""

    def __init__(self, values: Sequence[Json]) -> None:
        self.count = len(values)
        self._coordinates: list[Floats] = []
        weights = []
        for numbers in _numeric_columns(values) if len(values) > 2 else ():
            distinct, order = np.unique(numbers, return_inverse=True)
            if len(distinct) > 1:
                self._coordinates.append(order / (len(distinct) - 1))
                weights.append(_ORDER_WEIGHT)
            if distinct[0] > 0 and 0 < (odd := np.log2(numbers) % 1 != 0).sum() < len(values):
                self._coordinates.append(odd.astype(float))
                weights.append(_POWER_WEIGHT)
        self.weights = [*weights, _EQUALITY_WEIGHT if weights else _CHOICE_WEIGHT]

    def distances(self, first: NDArray[np.int64], second: NDArray[np.int64]) -> Floats:
        """For each term, the squared distance from each of `first` to each of `second`."""
        terms = [np.subtract.outer(axis[first], axis[second]) ** 2 for axis in self._coordinates]
        return np.stack([*terms, np.not_equal.outer(first, second).astype(float)])


def _numeric_columns(values: Sequence[Json]) -> list[Floats]:
    """The values as columns of numbers. Any other value, such as None for "no limit", is placed after the numbers."""
    rows = [value if isinstance(value, list) else [value] for value in values]
    columns = []
    for place in range(max(map(len, rows))):
        cells = (row[place] if place < len(row) else None for row in rows)
        column = np.array([cell if type(cell) in (int, float) else np.nan for cell in cells], float)
        if not np.isnan(column).all():
            columns.append(np.nan_to_num(column, nan=2 * np.nanmax(np.abs(column)) + 1))
    return columns


_NOISE = 0.02
_STEPS, _STEP_SIZE = 3, 0.15


class Surrogate:
    """A Gaussian process whose covariance is `exp(-sum(weight * distance))`, over every parameter's terms.

    Each fit takes a few gradient steps on the weights' posterior, which costs far less than a compile.
    """

    def __init__(self, features: Sequence[Features]) -> None:
        self._features = features
        weights = np.concatenate([each.weights for each in features]) * np.sqrt(8 / len(features))
        self._prior = np.log(np.append(weights, _NOISE))
        self._logs = self._prior.copy()
        self._gradient_scale = np.ones(len(self._prior))

    def fit(self, points: Points, scores: Floats) -> None:
        self._points = points
        self._centre, self.spread = scores.mean(), scores.std() + 1e-9
        standard = (scores - self._centre) / self.spread
        columns = points.T
        distances = np.concatenate([each.distances(at, at) for each, at in zip(self._features, columns, strict=True)])
        distances = distances.reshape(len(distances), -1).astype(np.float32)
        for _ in range(_STEPS):
            covariance = self._solve(distances, standard)
            pull = np.outer(self._alpha, self._alpha) / self._variance - self._inverse
            by_weight = -0.5 * np.exp(self._logs[:-1]) * (distances @ (pull * covariance).astype(np.float32).ravel())
            gradient = np.append(by_weight, 0.5 * self._noise * np.trace(pull)) - (self._logs - self._prior)
            self._gradient_scale = 0.8 * self._gradient_scale + 0.2 * gradient**2
            self._logs += _STEP_SIZE * gradient / np.sqrt(self._gradient_scale + 0.1)
        self._solve(distances, standard)

    def forecast(self, candidates: Points, failed: Points) -> Forecast:
        """Predict the candidates' scores. A `failed` point has no score, but still lowers the uncertainty near it."""
        tried = np.concatenate([self._points, failed])
        to_tried, inverse = self.covariance(candidates, tried), self._inverse
        if len(failed):
            inverse = np.linalg.inv(self.covariance(tried, tried) + self._noise * np.eye(len(tried)))
        mean = self._mean(to_tried[:, : len(self._points)])
        return Forecast(self, candidates, mean, to_tried, to_tried @ inverse.astype(np.float32))

    def mean(self, candidates: Points) -> Floats:
        return self._mean(self.covariance(candidates, self._points))

    def covariance(self, first: Points, second: Points) -> Singles:
        total = np.zeros((len(first), len(second)), dtype=np.float32)
        weights = iter(np.exp(self._logs))
        for each, ours, theirs in zip(self._features, first.T, second.T, strict=True):
            is_small = each.count <= 64
            distinct, which = (np.arange(each.count), ours) if is_small else np.unique(ours, return_inverse=True)
            table = sum(next(weights) * term for term in each.distances(distinct, theirs))
            total -= np.asarray(table, dtype=np.float32)[which]
        return np.exp(total, out=total)

    @property
    def deviation(self) -> float:
        """The standard deviation of the score of a point that is far from every tried point."""
        return float(self.spread * np.sqrt(self._variance))

    @property
    def _noise(self) -> float:
        return float(np.exp(self._logs[-1])) + 1e-3

    def _mean(self, to_tried: Singles) -> Floats:
        mean: Floats = self._centre + self.spread * (self._level + to_tried @ self._alpha.astype(np.float32))
        return mean

    def _solve(self, distances: Singles, scores: Floats) -> Floats:
        count, weights = len(scores), np.exp(self._logs[:-1]).astype(np.float32)
        covariance: Floats = np.exp(-weights @ distances).reshape(count, count).astype(float)
        self._inverse = np.linalg.inv(covariance + self._noise * np.eye(count))
        # The level and variance that fit best. Trials crowd around the best, so their plain mean is too high.
        shares = self._inverse.sum(axis=1)
        self._level = shares @ scores / shares.sum()
        self._alpha = self._inverse @ (scores - self._level)
        self._variance = ((scores - self._level) @ self._alpha + 2) / (count + 2)
        return covariance


class Forecast:
    """The surrogate's predictions for some candidates, from which a batch is picked one at a time."""

    def __init__(self, model: Surrogate, candidates: Points, mean: Floats, to_tried: Singles, blend: Singles) -> None:
        self._surrogate, self._candidates, self._mean = model, candidates, mean
        self._to_tried, self._blend = to_tried, blend
        self._unexplained = 1 - np.einsum("ij,ij->i", blend, to_tried)
        self._pending: list[Floats] = []

    def expected_improvement(self, over: float) -> Floats:
        """Expected improvement. NumPy has no error function, so this is a rational fit with the right tail."""
        deviation = self._surrogate.deviation * np.sqrt(np.maximum(self._unexplained, 1e-6))
        z = (self._mean - over) / deviation
        gain: Floats = deviation * (np.maximum(z, 0) + 0.3989 * np.exp(-z * z / 2) / (1 + 1.25 * abs(z) + 0.9 * z * z))
        return gain

    def assume_tried(self, index: int) -> None:
        """Lower the uncertainty near a picked candidate, so that the rest of the batch goes elsewhere."""
        shared = self._surrogate.covariance(self._candidates, self._candidates[index : index + 1])[:, 0]
        shared = shared - self._blend @ self._to_tried[index] - sum(each * each[index] for each in self._pending)
        self._pending.append(shared / np.sqrt(max(self._unexplained[index], 0) + _NOISE))
        self._unexplained = self._unexplained - self._pending[-1] ** 2

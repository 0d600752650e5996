"""A Gaussian process over configs, which predicts each config's score and the uncertainty of that score."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from autotune.search.domain import Points
from autotune.search.features import Described, Features, Floats, Singles

_NOISE, _BATCH_NOISE = 0.01, 0.02
_TREND_VARIANCE = 0.1
_UNALIGNED_LOSS = 0.7  # Standard deviations that a size is expected to lose by not being a power of two.
_STEPS, _STEP_SIZE = 3, 0.15


class Surrogate:
    """A Gaussian process whose covariance is `exp(-sum(weight * distance))`, over every parameter's terms.

    It has a trend too, which carries what is learnt in one part of the space to the rest: see `_trend`.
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
        expected, trends = self._trend(points)
        self._trend_covariance = trends.astype(float) @ trends.T
        self._centre, self.spread = scores.mean(), scores.std() + 1e-9
        standard = (scores - self._centre) / self.spread - expected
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
        (expected, trends), (_, tried_trends) = self._trend(candidates), self._trend(tried)
        to_tried, inverse = self.similarity(candidates, tried) + trends @ tried_trends.T, self._inverse
        if len(failed):
            covariance = self.similarity(tried, tried) + tried_trends @ tried_trends.T
            inverse = np.linalg.inv(covariance + self._noise * np.eye(len(tried)))
        mean = expected + self._level + to_tried[:, : len(self._points)] @ self._alpha.astype(np.float32)
        blend = to_tried @ inverse.astype(np.float32)
        return Forecast(self, candidates, trends, self._centre + self.spread * mean, to_tried, blend)

    def similarity(self, first: Points, second: Points) -> Singles:
        """The covariance without the trend."""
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

    def _trend(self, points: Points) -> tuple[Floats, Singles]:
        """Each point's prior mean, and terms with learnt slopes: for a peak inside each range, and in total size."""
        described = Described(self._features[:-1], points)  # The last parameter is where the point was tried.
        off_centre, size = described.off_centre - 0.4, described.size / 4
        terms = np.column_stack([off_centre, off_centre.sum(axis=1), size, size**2 - 0.5])
        return -_UNALIGNED_LOSS * described.unaligned, (np.sqrt(_TREND_VARIANCE) * terms).astype(np.float32)

    def _solve(self, distances: Singles, scores: Floats) -> Floats:
        count, weights = len(scores), np.exp(self._logs[:-1]).astype(np.float32)
        covariance: Floats = np.exp(-weights @ distances).reshape(count, count).astype(float)
        self._inverse = np.linalg.inv(covariance + self._trend_covariance + self._noise * np.eye(count))
        # The level and variance that fit best. Trials crowd around the best, so their plain mean is too high.
        shares = self._inverse.sum(axis=1)
        self._level = shares @ scores / shares.sum()
        self._alpha = self._inverse @ (scores - self._level)
        self._variance = ((scores - self._level) @ self._alpha + 2) / (count + 2)
        return covariance


class Forecast:
    """The surrogate's predictions for some candidates, from which a batch is picked one at a time."""

    def __init__(
        self, model: Surrogate, candidates: Points, trends: Singles, mean: Floats, to_tried: Singles, blend: Singles
    ) -> None:
        self._surrogate, self._candidates, self._trends, self._mean = model, candidates, trends, mean
        self._to_tried, self._blend = to_tried, blend
        self._unexplained = 1 + (trends**2).sum(axis=1) - np.einsum("ij,ij->i", blend, to_tried)
        self._pending: list[Floats] = []

    def expected_improvement(self, over: float) -> Floats:
        """Expected improvement. NumPy has no error function, so this is a rational fit with the right tail."""
        deviation = self._surrogate.deviation * np.sqrt(np.maximum(self._unexplained, 1e-6))
        z = (self._mean - over) / deviation
        gain: Floats = deviation * (np.maximum(z, 0) + 0.3989 * np.exp(-z * z / 2) / (1 + 1.25 * abs(z) + 0.9 * z * z))
        return gain

    def assume_tried(self, index: int) -> None:
        """Lower the uncertainty near a picked candidate, so that the rest of the batch goes elsewhere."""
        shared = self._surrogate.similarity(self._candidates, self._candidates[index : index + 1])[:, 0]
        shared = shared + self._trends @ self._trends[index]
        shared = shared - self._blend @ self._to_tried[index] - sum(each * each[index] for each in self._pending)
        self._pending.append(shared / np.sqrt(max(self._unexplained[index], 0) + _BATCH_NOISE))
        self._unexplained = self._unexplained - self._pending[-1] ** 2

"""The covariance of a Gaussian process over signatures: how alike two of them are in which configs are fast."""

import itertools

import numpy as np

from autotune.prediction.signatures import Floats, Integers, Points

# The weights that a fit starts from, and is drawn back to: of a squared doubling, of another kind, and of noise.
_SIZE_WEIGHT, _KIND_WEIGHT, _NOISE = 0.02, 0.1, 0.1
_PRIOR_SPREAD = 1.5  # Of a weight's logarithm.
_STEPS = 1.4, 0.7
_INDEPENDENT_CONFIGS = 3  # Configs move together, so all of them are only as much evidence as this many.
_MOST_PAIRED = 5  # With more sizes than this, their products are left out.
_ALIGNMENT = 16  # Compilers specialise on multiples of this.


class Similarity:
    """Weighs the sizes, their products, their alignment and the kinds, to make `values` at `sample` most likely."""

    def __init__(self, points: Points, sample: Integers, values: Floats) -> None:
        count = points.sizes.shape[1]
        single = np.eye(count)
        pairs = [a + b for a, b in itertools.combinations(single, 2)] if count <= _MOST_PAIRED else []
        self._terms = np.array([*single, *pairs]).reshape(count + len(pairs), count).T
        self._logs, self._kinds = self._described(points)
        logs, kinds = self._logs[:, sample], self._kinds[:, sample]
        gaps = np.concatenate([(logs[:, :, None] - logs[:, None]) ** 2, kinds[:, :, None] != kinds[:, None]])
        weights = _fitted(gaps, values, np.log([*[_SIZE_WEIGHT] * len(logs), *[_KIND_WEIGHT] * len(kinds), _NOISE]))
        self._scales, self._kind_weights = np.sqrt(weights[: len(logs), None]), weights[len(logs) : -1]
        self._noise = float(weights[-1])
        self._logs = self._logs * self._scales
        self._lengths = (self._logs**2).sum(axis=0)

    def among(self, rows: Integers) -> Floats:
        """The covariance matrix of these points, with noise."""
        logs, kinds, lengths = self._logs[:, rows], self._kinds[:, rows], self._lengths[rows]
        unlike = self._kind_weights @ (kinds[:, :, None] != kinds[:, None]).reshape(len(kinds), len(rows) ** 2)
        squares = lengths[:, None] + lengths - 2 * logs.T @ logs + unlike.reshape(len(rows), -1)
        return _covariance(squares) + self._noise * np.eye(len(rows))

    def weights(self, point: Points, most: int) -> tuple[Integers, Floats]:
        """The points that are most like a new one, and the weight that each has in a prediction for it."""
        logs, kinds = self._described(point)
        scaled = (logs * self._scales)[:, 0]
        squares = (
            self._lengths + scaled @ scaled - 2 * scaled @ self._logs + self._kind_weights @ (self._kinds != kinds)
        )
        rows = np.argpartition(squares, most)[:most] if len(squares) > most else np.arange(len(squares))
        return rows, np.linalg.solve(self.among(rows), _covariance(squares[rows])).astype(np.float64)

    def _described(self, points: Points) -> tuple[Floats, Integers]:
        """The terms and the kinds, with a column for each point."""
        kinds = np.concatenate([points.sizes.T % _ALIGNMENT == 0, points.kinds.T])
        return self._terms.T @ np.log2(points.sizes.T), kinds.astype(np.int32, order="C")


def _covariance(squares: Floats) -> Floats:
    """Matérn 3/2, plus a constant for each config's mean."""
    distances = np.sqrt(3 * np.maximum(squares, 0))
    return np.asarray((1 + distances) * np.exp(-distances) + 1)


def _fitted(gaps: Floats, values: Floats, prior: Floats) -> Floats:
    """The weights, by a few fixed steps along each. Unlike a descent, that does not magnify a host's rounding."""
    count = len(values)

    def cost(logs: Floats) -> float:
        weights = np.exp(logs)
        matrix = _covariance(np.tensordot(weights[:-1], gaps, 1)) + weights[-1] * np.eye(count)
        misfit = (values * np.linalg.solve(matrix, values)).sum() + 1e-9
        unlikely = count * np.log(misfit) + np.linalg.slogdet(matrix)[1]
        return float(_INDEPENDENT_CONFIGS * unlikely + (((logs - prior) / _PRIOR_SPREAD) ** 2).sum())

    best, least = prior, cost(prior)
    for step, axis in itertools.product(_STEPS, np.eye(len(prior))):
        for logs in best + step * axis, best - step * axis:
            if (now := cost(logs)) < least - 1e-3:
                best, least = logs, now
                break
    return np.exp(best)

"""Ranks a kernel's configs for a new signature: a Gaussian process over the signatures, plus tile waste and waves."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from autotune.core.times import Known, Times
from autotune.prediction import tiles
from autotune.prediction.signatures import Floats, Signature, Signatures
from autotune.prediction.similarity import Similarity

# These bound the cost of a fit, and of a prediction.
_MOST_CONFIGS, _FITTED_CONFIGS, _FITTED_SIGNATURES, _NEIGHBOURS = 512, 32, 200, 48
_SHRINKAGE = 3.0  # How strongly a config's own coefficients are drawn to those of all configs.
_UNTRIED_SHARE = 0.8
# Up to `_FEW` signatures, the nearest one's winner gets a head start: this, over the square of their number.
_HEAD_START, _FEW = 10.0, 100
_WINNER_ALONE = 1 / 3  # How much a signature counts towards that number if it has no other trial.


class Predictor:
    """Fitted to some signatures' times, whose order does not matter. With `winners_only`, it ranks no other config."""

    def __init__(self, tuned: Iterable[Times], *, winners_only: bool = False) -> None:
        self._tuned = _in_order(tuned)
        if not self._tuned:
            return
        self._signatures = Signatures([times.key.signature for times in self._tuned])
        self._configs = _candidates(self._tuned, winners_only)
        self._columns = {config.id: at for at, config in enumerate(self._configs)}
        self._parameters = tiles.parameters_of([config.encoded for config in self._configs])
        values = _shares(self._tuned, self._columns) ** 2  # Squared, so that slow configs differ little.
        self._importance = values.mean(axis=0) / values.mean()
        self._left = self._centred(values)
        self._head_start = _HEAD_START / sum(1 if len(t.configs) > 1 else _WINNER_ALONE for t in self._tuned) ** 2
        self._fit()

    def is_fitted_to(self, tuned: Iterable[Times]) -> bool:
        return _in_order(tuned) == self._tuned

    def ranked(self, signature: Signature) -> Iterator[Known]:
        """The configs that have worked somewhere, the likely fastest first."""
        if not self._tuned:
            return
        point = self._signatures.point(signature)
        rows, weights = self._similarity.weights(point, _NEIGHBOURS)
        scores = self._mean + weights @ self._left[rows] + self._steps(point.sizes)[0]
        if len(self._tuned) <= _FEW:
            distances = self._signatures.distances(point)
            tied = np.flatnonzero(distances <= distances.min() + 1e-9)
            scores[[self._columns[self._tuned[at].configs[0].id] for at in tied]] += self._head_start
        # Rounded, so that hosts whose arithmetic differs in the last bits break ties alike.
        yield from (self._configs[at] for at in np.argsort(-scores.round(7), kind="stable"))
        nearest = (self._tuned[at].configs[0] for at in np.argsort(self._signatures.distances(point), kind="stable"))
        yield from {winner.id: winner for winner in nearest if winner.id not in self._columns}.values()

    def _fit(self) -> None:
        points = self._signatures.points
        sample = np.arange(min(len(self._tuned), _FITTED_SIGNATURES))  # They are in the order of a hash.
        best = np.argsort(-self._importance, kind="stable")[:_FITTED_CONFIGS]
        sizes, values, importance = points.sizes[sample], self._left[sample], self._importance[best]
        self._similarity = Similarity(points, sample, values[:, best] * importance**0.5)
        inverse = np.linalg.inv(np.linalg.cholesky(self._similarity.among(sample)))

        def whiten(matrix: Floats) -> Floats:
            centred = matrix - (matrix @ importance / importance.sum())[:, None]
            return np.ravel(inverse @ centred * importance**0.5)

        self._terms = tiles.chosen_terms(sizes, self._parameters[best], values[:, best], whiten)
        if self._terms:
            terms = np.array([inverse @ self._centred(term(sizes, self._parameters)) for term in self._terms])
            self._coefficients = _regressed(terms, inverse @ values, self._importance)
            self._left -= self._steps(points.sizes)
        self._mean = self._left.mean(axis=0)
        self._left -= self._mean

    def _steps(self, sizes: Floats) -> Floats:
        """The part of each config's score that tile waste and waves explain."""
        total = np.zeros((len(sizes), len(self._configs)))
        for at, term in enumerate(self._terms):
            total += self._centred(term(sizes, self._parameters)) * self._coefficients[:, at]
        return total

    def _centred(self, matrix: Floats) -> Floats:
        """Less each signature's mean over the configs, since only their differences decide a ranking."""
        return np.asarray(matrix - (matrix @ self._importance / len(self._configs))[:, None])


def _in_order(tuned: Iterable[Times]) -> list[Times]:
    return sorted((times for times in tuned if times.winner), key=lambda times: times.key.id)


def _candidates(tuned: Sequence[Times], winners_only: bool) -> list[Known]:
    """The configs to model: those that win most often, and then those that come close most often."""
    wins, merit, configs = Counter(times.configs[0].id for times in tuned), defaultdict[str, float](float), {}
    for times in tuned:
        for config, share in zip(times.configs, times.shares(), strict=True):
            if share and (config.id in wins or not winners_only):
                configs[config.id] = config
                merit[config.id] += share**8
    return [configs[id] for id in sorted(configs, key=lambda id: (-wins[id], -merit[id], id))[:_MOST_CONFIGS]]


def _shares(tuned: Sequence[Times], columns: Mapping[str, int]) -> Floats:
    """Each config's share of each signature's best speed. The spare last column takes the configs that have none."""
    shares = np.full((len(tuned), len(columns) + 1), _UNTRIED_SHARE)
    for row, times in zip(shares, tuned, strict=True):
        row[[columns.get(config.id, -1) for config in times.configs]] = times.shares()
    return shares[:, :-1]


def _regressed(terms: Floats, values: Floats, importance: Floats) -> Floats:
    """Each config's coefficients. `terms` is by term, signature and config, and `values` by signature and config."""
    products, targets = np.einsum("jsc,ksc->cjk", terms, terms), np.einsum("jsc,sc->cj", terms, values)
    identity = np.eye(len(terms))
    shared = np.linalg.solve(np.tensordot(importance, products, 1) + 1e-3 * identity, importance @ targets)
    return np.linalg.solve(products + _SHRINKAGE * identity, (targets + _SHRINKAGE * shared)[..., None])[..., 0]

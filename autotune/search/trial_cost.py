"""Predicts what trying a config costs: whether the trial is lost to a failure, and how long it takes to compile."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from autotune.core.results import Trial
from autotune.search.domain import Points
from autotune.search.features import Described, Floats, Singles

# The prior of the log odds of working. They fall with each doubling of any number, since large configs run out of
# resources. The variances are of the level, of each number's slope, of a slope common to all, and of local exceptions.
_SLOPE, _LEVEL_VARIANCE, _SLOPE_VARIANCE, _COMMON_VARIANCE, _LOCAL_VARIANCE = 0.6, 9.0, 2.25, 0.25, 4.0
_SHARED_SLOPE = 6.0  # The fall in the log odds with each doubling of shared memory, once it seems to be a limit.
_NEWTON_STEPS = 8
_SHARED_NOISE, _COMPILE_NOISE = 0.02, 0.5  # Variances. Compile times are wall times, and some are cache hits.
_TIMING_S = 0.3  # Roughly what a trial takes besides compiling. Differences far below this do not matter.


class TrialCost:
    """Gaussian processes that are mostly linear in the logs of the parameters, as the logs of resources are.

    `works` and `trials` have an item for each of `tried`. A trial is None where only its time or failure is known.
    """

    def __init__(
        self,
        candidates: Described,
        tried: Described,
        works: NDArray[np.bool_],
        trials: Sequence[Trial | None],
        similarity: Callable[[Points, Points], Singles],
    ) -> None:
        self._works, self._trials, self._similarity = works, trials, similarity
        # Each array has rows for the tried points, and then for the candidates.
        self._tried, self._candidates = slice(len(works)), slice(len(works), None)
        self._points = np.concatenate([tried.points, candidates.points])
        self._logs = np.concatenate([tried.logs, candidates.logs])

    def chance_of_working(self) -> Floats:
        """Logistic regression, solved by Newton's method."""
        if self._works.all():
            return np.ones(len(self._points))[self._candidates]
        size, excess = self._logs.sum(axis=1), self._shared_excess()
        prior = -_SLOPE * size if excess is None else -_SHARED_SLOPE * excess
        covariance = self._covariance(_SLOPE_VARIANCE, _LOCAL_VARIANCE)
        covariance += _COMMON_VARIANCE * np.outer(size, size[self._tried])
        among, start = covariance[self._tried], prior[self._tried]
        odds = np.zeros(len(start))
        for _ in range(_NEWTON_STEPS):
            chance = _logistic(odds)
            noise = 1 / np.maximum(chance * (1 - chance), 1e-4)
            alpha = np.linalg.solve(among + np.diag(noise), odds - start + (self._works - chance) * noise)
            odds = start + among @ alpha
        return _logistic(prior + covariance @ alpha)[self._candidates]

    def seconds(self) -> Floats:
        """The predicted length of each candidate's trial, or 1 for all if no compile time is known."""
        seconds = np.array([trial and trial.compile_s for trial in self._trials], dtype=float)
        if np.isnan(seconds[self._works]).all():
            return np.ones(len(self._points))[self._candidates]
        # A failure that was stopped early is no reason to try configs like it.
        seconds = np.where(self._works, seconds, np.maximum(seconds, np.nanmedian(seconds[self._works])))
        logs = np.log2(seconds + _TIMING_S)
        predicted: Floats = np.clip(self._regress(logs, _COMPILE_NOISE), np.nanmin(logs), np.nanmax(logs))
        return np.exp2(predicted[self._candidates])

    def _shared_excess(self) -> Floats | None:
        """Each point's predicted doublings of shared memory beyond the limit, or None if no trial suggests a limit."""
        logs = np.log2(np.array([(trial and trial.shared_bytes) or None for trial in self._trials], dtype=float))
        errors = np.array([trial is not None and trial.status == "error" for trial in self._trials])
        fitted = logs[self._works & ~np.isnan(logs)]
        too_large = logs[errors & (logs > fitted.max(initial=0))]
        if not len(too_large):
            return None
        limit = (fitted.max() + too_large.min()) / 2 if len(fitted) else too_large.min() - 1
        excess: Floats = self._regress(logs, _SHARED_NOISE) - limit
        return excess

    def _regress(self, values: Floats, noise: float) -> Floats:
        """Predict a value for every point, from those of the tried points that are not NaN."""
        known = ~np.isnan(values)
        covariance, level = self._covariance(0.5, 0.5)[:, known], values[known].mean()
        among = covariance[self._tried][known] + noise * np.eye(known.sum())
        predicted: Floats = level + covariance @ np.linalg.solve(among, values[known] - level)
        return predicted

    def _covariance(self, slope_variance: float, local_variance: float) -> Floats:
        linear = self._logs @ (slope_variance * self._logs[self._tried].T)
        covariance: Floats = linear + (_LEVEL_VARIANCE + local_variance * self._local)
        return covariance

    @cached_property
    def _local(self) -> Singles:
        return self._similarity(self._points, self._points[self._tried])


def _logistic(odds: Floats) -> Floats:
    chance: Floats = 1 / (1 + np.exp(-np.clip(odds, -30, 30)))
    return chance

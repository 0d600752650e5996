"""How far apart two values of a parameter are. It goes by the values alone, and never by the parameter's name."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from autotune.fingerprint import Json

Floats = NDArray[np.float64]

# Before any trial, how much each kind of difference is expected to matter. Trials then adjust each.
_ORDER_WEIGHT, _POWER_WEIGHT, _EQUALITY_WEIGHT, _CHOICE_WEIGHT = 0.35, 0.1, 0.05, 0.2


class Features:
    """One parameter's terms: whether two values are equal, and for numbers, alone or in tuples, how far apart they
    are in order, and whether just one is a power of two."""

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
    """A value that is not a number, such as None for "no limit", comes after those that are."""
    rows = [value if isinstance(value, list) else [value] for value in values]
    columns = []
    for place in range(max(map(len, rows))):
        column = np.array(
            [row[place] if place < len(row) and type(row[place]) in (int, float) else np.nan for row in rows], float
        )
        if not np.isnan(column).all():
            columns.append(np.nan_to_num(column, nan=2 * np.nanmax(np.abs(column)) + 1))
    return columns

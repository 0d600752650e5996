"""What the models know about a config: how its values compare with others, and never what its parameters are called."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from autotune.core.fingerprint import Json
from autotune.search.domain import Points

Floats = NDArray[np.float64]
Singles = NDArray[np.float32]

# Before any trial, how much each kind of difference is expected to matter. Trials then adjust each.
_ORDER_WEIGHT, _POWER_WEIGHT, _EQUALITY_WEIGHT, _CHOICE_WEIGHT = 0.45, 0.1, 0.08, 0.2
_MOST_DOUBLINGS = 8  # A wider range is scaled down to this, so that it does not hide the other parameters.
_LARGE = 32  # Numbers that reach this are taken for sizes. Smaller ones are often counts, where 3 is as good as 4.


class Features:
    """One parameter's distance terms: equality, and for numbers also their order and being a power of two.

    `logs`, `off_centre` and `unaligned` have a row for each value, and a column for each number in a value.
    """

    def __init__(self, values: Sequence[Json]) -> None:
        self.count = len(values)
        self._coordinates: list[Floats] = []
        weights, logs, off_centre, unaligned = [], [], [], []
        for numbers in _numeric_columns(values):
            distinct, order = np.unique(numbers, return_inverse=True)
            logs.append(_centred_logs(numbers))
            if len(values) == 2:
                continue
            if len(distinct) > 1:
                self._coordinates.append(order / (len(distinct) - 1))
                weights.append(_ORDER_WEIGHT)
            if len(distinct) > 2:
                off_centre.append((2 * self._coordinates[-1] - 1) ** 2)
            if distinct[0] > 0 and 0 < (odd := np.log2(numbers) % 1 != 0).sum() < len(values):
                self._coordinates.append(odd.astype(float))
                weights.append(_POWER_WEIGHT)
                unaligned.append(odd * float(distinct[-1] >= _LARGE))
        self.weights = [*weights, _EQUALITY_WEIGHT if weights else _CHOICE_WEIGHT]
        self.logs, self.off_centre, self.unaligned = (
            np.reshape(columns, (len(columns), self.count)).T for columns in (logs, off_centre, unaligned)
        )

    def distances(self, first: NDArray[np.int64], second: NDArray[np.int64]) -> Floats:
        """For each term, the squared distance from each of `first` to each of `second`."""
        terms = [np.subtract.outer(axis[first], axis[second]) ** 2 for axis in self._coordinates]
        return np.stack([*terms, np.not_equal.outer(first, second).astype(float)])


class Described:
    """Some points, with a row of numbers for each. Columns of `points` beyond `features` are not described."""

    def __init__(self, features: Sequence[Features], points: Points) -> None:
        self.points = points
        pairs = list(zip(features, points.T, strict=False))
        # Base 2, and 0 in the middle of the range. A product or ratio of parameters is linear in these.
        self.logs = np.hstack([each.logs[at] for each, at in pairs])
        self.size = self.logs.sum(axis=1)  # The log of the product of all the numbers.
        # 0 for the middle value in sorted order, and 1 for the first and the last.
        self.off_centre = np.hstack([each.off_centre[at] for each, at in pairs])
        # How many sizes are not powers of two, of the parameters that have some that are.
        self.unaligned = np.hstack([each.unaligned[at] for each, at in pairs]).sum(axis=1)


def _centred_logs(numbers: Floats) -> Floats:
    logs = np.log2(numbers if numbers.min() > 0 else numbers - numbers.min() + 1)
    centred: Floats = (logs - (logs.min() + logs.max()) / 2) / max(1, np.ptp(logs) / _MOST_DOUBLINGS)
    return centred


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

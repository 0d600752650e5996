"""Many signatures as arrays, so that a new one can be compared with all of them at once."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from autotune.core.entry import UNLIKE, size_of
from autotune.core.fingerprint import Json

Floats = NDArray[np.float64]
Integers = NDArray[np.intp]
Signature = Mapping[str, Json]
_Place = tuple[str, int]  # A path, and a position in its list, or -1.

_LARGEST = 2.0**62


@dataclass(frozen=True)
class Points:
    """Signatures, one in each row. `kinds` numbers the values that are not sizes, such as dtypes and flags."""

    sizes: Floats
    kinds: Integers

    def __getitem__(self, rows: Integers) -> "Points":
        return Points(self.sizes[rows], self.kinds[rows])


class Signatures:
    """The signatures' `points`. What never varies is left out, and sizes that always agree share one column."""

    def __init__(self, signatures: Sequence[Signature]) -> None:
        flat = [_flat(signature) for signature in signatures]
        sizes: dict[bytes, list[_Place]] = {}
        kinds: dict[bytes, tuple[_Place, dict[Hashable, int]]] = {}
        self._usual: dict[_Place, float] = {}  # Stands for a size where a signature has none.
        for place in sorted({place for values in flat for place in values}):
            values = [each.get(place) for each in flat]
            column = np.array([_size(value) or np.nan for value in values])
            if len(np.unique(present := column[~np.isnan(column)])) > 1:
                self._usual[place] = float(np.median(present))
                sizes.setdefault(np.nan_to_num(column, nan=self._usual[place]).tobytes(), []).append(place)
            numbers: dict[Hashable, int] = {}
            numbered = np.array([numbers.setdefault(_kind(value), len(numbers)) for value in values], dtype=np.intp)
            if len(numbers) > 1:
                kinds.setdefault(numbered.tobytes(), (place, numbers))
        self._sizes, self._kinds = list(sizes.values()), list(kinds.values())
        self.points = Points(
            np.frombuffer(b"".join(sizes), np.float64).reshape(len(sizes), len(flat)).T,
            np.frombuffer(b"".join(kinds), np.intp).reshape(len(kinds), len(flat)).T,
        )
        self._logs = np.log2(self.points.sizes)

    def point(self, signature: Signature) -> Points:
        """A new signature, as one row. Where sizes that always agreed now differ, their median stands for them."""
        flat = _flat(signature)
        groups = (sorted(_size(flat.get(place)) or self._usual[place] for place in group) for group in self._sizes)
        sizes = [(group[len(group) // 2] * group[(len(group) - 1) // 2]) ** 0.5 for group in groups]
        kinds = [numbers.get(_kind(flat.get(place)), -1) for place, numbers in self._kinds]
        return Points(np.array([sizes], dtype=np.float64), np.array([kinds], dtype=np.intp))

    def distances(self, point: Points) -> Floats:
        """How far each signature is from a point. Each doubling of a size adds 1."""
        apart = np.abs(self._logs - np.log2(point.sizes)) @ np.array([len(group) for group in self._sizes], dtype=float)
        return np.asarray(apart + UNLIKE * (self.points.kinds != point.kinds).sum(axis=1))


def _flat(signature: Signature) -> dict[_Place, Json]:
    flat: dict[_Place, Json] = {}
    for path, value in signature.items():
        flat.update({(path, at): item for at, item in enumerate(value)} if type(value) is list else {(path, -1): value})
    return flat


def _size(value: Json) -> float | None:
    size = size_of(int(value) if type(value) is float and value.is_integer() else value)
    return size and float(min(size, _LARGEST))


def _kind(value: Json) -> Hashable:
    return None if _size(value) else repr(value)

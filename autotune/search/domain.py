"""The configs to search, as rows of small integers. A product of millions of configs is never enumerated."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from autotune.core.config import Config, config_id
from autotune.core.config_set import REJECTED, ConfigView
from autotune.core.fingerprint import Json

Encoded = Mapping[str, Json]
Point = tuple[int, ...]  # For each parameter, the position of its value.
Points = NDArray[np.int64]

ABSENT: Any = ...  # The value of a parameter that a config does not set.


class Domain:
    """The union of `parts`, which are Cartesian products of encoded values. A listed config is a product of size 1.

    `find` returns an encoded config if it is allowed. It is called at most once for a point, just before proposing it.
    `verdicts` are those of `ConfigView.verdicts`.
    """

    def __init__(
        self,
        parts: Sequence[Mapping[str, Sequence[Json]]],
        find: Callable[[Encoded], Config | None],
        verdicts: Sequence[bytearray | None] = (),
    ) -> None:
        self._find = find
        self._found: dict[Point, Config | None] = {}
        self.names = list(dict.fromkeys(name for part in parts for name in part))
        self.values: list[list[Json]] = [[] for _ in self.names]
        self._positions: list[dict[str, int]] = [{} for _ in self.names]
        coded = [[self._code(axis, part.get(name, [ABSENT])) for axis, name in enumerate(self.names)] for part in parts]
        sizes = [math.prod(map(len, part)) for part in coded]
        singles = [[codes[0] for codes in part] for part, size in zip(coded, sizes, strict=True) if size == 1]
        self._singles = np.array(singles, dtype=np.int64).reshape(len(singles), len(self.names))
        self._products = [list(map(np.array, part)) for part, size in zip(coded, sizes, strict=True) if size > 1]
        self._starts = np.cumsum([len(singles), *(size for size in sizes if size > 1)])
        self.size = int(self._starts[-1])
        self._verdicts = [
            None if known is None else self._arranged(known, part, codes)
            for part, codes, size, known in zip(parts, coded, sizes, verdicts, strict=False)
            if size > 1
        ]

    def at(self, indices: NDArray[np.int64]) -> Points:
        """The points with these numbers, from 0 to `size`."""
        points = np.empty((len(indices), len(self.names)), dtype=np.int64)
        parts = np.searchsorted(self._starts, indices, side="right")
        points[parts == 0] = self._singles[indices[parts == 0]]
        for number, axes in enumerate(self._products):
            inside = parts == number + 1
            digits = np.unravel_index(indices[inside] - self._starts[number], [len(axis) for axis in axes])
            points[inside] = np.stack([axis[digit] for axis, digit in zip(axes, digits, strict=True)], axis=1)
        return points

    def shuffled(self, rng: np.random.Generator) -> Iterator[Point]:
        """The points in random order, less those that a filter has already rejected."""
        order = rng.permutation(self.size)
        for start in range(0, self.size, 1024):
            indices = order[start : start + 1024]
            parts, keep = np.searchsorted(self._starts, indices, side="right"), np.ones(len(indices), dtype=bool)
            for number, verdicts in enumerate(self._verdicts):
                if verdicts is not None:
                    inside = parts == number + 1
                    keep[inside] = verdicts.flat[indices[inside] - self._starts[number]] != REJECTED
            yield from map(tuple, self.at(indices[keep]).tolist())

    def config(self, point: Point) -> Config | None:
        if point not in self._found:
            pairs = zip(self.names, self.values, point, strict=True)
            self._found[point] = self._find({name: axis[at] for name, axis, at in pairs if axis[at] is not ABSENT})
        return self._found[point]

    def is_forbidden(self, point: Point) -> bool:
        """Whether a point is already known not to be allowed."""
        return point in self._found and self._found[point] is None

    def point(self, encoded: Encoded) -> Point | None:
        """The point of an encoded config, or None if the config has a parameter or a value outside this domain."""
        values = (repr(encoded.get(name, ABSENT)) for name in self.names)
        codes = [known.get(value, -1) for value, known in zip(values, self._positions, strict=True)]
        return tuple(codes) if -1 not in codes and encoded.keys() <= {*self.names} else None

    def _arranged(self, verdicts: bytearray, part: Mapping[str, object], coded: list[list[int]]) -> NDArray[np.uint8]:
        """A view of a part's verdicts in which the parameters come in the order of `names`, as `at` numbers them."""
        axes = [self.names.index(name) for name in part]
        shaped = np.frombuffer(verdicts, np.uint8).reshape([len(coded[at]) for at in axes])
        return shaped.transpose(np.argsort(axes)).squeeze()

    def _code(self, axis: int, values: Iterable[Json]) -> list[int]:
        positions, codes = self._positions[axis], {}
        for value in values:
            if (text := repr(value)) not in positions:
                positions[text] = len(positions)
                self.values[axis].append(value)
            codes[positions[text]] = True
        return list(codes)


def domain_of(allowed: ConfigView) -> Domain:
    return Domain(allowed.parts(), lambda encoded: allowed.find(encoded, config_id(encoded)), allowed.verdicts())


def in_random_order(domain: Domain, seed: int) -> Iterator[Config]:
    """Each allowed config once, in random order, even if several parts of the space contain it."""
    seen = set()
    for point in domain.shuffled(np.random.default_rng(seed)):
        if point not in seen and (config := domain.config(point)) is not None:
            seen.add(point)
            yield config

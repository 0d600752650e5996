"""A grid function as a table, since the function itself may refer to a whole model."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from autotune.core.fingerprint import Json, encode

_MOST_POINTS = 50_000
Row = tuple[dict[str, Json], list[int]]  # The tuned values that the function read, and the grid that it gave.


class _Watched(dict[str, Any]):
    def __init__(self, values: Mapping[str, Any]) -> None:
        super().__init__(values)
        self.read: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        self.read.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401


def tabulate(
    grid: Callable[..., Any],
    products: Iterable[Mapping[str, Sequence[Any]]],
    meta_for: Callable[..., Any],
    computed: set[str],
) -> list[Row]:
    """The grid of each config in some products of values. `computed` are the names that heuristics fill in."""
    rows: dict[str, Row] = {}
    for axes in products:
        varied: list[str] = []
        while True:  # Only the parameters that the function turns out to read are varied.
            read: set[str] = set()
            points = itertools.product(*(axis if name in varied else axis[:1] for name, axis in axes.items()))
            for point in itertools.islice(points, _MOST_POINTS):
                with contextlib.suppress(Exception):  # Such a config could not have been launched.
                    sizes = list(map(int, grid(meta := _Watched(meta_for(dict(zip(axes, point, strict=True)))))))
                    names = sorted(meta.read & {*axes, *computed})
                    values = {name: encode(meta[name]) for name in names}
                    rows[repr(values)] = values, sizes
                    read.update(names)
            wanted = list(axes) if read & computed or not rows else [name for name in axes if name in {*read, *varied}]
            if wanted == varied:
                break
            varied = wanted
    return list(rows.values())


@dataclass(eq=False)
class TabulatedGrid:
    rows: Sequence[Row]
    recorded_as: Json = None  # What stood for the function in the signature, if anything did.

    def __call__(self, meta: Mapping[str, Any]) -> tuple[int, ...]:
        for values, sizes in self.rows:
            if all(name in meta and encode(meta[name]) == value for name, value in values.items()):
                return tuple(sizes)
        raise LookupError("the recording has no grid for this config, which is newer; record again")

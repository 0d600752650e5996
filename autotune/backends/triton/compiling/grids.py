"""A grid function cannot be put in a graph, so its value for every config is."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from autotune.backends.triton.compiling.tracers import Tracer
from autotune.signature import hashable

Heuristics = Sequence[tuple[str, Callable[[Any], Any]]]


@dataclass
class GridTable:
    """By the tuned parameters that the function read, then by their values. Most configs share a row."""

    rows: dict[tuple[str, ...], dict[Hashable, Sequence[Any]]] = field(default_factory=dict)

    def find(self, meta: Mapping[str, Any]) -> Sequence[Any] | None:
        for names, grids in self.rows.items():
            if (grid := grids.get(_key(names, meta))) is not None:
                return grid
        return None

    def add(self, names: tuple[str, ...], meta: Mapping[str, Any], grid: Sequence[Any]) -> None:
        self.rows.setdefault(names, {})[_key(names, meta)] = grid


def tabulate(
    tracer: Tracer,
    arguments: Mapping[str, Any],
    configs: Iterable[Mapping[str, Any]],
    heuristics: Heuristics,
    record: Callable[[Any], Any],
) -> GridTable:
    """`record` is given each traced dimension, and says what the table keeps for it."""
    table, grid, parameters = GridTable(), tracer.variable.grid, tracer.variable.kernel.arg_names
    configs = [{name: value for name, value in config.items() if name in parameters} for config in configs]
    tuned = {name for config in configs for name in config}
    for config in configs:
        meta = {**arguments, **config}
        if table.find(meta) is None:
            dimensions, read = tracer.items(tracer.call(_evaluate, grid, meta, list(heuristics)))
            names = tuple(sorted(tuned.intersection(tracer.example(read))))
            if replaced := [name for name, _ in heuristics if name in names]:  # The table would not be asked for it.
                tracer.refuse(f"The grid depends on {replaced[0]}, which both a config and a heuristic set.")
            table.add(names, meta, [record(dimension) for dimension in tracer.items(dimensions)])
    return table


def _key(names: Iterable[str], meta: Mapping[str, Any]) -> Hashable:
    return tuple([value if type(value) is int else hashable(value) for value in map(meta.get, names)])


# What follows is traced.


def _evaluate(grid: Any, values: dict[str, Any], heuristics: Heuristics) -> tuple[Any, list[str]]:
    read: list[str] = []
    return grid(_Meta(values, heuristics, read)) if callable(grid) else grid, read


class _Meta(Mapping[str, Any]):
    """Notes what is read. A heuristic runs only if its value is wanted, since it may need real tensors."""

    def __init__(self, given: dict[str, Any], heuristics: Heuristics, read: list[str]) -> None:
        self._given, self._heuristics, self._read = given, heuristics, read

    def __getitem__(self, name: str) -> Any:
        for position in reversed(range(len(self._heuristics))):
            computed, heuristic = self._heuristics[position]
            if computed == name:
                return heuristic(_Meta(self._given, self._heuristics[:position], self._read))
        self._read.append(name)
        return self._given[name]

    def __iter__(self) -> Iterator[str]:
        return iter({**self._given, **dict(self._heuristics)})

    def __len__(self) -> int:
        return len(list(self.__iter__()))

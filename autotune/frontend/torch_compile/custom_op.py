"""`autotune::launch`, the graph node that calls a tuned kernel when the graph runs, and the table of its grids."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from autotune.backends.triton.ir_access import access_of
from autotune.core.fingerprint import digest, encode
from autotune.core.signature import hashable
from autotune.frontend.torch_compile.tracers import Tracer


class Operand(NamedTuple):
    """A placeholder for one of the operator's tensors or sizes, or for a descriptor of such a tensor."""

    group: int
    position: int
    block_shape: Sequence[int] | None = None


WRITTEN, READ, SIZES = range(3)


@dataclass(frozen=True, eq=False)
class LaunchSite:
    """One launch in a graph. Each argument and grid dimension is a constant or an `Operand`."""

    kernel: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    grids: GridTable
    read_only: frozenset[str]  # The arguments that the graph assumes are not written.
    _checked: set[Any] = field(default_factory=set)

    def launch(self, *operands: Sequence[Any]) -> None:
        def grid(meta: Mapping[str, Any]) -> tuple[int, ...]:
            if (dimensions := self.grids.find(meta)) is None:
                raise RuntimeError("pruning made up this config after torch.compile traced the grid; declare it")
            return tuple([_fill(dimension, operands) for dimension in dimensions])

        args = [_fill(value, operands) for value in self.args]
        binary = self.kernel[grid](*args, **{name: _fill(value, operands) for name, value in self.kwargs.items()})
        if binary not in self._checked:
            self._check_writes(binary)

    def _check_writes(self, binary: Any) -> None:
        if binary is not None and (surprises := sorted(self.read_only.intersection(access_of(binary).writes or ()))):
            raise RuntimeError(
                f"{self.kernel.base_fn.__name__} wrote to {', '.join(surprises)}, which it only read when "
                f"torch.compile traced it. Name it in the decorator's restore_value."
            )
        self._checked.add(binary)


_sites: dict[str, LaunchSite] = {}


def register(site: LaunchSite) -> str:
    """Return the graph's name for a launch. It is the same in every process, so that Inductor's cache can hit."""
    content = encode([site.args, list(site.kwargs.items())]), site.grids, sorted(site.read_only)
    name = f"{site.kernel.base_fn.__name__}#{digest(repr(content))}"
    while _sites.setdefault(name, site).kernel is not site.kernel:  # Another kernel has the same name.
        name += "+"
    return name


def _fill(value: Any, operands: Sequence[Sequence[Any]]) -> Any:
    if type(value) is not Operand:
        return value
    operand = operands[value.group][value.position]
    return operand if value.block_shape is None else TensorDescriptor.from_tensor(operand, list(value.block_shape))


def _launch(site: str, *operands: Sequence[Any]) -> None:
    if site not in _sites:
        raise RuntimeError(f"this graph was traced in another process, and its launch of {site} is not known here")
    _sites[site].launch(*operands)


# Not `custom_op`, which is slower, and tells autograd of writes that a Triton launch does not.
_library = torch.library.Library("autotune", "DEF")
_library.define("launch(str site, Tensor(a!)[] written, Tensor[] read, SymInt[] sizes) -> ()")
_library.impl("launch", _launch, "CompositeExplicitAutograd")
torch.library.register_fake("autotune::launch", lambda *operands: None, lib=_library)
launch = torch.ops.autotune.launch.default


Heuristics = Sequence[tuple[str, Callable[[Any], Any]]]


@dataclass
class GridTable:
    """Traced grids, by the tuned parameters that the grid function read and then by their values."""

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
    """Trace the grid function for each config that needs it. `record` converts each traced dimension for the table."""
    table, grid, parameters = GridTable(), tracer.variable.grid, tracer.variable.kernel.arg_names
    configs = [{name: value for name, value in config.items() if name in parameters} for config in configs]
    tuned = {name for config in configs for name in config}
    for config in configs:
        meta = {**arguments, **config}
        if table.find(meta) is None:
            dimensions, read = tracer.items(tracer.call(_evaluate, grid, meta, list(heuristics)))
            names = tuple(sorted(tuned.intersection(tracer.example(read))))
            if replaced := [name for name, _ in heuristics if name in names]:  # The table would get the wrong value.
                tracer.refuse(f"The grid depends on {replaced[0]}, which both a config and a heuristic set.")
            table.add(names, meta, [record(dimension) for dimension in tracer.items(dimensions)])
    return table


def _key(names: Iterable[str], meta: Mapping[str, Any]) -> Hashable:
    return tuple([value if type(value) is int else hashable(value) for value in map(meta.get, names)])


# torch traces the code below.


def _evaluate(grid: Any, values: dict[str, Any], heuristics: Heuristics) -> tuple[Any, list[str]]:
    read: list[str] = []
    return grid(_Meta(values, heuristics, read)) if callable(grid) else grid, read


class _Meta(Mapping[str, Any]):
    """A grid function's argument, which records the names read. Heuristics may need real tensors, so run on demand."""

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

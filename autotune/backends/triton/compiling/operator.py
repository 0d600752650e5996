"""`autotune::launch`: the graph node that calls a tuned kernel, as eager code would, when the graph runs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from autotune.backends.triton.access import access_of
from autotune.backends.triton.compiling.grids import GridTable
from autotune.fingerprint import digest, encode


class Operand(NamedTuple):
    """Stands for one of the operator's tensors or sizes, or for a descriptor of such a tensor."""

    group: int
    position: int
    block_shape: Sequence[int] | None = None


WRITTEN, READ, SIZES = range(3)


@dataclass(frozen=True, eq=False)
class Site:
    """One launch in a graph. Each argument and grid dimension is a constant or an `Operand`."""

    kernel: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    grids: GridTable
    read_only: frozenset[str]  # What the graph counts on being left as it was.
    _vetted: set[Any] = field(default_factory=set)

    def launch(self, *operands: Sequence[Any]) -> None:
        def grid(meta: Mapping[str, Any]) -> tuple[int, ...]:
            if (dimensions := self.grids.find(meta)) is None:
                raise RuntimeError("pruning made up this config after torch.compile traced the grid; declare it")
            return tuple([_fill(dimension, operands) for dimension in dimensions])

        args = [_fill(value, operands) for value in self.args]
        binary = self.kernel[grid](*args, **{name: _fill(value, operands) for name, value in self.kwargs.items()})
        if binary not in self._vetted:
            self._vet(binary)

    def _vet(self, binary: Any) -> None:
        if binary is not None and (surprises := sorted(self.read_only.intersection(access_of(binary).writes or ()))):
            raise RuntimeError(
                f"{self.kernel.base_fn.__name__} wrote to {', '.join(surprises)}, which it only read when "
                f"torch.compile traced it. Name it in the decorator's restore_value."
            )
        self._vetted.add(binary)


_sites: dict[str, Site] = {}


def register(site: Site) -> str:
    """The name that the graph holds. It is the same in every process, so that Inductor's cache can hit."""
    content = encode([site.args, list(site.kwargs.items())]), site.grids, sorted(site.read_only)
    name = f"{site.kernel.base_fn.__name__}#{digest(repr(content))}"
    while _sites.setdefault(name, site).kernel is not site.kernel:  # A namesake.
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

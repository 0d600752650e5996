"""What can be told of the values that torch traces with, and concrete stand-ins for them."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Collection, Mapping
from typing import Any, NoReturn

import torch

from autotune.call import is_descriptor

_GUESSED_SIZE = 1024  # For one that depends on data.


class _Sample(torch.Tensor):
    """A meta tensor that tells a pruning function where the real one will be."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    place: torch.device
    device = property(lambda self: self.place)
    is_cuda = property(lambda self: self.place.type == "cuda")


class _Unaddressed(_Sample):
    def data_ptr(self) -> NoReturn:
        raise RuntimeError("a traced tensor has no address")


def without_address(sample: Any) -> Any:
    """A sample's own address is 0, for the compiler to see it as aligned."""
    if not isinstance(sample, _Sample):
        return sample
    unaddressed = sample.as_subclass(_Unaddressed)
    unaddressed.place = sample.place
    return unaddressed


def is_symbolic(value: Any) -> bool:
    tensor = value.base if is_descriptor(value) else value
    sizes = (*tensor.shape, *tensor.stride()) if isinstance(tensor, torch.Tensor) else (value,)
    return any(isinstance(size, torch.SymInt) for size in sizes)


def aliases_of(names: Collection[str], arguments: Mapping[str, Any]) -> set[str]:
    """The arguments that torch knows to share a base with another, which is one of `names`.

    Not all that share memory: torch would give the rest copies of their own, and write one back over another.
    """
    values = {name: value.base if is_descriptor(value) else value for name, value in arguments.items()}
    tensors = {name: value for name, value in values.items() if isinstance(value, torch.Tensor)}
    bases = {name: tensor if tensor._base is None else tensor._base for name, tensor in tensors.items()}
    return {other for name, other in itertools.permutations(bases, 2) if name in names and bases[name] is bases[other]}


def sample_of(value: Any) -> Any:
    """As in the call that is being traced, with no data. Reading it adds no guard to the graph."""
    if isinstance(value, torch.SymInt):
        return _GUESSED_SIZE if value.node.hint is None else int(value.node.hint)
    if isinstance(value, torch.Tensor):
        shape, strides = [sample_of(size) for size in value.shape], [sample_of(step) for step in value.stride()]
        sample = torch.empty_strided(shape, strides, dtype=value.dtype, device="meta").as_subclass(_Sample)
        sample.place = value.device
        return sample
    if is_descriptor(value):
        value, base = copy.copy(value), sample_of(value.base)
        value.base, value.shape, value.strides = base, base.shape, base.stride()
    return value

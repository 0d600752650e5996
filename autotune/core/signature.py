"""Signatures, which decide which calls share a winner."""

import dataclasses
import enum
import numbers
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from autotune.base.cycles import Visits
from autotune.core.call import Call
from autotune.core.codegen import SCALARS, CodeBuilder, Slot
from autotune.core.fingerprint import Json, encode
from autotune.core.options import Bucket
from autotune.core.toolchains import is_device_function
from profiler.tensors import wraps_tensor

_ARRAYS = (torch.Tensor, np.ndarray)
_PLAIN = frozenset({*SCALARS, bool})
_SIMPLE = _PLAIN | {torch.Tensor}


class _Counts(enum.IntEnum):
    """How much of an argument counts towards the signature. Each level includes the levels before it."""

    DTYPES = enum.auto()
    SHAPES = enum.auto()
    SIZES = enum.auto()  # Integers, booleans and strings.
    VALUES = enum.auto()


@dataclass(frozen=True)
class KeyBuilder:
    """Builds a call's cache signature, and the finer dispatch key that adds what `where` and pruning depend on."""

    key: Collection[str] | None
    buckets: Mapping[str, Bucket]
    prunes: bool
    watches: Callable[[str], bool]
    unspecialised: Collection[str] = ()
    has_choice: bool = True  # False if every call gets the same config, with no trial.

    def signature(self, call: Call) -> dict[str, Json]:
        # With the key left out every shape counts, which would undo a bucket on the size that gives the shape.
        sizes = {call.named[name]: self.buckets[name] for name in self._bucketed_sizes(call)}
        signature = {}
        for name, value in call.named.items():
            from_factory = call.factory is not None and name in call.factory.named
            for path, fact in _facts(name, value, _Counts.VALUES if from_factory else self._counts(name)):
                if name in self.buckets and not path.endswith(".dtype"):
                    fact = self.buckets[name](fact)
                elif sizes and path.endswith(".shape"):
                    fact = [sizes[size](size) if size in sizes else size for size in fact]
                signature[path] = encode(fact)
        return signature

    def dispatch_key(self, call: Call, signature: Mapping[str, Json]) -> Hashable:
        if not self.has_choice:
            return None
        named = call.named.items()
        watched = [_layout_of(value) for name, value in named if self.watches(name)]
        unbucketed = [_summary(value, _Counts.VALUES) for name, value in named if self.prunes and name in self.buckets]
        return repr(signature), *watched, *unbucketed

    def depends_on_size_of(self, name: str, *, is_tensor: bool) -> bool:
        """Whether the value of this integer, or the shape of this tensor, can change the config."""
        counts = self._counts(name) >= (_Counts.SHAPES if is_tensor else _Counts.SIZES)
        return self.has_choice and (counts or self.watches(name))

    def guards(self, slots: Sequence[Slot], code: CodeBuilder) -> Iterator[str]:
        """Expressions that are equal for two calls only if their dispatch keys are equal."""
        for name, variable, value in slots if self.has_choice else ():
            counts = self._counts(name)
            if self.watches(name):
                yield variable if isinstance(value, SCALARS) else f"{code.constant(_layout_of)}({variable})"
            elif isinstance(value, _ARRAYS):
                yield f"{variable}.dtype"
                if counts >= _Counts.SHAPES:
                    yield self._shape_guard(name, variable, slots, code)
            elif not isinstance(value, SCALARS):
                yield f"{code.constant(_summary)}({variable}, {code.constant(counts)})"
            elif value is None or not any(_facts(name, value, counts)):
                continue
            elif name in self.buckets and not self.prunes and type(value) is int:
                yield f"{code.constant(self.buckets[name])}({variable})"
            else:
                yield variable

    def _shape_guard(self, name: str, variable: str, slots: Sequence[Slot], code: CodeBuilder) -> str:
        """The guard for a tensor's shape: the exact shape, which is quickest, until many shapes have been seen."""
        if code.varied and not self.prunes:
            if name in self.buckets:
                return f"{code.constant(self.buckets[name])}({variable}.shape)"
            sizes = [slot for slot in slots if slot.name in self.buckets and type(slot.value) is int]
            if sizes and self.key is None:  # A dimension that equals a bucketed size is covered by that size's guard.
                marked = "".join(f"{slot.name!r} if size == {slot.variable} else " for slot in reversed(sizes))
                return f"tuple([{marked}size for size in {variable}.shape])"
        return f"{variable}.shape"

    def _counts(self, name: str) -> _Counts:
        if name in self.buckets or name in (self.key or ()):
            return _Counts.VALUES
        if self.key is not None:
            return _Counts.DTYPES
        return _Counts.SHAPES if name in self.unspecialised else _Counts.SIZES

    def _bucketed_sizes(self, call: Call) -> list[str]:
        return [name for name in self.buckets if self.key is None and type(call.named.get(name)) is int]


def _facts(path: str, value: Any, counts: _Counts, visits: Visits | None = None) -> Iterator[tuple[str, Any]]:
    """The named values that an argument adds to the signature."""
    if value is None or isinstance(value, (numbers.Number, str, enum.Enum, np.generic)):
        is_size = isinstance(value, (numbers.Integral, str, enum.Enum, np.bool_))
        if counts >= (_Counts.SIZES if is_size else _Counts.VALUES):
            yield path, value.item() if isinstance(value, np.generic) else value
    elif isinstance(value, (torch.dtype, np.dtype)) or type(value).__name__ == "dtype":
        yield f"{path}.dtype", _dtype_name(value)
    elif (dtype := _dtype_of(value)) is not None:
        yield f"{path}.dtype", _dtype_name(dtype)
        if counts >= _Counts.SHAPES and hasattr(value, "shape"):
            yield f"{path}.shape", tuple(value.shape)
    elif isinstance(value, tuple) and all(isinstance(item, numbers.Integral) for item in value):
        if counts >= _Counts.SIZES:
            yield path, tuple(value)
    elif isinstance(value, (tuple, list, Mapping)):
        # A list or dict that nobody named in the key is data, and may be a log that every call adds to.
        inner = _Counts.SHAPES if counts is _Counts.SIZES and not isinstance(value, tuple) else counts
        visits = visits or Visits()
        if not (name := visits.enter(value)):
            for label, item in value.items() if isinstance(value, Mapping) else enumerate(value):
                yield from _facts(f"{path}.{label}", item, inner, visits)
            visits.leave(value)
        elif counts is _Counts.VALUES:
            yield path, name
    elif counts < _Counts.VALUES and dataclasses.is_dataclass(value):
        yield from _facts(path, tuple(_each_array(value)) or None, min(counts, _Counts.SHAPES))
    elif counts is _Counts.VALUES or is_device_function(value):  # A helper that is passed in is the kernel's code.
        yield path, value


def _each_array(value: Any) -> Iterator[Any]:
    """The tensors and arrays in a dataclass. Those in a container that it holds twice count twice, as stored."""
    visits, pending = Visits(), [(value, False)]
    while pending:
        value, is_done = pending.pop()
        if is_done:
            visits.leave(value)
        elif isinstance(value, _ARRAYS) or wraps_tensor(value):
            yield value if isinstance(value, _ARRAYS) else value.base
        elif (items := _items_in(value)) and not visits.enter(value):
            pending += [(value, True), *((item, False) for item in reversed(items))]


def _items_in(value: Any) -> list[Any]:
    if isinstance(value, (tuple, list, Mapping)):
        return list(value.values() if isinstance(value, Mapping) else value)
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(type(value)) else ()
    return [getattr(value, field.name, None) for field in fields]


def _dtype_of(value: Any) -> Any:
    """The dtype of a tensor, an array or a tensor descriptor."""
    if isinstance(value, type) or not (hasattr(value, "shape") or hasattr(value, "data_ptr")):
        return None
    return value.dtype if hasattr(value, "dtype") else getattr(getattr(value, "base", None), "dtype", None)


def _dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def _summary(value: Any, counts: _Counts) -> object:
    if counts is _Counts.DTYPES and hasattr(value, "block_shape"):
        return value.base.dtype  # Descriptors are common, and this is quick.
    if type(value) is tuple and _SIMPLE.issuperset(kinds := tuple(map(type, value))):  # So are flat tuples.
        if counts is _Counts.DTYPES:
            return kinds, *[item.dtype for item in value if type(item) is torch.Tensor]
        if counts is _Counts.VALUES or float not in kinds:
            return kinds, *[(item.dtype, item.shape) if type(item) is torch.Tensor else item for item in value]
    return tuple((path, type(fact), hashable(fact)) for path, fact in _facts("", value, counts))


def _layout_of(value: Any) -> object:
    """Everything that a filter can learn about an argument without reading its data."""
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        return value.dtype, value.shape, value.stride(), value.storage_offset() * value.element_size() % 16
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.strides
    return _summary(value, _Counts.VALUES)


def hashable(value: Any, visits: Visits | None = None) -> object:
    """A hashable stand-in for a value: containers by content, tensors by identity, other objects by fingerprint."""
    if isinstance(value, _ARRAYS):
        return "array", id(value)
    if type(value) is tuple and _PLAIN.issuperset(kinds := tuple(map(type, value))):  # Common, and this is quick.
        return tuple(zip(kinds, value, strict=True))
    if isinstance(value, (tuple, list, Mapping)):
        visits = visits or Visits()
        if name := visits.enter(value):
            return name
        items = value.items() if isinstance(value, Mapping) else value
        content = tuple([(type(item), hashable(item, visits)) for item in items])
        visits.leave(value)
        return content
    if not isinstance(value, Hashable):
        return str(encode(value))
    try:
        hash(value)
    except (TypeError, RecursionError):  # A frozen dataclass hashes its fields, which may be lists or lead back to it.
        return id(value), str(encode(value))
    # A settings object may be changed between calls, and keep its hash.
    settings = getattr(value, "__dict__", None) if not callable(value) and not isinstance(value, enum.Enum) else None
    return (value, *[item for item in settings.values() if isinstance(item, SCALARS)]) if settings else value

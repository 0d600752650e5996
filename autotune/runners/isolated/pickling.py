"""Extends cloudpickle to carry kernels and their arguments to a worker."""

import enum
import functools
import importlib
import io
import pickle
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

import cloudpickle
import torch

from autotune.base import forks
from autotune.base.import_hooks import find_attribute
from autotune.core import toolchains
from autotune.core.config import Config
from autotune.core.toolchains import Reduction
from autotune.runners.isolated.pickle_code import Functions, Variable, reduce_cell, unpacking
from autotune.runners.isolated.tensor_transfer import Arrays, Copies, Reference, Span

_LRU_CACHE = type(functools.lru_cache(int))


class WorkerPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A stream of pickles, in which each object is sent once and is only referred to afterwards.

    The memory of tensors and arrays is sent separately. Unless `trusts_imports`, the user's modules go by value.
    """

    def __init__(self, *, trusts_imports: bool) -> None:
        super().__init__(buffer := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
        self._buffer, self._trusts_imports = buffer, trusts_imports
        self._arrays, self._toolchains = Arrays(), toolchains.loaded()
        self._functions = Functions(trusts_imports=trusts_imports)
        self._variable: Variable | None = None

    def pack(self, value: object) -> tuple[bytes, dict[Span, Any]]:
        """Return the pickle of a value, and the memory that must be sent with it."""
        self._buffer.seek(0)
        self._buffer.truncate()
        self.dump(value)
        return self._buffer.getvalue(), self._arrays.take_unsent()

    def globals_of(self, fn: types.FunctionType, names: Iterable[str]) -> object:
        return self._functions.variables(fn, names)

    def persistent_id(self, value: object) -> tuple[str, int, int] | None:
        return (value.device, value.start, value.stop) if type(value) is Reference else None

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is Variable:
            self._variable = value
        elif kind is types.FunctionType:
            if not self._is_importable(value):
                return self._functions.reduce_function(value)
        elif kind is types.CellType:
            return reduce_cell(value)
        elif issubclass(kind, types.ModuleType):
            if self._functions.goes_by_value(value.__name__):
                return self._functions.reduce_module(value)
            return importlib.import_module, (value.__name__,)
        elif issubclass(kind, type):
            by_value = self._functions.goes_by_value(str(value.__module__))
            return reduce_class(value, super().reducer_override) if by_value else super().reducer_override(value)
        elif kind is functools.cached_property:  # Before Python 3.12 it holds a lock.
            return kind, (value.func,), {"attrname": value.attrname}
        elif kind is Config:  # The id is sent too, since the hook's fingerprint may differ in the worker.
            return Config, (dict(value), value.pre_hook), {"id": value.id, "encoded": value.encoded}
        elif kind is _LRU_CACHE and not self._is_importable(value):
            return _cache_again, (value.__wrapped__, value.cache_parameters())
        elif reduce_kernel := getattr(kind, "__reduce_for_worker__", None):
            return reduce_kernel(value)
        else:
            return self._arrays.reduce(value) or self._reduce_compiled(value) or NotImplemented
        return NotImplemented

    @property
    def proxied_modules(self) -> frozenset[str]:
        return frozenset(filter(self._functions.goes_by_value, list(sys.modules))) - {"__main__"}

    def failed_variable(self) -> str | None:
        """After `pack` has raised: the name of the global variable that could not be pickled, if any."""
        if self._variable is None:
            return None
        try:
            WorkerPickler(trusts_imports=self._trusts_imports).pack(self._variable.value)
        except Exception:
            return self._variable.name
        return None

    def _is_importable(self, value: Any) -> bool:
        """Whether the worker should import this value by name."""
        module = getattr(value, "__module__", None) or "__main__"
        found = find_attribute(sys.modules.get(module), getattr(value, "__qualname__", value.__name__))
        return found is value and not self._functions.goes_by_value(module)

    def _reduce_compiled(self, value: Any) -> Reduction | None:
        return next(filter(None, (toolchain.reduce(value, self) for toolchain in self._toolchains)), None)


class WorkerUnpickler(pickle.Unpickler):
    def __init__(self) -> None:
        super().__init__(buffer := io.BytesIO())
        self._buffer, self.copies = buffer, Copies()

    def unpack(self, pickled: bytes) -> Any:
        self._buffer.seek(0)
        self._buffer.truncate()
        self._buffer.write(pickled)
        self._buffer.seek(0)
        unpacking.is_under_way = True
        try:
            return self.load()
        finally:
            unpacking.is_under_way = False

    def persistent_load(self, span: tuple[str, int, int]) -> torch.UntypedStorage:
        return self.copies.storage(Span(*span))


def _cache_again(fn: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(fn)


_registry_lock = forks.lock()


def reduce_class(cls: type, cloudpickles_reducer: Callable[[type], Any]) -> Any:
    module = sys.modules.get(cls.__module__)
    with _registry_lock:  # The registry is global, so the module is registered only for this call.
        registers = module is not None and cls.__module__ not in cloudpickle.list_registry_pickle_by_value()
        if registers:
            cloudpickle.register_pickle_by_value(module)
        try:
            reduction = cloudpickles_reducer(cls)
        finally:
            if registers:
                cloudpickle.unregister_pickle_by_value(module)
    if not issubclass(cls, enum.Enum):
        return reduction
    # cloudpickle makes an enum's members without calling its `__init__`.
    make, arguments, state, _, _, set_state = reduction
    members = {m.name: {name: item for name, item in vars(m).items() if not name.endswith("_")} for m in cls}
    return make, arguments, (set_state, state, members), None, None, _fill_enum


def _fill_enum(cls: Any, parts: tuple[Any, Any, dict[str, dict[str, Any]]]) -> None:
    set_state, state, members = parts
    set_state(cls, state)
    for name, attributes in members.items():
        vars(cls[name]).update(attributes)

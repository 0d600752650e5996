"""What cloudpickle needs to be taught, to carry kernels and their arguments to a worker."""

from __future__ import annotations

import enum
import functools
import importlib
import io
import pickle
import sys
import threading
import types
from typing import Any

import cloudpickle
import numpy as np
import torch

from autotune.backends.factory import TunedCallable, TunedFactory
from autotune.call import Call
from autotune.config import Config
from autotune.decorator import wrap
from autotune.isolation.borrowing import unpacking
from autotune.isolation.functions import Functions, Reduction, Variable, find, reduce_cell
from autotune.isolation.memory import Copies, Span
from autotune.kernel import TunedKernel

_LRU_CACHE = type(functools.lru_cache(int))
_registry_lock = threading.Lock()


class Packer(cloudpickle.Pickler):  # type: ignore[misc]
    """A stream of pickles, in which an object that was sent once is only referred to afterwards.

    The memory of tensors and arrays stays out of it. Unless it `trusts_imports`, the user's modules go by value.
    """

    def __init__(self, *, trusts_imports: bool) -> None:
        super().__init__(buffer := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
        self._buffer, self._trusts_imports = buffer, trusts_imports
        self._owners: dict[Span, Any] = {}
        self._sent: set[Span] = set()
        self.functions = Functions(trusts_imports=trusts_imports)
        self._variable: Variable | None = None

    def pack(self, value: object) -> tuple[bytes, dict[Span, Any]]:
        """A pickle, and the memory that has to go with it."""
        self._buffer.seek(0)
        self._buffer.truncate()
        self.dump(value)
        owners, self._owners = {span: o for span, o in self._owners.items() if span not in self._sent}, {}
        self._sent.update(owners)
        return self._buffer.getvalue(), owners

    def persistent_id(self, value: object) -> tuple[str, int, int] | None:
        return (value.device, value.start, value.stop) if type(value) is _Reference else None

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is Variable:
            self._variable = value
        elif kind is types.FunctionType:
            if not self._is_importable(value):
                return self.functions.reduce_function(value)
        elif kind is types.CellType:
            return reduce_cell(value)
        elif issubclass(kind, types.ModuleType):
            if self.functions.goes_by_value(value.__name__):
                return self.functions.reduce_module(value)
            return importlib.import_module, (value.__name__,)
        elif issubclass(kind, type):
            reduction = self._reduce_class(value)
            is_new_enum = issubclass(value, enum.Enum) and reduction is not NotImplemented
            return _with_members_state(value, reduction) if is_new_enum else reduction
        elif issubclass(kind, torch.Tensor) and value.is_leaf and value.grad is not None:
            return _with_grad, (*value.__reduce_ex__(pickle.HIGHEST_PROTOCOL), value.grad)
        elif kind is functools.cached_property:  # Before Python 3.12 it holds a lock.
            return kind, (value.func,), {"attrname": value.attrname}
        elif kind is Config:  # Its id must not be worked out again, from a hook that has moved.
            return Config, (dict(value), value.pre_hook), {"id": value.id, "encoded": value.encoded}
        elif kind is _LRU_CACHE and not self._is_importable(value):
            return _cache_again, (value.__wrapped__, value.cache_parameters())
        elif issubclass(kind, TunedKernel):
            return wrap, (value.fn, value._tuner.candidates.declared, value._options, issubclass(kind, TunedFactory))
        elif kind is TunedCallable:
            return _call_factory, (value._kernel, value._factory)
        else:
            return self._reduce_memory(value) or self._reduce_compiled(value) or NotImplemented
        return NotImplemented

    @property
    def lent_modules(self) -> frozenset[str]:
        return frozenset(filter(self.functions.goes_by_value, list(sys.modules))) - {"__main__"}

    def failed_variable(self) -> str | None:
        """After `pack` has raised: the global variable that held the cause, if one did."""
        if self._variable is None:
            return None
        try:
            Packer(trusts_imports=self._trusts_imports).pack(self._variable.value)
        except Exception:
            return self._variable.name
        return None

    def _is_importable(self, value: Any) -> bool:
        """Whether the worker is to find it by its name."""
        module = getattr(value, "__module__", None) or "__main__"
        found = find(sys.modules.get(module), getattr(value, "__qualname__", value.__name__))
        return found is value and not self.functions.goes_by_value(module)

    def _reduce_class(self, cls: type) -> Any:
        module = sys.modules.get(cls.__module__) if isinstance(cls.__module__, str) else None
        with _registry_lock:
            is_ours = module and self.functions.goes_by_value(cls.__module__)
            if not is_ours or cls.__module__ in cloudpickle.list_registry_pickle_by_value():
                return super().reducer_override(cls)
            cloudpickle.register_pickle_by_value(module)
            try:
                return super().reducer_override(cls)
            finally:
                cloudpickle.unregister_pickle_by_value(module)

    def _reduce_memory(self, value: Any) -> Reduction | None:
        if type(value) in (np.ndarray, np.memmap) and value.size and not value.dtype.hasobject:
            reaches = [(size - 1) * stride for size, stride in zip(value.shape, value.strides, strict=True)]
            below, above = -sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0) + value.itemsize
            memory = self._refer(Span("cpu", value.ctypes.data - below, value.ctypes.data + above), value)
            return _make_array, (memory, value.shape, value.dtype, below, value.strides, value.flags.writeable)
        if type(value) in (torch.UntypedStorage, torch.storage.TypedStorage):
            storage, dtype = getattr(value, "_untyped_storage", value), getattr(value, "dtype", torch.uint8)
            start, size, device = storage.data_ptr(), storage.nbytes(), storage.device
            if not size:
                return _make_storage, (None, dtype, device)
            is_pinned = device.type == "cpu" and torch.cuda.is_initialized() and storage.is_pinned()
            return _make_storage, (
                self._refer(Span(str(device), start, start + size, is_pinned), storage),
                dtype,
                device,
            )
        return None

    def _reduce_compiled(self, value: Any) -> Reduction | None:
        packages = {base.__module__.partition(".")[0] for base in type(value).__mro__}
        if "triton" in packages:
            from autotune.backends.triton.shipping import reduce_triton

            return reduce_triton(value, self)
        if "tilelang" in packages:
            from autotune.backends.tilelang import reduce_tilelang

            return reduce_tilelang(value, self)
        return None

    def _refer(self, span: Span, owner: Any) -> _Reference:
        self._owners[span] = owner
        return _Reference(span.device, span.start, span.stop)


class Unpacker(pickle.Unpickler):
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


class _Reference(Span):
    """Stands in the pickle for memory, and arrives as a storage."""


def _make_array(storage: Any, shape: Any, dtype: Any, offset: int, strides: Any, writeable: bool) -> Any:
    memory = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()
    array: Any = np.ndarray(shape, dtype, memory, offset, strides)
    array.flags.writeable = writeable
    return array


def _make_storage(memory: torch.UntypedStorage | None, dtype: torch.dtype, device: torch.device) -> Any:
    """Typed even if it left untyped, as torch's own pickles have it."""
    memory = torch.UntypedStorage(0, device=device) if memory is None else memory
    return torch.storage.TypedStorage(wrap_storage=memory, dtype=dtype, _internal=True)


def _with_grad(make: Any, arguments: tuple[Any, ...], grad: torch.Tensor) -> Any:
    tensor = make(*arguments)
    tensor.grad = grad
    return tensor


def _with_members_state(cls: Any, reduction: Reduction) -> Reduction:
    """cloudpickle makes an enum's members without calling its `__init__`."""
    make, arguments, state, _, _, set_state = reduction
    members = {m.name: {name: item for name, item in vars(m).items() if not name.endswith("_")} for m in cls}
    return make, arguments, (set_state, state, members), None, None, _fill_enum


def _fill_enum(cls: Any, parts: tuple[Any, Any, dict[str, dict[str, Any]]]) -> None:
    set_state, state, members = parts
    set_state(cls, state)
    for name, attributes in members.items():
        vars(cls[name]).update(attributes)


def _call_factory(factory: TunedFactory, call: Call) -> Any:
    return factory(*call.args, **call.kwargs)


def _cache_again(fn: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(fn)

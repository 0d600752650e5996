"""The kinds of state that a snapshot saves. None keeps a tensor alive, since some turn out to be temporaries."""

import array
import ctypes
import mmap
import pickle
import random
import weakref
from collections import deque
from collections.abc import Callable, Hashable, MutableMapping
from typing import Any, Protocol

import numpy as np
import torch

from profiler.offload import Offloader
from profiler.tensors import has_data, holds_arrays, objects_in, same_bits, slots_of


class Saved(Protocol):
    @property
    def key(self) -> Hashable:
        """What is saved, or None if that no longer exists."""

    def changed(self) -> bool: ...

    def restore(self) -> None: ...


def place_of(storage: torch.UntypedStorage, start: int, stop: int) -> Hashable:
    return storage.device, storage.data_ptr() + start, stop - start


class Region:
    """A range of bytes in one storage, and a copy of those bytes."""

    def __init__(self, storage: torch.UntypedStorage, start: int, stop: int, offloader: Offloader) -> None:
        # A storage that cannot be resized may be a temporary wrapper of memory that lives on, such as NumPy's.
        self._storage: Any = weakref.ref(storage) if storage.resizable() else lambda: storage
        self._start, self._stop, self._storage_bytes = start, stop, storage.nbytes()
        self.saved = offloader.clone(self.live())

    @staticmethod
    def takes(value: object) -> bool:
        return isinstance(value, (torch.Tensor, np.ndarray))

    @property
    def key(self) -> Hashable:
        return None if (storage := self._storage()) is None else place_of(storage, self._start, self._stop)

    def live(self) -> torch.Tensor:
        view = torch.empty(0, dtype=torch.uint8, device=(storage := self._allocated()).device)
        return view.set_(storage, self._start, (self._stop - self._start,), (1,))

    def changed(self) -> bool:
        return not same_bits(self.live(), self.saved)

    def restore(self, live: torch.Tensor | None = None) -> None:
        self._allocated()
        live = self.live() if live is None else live
        if self.saved.device != live.device and torch.cuda.is_current_stream_capturing():
            raise torch.OutOfMemoryError("a graph cannot restore an argument whose copy had no room on the GPU")
        live.copy_(self.saved)

    def _allocated(self) -> Any:
        if (storage := self._storage()).nbytes() < self._storage_bytes:  # A hook has freed it, as FSDP does.
            storage.resize_(self._storage_bytes)
        return storage


class Attributes:
    """A tensor's storage, shape, `grad` and version counter."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor: Any = weakref.ref(tensor)
        self._layout, self._version, self._grad = _layout(tensor), _version(tensor), _grad(tensor)
        self._data = tensor.data if self._layout else None

    @property
    def key(self) -> Hashable:
        return None if (tensor := self._tensor()) is None else (Attributes, id(tensor))

    def changed(self) -> bool:
        tensor = self._tensor()
        return _layout(tensor) != self._layout or _version(tensor) != self._version or _grad(tensor) is not self._grad

    def restore(self) -> None:
        if _layout(tensor := self._tensor()) != self._layout and self._layout:  # A lazy parameter had none.
            tensor.data = self._data
        if _grad(tensor) is not self._grad:
            tensor.grad = self._grad
        if self._version is not None:
            torch._C._autograd._unsafe_set_version_counter((tensor,), (self._version,))


class Bindings:
    """A mapping, a list or an object's slots, for code like `self.mean = self.mean + x`.

    If a tensor in it is replaced, or one that `is_trials` is added, all the items are restored, since the others may
    describe that tensor. Other additions may be another thread's, and stay. So do replacements, if it `is_shared`.
    """

    def __init__(self, items: Any, is_trials: Callable[[Any], bool], *, is_shared: bool = False) -> None:
        self.key, self._live, self._saved, self._is_trials = (Bindings, id(items)), items, _items(items), is_trials
        self._is_shared = is_shared
        self.is_replaced = self._has_grown = False

    @staticmethod
    def takes(value: object) -> bool:
        return isinstance(value, (dict, list, deque)) or bool(slots_of(value))

    def changed(self) -> bool:
        live, saved = _items(self._live), self._saved
        differing = [key for key in live.keys() | saved.keys() if live.get(key) is not saved.get(key)]
        if not self.is_replaced:
            ours = [key for key in differing if self._holds_trials(live.get(key))]
            self.is_replaced = any(holds_arrays(saved.get(key)) for key in (ours if self._is_shared else differing))
            self._has_grown |= bool(ours)
        return bool(differing) and (self.is_replaced or self._has_grown)

    def restore(self) -> None:
        live, saved = self._live, self._saved
        if isinstance(live, list):
            live[:] = saved.values()
        elif isinstance(live, deque):
            live.clear()
            live.extend(saved.values())
        elif isinstance(live, MutableMapping):
            for name in live.keys() - saved.keys():
                del live[name]
            live.update(saved)
        else:
            for slot in slots_of(live).keys() - saved.keys():
                slot.__delete__(live)
            for slot, value in saved.items():
                slot.__set__(live, value)

    def _holds_trials(self, value: Any) -> bool:
        return any(map(self._is_trials, filter(Region.takes, objects_in([value]))))


class Buffer:
    """A `bytearray`, a `ctypes` object or the like. No view of it is kept, which would forbid resizing it."""

    def __init__(self, buffer: Any) -> None:
        self.key, self._live, self._saved = (Buffer, id(buffer)), buffer, bytes(memoryview(buffer))

    @staticmethod
    def takes(value: Any) -> bool:
        kinds = bytearray, memoryview, array.array, mmap.mmap, ctypes.Array.__base__  # That of all `ctypes` data.
        try:
            return isinstance(value, kinds) and not memoryview(value).readonly  # type: ignore[arg-type]
        except (ValueError, TypeError):  # Closed or released.
            return False

    def changed(self) -> bool:
        return bytes(memoryview(self._live)) != self._saved

    def restore(self) -> None:
        live: Any = self._live
        if type(live) in (bytearray, array.array):  # Its length may have changed.
            live[:] = self._saved if type(live) is bytearray else array.array(live.typecode, self._saved)
        elif (view := memoryview(live)).c_contiguous:
            np.frombuffer(view, np.uint8)[:] = np.frombuffer(self._saved, np.uint8)
        else:
            np.asarray(view).flat[:] = np.frombuffer(self._saved, view.format)


class RandomState:
    """A random number generator of NumPy's or Python's.

    It is restored only at the end, so that repeated runs still find a config that fails on some draws.
    """

    def __init__(self, generator: Any) -> None:
        self.key, self._live = (RandomState, id(generator)), generator
        self._saved = self._state()

    @staticmethod
    def takes(value: object) -> bool:
        kinds = np.random.Generator, np.random.RandomState, random.Random
        return isinstance(value, kinds) and not isinstance(value, random.SystemRandom)

    def changed(self) -> bool:
        return self._state() != self._saved

    def restore(self) -> None:
        self._holder.__setstate__(pickle.loads(self._saved))

    def _state(self) -> bytes:
        return pickle.dumps(self._holder.__getstate__())

    @property
    def _holder(self) -> Any:
        return getattr(self._live, "bit_generator", self._live)


def _items(container: Any) -> dict[Any, Any]:
    if isinstance(container, (list, deque)):
        return dict(enumerate(list(container)))  # Copied in one step, since another thread may change a deque.
    return dict(container) if isinstance(container, MutableMapping) else slots_of(container)


def _layout(tensor: torch.Tensor) -> object:
    if tensor.is_sparse:
        return _layout(tensor._indices()), _layout(tensor._values())
    if tensor.layout != torch.strided or tensor.is_nested or hasattr(tensor, "__tensor_flatten__"):
        return None
    has_storage = has_data(tensor) and torch._C._has_storage(tensor)
    return has_storage and (tensor.untyped_storage()._cdata, tensor.storage_offset(), tensor.shape, tensor.stride())


def _version(tensor: torch.Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


def _grad(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor.grad if tensor.is_leaf else None

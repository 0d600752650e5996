"""Pickle tensors and arrays without their memory, which `memory.py` carries."""

from __future__ import annotations

import pickle
from typing import Any

import numpy as np
import torch

from autotune.isolation.functions import Reduction
from autotune.isolation.memory import Span


class Reference(Span):
    """Stands in a pickle for memory, and arrives as a storage."""


class Arrays:
    """The reducers, for one stream of pickles."""

    def __init__(self) -> None:
        self._unsent: dict[Span, Any] = {}
        self._seen: set[Span] = set()

    def take_unsent(self) -> dict[Span, Any]:
        """The memory that has newly been referred to, and what owns it."""
        unsent, self._unsent = self._unsent, {}
        return unsent

    def reduce(self, value: Any) -> Reduction | None:
        if isinstance(value, torch.Tensor) and value.is_leaf and value.grad is not None:
            return _with_grad, (*value.__reduce_ex__(pickle.HIGHEST_PROTOCOL), value.grad)
        if type(value) in (np.ndarray, np.memmap) and value.size and not value.dtype.hasobject:
            reaches = [(size - 1) * stride for size, stride in zip(value.shape, value.strides, strict=True)]
            below, above = -sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0) + value.itemsize
            memory = self._refer(Span("cpu", value.ctypes.data - below, value.ctypes.data + above), value)
            return _make_array, (memory, value.shape, value.dtype, below, value.strides, value.flags.writeable)
        if type(value) in (torch.UntypedStorage, torch.storage.TypedStorage):
            storage, dtype = getattr(value, "_untyped_storage", value), getattr(value, "dtype", torch.uint8)
            start, size, device = storage.data_ptr(), storage.nbytes(), storage.device
            is_pinned = device.type == "cpu" and torch.cuda.is_initialized() and storage.is_pinned()
            span = Span(str(device), start, start + size, is_pinned)
            return _make_storage, (self._refer(span, storage) if size else None, dtype, device)
        return None

    def _refer(self, span: Span, owner: Any) -> Reference:
        if span not in self._seen:
            self._seen.add(span)
            self._unsent[span] = owner
        return Reference(span.device, span.start, span.stop)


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

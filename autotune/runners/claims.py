"""Keeps threads that work on different parts of one storage out of each other's tuning.

Restoring a view also restores the gaps in it, and may restore what lies beside it.
"""

from __future__ import annotations

import contextlib
import contextvars
import threading
from collections.abc import Iterator

import torch

from autotune.call import Call
from profiler.tensors import arrays_in, has_data

_PATIENCE_SECONDS = 600.0

_changed = threading.Condition()
_claimed: set[int] = set()
# A context variable, so that compile threads share the claims of the thread that they work for.
_own: contextvars.ContextVar[frozenset[int]] = contextvars.ContextVar("claims", default=frozenset())


@contextlib.contextmanager
def claiming(call: Call) -> Iterator[None]:
    """Hold this around a call's tuning and its first real launch."""
    wanted = {_storage(array) for array in arrays_in(call.named) if _is_part(array)} - _own.get()
    with _changed:
        _changed.wait_for(lambda: _claimed.isdisjoint(wanted), _PATIENCE_SECONDS)
        _claimed.update(wanted)
    token = _own.set(_own.get() | wanted)
    try:
        yield
    finally:
        _own.reset(token)
        with _changed:
            _claimed.difference_update(wanted)
            _changed.notify_all()


def _is_part(array: object) -> bool:
    if not isinstance(array, torch.Tensor):
        return getattr(array, "base", None) is not None
    is_plain = has_data(array) and array.layout == torch.strided and not hasattr(array, "__tensor_flatten__")
    return is_plain and array.nbytes < array.untyped_storage().nbytes()


def _storage(array: object) -> int:
    return array.untyped_storage().data_ptr() if isinstance(array, torch.Tensor) else id(getattr(array, "base", None))

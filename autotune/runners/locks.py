"""The locks that keep a tuning's measurements valid. A thread takes them in this order, and may skip any:

1. `storage_lock`: the call's tensors that are views of a larger storage.
2. The key's lock in this process (`Winners.tuning_lock`), then its lease between processes (`Store.lease`).
3. `compiling` or `timing`: one lock for the whole process, shared by compilers and exclusive to a timer.
4. `device_lock`: the same between processes that share a device.

A kernel that is being timed may call another that has to be tuned. That tuning first gives up 3, with
`timing_lock_released`, since it must take 2.

The program's code runs under 1 and 2, so a thread that it waits for can borrow them; see `claims`.
A forked child holds none of these. It waits for its parent's lease as any other process would.
"""

import contextlib
import threading
from collections.abc import Iterator

import torch

from autotune.base import forks
from autotune.base.files import file_lock
from autotune.core.call import Call
from autotune.runners.claims import claim
from profiler.ambient import unobserved
from profiler.tensors import arrays_in, has_data

# The user's own threads could make a wait into a deadlock. Only accuracy is at risk, so a long wait is given up.
_TIMEOUT_SECONDS = 120.0
_COMPILING, _TIMING, _WAITING = "compiling", "timing", "waiting to time"

_changed = threading.Condition(forks.lock())
_roles: dict[int, str] = {}
forks.in_child(_changed, lambda _: _roles.clear())


def compiling(*, wait: bool = True) -> contextlib.AbstractContextManager[None]:
    """Keep timing from starting: with two threads compiling, a quarter of all launches stall for over 100 µs.

    A tuning must also `wait` for timing that is under way. A call that only builds its winner must not be held up.
    """
    return contextlib.nullcontext() if threading.get_ident() in _roles else _as(_COMPILING, wait)


def timing() -> contextlib.AbstractContextManager[None]:
    """Wait until no other thread is compiling or timing, and keep them from starting."""
    return _as(_TIMING)


def is_idle() -> bool:
    """Whether no thread is compiling or timing, so that `timing` would not wait."""
    return not _roles


def timing_lock_released() -> contextlib.AbstractContextManager[None]:
    """Release this thread's hold on the compile and timing lock, so that a nested kernel can be tuned."""
    return _as(None)


@contextlib.contextmanager
def _as(role: str | None, wait: bool = True) -> Iterator[None]:
    previous = _roles.get(threading.get_ident())
    try:
        _become(role, wait)
        yield
    finally:
        _become(previous)


def _become(role: str | None, wait: bool = True) -> None:
    thread = threading.get_ident()
    with _changed:
        _roles.pop(thread, None)
        if role == _TIMING:
            _roles[thread] = _WAITING
        _changed.notify_all()
        if role is not None:
            blockers = (_TIMING, _COMPILING if role == _TIMING else _WAITING)
            _changed.wait_for(lambda: set(_roles.values()).isdisjoint(blockers), _TIMEOUT_SECONDS if wait else 0)
            _roles[thread] = role


def storage_lock(call: Call) -> contextlib.AbstractContextManager[None]:
    """Lock the storages of a call's partial views during its tuning and first launch, since tuning restores them."""
    with unobserved():
        return claim({_storage(array) for array in arrays_in(call.named) if _is_partial_view(array)})


def _is_partial_view(array: object) -> bool:
    if not isinstance(array, torch.Tensor):
        return getattr(array, "base", None) is not None
    is_plain = has_data(array) and array.layout == torch.strided and not hasattr(array, "__tensor_flatten__")
    return is_plain and array.nbytes < array.untyped_storage().nbytes()


def _storage(array: object) -> int:
    return array.untyped_storage().data_ptr() if isinstance(array, torch.Tensor) else id(getattr(array, "base", None))


def device_lock(path: str | None, *, alone: bool) -> contextlib.AbstractContextManager[None]:
    """The lock between processes on one device: shared for checking, and exclusive if `alone`. None locks nothing."""
    return contextlib.nullcontext() if path is None else file_lock(path, shared=not alone, mode=0o600)

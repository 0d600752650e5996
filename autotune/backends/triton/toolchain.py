"""How Triton's objects and settings get to a worker process."""

from __future__ import annotations

import importlib
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from threading import RLock
from typing import TYPE_CHECKING, Any

import triton.language as tl
from triton.runtime import _allocation, _async_compile, driver
from triton.runtime.cache import triton_key
from triton.runtime.jit import JITCallable

from autotune.runners.isolated.pickle_code import Reduction, find, names_in_source
from profiler.device import Device, Gpu

if TYPE_CHECKING:
    from autotune.runners.isolated.pickling import WorkerPickler

_MADE_ANEW = ("device_caches", "_hash_lock", "hash", "used_global_vals", "__globals__")
_DTYPES = {id(value): name for name, value in vars(tl).items() if isinstance(value, tl.dtype)}


def preload() -> None:
    """Do once what every worker would, as far as it needs no GPU."""
    importlib.import_module("autotune.frontend.triton")
    triton_key()  # It hashes the whole compiler, which takes a second.


def reduce_triton(value: Any, pickler: WorkerPickler) -> Reduction | None:
    if id(value) in _DTYPES:  # They may be compared with `is`.
        return getattr, (tl, _DTYPES[id(value)])
    is_interpreted = type(value).__name__ == "InterpretedFunction"
    if not (is_interpreted or isinstance(value, JITCallable)) or "fn" not in vars(value):
        return None
    fn = value.fn
    if fn.__module__.partition(".")[0] == "triton" and _find(fn.__module__, fn.__qualname__) is value:
        return _find, (fn.__module__, fn.__qualname__)
    names = names_in_source(fn, getattr(value, "src", None))
    names |= {name for name, item in fn.__globals__.items() if item is tl}  # The interpreter looks for it.
    variables = pickler.functions.variables(fn, sorted(names))
    # The text is kept as it is, since the file may have been edited and a library may have rewritten it.
    state = {name: item for name, item in vars(value).items() if name not in _MADE_ANEW}
    return object.__new__, (type(value),), (state, variables, "device_caches" in vars(value)), None, None, _fill


@dataclass(frozen=True)
class DriverInUse:
    module: str
    name: str
    device: int

    def activate(self) -> None:
        if driver._active is None:
            driver.set_active(_find(self.module, self.name)())
        if hasattr(driver.active, "set_current_device"):
            driver.active.set_current_device(self.device)


def driver_in_use() -> DriverInUse | None:
    active = driver._active  # `driver.active` would initialise one.
    return active and DriverInUse(type(active).__module__, type(active).__qualname__, active.get_current_device())


@dataclass(frozen=True)
class Allocator:
    """What the caller has given to `triton.set_allocator`."""

    allocate: Any = field(default_factory=lambda: _allocation._allocator.get())

    def activate(self) -> None:
        _allocation.set_allocator(self.allocate)


def _find(module: str, name: str) -> Any:
    return find(importlib.import_module(module), name)


def _fill(jit: Any, state: tuple[dict[str, Any], object, bool]) -> None:
    attributes, _, compiles = state
    vars(jit).update(attributes)
    if isinstance(jit, JITCallable):
        vars(jit).update(_hash_lock=RLock(), hash=None, used_global_vals={}, __globals__=jit.fn.__globals__)
    if compiles:
        jit.device_caches = defaultdict(jit.create_binder)


def pin_triton(device: Device) -> Callable[[], None]:
    """A function that prepares a pool thread for whatever Triton code it may compile."""
    active = getattr(driver, "_active", None)  # `driver.active` would initialise one.
    index = active and (device.index if isinstance(device, Gpu) else active.get_current_device())

    def apply() -> None:
        # The caller's AsyncCompileMode is not thread-safe, and would hand back futures in place of kernels.
        _async_compile.active_mode.set(None)
        if active and hasattr(active, "set_current_device"):
            active.set_current_device(index)

    return apply

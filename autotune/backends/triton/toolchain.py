"""The `Toolchain` for Triton and Gluon: how their objects are fingerprinted, and how their state reaches a worker."""

import functools
import importlib
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from threading import RLock
from types import FrameType
from typing import Any

import torch
import triton.language as tl
from triton.compiler import CompiledKernel
from triton.runtime import _allocation, _async_compile, driver
from triton.runtime.cache import triton_key
from triton.runtime.jit import JITCallable, KernelInterface

from autotune.backends.triton import default_timer
from autotune.backends.triton.backend import TritonBackend
from autotune.backends.triton.interception import ADOPTED, Redirect
from autotune.backends.triton.ir_access import access_of
from autotune.base import forks
from autotune.base.import_hooks import find_attribute
from autotune.core.bytecode import names_in_source
from autotune.core.protocols import Backend
from autotune.core.toolchains import Describer, Pickler, Reduction, Toolchain, class_names
from profiler.device import triton_device

_NOT_PICKLED = ("device_caches", "_hash_lock", "hash", "used_global_vals", "__globals__", "report", ADOPTED)
_DTYPES = {id(value): name for name, value in vars(tl).items() if isinstance(value, tl.dtype)}

# While Triton hashes a function, it holds a lock, and the function has a placeholder for a hash.
forks.awaited.add(JITCallable.cache_key.fget.__code__)


class TritonToolchain(Toolchain):
    library = "triton"

    def backend_for(self, kernel: Any) -> Backend | None:
        return TritonBackend(kernel) if isinstance(kernel, KernelInterface) else None

    def is_device_function(self, value: object) -> bool:
        return not class_names(value).isdisjoint(("JITCallable", "InterpretedFunction"))

    def fingerprint(self, value: Any, describer: Describer) -> str | None:
        if self.is_device_function(value) and hasattr(value, "fn"):
            if _is_tritons_own(value.fn):
                return str(value.fn.__qualname__)
            code = (
                describer.describe_source(value.src) if hasattr(value, "src") else describer.describe(value.fn.__code__)
            )
            options = tuple(getattr(value, name, None) for name in ("do_not_specialize", "noinline"))
            return describer.describe_function(value.fn, code + describer.describe(options), mutable=False)
        if "constexpr" in (bases := class_names(value)):
            return describer.describe(value.value)
        if "Heuristics" in bases:
            return describer.describe((value.values, value.fn))
        return describer.describe(value.fn) if "Autotuner" in bases else None

    def launch_arguments(self, frame: FrameType) -> Mapping[str, Any] | None:
        place = f"{frame.f_globals['__name__']}:{frame.f_code.co_name}"
        if place == "triton.tools.tensor_descriptor:__post_init__":  # It only tests the address's alignment.
            return {}
        if place not in ("triton.runtime.jit:run", "triton.runtime.interpreter:run"):
            return None
        names = frame.f_locals
        is_indirect = isinstance(kernel := names.get("kernel"), CompiledKernel) and access_of(kernel).indirect
        return None if is_indirect else {str(at): each for at, each in enumerate(names["args"])} | names["kwargs"]

    def capture_thread_state(self, gpu: int | None) -> Callable[[], None]:
        active = getattr(driver, "_active", None)  # `driver.active` would initialise a driver.
        index = active and (active.get_current_device() if gpu is None else gpu)

        def apply() -> None:
            # The caller's AsyncCompileMode is not thread-safe, and would return futures in place of kernels.
            _async_compile.active_mode.set(None)
            if active and hasattr(active, "set_current_device"):
                active.set_current_device(index)

        return apply

    def capture_device_state(self) -> Callable[[], None] | None:
        if (active := driver._active) is None:
            return None
        kind = type(active)
        return functools.partial(_activate_driver, kind.__module__, kind.__qualname__, active.get_current_device())

    def capture_user_state(self, can_send: Callable[[object], bool]) -> Callable[[], None]:
        # Inductor leaves an allocator that cannot be pickled. It only supplies scratch memory, so any other will do.
        allocator = _allocation._allocator.get()
        return functools.partial(_allocation.set_allocator, allocator if can_send(allocator) else _allocate)

    def default_timer_replaced(self, timer: Callable[..., Any]) -> AbstractContextManager[None]:
        return default_timer.replaced_by(timer)

    def reduce(self, value: Any, pickler: Pickler) -> Reduction | None:
        if id(value) in _DTYPES:  # Kernels may compare them with `is`.
            return getattr, (tl, _DTYPES[id(value)])
        if not self.is_device_function(value) or "fn" not in vars(value):
            return None
        fn = value.fn
        if _is_tritons_own(fn) and _find(fn.__module__, fn.__qualname__) is value:
            return _find, (fn.__module__, fn.__qualname__)
        names = names_in_source(fn, getattr(value, "src", None))
        names |= {name for name, item in fn.__globals__.items() if item is tl}  # The interpreter looks for it.
        # The source text is sent too, since the file may have been edited and a library may have rewritten the text.
        attributes = {name: item for name, item in vars(value).items() if name not in _NOT_PICKLED}
        attributes = {name: item for name, item in attributes.items() if not isinstance(item, Redirect)}
        state = attributes, pickler.globals_of(fn, sorted(names)), "device_caches" in vars(value)
        return object.__new__, (type(value),), state, None, None, _fill

    def preload(self) -> None:
        triton_key()  # It hashes the whole compiler, which takes a second.


def _is_tritons_own(fn: Any) -> bool:
    return (fn.__module__ or "").partition(".")[0] == "triton"


def _allocate(size: int, alignment: int, stream: int | None) -> torch.Tensor:
    return torch.empty(size, dtype=torch.int8, device=triton_device().memory)


def _find(module: str, name: str) -> Any:
    return find_attribute(importlib.import_module(module), name)


def _activate_driver(module: str, name: str, device: int) -> None:
    if driver._active is None:
        driver.set_active(_find(module, name)())
    if hasattr(driver.active, "set_current_device"):
        driver.active.set_current_device(device)


def _fill(jit: Any, state: tuple[dict[str, Any], object, bool]) -> None:
    attributes, _, compiles = state
    vars(jit).update(attributes)
    if isinstance(jit, JITCallable):
        vars(jit).update(_hash_lock=RLock(), hash=None, used_global_vals={}, __globals__=jit.fn.__globals__)
    if compiles:
        jit.device_caches = defaultdict(jit.create_binder)

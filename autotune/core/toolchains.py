"""The registry of compiler libraries, such as Triton. A `Toolchain` is all that other layers know about a library.

Hooks are chosen by which libraries are loaded, and not by a kernel's backend, since a plain function may call Triton.
"""

import contextlib
import functools
import sys
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

Reduction = tuple[Any, ...]  # As `__reduce__` returns.


class Describer(Protocol):
    """The fingerprint under construction."""

    def describe(self, value: Any) -> str:
        """Text that identifies a value and everything that it refers to."""

    def describe_source(self, source: str) -> str: ...

    def describe_function(self, fn: types.FunctionType, code: str, mutable: bool = True) -> str:
        """Text that identifies a function, given the text of its `code`. Unless `mutable`, it changes no global."""


class Pickler(Protocol):
    """The pickler that sends a kernel to a worker."""

    def globals_of(self, fn: types.FunctionType, names: Iterable[str]) -> object:
        """An object that, when it is unpickled, sets these globals of the function in the worker."""


class Toolchain:
    """One compiler library. A subclass sets `library`, and overrides the hooks that it needs."""

    library: str  # The name of its top-level module.

    def backend_for(self, kernel: Any) -> Any:
        """A `Backend` for the decorated object, or None if the object is not this library's."""

    def is_device_function(self, value: object) -> bool:
        """Whether `value` is a function that this library compiles into the kernels that call it."""
        return False

    def fingerprint(self, value: Any, describer: Describer) -> str | None:
        """Text that identifies one of this library's objects in every process. It is part of stored hashes."""

    def capture_thread_state(self, gpu: int | None) -> Callable[[], None] | None:
        """A function that gives a compile thread the state of the calling thread, on the GPU with this index."""

    def capture_device_state(self) -> Callable[[], None] | None:
        """A function that puts a new worker on the caller's device. It is sent first, with plain `pickle`."""

    def capture_user_state(self, can_send: Callable[[object], bool]) -> Callable[[], None] | None:
        """A function that gives a worker the user's settings for this library. It is sent with the kernel."""

    def default_timer_replaced(self, timer: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
        """Inside the `with` block, this thread gets `timer` when it asks for the library's default `do_bench`."""
        return contextlib.nullcontext()

    def launch_arguments(self, frame: types.FrameType) -> Mapping[str, Any] | None:
        """If a frame of this library launches a kernel that is not known to compute addresses, its arguments."""

    def reduce(self, value: Any, pickler: Pickler) -> Reduction | None:
        """How to pickle one of this library's objects for a worker, or None for the usual way."""

    def preload(self) -> None:
        """Do slow set-up once, in the fork server, for all workers. It must not touch a GPU."""


_loaders: dict[str, Callable[[], Toolchain]] = {}


def register(library: str, load: Callable[[], Toolchain]) -> None:
    """Add a toolchain. `load` is called only after the program has imported `library`."""
    _loaders[library] = functools.cache(load)


def loaded() -> list[Toolchain]:
    """The toolchains whose library the program has imported."""
    return [load() for library, load in list(_loaders.items()) if sys.modules.get(library)]


def is_device_function(value: object) -> bool:
    return any(toolchain.is_device_function(value) for toolchain in loaded())


def class_names(value: object) -> set[str]:
    """The names of a value's class and of its bases."""
    return {base.__name__ for base in type(value).__mro__}

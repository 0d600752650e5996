"""Puts another timer in the place of the one that Triton's driver offers, for one thread at a time."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from triton.runtime import driver

from autotune.base.patches import SharedPatch

_replacement: ContextVar[Callable[..., Any] | None] = ContextVar("timer", default=None)


@contextlib.contextmanager
def replaced_by(timer: Callable[..., Any]) -> Iterator[None]:
    """Inside the `with` block, `driver.active.get_benchmarker()` leads this thread to `timer`."""
    token = _replacement.set(timer)
    try:
        with _intercepting if driver._active else contextlib.nullcontext():
            yield
    finally:
        _replacement.reset(token)


@SharedPatch
def _intercepting() -> Callable[[], object]:
    active = driver.active
    own, get_original = vars(active).get("get_benchmarker"), active.get_benchmarker

    def current(*args: Any, **kwargs: Any) -> Any:  # A caller may keep this beyond the block.
        return (_replacement.get() or get_original())(*args, **kwargs)

    active.get_benchmarker = lambda: current if _replacement.get() else get_original()
    return lambda: setattr(active, "get_benchmarker", own) if own else delattr(active, "get_benchmarker")

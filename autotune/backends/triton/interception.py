"""The marks that let this package take over the launches of a Triton object that it did not create."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from types import FunctionType
from typing import Any
from weakref import WeakKeyDictionary

from autotune.core.codegen import Handler

ADOPTED = "_autotune"  # The attribute in which such an object keeps our kernel.
patched = [""]  # What `patch_triton` now covers: "", "autotuners" or "all".

# True while a backend launches a config. Such a launch must reach Triton, and not be tuned again.
is_own_launch: ContextVar[bool] = ContextVar("is_own_launch", default=False)

passes_on: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()  # From each of our hooks to the method that it replaced.


@dataclass(eq=False)
class Redirect:
    """Stands in for one object's `run`, and sends its launches to `kernel`."""

    previous: Callable[..., Any]
    launch: Handler
    kernel: Any
    is_active: bool = True

    def __deepcopy__(self, memo: object) -> "Redirect":
        return self

    def __call__(self, /, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> Any:
        if warmup or is_own_launch.get() or not self.is_active:
            return self.previous(*args, grid=grid, warmup=warmup, **kwargs)
        return self.launch(grid, args, kwargs)


def has_tritons_run(jit: Any) -> bool:
    """Whether a `triton.jit` function's `run` is Triton's own, under any redirects and hooks of ours."""
    run = jit.run
    while isinstance(run, Redirect):
        run = run.previous
    function = getattr(run, "__func__", None)
    while isinstance(function, FunctionType) and function in passes_on:
        function = passes_on[function]
    return getattr(function, "__globals__", {}).get("__name__") in ("triton.runtime.jit", "triton.runtime.interpreter")

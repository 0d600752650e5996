"""The marks that let this package take over the launches of a Triton object that it did not create."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from autotune.core.codegen import Handler

ADOPTED = "_autotune"  # The attribute in which such an object keeps our kernel.

# True while a backend launches a config. Such a launch must reach Triton, and not be tuned again.
is_own_launch: ContextVar[bool] = ContextVar("is_own_launch", default=False)


@dataclass(eq=False)
class Redirect:
    """Stands in for one object's `run`, and sends its launches to `kernel`."""

    previous: Callable[..., Any]
    launch: Handler
    kernel: Any
    is_active: bool = True

    def __call__(self, /, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> Any:
        if warmup or is_own_launch.get() or not self.is_active:
            return self.previous(*args, grid=grid, warmup=warmup, **kwargs)
        return self.launch(grid, args, kwargs)


def own_run(kernel: Any) -> Any:
    """An object's `run`, under any redirects."""
    run = kernel.run
    while isinstance(run, Redirect):
        run = run.previous
    return run

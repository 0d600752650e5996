"""Makes the Triton kernels of a process ours, for code that cannot be edited."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from autotune.base import log
from autotune.base.import_hooks import when_imported
from autotune.decorator import autotune, decorator_for, require_own_profiler
from autotune.frontend.triton import hooks


class Patch:
    """The patch of Triton, which lasts until `undo()` or the end of the `with` block."""

    def __init__(self, *, all_kernels: bool = False, counts: bool = False) -> None:
        self._undoing = contextlib.ExitStack()
        self._undoing.callback(when_imported("triton", self._apply))
        self._undoing.callback(
            hooks.install(hooks.Hooks(_adopt_autotuner, _adopt_jit if all_kernels else None, counts))
        )

    def undo(self) -> None:
        """Put Triton back as it was. Only the kernels that were decorated meanwhile keep our autotuner."""
        self._undoing.close()

    def __enter__(self) -> Patch:
        return self

    def __exit__(self, *error: object) -> None:
        self.undo()

    def _apply(self, triton: ModuleType) -> None:
        # Not `triton.runtime.autotuner`: torch calls that one for the wrappers that it makes itself.
        for module in triton, triton.runtime:
            self._undoing.callback(setattr, module, "autotune", module.autotune)
            vars(module)["autotune"] = _autotune_or_tritons


def patch_triton(*, all_kernels: bool = False) -> Patch:
    """Tune every Triton kernel that has an autotuner. With `all_kernels`, also tune the launch options of the rest.

    It does not import Triton, which reads variables such as `TRITON_INTERPRET` as it is imported.
    """
    return Patch(all_kernels=all_kernels)


@functools.wraps(autotune)  # Libraries look in the signature for the parameters that they may pass.
def _autotune_or_tritons(*args: Any, **kwargs: Any) -> Callable[[Any], Any]:
    """Our decorator, or Triton's if ours refuses a mistake that Triton accepts. A library's user cannot fix that."""

    def decorate(fn: Any) -> Any:
        try:
            return dataclasses.replace(decorator_for(*args, **kwargs), follows_triton=True)(fn)
        except (TypeError, ValueError, ImportError) as refusal:
            try:
                kernel = sys.modules["triton.runtime.autotuner"].autotune(*args, **kwargs)(fn)
            except Exception:
                raise refusal from None
            log.warn(f"{kernel.base_fn.__name__} is left to Triton's autotuner: {refusal}")
            hooks.leave(kernel, str(refusal))
            return kernel

    return decorate


def _adopt_autotuner(host: Any) -> hooks.Adopted:
    require_own_profiler()
    from autotune.frontend.triton.adopted import AdoptedKernel

    return AdoptedKernel(host, decorator_for(None, key=()).options)


def _adopt_jit(jit: Any) -> hooks.Adopted:
    require_own_profiler()
    from autotune.frontend.triton import plain

    return plain.adopt(jit, decorator_for(None).options)

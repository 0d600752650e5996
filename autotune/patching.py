"""Replaces `triton.autotune` with our decorator, for kernels that cannot be edited."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from autotune.base import log
from autotune.base.import_hooks import when_imported
from autotune.decorator import autotune


class Patch:
    """The replacement of `triton.autotune`, which lasts until `undo()` or the end of the `with` block."""

    def __init__(self) -> None:
        self._undoing = contextlib.ExitStack()
        self._undoing.callback(when_imported("triton", self._apply))

    def undo(self) -> None:
        """Put Triton's decorator back. Kernels that were decorated meanwhile keep our autotuner."""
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


def patch_triton() -> Patch:
    """Make `triton.autotune` ours for every kernel that is decorated from now on.

    It does not import Triton, which reads variables such as `TRITON_INTERPRET` as it is imported.
    """
    return Patch()


@functools.wraps(autotune)  # Libraries look in the signature for the parameters that they may pass.
def _autotune_or_tritons(*args: Any, **kwargs: Any) -> Callable[[Any], Any]:
    """Our decorator, or Triton's if ours refuses a mistake that Triton accepts. A library's user cannot fix that."""

    def decorate(fn: Any) -> Any:
        try:
            return autotune(*args, **kwargs)(fn)
        except (TypeError, ValueError, ImportError) as refusal:
            try:
                kernel = sys.modules["triton.runtime.autotuner"].autotune(*args, **kwargs)(fn)
            except Exception:
                raise refusal from None
            log.warn(f"{kernel.base_fn.__name__} is left to Triton's autotuner: {refusal}")
            return kernel

    return decorate

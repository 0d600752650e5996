"""Make `triton.autotune` ours, for kernels that cannot be edited."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from autotune import log
from autotune.decorator import autotune


class Patch:
    """In force until `undo()`, or the end of its `with` block."""

    def __init__(self) -> None:
        self._undoing = contextlib.ExitStack()
        self._is_wanted = True

    def undo(self) -> None:
        """Put back what was there. Kernels that were decorated meanwhile stay ours."""
        self._is_wanted = False
        self._undoing.close()

    def __enter__(self) -> Patch:
        return self

    def __exit__(self, *error: object) -> None:
        self.undo()

    def _apply(self, triton: ModuleType) -> None:
        # Not `triton.runtime.autotuner`: torch calls that one for the wrappers that it makes itself.
        for module in (triton, triton.runtime) if self._is_wanted else ():
            self._undoing.callback(setattr, module, "autotune", module.autotune)
            vars(module)["autotune"] = _autotune_or_tritons


def patch_triton() -> Patch:
    """Make `triton.autotune` ours for every kernel that is decorated from now on.

    It does not import Triton, which reads variables such as `TRITON_INTERPRET` as it is imported.
    """
    patch = Patch()
    if triton := sys.modules.get("triton"):
        patch._apply(triton)
    else:
        finder = _AfterImport("triton", patch._apply)
        sys.meta_path.insert(0, finder)
        patch._undoing.callback(sys.meta_path.remove, finder)
    return patch


@functools.wraps(autotune)  # Libraries look in the signature for the parameters that they may pass.
def _autotune_or_tritons(*args: Any, **kwargs: Any) -> Callable[[Any], Any]:
    """We refuse some slips that Triton lets pass, and a library's user cannot correct them."""

    def decorate(fn: Any) -> Any:
        try:
            return autotune(*args, **kwargs)(fn)
        except (TypeError, ValueError) as refusal:
            try:
                kernel = sys.modules["triton.runtime.autotuner"].autotune(*args, **kwargs)(fn)
            except Exception:
                raise refusal from None
            log.warn(f"{kernel.base_fn.__name__} is left to Triton's autotuner: {refusal}")
            return kernel

    return decorate


class _AfterImport:
    """An entry of `sys.meta_path` that lets the others find a module, and acts once it has run."""

    def __init__(self, name: str, act: Callable[[ModuleType], None]) -> None:
        self._name, self._act = name, act
        self._is_asking = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name or self._is_asking:
            return None
        self._is_asking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_asking = False
        if spec is not None and spec.loader is not None:
            spec.loader = _ActingLoader(spec.loader, self._act)  # type: ignore[assignment]
        return spec


class _ActingLoader:
    def __init__(self, loader: Any, act: Callable[[ModuleType], None]) -> None:
        self._loader, self._act = loader, act

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        self._act(module)

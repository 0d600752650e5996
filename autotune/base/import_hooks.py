"""Runs a function when some other code imports a module, and finds a module's attributes by name."""

import contextlib
import functools
import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Action = Callable[[ModuleType], None]


def when_imported(name: str, act: Action) -> Callable[[], None]:
    """Call `act` now if the module is loaded, or else when it is. Returns a function that cancels the call."""
    finder = _Finder(name, act)
    if module := sys.modules.get(name):
        act(module)
    else:
        sys.meta_path.insert(0, finder)
    return finder.remove


class _Finder:
    """An entry of `sys.meta_path` that lets the other finders locate the module, and wraps their loader."""

    def __init__(self, name: str, act: Action) -> None:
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
            spec.loader = _Loader(spec.loader, self._loaded)  # type: ignore[assignment]
        return spec

    def remove(self) -> None:
        with contextlib.suppress(ValueError):
            sys.meta_path.remove(self)

    def _loaded(self, module: ModuleType) -> None:
        if self in sys.meta_path:
            self.remove()
            self._act(module)


class _Loader:
    def __init__(self, loader: Any, then: Action) -> None:
        self._loader, self._then = loader, then

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        self._then(module)


def find_attribute(module: ModuleType | None, qualified_name: str) -> Any:
    """What a module holds under a dotted name, or None."""
    return functools.reduce(lambda found, part: getattr(found, part, None), qualified_name.split("."), module)

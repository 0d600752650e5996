"""In a worker, each of the user's modules is a shell that fetches its members from the caller as they are wanted."""

from __future__ import annotations

import sys
import threading
import types
from collections.abc import Callable, Collection
from importlib.machinery import ModuleSpec
from typing import Any

from autotune.fingerprint import is_installed

Fetch = Callable[[str, str | None], Any]


class Borrower:
    """An import hook, for one tuning. `fetch(module, None)` gives a shell, and `fetch(module, name)` a member."""

    def __init__(self, modules: Collection[str], fetch: Fetch) -> None:
        self.fetch, self._modules = fetch, modules

    def __enter__(self) -> None:
        self._before = set(sys.modules)
        sys.meta_path.insert(0, self)

    def __exit__(self, *error: object) -> None:
        sys.meta_path.remove(self)
        for name in set(sys.modules) - self._before:  # Those that were really imported may hold shells.
            if name in self._modules or (self._modules and not is_installed(name)):
                del sys.modules[name]

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        is_lent = name in self._modules and not unpacking.is_under_way
        return ModuleSpec(name, self) if is_lent else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> Any:
        return self.fetch(spec.name, None)

    def exec_module(self, module: types.ModuleType) -> None:
        pass


class _Unpacking(threading.local):
    is_under_way = False  # Nothing can be fetched then.


unpacking = _Unpacking()


def make_shell(attributes: dict[str, Any], members: list[str]) -> types.ModuleType:
    shell = types.ModuleType(name := attributes.get("__name__", ""))

    def borrow(member: str) -> Any:
        borrower = next((finder for finder in sys.meta_path if isinstance(finder, Borrower)), None)
        if member not in members or borrower is None or unpacking.is_under_way:
            raise AttributeError(f"module {name!r} has no attribute {member!r}")
        return vars(shell).setdefault(member, borrower.fetch(name, member))

    vars(shell).update(attributes, __builtins__=__builtins__, __getattr__=borrow, __dir__=lambda: members)
    return shell

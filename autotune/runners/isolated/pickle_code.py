"""Pickles the user's functions by value with the globals that they use, and lets a worker fetch modules on demand.

Importing the user's modules in the worker would run them again, and would miss changes made to them since.
"""

from __future__ import annotations

import contextlib
import importlib
import linecache
import marshal
import sys
import threading
import types
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from typing import Any

from autotune.core.bytecode import global_names, nested
from autotune.core.fingerprint import closure_of, is_installed
from autotune.core.toolchains import Reduction

_MODULE_ATTRIBUTES = ("__name__", "__package__", "__path__", "__file__")
_FUNCTION_ATTRIBUTES = ("__qualname__", "__module__", "__doc__", "__annotations__", "__dict__")


class Namespace:
    """A module's globals. Unless the worker imports the module, they arrive empty, and each function adds its own."""

    def __init__(self, variables: dict[str, Any], may_import: Callable[[str], bool]) -> None:
        name = variables.get("__name__", "")
        self.variables = variables
        self.is_module = getattr(sys.modules.get(name), "__dict__", None) is variables
        self.is_imported = self.is_module and may_import(name)

    def __reduce__(self) -> Reduction:
        if self.is_imported:
            return importlib.import_module, (self.variables["__name__"],)
        attributes = {name: self.variables[name] for name in _MODULE_ATTRIBUTES if name in self.variables}
        return make_module_proxy, (attributes, list(self.variables) if self.is_module else [])


class Functions:
    """The reducers of functions and modules for one pickle stream. With `trusts_imports`, only `__main__` is copied."""

    def __init__(self, *, trusts_imports: bool) -> None:
        self._trusts_imports = trusts_imports
        self._namespaces: dict[int, Namespace] = {}
        self._files: set[str] = set()
        self._nowhere = Namespace({}, bool)

    def goes_by_value(self, module: str) -> bool:
        if module == "__main__" or module not in sys.modules:
            return True
        if self._trusts_imports or is_installed(module):
            return False
        spec = getattr(sys.modules[module], "__spec__", None)
        return spec is None or str(spec.origin or ".py").endswith(".py")  # Not native code.

    def reduce_module(self, module: types.ModuleType) -> Reduction:
        return _same, (self._namespace(vars(module)),)

    def reduce_function(self, fn: types.FunctionType) -> Reduction:
        code = fn.__code__
        source = None if code.co_filename in self._files else linecache.getlines(code.co_filename, fn.__globals__)
        self._files.add(code.co_filename)
        # Through marshal, since cloudpickle drops the file name, by which Triton and TileLang find the source.
        parts = self._namespace(fn.__globals__), fn.__name__, fn.__defaults__, fn.__kwdefaults__, fn.__closure__
        attributes = {name: getattr(fn, name) for name in _FUNCTION_ATTRIBUTES}
        state = attributes, self.variables(fn, global_names(code))
        return _make_function, (marshal.dumps(code), source, *parts), state, None, None, _fill_function

    def variables(self, fn: types.FunctionType, names: Iterable[str]) -> list[Variable]:
        """These globals of a function, and the members that it may take from modules that go by value."""
        if (own := self._namespace(fn.__globals__)).is_imported:
            return []
        found = [Variable(own, name, fn.__globals__[name]) for name in names if name in fn.__globals__]
        mentioned = {name for code in nested(fn.__code__) for name in code.co_names}
        values = [variable.value for variable in found] + list(closure_of(fn).values())
        visited = set()
        while values:
            if isinstance(module := values.pop(), types.ModuleType) and module not in visited:
                visited.add(module)
                members = mentioned & vars(module).keys()
                namespace = self._nowhere
                if self.goes_by_value(module.__name__):
                    namespace = self._namespace(vars(module))
                else:  # Only importing a submodule makes it an attribute of its package.
                    members = {name for name in members if sys.modules.get(f"{module.__name__}.{name}")}
                found += [Variable(namespace, name, vars(module)[name]) for name in sorted(members)]
                values += [vars(module)[name] for name in members]
        return found

    def _namespace(self, variables: dict[str, Any]) -> Namespace:
        if id(variables) not in self._namespaces:
            may_import = lambda name: self._trusts_imports and not self.goes_by_value(name)
            self._namespaces[id(variables)] = Namespace(variables, may_import)
        return self._namespaces[id(variables)]


@dataclass(frozen=True)
class Variable:
    """A global variable, which sets itself in its namespace as it is unpickled."""

    namespace: Namespace
    name: str
    value: Any

    def __reduce__(self) -> Reduction:
        return setattr, (self.namespace, self.name, self.value)


def reduce_cell(cell: types.CellType) -> Reduction:
    """Pickle a closure's cell. Unlike cloudpickle's reducer, this lets two closures go on sharing a variable."""
    with contextlib.suppress(ValueError):  # Not assigned yet.
        return _make_cell, (), [cell.cell_contents], None, None, _fill_cell
    return _make_cell, ()


def _make_function(
    marshalled: bytes,
    source: list[str] | None,
    module: types.ModuleType,
    name: str,
    defaults: tuple[Any, ...] | None,
    keyword_defaults: dict[str, Any] | None,
    closure: tuple[types.CellType, ...] | None,
) -> types.FunctionType:
    code = marshal.loads(marshalled)
    if source:  # With no time of modification, the lines are never checked against a file.
        linecache.cache[code.co_filename] = sum(map(len, source)), None, source, code.co_filename
    fn = types.FunctionType(code, vars(module), name, defaults, closure)
    fn.__kwdefaults__ = keyword_defaults
    return fn


def _fill_function(fn: types.FunctionType, state: tuple[dict[str, Any], object]) -> None:
    for name, value in state[0].items():
        setattr(fn, name, value)


def _make_cell() -> types.CellType:
    return types.CellType()


def _fill_cell(cell: types.CellType, contents: list[Any]) -> None:
    [cell.cell_contents] = contents


def _same(value: Any) -> Any:
    return value


Fetch = Callable[[str, str | None], Any]


class RemoteImporter:
    """A worker's import hook. `fetch(module, None)` gets a proxy of a module, and `fetch(module, name)` a member."""

    def __init__(self, modules: Collection[str], fetch: Fetch) -> None:
        self.fetch, self._modules = fetch, modules

    def __enter__(self) -> None:
        self._before = set(sys.modules)
        sys.meta_path.insert(0, self)

    def __exit__(self, *error: object) -> None:
        sys.meta_path.remove(self)
        for name in set(sys.modules) - self._before:  # A module that was really imported may refer to proxies.
            if name in self._modules or (self._modules and not is_installed(name)):
                del sys.modules[name]

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        is_proxied = name in self._modules and not unpacking.is_under_way
        return ModuleSpec(name, self) if is_proxied else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> Any:
        return self.fetch(spec.name, None)

    def exec_module(self, module: types.ModuleType) -> None:
        pass


class _Unpacking(threading.local):
    is_under_way = False  # Nothing can be fetched then.


unpacking = _Unpacking()


def make_module_proxy(attributes: dict[str, Any], members: list[str]) -> types.ModuleType:
    proxy = types.ModuleType(name := attributes.get("__name__", ""))

    def fetch_member(member: str) -> Any:
        importer = next((finder for finder in sys.meta_path if isinstance(finder, RemoteImporter)), None)
        if member not in members or importer is None or unpacking.is_under_way:
            raise AttributeError(f"module {name!r} has no attribute {member!r}")
        return vars(proxy).setdefault(member, importer.fetch(name, member))

    vars(proxy).update(attributes, __builtins__=__builtins__, __getattr__=fetch_member, __dir__=lambda: members)
    return proxy

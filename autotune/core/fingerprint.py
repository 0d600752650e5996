"""Hashes code and values by content, so that the hash is the same in another process or folder.

A function's fingerprint covers the helpers that it calls and the values that it closes over, but not its line number or
path. State that the code itself changes, such as a call counter, is left out. Installed libraries count by name and
version.
"""

import contextlib
import enum
import functools
import hashlib
import importlib.util
import itertools
import math
import numbers
import os
import sys
import types
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from autotune.base.cycles import Visits
from autotune.core import former_hashes, toolchains
from autotune.core.bytecode import changed_names, global_names, imports, nested, without_docstring, without_prose

Json = Any

_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, slice, type(...))
_STANDARD_LIBRARY = os.path.dirname(os.__file__)
_ALWAYS_LIBRARIES = ("autotune", "profiler", "numpy", "torch", "triton")
_DEEPEST, _MOST_PARTS = 40, 32
# Stored hashes name our public objects by the modules that they were first released in. Never change these.
_RELEASED_MODULES = {
    **dict.fromkeys(("Report", "Trial", "TuningError"), "autotune.results"),
    "FileConflict": "autotune.source.guard",
    "Space": "autotune.space",
    "mode": "autotune.modes",
}


@dataclass(frozen=True)
class Fingerprint:
    digest: str
    names: frozenset[str]  # Every global and attribute name that the code mentions.
    parts: Mapping[str, str]  # A short hash of each function and constant in it, by name, to tell what has changed.
    has_prose: bool  # Docstrings or comments were left out, which the first release hashed.


def fingerprint(value: object, *, beside: Iterable[object] = (), prose: bool = False) -> Fingerprint:
    """The fingerprint of a value. `beside` is other code that runs with it, and may change the state that it reads.

    With `prose`, docstrings count, as they do in all the hashes that the first release stored.
    """
    describer = _Describer(value, frozenset(), prose=prose)
    text = describer.describe(value)
    if describer.values_read:
        others = _Describer(value, frozenset())
        others.describe(tuple(beside))
        if state := describer.values_read & _state_of({*describer.functions, *others.functions}):
            describer = _Describer(value, frozenset(state), prose=prose)
            text = describer.describe(value)
    parts = {name: digest(part)[:6] for name, part in itertools.islice(describer.parts.items(), _MOST_PARTS)}
    return Fingerprint(digest(text), frozenset(describer.names), parts, describer.has_prose)


def code_hash(value: object, *, beside: Sequence[object] = ()) -> str:
    """The hash to store for a value. What the first release stored for it is recognised from now on."""
    found = fingerprint(value, beside=beside)
    former = fingerprint(value, beside=beside, prose=True) if found.has_prose else found
    return former_hashes.pair(found.digest, former.digest)


def combined_hash(text: str) -> str:
    """The hash to store for a text that holds results of `code_hash`."""
    return former_hashes.pair(digest(text), digest(former_hashes.as_former(text)))


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]


def encode(value: object, visits: Visits | None = None) -> Json:
    """A value as JSON. Encodings are only compared with each other, and never decoded."""
    if value is None or type(value) in (int, bool, str):
        return value
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, str):
        return str(value)
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value) if math.isfinite(value) else str(float(value))
    if isinstance(value, (tuple, list)):
        visits = visits or Visits()
        if name := visits.enter(value):
            return name
        items = [encode(item, visits) for item in value]
        visits.leave(value)
        return items
    if type(value).__name__ == "dtype":
        return str(value)
    return f"{getattr(value, '__name__', type(value).__name__)}#{code_hash(value)}"


def _state_of(functions: Iterable[types.FunctionType]) -> set[str]:
    constructors = ("__init__", "__post_init__")
    return {name for fn in functions if fn.__name__ not in constructors for name in changed_names(fn.__code__)}


class _SetInItself(Exception):
    """A set's items lead back to the set, so their order would depend on itself."""


class _Describer:
    """Describes a value, and everything that it refers to, as text.

    `sorting` has the ids of the sets whose order this description helps to decide. With None, sets are left out.
    """

    def __init__(
        self, root: object, state: frozenset[str], sorting: tuple[int, ...] | None = (), *, prose: bool = True
    ) -> None:
        self._own_package = own_package_of(root)
        self._state, self._sorting = state, sorting
        self._seen: dict[int, tuple[int, object]] = {}
        self._depth = 0
        self.functions: list[types.FunctionType] = []
        self.values_read: set[str] = set()
        self.names: set[str] = set()
        self.parts: defaultdict[str, str] = defaultdict(str)
        self._prose, self.has_prose = prose, False

    def describe_source(self, source: str) -> str:
        whole = without_comments(source)
        text = whole if self._prose else without_comments(without_prose(source))
        self.has_prose |= text != whole
        return text

    def describe(self, value: Any) -> str:
        if type(value) in _PLAIN:
            return repr(value)
        if isinstance(value, (tuple, frozenset)):  # Whether two equal tuples are one object is an accident.
            return self._collection(value)
        if id(value) in self._seen:
            return f"@{self._seen[id(value)][0]}"
        self._seen[id(value)] = len(self._seen), value
        self._depth += 1
        text = self._object(value) if self._depth < _DEEPEST else "..."
        self._depth -= 1
        return text

    def _collection(self, items: Iterable[object]) -> str:
        if isinstance(items, (set, frozenset)):
            items = self._sorted(items)
        return f"({','.join(map(self.describe, items))})"

    def _sorted(self, items: Iterable[object]) -> list[object]:
        if (outer := self._sorting) is None:
            return []
        if id(items) in outer:
            raise _SetInItself
        try:
            return sorted(items, key=lambda item: self._sort_key(item, (*outer, id(items))))
        except _SetInItself:
            if outer:
                raise
            return sorted(items, key=lambda item: self._sort_key(item, None))

    def _sort_key(self, item: object, sorting: tuple[int, ...] | None) -> str:
        return _Describer(None, self._state, sorting, prose=self._prose).describe(item)

    def _object(self, value: Any) -> str:
        kind = type(value)
        if isinstance(value, (list, set)):
            return self._collection(value)
        if isinstance(value, dict):
            return self._collection(value.items())
        if isinstance(value, types.CodeType):
            body = (value.co_code, value.co_consts) if self._prose else without_docstring(value)
            self.has_prose |= body[1] is not value.co_consts
            shape = value.co_argcount, value.co_kwonlyargcount, value.co_varnames, value.co_freevars
            return self._collection((*body, value.co_names, shape))
        if isinstance(value, types.ModuleType):
            return _library_name(value.__name__, value.__name__) if self._is_library(value.__name__) else "module"
        if isinstance(value, types.FunctionType) and not self._is_library(value.__globals__.get("__name__")):
            return self.describe_function(value, self.describe(value.__code__))
        if isinstance(value, types.MethodType):
            return self._collection((value.__func__, value.__self__))
        if isinstance(value, functools.partial):
            return self._collection((value.func, value.args, value.keywords))
        if isinstance(value, (staticmethod, classmethod, property)):
            return self.describe(value.fget if isinstance(value, property) else value.__func__)
        if isinstance(value, enum.Enum):
            return f"{kind.__name__}.{value.name}={self.describe(value.value)}"
        if isinstance(value, type):
            return self._class(value)
        if (text := self._wrapper(value)) is not None:
            return text
        if isinstance(value, (types.FunctionType, types.BuiltinFunctionType)) or kind.__name__ == "ufunc":
            return _library_name(getattr(value, "__module__", None) or "", value.__name__)
        return self._instance(value)

    def _wrapper(self, value: Any) -> str | None:
        """The text for a decorated function, or None for any other value."""
        for toolchain in toolchains.loaded():
            if (text := toolchain.fingerprint(value, self)) is not None:
                return text
        if "CustomOpDef" in toolchains.class_names(value):  # By name, so that torch is not imported.
            return self.describe(getattr(value, "_init_fn", None))
        wrapped = _attributes(value).get("__wrapped__") if callable(value) else None
        return None if wrapped is None else self.describe(wrapped)

    def describe_function(self, fn: types.FunctionType, code: str, mutable: bool = True) -> str:
        if mutable:
            self.functions.append(fn)
        self.parts[f"{fn.__name__}()"] += code
        names = list(dict.fromkeys(name for inner in nested(fn.__code__) for name in inner.co_names))
        self.names.update(names)
        scope = {name: fn.__globals__[name] for name in global_names(fn.__code__) if name in fn.__globals__}
        scope |= closure_of(fn)
        defaults = self.describe(fn.__defaults__) + self._scope(fn.__kwdefaults__ or {})
        code += "".join(self._imported(name, fn.__globals__.get("__package__")) for name in imports(fn.__code__))
        return f"def({code},{defaults},{self._scope(dict(self._with_members(scope, names, set())))})"

    def _imported(self, name: str, package: str | None) -> str:
        """The hash of a user's module that a function imports as it runs. The module may not be loaded yet."""
        try:
            name = importlib.util.resolve_name(name, package)
            top = importlib.util.find_spec(_package(name))
            if _package(name) != self._own_package and (top is None or _is_installed_at(name, top.origin or "")):
                return ""
            spec = importlib.util.find_spec(name)
            with open(spec.origin if spec and spec.origin else "", encoding="utf-8", errors="replace") as file:
                return digest(self.describe_source(file.read()))
        except (ImportError, OSError, ValueError):  # Not a module, or one with no file.
            return ""

    def _with_members(self, scope: Mapping[str, Any], names: list[str], visited: set[int]) -> Iterator[tuple[str, Any]]:
        """The items of a scope, and the members of modules that the code may use, as in `helpers.tile`."""
        for name, value in scope.items():
            yield name, value
            if isinstance(value, types.ModuleType) and id(value) not in visited:
                visited.add(id(value))
                members = {f"{name}.{member}": vars(value)[member] for member in names if member in vars(value)}
                if self._is_library(value.__name__):  # Only a library's device functions are kernel code.
                    others = [each for each in toolchains.loaded() if each.library != _package(value.__name__)]
                    members = {key: m for key, m in members.items() if any(t.is_device_function(m) for t in others)}
                yield from self._with_members(members, names, visited)

    def _scope(self, scope: Mapping[str, Any], *, attributes: bool = False) -> str:
        parts = []
        for path, value in scope.items():
            name = path.rpartition(".")[2]
            if name.startswith("__") and not callable(value):  # Such as __file__ and __name__.
                continue
            # A module's member is a global to its own functions, and an attribute to others.
            spellings = {f".{name}"} if attributes else {name, f".{name}"} if "." in path else {name}
            self.values_read |= spellings
            is_state = not spellings.isdisjoint(self._state) and not isinstance(value, types.ModuleType)
            parts.append("" if is_state else f"{path}={self.describe(value)};")
            if not is_state and (type(value) in _PLAIN or type(value).__name__ == "constexpr"):
                self.parts[path] = parts[-1] if type(value) in _PLAIN else repr(value)
        return "".join(parts)

    def _class(self, cls: type) -> str:
        if self._is_library(cls.__module__):
            return _library_name(cls.__module__, cls.__qualname__)
        members = {name: member for name, member in vars(cls).items() if name[0] != "_" or callable(member)}
        return f"class {cls.__name__}({self.describe(cls.__bases__)},{self._scope(members, attributes=True)})"

    def _instance(self, value: Any) -> str:
        kind = type(value)
        if hasattr(kind, "dtype") and hasattr(kind, "shape") and not isinstance(value, numbers.Number):
            return f"array({value.dtype},{tuple(value.shape)})"  # Data, such as weights, is not code.
        if not self._is_library(kind.__module__) or isinstance(value, types.SimpleNamespace):
            return f"{self.describe(kind)}({self._scope(_attributes(value), attributes=True)})"
        # A library's object is a value if it compares by content, and else a handle, such as a lock.
        is_value = kind.__eq__ is not object.__eq__ or kind.__name__ == "dtype"  # type: ignore[comparison-overlap]
        text = repr(value) if is_value or hasattr(kind, "extra_repr") else ""  # That is a torch.nn.Module.
        return text if text and " at 0x" not in text else kind.__qualname__

    def _is_library(self, module: str | None) -> bool:
        return is_library(module, self._own_package)


def is_library(module: str | None, own_package: str) -> bool:
    return bool(module) and _package(module or "") != own_package and is_installed(module or "")


def own_package_of(root: Any) -> str:
    """The package that a kernel comes from. Its helpers count as the kernel's code even when it is installed."""
    for _ in range(_DEEPEST):
        inner = next((getattr(root, name) for name in ("__wrapped__", "fn", "func") if hasattr(root, name)), None)
        if not callable(inner) and not hasattr(inner, "fn"):
            break
        root = inner
    package = _package(root.__module__ or "") if isinstance(root, types.FunctionType) else ""
    return "" if package in (*_ALWAYS_LIBRARIES, *sys.stdlib_module_names) else package


def _package(module: str) -> str:
    return module.partition(".")[0]


@functools.cache
def is_installed(module: str) -> bool:
    return _is_installed_at(module, getattr(sys.modules.get(module), "__file__", None) or "")


def _is_installed_at(module: str, path: str) -> bool:
    package = _package(module)
    if package in (*_ALWAYS_LIBRARIES, *sys.builtin_module_names):
        return True
    return package != "__main__" and (path.startswith(_STANDARD_LIBRARY) or "-packages" + os.sep in path)


def _library_name(module: str, name: str) -> str:
    version = getattr(sys.modules.get(_package(module)), "__dict__", {}).get("__version__", "")
    module = _RELEASED_MODULES.get(name, module) if _package(module) == "autotune" else module
    return f"{module}:{name}:{version}"


def closure_of(fn: types.FunctionType) -> dict[str, Any]:
    cells = {}
    for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # Not assigned yet.
            cells[name] = cell.cell_contents
    return cells


def _attributes(value: object) -> dict[str, Any]:
    slots = {name: getattr(value, name, None) for name in getattr(type(value), "__slots__", ())}
    return slots | {str(name): item for name, item in getattr(value, "__dict__", {}).items()}


def without_comments(source: str) -> str:
    lines, in_string = [], False
    for line in source.splitlines():
        if in_string or line.lstrip()[:1] not in ("", "#"):
            lines.append(line.rstrip())
            in_string ^= (line.count('"""') + line.count("'''")) % 2 == 1
    return "\n".join(lines)

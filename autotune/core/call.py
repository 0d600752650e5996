"""One call of a kernel, with its arguments by name, and the user's functions that are called with those names."""

from __future__ import annotations

import copy
import dataclasses
import functools
import inspect
import operator
import reprlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from autotune.base.errors import require_known, suggestion

_Kind = inspect.Parameter


@dataclass(frozen=True, eq=False)
class Call:
    """A kernel's arguments. `named` includes defaults. `factory` is the call that made the callable, if any."""

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    named: Mapping[str, Any]
    grid: Any = None
    factory: Call | None = None
    launch: Mapping[str, Any] = field(default_factory=dict)  # What hooks and pruning get beside the arguments.
    may_skip: bool = False  # A backend may raise `Skipped` for a config that is certain to be slow.

    def map(self, change: Callable[[Any], Any]) -> Call:
        """This call with each argument, and each item of a tuple, passed through `change` once."""
        visit = functools.partial(_changed, change, {})
        return dataclasses.replace(
            self,
            args=tuple(map(visit, self.args)),
            kwargs={name: visit(value) for name, value in self.kwargs.items()},
            named={name: visit(value) for name, value in self.named.items()},
        )

    def hook_arguments(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """The dict that a hook gets, as in Triton."""
        return {**self.named, **self.launch, **config}

    def with_names(self, names: Sequence[str]) -> Call:
        """This call of a factory's callable, with these names for its positional arguments. Other calls stay."""
        return self if self.factory is None else call_of_callable(self.factory, self.args, self.kwargs, names)

    def describe(self) -> str:
        return f"({', '.join(f'{name}={_brief(value)}' for name, value in self.named.items())})"

    def with_own_descriptors(self) -> Call:
        """This call with copies of its tensor descriptors, since each config's hook may set their block shapes."""
        return self.map(lambda value: copy_descriptor(value) if is_descriptor(value) else value)


def call_of_callable(
    factory: Call, args: tuple[Any, ...], kwargs: Mapping[str, Any], names: Sequence[str] = ()
) -> Call:
    """A call of the callable that `factory` made. A name that the factory has already used is replaced."""
    named = {argument_name(factory, names, position): value for position, value in enumerate(args)}
    named |= {f"{name}_" if name in factory.named else name: value for name, value in kwargs.items()}
    return Call(args, kwargs, {**factory.named, **named}, factory=factory)


def argument_name(factory: Call, names: Sequence[str], position: int) -> str:
    has_own_name = position < len(names) and names[position] not in factory.named
    return names[position] if has_own_name else f"arg{position}"


def _changed(change: Callable[[Any], Any], results: dict[int, Any], value: Any) -> Any:
    if id(value) not in results:
        items = [_changed(change, results, item) for item in value] if isinstance(value, tuple) else []
        if items and any(map(operator.is_not, items, value)):
            results[id(value)] = value._make(items) if hasattr(value, "_make") else tuple(items)
        else:
            results[id(value)] = change(value)
    return results[id(value)]


def _brief(value: Any) -> str:
    if getattr(value, "shape", ()) and hasattr(value, "dtype"):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    return _BriefRepr().repr(value)


class _BriefRepr(reprlib.Repr):
    def repr_instance(self, x: Any, level: int) -> str:
        """A dataclass is only named. Its own `repr` follows every path through the objects that it links to."""
        return f"{type(x).__name__}(...)" if dataclasses.is_dataclass(x) else super().repr_instance(x, level)


def is_descriptor(value: object) -> bool:
    return hasattr(value, "block_shape") and hasattr(value, "base")


def copy_descriptor(descriptor: Any) -> Any:
    duplicate = copy.copy(descriptor)
    duplicate.block_shape = copy.copy(descriptor.block_shape)
    return duplicate


@dataclass(frozen=True)
class Parameters:
    """A function's parameters, for naming the arguments of its calls."""

    owner: str
    positional: tuple[str, ...] = ()
    keyword_only: tuple[str, ...] = ()
    defaults: Mapping[str, Any] = field(default_factory=dict)
    variadic: str | None = None  # The name of *args.
    any_keyword: bool = False
    options: frozenset[str] = frozenset()  # Keywords that go to the compiler.

    @classmethod
    def of(cls, fn: Callable[..., Any], owner: str) -> Parameters:
        try:
            parameters = inspect.signature(fn).parameters.values()
        except (TypeError, ValueError):  # Native code may not say.
            return cls(owner, variadic="args", any_keyword=True)
        return cls(
            owner,
            tuple(p.name for p in parameters if p.kind in (_Kind.POSITIONAL_ONLY, _Kind.POSITIONAL_OR_KEYWORD)),
            tuple(p.name for p in parameters if p.kind is _Kind.KEYWORD_ONLY),
            {p.name: p.default for p in parameters if p.default is not _Kind.empty},
            next((p.name for p in parameters if p.kind is _Kind.VAR_POSITIONAL), None),
            any(p.kind is _Kind.VAR_KEYWORD for p in parameters),
        )

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.positional, *([self.variadic] if self.variadic else []), *self.keyword_only)

    def name_at(self, position: int) -> str:
        return self.positional[position] if position < len(self.positional) else self.variadic or ""

    def bind(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any], supplied: Collection[str] = (), *, whole: bool = True
    ) -> dict[str, Any]:
        """Name a call's arguments. Names in `supplied` may be missing, and unless `whole` any name may be."""
        named = dict(zip(self.positional, args, strict=False))
        if self.variadic:
            named[self.variadic] = args[len(named) :]
        elif len(args) > len(named):
            raise TypeError(f"{self.owner} takes {len(named)} positional arguments, and got {len(args)}")
        for name in kwargs:
            if name in named and name != self.variadic:
                raise TypeError(f"{self.owner} got two values for the argument {name!r}")
            if not self.any_keyword and name not in self.names and name not in self.options:
                hint = suggestion(name, self.names)
                raise TypeError(f"{self.owner} got an unexpected keyword argument {name!r}. {hint}")
        named.update(kwargs)
        for name in self.names:
            if name not in named and name not in supplied:
                if name in self.defaults:
                    named[name] = self.defaults[name]
                elif whole:
                    raise TypeError(f"{self.owner} is missing the argument {name!r}")
        return {name: named[name] for name in self.names if name in named} | named


class Callback:
    """A user's `where`, `reference` or `manual_check`, which gets the `leading` values and then arguments by name."""

    def __init__(self, role: str, fn: Callable[..., Any], leading: Sequence[str] = ()) -> None:
        if not callable(fn):
            raise TypeError(f"{role} must be a function; got {type(fn).__name__}")
        try:
            signature = inspect.signature(fn)
        except (TypeError, ValueError):
            raise TypeError(f"{role} has no parameter names to read; wrap it in a lambda that has") from None
        try:
            taken = signature.bind_partial(*leading).arguments
        except TypeError:
            raise TypeError(f"{role} must take ({', '.join(leading)}) first; it takes {signature}") from None
        parameters = signature.parameters.values()
        named = [p for p in parameters if p.name not in taken and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self.role, self.fn = role, fn
        self.names = [p.name for p in named]
        self.required = [p.name for p in named if p.default is p.empty]
        self.takes_all = any(p.kind is _Kind.VAR_KEYWORD for p in parameters)
        self._takes_args = not leading and not named and any(p.kind is _Kind.VAR_POSITIONAL for p in parameters)
        self._positional_only = [p.name for p in named if p.kind is _Kind.POSITIONAL_ONLY]
        self._taken = set(taken)
        self._is_plain = not (self.takes_all or self._takes_args or self._positional_only)
        self._name_set = set(self.names)

    def __call__(self, call: Call | None, values: Mapping[str, Any], *leading: Any) -> Any:
        if self._is_plain and values.keys() >= self._name_set:  # The usual case. A filter may get millions of calls.
            return self.fn(*leading, **{name: values[name] for name in self.names})
        chosen = {name: values[source] for name, source in self.sources(call, values).items()}
        first = [chosen.pop(name) for name in self._positional_only if name in chosen]
        if self._takes_args and call is not None:
            return self.fn(*call.args, **(call.kwargs if self.takes_all else {}))
        if self.takes_all:
            chosen |= {name: value for name, value in values.items() if name not in {*self.names, *self._taken}}
        return self.fn(*leading, *first, **chosen)

    def sees_only(self, names: Collection[str], call: Call) -> bool:
        """Whether the function gets no value but these, and so nothing of the call."""
        others = [name for name in self.names if name not in names]
        return not (self.takes_all or self._takes_args or any(n in self.required or n in call.named for n in others))

    def sources(self, call: Call | None, known: Collection[str]) -> dict[str, str]:
        """For each parameter, the name of the value that it gets."""
        sources = {name: name for name in self.names if name in known}
        unknown = [name for name in self.required if name not in known]
        if unknown and call is not None and call.factory is not None:
            # The author of a callback cannot always know what a factory's callable names its arguments.
            spare = [name for name in call.named if name not in call.factory.named and name not in sources]
            sources.update(zip(unknown, spare, strict=False))
        if missing := [name for name in unknown if name not in sources]:
            require_known(missing, known, self.role, "an argument of this call")
        return sources

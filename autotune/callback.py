"""Call a user's function with just the values that it names."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from autotune.call import Call
from autotune.names import require_known

_Kind = inspect.Parameter


class Callback:
    """`where`, `reference` or `manual_check`. The first `leading` parameters are given by position."""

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

    def __call__(self, call: Call | None, values: Mapping[str, Any], *leading: Any) -> Any:
        chosen = {name: values[source] for name, source in self.sources(call, values).items()}
        first = [chosen.pop(name) for name in self._positional_only if name in chosen]
        if self._takes_args and call is not None:
            return self.fn(*call.args, **(call.kwargs if self.takes_all else {}))
        if self.takes_all:
            chosen |= {name: value for name, value in values.items() if name not in {*self.names, *self._taken}}
        return self.fn(*leading, *first, **chosen)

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

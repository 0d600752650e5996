"""The warm path: from a call's arguments to the function that handles it, by generated code and one lookup.

Calls have a form: how many arguments are positional, which are keywords, and the type of each. For each form a
function is generated that has no loop and no branch on types. For `add[grid](x, y, n=n)` it is like this:

    def entry(grid, args, kwargs):
        try:
            v0, v1 = args
            v2 = kwargs["n"]
            fits = len(kwargs) == 1 and type(v0) is Tensor and type(v1) is Tensor and type(v2) is int
            hit = table[device(), v0.dtype, v0.data_ptr() & 15 == 0, ..., v2] if fits else route
        except Exception:
            hit = route
        return hit(grid, args, kwargs)
"""

import itertools
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass
from typing import Any

from autotune.base.bounded import remember
from autotune.core.codegen import CodeBuilder, GuardExprs, Handler, unpack
from autotune.recording import layout
from profiler.untraced import untraced

_VARIED_AFTER = 16
# Makes a handler from the guards. A variable that is itself a guard has the same value in all the handler's calls.
HandlerFactory = Callable[[Collection[str]], Handler]


@dataclass
class _Form:
    entry: Handler
    spread: Callable[..., Any]
    key_of: Callable[[Any, tuple[Any, ...], dict[str, Any]], Hashable]
    guards: Collection[str]
    misses: int
    is_recorded: bool


class Dispatcher:
    """A table of handlers. `entry` calls the handler of an earlier call with equal guards, or else `miss`.

    `spread(grid, *args, **kwargs)` does the same, and spares a caller that has no `args` yet a frame of its own.
    """

    def __init__(self, guards: GuardExprs, name_at: Callable[[int], str], miss: Handler) -> None:
        self._guards, self.name_at, self.miss = guards, name_at, miss
        self._forms: dict[Hashable, _Form] = {}
        self._form_numbers = itertools.count()
        self.table: dict[Hashable, Handler] = {}
        self._key_ids: dict[Hashable, str | None] = {}  # The cache key behind each entry of the table.
        self.entry: Handler = self._route
        self.spread: Callable[..., Any] = self._route_spread

    def reset(self) -> None:
        """Forget everything, after the guards have changed. An old `entry` that is still held then misses."""
        self.drop(None)
        self._forms.clear()
        self.entry, self.spread = self._route, self._route_spread

    def drop(self, key_id: str | None) -> None:
        """Forget the calls of one cache key, or with None all calls."""
        for key in [key for key, owner in self._key_ids.copy().items() if key_id in (None, owner)]:
            self.table.pop(key, None)
            self._key_ids.pop(key, None)

    def remember(
        self,
        grid: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        handler_for: HandlerFactory,
        key_id: str | None = None,
        is_recorded: bool = False,
    ) -> None:
        """Add a handler for the calls whose guards equal this call's. If it `is_recorded`, for its very repeats."""
        form = self._forms.get(label := _label(args, kwargs))
        if form is None or form.misses == _VARIED_AFTER or form.is_recorded != is_recorded:
            form = self._generate(args, kwargs, form.misses if form else 0, is_recorded)
            remember(self._forms, label, form)
        form.misses += 1
        handler = handler_for(form.guards)
        try:
            remember(self._key_ids, key := form.key_of(grid, args, kwargs), key_id)
            remember(self.table, key, handler)
        except (TypeError, RuntimeError):  # An unhashable value, or no strides: such calls keep going to `miss`.
            return
        self.entry, self.spread = form.entry, form.spread

    @untraced
    def _route(self, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Handle a call that is new, or whose form differs from the latest."""
        try:
            form = self._forms[_label(args, kwargs)]
            handler = self.table[form.key_of(grid, args, kwargs)]
            self.entry, self.spread = form.entry, form.spread
        except Exception:  # If the arguments are invalid, `miss` raises a clear error.
            handler = self.miss
        return handler(grid, args, kwargs)

    @untraced
    def _route_spread(self, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.entry(grid, args, kwargs)

    def _generate(self, args: tuple[Any, ...], kwargs: dict[str, Any], misses: int, is_recorded: bool) -> _Form:
        code = CodeBuilder(varied=misses >= _VARIED_AFTER and not is_recorded)
        slots, lines = unpack(args, kwargs, self.name_at)
        guards = dict.fromkeys([code.constant(next(self._form_numbers)), *self._guards(slots, code)])
        if is_recorded:
            guards = layout.with_guards(guards, slots, code)
        key = f"({', '.join(guards)},)"
        key_of = code.function("grid, args, kwargs", [*lines, f"return {key}"])
        fits = [f"len(kwargs) == {len(kwargs)}" if kwargs else "not kwargs"]
        fits += [f"type({slot.variable}) is {code.constant(type(slot.value))}" for slot in slots]
        table, route = code.constant(self.table), code.constant(self._route)
        lookup = [*lines, f"hit = {table}[{key}] if {' and '.join(fits)} else {route}"]
        body = ["try:", *(f" {line}" for line in lookup), "except Exception:", f" hit = {route}"]
        body.append("return hit(grid, args, kwargs)")
        entry, spread = (
            untraced(code.function(each, body)) for each in ("grid, args, kwargs", "grid, /, *args, **kwargs")
        )
        return _Form(entry, spread, key_of, guards, misses, is_recorded)


def _label(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
    return *map(type, args), *kwargs, *map(type, kwargs.values())

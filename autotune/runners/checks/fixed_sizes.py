"""Finds a block size that was left in a kernel's code as a number when the kernel was made tunable."""

import ast
import contextlib
import functools
import inspect
import textwrap
import tokenize
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from autotune.core.faults import ConfigFailed
from autotune.runners.launcher import LoadedConfig, TrialLauncher
from autotune.runners.purity import is_pure
from profiler.ballots import is_block

_CHOICES = ast.Compare, ast.Dict, ast.Set, ast.pattern  # A number in these may single out a config on purpose.


class FixedSizes:
    def __init__(self, function: Any) -> None:
        self._function = function

    def among(self, configs: Sequence[Mapping[str, Any]], sizes: Collection[int] = ()) -> dict[str, int]:
        """Each parameter that varies, and for which the code has just one of its values, with that value.

        A number that is written twice, or is one of the call's `sizes`, is more likely a dimension.
        """
        counts = Counter(node.value for node in ast.walk(self._body) if isinstance(node, ast.Constant))
        fixed = {}
        for name in configs[0]:
            values = {each[name] for each in configs if is_block(each.get(name))}
            found = [each for each in _numbers(self._body, name) if each in values and counts[each] == 1]
            if len(values) > len(found) == 1 and found[0] not in sizes:
                fixed[name] = found[0]
        return fixed

    @functools.cached_property
    def _body(self) -> ast.Module:
        try:  # Of the code, since that of a function would be the source of what it wraps.
            [definition] = ast.parse(textwrap.dedent(inspect.getsource(self._function.__code__))).body
        except (AttributeError, OSError, SyntaxError, ValueError, tokenize.TokenError):  # No source, or an edited one.
            return ast.Module([], [])
        return ast.Module(definition.body if isinstance(definition, ast.FunctionDef) else [], [])


def _numbers(node: ast.AST, parameter: str) -> Iterator[Any]:
    """The constants in some code, but for those that select data or go with the parameter: `x[:64]`, `BLOCK // 64`."""
    children = [] if isinstance(node, _CHOICES) else list(ast.iter_child_nodes(node))
    has_parameter = any(isinstance(child, ast.Name) and child.id == parameter for child in children)
    if not has_parameter and not isinstance(node, ast.Slice):
        yield from (child.value for child in children if isinstance(child, ast.Constant))
    for child in children:
        yield from _numbers(child, parameter)


def ignores(launcher: TrialLauncher, loaded: LoadedConfig, parameter: str) -> bool:
    """Whether a pure function still runs when a parameter's value is one that raises on any use."""
    run = getattr(loaded.compiled, "run", None)
    if not isinstance(run, functools.partial) or parameter not in run.keywords or launcher.has_hooks(loaded):
        return False
    if is_pure(run, loaded.call.named.values()):
        changes: Any = {"run": functools.partial(run, **{parameter: _Unusable()})}
        with contextlib.suppress(ConfigFailed):
            launcher.run(replace(loaded, compiled=replace(loaded.compiled, **changes)))  # type: ignore[type-var]
            return True
    return False


class _Unusable:
    """Unlike `object()`, it cannot even be compared, tested or printed."""

    __bool__ = __eq__ = __ne__ = __repr__ = None  # type: ignore[assignment]

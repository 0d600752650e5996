"""Match what `reference` returned to the arguments that it is the answer for."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from autotune.names import require_known
from profiler.closeness import is_numeric
from profiler.tensors import as_tensor

_HOW = "Name them with outputs=[...], or return {argument name: tensor} from reference."


def place(
    expected: Any, arguments: Mapping[str, Any], outputs: Sequence[str], *, named: bool, inputs: Collection[str]
) -> list[str]:
    """The argument for each part of `expected`.

    `outputs` are those that the user `named`, or else those seen to be written. Too few are seen when a config
    does nothing, or the answer is already there; then the rest are told by shape, and `inputs` come last.
    """
    if isinstance(expected, Mapping):
        require_known(map(str, expected), arguments, "reference's result", "an argument of the kernel")
        if named and (missing := [name for name in outputs if name not in expected]):
            raise ValueError(f"outputs names {missing[0]!r}, and reference gives nothing for it")
        return list(outputs if named else expected)
    parts = _parts(expected, arguments, outputs)
    if len(parts) == len(outputs):
        return list(outputs)

    too_many = len(outputs) > len(parts)
    pool = () if named else outputs if too_many else [name for name, value in arguments.items() if _shape(value)]
    fits = [
        names
        for names in itertools.combinations(pool, len(parts))
        if (too_many or set(outputs) <= set(names))
        and all(_shape(arguments[name]) == _shape(part) for name, part in zip(names, parts, strict=True))
    ]
    if not fits or (too_many and len(fits) > 1):
        raise ValueError(
            f"reference returned {len(parts)} value(s) of shape {', '.join(_shape(part) or '?' for part in parts)}, "
            f"and the outputs are: {', '.join(outputs) or 'none that were seen to change'}. {_HOW}"
        )
    return list(max(reversed(fits), key=lambda names: sum(name not in inputs for name in names)))


def arrange(expected: Any, arguments: Mapping[str, Any], names: Sequence[str]) -> Any:
    """Those arguments, in the structure of `expected`."""
    if isinstance(expected, Mapping):
        return {name: arguments[name] for name in expected}
    if _parts(expected, arguments, names) is expected:
        return tuple(arguments[name] for name in names)
    return arguments[names[0]]


def require_same_shapes(expected: Any, arguments: Mapping[str, Any], names: Sequence[str]) -> None:
    """An argument's shape is the same under every config, so a difference is the reference's mistake."""
    parts = [expected[name] for name in names] if isinstance(expected, Mapping) else _parts(expected, arguments, names)
    for name, part in zip(names, parts, strict=True):
        if _shape(arguments[name]) != _shape(part):
            raise ValueError(
                f"reference gives shape {_shape(part) or type(part).__name__} for the output {name!r}, which has "
                f"shape {_shape(arguments[name])}. Reshape it, or if that is not the output: {_HOW}"
            )


def _parts(expected: Any, arguments: Mapping[str, Any], outputs: Sequence[str]) -> Sequence[Any]:
    """A tuple is one answer for each output, unless the only output is itself a tuple."""
    one_tuple = len(outputs) == 1 and isinstance(arguments[outputs[0]], (tuple, list))
    return expected if isinstance(expected, (tuple, list)) and not one_tuple else [expected]


def _shape(value: Any) -> str | None:
    is_array = hasattr(value, "shape") and is_numeric(value)
    return str(tuple(as_tensor(value).shape)) if is_array else None

"""Says in words what a binary was compiled for, so that a warning can name what another binary has different."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import triton
from triton._C.libtriton import get_cache_invalidating_env_vars
from triton.compiler import make_backend

from autotune.backends.triton.backend import compiler_options, triton_revision
from autotune.core.fingerprint import digest

_TARGET, _COMPILER, _CODE = "the target", "the compiler", "the source"


def facts_of(source: Any, metadata: Mapping[str, Any]) -> dict[str, str]:
    """From a compiled kernel's `src` and `metadata`."""
    target = metadata["target"]
    assembler = make_backend(target).hash()
    facts = {
        _TARGET: f"{target.backend} {target.arch}",
        _COMPILER: f"triton {triton.__version__}+{digest(triton_revision() + assembler)}",
        _CODE: source.fn.cache_key[:12],
        **{f"${name}": str(value) for name, value in get_cache_invalidating_env_vars().items()},
    }
    for place, (name, kind) in enumerate(source.signature.items()):
        facts[name] = _argument(source, (place,), kind)
    for name in sorted(compiler_options() & metadata.keys() - {"extern_libs", *facts}):  # That one holds paths.
        facts[name] = json.dumps(metadata[name], default=vars)
    return facts


def differences(here: Mapping[str, str], stored: Iterable[Mapping[str, str]]) -> dict[str, str]:
    """For each fact that keeps the nearest stored binary from serving: a clause that says so."""

    def differing(there: Mapping[str, str]) -> list[str]:
        return [name for name in {**here, **there} if here.get(name) != there.get(name)]

    def distance(there: Mapping[str, str]) -> tuple[object, ...]:
        names = differing(there)
        return *(name in names for name in (_TARGET, _COMPILER, _CODE)), len(names)

    names = differing(nearest := min(stored, key=distance))
    names = [name for name in (_TARGET, _COMPILER, _CODE) if name in names][:1] or names  # It explains the rest.
    return {name: f"{name} is {here.get(name, 'not set')}, not {nearest.get(name, 'unset')}" for name in names}


def _argument(source: Any, path: tuple[int, ...], kind: Any) -> str:
    if isinstance(kind, tuple):
        return f"({', '.join(_argument(source, (*path, place), item) for place, item in enumerate(kind))})"
    if kind == "constexpr":
        value = source.constants.get(path)
        return str(getattr(value, "__name__", value))
    attributes = dict(map(tuple, source.attrs.get(path) or ()))
    is_pointer, divisor = kind.startswith("*"), attributes.pop("tt.divisibility", None)
    if divisor:
        kind = f"a {kind} aligned to {divisor} bytes" if is_pointer else f"an {kind} divisible by {divisor}"
    elif path in source.attrs and kind[0] in "*iu" and kind != "u1":  # Triton has looked at its value.
        kind = f"an unaligned {kind}" if is_pointer else f"an {kind} indivisible by 16"
    return " ".join([kind, *(f"with {name}={value}" for name, value in attributes.items())])

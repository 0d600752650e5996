"""One point of a search space."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from autotune.core.fingerprint import Json, code_hash, encode


class Config(dict[str, Any]):
    """Parameter values, as a dict that cannot be changed, and the hook that runs before each launch."""

    def __init__(
        self, values: Mapping[str, Any], pre_hook: Callable[..., object] | None = None, origin: Any = None
    ) -> None:
        super().__init__(values)
        self.pre_hook = pre_hook
        self.origin = origin  # The `triton.Config` that it was written as, if it was.

    @functools.cached_property
    def encoded(self) -> dict[str, Json]:
        """The config as a file holds it. A hook is stored as its fingerprint."""
        encoded = {name: encode(value) for name, value in self.items()}
        return encoded | {"pre_hook": _hook_id(self.pre_hook)} if self.pre_hook else encoded

    @functools.cached_property
    def id(self) -> str:
        return config_id(self.encoded)

    # Pruning functions are written against `triton.Config`.
    @property
    def kwargs(self) -> Mapping[str, Any]:
        return self

    def all_kwargs(self) -> dict[str, Any]:
        return dict(self)

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.keys()) | {value for value in self.values() if isinstance(value, (int, str))})

    def __str__(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.items()) or "(defaults)"

    def __reduce__(self) -> tuple[Any, ...]:
        return Config, (dict(self), self.pre_hook)

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("a config cannot be changed; change a copy, dict(config)")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse


def config_id(encoded: Mapping[str, Json]) -> str:
    return repr(sorted(encoded.items()))


def _hook_id(hook: Callable[..., object]) -> str:
    try:
        return _shared_hook_id(hook)
    except TypeError:  # Not hashable.
        return code_hash(hook)


@functools.lru_cache(maxsize=256)
def _shared_hook_id(hook: Callable[..., object]) -> str:
    return code_hash(hook)

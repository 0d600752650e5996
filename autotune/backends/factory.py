"""The backend for factories: calling the factory with a config is the compile step, and gives the callable to run."""

import weakref
from collections.abc import Hashable
from typing import Any, ClassVar

from autotune.backends.function import FunctionBackend, Opaque
from autotune.core.call import Call, Parameters
from autotune.core.config import Config
from autotune.core.protocols import Kind

_built: weakref.WeakKeyDictionary[Call, weakref.WeakValueDictionary[Hashable, Opaque]] = weakref.WeakKeyDictionary()


class FactoryBackend(FunctionBackend):
    kind: ClassVar[Kind] = "factory"

    def build(self, config: Config, call: Call) -> Opaque:
        assert call.factory is not None
        # A callable may own memory, so it is shared only within one device, and only while it is in use.
        built = _built.setdefault(call.factory, weakref.WeakValueDictionary())
        if (compiled := built.get(key := (self.device(call), config.id))) is None:
            made = self.fn(*call.factory.args, **call.factory.kwargs, **config)
            if not callable(made):
                raise TypeError(f"the factory returned {made!r:.60}; with factory=True it must return a callable")
            compiled = built[key] = self._describe(made)
        return compiled

    def _describe(self, made: Any) -> Opaque:
        return Opaque(made, made, Parameters.of(made, "").positional)

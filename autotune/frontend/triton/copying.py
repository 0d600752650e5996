"""Copies and pickles of `Autotuner` objects, which Triton's own cannot have: its functions hold locks and closures.

Importing this module imports neither Triton nor torch.
"""

import copy
import pickle
import pkgutil
import sys
from collections.abc import Hashable, Mapping
from typing import Any

from autotune.backends.triton.interception import ADOPTED
from autotune.base.import_hooks import find_attribute
from autotune.core.toolchains import Reduction


def reduce_kernel(host: Any, pins: Mapping[Hashable, Any]) -> Reduction:
    """By name, as a function is pickled. A kernel that another process could not import goes by value."""
    module, name = host.base_fn.__module__, host.base_fn.__qualname__
    if module != "__main__" and find_attribute(sys.modules.get(module), name) is host:
        return pkgutil.resolve_name, (f"{module}:{name}",)
    from autotune.runners.isolated.pickling import WorkerPickler

    pickled, tensors = WorkerPickler(trusts_imports=True).pack((host, pins))
    if tensors:
        raise pickle.PicklingError(f"{name} refers to a tensor, and so can only be pickled from a module's top level")
    return _unpickle, (pickled,)


def _unpickle(pickled: bytes) -> Any:
    from autotune.runners.isolated.pickling import WorkerUnpickler

    return _with_pins(*WorkerUnpickler().unpack(pickled))


def _with_pins(clone: Any, pins: Mapping[Hashable, Any]) -> Any:
    """Our winners are left out, since the copy would take them for pins. It finds them in the store."""
    clone.cache.clear()
    clone.cache.update(pins)
    return clone


def _pins_of(host: Any) -> Mapping[Hashable, Any]:
    kernel: Any = vars(host).get(ADOPTED)
    return dict(kernel.pins() if hasattr(kernel, "pins") and kernel._host is host else host.cache)


def _copy(host: Any) -> Any:
    clone = object.__new__(type(host))
    vars(clone).update(vars(host), cache=copy.copy(host.cache), configs=copy.copy(host.configs))
    return _with_pins(clone, _pins_of(host))


def _deepcopy(host: Any, memo: dict[int, Any]) -> Any:
    clone = memo[id(host)] = _copy(host)
    vars(clone).update(copy.deepcopy(vars(clone), memo | {id(host.fn): host.fn}))
    return clone


def _reduce_ex(host: Any, protocol: int) -> Any:
    has_own = any("__reduce__" in vars(cls) for cls in type(host).__mro__[:-1])
    return host.__reduce__() if has_own else reduce_kernel(host, _pins_of(host))


# What Triton's class is given while its objects are adopted.
METHODS = {
    "__copy__": _copy,
    "__deepcopy__": _deepcopy,
    "__reduce_ex__": _reduce_ex,
    "__reduce_for_worker__": lambda host: object.__reduce_ex__(host, pickle.HIGHEST_PROTOCOL),
}

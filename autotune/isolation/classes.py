"""Pickle one of the user's classes by value, which cloudpickle does of its own accord only for `__main__`."""

from __future__ import annotations

import enum
import sys
import threading
from collections.abc import Callable
from typing import Any

import cloudpickle

_registry_lock = threading.Lock()


def reduce_class(cls: type, cloudpickles_reducer: Callable[[type], Any]) -> Any:
    module = sys.modules.get(cls.__module__)
    with _registry_lock:  # The registry is global, so the module is in it for this moment only.
        registers = module is not None and cls.__module__ not in cloudpickle.list_registry_pickle_by_value()
        if registers:
            cloudpickle.register_pickle_by_value(module)
        try:
            reduction = cloudpickles_reducer(cls)
        finally:
            if registers:
                cloudpickle.unregister_pickle_by_value(module)
    if not issubclass(cls, enum.Enum):
        return reduction
    # cloudpickle makes an enum's members without calling its `__init__`.
    make, arguments, state, _, _, set_state = reduction
    members = {m.name: {name: item for name, item in vars(m).items() if not name.endswith("_")} for m in cls}
    return make, arguments, (set_state, state, members), None, None, _fill_enum


def _fill_enum(cls: Any, parts: tuple[Any, Any, dict[str, dict[str, Any]]]) -> None:
    set_state, state, members = parts
    set_state(cls, state)
    for name, attributes in members.items():
        vars(cls[name]).update(attributes)

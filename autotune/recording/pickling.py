"""Pickles kernels and arguments for a later process. No class of ours goes in, so any later release can open them.

What is ours becomes a persistent id: a tuple that starts with its kind. `batch/replay.py` reads those.
"""

import dataclasses
import sys
from types import FunctionType
from typing import Any

import numpy as np
import torch

from autotune.base.import_hooks import find_attribute
from autotune.core.call import Callback
from autotune.core.config import Config
from autotune.core.options import Options
from autotune.core.space import Space
from autotune.core.toolchains import class_names
from autotune.recording.layout import is_plain
from autotune.recording.values import Values
from autotune.runners.isolated.pickling import WorkerPickler

_KERNELS = frozenset({"TunedKernel", "KernelInterface"})


class RecordingPickler(WorkerPickler):
    def __init__(self, values: Values) -> None:
        super().__init__(trusts_imports=True)
        self._values = values
        self.has_code = False  # Bytecode, which only the same release of Python can run.

    def persistent_id(self, value: Any) -> Any:
        if is_plain(value):
            return "tensor", self._values.add(value)
        if isinstance(value, Options):
            return "options", _arguments(value)
        if isinstance(value, Space):
            return "space", [(dict(each.axes), [where.fn for where in each.filters]) for each in value.products]
        if isinstance(value, Config):
            return "config", dict(value), value.pre_hook
        if isinstance(value, type) or _KERNELS.isdisjoint(class_names(value)):
            return ("built", *value.__recipe__()) if type(value).__name__ == "TunedCallable" else None
        if place := place_of(value):
            return "imported", *place
        return ("decorated", id(value), *value.__decoration__()) if hasattr(value, "__decoration__") else None

    def reducer_override(self, value: Any) -> Any:
        self.has_code |= isinstance(value, FunctionType) and not self._is_importable(value)
        return NotImplemented if isinstance(value, (torch.Tensor, np.ndarray)) else super().reducer_override(value)


def place_of(kernel: Any) -> tuple[str, str, int] | None:
    """The module and the name that lead to a kernel, and how many wrappers lie around it there."""
    function = kernel
    while hasattr(function, "fn"):
        function = function.fn
    name = getattr(function, "__module__", None) or "__main__"
    if name == "__main__" or (module := sys.modules.get(name)) is None:
        return None
    own = getattr(function, "__qualname__", "")
    for attribute, layer in [(own, find_attribute(module, own)), *vars(module).items()]:
        depth = 0
        while layer is not kernel and not _KERNELS.isdisjoint(class_names(layer)) and hasattr(layer, "fn"):
            layer, depth = layer.fn, depth + 1
        if layer is kernel:
            return name, attribute, depth
    return None


def _arguments(options: Options) -> dict[str, Any]:
    """The arguments of `autotune` that give these options."""
    given = {field.name: getattr(options, field.name) for field in dataclasses.fields(options)}
    given = {name: value.fn if isinstance(value, Callback) else value for name, value in given.items()}
    del given["device_lock_file"]
    return given | {"buckets": {name: getattr(bucket, "rule", bucket) for name, bucket in options.buckets.items()}}

"""Makes kernels and calls again from a recording. Like importing a module, this runs the recording's code."""

import dataclasses
import functools
import importlib
import io
import pickle
import platform
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from autotune.base.import_hooks import find_attribute
from autotune.core.config import Config
from autotune.core.fingerprint import Json
from autotune.core.space import Space
from autotune.decorator import Decorator, decorator_for
from autotune.recording.folder import Kernel
from autotune.recording.grids import TabulatedGrid
from autotune.recording.recorder import source_digest
from autotune.recording.values import rebuild


class _Unpickler(pickle.Unpickler):
    """Reads the persistent ids of `RecordingPickler`."""

    def __init__(self, stored: Mapping[str, Any], tensors: Sequence[torch.Tensor]) -> None:
        super().__init__(io.BytesIO(stored["values"][stored["pickle"]]))
        self._tensors = tensors
        self._decorated: dict[int, Any] = {}

    def persistent_load(self, id: tuple[Any, ...]) -> Any:
        match id:
            case "tensor", number:
                return self._tensors[number]
            case "options", arguments:
                return decorator_for(None, **arguments).options
            case "space", products:
                return Space.of_products(products)
            case "config", values, hook:
                return Config(values, hook)
            case "imported", module, name, depth:
                if (found := find_attribute(importlib.import_module(module), name)) is None:
                    raise ImportError(f"{module} no longer has {name}")
                return functools.reduce(getattr, ["fn"] * depth, found)
            case "decorated", number, fn, *how:
                if number not in self._decorated:  # A function that calls itself refers to its own kernel.
                    self._decorated[number] = Decorator(*how)(fn)
                return self._decorated[number]
            case "built", factory, args, kwargs:
                return factory(*args, **kwargs)
        raise pickle.UnpicklingError(f"{id[0]!r} is from a newer release")


def kernel_from(kernel: Kernel, recipe: Mapping[str, Any]) -> Any:
    """Our kernel for a recorded one. Call this under the patch that the recording process had."""
    sys.path += [path for path in kernel.paths if path not in sys.path]
    if recipe["has_code"] and kernel.python != ".".join(platform.python_version_tuple()[:2]):
        raise LookupError(f"it cannot be imported, and its code was stored by Python {kernel.python}")
    how, target, configs, *options = _Unpickler(recipe, rebuild(recipe)).load()
    if how != "decorated":
        from autotune.frontend.triton.replayed import kernel_for

        tuned = kernel_for(how, target, configs, options[0] if options else decorator_for(None, key=()).options)
    else:
        tuned = target if hasattr(target, "tuner") else None
    if tuned is None:
        raise LookupError("it is no longer decorated")
    spec = tuned.tuner.spec
    is_unedited = recipe["source"] == source_digest(spec.backend.original)
    if how in ("decorated", "adopted") and is_unedited and recipe["extent"] != list(spec.config_set.extent):
        tuned.use_configs(configs)  # The program had changed them as it ran.
    if not recipe["is_imported"]:  # It is the recorded code, though it has lost the module that its hash covered.
        vars(tuned.tuner.spec)["code"] = dataclasses.replace(tuned.tuner.spec.code, digest=kernel.code)
    return tuned


@dataclasses.dataclass(frozen=True)
class RebuiltCall:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    factory: tuple[tuple[Any, ...], dict[str, Any]] | None
    grid: Any

    @torch.no_grad()
    def launch(self, kernel: Any) -> Any:
        if self.grid is not None:
            return kernel.launch(self.grid, self.args, self.kwargs)
        return (kernel(*self.factory[0], **self.factory[1]) if self.factory else kernel)(*self.args, **self.kwargs)


def call_from(
    sample: Mapping[str, Any], facts: Mapping[str, Json], device: str | None, tensors: Sequence[Any] | None = None
) -> RebuiltCall:
    """With `device`, the tensors go there, wherever they were when they were recorded. `tensors` replace them."""
    args, kwargs, factory = _Unpickler(sample, rebuild(sample, device) if tensors is None else tensors).load()
    if (grid := sample["grid"]) is not None:
        grid = tuple(grid["sizes"]) if "sizes" in grid else TabulatedGrid(grid["rows"], facts.get("launch.grid"))
    return RebuiltCall(args, kwargs, factory, grid)

"""Offloading: moving the copies that tuning keeps from a full GPU to host memory."""

from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from profiler.tensors import map_arrays, to_host


class Offloader:
    """A registry of the copies that tuning keeps. The copies move in place, so the code that holds them is unaware."""

    def __init__(self) -> None:
        self.on_host = False
        self._devices: Any = WeakIdKeyDictionary()

    def clone(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a copy of `tensor` that `move` moves."""
        copy: torch.Tensor = self.adopt(tensor if self.on_host and tensor.is_cuda else tensor.clone())
        return copy

    def adopt(self, array: Any, device: torch.device | None = None) -> Any:
        """Return an alias or copy of `array` that `move` moves between the host and `device`, by default its own."""
        if not isinstance(array, torch.Tensor) or (device := device or array.device).type != "cuda":
            return array
        alias = (to_host(array) if self.on_host else array).data
        self._devices[alias] = device
        return alias

    def move(self, *, on_host: bool) -> None:
        """Move all copies to the host, or back to their devices if all fit there."""
        self.on_host = on_host
        try:
            for tensor, device in list(self._devices.items()):
                tensor.data = to_host(tensor) if on_host else tensor.to(device)
        except torch.OutOfMemoryError:
            if on_host:
                raise
            self.move(on_host=True)

    def beside_copies(self, value: Any) -> Any:
        """Return `value` with its tensors where the copies are, to be compared with them."""
        return to_host(value) if self.on_host else value

    def on_device(self, value: Any) -> Any:
        """Return `value` with each copy in it on the device that the copy came from."""
        if not self.on_host:
            return value
        return map_arrays(lambda array: array.to(self._devices[array]) if array in self._devices else array, value)

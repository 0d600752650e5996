"""A driver for Triton that knows a GPU only from a recording. Kernels compile over it, and none can be loaded."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.runtime import driver


@dataclass(frozen=True)
class RecordedGpu:
    name: str  # As in a key.
    target: Sequence[Any]
    properties: Mapping[str, Any]  # As Triton's driver gave them.


class OfflineDriver:
    """Also plays `torch.cuda`, as far as a library asks it about the GPU while it defines its kernels."""

    def __init__(self, gpus: Sequence[RecordedGpu]) -> None:
        self._gpus, self._current, self.utils = gpus, 0, SimpleNamespace(get_device_properties=self._properties)

    def install(self) -> None:
        """For the rest of the process."""
        driver.set_active(self)
        knobs.runtime.interpret = False  # A module may ask for the interpreter when it finds no GPU.
        vars(torch.cuda).update(
            device_count=lambda: len(self._gpus),
            current_device=self.get_current_device,
            get_device_name=self.get_device_name,
            get_device_capability=self.get_device_capability,
            get_device_properties=self._torchs_properties,
        )

    def get_current_device(self) -> int:
        return self._current

    def set_device(self, index: int) -> None:
        self._current = index

    current_device = get_current_device

    def get_current_stream(self, device: object = None) -> int:
        return 0

    def get_current_target(self) -> Any:
        return GPUTarget(*self._gpu().target)

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cpu")

    def get_device_interface(self) -> "OfflineDriver":
        return self

    def get_benchmarker(self) -> None:
        """Triton's `Autotuner` may ask for one as it is created."""

    def get_device_name(self, device: object = None) -> str:
        return self._gpu(device).name.rpartition(" (")[0]

    def get_device_capability(self, device: object = None) -> tuple[int, int]:
        arch = self._gpu(device).target[1]
        if amd := re.match(r"gfx(\d+)(\d)\w", str(arch)):
            return int(amd[1]), int(amd[2])
        return arch // 10, arch % 10

    def _gpu(self, device: object = None) -> RecordedGpu:
        return self._gpus[device if isinstance(device, int) else self._current]

    def _properties(self, device: object = None) -> dict[str, Any]:
        return dict(self._gpu(device).properties)

    def _torchs_properties(self, device: object = None) -> SimpleNamespace:
        (major, minor), known = self.get_device_capability(device), self._properties(device)
        return SimpleNamespace(
            name=self.get_device_name(device),
            major=major,
            minor=minor,
            gcnArchName=str(self._gpu(device).target[1]),
            warp_size=self._gpu(device).target[2],
            multi_processor_count=known.get("multiprocessor_count"),
            shared_memory_per_block_optin=known["max_shared_mem"],
        )

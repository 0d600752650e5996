"""The process state that a kernel may depend on, which is read in the caller and set in the worker."""

from __future__ import annotations

import contextlib
import functools
import operator
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from autotune.base import log
from autotune.core import toolchains
from autotune.core.faults import WorkerError
from profiler.device import Device, Gpu, current_device, device_at

_Switch = tuple[Callable[[], Any], Callable[[Any], object]]  # The getter and the setter of a torch setting.


def _attribute(path: str) -> _Switch:
    owner, _, name = path.rpartition(".")
    read_owner = functools.partial(operator.attrgetter(owner), torch)
    return lambda: getattr(read_owner(), name), lambda value: setattr(read_owner(), name, value)


def _autocast(kind: str) -> list[_Switch]:
    enabled = torch.is_autocast_enabled, torch.set_autocast_enabled
    dtype = torch.get_autocast_dtype, torch.set_autocast_dtype
    return [(functools.partial(read, kind), functools.partial(write, kind)) for read, write in (enabled, dtype)]


# The older switches for tf32 come first: once the newer ones have been set, reading the older is an error.
_SWITCHES: list[_Switch] = [
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.get_default_device, lambda device: torch.set_default_device(None if device.type == "cpu" else device)),
    (torch.is_grad_enabled, torch.set_grad_enabled),
    (torch.get_num_threads, torch.set_num_threads),
    (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
    (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    _attribute("backends.cudnn.allow_tf32"),
    _attribute("backends.cuda.matmul.fp32_precision"),
    _attribute("backends.cudnn.conv.fp32_precision"),
    _attribute("backends.cuda.matmul.allow_fp16_reduced_precision_reduction"),
    _attribute("backends.cuda.matmul.allow_bf16_reduced_precision_reduction"),
    _attribute("backends.cudnn.benchmark"),
    *_autocast("cpu"),
    *_autocast("cuda"),
    (lambda: os.sched_getaffinity(0), lambda cores: os.sched_setaffinity(0, cores)),
    (lambda: torch.get_rng_state().numpy().tobytes(), lambda state: torch.set_rng_state(_as_tensor(state))),
    (lambda: sorted(torch.ops.loaded_libraries), lambda paths: list(map(torch.ops.load_library, paths))),
    (log.logger.getEffectiveLevel, log.logger.setLevel),
]


@dataclass(frozen=True)
class WorkerEnv:
    environment: dict[str, str]
    directory: str | None
    path: list[str]
    gpu: tuple[int, str] | None  # Its index and UUID.
    compilers: list[Callable[[], None] | None]  # Each puts one compiler library on that GPU.
    switches: list[Any]
    inference: bool

    @classmethod
    def capture(cls, device: Device, variables: Mapping[str, str]) -> WorkerEnv:
        directory = None
        with contextlib.suppress(OSError):
            directory = os.getcwd()
        gpu = device_at(device.memory) if isinstance(device, Gpu) else current_device()
        place = (gpu.index, gpu.uuid) if isinstance(gpu, Gpu) else None
        compilers = [toolchain.capture_device_state() for toolchain in toolchains.loaded()]
        switches = [_read(read) for read, _ in _SWITCHES]
        inference = torch.is_inference_mode_enabled()
        return cls({**os.environ, **variables}, directory, sys.path, place, compilers, switches, inference)

    def apply(self) -> None:
        os.environ.clear()
        os.environ.update(self.environment)
        sys.path[:] = self.path
        if self.directory is not None:
            os.chdir(self.directory)
        if self.gpu is not None:
            self._select_gpu(*self.gpu)
        for select_device in filter(None, self.compilers):
            select_device()
        for (read, write), value in zip(_SWITCHES, self.switches, strict=True):
            if value is not None and value != _read(read):
                write(value)

    def _select_gpu(self, index: int, uuid: str) -> None:
        torch.cuda.init()
        gpu = device_at(f"cuda:{index}")
        if not isinstance(gpu, Gpu) or index >= torch.cuda.device_count() or gpu.uuid != uuid:
            raise WorkerError(
                f"GPU {index} is not the same card in the worker. Was CUDA_VISIBLE_DEVICES or HIP_VISIBLE_DEVICES "
                "changed after the program began to use its GPU?"
            )
        torch.cuda.set_device(index)
        gpu.synchronize()  # This makes the context, which fails on a device that is busy or full.


def _read(read: Callable[[], Any]) -> Any:
    try:
        return read()
    except (AttributeError, RuntimeError):  # Not in this torch, or on this system.
        return None


def _as_tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)

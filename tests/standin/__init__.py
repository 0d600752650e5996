"""Triton's real compiler, loader and launcher, over two fake devices and CPU tensors.

A launch computes nothing. This shows what the host does, and never how long a GPU would take.
"""

import ctypes
import functools
import os
import threading
import time
from typing import NamedTuple

import torch
import triton

from tests.native import build_driver


class Launch(NamedTuple):
    binary: int
    stream: int
    device: int
    loaded_on: int
    grid: tuple
    threads: int
    shared: int
    attributes: int
    parameters: bytes


class _RawLaunch(ctypes.Structure):
    _fields_ = [("wide", ctypes.c_uint64 * 2), ("narrow", ctypes.c_int * 9), ("bytes", ctypes.c_ubyte * 4096)]


class _Thread(threading.local):
    device = 0
    stream = 0


class StandIn:
    """Plays `torch.cuda` for Triton's driver. `calls` lists what was asked of it, while `recording`."""

    def __init__(self, library):
        self._library, self._thread = library, _Thread()
        self.launches = (ctypes.c_long * 2).in_dll(library, "standin_launches")
        self.loads = (ctypes.c_long * 2).in_dll(library, "standin_loads")
        self._recording = ctypes.c_int.in_dll(library, "standin_recording")
        self._is_poisoned = ctypes.c_int.in_dll(library, "standin_is_poisoned")
        ctypes.c_int.in_dll(library, "standin_fatal_threads").value = int(
            os.environ.get("CUDA_STANDIN_FATAL_THREADS", 0)
        )
        self.reset(recording=False)

    def reset(self, recording=True):
        self.set_device(0)
        self._thread.stream = 0
        self._recording.value = recording
        self.launches[:] = self.loads[:] = 0, 0
        self.calls, self.capturing, self.pending_error = [], False, None

    @property
    def unloads(self):
        return ctypes.c_long.in_dll(self._library, "standin_unloads").value

    @property
    def last(self):
        raw = _RawLaunch.in_dll(self._library, "standin_last")
        device, loaded_on, x, y, z, threads, shared, attributes, size = raw.narrow
        parameters = bytes(raw.bytes[:size])
        return Launch(*raw.wide, device, loaded_on, (x, y, z), threads, shared, attributes, parameters)

    def note(self, call):
        if self._recording.value:
            self.calls.append(call)

    def current_device(self):
        return self._thread.device

    def set_device(self, device):
        self._thread.device = device
        self._library.standin_select(device)

    def raw_stream(self, device):
        return self._thread.stream

    def use_stream(self, handle):
        self._thread.stream = handle

    def synchronize(self, device=None):
        self.note("synchronize")
        if self.pending_error:
            raise self.pending_error
        if self._is_poisoned.value:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")

    def get_device_name(self, device=None):
        return "Stand-in H100"

    def is_current_stream_capturing(self):
        return self.capturing

    def _sleep(self, cycles):
        self.note("spin")

    def Event(self, enable_timing=False):
        return _Event(self)


class _Event:
    def __init__(self, api):
        self._api, self.seconds = api, None

    def record(self):
        self._api.note("event")
        self.seconds = time.perf_counter()

    def elapsed_time(self, end):
        return (end.seconds - self.seconds) * 1e3


class Driver(triton.backends.backends["nvidia"].driver):
    """A class of its own, which is how a worker process gets the driver that its caller uses."""

    def __init__(self):
        path = build_driver("standin")
        os.environ["TRITON_LIBCUDA_PATH"] = str(path.parent)
        self.api = api = StandIn(ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL))
        super().__init__()
        vars(self).update(
            get_current_device=api.current_device,
            set_current_device=api.set_device,
            get_current_stream=api.raw_stream,
            get_device_capability=lambda device=None: (9, 0),
            get_device_interface=lambda: api,
            get_active_torch_device=lambda: torch.device("cpu"),
            get_empty_cache_for_benchmark=lambda: torch.empty(16),
        )


@functools.cache
def install():
    """Make the stand-in Triton's active driver, for the rest of the process."""
    triton.runtime.driver.set_active(driver := Driver())
    return driver.api

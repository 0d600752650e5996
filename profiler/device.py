"""All access to devices: through Triton's driver for Triton kernels, and otherwise through `torch.cuda`."""

import contextlib
import ctypes
import functools
import os
import platform
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

_COMPUTE_MODE, _EXCLUSIVE_PROCESS = 20, 3  # A CUdevice_attribute and a CUcomputemode, as in cuda.h.
_STACK_SIZE = 0  # A CUlimit.


@dataclass(frozen=True)
class Host:
    """The CPU: calls are synchronous, and there is nothing to select or capture."""

    @property
    def name(self) -> str:
        """The CPU's model, architecture and number of compute units, in the same form as a GPU's name."""
        return f"{_cpu_name()} ({platform.machine()}, {os.cpu_count() or 1} CUs)"

    def synchronize(self) -> None:
        pass

    def release_cached_memory(self) -> None:
        pass

    def capturing(self) -> bool:
        return False

    def selected(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def keeping_stack_size(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def pin(self) -> Callable[[], None]:
        """A function that puts another thread on the caller's GPU, if any: a CPU kernel may still allocate there."""
        device = current_device()
        return device.pin() if isinstance(device, Gpu) else lambda: None


@dataclass(frozen=True)
class Gpu:
    """One GPU. `api` has the interface of `torch.cuda`, and `memory` is where its tensors live."""

    index: int
    memory: torch.device
    api: Any = field(compare=False)

    @property
    def name(self) -> str:
        """The GPU's model, architecture and number of compute units. The last tells a card's partitions apart."""
        return f"{self.api.get_device_name(self.index)} ({self.arch}, {self.num_cu} CUs)"

    @property
    def arch(self) -> str:
        """The architecture as the compiler names it, with its features: `sm_90a`, or `gfx942:sramecc+:xnack-`."""
        if not self._backed_by_torch:
            arch = _triton_driver().get_current_target().arch
        elif torch.version.hip:
            arch = self._properties.gcnArchName
        else:
            arch = self._properties.major * 10 + self._properties.minor
        return arch if isinstance(arch, str) else f"sm_{arch}{'a' if arch >= 90 else ''}"

    @property
    def num_cu(self) -> int:
        if self._backed_by_torch:
            return int(self._properties.multi_processor_count)
        return int(_triton_driver().utils.get_device_properties(self.index)["multiprocessor_count"])

    @property
    def uuid(self) -> str:
        """An id of the GPU that is the same in every process, however each process numbers its devices."""
        return str(self._properties.uuid if self._backed_by_torch else self.index)

    @property
    def is_exclusive(self) -> bool:
        """Whether only one process at a time may use this GPU. Only NVIDIA has that mode, and torch cannot tell."""
        if not self._is_nvidia:
            return False
        mode = ctypes.c_int()
        _libcuda().cuDeviceGetAttribute(ctypes.byref(mode), _COMPUTE_MODE, self.index)
        return mode.value == _EXCLUSIVE_PROCESS

    @property
    def flush_bytes(self) -> int:
        """The number of bytes to overwrite to evict the last level of cache.

        That is twice the L2, whose eviction is not strictly oldest first. AMD has up to 256 MiB of Infinity Cache
        behind the L2, which torch does not report.
        """
        l2_bytes = int(self._properties.L2_cache_size) if self._backed_by_torch else 0
        return max(2 * l2_bytes, 256 << 20 if torch.version.hip else 0)

    def synchronize(self) -> None:
        self.api.synchronize(self.index)

    def release_cached_memory(self) -> None:
        if self._backed_by_torch:
            self.api.empty_cache()

    def capturing(self) -> bool:
        return bool(self.api.is_current_stream_capturing())

    def event(self) -> Any:
        return self.api.Event(enable_timing=True)

    def spin(self, cycles: int) -> None:
        """Queue a kernel that keeps the stream busy and touches no memory."""
        if hasattr(self.api, "_sleep"):
            self.api._sleep(cycles)

    def capture(self, work: Callable[[], object]) -> Any:
        """Capture `work`, and return the graph. If the capture fails, torch's streams and allocator are restored."""
        api, cause = self.api, None
        graph, pool, stream = api.CUDAGraph(), api.graph_pool_handle(), api.Stream(self.index)
        try:
            # The outer `stream` restores the caller's stream if the capture cannot end. The inner one lets the capture
            # end even if `work` changed streams. The mode is thread-local, so other threads may use the GPU meanwhile.
            with api.stream(stream), api.graph(graph, pool, stream, capture_error_mode="thread_local"):
                try:
                    with api.stream(stream):
                        work()
                except BaseException as error:
                    cause = error
                    raise
        except BaseException as error:
            if error is not cause:
                self._clean_up_capture(pool)
            # Ending a broken capture raises an error of its own, which says only that an earlier one occurred.
            raise (cause or error) from (cause or error).__cause__
        finally:
            del cause  # Its traceback holds this frame, and so the graph's memory.
        return graph

    def _clean_up_capture(self, pool: tuple[int, int]) -> None:
        """Take torch's allocator and generators out of capture mode, where a broken capture leaves them before 2.13."""
        with contextlib.suppress(RuntimeError):  # A later torch has done this.
            torch._C._cuda_endAllocateToPool(self.index, pool)
            torch._C._cuda_releasePool(self.index, pool)
        with contextlib.suppress(RuntimeError), self.api.stream(self.api.Stream(self.index)):
            (graph := self.api.CUDAGraph()).capture_begin(capture_error_mode="thread_local")
            self.spin(1)
            graph.capture_end()  # Only a capture that ends resets the generators.

    @contextlib.contextmanager
    def selected(self) -> Iterator[None]:
        """Make this GPU the current device inside a `with` block."""
        previous = self.api.current_device()
        if previous != self.index:
            self.api.set_device(self.index)
        try:
            yield
        finally:
            if previous != self.index:
                self.api.set_device(previous)

    @contextlib.contextmanager
    def keeping_stack_size(self) -> Iterator[None]:
        """Give back the memory that the current context reserves for spills inside a `with` block.

        NVIDIA's driver grows the stack of every possible thread to suit a launch, and never shrinks it.
        """
        before = self._stack_size()
        try:
            yield
        finally:
            if before and self._stack_size() > before:
                _libcuda().cuCtxSetLimit(_STACK_SIZE, ctypes.c_size_t(before))

    def _stack_size(self) -> int:
        """Bytes for each thread, or 0 if that is unknown, as after a fault."""
        size = ctypes.c_size_t()
        if self._is_nvidia:
            _libcuda().cuCtxGetLimit(ctypes.byref(size), _STACK_SIZE)
        return size.value

    def pin(self) -> Callable[[], None]:
        """A function that puts another thread on this device and on this thread's stream."""
        stream = self.api.current_stream(self.index) if self._backed_by_torch else None

        def apply() -> None:
            self.api.set_device(self.index)
            if stream is not None:
                self.api.set_stream(stream)

        return apply

    @property
    def _backed_by_torch(self) -> bool:
        """Whether torch has streams and properties for this GPU. False under a Triton driver that takes CPU tensors."""
        return self.memory.type != "cpu"

    @property
    def _is_nvidia(self) -> bool:
        return self._backed_by_torch and not torch.version.hip

    @property
    def _properties(self) -> Any:
        return self.api.get_device_properties(self.index)


Device = Host | Gpu


def triton_device() -> Gpu:
    """The device that a Triton launch from this thread goes to."""
    active = _triton_driver()
    return Gpu(active.get_current_device(), active.get_active_torch_device(), active.get_device_interface())


def current_device() -> Device:
    """The current GPU if the program already uses a GPU, and else the host. This never initialises CUDA."""
    return _torch_gpu(torch.cuda.current_device()) if torch.cuda.is_initialized() else Host()


def device_at(place: torch.device | str) -> Device:
    place = torch.device(place)
    if place.type != "cuda":
        return Host()
    return _torch_gpu(torch.cuda.current_device() if place.index is None else place.index)


def device_of(data: Iterable[object]) -> Device:
    """The device that works on these arrays: the first GPU among them, or the current device if `data` is empty."""
    places = [getattr(item, "device", "cpu") if isinstance(item, torch.Tensor) else "cpu" for item in data]
    devices = [device_at(place) for place in places] or [current_device()]
    return next((device for device in devices if isinstance(device, Gpu)), Host())


def _triton_driver() -> Any:
    from triton.runtime import driver

    return driver.active


@functools.cache
def _libcuda() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _torch_gpu(index: int) -> Gpu:
    return Gpu(index, torch.device("cuda", index), torch.cuda)


@functools.cache
def _cpu_name() -> str:
    facts: dict[str, str] = {}
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            if not line.strip():
                break
            label, _, value = line.partition(":")
            facts[label.strip()] = value.strip()
    name = facts.get("model name") or platform.machine()
    # Virtual machines give one name to many generations; the model number tells them apart.
    model = facts.get("model") or facts.get("CPU part")
    return f"{name} (model {model})" if model else name

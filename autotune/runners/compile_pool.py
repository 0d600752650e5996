"""The compile threads, which take on the device and the modes of the caller's thread."""

from __future__ import annotations

import ast
import contextvars
import functools
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import torch

from autotune.base import settings
from autotune.base.patches import SharedPatch
from autotune.core import toolchains
from autotune.core.call import Call
from autotune.core.config import Config
from autotune.core.protocols import Backend
from autotune.runners import locks
from profiler.device import Device, Gpu

_Result = TypeVar("_Result")
_MOST_RETRIES = 20


class ThreadState:
    """Its creator's device, stream and modes, for other threads to build with."""

    def __init__(self, device: Device) -> None:
        gpu = device.index if isinstance(device, Gpu) else None
        compilers = [toolchain.capture_thread_state(gpu) for toolchain in toolchains.loaded()]
        self._pins = [*filter(None, compilers), device.pin(), _pin_torch_modes()]
        self._inference, self._grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()

    def run(self, build: Callable[..., _Result], *args: object) -> _Result:
        with torch.inference_mode(self._inference), torch.set_grad_enabled(self._grad), _thread_safe_parsing:
            for pin in self._pins:  # For every build, since the last one may have moved the thread.
                pin()
            return build(*args)


class CompilePool:
    """A thread pool that has its creator's `ThreadState`, and its context variables, such as Triton's allocator."""

    def __init__(self, device: Device, width: int | None) -> None:
        self.width, self._state = width or settings.compile_threads(), ThreadState(device)
        self._executor = ThreadPoolExecutor(self.width, thread_name_prefix="autotune-compile")

    def __enter__(self) -> CompilePool:
        _thread_safe_parsing.__enter__()
        return self

    def __exit__(self, error: type[BaseException] | None, *details: object) -> None:
        try:
            self._executor.shutdown(wait=error is None, cancel_futures=True)  # Ctrl-C does not wait for a compiler.
        finally:
            _thread_safe_parsing.__exit__()

    def submit(self, build: Callable[..., _Result], *args: object) -> Future[_Result]:
        return self._executor.submit(contextvars.copy_context().run, self._run, build, args)

    def _run(self, build: Callable[..., _Result], args: tuple[object, ...]) -> _Result:
        with locks.compiling():
            return self._state.run(build, *args)


def build_all(backend: Backend, configs: Iterable[Config], call: Call, width: int | None) -> list[Any]:
    """The configs that build. If none does, the first error is raised."""
    with CompilePool(backend.device(call), width) as pool:
        builds = [pool.submit(backend.build, config, call) for config in configs]
        return [build.result() for build in [build for build in builds if not build.exception()] or builds]


def _pin_torch_modes() -> Callable[[], None]:
    autocast = [(kind, torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda")]
    default_device = torch.get_default_device()

    def apply() -> None:
        for kind, enabled, dtype in autocast:
            torch.set_autocast_enabled(kind, enabled)
            torch.set_autocast_dtype(kind, dtype)
        if default_device.type != "cpu":
            torch.set_default_device(default_device)

    return apply


@SharedPatch
def _thread_safe_parsing() -> Callable[[], object]:
    """Retry an `ast.parse` that another thread has disturbed. Triton begins every compile with a parse.

    Python 3.11.0 to 3.11.7 count a parse's depth in one variable for all threads (python/cpython#106905). Retrying the
    whole build would not do: a failure inside Triton's `cache_key` leaves the kernel with a placeholder for a hash.
    """
    if not (3, 11) <= sys.version_info < (3, 11, 8):
        return lambda: None
    parse = ast.parse

    @functools.wraps(parse)
    def parse_with_retries(*args: Any, **kwargs: Any) -> Any:
        for _ in range(_MOST_RETRIES):
            try:
                return parse(*args, **kwargs)
            except SystemError as error:
                if "recursion depth mismatch" not in str(error):
                    raise
        return parse(*args, **kwargs)

    ast.parse = parse_with_retries
    return functools.partial(setattr, ast, "parse", parse)

"""The part of a thread's state that is Triton's."""

from __future__ import annotations

from collections.abc import Callable

from triton.runtime import _async_compile, driver

from profiler.device import Device, Gpu


def pin_triton(device: Device) -> Callable[[], None]:
    """A function that prepares a pool thread for whatever Triton code it may compile."""
    active = getattr(driver, "_active", None)  # `driver.active` would initialise one.
    index = active and (device.index if isinstance(device, Gpu) else active.get_current_device())

    def apply() -> None:
        # The caller's AsyncCompileMode is not thread-safe, and would hand back futures in place of kernels.
        _async_compile.active_mode.set(None)
        if active and hasattr(active, "set_current_device"):
            active.set_current_device(index)

    return apply

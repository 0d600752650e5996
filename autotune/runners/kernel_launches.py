"""Recognises, from the stack, that a compiler library is handing a function's tensors to a kernel."""

import sys
import traceback

from autotune.core import toolchains
from autotune.runners.addresses import arguments_with_addresses

_BETWEEN = "", "torch", "profiler", "contextlib"  # Generated code, and what lies between a caller and its torch mode.


def is_in_plain_launch() -> bool:
    """Whether the code that called torch is launching a kernel that can write only through its tensor arguments."""
    loaded = {toolchain.library: toolchain for toolchain in toolchains.loaded()}
    for frame, _ in traceback.walk_stack(sys._getframe(1)) if loaded else ():  # noqa: SLF001
        package = str(frame.f_globals.get("__name__", "")).partition(".")[0]
        if package in loaded and (arguments := loaded[package].launch_arguments(frame)) is not None:
            return not arguments_with_addresses(arguments)
        if package not in (*loaded, *_BETWEEN):  # The program's own code, such as a grid function.
            break
    return False

"""Check and time kernels. Usable on its own: nothing here imports `autotune`."""

from profiler.closeness import assert_close, manual_check
from profiler.inspection import inspect
from profiler.mismatch import Mismatch
from profiler.timing import Timing, bench

__all__ = ["Mismatch", "Timing", "assert_close", "bench", "inspect", "manual_check"]

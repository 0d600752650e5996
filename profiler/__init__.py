"""Tools that check and time kernels. They work without tuning: nothing here imports `autotune`."""

from profiler.closeness import assert_close, manual_check
from profiler.inspection import inspect
from profiler.mismatch import Mismatch
from profiler.timing import Timing, bench

__all__ = ["Mismatch", "Timing", "assert_close", "bench", "inspect", "manual_check"]

"""Triton kernels. Only this package, and the profiler's inspection, touch Triton's private parts."""

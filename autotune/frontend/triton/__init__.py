"""Tuned Triton kernels: those that were decorated, and those that are taken over as they run."""

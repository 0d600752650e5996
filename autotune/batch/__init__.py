"""`autotune run`: tune a file of shapes. To tune your own kernels, subclass `Op`."""

from autotune.batch.op import Column, Op

__all__ = ["Column", "Op"]

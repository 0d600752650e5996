"""Tune the constants in a C or C++ source file. Nothing here imports torch or Triton."""

from autotune.source.backup import FileConflict
from autotune.source.session import tune_source

__all__ = ["FileConflict", "tune_source"]

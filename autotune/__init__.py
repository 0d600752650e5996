"""An autotuner for JIT GPU kernels. Importing it imports neither torch nor Triton."""

from autotune.decorator import autotune
from autotune.modes import mode
from autotune.patching import patch_triton
from autotune.results import Report, Trial, TuningError
from autotune.space import Space

__all__ = ["Report", "Space", "Trial", "TuningError", "autotune", "mode", "patch_triton"]

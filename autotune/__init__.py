"""An autotuner for JIT GPU kernels. Importing it imports neither torch nor Triton."""

from autotune.core.results import Report, Trial, TuningError
from autotune.core.space import Space
from autotune.decorator import autotune
from autotune.overrides import override
from autotune.patching import patch_triton
from autotune.tuning.policy import mode

__all__ = ["Report", "Space", "Trial", "TuningError", "autotune", "mode", "override", "patch_triton"]

"""Our kernels for the Triton objects that a recording names."""

import dataclasses
from typing import Any

from autotune.core.options import Options
from autotune.frontend.triton.adopted import AdoptedKernel
from autotune.frontend.triton.autotuner import TritonAutotuner
from autotune.frontend.triton.overriding import redirect
from autotune.frontend.triton.plain import PlainKernel


def kernel_for(how: str, target: Any, configs: Any, options: Options) -> Any:
    """`how` and the rest are those of `__recipe__`."""
    if how == "plain":
        return PlainKernel(target, dataclasses.replace(options, key=None))
    if how == "override":
        kernel, undo = redirect(target, configs, options)
        undo()
        return kernel
    # It was decorated before the patch then, and is imported after it now.
    return target if isinstance(target, TritonAutotuner) else AdoptedKernel(target, options)

"""Our patches of torch. Each acts only on our kernels, or on graphs that launch them."""

import functools
import inspect
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from autotune.base import log

# Its `TritonHOPifier` turns a launch into a graph node, both for Dynamo and for `wrap_triton`.
MODULE = "torch._higher_order_ops.triton_kernel_wrap"

_uncacheable: weakref.WeakSet[Any] = weakref.WeakSet()


def install(ours: Any, module: ModuleType) -> None:
    """Patch `TritonHOPifier`. torch is still importing here, so the tracing code is imported at the first launch."""
    try:
        hopifier = module.TritonHOPifier
        accept, launch = hopifier.init_variable, hopifier.call_triton_kernel
        inspect.signature(accept).bind("self", "variable", "kernel", "kernel_idx", "grid")
        inspect.signature(launch).bind("self", "variable", "args", "kwargs", "tx")
    except (AttributeError, TypeError):
        log.warn(f"torch {torch.__version__} is not known here: under torch.compile, torch will tune kernels itself.")
        return

    def init_variable(self: Any, variable: Any, kernel: Any, *rest: Any, **keywords: Any) -> None:
        # torch would refuse our hooks and timer settings, so it gets the inner kernel.
        accept(self, variable, kernel.fn if isinstance(kernel, ours) else kernel, *rest, **keywords)
        variable.kernel = kernel

    def call_triton_kernel(self: Any, variable: Any, args: Any, kwargs: Any, tx: Any) -> Any:
        if not isinstance(variable.kernel, ours) or variable.grid is None:
            return launch(self, variable, args, kwargs, tx)
        from autotune.frontend.torch_compile.tracing import trace_launch

        return trace_launch(self, variable, args, kwargs, tx, may_inline=tx is not None or _keep_out_of_aot_cache())

    hopifier.init_variable, hopifier.call_triton_kernel = init_variable, call_triton_kernel


def _keep_out_of_aot_cache() -> bool:
    """Keep the graph that is being traced out of AOTAutograd's cache. Returns False if this torch does not allow that.

    That cache identifies a `triton_op` by its kernels' source alone, and a hit skips tracing, so it would replay an
    old winner. Inductor's cache, which comes after it, sees all that was traced and stays in use.
    """
    try:
        if context := torch._guards.TracingContext.try_get():
            _guard_aot_cache()
            _uncacheable.add(context)
    except (AttributeError, ImportError):
        log.warn(
            f"torch {torch.__version__} is not known here, so no winner is compiled into the graph of a triton_op. "
            "Set TORCHINDUCTOR_AUTOGRAD_CACHE=0, or a later process may fail on a cached graph.",
            once="aot cache",
        )
        return False
    return True


@functools.cache
def _guard_aot_cache() -> None:
    from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache

    def unless_uncacheable(act: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: (
            None if torch._guards.TracingContext.try_get() in _uncacheable else act(*args, **kwargs)
        )

    for name, method in {name: getattr(AOTAutogradCache, name) for name in ("_lookup", "save")}.items():
        setattr(AOTAutogradCache, name, staticmethod(unless_uncacheable(method)))

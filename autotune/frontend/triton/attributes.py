"""Reads tuning options from the attributes of an `Autotuner`, which a program may set at any time."""

import dataclasses
from typing import Any

from triton.runtime import autotuner, driver

from autotune.core.options import Options, parse_pruning

_READ = (
    "fn",
    "early_config_prune",
    "perf_model",
    "configs_top_k",
    "pre_hook",
    "post_hook",
    "_do_bench",
    "prune_configs",
)
_READ_LISTS = ("keys", "reset_to_zero", "restore_value")


def state_of(host: Any) -> list[Any]:
    """A value that changes when an attribute that decides the options does."""
    values = [getattr(host, name) for name in _READ]
    return [*values, vars(host).get("do_bench"), *(list(getattr(host, name) or ()) for name in _READ_LISTS)]


def options_of(host: Any, others: Options) -> Options:
    """The options that an `Autotuner` stands for. What it has no attribute for comes from `others`."""
    key = tuple(name for name in host.keys or () if name in host.arg_names)  # Triton 3.6 passes over the rest.
    pruning = {"early_config_prune": host.early_config_prune, "perf_model": host.perf_model}
    return dataclasses.replace(
        others,
        key=None if others.key is None and not key else key,
        prune_configs_by=parse_pruning({**pruning, "top_k": host.configs_top_k if host.perf_model else None}),
        reset_to_zero=tuple(host.reset_to_zero),
        restore_value=tuple(host.restore_value),
        pre_hook=_users_hook(host, host.pre_hook, is_declared=host.user_defined_pre_hook),
        post_hook=_users_hook(host, host.post_hook, is_declared=host.user_defined_post_hook),
        do_bench=_users_timer(host),
        warmup=host.num_warmups,
        rep=host.num_reps,
        use_cuda_graph=bool(host.use_cuda_graph),
    )


def is_tritons(function: Any) -> bool:
    """Whether a function or method is Triton's own. A wrapper may have copied its name, but not its code."""
    return bool(getattr(getattr(function, "__code__", None), "co_filename", None) == autotuner.__file__)


def _users_hook(host: Any, hook: Any, *, is_declared: bool) -> Any:
    """The hook, unless a constructor made it to zero and restore arguments, which would hide them from the check."""
    is_default = not is_declared and "__init__.<locals>" in getattr(hook, "__qualname__", "")
    return None if is_tritons(hook) or (is_default and (host.reset_to_zero or host.restore_value)) else hook


def _users_timer(host: Any) -> Any:
    timer = vars(host).get("do_bench", host._do_bench)  # Reading `do_bench` stores the driver's timer there.
    is_default = timer is not host._do_bench and driver._active and timer is driver.active.get_benchmarker()
    return None if is_default or is_tritons(timer) else timer

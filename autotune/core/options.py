"""The decorator's parameters, with the checks that do not need the kernel."""

from __future__ import annotations

import bisect
import itertools
import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from autotune.base import settings
from autotune.base.errors import require_known
from autotune.core.call import Callback

Function = Callable[..., Any]

_DEFAULT_BUDGET = 100
DEFAULT_TIMEOUT = 60.0


@dataclass(frozen=True, kw_only=True)
class Options:
    key: tuple[str, ...] | None
    buckets: Mapping[str, Bucket]
    prune_configs_by: Mapping[str, Any]
    reset_to_zero: tuple[str, ...]
    restore_value: tuple[str, ...]
    pre_hook: Function | None
    post_hook: Function | None
    warmup: float | None
    rep: float | None
    use_cuda_graph: bool
    do_bench: Function | None
    cache_results: bool
    outputs: tuple[str, ...] | None
    reference: Callback | None
    manual_check: Callback | None
    rtol: float | None
    atol: float | None
    max_mismatch: float
    check: bool
    strategy: str
    budget: int | None
    max_seconds: float | None
    seed: int
    warmup_iters: int | None
    iters: int | None
    isolate: bool | None
    timeout: float | None
    workers: int | None
    exact: bool | None = None
    device_lock_file: str | None = None  # Locked so that processes that share a device time one at a time.

    def __post_init__(self) -> None:
        for name in "pre_hook", "post_hook", "do_bench":
            _require_function(name, getattr(self, name))
        for name in "warmup", "rep":
            value = getattr(self, name)
            if value is not None and not (isinstance(value, numbers.Real) and float(value) >= 0):
                raise ValueError(f"{name} is a time in milliseconds, 0 or more; got {value!r}")
        if self.workers is not None and not (isinstance(self.workers, numbers.Integral) and self.workers >= 1):
            raise ValueError(f"workers is a number of compile threads, 1 or more; got {self.workers!r}")
        require_known([str(self.strategy)], ("auto", "exhaustive", "random", "model"), "strategy", "a strategy")
        if self.budget is not None and not (isinstance(self.budget, numbers.Integral) and self.budget >= 1):
            raise ValueError(f"budget is a number of configs, 1 or more; got {self.budget!r}")
        if self.max_seconds is not None and not (isinstance(self.max_seconds, numbers.Real) and self.max_seconds > 0):
            raise ValueError(f"max_seconds is a time, more than 0; got {self.max_seconds!r}")
        for name in "isolate", "exact":
            if (value := getattr(self, name)) not in (None, True, False):
                raise TypeError(f"{name} is True or False; got {value!r}")
        if self.timeout is not None and not (isinstance(self.timeout, numbers.Real) and 0 < self.timeout < math.inf):
            raise ValueError(f"timeout is a time in seconds, more than 0 and finite; got {self.timeout!r}")
        if self.timeout is not None and self.isolate is not None and not self.isolate:
            raise ValueError("only a worker process can be stopped at a timeout; leave out timeout, or isolate=False")
        if not (isinstance(self.seed, numbers.Integral) and self.seed >= 0):
            raise ValueError(f"seed is a whole number, 0 or more; got {self.seed!r}")
        if not isinstance(self.check, bool):
            raise TypeError(f"check is True or False; a function goes in manual_check. Got {self.check!r}")
        if self.outputs == ():
            raise ValueError("outputs names no argument; leave it out, or pass check=False to check nothing")

    def budget_for(self, *, is_list: bool) -> float:
        """How many configs may be tried."""
        tries_all = self.strategy == "exhaustive" or (self.strategy == "auto" and is_list)
        return self.budget or (math.inf if tries_all else _DEFAULT_BUDGET)

    @property
    def time_limit(self) -> float | None:
        """The seconds that a config gets for each step in a worker, or None if configs run in this process."""
        if self.timeout is not None:
            return float(self.timeout)
        return DEFAULT_TIMEOUT if (settings.is_on(settings.ISOLATE) if self.isolate is None else self.isolate) else None

    @property
    def is_exact(self) -> bool:
        return settings.is_on(settings.EXACT) if self.exact is None else bool(self.exact)

    @property
    def checks_explicitly(self) -> bool:
        return self.check and (self.reference is not None or self.manual_check is not None)

    @property
    def argument_names(self) -> dict[str, Iterable[str]]:
        """The options that hold names of the kernel's arguments."""
        options = "key", "buckets", "outputs", "reset_to_zero", "restore_value"
        return {option: getattr(self, option) or () for option in options}

    @property
    def functions(self) -> list[Function]:
        """All the user's code that runs beside the kernel."""
        callbacks = [callback.fn for callback in (self.reference, self.manual_check) if callback]
        return [fn for fn in (self.pre_hook, self.post_hook, self.do_bench, *callbacks) if fn]


def parse_names(option: str, names: object) -> tuple[str, ...] | None:
    if names is None:
        return None
    if isinstance(names, str):
        raise TypeError(f"{option} is a list of argument names; write {option}=[{names!r}]")
    listed = tuple(names) if isinstance(names, Iterable) else (None,)
    if not all(isinstance(name, str) for name in listed):
        raise TypeError(f"{option} is a list of argument names, as strings; got {names!r}")
    return tuple(dict.fromkeys(map(str, listed)))


def parse_buckets(buckets: object) -> dict[str, Bucket]:
    if buckets is not None and not isinstance(buckets, Mapping):
        raise TypeError(f'buckets is a dict, as in buckets={{"n": "pow2"}}; got {buckets!r}')
    return {name: bucket_from(name, rule) for name, rule in (buckets or {}).items()}


def parse_pruning(pruning: object) -> dict[str, Any]:
    if pruning is not None and not isinstance(pruning, Mapping):
        raise TypeError(f'prune_configs_by is a dict, as in {{"early_config_prune": f}}; got {pruning!r}')
    rules = {name: rule for name, rule in (pruning or {}).items() if rule is not None}
    require_known(rules, ("early_config_prune", "perf_model", "top_k"), "prune_configs_by", "a way to prune")
    for name in "early_config_prune", "perf_model":
        _require_function(f"prune_configs_by[{name!r}]", rules.get(name))
    top_k = rules.get("top_k", 1.0)
    if not ((isinstance(top_k, int) and top_k >= 1) or (isinstance(top_k, float) and 0 < top_k <= 1)):
        raise ValueError(f"prune_configs_by['top_k'] is a count, or a fraction up to 1.0; got {top_k!r}")
    return rules if rules.keys() - {"top_k"} else {}


def _require_function(option: str, value: object) -> None:
    if value is not None and not callable(value):
        raise TypeError(f"{option} must be a function; got {value!r}")


Bucket = Callable[[Any], Any]


def bucket_from(name: str, rule: object) -> Bucket:
    """The bucket function for "pow2", a list of edges, or a function. The first two take shapes by dimension."""
    if callable(rule):
        return rule
    if isinstance(rule, str) and rule == "pow2":
        return _on_numbers(name, next_power_of_two, rule)
    edges = list(rule) if isinstance(rule, Iterable) and not isinstance(rule, str) else []
    if not edges or not all(isinstance(edge, numbers.Real) for edge in edges):
        raise ValueError(f'buckets[{name!r}] must be "pow2", a list of edges or a function; got {rule!r}')
    if any(low >= high for low, high in itertools.pairwise(edges)):
        raise ValueError(f"the edges in buckets[{name!r}] must be in ascending order; got {edges}")
    labels = [*edges, f">{edges[-1]}"]
    return _on_numbers(name, lambda value: labels[bisect.bisect_left(edges, value)], edges)


def next_power_of_two(value: float) -> int:
    if value <= 0:
        return -next_power_of_two(-value) if value else 0
    return 1 << (math.ceil(value) - 1).bit_length()


def _on_numbers(name: str, label: Bucket, rule: object) -> Bucket:
    def bucket(value: Any) -> Any:
        if type(value) is int or isinstance(value, numbers.Real):
            return label(value)
        if isinstance(value, (tuple, list)):
            return tuple(map(bucket, value))
        if value is None:
            return None
        raise TypeError(f"buckets[{name!r}] needs a number or a tensor, and {name} is {value!r}; give a function")

    vars(bucket)["rule"] = rule  # A recording stores this.
    return bucket

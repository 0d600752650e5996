"""Tunes the launch options of a kernel that has no autotuner."""

import functools
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from autotune.backends.triton.backend import TritonBackend
from autotune.backends.triton.interception import has_tritons_run
from autotune.base import log
from autotune.base.errors import first_line
from autotune.core.call import Call
from autotune.core.codegen import CodeBuilder, Slot
from autotune.core.config import Config
from autotune.core.config_set import ConfigSet
from autotune.core.fingerprint import Json, fingerprint
from autotune.core.options import Options, next_power_of_two
from autotune.core.protocols import Compiled
from autotune.core.results import TuningError
from autotune.core.signature import KeyBuilder
from autotune.core.toolchains import class_names
from autotune.frontend.triton import hooks
from autotune.frontend.triton.call_site import CallSiteConfigs, CallSiteKernel, CallSiteKeys
from autotune.tuning.policy import Policy
from autotune.tuning.winners import Selection

_WARPS, _MOST_THREADS = (1, 2, 4, 8, 16, 32), 1024
# How far from the call's own the number of warps may be. Far fewer make a tile of a dot compile for minutes.
_WARP_FACTOR, _WARP_FACTOR_WITH_DOT = 4, 2
_STAGES = (1, 2, 3, 4)  # Tried only with a dot: the option pipelines no other loads.
_WAVES_PER_EU = (0, 2)  # AMD's. 0 leaves it to the compiler.
_LARGEST_FLAG = 16  # A constexpr up to this is taken to choose between kinds of work, and not to be a size.


class _NotTuned(Exception):
    """Tuning has failed, which must not fail a launch that never asked for it."""


@functools.lru_cache(maxsize=1 << 14)
def _rounded(size: Any) -> Any:
    return tuple(map(next_power_of_two, size)) if isinstance(size, tuple) else next_power_of_two(size)


def _rounded_constexpr(value: int) -> int:
    return value if abs(value) <= _LARGEST_FLAG else next_power_of_two(value)


@dataclass(frozen=True, kw_only=True)
class _RoundedKeys(CallSiteKeys):
    """Signatures in which each size is rounded up to a power of two."""

    sizes: Collection[str]
    constexprs: Collection[str]

    def signature(self, call: Call) -> dict[str, Json]:
        return {path: self._round(path.partition(".")[0], fact) for path, fact in super().signature(call).items()}

    def guards(self, slots: Sequence[Slot], code: CodeBuilder) -> Iterator[str]:
        for slot in slots:  # Exact values are quicker, for as long as there are few.
            name, variable, value = slot
            if code.varied and name in self.sizes and isinstance(value, torch.Tensor):
                yield from (f"{variable}.dtype", f"{code.constant(_rounded)}({variable}.shape)")
            elif code.varied and name in self.sizes and type(value) is int:
                yield f"{code.constant(_rounded)}({variable})"
            else:
                yield from super().guards([slot], code)

    def _round(self, name: str, fact: Json) -> Json:
        if isinstance(fact, list):
            return [self._round(name, item) for item in fact]
        if type(fact) is not int:
            return fact
        return _rounded(fact) if name in self.sizes else _rounded_constexpr(fact) if name in self.constexprs else fact


class PlainKernel(hooks.Adopted, CallSiteKernel):
    def __init__(self, jit: Any, options: Options) -> None:
        backend = TritonBackend(jit)
        annotations = {name: str(kind) for name, kind in jit.fn.__annotations__.items()}
        self._constexprs = {name for name in jit.arg_names if "constexpr" in annotations.get(name, "")}
        self._sizes = set(jit.arg_names) - self._constexprs
        defaults, has_dot = backend.default_options(), not fingerprint(jit).names.isdisjoint(("dot", "dot_scaled"))
        self._warp_factor = _WARP_FACTOR_WITH_DOT if has_dot else _WARP_FACTOR
        axes: dict[str, Sequence[int | None]] = {
            "num_warps": [warps for warps in _WARPS if warps * defaults.get("warp_size", 32) <= _MOST_THREADS],
            "num_stages": [None, *_STAGES * has_dot],
            "waves_per_eu": _WAVES_PER_EU,
        }
        # An option that is also a parameter of the kernel may decide what it computes.
        axes = {name: axis for name, axis in axes.items() if name in defaults and name not in jit.arg_names}
        points = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
        super().__init__(backend, points, options, jit)

    def __recipe__(self) -> tuple[Any, ...]:
        return "plain", self._host, None

    def _config_set(self, declared: Any) -> ConfigSet:
        return CallSiteConfigs(declared, self._baseline_of, self._rivals)

    def _rivals(self, baseline: Config) -> Iterator[Mapping[str, Any]]:
        for point in self.tuner.config_set:
            ratio = point["num_warps"] / baseline["num_warps"] if "num_warps" in point else 1
            if 1 / self._warp_factor <= ratio <= self._warp_factor:
                yield {name: value for name, value in point.items() if value is not None}

    def _key_builder(self, config_set: ConfigSet) -> KeyBuilder:
        return _RoundedKeys(None, {}, False, config_set.watches, self._unspecialised, baseline_of=self._baseline_of,
                            tuned=config_set.names, sizes=self._sizes, constexprs=self._constexprs)  # fmt: skip

    def _call(self, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        try:
            return super()._call(grid, args, kwargs)
        except TypeError as error:
            raise _NotTuned from error

    def _resolve(self, call: Call, policy: Policy, *, may_measure: bool = True) -> tuple[Selection, Compiled]:
        try:
            selection, compiled = super()._resolve(call, policy, may_measure=may_measure)
        except Exception as error:
            if isinstance(error, TuningError) and policy.mode == "strict" and not error.report.trials:
                raise
            raise _NotTuned from error
        self._host.report = selection.report
        return selection, compiled

    def _launch_cold(self, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            return super()._launch_cold(grid, args, kwargs)
        except _NotTuned as failure:
            reason = first_line(str(failure.__cause__))
        kernel = self._backend.launch(grid, args, kwargs)  # If the call is at fault, this raises Triton's own error.
        log.warn(f"{self._parameters.owner} runs untuned from now on: {reason}")
        hooks.leave(self._host, f"its tuning failed: {reason}")
        return kernel

    def _first_lines(self, call: Call, shown: Any) -> Any:
        return lambda code: ()

    def _announce(self, selection: Selection, compiled: Compiled, call: Call) -> None:
        """A plain kernel gets no `best_config`, since libraries tell it from a tuned one by that."""
        self._publish(selection, compiled, call)


def adopt(jit: Any, options: Options) -> hooks.Adopted:
    """Our kernel for a plain `triton.jit` function. Raises with the reason if it is not to be tuned."""
    if (jit.fn.__module__ or "").startswith("torch._inductor"):
        raise TypeError("Inductor's own")
    if reason := hooks.other_tuner():
        raise TypeError(reason)
    if "GluonJITFunction" in class_names(jit):
        raise TypeError("Gluon's layouts fix the number of warps")
    if not has_tritons_run(jit):
        raise TypeError("it has a run() of its own, which trials would repeat")
    if jit.pre_run_hooks:
        raise TypeError("it has pre-run hooks, which trials would repeat")
    if (kernel := PlainKernel(jit, options)).tuner.config_set.extent[0] == 1:
        raise TypeError("it takes its launch options as parameters")
    return kernel

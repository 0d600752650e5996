"""Tunes somebody else's kernel over the user's configs."""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.jit import KernelInterface

from autotune.backends.triton.backend import CONFIG_OPTIONS, TritonBackend
from autotune.backends.triton.interception import Redirect
from autotune.base import log
from autotune.core.call import Call
from autotune.core.codegen import CodeBuilder, Slot
from autotune.core.config import Config
from autotune.core.config_set import ConfigSet
from autotune.core.fingerprint import Json, code_hash
from autotune.core.options import Options
from autotune.core.protocols import Compiled
from autotune.core.signature import KeyBuilder
from autotune.core.space import Space
from autotune.frontend.kernel import validate
from autotune.frontend.triton.attributes import options_of
from autotune.frontend.triton.call_site import CallSiteConfigs, CallSiteKernel, CallSiteKeys
from autotune.frontend.triton.steering import positional_arguments
from profiler.untraced import untraced

untraced(Redirect.__call__)


@dataclass(frozen=True, kw_only=True)
class _CheckedSizes(CallSiteKeys):
    """Signatures with every size, and with the grid. Together they decide what a block size covers."""

    is_bucketed: bool

    def signature(self, call: Call) -> dict[str, Json]:
        rule, numbers = _grid_of(call.grid, self.is_bucketed)
        grid = getattr(call.grid, "recorded_as", None) or [code_hash(rule) if rule else "fixed", *numbers]
        return super().signature(call) | {"launch.grid": grid}

    def guards(self, slots: Sequence[Slot], code: CodeBuilder) -> Iterator[str]:
        yield from super().guards(slots, code)
        yield f"{code.constant(_grid_of)}(grid, {self.is_bucketed})"


def _grid_of(grid: Any, is_bucketed: bool) -> tuple[Any, tuple[int, ...]]:
    """A grid function's code, or None for a fixed grid; and the integers that decide the grid, unless they may vary."""
    if not callable(grid):
        return None, () if is_bucketed else tuple(map(int, grid))
    cells = () if is_bucketed else getattr(grid, "__closure__", None) or ()
    numbers = [cell.cell_contents for cell in cells if type(cell.cell_contents) is int]
    return getattr(grid, "__code__", type(grid)), tuple(numbers)


class OverridingKernel(CallSiteKernel):
    """For a kernel with no autotuner. `heuristics` are those above it, outermost first."""

    def __init__(self, jit: Any, heuristics: Mapping[str, Any], configs: Any, options: Options) -> None:
        tuned = ConfigSet(configs, {}, CONFIG_OPTIONS).names
        # The call arrives with their values. They are computed again for each config, which they may depend on.
        others = {name: heuristic for name, heuristic in heuristics.items() if name not in tuned}
        super().__init__(_backend_under(others, jit), configs, options)

    def __recipe__(self) -> tuple[Any, ...]:
        target = self._backend.fn if self._host is self else self._host
        return "override", target, self.tuner.config_set.declared, self._options

    def _config_set(self, declared: Any) -> ConfigSet:
        config_set = CallSiteConfigs(declared, self._baseline_of, lambda baseline: declared)
        validate(self._parameters, config_set, self._options, computed=[name for name, _ in self._backend.heuristics])
        return config_set

    def _key_builder(self, config_set: ConfigSet) -> KeyBuilder:
        # A name in `key` can only add to what counts, as the value of a float does.
        buckets = dict.fromkeys(self._options.key or (), _same) | dict(self._options.buckets)
        more = {"baseline_of": self._baseline_of, "tuned": config_set.names, "is_bucketed": bool(self._options.buckets)}
        return _CheckedSizes(None, buckets, self._prunes, config_set.watches, **more)  # type: ignore[arg-type]

    def _call(self, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        if self._host is self and (heuristics := self._backend.heuristics):
            again = self._backend.complete(grid, args, dict(kwargs))
            steady = {name: rule for name, rule in heuristics if again[name] == kwargs.get(name, again[name])}
            if len(steady) < len(heuristics):  # One reads the argument that it replaces, so it must run only once.
                self._use(_backend_under(steady, self._backend.jit))
                self._configure(self.tuner.config_set.declared)
        return super()._call(grid, args, kwargs)

    @property
    def _prunes(self) -> bool:
        return False

    def _why_not_tuned(self, call: Call, baseline: Compiled) -> str | None:
        if reason := super()._why_not_tuned(call, baseline):
            name = self._parameters.owner
            log.warn(f"{name} keeps its own config, in spite of override(): {reason}.", once=(name, reason))
        return reason


class OverridingAutotuner(OverridingKernel):
    """For a kernel that has an autotuner, whose first legal config is the baseline, and whose hooks are kept."""

    def __init__(self, host: Any, configs: Any, options: Options) -> None:
        theirs = options_of(host, options)
        self._theirs = ConfigSet(
            list(host.configs), theirs.prune_configs_by, CONFIG_OPTIONS, self._show, positional_arguments
        )
        if self._theirs.hooks and isinstance(configs, Space):
            raise TypeError(f"the configs of {host.base_fn.__name__} need their pre_hook; give a list, not a Space")
        kept = {name: getattr(options, name) or getattr(theirs, name) for name in _INHERITED}
        CallSiteKernel.__init__(self, TritonBackend(host.fn), configs, dataclasses.replace(options, **kept), host)

    @property
    def _prunes(self) -> bool:
        return bool(self._theirs.pruning)

    def _baseline_of(self, call: Call) -> Config:
        if (first := next(iter(self._theirs.allowed(call)), None)) is None:
            raise self.tuner.spec.failure(f"has no config of its own to compare with, for {call.describe()}")
        return Config({**super()._baseline_of(call), **first}, first.pre_hook)

    def _bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any], computed: Collection[str] = ()) -> dict[str, Any]:
        return super()._bind(args, kwargs, [*computed, *self._theirs.names])


_INHERITED = "reset_to_zero", "restore_value", "pre_hook", "post_hook"


def redirect(target: Any, configs: Any, options: Options) -> tuple[OverridingKernel, Callable[[], None]]:
    """Send the launches of a Triton kernel to one of ours. Returns that, and the function that undoes it."""
    heuristics: dict[str, Any] = {}
    while isinstance(target, KernelInterface) and not isinstance(target, Autotuner) and hasattr(target.fn, "fn"):
        heuristics |= target.values if isinstance(target, Heuristics) else {}
        target = target.fn
    if not isinstance(target, KernelInterface):
        raise TypeError(f"it is not a Triton kernel, but {target!r:.80}")
    if isinstance(target, Autotuner):
        kernel: OverridingKernel = OverridingAutotuner(target, configs, options)
    else:
        kernel = OverridingKernel(target, heuristics, configs, options)
    own, ours = vars(target).get("run"), Redirect(target.run, kernel.launch, kernel)
    target.run = ours

    def undo() -> None:
        ours.is_active = False
        if vars(target).get("run") is ours:
            del target.run
            if own is not None and getattr(own, "is_active", True):
                target.run = own

    return kernel, undo


def _backend_under(heuristics: Mapping[str, Any], jit: Any) -> TritonBackend:
    return TritonBackend(Heuristics(jit, jit.arg_names, heuristics) if heuristics else jit)


def _same(value: Any) -> Any:
    return value

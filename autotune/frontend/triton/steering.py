"""A tuned kernel that obeys an `Autotuner`'s attributes as Triton would, whenever the program changes them."""

import contextlib
import copy
import dataclasses
import itertools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import triton
from triton import knobs
from triton.runtime.jit import MockTensor

from autotune.backends.triton.backend import CONFIG_OPTIONS, TritonBackend
from autotune.base import bounded, forks, log, tally
from autotune.core.call import Call
from autotune.core.codegen import CodeBuilder
from autotune.core.config import Config
from autotune.core.config_set import ConfigSet
from autotune.core.options import Options
from autotune.core.protocols import Compiled
from autotune.core.results import Report
from autotune.frontend.kernel import TritonCache, validate, warmup_policy
from autotune.frontend.triton import hooks
from autotune.frontend.triton.attributes import is_tritons, options_of, state_of
from autotune.frontend.triton.kernel import Lines, TritonKernel
from autotune.tuning.policy import Policy, default_policy
from autotune.tuning.request import KernelSpec
from autotune.tuning.winners import Selection
from profiler.ambient import unobserved
from profiler.untraced import untraced


@dataclass
class _Cached:
    """What the host's `cache` is expected to hold under one key."""

    config: Any
    key_ids: set[str] = field(default_factory=set)  # Of the winners that were shown there.


class LeftToTriton(Exception):
    """Triton's own `run` is to take this call."""


class _Opaque(triton.KernelInterface):  # type: ignore[misc]
    """Gives the kernel back to a wrapper that does not say what it wraps."""

    def __init__(self, wrapper: Any, fn: Any) -> None:
        self.run, self.fn = wrapper.run, fn


class SteeredKernel(TritonKernel):
    """A config in the host's `cache` that this kernel did not put there is a pin, and is launched as it is.

    Nothing is told of a change. Each warm launch looks at what Triton's would, and each cold one at the rest.
    """

    _follows_triton = True  # Where Triton's behaviour and that of `@autotune` conflict.

    def __init__(self, backend: TritonBackend, configs: object, options: Options, host: Any = None) -> None:
        self._published: dict[Hashable, _Cached] = {}
        self._cache_lock, self._first_fn = forks.lock(), backend.fn
        super().__init__(backend, configs, options, host)

    @untraced
    def run_tuned(self, /, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> Any:
        """What takes the place of `Autotuner.run`."""
        if not warmup:
            return self._dispatcher.entry(grid, args, kwargs)
        with contextlib.suppress(LeftToTriton):
            return self._resolve(self._call(grid, args, kwargs), default_policy(), may_measure=False)[1].kernel
        return hooks.tritons_run(self._host, *args, grid=grid, warmup=True, **kwargs)

    def warmup_call(self, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        return self._call(grid or (1,), tuple(map(MockTensor.wrap_dtype, args)), kwargs)

    def build_choice(self, call: Call) -> list[Any]:
        """Under "cached" and "strict", the binary of the config that would be launched. Otherwise nothing."""
        with contextlib.suppress(LeftToTriton):
            if policy := warmup_policy():
                return [self._resolve(call, policy, may_measure=False)[1].kernel]
        return []

    def pins(self) -> dict[Hashable, Any]:
        with self._cache_lock:
            return {key: config for key, config in self._host.cache.items() if not self._is_ours(key, config)}

    def _launch_cold(self, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._host.nargs = dict(zip(self.arg_names, args, strict=False))  # Pruners and hooks may read it.
        try:
            with contextlib.suppress(LeftToTriton):
                return super()._launch_cold(grid, args, kwargs)
            return hooks.tritons_run(self._host, *args, grid=grid, warmup=False, **kwargs)
        finally:
            self._host.nargs = None

    def _leave(self, reason: str, warning: str) -> LeftToTriton:
        log.warn(warning, once=(self._parameters.owner, reason))
        tally.leave(self._backend.original, reason)
        return LeftToTriton()

    def _watch_attributes(self) -> None:
        self._state, self._fn = state_of(self._host), self._host.fn

    def _refresh(self) -> None:
        host, declared = self._host, self._changed_configs()
        if state_of(host) != self._state:
            self._options = options_of(host, self._options)
            if host.fn is not self._fn:
                self._use(TritonBackend(host.fn if hasattr(host.fn, "fn") else _Opaque(host.fn, self._backend.fn)))
        elif declared is None:
            return
        self._configure(self.tuner.config_set.declared if declared is None else declared)
        self._watch_attributes()

    def _changed_configs(self) -> Any:
        if self._shown_configs != self._as_shown:
            return self._shown_configs
        return self.tuner.config_set.declared if self.tuner.config_set.is_outdated else None

    def _configure(self, declared: Any) -> None:
        super()._configure(declared)
        declared = self.tuner.config_set.declared
        if isinstance(declared, list) and not any(isinstance(config, Mapping) for config in declared):
            self._shown_configs, self._as_shown = declared, list(declared)  # As in Triton, it is the caller's list.

    def _config_set(self, declared: Any) -> ConfigSet:
        pruning, is_replaced = self._options.prune_configs_by, not is_tritons(self._host.prune_configs)
        if is_replaced:
            pruning = {"early_config_prune": self._prune_as_replaced}
        arguments = positional_arguments if self._follows_triton or is_replaced else lambda call: dict(call.named)
        config_set = ConfigSet(declared or [triton.Config({})], pruning, CONFIG_OPTIONS, self._show, arguments)
        validate(self._parameters, config_set, self._options, computed=[name for name, _ in self._backend.heuristics])
        return config_set

    def _prune_as_replaced(self, configs: Sequence[Any], positional: dict[str, Any], /, **keywords: Any) -> Any:
        self._host.nargs = positional
        return self._host.prune_configs(keywords)

    def _spec(self, config_set: ConfigSet) -> KernelSpec:
        inner = self._backend.fn
        while inner is not self._first_fn and hasattr(inner, "fn"):
            inner = inner.fn
        # A tracer that is put around the kernel does not make its stored winners stale.
        return dataclasses.replace(super()._spec(config_set), wrapped=inner if inner is self._first_fn else None)

    @unobserved()
    def _resolve(self, call: Call, policy: Policy, *, may_measure: bool = True) -> tuple[Selection, Compiled]:
        if (pin := self._pin_for(call)) is None:
            if self._follows_triton and not is_tritons(self._host._bench) and not self.tuner.config_set.is_single:
                reason = "it has a _bench of its own"
                raise self._leave(reason, f"{self._parameters.owner} is left to Triton's autotuner: {reason}")
            return super()._resolve(call, policy, may_measure=may_measure)
        read = self.tuner.config_set.read(pin)
        selection = Selection.unmeasured(Config(read, read.pre_hook, origin=pin))
        with self._backend.device(call).selected():
            compiled = self.tuner.spec.build(selection.config, call)
        self.tuner.report = selection.report
        tally.count(self._backend.original, selection.report.source)
        return selection, compiled

    def _pin_for(self, call: Call) -> Any:
        """The pin for a call, if any. If the program has removed our winner, it is looked up or tuned again."""
        with self._cache_lock:
            for key in self._keys(call):
                if (config := _cached(self._host.cache, key)) is not None and not self._is_ours(key, config):
                    return config
                if config is None and (removed := self._published.pop(key, None)):
                    removed.config = removed  # No longer what any warm launch expects.
                    for key_id in removed.key_ids:
                        self.tuner.winners.forget(key_id)
        return None

    def _is_ours(self, key: Hashable, config: Any) -> bool:
        return key in self._published and self._published[key].config is config

    def _keys(self, call: Call) -> list[Hashable]:
        """A call's keys in `cache`. Its winner is shown under the first, and a pin counts under either."""
        if self.tuner.config_set.is_single:
            return []
        if self._options.buckets or self._options.key is None or (tritons := self._tritons_key(call)) is None:
            return [self._cache_key(call)]
        return [tritons] if self._follows_triton else list(dict.fromkeys([self._cache_key(call), tritons]))

    def _tritons_key(self, call: Call) -> Hashable | None:
        """None if the key cannot be hashed, or holds a tensor, which the cache would keep alive."""
        passed = positional_arguments(call) | {
            name: value for name, value in call.kwargs.items() if name in self.arg_names
        }
        values = [passed[name] for name in self._host.keys if name in passed]
        key = *values, *(str(value.dtype) for value in passed.values() if hasattr(value, "dtype"))
        try:
            hash(key)
        except TypeError:
            return None
        return None if any(isinstance(value, torch.Tensor) for value in values) else key

    def _announce(self, selection: Selection, compiled: Compiled, call: Call) -> Any:
        listener, report = getattr(knobs.autotuning, "listener", None), selection.report
        key = (self._keys(call) or [self._cache_key(call)])[0] if listener else None
        is_new = listener and key not in self._host.cache and report.source != "fallback"
        shown = super()._announce(selection, compiled, call)
        if listener and is_new:
            cached = report.source == "cache"
            listener(
                fn=self._backend.jit,
                key=key,
                best_config=shown,
                cache_hit=cached,
                configs_timings=self._timings(report),
                duration=None if cached else self.tuner.seconds,
            )
        return shown

    def _publish_timings(self, report: Report) -> None:
        self._host.configs_timings, self._host.bench_time = self._timings(report), self.tuner.seconds

    def _publish_winner(self, selection: Selection, shown: Any, call: Call) -> None:
        cache, keys = self._host.cache, self._keys(call)
        with self._cache_lock:
            if any(_cached(cache, key) is shown and not self._is_ours(key, shown) for key in keys):
                return  # It stays a pin.
            if keys[0] not in self._published and len(self._published) >= bounded.LIMIT:
                self._withdraw(next(iter(self._published)))
            cached = self._published.setdefault(keys[0], _Cached(shown))
            cached.config = cache[keys[0]] = shown
            cached.key_ids.update(filter(None, [selection.key_id]))

    def _withdraw_winners(self) -> None:
        with self._cache_lock:
            for key in list(self._published):
                self._withdraw(key)

    def _withdraw(self, key: Hashable) -> None:
        if self._host.cache.get(key) is self._published.pop(key).config:
            del self._host.cache[key]

    def _first_lines(self, call: Call, shown: Any) -> Lines:
        host, fn, announce = self._host, self._fn, super()._first_lines(call, shown)
        with self._cache_lock:
            found = {key: _cached(host.cache, key) for key in self._keys(call)}
            expected = {k: self._published[k] if self._is_ours(k, c) else _Cached(c) for k, c in found.items()}
        live = shown if isinstance(shown, Mapping) else vars(shown)
        values = {name: copy.copy(value) if name == "kwargs" else value for name, value in live.items()}

        def lines(code: CodeBuilder) -> list[str]:
            name = code.constant
            is_plain = type(host.cache) in (dict, TritonCache)
            get = f"{name(host)}.cache.get(" if is_plain else f"{name(_cached)}({name(host)}.cache, "
            changes = [f"{get}{name(key)}) is not {name(cached)}.config" for key, cached in expected.items()]
            changes += [f"{name(host)}.keys != {name(copy.copy(host.keys))}"]
            changes += [f"{name(host)}.fn is not {name(fn)}", f"{name(live)} != {name(values)}"]
            changes += [f"{name(host)}.{'_shown_configs' if host is self else 'configs'} != {name(self)}._as_shown"]
            cold = f"{name(self._dispatcher.miss)}(grid, args, kwargs)"
            return [f"if {' or '.join(changes)}:", f" return {cold}", *announce(code)]

        return lines


def _cached(cache: Any, key: Hashable) -> Any:
    return cache[key] if key in cache else None  # noqa: SIM401 (as Triton asks a cache that is not a plain dict)


def positional_arguments(call: Call) -> dict[str, Any]:
    return dict(itertools.islice(call.named.items(), len(call.args)))

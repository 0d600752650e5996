"""The base class of decorated Triton kernels, functions and factories, and the checks of their options."""

import functools
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from autotune.backends.triton import interception
from autotune.base.bounded import remember
from autotune.base.errors import require_known
from autotune.core.call import Call, Parameters, call_of_callable
from autotune.core.codegen import Handler, unpack
from autotune.core.config import Config
from autotune.core.config_set import ConfigSet, parse_configs
from autotune.core.options import Options
from autotune.core.protocols import Backend, Compiled
from autotune.core.results import Report, TuningError
from autotune.core.signature import KeyBuilder, hashable
from autotune.core.toolchains import Reduction
from autotune.frontend.dispatch import Dispatcher, HandlerFactory
from autotune.recording import recorder
from autotune.recording.recorder import InTrial, Noted
from autotune.runners.checks.inputs import is_time_to_look
from autotune.runners.timers import schedule_of
from autotune.tuning.policy import Policy, default_policy
from autotune.tuning.request import KernelSpec
from autotune.tuning.tuner import Tuner
from autotune.tuning.winners import Selection
from profiler.ambient import unobserved
from profiler.closeness import validate_tolerance

_CACHED = Policy("cached")


def warmup_policy() -> Policy | None:
    """The policy whose choice is all that `warmup()` builds, or None if it builds every config.

    "cached" and "strict" launch the same stored winners. Where there is none, "strict" raises only at the launch.
    """
    return _CACHED if default_policy().mode in ("cached", "strict") else None


class TritonCache(dict[Any, Any]):
    """Triton's `kernel.cache`: the winner of each signature seen. Clearing it makes the kernel look them up again."""

    def __init__(self, forget: Callable[[], None]) -> None:
        super().__init__()
        self._forget = forget

    def clear(self) -> None:
        super().clear()
        self._forget()


class TunedKernel:
    """A decorated kernel: a `Tuner`, a dispatch table, and the attributes of Triton's `Autotuner`."""

    tuner: Tuner
    _error = TuningError
    _sees_whole_call = True  # False above a wrapper that may add arguments of its own.
    _unspecialised: Collection[str] = ()  # The arguments whose values the compiler is told to ignore.
    _shown_configs: list[Any] | None = None
    _as_shown: list[Any] | None = None
    _latest_call: Call | None = None  # Without its data.

    def _set_up(
        self, backend: Backend, parameters: Parameters, configs: object, options: Options, dispatcher: Dispatcher
    ) -> None:
        self._backend, self._parameters, self._options, self._dispatcher = backend, parameters, options, dispatcher
        self.fn, self.arg_names, self.keys = backend.fn, list(parameters.names), list(options.key or ())
        self.cache: dict[Any, Any] = TritonCache(lambda: self.tuner.winners.clear())
        self.best_config: Any = None
        self.kernel: Any = None  # What was compiled for the latest winner, for `profiler.inspect`.
        self.configs_timings: Mapping[Any, list[float]] = {}
        self.bench_time: float | None = None
        self._timed: Report | None = None  # The report that those two are from.
        self._configure(parse_configs(configs))

    @property
    def report(self) -> Report | None:
        """The report for the signature most recently tuned or loaded. None before the first call."""
        return self.tuner.report

    @property
    def configs(self) -> Any:
        if self._shown_configs is None:
            self._shown_configs = [self._show(config) for config in self.tuner.config_set]
            self._as_shown = list(self._shown_configs)
        return self._shown_configs

    @configs.setter
    def configs(self, configs: object) -> None:
        self._configure(parse_configs(configs))

    def use_configs(self, configs: Any) -> None:
        self.configs = configs

    def __reduce_for_worker__(self) -> Reduction:
        return _rebuild, (type(self), type(self._backend), self.fn, self.tuner.config_set.declared, self._options)

    def _configure(self, declared: Any) -> None:
        """Start afresh with these configs."""
        config_set = self._config_set(declared)
        tuner = Tuner(self._spec(config_set), self._key_builder(config_set))
        if hasattr(self, "tuner"):
            self._withdraw_winners()
        self.tuner, self._shown_configs, self._as_shown = tuner, None, None
        self._dispatcher.reset()

    def _spec(self, config_set: ConfigSet) -> KernelSpec:
        return KernelSpec(self._parameters.owner, self._backend, self._options, config_set, self._error)

    def _key_builder(self, config_set: ConfigSet) -> KeyBuilder:
        options, prunes = self._options, bool(config_set.pruning)
        has_choice = not config_set.is_single or bool(config_set.filters) or options.checks_explicitly
        return KeyBuilder(options.key, options.buckets, prunes, config_set.watches, self._unspecialised, has_choice)

    def _withdraw_winners(self) -> None:
        self.cache.clear()

    def __recipe__(self) -> tuple[Any, ...]:
        """What a recording needs to make this kernel again: how, from what, and with which configs."""
        return "decorated", self, self.tuner.config_set.declared

    def __decoration__(self) -> tuple[Any, ...]:
        """What was decorated, and how."""
        declared, is_factory = self.tuner.config_set.declared, self._backend.kind == "factory"
        return self._backend.fn, declared, self._options, is_factory, getattr(self, "_follows_triton", False)

    def _note(self, call: Call, policy: Policy) -> Noted | InTrial | None:
        return recorder.note(self, call, policy, interception.patched[0])

    @unobserved()
    def _warm(
        self,
        table: Dispatcher,
        call: Call,
        selection: Selection,
        policy: Policy,
        handler_for: HandlerFactory,
        noted: Noted | InTrial | None,
    ) -> None:
        """Send later calls like this one straight to a handler."""

        def make_call(grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
            if factory is not None:
                return call_of_callable(factory, args, kwargs, [table.name_at(at) for at in range(len(args))])
            named = self._parameters.bind(args, kwargs, self.tuner.config_set.names, whole=False)
            return Call(args, kwargs, named, grid, launch={"grid": grid, "warmup": False} if grid else {})

        def wrapped(guards: Collection[str]) -> Handler:
            handler = handler_for(guards)
            handler = noted.counting(handler, make_call, table.miss) if noted else handler
            handler = _unless(selection.wants_call, table.miss, handler) if selection.wants_call else handler
            return self._watching(handler, table, selection.recheck_on) if selection.recheck_on else handler

        factory, arguments = call.factory, (call.grid, call.args, dict(call.kwargs))
        add = functools.partial(table.remember, *arguments, wrapped, selection.key_id, bool(noted))
        self.tuner.winners.warm(table, selection, policy, add)

    def _watching(self, handler: Handler, table: Dispatcher, placeholders: Sequence[str]) -> Handler:
        """A handler for an unchecked winner, which takes the cold path when a placeholder argument gets real data."""
        calls = itertools.count(1)

        @unobserved()
        def can_recheck(grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
            named = {slot.name: slot.value for slot in unpack(args, kwargs, table.name_at)[0]}
            return self.tuner.spec.can_recheck(Call(args, kwargs, named, grid), placeholders)

        def watch(grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            is_due = is_time_to_look(next(calls)) and can_recheck(grid, args, kwargs)
            return (table.miss if is_due else handler)(grid, args, kwargs)

        return watch

    def _config_set(self, declared: Any) -> ConfigSet:
        """Read the configs, and check all the names against the kernel's."""
        raise NotImplementedError

    def _show(self, config: Config) -> Any:
        """A config as `best_config` and `configs` hold it."""
        return config if config.origin is None else config.origin

    def _refresh(self) -> None:
        """Follow what the program has changed since the last cold call."""
        if self._shown_configs != self._as_shown:
            self.configs = self._shown_configs
        elif self.tuner.config_set.is_outdated:
            self.configs = self.tuner.config_set.declared

    def _bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any], computed: Collection[str] = ()) -> dict[str, Any]:
        self._refresh()
        config_set = self.tuner.config_set
        # A pruning function may make configs with parameters that no declared one has.
        whole = self._sees_whole_call and not config_set.pruning
        named = self._parameters.bind(args, kwargs, {*config_set.names, *computed}, whole=whole)
        if conflicts := [name for name in config_set.names if name in named]:
            raise ValueError(
                f"Conflicting meta-parameters: {', '.join(conflicts)}. The configs of {self._parameters.owner} set "
                "them; leave them out of the call, or out of the configs."
            )
        return named

    @unobserved()
    def _publish(self, selection: Selection, compiled: Compiled, call: Call) -> Any:
        """Record a selection in Triton's attributes. Returns the new `best_config`."""
        shown, self.kernel = self._show(selection.config), compiled.kernel
        self.best_config = shown
        if selection.report is not self._timed:
            self._timed = selection.report
            self._publish_timings(selection.report)
            self._latest_call = self._for_compiling(call)
        if selection.cacheable and not self.tuner.config_set.is_single:
            self._publish_winner(selection, shown, call)
        return shown

    def _for_compiling(self, call: Call) -> Call | None:
        """What a build needs of a call. It must not keep the call's tensors alive."""
        return call.factory and call_of_callable(call.factory, (), {})

    def _build_for_latest_call(self, config: Any) -> Any:
        """For `profiler.inspect`."""
        if self._latest_call is None:
            raise ValueError(f"{self._parameters.owner} has no call to compile a config for; call it once first")
        (declared,) = parse_configs([config])
        return self._build_in_full(self.tuner.config_set.read(declared), self._latest_call).kernel

    def _build_in_full(self, config: Config, call: Call) -> Compiled:
        return self._backend.build(config, call)

    def _publish_timings(self, report: Report) -> None:
        self.configs_timings, self.bench_time = self._timings(report), self.tuner.seconds

    def _publish_winner(self, selection: Selection, shown: Any, call: Call) -> None:
        remember(self.cache, self._cache_key(call), shown)

    def _timings(self, report: Report) -> dict[Any, list[float]]:
        """As in Triton: milliseconds for each config, and infinity for a failure."""
        timings = {}
        for trial in report.trials:
            us = trial.us if trial.status == "ok" and trial.us is not None else float("inf")
            ms, half = us / 1e3, (trial.spread_us or 0.0) / 2e3
            timings[self._show(trial.config)] = [ms, ms - half, ms + half]
        return timings

    def _cache_key(self, call: Call) -> tuple[Any, ...]:
        """A call's key in `kernel.cache`. As in Triton, it has the values of `key`, then the dtypes."""
        signature = self.tuner.key_builder.signature(call)
        order = {name: place for place, name in enumerate(self.keys)}
        paths = sorted(signature, key=lambda path: (path.endswith(".dtype"), order.get(path.partition(".")[0], 0)))
        values = [f"torch.{signature[path]}" if path.endswith(".dtype") else signature[path] for path in paths]
        return tuple(tuple(value) if _is_flat(value) else hashable(value) for value in values)


def _unless(is_wanted: Callable[[], bool], miss: Handler, handler: Handler) -> Handler:
    return lambda grid, args, kwargs: (miss if is_wanted() else handler)(grid, args, kwargs)


def _rebuild(kernel_class: Any, backend_class: Any, fn: Any, configs: object, options: Options) -> Any:
    return kernel_class(backend_class(fn), configs, options)


def _is_flat(value: object) -> bool:
    return isinstance(value, list) and not any(isinstance(item, list) for item in value)


def validate(
    parameters: Parameters,
    config_set: ConfigSet,
    options: Options,
    *,
    computed: Collection[str] = (),
    is_factory: bool = False,
) -> None:
    """Check the names in the options against the kernel's. `computed` are the parameters that heuristics fill in."""
    kernel = parameters.owner
    validate_tolerance(options.rtol, options.atol, options.max_mismatch)
    schedule_of(options)
    if not parameters.any_keyword:
        accepted = *parameters.names, *sorted(parameters.options)
        require_known(config_set.names, accepted, "a config", f"a parameter of {kernel}")
    for name in options.buckets:
        if options.key is not None and name not in options.key and not is_factory and name in parameters.names:
            raise ValueError(f"buckets names {name!r}, which is not in key, so it would do nothing; add it to key")

    tuned = (*config_set.names, *computed)
    for name in options.reference.required if options.reference else ():
        if name in tuned:
            raise ValueError(f"reference names {name!r}, which the config decides; it runs once, for all configs")
    if is_factory or parameters.any_keyword:  # The other names are known only when it is called.
        return
    arguments = [name for name in parameters.names if name not in tuned]
    for option, names in options.argument_names.items():
        # Triton lets `key` name a tuned parameter, to no effect.
        require_known(names, parameters.names if option == "key" else arguments, option, f"an argument of {kernel}")
    for callback in (options.reference, options.manual_check, *config_set.filters):
        if callback is not None:
            known = arguments if callback is options.reference else [*arguments, *config_set.names]
            require_known(callback.required, known, callback.role, f"a config parameter or an argument of {kernel}")

"""What `@autotune` returns for a plain function and for a factory."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch

from autotune.base.errors import require_known
from autotune.core.call import Call, Parameters, argument_name, call_of_callable
from autotune.core.codegen import SCALARS, CodeBuilder, GuardExprs, Handler, Slot
from autotune.core.config import Config
from autotune.core.config_set import ConfigSet
from autotune.core.options import Options
from autotune.core.protocols import Backend, Compiled, CompiledCallable
from autotune.core.results import Report
from autotune.core.signature import hashable
from autotune.core.times import Times, known
from autotune.core.toolchains import Reduction
from autotune.frontend.dispatch import Dispatcher
from autotune.frontend.kernel import TunedKernel, validate, warmup_policy
from autotune.recording.recorder import timing
from autotune.runners.compile_pool import build_all
from autotune.runners.locks import storage_lock
from autotune.store.tuned_files.index import working_rows
from autotune.tuning.policy import Policy, default_policy
from autotune.tuning.winners import Selection
from profiler.device import Device, Gpu, device_of
from profiler.tensors import arrays_in
from profiler.untraced import untraced


class PythonKernel(TunedKernel):
    """A decorated function or factory. It has the original's name and docs, and can be used as a method."""

    def _wrap(self, backend: Backend, configs: object, options: Options, guards: GuardExprs, miss: Handler) -> None:
        functools.update_wrapper(self, original := backend.original, updated=())
        parameters = Parameters.of(original, getattr(original, "__name__", type(original).__name__))
        self._set_up(backend, parameters, configs, options, Dispatcher(guards, parameters.name_at, miss))

    @untraced
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._dispatcher.entry(None, args, kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str:
        return str(self.__qualname__)  # type: ignore[attr-defined]

    def _config_set(self, declared: Any) -> ConfigSet:
        config_set = ConfigSet(declared, self._options.prune_configs_by, takes=self._parameters.names)
        if not declared:
            raise ValueError(f"configs is empty; give {self._parameters.owner} at least one")
        validate(self._parameters, config_set, self._options, is_factory=self._backend.kind == "factory")
        return config_set

    def _guards(self, slots: Sequence[Slot], code: CodeBuilder) -> Iterator[str]:
        yield from self.tuner.key_builder.guards(slots, code)
        yield from (f"{variable}.get_device()" for _, variable, value in slots if isinstance(value, torch.Tensor))
        containers = [variable for _, variable, value in slots if isinstance(value, (tuple, list, Mapping))]
        if containers:
            yield f"{code.constant(_device_among)}({', '.join(containers)})"
        elif not any(isinstance(slot.value, (torch.Tensor, np.ndarray)) for slot in slots):
            cuda = code.constant(torch.cuda)
            yield f"({cuda}.current_device() if {cuda}.is_initialized() else None)"

    def _handler(self, config: Config, compiled: Compiled, bind: Callable[..., Call]) -> Handler:
        shown, hook, run = self._show(config), config.pre_hook, cast(CompiledCallable, compiled).run

        def launch(_: None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            self.best_config = shown
            if hook is not None:
                hook(bind(args, kwargs).hook_arguments(config))
            return run(*args, **kwargs) if kwargs else run(*args)

        return launch


class TunedFunction(PythonKernel):
    def __init__(self, backend: Backend, configs: object, options: Options) -> None:
        self._wrap(backend, configs, options, self._guards, self._call_cold)

    @untraced
    def tune(self, /, *args: Any, **kwargs: Any) -> Report:
        """Tune now, whatever is cached, and leave the arguments untouched."""
        call = self._call(args, kwargs)
        selection, compiled = self.tuner.retune(call, default_policy())
        self._publish(selection, compiled, call)
        return selection.report

    def warmup(self, /, *args: Any, **kwargs: Any) -> list[Callable[..., Any]]:
        """Build every allowed config, in parallel, and run none. Under "cached" and "strict", only the chosen one."""
        call = self._call(args, kwargs)
        if policy := warmup_policy():
            return [cast(CompiledCallable, self.tuner.resolve(call, policy, may_measure=False)[1]).run]
        configs = self.tuner.config_set.allowed(call)
        return [built.run for built in build_all(self._backend, configs, call, self._options.workers)]

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        return Call(args, kwargs, self._bind(args, kwargs))

    def _call_cold(self, _: None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call, policy = self._call(args, kwargs), default_policy()
        with storage_lock(call):
            noted = self._note(call, policy)
            selection, compiled = self.tuner.resolve(call, policy)
            self._publish(selection, compiled, call)
            handler = self._handler(selection.config, compiled, self._call)
            self._warm(self._dispatcher, call, selection, policy, lambda guards: handler, noted)
            with timing(noted, call):
                return handler(None, args, kwargs)


class TunedFactory(PythonKernel):
    def __init__(self, backend: Backend, configs: object, options: Options) -> None:
        # Dropping a callable may unload its code, which a captured graph could still hold.
        self._launched_on_gpu: set[Compiled] = set()
        self._wrap(backend, configs, options, _exact_guards, self._specialise)

    def warmup(self, /, *args: Any, **kwargs: Any) -> list[Callable[..., Any]]:
        """Build every config for these factory arguments, in parallel, and run none.

        Under "cached" and "strict", only the winners that are stored for these arguments are built, if there are any.
        """
        factory, config_set = Call(args, kwargs, self._bind(args, kwargs)), self.tuner.config_set
        configs = [config for config in config_set if config_set.might_allow(config, factory)]
        call = call_of_callable(factory, (), {})
        if warmup_policy():
            winners = self._stored_winners(call)
            configs = [config for config in configs if known(config.encoded).id in winners] or configs
        return [built.run for built in build_all(self._backend, configs, call, self._options.workers)]

    def _stored_winners(self, call: Call) -> set[str]:
        """The ids of the winners for a factory's arguments, whatever its callable was given."""
        tuner = self.tuner
        key = tuner.spec.key(call, tuner.key_builder.signature(call))
        entries = tuner.spec.store(tuner.winners).entries_for_kernel(key)
        stored = [*(placed.times for placed in working_rows(key.kernel)), *map(Times.of, entries)]
        ours = (
            each for each in stored if each.key.code == key.code and key.signature.items() <= each.key.signature.items()
        )
        return {each.winner.id for each in ours if each.winner}

    def _specialise(self, _: None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> TunedCallable:
        tuned = TunedCallable(self, Call(args, kwargs, self._bind(args, kwargs)))
        self._dispatcher.remember(None, args, kwargs, lambda guards: lambda _, args, kwargs: tuned)
        return tuned


class TunedCallable:
    """What a tuned factory returns. It tunes at its first call, on that call's arguments."""

    def __init__(self, kernel: TunedFactory, factory: Call) -> None:
        self._kernel, self._factory = kernel, factory
        self._names: tuple[str, ...] | None = None
        self._kept: dict[Hashable, Compiled | None] = {}  # The backend reuses a callable only while it is referred to.
        self._dispatcher = Dispatcher(kernel._guards, self._name_at, self._call_cold)
        self.report: Report | None = None
        self.best_config: Any = None
        self.kernel: Callable[..., Any] | None = None  # What the factory built for the latest winner.

    @untraced
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._dispatcher.entry(None, args, kwargs)

    @untraced
    def tune(self, /, *args: Any, **kwargs: Any) -> Report:
        """Tune now, whatever is cached, and leave the arguments untouched."""
        policy = default_policy()
        call = self._call(args, kwargs, policy)
        selection, compiled = self._kernel.tuner.retune(call, policy)
        self._keep(selection, compiled, call)
        return selection.report

    def __getattr__(self, name: str) -> Any:
        """The winner's own attributes, such as TileLang's `get_kernel_source`."""
        if name.startswith("_") or self.kernel is None:
            raise AttributeError(f"this callable has no attribute {name!r}, or none until it is called or tuned")
        return getattr(self.kernel, name)

    def _build_for_latest_call(self, config: Any) -> Any:
        return self._kernel._backend.build(
            self._kernel.tuner.config_set.read(config), call_of_callable(self._factory, (), {})
        ).kernel

    def __recipe__(self) -> tuple[Any, ...]:
        return self._kernel, self._factory.args, dict(self._factory.kwargs)

    def __reduce_for_worker__(self) -> Reduction:
        return _call_factory, (self._kernel, self._factory)

    def _call_cold(self, _: None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        kernel, policy = self._kernel, default_policy()
        call = self._call(args, kwargs, policy)
        with storage_lock(call):
            noted = kernel._note(call, policy)
            selection, compiled = kernel.tuner.resolve(call, policy)
            self._keep(selection, compiled, call)
            if isinstance(kernel._backend.device(call), Gpu):
                kernel._launched_on_gpu.add(compiled)
            bind = functools.partial(call_of_callable, self._factory, names=compiled.parameter_names)
            handler = kernel._handler(selection.config, compiled, bind)
            kernel._warm(self._dispatcher, call, selection, policy, lambda guards: handler, noted)
            with timing(noted, call):
                return handler(None, args, kwargs)

    def _keep(self, selection: Selection, compiled: Compiled, call: Call) -> None:
        self._kept[self._kernel._backend.device(call), selection.config.id] = compiled
        self.report, self.kernel = selection.report, compiled.kernel
        self.best_config = self._kernel._publish(selection, compiled, call)

    def _name_at(self, position: int) -> str:
        return argument_name(self._factory, self._names or (), position)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any], policy: Policy) -> Call:
        tuner, call = self._kernel.tuner, call_of_callable(self._factory, args, kwargs)
        if self._names is None:
            self._names, self._kept["first"] = tuner.learn_names(call, policy) if self._needs_names() else ((), None)
        call = call.with_names(self._names)
        names, what = [*call.named, *self._names, *tuner.config_set.names], f"{tuner.spec.name} or of its callable"
        for option in "key", "buckets":
            require_known(tuner.spec.options.argument_names[option], names, option, f"an argument of {what}")
        return call

    def _needs_names(self) -> bool:
        """Whether the signature or a filter depends on the callable's parameter names, which take a build to learn."""
        options, config_set = self._kernel._options, self._kernel.tuner.config_set
        wanted = {*(options.key or ()), *options.buckets, *(name for f in config_set.filters for name in f.required)}
        sees_all = bool(config_set.pruning) or any(f.takes_all for f in config_set.filters)
        return sees_all or not wanted <= {*self._factory.named, *config_set.names}


def _call_factory(factory: TunedFactory, call: Call) -> Any:
    return factory(*call.args, **call.kwargs)


def _exact_guards(slots: Sequence[Slot], code: CodeBuilder) -> Iterator[str]:
    for _, variable, value in slots:
        yield variable if isinstance(value, SCALARS) else f"{code.constant(hashable)}({variable})"


def _device_among(*values: object) -> Device:
    return device_of(arrays_in(values))

"""Factories: calling one with a config is the compile step, and gives the callable to launch."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from autotune.backends.function import FunctionBackend, Opaque, PythonKernel
from autotune.base.errors import require_known
from autotune.core.call import Call, Parameters
from autotune.core.config import Config
from autotune.core.faults import WorkerError
from autotune.core.options import Options
from autotune.core.protocols import Compiled, NullObserver
from autotune.core.results import Report
from autotune.core.signature import hashable
from autotune.frontend.dispatch import SCALARS, CodeBuilder, Dispatcher, Slot
from autotune.frontend.untraced import untraced
from autotune.runners.compile_pool import build_all
from autotune.runners.locks import storage_lock
from autotune.runners.request import RunRequest
from autotune.tuning import policy
from autotune.tuning.request import Selection
from autotune.tuning.session import explaining_workers, isolated
from profiler.device import Gpu


@dataclass(frozen=True, eq=False)
class Built(Opaque):
    """What a factory returned."""

    parameter_names: tuple[str, ...] = ()
    binary: Hashable = None

    def name(self, call: Call) -> Call:
        assert call.factory is not None
        return _name_call(call.factory, call.args, dict(call.kwargs), self.parameter_names)

    def launch_key(self, call: Call) -> Hashable:
        return self.binary or id(self.run)


_built: weakref.WeakKeyDictionary[Call, weakref.WeakValueDictionary[Hashable, Built]] = weakref.WeakKeyDictionary()


class FactoryBackend(FunctionBackend):
    def build(self, config: Config, call: Call) -> Built:
        assert call.factory is not None
        # A callable may own memory, so it is shared only within one device, and only while it is in use.
        built = _built.setdefault(call.factory, weakref.WeakValueDictionary())
        if (compiled := built.get(key := (self.device(call), config.id))) is None:
            made = self.fn(*call.factory.args, **call.factory.kwargs, **config)
            if not callable(made):
                raise TypeError(f"the factory returned {made!r:.60}; with factory=True it must return a callable")
            compiled = built[key] = self._describe(made)
        return compiled

    def _describe(self, made: Callable[..., Any]) -> Built:
        return Built(made, Parameters.of(made, "").positional)


class TunedFactory(PythonKernel):
    _is_factory = True

    def __init__(self, backend: FactoryBackend, configs: object, options: Options, original: Any) -> None:
        # Dropping a callable may unload its code, which a captured graph could still hold.
        self._launched_on_gpu: set[Compiled] = set()
        self._set_up(backend, self._wrap(original), configs, options, _exact_guards, self._specialise)

    def warmup(self, /, *args: Any, **kwargs: Any) -> list[Callable[..., Any]]:
        """Build every config for these factory arguments, in parallel, and run none."""
        factory = Call(args, kwargs, self._bind(args, kwargs))
        call = _name_call(factory, (), {}, ())
        configs = [config for config in self._tuner.config_set if self._tuner.config_set.might_allow(config, factory)]
        return [built.run for built in build_all(self._backend, configs, call, self._options.workers)]

    def _specialise(self, _: None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> TunedCallable:
        tuned = TunedCallable(self, Call(args, kwargs, self._bind(args, kwargs)))
        self._dispatcher.remember(args, kwargs, lambda guards: lambda _, args, kwargs: tuned)
        return tuned


class TunedCallable:
    """What a tuned factory hands back. It tunes at its first call, on those arguments."""

    def __init__(self, kernel: TunedFactory, factory: Call) -> None:
        self._kernel, self._factory = kernel, factory
        self._names: tuple[str, ...] | None = None
        self._kept: dict[Hashable, Compiled] = {}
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
        call = self._call(args, kwargs)
        selection, built = self._kernel._tuner.retune(call)
        self._keep(selection, built, call)
        return selection.report

    def __getattr__(self, name: str) -> Any:
        """The winner's own attributes, such as TileLang's `get_kernel_source`."""
        if name.startswith("_") or self.kernel is None:
            raise AttributeError(f"this callable has no attribute {name!r}, or none until it is called or tuned")
        return getattr(self.kernel, name)

    def _call_cold(self, _: None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        kernel, factory, call = self._kernel, self._factory, self._call(args, kwargs)
        with storage_lock(call):
            selection, compiled = kernel._tuner.resolve(call)
            built = self._keep(selection, compiled, call)
            if isinstance(kernel._backend.device(call), Gpu):
                kernel._launched_on_gpu.add(built)
            name = functools.partial(_name_call, factory, names=built.parameter_names)
            handler = kernel._handler(selection.config, built.run, {}, name)
            if selection.cacheable:
                kernel._tuner.serve(self._dispatcher)
                self._dispatcher.remember(args, kwargs, lambda guards: handler)
            return handler(None, args, kwargs)

    def _keep(self, selection: Selection, built: Compiled, call: Call) -> Built:
        assert isinstance(built, Built)
        self._kept[self._kernel._backend.device(call), selection.config.id] = built
        self.report = selection.report
        self.kernel = self._kernel.kernel = built.run
        self.best_config = self._kernel._publish(selection, call)
        return built

    def _name_at(self, position: int) -> str:
        return _argument_name(self._factory, self._names or (), position)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        if self._names is None:
            self._names = self._learn_names(_name_call(self._factory, args, kwargs, ()))
        call = _name_call(self._factory, args, kwargs, self._names)
        options, owner = self._kernel._options, self._kernel._parameters.owner
        for option in "key", "buckets":
            known = [*call.named, *self._names, *self._kernel._tuner.config_set.names]
            require_known(options.argument_names[option], known, option, f"an argument of {owner} or of its callable")
        return call

    def _learn_names(self, call: Call) -> tuple[str, ...]:
        """Build a config to read its callable's names, but only if the signature or a filter depends on them."""
        options, config_set = self._kernel._options, self._kernel._tuner.config_set
        wanted = {*(options.key or ()), *options.buckets, *(name for f in config_set.filters for name in f.required)}
        sees_all = config_set.pruning or any(f.takes_all for f in config_set.filters)
        if wanted <= {*self._factory.named, *config_set.names} and not sees_all:
            return ()
        error = None
        with self._name_reader(call) as read_names:
            for config in self._kernel._tuner.safest_configs(call):
                if config_set.might_allow(config, self._factory):
                    try:
                        return read_names(config)
                    except WorkerError:
                        raise
                    except Exception as failure:
                        error = error or failure
        raise self._kernel._tuner.spec.failure(f"has no allowed config that builds for {call.describe()}") from error

    @contextlib.contextmanager
    def _name_reader(self, call: Call) -> Iterator[Callable[[Config], tuple[str, ...]]]:
        backend, mode = self._kernel._backend, policy.current()
        spec = self._kernel._tuner.spec.under(mode)

        def build_here(config: Config) -> tuple[str, ...]:
            built = self._kept["first built"] = backend.build(config, call)
            assert isinstance(built, Built)
            return built.parameter_names

        with backend.device(call).selected():
            if (timeout := spec.options.time_limit) is None or mode.name == "off" or spec.obstacle(call):
                yield build_here
                return
            request = RunRequest(spec.name, backend, call, spec.options)
            with explaining_workers(spec), isolated(spec, request, timeout, NullObserver()) as runner:
                yield runner.read_names


def _exact_guards(slots: Sequence[Slot], code: CodeBuilder) -> Iterator[str]:
    for _, variable, value in slots:
        yield variable if isinstance(value, SCALARS) else f"{code.constant(hashable)}({variable})"


def _argument_name(factory: Call, names: Sequence[str], position: int) -> str:
    has_own_name = position < len(names) and names[position] not in factory.named
    return names[position] if has_own_name else f"arg{position}"


def _name_call(factory: Call, args: tuple[Any, ...], kwargs: dict[str, Any], names: Sequence[str]) -> Call:
    named = {_argument_name(factory, names, position): value for position, value in enumerate(args)}
    named |= {f"{name}_" if name in factory.named else name: value for name, value in kwargs.items()}
    return Call(args, kwargs, {**factory.named, **named}, factory=factory)

"""What `@autotune` returns for a Triton kernel."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Sequence, Sized
from typing import Any

import triton
from triton import knobs
from triton.runtime import driver
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import AutotunerError
from triton.runtime.jit import MockTensor

from autotune.backends.triton import fast_launch
from autotune.backends.triton.backend import CONFIG_OPTIONS, TritonBackend, compiler_options, load
from autotune.base.import_hooks import when_imported
from autotune.core.call import Call, Parameters
from autotune.core.codegen import CodeBuilder, Handler, Slot
from autotune.core.config import Config
from autotune.core.config_set import ConfigSet
from autotune.core.options import Options
from autotune.core.protocols import Compiled
from autotune.core.results import Report, TuningError
from autotune.frontend.dispatch import Dispatcher
from autotune.frontend.kernel import TunedKernel, validate
from autotune.frontend.torch_compile import patches
from autotune.runners import locks
from autotune.runners.compile_pool import build_all
from autotune.runners.locks import storage_lock
from autotune.tuning.policy import default_policy
from autotune.tuning.winners import Selection
from profiler.untraced import untraced


class TritonTuningError(TuningError, AutotunerError):  # type: ignore[misc]
    def __init__(self, message: str, report: Report) -> None:
        RuntimeError.__init__(self, message)
        self.report, self.error_message = report, message


class _DoesNotCompile(Exception):
    """The winner does not compile for these arguments, which differ from the arguments that it was tuned on."""


class TritonAutotuner(TunedKernel, Autotuner):  # type: ignore[misc]
    """A tuned Triton kernel. A warm launch is one lookup, from the arguments to a binary.

    Heuristics and config hooks can change the binary, so they need two: the config before they run, the binary after.
    """

    _error = TritonTuningError
    _backend: TritonBackend

    def __init__(self, backend: TritonBackend, configs: object, options: Options) -> None:
        self._sees_whole_call, self._unspecialised = backend.target is backend.jit, backend.unspecialised
        parameters = Parameters.of(backend.original, backend.original.__name__)
        parameters = dataclasses.replace(parameters, options=compiler_options())
        self._is_direct = fast_launch.supports(backend.target)
        self._binaries = Dispatcher(self._binary_guards, parameters.name_at, self._find_binary)
        dispatcher = Dispatcher(self._config_guards, parameters.name_at, self._launch_cold)
        self._set_up(backend, parameters, configs, options, dispatcher)
        # Libraries and torch read the attributes that Triton's constructor sets.
        stock = Autotuner(backend.fn, self.arg_names, None, [], None, None, options.pre_hook, options.post_hook,
                          dict(options.prune_configs_by), do_bench=options.do_bench)  # fmt: skip
        for name, value in vars(stock).items():
            if not hasattr(type(self), name) and name not in vars(self):
                setattr(self, name, value)
        self.reset_to_zero, self.restore_value = list(options.reset_to_zero), list(options.restore_value)
        self.num_warmups, self.num_reps, self.use_cuda_graph = options.warmup, options.rep, options.use_cuda_graph
        self.cache_results = options.cache_results

    @untraced
    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        entry = self._dispatcher.entry
        return lambda *args, **kwargs: entry(grid, args, kwargs)

    @untraced
    def run(self, /, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> Any:
        if not warmup:
            return self._dispatcher.entry(grid, args, kwargs)
        _, compiled = self.tuner.resolve(self._call(grid, args, kwargs), default_policy(), may_measure=False)
        return compiled.kernel

    def tune(self, /, *args: Any, grid: Any, **kwargs: Any) -> Report:
        """Tune now, whatever is cached, and leave the arguments untouched."""
        call = self._call(grid, args, kwargs)
        selection, compiled = self.tuner.retune(call, default_policy())
        self._announce(selection, compiled, call)
        return selection.report

    def warmup(self, /, *args: Any, grid: Any, **kwargs: Any) -> list[Any]:
        """Compile every allowed config, in parallel, and launch none. A dtype may stand in for a tensor."""
        call = self._call(grid or (1,), tuple(map(MockTensor.wrap_dtype, args)), kwargs)
        self._backend.identity(call)
        configs = self.tuner.config_set.allowed(call)
        return [built.kernel for built in build_all(self._backend, configs, call, self._options.workers)]

    def _config_set(self, declared: Any) -> ConfigSet:
        declared = declared or [triton.Config({})]
        config_set = ConfigSet(declared, self._options.prune_configs_by, CONFIG_OPTIONS, self._show)
        computed = [name for name, _ in self._backend.heuristics]
        validate(self._parameters, config_set, self._options, computed=computed)
        return config_set

    def _show(self, config: Config) -> Any:
        if config.origin is not None:
            return config.origin
        kwargs = {name: value for name, value in config.items() if name not in CONFIG_OPTIONS}
        return triton.Config(kwargs, **{name: config[name] for name in CONFIG_OPTIONS if name in config})

    @property
    def _is_fused(self) -> bool:
        """Whether one lookup can give both the config and the binary."""
        return self._is_direct and not self._backend.heuristics and not self.tuner.config_set.hooks

    def _config_guards(self, slots: Sequence[Slot], code: CodeBuilder) -> Iterator[str]:
        guards = list(self.tuner.key_builder.guards(slots, code))
        yield from guards
        if self._is_fused:
            yield from self._binary_guards(slots, code, guards)
        elif not self._backend.interpreted:
            yield f"{code.constant(driver.active)}.get_current_device()"
            if not self._is_direct:  # A constexpr outside the key may grow until the winner does not compile.
                constexprs = {parameter.name for parameter in self._backend.jit.params if parameter.is_constexpr}
                yield from (slot.variable for slot in slots if slot.name in constexprs)

    def _binary_guards(self, slots: Sequence[Slot], code: CodeBuilder, exact: Collection[str] = ()) -> Iterator[str]:
        yield f"{code.constant(driver.active)}.get_current_device()"
        _, compiler = self._backend.compiler(driver.active.get_current_device())
        yield from fast_launch.binary_guards(self._backend.jit, compiler, slots, code, exact)

    def _call(self, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        if not callable(grid) and not (isinstance(grid, Sized) and len(grid)):
            raise TypeError(f"grid is a tuple, or a function that returns one, as in kernel[(n,)]; got {grid!r}")
        named = self._bind(args, kwargs, [name for name, _ in self._backend.heuristics])
        return Call(args, kwargs, named, grid, launch={"grid": grid, "warmup": False})

    def _launch_cold(self, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call, policy = self._call(grid, args, kwargs), default_policy()
        with storage_lock(call):
            selection, compiled = self.tuner.resolve(call, policy)
            config, shown = selection.config, self._announce(selection, compiled, call)
            public = self._staged(config, shown, self._backend.launch)
            kernel = public(grid, args, kwargs)

        def warm(guards: Collection[str]) -> Handler:
            if self._is_fused and config.pre_hook is None:
                publish = lambda code: f"{code.constant(self)}.best_config = {code.constant(shown)}"
                jit = self._backend.jit
                return fast_launch.direct_launch(jit, kernel, (args, kwargs), config, public, guards, publish)
            return self._staged(config, shown, None) if self._is_direct else public

        self._warm(self._dispatcher, call, selection, policy, warm)
        return kernel

    def _staged(self, config: Config, shown: Any, launch: Handler | None) -> Handler:
        """A handler that adds a config, runs its hook and the heuristics, and calls `launch` or the binary table."""
        hook, values, complete = config.pre_hook, dict(config), self._backend.complete
        names, defaults, binaries = self.arg_names, self._parameters.defaults, self._binaries

        def handler(grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            self.best_config = shown
            if hook is not None:
                hook({**defaults, **dict(zip(names, args)), **kwargs, "grid": grid, "warmup": False, **values})  # noqa: B905
            try:
                return (launch or binaries.entry)(grid, args, complete(grid, args, {**kwargs, **values}))
            except _DoesNotCompile:
                pass
            return self._launch_cold(grid, args, kwargs)

        return handler

    def _find_binary(self, grid: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        backend = self._backend
        try:
            with locks.compiling(wait=False):
                kernel = backend.compile(grid, args, keywords)
            load(kernel)
        except Exception as error:
            raise _DoesNotCompile from error
        warm = functools.partial(fast_launch.direct_launch, backend.jit, kernel, (args, keywords), {}, backend.launch)
        self._binaries.remember(args, keywords, warm)
        return backend.launch(grid, args, keywords)

    def _announce(self, selection: Selection, compiled: Compiled, call: Call) -> Any:
        listener = getattr(knobs.autotuning, "listener", None)
        is_new = listener and self._cache_key(call) not in self.cache and selection.report.source != "fallback"
        shown = self._publish(selection, compiled, call)
        if listener and is_new:
            cached = selection.report.source == "cache"
            listener(fn=self._backend.jit, key=self._cache_key(call), best_config=shown, cache_hit=cached,
                     configs_timings=self.configs_timings, duration=None if cached else self.bench_time)  # fmt: skip
        return shown


when_imported(patches.MODULE, functools.partial(patches.install, TritonAutotuner))

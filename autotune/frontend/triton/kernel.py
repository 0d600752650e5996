"""The launch of a tuned Triton kernel, cold and warm."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Sequence, Sized
from typing import Any, cast

import triton
from triton.runtime import driver
from triton.runtime.errors import AutotunerError

from autotune.backends.triton import fast_launch
from autotune.backends.triton.backend import CONFIG_OPTIONS, TritonBackend, compiler_options, load
from autotune.core.call import Call, Parameters
from autotune.core.codegen import CodeBuilder, Handler, Slot
from autotune.core.config import Config
from autotune.core.hollow import without_data
from autotune.core.options import Options
from autotune.core.protocols import Compiled
from autotune.core.results import Report, TuningError
from autotune.frontend.dispatch import Dispatcher
from autotune.frontend.kernel import TunedKernel
from autotune.recording.recorder import timing
from autotune.runners import locks
from autotune.runners.locks import storage_lock
from autotune.tuning.policy import Policy, default_policy
from autotune.tuning.request import Request
from autotune.tuning.winners import Selection
from profiler.untraced import untraced

Lines = Callable[[CodeBuilder], Sequence[str]]  # Generates a part of a handler.


class TritonTuningError(TuningError, AutotunerError):  # type: ignore[misc]
    def __init__(self, message: str, report: Report) -> None:
        RuntimeError.__init__(self, message)
        self.report, self.error_message = report, message


class _DoesNotCompile(Exception):
    """The winner does not compile for these arguments, which differ from the arguments that it was tuned on."""


class TritonKernel(TunedKernel):
    """A tuned Triton kernel. A warm launch is one lookup, from the arguments to a binary.

    Heuristics and config hooks can change the binary, so they need two: the config before they run, the binary after.
    `host` is the object that the program launches, and reads Triton's attributes from.
    """

    _error = TritonTuningError
    _backend: TritonBackend

    def __init__(self, backend: TritonBackend, configs: object, options: Options, host: Any = None) -> None:
        self._host: Any = self if host is None else host
        parameters = Parameters.of(backend.original, backend.original.__name__)
        self._parameters = dataclasses.replace(parameters, options=compiler_options())
        self._use(backend)
        dispatcher = Dispatcher(self._config_guards, parameters.name_at, self._launch_cold)
        self._set_up(backend, self._parameters, configs, options, dispatcher)

    @untraced
    def launch(self, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._dispatcher.entry(grid, args, kwargs)

    def resolve(self, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Report:
        """Find a call's winner as a launch would, tuning if need be, and do not launch it."""
        return self._resolve(self._call(grid, args, kwargs), default_policy())[0].report

    def request(self, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any], policy: Policy) -> Request:
        """All that decides a call's config. Nothing is looked up."""
        call = self._call(grid, args, kwargs)
        return self.tuner._request(call, self.tuner.key_builder.signature(call), policy, may_measure=False)

    def _use(self, backend: TritonBackend) -> None:
        self._backend, self._is_direct = backend, fast_launch.supports(backend.target)
        self._sees_whole_call, self._unspecialised = backend.target is backend.jit, backend.unspecialised
        self._binaries = Dispatcher(self._binary_guards, self._parameters.name_at, self._find_binary)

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

    def _resolve(self, call: Call, policy: Policy, *, may_measure: bool = True) -> tuple[Selection, Compiled]:
        return self.tuner.resolve(call, policy, may_measure=may_measure)

    def _launch_cold(self, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call, policy = self._call(grid, args, kwargs), default_policy()
        with storage_lock(call):
            noted = self._note(call, policy)
            selection, compiled = self._resolve(call, policy)
            config, shown = selection.config, self._announce(selection, compiled, call)
            first, public = self._first_lines(call, shown), self._staged(config, self._backend.launch)
            with timing(noted, call):
                kernel = public(grid, args, kwargs)

        def warm(guards: Collection[str]) -> Handler:
            if self._is_fused and config.pre_hook is None:
                jit, deferred = self._backend.jit, _after(first, public)
                return fast_launch.direct_launch(jit, kernel, (args, kwargs), config, deferred, guards, first)
            return _after(first, self._staged(config, None) if self._is_direct else public)

        self._warm(self._dispatcher, call, selection, policy, warm, noted)
        return kernel

    def _first_lines(self, call: Call, shown: Any) -> Lines:
        """What a warm launch of this call does before anything else."""
        return lambda code: [f"{code.constant(self._host)}.best_config = {code.constant(shown)}"]

    def _staged(self, config: Config, launch: Handler | None) -> Handler:
        """A handler that adds a config, runs its hook and the heuristics, and calls `launch` or the binary table."""
        hook, values, complete = config.pre_hook, dict(config), self._backend.complete
        names, defaults, binaries = self.arg_names, self._parameters.defaults, self._binaries

        def handler(grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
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
        self._binaries.remember(grid, args, keywords, warm)
        return backend.launch(grid, args, keywords)

    def _for_compiling(self, call: Call) -> Call:
        return without_data(call)

    def _build_in_full(self, config: Config, call: Call) -> Compiled:
        return self._backend.build(config, call, in_full=True)

    def _announce(self, selection: Selection, compiled: Compiled, call: Call) -> Any:
        """Show a selection in the host's attributes. Returns the new `best_config`."""
        shown = self._host.best_config = self._publish(selection, compiled, call)
        return shown


def _after(first: Lines, handler: Handler) -> Handler:
    code = CodeBuilder()
    lines = [*first(code), f"return {code.constant(handler)}(grid, args, kwargs)"]
    return cast(Handler, code.function("grid, args, kwargs", lines))

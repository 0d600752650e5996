"""The launcher, which runs each trial on the caller's own arguments from the same state, and restores that state."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum
from types import FunctionType
from typing import Any, TypeVar

import torch

from autotune.base import log
from autotune.base.errors import require_known
from autotune.core.call import Call
from autotune.core.config import Config
from autotune.core.faults import ConfigFailed, ContextCorrupted, corrupts_context, describe, release_frames
from autotune.core.options import Options
from autotune.core.protocols import Compiled, Observer, Stage, step
from autotune.core.results import ran_out_of_memory
from autotune.runners.addresses import arguments_with_addresses
from autotune.runners.kernel_launches import is_in_plain_launch
from autotune.runners.memory_guard import MemoryGuard
from autotune.runners.outer_state import OuterState, outer_state
from autotune.runners.purity import is_pure
from autotune.runners.timers import Timer
from profiler.clocks import Task
from profiler.device import Device
from profiler.poison import poisoning_new_tensors
from profiler.snapshot import Snapshot
from profiler.tensors import holds_arrays, leaves_in, map_arrays, memory_of, shares_memory
from profiler.untraced import graphs_compiled
from profiler.writes import WriteTracker

# How far outside a view writes are looked for. A kernel that means to write far away does so under every config,
# so the first config shows it. A missing mask, which only some configs may have, writes close to the view.
_FIRST_MARGIN_BYTES, _LATER_MARGIN_BYTES = 1 << 30, 4 << 20
_STATELESS = (type, FunctionType, Enum)
_T = TypeVar("_T")
_Around = Callable[[], contextlib.AbstractContextManager[None]] | None


@dataclass(eq=False)
class LoadedConfig:
    """A config that is compiled and loaded, with its arguments."""

    config: Config
    compiled: Compiled
    call: Call
    saved: list[str] = field(default_factory=list)  # The arguments that the config may write.
    written: list[str] = field(default_factory=list)  # The arguments written, by its IR or by observation.
    is_contained: bool = False  # Every write is known and will be undone, so the config may run on altered inputs.
    launches_kernels: bool = False  # It is a contained function, some of whose writes torch does not see.
    uses_torch_compile: bool = False

    def memory(self, names: Iterable[str]) -> list[torch.Tensor]:
        return memory_of([self.call.named[name] for name in names])


class TrialLauncher:
    def __init__(
        self, kernel: str, device: Device, call: Call, options: Options, observer: Observer, guard: MemoryGuard | None
    ) -> None:
        device.synchronize()  # An error from earlier work is the caller's, and is raised as such.
        self._kernel, self.device, self._options = kernel, device, options
        self._observer, self._guard = observer, guard
        # As in Triton, the user's `pre_hook` replaces `reset_to_zero`.
        self._zeroed = () if options.pre_hook else options.reset_to_zero
        self._result_sizes: list[tuple[int, torch.device]] = []
        self._margin_bytes = _FIRST_MARGIN_BYTES
        self.snapshot = Snapshot(call.named.values())
        self.config: Config | None = None  # That of the latest step.
        self.offloader, self._can_free_memory = self.snapshot.offloader, False

    def __enter__(self) -> TrialLauncher:
        return self

    def __exit__(self, error: type[BaseException] | None, *details: object) -> None:
        # A lost device cannot be restored, and that failure would only hide which config was to blame.
        with contextlib.suppress(Exception) if error is ContextCorrupted else contextlib.nullcontext():
            self.snapshot.close()
            self.device.synchronize()

    def making_room(self, work: Callable[[], _T], timer: Timer | None = None) -> _T:
        """Return `work()`. If the GPU runs out of memory, free what tuning itself holds there and call `work` again.

        The copies move to the host first, since that only costs time. Then the `timer` is simplified.
        """
        offloader, was_on_host = self.offloader, self.offloader.on_host
        try:
            while True:
                can_simplify = timer is not None and not timer.is_simplified
                self._can_free_memory = torch.cuda.is_initialized() and (can_simplify or not offloader.on_host)
                try:
                    return work()
                except torch.OutOfMemoryError as error:
                    if not self._can_free_memory:
                        raise
                    release_frames(error)
                if timer is not None and offloader.on_host:
                    timer.simplify()
                    self.warn("the GPU is short of memory, so timing uses no cache flush, graph or do_bench.")
                self._move_copies(on_host=True)
                self.device.release_cached_memory()
        except ConfigFailed:
            self._move_copies(on_host=was_on_host)  # The config fails by itself, so our copies were not the cause.
            raise
        finally:
            self._can_free_memory = False
            if offloader.on_host and not was_on_host:
                self.warn(
                    "the GPU is short of memory, so copies of the arguments and outputs are kept in host memory, and "
                    "checks that do not fit run on the CPU. Tuning is slower."
                )

    def warn(self, message: str, *, once: str | None = None) -> None:
        log.warn(f"{self._kernel}: {message}", once=once and (self._kernel, once))

    @contextlib.contextmanager
    def blaming(self, config: Config, stage: Stage) -> Iterator[None]:
        self.config = config
        with step(self._observer, config, stage):
            try:
                yield
            except Exception as error:
                if corrupts_context(error):
                    raise ContextCorrupted(config, describe(error)) from error
                try:
                    self.device.synchronize()
                except Exception as sticky:
                    raise ContextCorrupted(config, describe(sticky)) from sticky
                message = describe(error)
                release_frames(error)
                if self._can_free_memory and ran_out_of_memory(message):
                    raise torch.OutOfMemoryError(message) from None
                raise ConfigFailed(config, message) from None

    @contextlib.contextmanager
    def telling_hooks_of_failure(self, config: Config, call: Call) -> Iterator[None]:
        """As in Triton, where a launch compiles: a config that fails to compile or load has its hooks called."""
        try:
            yield
        except Exception as error:
            pre_hook, post_hook = self._options.pre_hook, self._options.post_hook
            if (pre_hook or post_hook) and call.launch and not corrupts_context(error):
                self.snapshot.restore()
                self.snapshot.save_small(call.named.values())
                arguments = call.with_own_descriptors().hook_arguments(config)
                with contextlib.suppress(Exception), WriteTracker(self.snapshot):  # The config's error is the news.
                    for hook in filter(None, (config.pre_hook, pre_hook)):
                        hook(arguments)
                    if post_hook:
                        post_hook(arguments, exception=error)
            raise

    def attempt(self, config: Config, work: Callable[[], Any], stage: Stage = "running") -> Any:
        """Return `work()`, which launches `config`, once the device is done. A failure is blamed on that config."""
        if self._guard:
            self._guard.sync_with(self.snapshot)
        try:
            with self.blaming(config, stage):
                result = work()
                self.device.synchronize()
        except (ConfigFailed, torch.OutOfMemoryError):
            self._check_memory(config)
            raise
        self._check_memory(config)
        return result

    def protect(self, value: Any) -> None:
        """In a worker, watch tensors that later verdicts depend on for stray writes."""
        if self._guard:
            self._guard.protect(value)

    def admit(self, config: Config, compiled: Compiled, call: Call) -> LoadedConfig:
        """Save the arguments that a compiled config may write, and return the config, ready to run."""
        loaded = LoadedConfig(config, compiled, call.with_names(compiled.parameter_names).with_own_descriptors())
        named, listed = loaded.call.named, set[str]()
        for option in "outputs", "reset_to_zero", "restore_value":
            require_known(self._options.argument_names[option], named, option, "an argument of this call")
            listed.update(self._options.argument_names[option])
        self.snapshot.restore()
        for name, value in named.items():
            if (compiled.writes is None or name in compiled.writes or name in listed) and holds_arrays(value):
                self.snapshot.save(value)
                loaded.saved.append(name)
        return loaded

    def first_run(self, loaded: LoadedConfig) -> Any:
        """Run a config that was just admitted, record what it writes, and return its result."""
        compiled, named, snapshot = loaded.compiled, loaded.call.named, self.snapshot
        run = getattr(compiled, "run", None)
        tracker, graphs = WriteTracker(snapshot, is_in_plain_launch), graphs_compiled()
        outer = outer_state(run, snapshot.objects) if compiled.is_function else OuterState()

        def is_trials(array: Any) -> bool:
            return tracker.made(array) or tracker.wrote(array) or shares_memory(array, named)

        with snapshot.keeping_changes():
            snapshot.save_margins_in_case(loaded.memory(loaded.saved), self._margin_bytes)
            if compiled.writes is None or compiled.writes_indirectly or self.has_hooks(loaded):
                snapshot.save_objects(is_trials)
            if compiled.is_function:
                snapshot.save_outer(outer.values, outer.variables, is_trials, with_tensors=outer.uses_threads)
            result = self._launch(loaded, lambda: None, tracker)
        self._margin_bytes, loaded.uses_torch_compile = _LATER_MARGIN_BYTES, graphs_compiled() != graphs
        # The IR counts a pointer that it loses track of as read and written, so only a change proves a write.
        maybe = [name for name in loaded.saved if compiled.writes is None or name in compiled.writes]
        changed = {name for name in maybe if snapshot.changed(named[name])}
        stored = {name for name in compiled.writes or () if name not in (compiled.reads or ())}
        if compiled.is_function:
            seen = {name for name in maybe if tracker.wrote(named[name])}
            is_explained = not outer.uses_threads and all(tracker.gave(named[name]) for name in changed - seen)
            loaded.is_contained = (is_explained and tracker.saw_everything(result, named)) or (
                not tracker.lost_an_address(named) and is_pure(run, named.values())
            )
            loaded.launches_kernels = loaded.is_contained and tracker.has_launched
            stored |= seen if loaded.is_contained else set()
        else:
            loaded.is_contained = not compiled.writes_indirectly and not arguments_with_addresses(named)
        loaded.written = [name for name in maybe if name in stored | changed]
        return self._kept(loaded, result)

    def has_hidden_state(self, loaded: LoadedConfig) -> bool:
        """Whether the arguments lead to state that code outside torch could write unseen: objects, or addresses."""
        objects = (value for value in leaves_in(loaded.call.named) if hasattr(value, "__dict__"))
        has_objects = any(not holds_arrays(each) and not isinstance(each, _STATELESS) for each in objects)
        return has_objects or loaded.compiled.writes_indirectly or bool(arguments_with_addresses(loaded.call.named))

    def has_hooks(self, loaded: LoadedConfig) -> bool:
        return bool(loaded.config.pre_hook or self._options.pre_hook or self._options.post_hook)

    def resets_arguments(self, loaded: LoadedConfig) -> bool:
        """Whether a trial may start from other values than the caller's."""
        return bool(self._zeroed or self._options.pre_hook or loaded.config.pre_hook)

    def reset(self, loaded: LoadedConfig) -> None:
        """Put the arguments in the state that every trial starts from."""
        self.snapshot.restore()
        self._zero(loaded)

    def run(self, loaded: LoadedConfig, prepare: Callable[[], object] = lambda: None) -> Any:
        """Reset the arguments, call `prepare`, launch the config once, wait, and return the launch's result."""
        self.snapshot.restore()
        # On other inputs, a kernel may write to a tensor that its first run left as it was.
        tracker = WriteTracker(self.snapshot, is_in_plain_launch if loaded.launches_kernels else None)
        with self.snapshot.keeping_changes():
            result = self._launch(loaded, prepare, tracker)
        return self._kept(loaded, result)

    def expect_results_like(self, result: Any) -> None:
        self._result_sizes = [(view.nbytes, view.device) for view in memory_of(result)] or self._result_sizes

    def timed_task(self, loaded: LoadedConfig) -> Task:
        """The task to time for a config. Before each run it restores the arguments that are both read and written."""
        if loaded.uses_torch_compile:
            # Outside the torch modes of checked runs, torch.compile compiles again. That must not be timed.
            self.reset(loaded)
            self.attempt(loaded.config, self._task(loaded, restore=lambda: None))
        self.snapshot.restore()
        reads, writes, named = loaded.compiled.reads, loaded.compiled.writes or (), loaded.call.named
        read = [value for name, value in named.items() if reads is None or name in reads]
        updated = [name for name in (*loaded.written, *writes) if shares_memory(named.get(name), read)]
        state = loaded.memory(name for name in loaded.saved if name in (*self._options.restore_value, *updated))
        restore = self.snapshot.restorer(state, arguments=named)

        def reset() -> None:
            restore()
            self._zero(loaded)

        return self._task(loaded, reset)

    @contextlib.contextmanager
    def undoing_writes(self, loaded: LoadedConfig) -> Iterator[None]:
        """Save what a hook or a reference writes in the `with` block, so that the next reset undoes it."""
        self.snapshot.save_small(loaded.call.named.values())
        with WriteTracker(self.snapshot):
            yield

    def finish(self, winner: LoadedConfig) -> None:
        """Call `pre_hook` a last time, as Triton does, to reset hidden state. The arguments are restored afterwards."""
        if hook := self._options.pre_hook:
            self.snapshot.restore()
            with self.undoing_writes(winner):
                hook(winner.call.hook_arguments(winner.config), reset_only=True)

    def _launch(self, loaded: LoadedConfig, prepare: Callable[[], object], tracker: WriteTracker) -> Any:
        @contextlib.contextmanager
        def around_launch() -> Iterator[None]:
            with contextlib.ExitStack() as modes:
                if self._options.check and loaded.compiled.allocates:
                    modes.enter_context(poisoning_new_tensors(self._result_sizes))
                if loaded.compiled.is_function:
                    modes.enter_context(tracker)
                yield

        self._zero(loaded)
        prepare()
        task = self._task(loaded, lambda: None, around_launch, lambda: self.undoing_writes(loaded))
        return self.attempt(loaded.config, task)

    def _kept(self, loaded: LoadedConfig, result: Any) -> Any:
        self.expect_results_like(result)
        if not self.offloader.on_host:
            return result
        # The next launch may need the room of this result.
        return map_arrays(lambda a: a if shares_memory(a, loaded.call.named) else self.offloader.adopt(a), result)

    def _move_copies(self, *, on_host: bool) -> None:
        if on_host != self.offloader.on_host:
            self.offloader.move(on_host=on_host)
            if self._guard:
                self._guard.sync_with(self.snapshot)

    def _check_memory(self, config: Config) -> None:
        if self._guard:
            self._guard.sync_with(self.snapshot)  # A hook may have caused more memory to be saved.
            if violation := self._guard.violation():
                raise ContextCorrupted(config, violation)

    def _task(
        self, loaded: LoadedConfig, restore: Callable[[], None], around: _Around = None, around_hooks: _Around = None
    ) -> Task:
        config, call, options = loaded.config, loaded.call, self._options
        hooks = (_inside(around_hooks, hook) for hook in (config.pre_hook, options.pre_hook, options.post_hook))
        (config_hook, pre_hook, post_hook), run = hooks, _inside(around, loaded.compiled.launch)
        arguments = call.hook_arguments(config)

        def before() -> None:
            restore()
            if pre_hook:
                if config_hook:  # Triton's order.
                    config_hook(arguments)
                pre_hook(arguments)

        def launch() -> Any:
            try:
                # The config's hook runs before every real launch, so it is part of the config's time.
                if config_hook and not pre_hook:
                    config_hook(arguments)
                return run(call)
            except Exception as error:
                if post_hook:
                    post_hook(arguments, exception=error)
                raise

        def after() -> None:
            if post_hook:
                post_hook(arguments, exception=None)

        return Task(launch, before, after)

    def _zero(self, loaded: LoadedConfig) -> None:
        for tensor in loaded.memory(self._zeroed):
            tensor.zero_()


def _inside(context: _Around, fn: Callable[..., Any] | None) -> Any:
    """The function, made to run inside a context manager if there is one."""

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        with context():  # type: ignore[misc]
            return fn(*args, **kwargs)  # type: ignore[misc]

    return wrapped if context and fn else fn

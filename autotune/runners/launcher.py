"""The launcher, which runs each trial on the caller's own arguments from the same state, and restores that state."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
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
from autotune.runners.memory_guard import MemoryGuard
from autotune.runners.timers import Timer
from profiler.clocks import Task
from profiler.device import Device
from profiler.poison import poisoning_new_tensors
from profiler.snapshot import Snapshot
from profiler.tensors import map_arrays, memory_of, shares_memory

# How far outside a view writes are looked for. A kernel that means to write far away does so under every config,
# so the first config shows it. A missing mask, which only some configs may have, writes close to the view.
_FIRST_MARGIN_BYTES, _LATER_MARGIN_BYTES = 1 << 30, 4 << 20
_T = TypeVar("_T")


@dataclass(eq=False)
class LoadedConfig:
    """A config that is compiled and loaded, with its arguments."""

    config: Config
    compiled: Compiled
    call: Call
    saved: dict[str, list[torch.Tensor]] = field(default_factory=dict)  # The memory that the config may write.
    written: list[str] = field(default_factory=list)  # The arguments written, by its IR or by observation.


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
        self.snapshot = Snapshot(value for value in call.named.values() if isinstance(value, torch.Generator))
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
            if (compiled.writes is None or name in compiled.writes or name in listed) and (memory := memory_of(value)):
                self.snapshot.save(value)
                loaded.saved[name] = memory
        return loaded

    def first_run(self, loaded: LoadedConfig) -> Any:
        """Run a config that was just admitted, record which arguments it writes, and return its result."""
        with self.snapshot.saving_margins(loaded.saved, self._margin_bytes):
            result = self._run_once(loaded, lambda: None)
        self._margin_bytes = _LATER_MARGIN_BYTES
        # The IR counts a pointer that it loses track of as read and written, so only a change proves a write.
        writes, reads = loaded.compiled.writes or (), loaded.compiled.reads or ()
        maybe = [name for name in loaded.saved if loaded.compiled.writes is None or name in writes]
        stored = {name for name in writes if name not in reads}
        loaded.written = [name for name in maybe if name in stored or self.snapshot.changed(loaded.saved[name])]
        return result

    def reset(self, loaded: LoadedConfig) -> None:
        """Put the arguments in the state that every trial starts from."""
        self.snapshot.restore()
        self._zero(loaded)

    def run(self, loaded: LoadedConfig, prepare: Callable[[], object] = lambda: None) -> Any:
        """Reset the arguments, call `prepare`, launch the config once, wait, and return the launch's result."""
        self.snapshot.restore()
        return self._run_once(loaded, prepare)

    def expect_results_like(self, result: Any) -> None:
        self._result_sizes = [(view.nbytes, view.device) for view in memory_of(result)] or self._result_sizes

    def timed_task(self, loaded: LoadedConfig) -> Task:
        """The task to time for a config. Before each run it restores the arguments that are both read and written."""
        if self._poisons_new_tensors(loaded) and "torch._dynamo" in sys.modules:
            # Outside the poisoning mode of checked runs, torch.compile compiles again. That must not be timed.
            self.snapshot.restore()
            self._zero(loaded)
            self.attempt(loaded.config, self._task(loaded, restore=lambda: None))
        reads, writes, named = loaded.compiled.reads, loaded.compiled.writes or (), loaded.call.named
        read = [value for name, value in named.items() if reads is None or name in reads]
        updated = [name for name in (*loaded.written, *writes) if shares_memory(loaded.saved.get(name), read)]
        state = [memory for name, memory in loaded.saved.items() if name in (*self._options.restore_value, *updated)]
        restore = self.snapshot.restorer(state)

        def reset() -> None:
            restore()
            self._zero(loaded)

        return self._task(loaded, reset)

    def finish(self, winner: LoadedConfig) -> None:
        """Call `pre_hook` a last time, as Triton does, to reset hidden state. The arguments are restored afterwards."""
        if hook := self._options.pre_hook:
            self.snapshot.restore()
            with self.snapshot.saving_before_writes(winner.call.named.values()):
                hook(winner.call.hook_arguments(winner.config), reset_only=True)

    def _run_once(self, loaded: LoadedConfig, prepare: Callable[[], object]) -> Any:
        def launch() -> Any:
            poisons = self._poisons_new_tensors(loaded)
            with poisoning_new_tensors(self._result_sizes) if poisons else contextlib.nullcontext():
                return self._task(loaded, restore=lambda: None)()

        has_hooks = loaded.config.pre_hook or self._options.pre_hook or self._options.post_hook
        unsaved = [value for name, value in loaded.call.named.items() if has_hooks and name not in loaded.saved]
        with self.snapshot.saving_before_writes(unsaved):
            self._zero(loaded)
            prepare()
            result = self.attempt(loaded.config, launch)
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

    def _task(self, loaded: LoadedConfig, restore: Callable[[], None]) -> Task:
        config, compiled, call = loaded.config, loaded.compiled, loaded.call
        pre_hook, post_hook = self._options.pre_hook, self._options.post_hook
        arguments = call.hook_arguments(config)

        def before() -> None:
            restore()
            if pre_hook:
                if config.pre_hook:  # Triton's order.
                    config.pre_hook(arguments)
                pre_hook(arguments)

        def launch() -> Any:
            try:
                # The config's hook runs before every real launch, so it is part of the config's time.
                if config.pre_hook and not pre_hook:
                    config.pre_hook(arguments)
                return compiled.launch(call)
            except Exception as error:
                if post_hook:
                    post_hook(arguments, exception=error)
                raise

        def after() -> None:
            if post_hook:
                post_hook(arguments, exception=None)

        return Task(launch, before, after)

    def _poisons_new_tensors(self, loaded: LoadedConfig) -> bool:
        return self._options.check and loaded.compiled.allocates

    def _zero(self, loaded: LoadedConfig) -> None:
        for name in self._zeroed:
            for tensor in loaded.saved.get(name, ()):
                tensor.zero_()

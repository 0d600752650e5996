"""Launch candidates on the caller's own arguments, each time from the same state, and leave that state behind."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from autotune.base.errors import require_known
from autotune.core.call import Call
from autotune.core.config import Config
from autotune.core.faults import ConfigFailed, Poisoned, describe, let_go, poisons_context
from autotune.core.options import Options
from autotune.core.protocols import Candidate, Stage, Watcher, hook_arguments, step
from autotune.runners.memory_guard import Audit
from profiler.clocks import Task
from profiler.device import Device
from profiler.poison import spoiling_new_tensors
from profiler.snapshot import Snapshot
from profiler.tensors import memory_of, shares_memory

# How far outside a view writes are looked for. A kernel that means to write far away does so under every config,
# and the first shows it. A missing mask, which only some may have, stays close.
_FIRST_REACH, _LATER_REACH = 1 << 30, 4 << 20


@dataclass(eq=False)
class Entrant:
    """A built config on the workbench."""

    config: Config
    candidate: Candidate
    call: Call
    saved: dict[str, list[torch.Tensor]] = field(default_factory=dict)  # The memory that it may write.
    written: list[str] = field(default_factory=list)  # What its IR says it writes, or what it was seen to change.


class Workbench:
    def __init__(self, device: Device, call: Call, options: Options, watcher: Watcher, audit: Audit | None) -> None:
        device.synchronize()  # An error from earlier work is the caller's, and is raised as such.
        self._device, self._options, self._watcher, self._audit = device, options, watcher, audit
        # As in Triton, a hook of the user's own replaces the zeroing.
        self._zeroed = () if options.pre_hook else options.reset_to_zero
        self._result_sizes: list[tuple[int, torch.device]] = []
        self._reach = _FIRST_REACH
        self.snapshot = Snapshot(value for value in call.named.values() if isinstance(value, torch.Generator))

    def __enter__(self) -> Workbench:
        return self

    def __exit__(self, error: type[BaseException] | None, *details: object) -> None:
        # A lost device cannot be restored, and that failure would only hide which config lost it.
        with contextlib.suppress(Exception) if error is Poisoned else contextlib.nullcontext():
            self.snapshot.close()
            self._device.synchronize()

    @contextlib.contextmanager
    def blaming(self, config: Config, stage: Stage) -> Iterator[None]:
        with step(self._watcher, config, stage):
            try:
                yield
            except Exception as error:
                if poisons_context(error):
                    raise Poisoned(config, describe(error)) from error
                try:
                    self._device.synchronize()
                except Exception as lasting:
                    raise Poisoned(config, describe(lasting)) from lasting
                message = describe(error)
                let_go(error)
                raise ConfigFailed(config, message) from None

    def attempt(self, config: Config, work: Callable[[], Any], stage: Stage = "running") -> Any:
        """Do something that launches a config, and wait for it."""
        if self._audit:
            self._audit.follow(self.snapshot)
        try:
            with self.blaming(config, stage):
                result = work()
                self._device.synchronize()
        except ConfigFailed:
            self._hold_audit(config)
            raise
        self._hold_audit(config)
        return result

    def protect(self, value: Any) -> None:
        """Name memory of ours that later verdicts depend on."""
        if self._audit:
            self._audit.protect(value)

    def admit(self, config: Config, candidate: Candidate, call: Call) -> Entrant:
        """Save what this candidate may write."""
        entrant = Entrant(config, candidate, candidate.name(call).with_own_descriptors())
        named, listed = entrant.call.named, set[str]()
        for option in "outputs", "reset_to_zero", "restore_value":
            require_known(self._options.argument_names[option], named, option, "an argument of this call")
            listed.update(self._options.argument_names[option])
        self.snapshot.restore()
        for name, value in named.items():
            if (candidate.writes is None or name in candidate.writes or name in listed) and (
                memory := memory_of(value)
            ):
                self.snapshot.save(value)
                entrant.saved[name] = memory
        return entrant

    def first_run(self, entrant: Entrant) -> Any:
        """Run one that was just admitted, and see what it writes."""
        with self.snapshot.watching_around(entrant.saved, self._reach):
            result = self._run_once(entrant, lambda: None)
        self._reach = _LATER_REACH
        # The IR counts a pointer that it loses track of as read and written, so those have to be seen to change.
        writes, reads = entrant.candidate.writes or (), entrant.candidate.reads or ()
        stored = {name for name in writes if name not in reads}
        entrant.written = [
            name
            for name, memory in entrant.saved.items()
            if name in stored
            or ((entrant.candidate.writes is None or name in writes) and self.snapshot.changed(memory))
        ]
        return result

    def reset(self, entrant: Entrant) -> None:
        """Put the arguments in the state that every trial starts from."""
        self.snapshot.restore()
        self._zero(entrant)

    def run(self, entrant: Entrant, prepare: Callable[[], object] = lambda: None) -> Any:
        """Reset, prepare, launch once and wait. Returns the launch's result."""
        self.snapshot.restore()
        return self._run_once(entrant, prepare)

    def expect_results_like(self, result: Any) -> None:
        self._result_sizes = [(view.nbytes, view.device) for view in memory_of(result)] or self._result_sizes

    def timed_task(self, entrant: Entrant) -> Task:
        """Every run does the same work: what the kernel both reads and writes is put back before each."""
        if self._spoils_new_tensors(entrant) and "torch._dynamo" in sys.modules:
            # Code under torch.compile is compiled anew outside the mode that checked runs are in.
            self.snapshot.restore()
            self._zero(entrant)
            self.attempt(entrant.config, self._task(entrant, restore=lambda: None))
        reads, writes, named = entrant.candidate.reads, entrant.candidate.writes or (), entrant.call.named
        read = [value for name, value in named.items() if reads is None or name in reads]
        state = [
            memory
            for name, memory in entrant.saved.items()
            if name in self._options.restore_value
            or (name in (*entrant.written, *writes) and shares_memory(memory, read))
        ]
        restore, zeroed = self.snapshot.restorer(state), self._zeroed_memory(entrant)

        def reset() -> None:
            restore()
            for tensor in zeroed:
                tensor.zero_()

        return self._task(entrant, reset)

    def finish(self, winner: Entrant) -> None:
        """Triton's last call of `pre_hook`, for state that we cannot see. The arguments are restored after it."""
        if hook := self._options.pre_hook:
            self.snapshot.restore()
            with self.snapshot.guarding(winner.call.named.values()):
                hook(hook_arguments(winner.config, winner.call), reset_only=True)

    def _run_once(self, entrant: Entrant, prepare: Callable[[], object]) -> Any:
        def launch() -> Any:
            spoils = self._spoils_new_tensors(entrant)
            with spoiling_new_tensors(self._result_sizes) if spoils else contextlib.nullcontext():
                return self._task(entrant, restore=lambda: None)()

        has_hooks = entrant.config.pre_hook or self._options.pre_hook or self._options.post_hook
        unsaved = [value for name, value in entrant.call.named.items() if has_hooks and name not in entrant.saved]
        with self.snapshot.guarding(unsaved):
            self._zero(entrant)
            prepare()
            result = self.attempt(entrant.config, launch)
        self.expect_results_like(result)
        return result

    def _hold_audit(self, config: Config) -> None:
        if self._audit:
            self._audit.follow(self.snapshot)  # A hook may have had more saved.
            if breach := self._audit.breach():
                raise Poisoned(config, breach)

    def _task(self, entrant: Entrant, restore: Callable[[], None]) -> Task:
        config, candidate, call = entrant.config, entrant.candidate, entrant.call
        pre_hook, post_hook = self._options.pre_hook, self._options.post_hook
        arguments = hook_arguments(config, call)

        def before() -> None:
            restore()
            if pre_hook:
                if config.pre_hook:  # Triton's order.
                    config.pre_hook(arguments)
                pre_hook(arguments)

        def launch() -> Any:
            try:
                # It runs before every real launch, so it is part of the config's time.
                if config.pre_hook and not pre_hook:
                    config.pre_hook(arguments)
                return candidate.launch(call)
            except Exception as error:
                if post_hook:
                    post_hook(arguments, exception=error)
                raise

        def after() -> None:
            if post_hook:
                post_hook(arguments, exception=None)

        return Task(launch, before, after)

    def _spoils_new_tensors(self, entrant: Entrant) -> bool:
        return self._options.check and entrant.call.grid is None

    def _zeroed_memory(self, entrant: Entrant) -> list[torch.Tensor]:
        return [tensor for name in self._zeroed for tensor in entrant.saved.get(name, ())]

    def _zero(self, entrant: Entrant) -> None:
        for tensor in self._zeroed_memory(entrant):
            tensor.zero_()

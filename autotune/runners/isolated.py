"""The runner that survives its candidates: they compile and run in a worker, which is replaced when it dies."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from autotune.config import Config
from autotune.isolation import WorkerError
from autotune.isolation.blame import Death
from autotune.isolation.hiring import Employer
from autotune.isolation.inquiry import Inquiry
from autotune.isolation.memory import NoRoom
from autotune.isolation.remote import CannotPack, Remote
from autotune.results import Trial
from autotune.runners.assignment import Assignment
from autotune.runners.faults import let_go
from autotune.runners.watcher import Watcher


class IsolatedRunner:
    """Use it in a `with` block."""

    def __init__(self, assignment: Assignment, hooks: Any, timeout: float, watcher: Watcher) -> None:
        self._employer = Employer(assignment, hooks, timeout, watcher)
        self._inquiry = Inquiry(self._employer)
        self._remote: Remote | None = None
        self._interrupted: set[str] = set()  # They ran in a worker that died before it had timed them.
        self.is_split = False

    def __enter__(self) -> IsolatedRunner:
        self._worker()
        return self

    def __exit__(self, error: type[BaseException] | None, *details: object) -> None:
        try:
            if self._remote is not None and error is None:
                self._remote.close()
        finally:
            self._dismiss()
            vars(self).clear()  # The arguments go now, even if a traceback keeps the runner.

    @property
    def width(self) -> int:
        return self._employer.width

    def evaluate(self, configs: Sequence[Config], cutoff: float) -> Iterator[Trial]:
        waiting, verdicts = {config.id: config for config in configs}, self._inquiry.verdicts
        while waiting:
            # Those that are known to run go last, so that the next crash does not undo them again.
            batch = sorted(waiting.values(), key=lambda config: config.id in self._interrupted)
            with self._surviving(batch):
                for trial in self._worker().stream("evaluate", batch, cutoff, about=batch):
                    del waiting[trial.config.id]
                    yield trial
            for id in waiting.keys() & verdicts.keys():
                del waiting[id]
                yield verdicts[id]

    def settle(self, trials: Sequence[Trial]) -> list[Trial]:
        configs = [trial.config for trial in trials]
        while True:
            trials = [self._inquiry.verdicts.get(trial.config.id, trial) for trial in trials]
            with self._surviving(configs):
                records, self.is_split = self._worker().call("settle", trials, about=configs)
                return [record.trial(config) for record, config in zip(records, configs, strict=True)]

    def read_names(self, config: Config) -> tuple[str, ...]:
        """The parameters of the callable that a factory builds. Raises `RuntimeError` if it builds none."""
        while config.id not in self._inquiry.verdicts:
            with self._surviving([config]):
                if isinstance(names := self._worker().call("read_names", config, about=[config]), tuple):
                    return names
                raise RuntimeError(names)
        raise RuntimeError(self._inquiry.verdicts[config.id].message)

    def _worker(self) -> Remote:
        self._remote = self._remote or self._employer.hire()
        return self._remote

    def _dismiss(self) -> None:
        remote, self._remote = self._remote, None
        if remote is not None:
            remote.kill()

    @contextlib.contextmanager
    def _surviving(self, configs: Sequence[Config]) -> Iterator[None]:
        try:
            try:
                yield
            except Death as death:
                let_go(death)
                self._dismiss()
                self._interrupted.update(config.id for config in death.ran)
                self._inquiry.hold(death)
        except CannotPack as problem:
            self._dismiss()
            self._employer.send_less(problem, configs)
        except NoRoom:
            raise WorkerError("a tensor that the code refers to does not fit twice in memory") from None

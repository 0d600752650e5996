"""The runner that survives its candidates: they compile and run in a worker, which is replaced when it dies."""

from __future__ import annotations

import contextlib
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from autotune.config import Config
from autotune.isolation import WorkerError
from autotune.isolation.blame import Death
from autotune.isolation.hiring import Employer
from autotune.isolation.remote import CannotPack, NoRoom, Remote
from autotune.journal import CONVINCING_STRIKES
from autotune.results import Trial
from autotune.runners.assignment import Assignment
from autotune.runners.watcher import Watcher

_MOST_BLAMELESS_DEATHS = 3


class IsolatedRunner:
    """Use it in a `with` block.

    A crash is not held against a config until it has happened again, with that config alone in a new worker.
    The first may have come from memory that an earlier config damaged, or from outside.
    """

    def __init__(self, assignment: Assignment, hooks: Any, timeout: float, watcher: Watcher) -> None:
        self._employer = Employer(assignment, hooks, timeout, watcher)
        self._remote: Remote | None = None
        self._suspects: list[Config] = []
        self._strikes: Counter[str] = Counter()
        self._verdicts: dict[str, Trial] = {}
        self._interrupted: set[str] = set()  # They ran in a worker that died before it had timed them.
        self._blameless_deaths = 0
        self.is_split = False

    def __enter__(self) -> IsolatedRunner:
        self._worker()
        return self

    def __exit__(self, error: type[BaseException] | None, *details: object) -> None:
        remote, self._remote = self._remote, None
        try:
            if remote is not None and error is None:
                remote.close()
        finally:
            if remote is not None:
                remote.kill()
            del self._employer  # It holds the arguments, and a traceback may keep the runner.

    @property
    def width(self) -> int:
        return self._employer.width

    def evaluate(self, configs: Sequence[Config], cutoff: float) -> Iterator[Trial]:
        waiting = {config.id: config for config in configs}
        while waiting:
            # Those that are known to run go last, so that the next crash does not undo them again.
            batch = self._suspects[:1] or sorted(waiting.values(), key=lambda config: config.id in self._interrupted)
            for trial in self._evaluate(batch, cutoff):
                if waiting.pop(trial.config.id, None) is not None:
                    yield trial

    def settle(self, trials: Sequence[Trial]) -> list[Trial]:
        while True:
            while self._suspects:
                list(self._evaluate(self._suspects[:1], math.inf))
            trials = [self._verdicts.get(trial.config.id, trial) for trial in trials]
            configs = [trial.config for trial in trials]
            with self._surviving(configs):
                records, self.is_split = self._worker().call("settle", trials, about=configs)
                return [record.trial(config) for record, config in zip(records, configs, strict=True)]

    def candidate(self, config: Config) -> None:
        """What a worker has built stays there."""

    def read_names(self, config: Config) -> tuple[str, ...]:
        """The parameters of the callable that a factory builds. Raises `RuntimeError` if it builds none."""
        with self._surviving([config]):
            if isinstance(names := self._worker().call("read_names", config, about=[config]), tuple):
                return names
            raise RuntimeError(names)
        raise RuntimeError(f"building {config} ended the worker")

    def _evaluate(self, configs: Sequence[Config], cutoff: float) -> Iterator[Trial]:
        before = set(self._verdicts)
        with self._surviving(configs):
            for trial in self._worker().stream("evaluate", configs, cutoff, about=configs):
                self._suspects = [config for config in self._suspects if config.id != trial.config.id]
                yield trial
        yield from (verdict for id, verdict in self._verdicts.items() if id not in before)

    def _worker(self) -> Remote:
        self._remote = self._remote or self._employer.hire()
        return self._remote

    @contextlib.contextmanager
    def _surviving(self, configs: Sequence[Config]) -> Iterator[None]:
        try:
            yield
        except CannotPack as problem:
            raise self._employer.unsendable(problem, tuple(configs)) from problem
        except NoRoom:
            raise WorkerError("a tensor in a config does not fit twice in memory") from None
        except Death as death:
            assert self._remote is not None
            remote, self._remote = self._remote, None
            self._interrupted.update(remote.steps.ran)
            self._judge(death, [remote.config(id) for id in death.suspects])

    def _judge(self, death: Death, suspects: list[Config]) -> None:
        if not suspects:
            self._blameless_deaths += 1
            if self._blameless_deaths == _MOST_BLAMELESS_DEATHS:
                raise WorkerError(f"with no config running, as in the reference, {death.message}")
        elif len(suspects) == 1:
            (config,) = suspects
            self._strikes[config.id] += CONVINCING_STRIKES if death.is_hang else 1
            if self._strikes[config.id] >= CONVINCING_STRIKES:
                status: Any = "timeout" if death.is_hang else "fault"
                self._verdicts[config.id] = Trial(config=config, status=status, message=death.message)
                self._suspects = []  # The others go back to compiling side by side.
                return
        self._suspects = list({config.id: config for config in (*suspects, *self._suspects)}.values())

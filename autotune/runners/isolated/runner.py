"""The runner that survives crashes and hangs: configs compile and run in a worker, which is replaced when it dies."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from autotune.core.config import Config
from autotune.core.entry import Record
from autotune.core.faults import WorkerError, release_frames
from autotune.core.protocols import Observer, RunResult
from autotune.core.results import Trial
from autotune.runners.isolated.client import CannotPack, WorkerClient
from autotune.runners.isolated.steps import WorkerCrash
from autotune.runners.isolated.tensor_transfer import NoRoom
from autotune.runners.isolated.triage import CrashTriage
from autotune.runners.isolated.worker_factory import WorkerFactory
from autotune.runners.request import RunRequest


class IsolatedRunner:
    def __init__(self, request: RunRequest, timeout: float, observer: Observer) -> None:
        self._workers = WorkerFactory(request, timeout, observer)
        self._triage = CrashTriage(self._workers)
        self._client: WorkerClient | None = None
        self._interrupted: set[str] = set()  # Configs that ran in a worker that died before timing them.

    def __enter__(self) -> IsolatedRunner:
        self._worker()
        return self

    def __exit__(self, error: type[BaseException] | None, *details: object) -> None:
        try:
            if self._client is not None and error is None:
                self._client.close()
        finally:
            self._kill_worker()
            vars(self).clear()  # The arguments go now, even if a traceback keeps the runner.

    @property
    def width(self) -> int:
        return self._workers.width

    def evaluate(self, configs: Sequence[Config], cutoff: float) -> Iterator[Trial]:
        waiting, faulty = {config.id: config for config in configs}, self._triage.faulty
        while waiting:
            # Configs that are known to run go last, so that the next crash does not lose their work again.
            batch = sorted(waiting.values(), key=lambda config: config.id in self._interrupted)
            with self._handling_crashes(batch):
                for trial in self._worker().stream("evaluate", batch, cutoff, about=batch):
                    del waiting[trial.config.id]
                    yield trial
            for id in waiting.keys() & faulty.keys():
                del waiting[id]
                yield faulty[id]

    def finalize(self, trials: Sequence[Trial]) -> RunResult:
        configs = [trial.config for trial in trials]
        while True:
            trials = [self._triage.faulty.get(trial.config.id, trial) for trial in trials]
            with self._handling_crashes(configs):
                records, *findings = self._worker().call("finalize", trials, about=configs)
                return RunResult(list(map(Record.trial, records, configs)), *findings)

    def read_names(self, config: Config) -> tuple[str, ...]:
        """The parameter names of the callable that a factory builds. Raises `RuntimeError` if the build fails."""
        while config.id not in self._triage.faulty:
            with self._handling_crashes([config]):
                if isinstance(names := self._worker().call("read_names", config, about=[config]), tuple):
                    return names
                raise RuntimeError(names)
        raise RuntimeError(self._triage.faulty[config.id].message)

    def _worker(self) -> WorkerClient:
        self._client = self._client or self._workers.spawn()
        return self._client

    def _kill_worker(self) -> None:
        client, self._client = self._client, None
        if client is not None:
            client.kill()

    @contextlib.contextmanager
    def _handling_crashes(self, configs: Sequence[Config]) -> Iterator[None]:
        try:
            try:
                yield
            except WorkerCrash as crash:
                release_frames(crash)
                self._kill_worker()
                self._interrupted.update(config.id for config in crash.ran)
                self._triage.diagnose(crash)
        except CannotPack as problem:
            self._kill_worker()
            self._workers.fall_back_to_imports(problem, configs)
        except NoRoom:
            raise WorkerError("a tensor that the code refers to does not fit twice in memory") from None

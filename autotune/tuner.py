"""From a call to its config, built and loaded. What was chosen once is remembered."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
import weakref
from collections.abc import Hashable, Iterator, Mapping

from autotune import fallback, modes, settings
from autotune.backends import Candidate
from autotune.bounded import remember
from autotune.cache import Store
from autotune.cache.files import FileStore
from autotune.cache.memory import MemoryStore
from autotune.call import Call
from autotune.choice import Choice
from autotune.chooser import Chooser
from autotune.config import Config
from autotune.dispatch import Dispatcher
from autotune.fingerprint import Json
from autotune.modes import Mode
from autotune.results import Report
from autotune.runners.claims import claiming
from autotune.signature import Signer
from autotune.subject import Case, Subject


class Tuner:
    """One for each decorated kernel. Safe to call from any number of threads."""

    def __init__(self, subject: Subject, signer: Signer) -> None:
        self.subject, self.candidates, self.signer = subject, subject.candidates, signer
        self.report: Report | None = None
        self._chooser = Chooser(on_new_winner=self.forget_choices)
        self._memory = MemoryStore()
        self._choices: dict[Hashable, Choice] = {}
        self._dispatchers: weakref.WeakSet[Dispatcher] = weakref.WeakSet()
        self._lock = threading.RLock()
        modes.follow(self)

    @property
    def seconds(self) -> float | None:
        """How long the latest tuning took."""
        return self._chooser.seconds

    def resolve(self, call: Call, *, may_measure: bool = True) -> tuple[Choice, Candidate]:
        mode, device, signature = modes.current(), self.subject.backend.device(call), self.signer.signature(call)
        situation = mode, device, self.signer.situation(call, signature)
        with device.selected():
            choice, built = self._choices.get(situation), None
            if choice is None:
                choice, built = self._chooser.choose(self._case(call, signature, mode), may_measure=may_measure)
            if built is None and not self.candidates.is_lone:
                with contextlib.suppress(Exception):  # Choosing again shows the error, beside any others.
                    built = self.subject.build(choice.config, call)
                if built is None:
                    case = self._case(call, signature, mode)
                    choice, built = self._chooser.choose(case, may_measure=may_measure, broken=choice.config)
            built = built or self.subject.build(choice.config, call)
        if modes.current() is not mode:  # Another thread has changed it meanwhile.
            choice = dataclasses.replace(choice, lasting=False)
        if choice.lasting:
            remember(self._choices, situation, choice)
        self.report = choice.report
        return choice, built

    def retune(self, call: Call) -> tuple[Choice, Candidate]:
        if not (mode := modes.current()).measures:
            return self.resolve(call)
        if obstacle := self.subject.obstacle(call):
            raise self.subject.failure(f"cannot be tuned {obstacle}")
        with claiming(call), self.subject.backend.device(call).selected():
            choice, built = self._chooser.choose(self._case(call, self.signer.signature(call), mode), afresh=True)
            self.report = choice.report
            return choice, built or self.subject.build(choice.config, call)

    def safest_configs(self, call: Call) -> Iterator[Config]:
        """For building one before the call's signature can be known."""
        return fallback.proven_first(self.candidates, self.subject.key(call, {}), self._store(modes.current()))

    def serve(self, dispatcher: Dispatcher) -> None:
        """Have a dispatcher's table cleared whenever a winner or the mode changes."""
        with self._lock:
            self._dispatchers.add(dispatcher)

    def forget(self) -> None:
        """Drop all that this process has learnt. The cache folder stays as it is."""
        self._memory = MemoryStore()
        self._chooser.forget_entries()
        self.forget_choices()

    def forget_choices(self) -> None:
        self._choices.clear()
        self._chooser.neighbourhood.clear()
        with self._lock:
            for dispatcher in self._dispatchers:
                dispatcher.table.clear()

    def _case(self, call: Call, signature: Mapping[str, Json], mode: Mode) -> Case:
        return Case(self.subject.under(mode), mode, call, signature, self.candidates.allowed(call), self._store(mode))

    def _store(self, mode: Mode) -> Store:
        return FileStore(settings.cache_dir()) if self.subject.under(mode).options.cache_results else self._memory

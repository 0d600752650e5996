"""From a call to its config: out of memory, a tuned file or the store, or by tuning."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import threading
import weakref
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from autotune import fallback, log, modes, settings
from autotune.backends import Candidate
from autotune.bounded import remember
from autotune.cache.entry import Entry, Key
from autotune.cache.files import FileStore
from autotune.cache.memory import MemoryStore
from autotune.call import Call
from autotune.candidates import Candidates
from autotune.config import Config
from autotune.dispatch import Dispatcher
from autotune.fingerprint import Json
from autotune.isolation import WorkerError
from autotune.modes import Mode
from autotune.results import Report, Trial, TuningError, fastest, reasons
from autotune.reuse import Prior
from autotune.runners import quiet
from autotune.runners.claims import claiming
from autotune.runners.faults import Poisoned
from autotune.session import measure
from autotune.signature import Signer
from autotune.subject import Case, Subject
from autotune.supervision import Resolution
from autotune.tuned_files import serving
from profiler.tensors import arrays_in, has_data

_MANY_TUNINGS = 32


@dataclass(frozen=True)
class Choice:
    config: Config
    report: Report
    lasting: bool = True  # False for a stopgap, which must not be remembered.


@dataclass(frozen=True)
class _Known:
    entry: Entry
    own: bool  # This process tuned it.


_Chosen = tuple[Choice, Candidate | None]


class Tuner:
    """One for each decorated kernel. Safe to call from any number of threads."""

    def __init__(
        self, subject: Subject, candidates: Candidates, signer: Signer, error: type[TuningError] = TuningError
    ) -> None:
        self.subject, self.candidates, self.signer, self._error = subject, candidates, signer, error
        self.report: Report | None = None
        self.seconds: float | None = None  # How long the latest tuning took.
        self._dispatchers: weakref.WeakSet[Dispatcher] = weakref.WeakSet()
        self._memory = MemoryStore()
        self._known: dict[str, _Known] = {}
        self._choices: dict[Hashable, Choice] = {}
        self._tuned_in: dict[str, Mode] = {}
        self._winners: dict[Hashable, list[fallback.Winner]] = {}
        self._tuned: list[Mapping[str, Json]] = []
        self._locks: weakref.WeakValueDictionary[str, threading.RLock] = weakref.WeakValueDictionary()
        self._bookkeeping = threading.RLock()
        modes.follow(self)

    def resolve(self, call: Call, *, may_measure: bool = True) -> tuple[Choice, Candidate]:
        """The config to launch for this call, built and loaded."""
        mode, device, signature = modes.current(), self.subject.backend.device(call), self.signer.signature(call)
        situation = mode, device, self.signer.situation(call, signature)
        with device.selected():
            choice, built = self._choices.get(situation), None
            if choice is None:
                choice, built = self._choose(call, signature, mode, may_measure=may_measure)
            if built is None and not self.candidates.is_lone:
                with contextlib.suppress(Exception):  # Choosing again shows the error, beside any others.
                    built = self._build(choice.config, call)
                if built is None:
                    choice, built = self._choose(call, signature, mode, may_measure=may_measure, broken=choice.config)
            built = built or self._build(choice.config, call)
        if modes.current() is not mode:  # Another thread has changed it meanwhile.
            choice = dataclasses.replace(choice, lasting=False)
        if choice.lasting:
            remember(self._choices, situation, choice)
        self.report = choice.report
        return choice, built

    def retune(self, call: Call) -> tuple[Choice, Candidate]:
        if not (mode := modes.current()).measures:
            return self.resolve(call)
        if obstacle := self._obstacle(call):
            raise self.failure(f"cannot be tuned {obstacle}")
        with claiming(call), self.subject.backend.device(call).selected():
            choice, built = self._choose(call, self.signer.signature(call), mode, afresh=True)
            self.report = choice.report
            return choice, built or self._build(choice.config, call)

    def serve(self, dispatcher: Dispatcher) -> None:
        """Have a dispatcher's table cleared whenever a winner changes."""
        with self._bookkeeping:
            self._dispatchers.add(dispatcher)

    def forget(self) -> None:
        """Drop all that this process has learnt. The cache folder stays as it is."""
        self._memory = MemoryStore()
        self._known.clear()
        self.forget_choices()

    def forget_choices(self) -> None:
        self._choices.clear()
        self._winners.clear()
        with self._bookkeeping:
            for dispatcher in self._dispatchers:
                dispatcher.table.clear()

    def failure(self, problem: str, trials: Iterable[Trial] = ()) -> TuningError:
        report = Report(best={}, trials=tuple(trials), source="tuned", checked="none")
        return self._error(f"{self.subject.name} {problem}", report)

    def _choose(
        self,
        call: Call,
        signature: Mapping[str, Json],
        mode: Mode,
        *,
        may_measure: bool = True,
        broken: Config | None = None,
        afresh: bool = False,
    ) -> _Chosen:
        subject = self.subject.changed(mode.supervisor.changes) if mode.supervisor else self.subject
        store = FileStore(settings.cache_dir()) if subject.options.cache_results else self._memory
        case = Case(subject, call, signature, self.candidates.allowed(call), store)
        try:
            choice, built = self._decide(case, mode, may_measure, broken, afresh)
        except TuningError as error:
            self._tell_supervisor(case, mode, error.report)
            raise
        self._tell_supervisor(case, mode, choice.report)
        return choice, built

    def _decide(self, case: Case, mode: Mode, may_measure: bool, broken: Config | None, afresh: bool) -> _Chosen:
        needs_no_trial = not afresh and not case.subject.options.checks_explicitly
        if needs_no_trial and self.candidates.is_lone:
            return _fallback(self._first_two(case)[0]), None
        if mode.name == "off":
            return self._first_legal(case, case.allowed)
        if mode.name != "retune" and not mode.supervisor and not afresh:
            for config, report in serving.serve(case):
                if broken is None or config.id != broken.id:
                    return Choice(config, report), None

        def is_retuning() -> bool:
            return afresh or (mode.name == "retune" and self._tuned_in.get(case.key.id) is not mode)

        def suffices(prior: Prior) -> bool:
            is_broken = broken is not None and prior.best is not None and prior.best.id == broken.id
            return not is_retuning() and not is_broken and (prior.sufficient if mode.measures else prior.verified)

        with quiet.standing_aside(), self._lock(case.key):
            if suffices(prior := self._prior(case, reload=False)):
                return self._adopt(case, prior), None
            if len(first := self._first_two(case)) == 1 and needs_no_trial and not prior.is_condemned(first[0]):
                return _fallback(first[0]), None
            if not mode.measures:
                return self._miss(case, mode, prior)
            if not may_measure or self._obstacle(case.call):
                return self._stopgap(case, prior, warn=may_measure)
            seen = self._prior(case, reload=True).revision if is_retuning() else None
            with case.store.lease(case.key):
                prior = self._prior(case, reload=True)
                if prior.revision != seen:  # Another rank has just done it.
                    self._tuned_in[case.key.id] = mode
                if suffices(prior):
                    return self._adopt(case, prior), None
                chosen = self._tune(case, prior.blank() if is_retuning() else prior)
                self._tuned_in[case.key.id] = mode
                return chosen

    def _tune(self, case: Case, prior: Prior) -> _Chosen:
        key, store, terms = case.key, case.store, case.subject.terms
        with store.journal(key, f"{terms.timer} {terms.check}") as journal:
            try:
                outcome = measure(case, prior, journal)
            except Poisoned as fault:
                journal.accuse(fault.config)
                advice = (
                    "The next run will get past it" if journal.is_kept else "With isolate=True, tuning gets past it"
                )
                problem = f"lost the device to the config {fault.config}, so this process has to end. {advice}."
                trial = Trial(config=fault.config, status="fault", message=str(fault))
                raise self.failure(f"{problem}\n{fault}", [trial]) from fault.__cause__
            except WorkerError as obstacle:
                raise self.failure(f"cannot be tuned in a worker process: {obstacle}") from obstacle.__cause__
        trials, entry, winner, self.seconds = outcome.trials, outcome.entry, fastest(outcome.trials), outcome.seconds
        if winner is None:
            if prior.is_refuted_by(trials) or any(record.is_dangerous for record in entry.records):
                self._remember(key, _Known(store.commit(key, entry), own=True))
            journal.discard()
            trials = Prior(entry, case.allowed, terms, own=True).failures
            raise self.failure(f"has no working config for {key.shown_signature}:\n{reasons(trials)}", trials)

        stored = store.commit(key, entry)
        journal.discard()
        if stored.records is not entry.records:  # Another process got there first.
            theirs = Prior(stored, case.allowed, terms, own=False)
            if theirs.verified and not theirs.is_refuted_by(trials):
                return self._adopt(case, theirs), None
            stored = store.commit(key, entry.following(stored))
        self._remember(key, _Known(stored, own=True))
        log.info(
            f"{key.kernel}: tuned {len(trials)} configs for {key.shown_signature} in {self.seconds:.1f} s; "
            f"best is {winner.config}. Cache: {store.describe(key)}"
        )
        self._suggest_buckets(key.signature)
        report = Prior(stored, case.allowed, terms, own=True).report(self.candidates, "tuned", winner.config)
        return Choice(winner.config, report), outcome.built

    def _prior(self, case: Case, *, reload: bool) -> Prior:
        known = self._known.get(case.key.id)
        stored = case.store.load(case.key) if reload or known is None else None
        if stored is not None and (known is None or stored.revision != known.entry.revision):
            known = _Known(stored, own=False)
        return Prior(known.entry if known else None, case.allowed, case.subject.terms, own=bool(known and known.own))

    def _adopt(self, case: Case, prior: Prior) -> Choice:
        assert prior.entry is not None and prior.best is not None
        key = case.key
        if (known := self._known.get(key.id)) is None or known.entry is not prior.entry:
            self._remember(key, _Known(prior.entry, own=False))
            log.info(f"{key.kernel}: loaded {prior.best} for {key.shown_signature}. Cache: {case.store.describe(key)}")
        return Choice(prior.best, prior.report(self.candidates, "tuned" if prior.own else "cache", prior.best))

    def _miss(self, case: Case, mode: Mode, prior: Prior) -> _Chosen:
        key = case.key
        if mode.name == "strict":
            why = fallback.why_missed(case, prior)
            raise self.failure(f'has no stored winner for {key.shown_signature}, and the mode is "strict". {why}')
        if (winners := self._winners.get(place := (key.device, key.compiler))) is None:
            winners = self._winners[place] = fallback.known_winners(case)
        choice, built = self._first_legal(case, fallback.in_order_of_promise(case, prior, winners))
        log.info(f"{key.kernel}: nothing is stored for {key.shown_signature}, so it runs with {choice.config}")
        return choice, built

    def _stopgap(self, case: Case, prior: Prior, *, warn: bool) -> _Chosen:
        choice, built = self._first_legal(case, fallback.in_order_of_promise(case, prior))
        if warn:
            name, obstacle = self.subject.name, self._obstacle(case.call)
            log.warn(
                f"{name} cannot be tuned {obstacle}, and runs with {choice.config}. Call it once beforehand.",
                once=(name, self.subject.code.digest, "stopgap"),
            )
        return dataclasses.replace(choice, lasting=False), built

    def _first_legal(self, case: Case, configs: Iterable[Config]) -> _Chosen:
        self._first_two(case)
        trials = []
        for config in configs:
            try:
                return _fallback(config), self._build(config, case.call)
            except Exception as error:
                trials.append(Trial(config=config, status="error", message=f"{type(error).__name__}: {error}"))
        if not trials:
            raise self.failure("has no config to launch: each has been wrong, crashed or hung")
        raise self.failure(f"has no config that compiles:\n{reasons(trials)}", trials)

    def _obstacle(self, call: Call) -> str | None:
        if self.subject.backend.device(call).capturing():
            return "while a graph is being captured"
        return None if all(map(has_data, arrays_in(call.named))) else "on fake or meta tensors"

    def _build(self, config: Config, call: Call) -> Candidate:
        with quiet.compiling():
            candidate = self.subject.backend.build(config, call)
        candidate.load()
        return candidate

    def _first_two(self, case: Case) -> list[Config]:
        if not (configs := list(itertools.islice(case.allowed, 2))):
            raise self.failure(f"has no config to try: {case.allowed.filter} left none for {case.call.describe()}")
        return configs

    @contextlib.contextmanager
    def _lock(self, key: Key) -> Iterator[None]:
        with self._bookkeeping:
            lock = self._locks.setdefault(key.id, threading.RLock())
        with lock:
            yield

    def _remember(self, key: Key, known: _Known) -> None:
        if key.id in self._known:  # Warm calls may be going to a config that is no longer the winner.
            self.forget_choices()
        self._known[key.id] = known

    def _tell_supervisor(self, case: Case, mode: Mode, report: Report) -> None:
        if mode.supervisor:
            known = self._known.get(case.key.id) if report.source != "fallback" else None
            mode.supervisor.resolutions.append(Resolution(case.key, known.entry if known else None, report))

    def _suggest_buckets(self, signature: Mapping[str, Json]) -> None:
        if len(self._tuned) < _MANY_TUNINGS and signature not in self._tuned and not modes.current().supervisor:
            self._tuned.append(signature)
            if len(self._tuned) == _MANY_TUNINGS:
                variety = {path: len({repr(seen.get(path)) for seen in self._tuned}) for path in signature}
                path = max(variety, key=lambda path: (variety[path], "." not in path))
                log.warn(
                    f"{self.subject.name} has been tuned for {_MANY_TUNINGS} signatures, mostly because {path} varies. "
                    f'With buckets={{"{path.partition(".")[0]}": "pow2"}}, similar values would share a winner.'
                )


def _fallback(config: Config) -> Choice:
    return Choice(config, Report(best=dict(config), trials=(), source="fallback", checked="none"))

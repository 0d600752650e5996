"""From a call to its config, built and loaded. What was chosen once is remembered."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass

from autotune.base import log, settings
from autotune.base.bounded import remember
from autotune.core.call import Call
from autotune.core.config import Config
from autotune.core.entry import Entry, Key
from autotune.core.fingerprint import Json
from autotune.core.protocols import Candidate
from autotune.core.results import Report, TuningError, fastest, reasons
from autotune.core.signature import Signer
from autotune.frontend.dispatch import Dispatcher
from autotune.runners import locks
from autotune.runners.locks import claiming
from autotune.store.cache import FileStore, MemoryStore, Store
from autotune.store.tuned_files import index
from autotune.tuning import lookup, policy
from autotune.tuning.cache_policy import Prior
from autotune.tuning.policy import Mode, Resolution
from autotune.tuning.request import Case, Choice, Chosen, Subject
from autotune.tuning.session import measure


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
        policy.follow(self)

    @property
    def seconds(self) -> float | None:
        """How long the latest tuning took."""
        return self._chooser.seconds

    def resolve(self, call: Call, *, may_measure: bool = True) -> tuple[Choice, Candidate]:
        mode, device, signature = policy.current(), self.subject.backend.device(call), self.signer.signature(call)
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
        if policy.current() is not mode:  # Another thread has changed it meanwhile.
            choice = dataclasses.replace(choice, lasting=False)
        if choice.lasting:
            remember(self._choices, situation, choice)
        self.report = choice.report
        return choice, built

    def retune(self, call: Call) -> tuple[Choice, Candidate]:
        if not (mode := policy.current()).measures:
            return self.resolve(call)
        if obstacle := self.subject.obstacle(call):
            raise self.subject.failure(f"cannot be tuned {obstacle}")
        with claiming(call), self.subject.backend.device(call).selected():
            choice, built = self._chooser.choose(self._case(call, self.signer.signature(call), mode), afresh=True)
            self.report = choice.report
            return choice, built or self.subject.build(choice.config, call)

    def safest_configs(self, call: Call) -> Iterator[Config]:
        """For building one before the call's signature can be known."""
        return lookup.proven_first(self.candidates, self.subject.key(call, {}), self._store(policy.current()))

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


_MANY_TUNINGS = 32
_HOW_TO_RETRY = (
    "\nFaults are stored. If the data or the check was to blame, use tune(), AUTOTUNE_MODE=retune or run --retune."
)


@dataclass(frozen=True)
class _Known:
    entry: Entry
    own: bool  # This process tuned it.


class Chooser:
    """For one kernel. It keeps the entries that this process has read or made."""

    def __init__(self, on_new_winner: Callable[[], None]) -> None:
        self.seconds: float | None = None
        self.neighbourhood = lookup.Neighbourhood()
        self._on_new_winner = on_new_winner
        self._known: dict[str, _Known] = {}
        self._tuned_in: dict[str, Mode] = {}
        self._tuned: list[Mapping[str, Json]] = []
        self._locks: weakref.WeakValueDictionary[str, threading.RLock] = weakref.WeakValueDictionary()
        self._locks_lock = threading.Lock()

    def choose(
        self, case: Case, *, may_measure: bool = True, broken: Config | None = None, afresh: bool = False
    ) -> Chosen:
        """`broken` was chosen before and does not build for this call. `afresh` ignores all that is stored."""
        try:
            chosen = self._without_the_store(case, broken, afresh)
            choice, built = chosen or self._with_the_store(case, may_measure, broken, afresh)
        except TuningError as error:
            self._tell_supervisor(case, error.report)
            raise
        self._tell_supervisor(case, choice.report)
        return choice, built

    def forget_entries(self) -> None:
        self._known.clear()

    def _without_the_store(self, case: Case, broken: Config | None, afresh: bool) -> Chosen | None:
        if afresh:
            return None
        if case.subject.candidates.is_lone and (only := case.unrivalled()) is not None:
            return Choice.unmeasured(only), None
        if case.mode.name == "off":
            return lookup.first_legal(case, case.allowed)
        if case.mode.name != "retune" and not case.mode.supervisor:
            for config, report in index.serve(case):
                if broken is None or config.id != broken.id:
                    return Choice(config, report), None
        return None

    def _with_the_store(self, case: Case, may_measure: bool, broken: Config | None, afresh: bool) -> Chosen:
        key, mode = case.key, case.mode

        def is_retuning() -> bool:
            return afresh or (mode.name == "retune" and self._tuned_in.get(key.id) is not mode)

        def suffices(prior: Prior) -> bool:
            is_broken = broken is not None and prior.best is not None and prior.best.id == broken.id
            return not is_retuning() and not is_broken and (prior.sufficient if mode.measures else prior.verified)

        with locks.standing_aside(), self._lock(key):
            if suffices(prior := self._prior(case, reload=is_retuning())):
                return self._adopt(case, prior), None
            if (only := case.unrivalled()) is not None and not afresh and not prior.is_condemned(only):
                return Choice.unmeasured(only), None
            if not mode.measures:
                return lookup.on_a_miss(case, prior, self.neighbourhood)
            if not may_measure or case.subject.obstacle(case.call):
                return lookup.stopgap(case, prior, warn=may_measure)
            with case.store.lease(key) as has_lease:
                revision_before, prior = prior.revision, self._prior(case, reload=True)
                if prior.revision != revision_before:  # Another rank has just tuned it.
                    self._tuned_in[key.id] = mode
                if suffices(prior):
                    return self._adopt(case, prior), None
                chosen = self._tune(case, prior.blank() if is_retuning() else prior, has_lease)
                self._tuned_in[key.id] = mode
                return chosen

    def _tune(self, case: Case, prior: Prior, has_lease: bool) -> Chosen:
        key, store, subject, terms = case.key, case.store, case.subject, case.subject.terms
        with store.journal(key, f"{terms.timer} {terms.check}", is_ours=has_lease) as journal:
            outcome = measure(case, prior, journal)
        trials, entry, winner, self.seconds = outcome.trials, outcome.entry, fastest(outcome.trials), outcome.seconds
        if winner is None:
            if prior.is_refuted_by(trials) or any(record.is_dangerous for record in entry.records):
                self._remember(key, _Known(store.commit(key, entry), own=True))
            journal.discard()
            trials = Prior(entry, case.allowed, terms, own=True).failures
            why = reasons(trials) + _HOW_TO_RETRY * any(record.is_dangerous for record in entry.records)
            raise subject.failure(f"has no working config for {key.shown_signature}:\n{why}", trials)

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
        self._suggest_buckets(case)
        report = Prior(stored, case.allowed, terms, own=True).report(subject.candidates, "tuned", winner.config)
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
        return Choice(prior.best, prior.report(case.subject.candidates, "tuned" if prior.own else "cache", prior.best))

    def _remember(self, key: Key, known: _Known) -> None:
        if key.id in self._known:  # Warm calls may be going to a config that is no longer the winner.
            self._on_new_winner()
        self._known[key.id] = known

    @contextlib.contextmanager
    def _lock(self, key: Key) -> Iterator[None]:
        with self._locks_lock:
            lock = self._locks.setdefault(key.id, threading.RLock())
        with lock:
            yield

    def _tell_supervisor(self, case: Case, report: Report) -> None:
        if supervisor := case.mode.supervisor:
            known = self._known.get(case.key.id) if report.source != "fallback" else None
            supervisor.resolutions.append(Resolution(case.key, known.entry if known else None, report))

    def _suggest_buckets(self, case: Case) -> None:
        if len(self._tuned) < _MANY_TUNINGS and case.signature not in self._tuned and not case.mode.supervisor:
            self._tuned.append(case.signature)
            if len(self._tuned) == _MANY_TUNINGS:
                variety = {path: len({repr(seen.get(path)) for seen in self._tuned}) for path in case.signature}
                path = max(variety, key=lambda path: (variety[path], "." not in path))
                log.warn(
                    f"{case.subject.name} has been tuned for {_MANY_TUNINGS} signatures, mostly because {path} varies. "
                    f'With buckets={{"{path.partition(".")[0]}": "pow2"}}, similar values would share a winner.'
                )

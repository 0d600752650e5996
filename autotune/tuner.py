"""From a call to its config: out of memory, out of the store, or by tuning."""

from __future__ import annotations

import contextlib
import itertools
import threading
import weakref
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass

from autotune import log, settings
from autotune.backends import Candidate
from autotune.bounded import remember
from autotune.cache import Store
from autotune.cache.entry import Entry, Key
from autotune.cache.files import FileStore
from autotune.cache.memory import MemoryStore
from autotune.call import Call
from autotune.candidates import Allowed, Candidates
from autotune.config import Config
from autotune.dispatch import Dispatcher
from autotune.fingerprint import Json
from autotune.results import Report, Trial, TuningError, fastest, reasons
from autotune.reuse import Prior
from autotune.runners import quiet
from autotune.runners.claims import claiming
from autotune.session import Subject, measure
from autotune.signature import Signer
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
        self._tuned: list[Mapping[str, Json]] = []
        self._locks: weakref.WeakValueDictionary[str, threading.RLock] = weakref.WeakValueDictionary()
        self._bookkeeping = threading.Lock()

    def resolve(self, call: Call, *, may_measure: bool = True) -> tuple[Choice, Candidate]:
        """The config to launch for this call, built and loaded."""
        device = self.subject.backend.device(call)
        signature = self.signer.signature(call)
        situation = device, self.signer.situation(call, signature)
        with device.selected():
            choice, built = self._choices.get(situation), None
            if choice is None:
                choice, built = self._choose(call, signature, may_measure=may_measure)
            if built is None and choice.report.source != "fallback":
                with contextlib.suppress(Exception):  # Tuning again shows the error, beside any others.
                    built = self._build(choice.config, call)
                if built is None:
                    choice, built = self._choose(call, signature, may_measure=may_measure, broken=choice.config)
            built = built or self._build(choice.config, call)
        if choice.lasting:
            remember(self._choices, situation, choice)
        self.report = choice.report
        return choice, built

    def retune(self, call: Call) -> tuple[Choice, Candidate]:
        if obstacle := self._obstacle(call):
            raise self.failure(f"cannot be tuned {obstacle}")
        with claiming(call), self.subject.backend.device(call).selected():
            choice, built = self._choose(call, self.signer.signature(call), afresh=True)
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
        self._forget_choices()

    def _choose(
        self,
        call: Call,
        signature: Mapping[str, Json],
        *,
        may_measure: bool = True,
        broken: Config | None = None,
        afresh: bool = False,
    ) -> tuple[Choice, Candidate | None]:
        allowed = self.candidates.allowed(call)
        needs_no_trial = not afresh and not self.subject.options.checks_explicitly
        if needs_no_trial and self.candidates.is_lone:
            return _fallback(self._first_two(allowed, call)[0]), None

        def suffices(prior: Prior) -> bool:
            is_broken = broken is not None and prior.best is not None and prior.best.id == broken.id
            return not afresh and not is_broken and prior.sufficient

        key, store = self._key(call, signature), self._store()
        with quiet.standing_aside(), self._lock(key):
            if suffices(prior := self._prior(key, allowed, store, reload=False)):
                return self._adopt(key, prior, store), None
            if len(first := self._first_two(allowed, call)) == 1 and needs_no_trial:
                return _fallback(first[0]), None
            if not may_measure or self._obstacle(call):
                return self._stopgap(call, allowed, prior, warn=may_measure)
            with store.lease(key):
                if suffices(prior := self._prior(key, allowed, store, reload=True)):
                    return self._adopt(key, prior, store), None
                return self._tune(call, key, allowed, prior.blank() if afresh else prior, store)

    def _tune(
        self, call: Call, key: Key, allowed: Allowed, prior: Prior, store: Store
    ) -> tuple[Choice, Candidate | None]:
        outcome = measure(self.subject, call, allowed, prior, store, key)
        trials, entry, winner, self.seconds = outcome.trials, outcome.entry, fastest(outcome.trials), outcome.seconds
        if winner is None:
            if prior.is_refuted_by(trials):
                self._remember(key, _Known(store.commit(key, entry), own=True))
            raise self.failure(f"has no working config for {_show(key.signature)}:\n{reasons(trials)}", trials)

        stored = store.commit(key, entry)
        if stored.records is not entry.records:  # Another process got there first.
            theirs = Prior(stored, allowed, self.subject.terms, own=False)
            if theirs.verified and not theirs.is_refuted_by(trials):
                return self._adopt(key, theirs, store), None
            stored = store.commit(key, entry.following(stored))
        self._remember(key, _Known(stored, own=True))
        log.info(
            f"{key.kernel}: tuned {len(trials)} configs for {_show(key.signature)} in {self.seconds:.1f} s; "
            f"best is {winner.config}. Cache: {store.describe(key)}"
        )
        self._suggest_buckets(key.signature)
        report = Prior(stored, allowed, self.subject.terms, own=True).report(self.candidates, "tuned", winner.config)
        return Choice(winner.config, report), outcome.built

    def _prior(self, key: Key, allowed: Allowed, store: Store, *, reload: bool) -> Prior:
        known = self._known.get(key.id)
        stored = store.load(key) if reload or known is None else None
        if stored is not None and (known is None or stored.revision != known.entry.revision):
            known = _Known(stored, own=False)
        return Prior(known.entry if known else None, allowed, self.subject.terms, own=bool(known and known.own))

    def _adopt(self, key: Key, prior: Prior, store: Store) -> Choice:
        assert prior.entry is not None and prior.best is not None
        if (known := self._known.get(key.id)) is None or known.entry is not prior.entry:
            self._remember(key, _Known(prior.entry, own=False))
            log.info(f"{key.kernel}: loaded {prior.best} for {_show(key.signature)}. Cache: {store.describe(key)}")
        return Choice(prior.best, prior.report(self.candidates, "tuned" if prior.own else "cache", prior.best))

    def _stopgap(self, call: Call, allowed: Allowed, prior: Prior, *, warn: bool) -> tuple[Choice, Candidate]:
        """The best that is known, or else the first config that compiles."""
        trials = []
        for config in itertools.chain(
            [prior.best] if prior.best is not None else [], filter(prior.deserves_retrial, allowed)
        ):
            try:
                built = self._build(config, call)
            except Exception as error:
                trials.append(Trial(config=config, status="error", message=f"{type(error).__name__}: {error}"))
                continue
            if warn:
                name = self.subject.name
                log.warn(
                    f"{name} cannot be tuned {self._obstacle(call)}, and runs with {config}. Call it once beforehand.",
                    once=(name, self.subject.code.digest, "stopgap"),
                )
            return _fallback(config, lasting=False), built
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

    def _first_two(self, allowed: Allowed, call: Call) -> list[Config]:
        if not (configs := list(itertools.islice(allowed, 2))):
            raise self.failure(f"has no config to try: {allowed.filter} left none for {call.describe()}")
        return configs

    def _key(self, call: Call, signature: Mapping[str, Json]) -> Key:
        identity, subject = self.subject.backend.identity(call), self.subject
        where = {"device": identity.device, "compiler": identity.compiler}
        return Key(kernel=subject.name, code=subject.code.digest, signature=signature, **where)

    def _store(self) -> Store:
        return FileStore(settings.cache_dir()) if self.subject.options.cache_results else self._memory

    @contextlib.contextmanager
    def _lock(self, key: Key) -> Iterator[None]:
        with self._bookkeeping:
            lock = self._locks.setdefault(key.id, threading.RLock())
        with lock:
            yield

    def _remember(self, key: Key, known: _Known) -> None:
        if key.id in self._known:  # Warm calls may be going to a config that is no longer the winner.
            self._forget_choices()
        self._known[key.id] = known

    def _forget_choices(self) -> None:
        self._choices.clear()
        with self._bookkeeping:
            for dispatcher in self._dispatchers:
                dispatcher.table.clear()

    def _suggest_buckets(self, signature: Mapping[str, Json]) -> None:
        if len(self._tuned) < _MANY_TUNINGS and signature not in self._tuned:
            self._tuned.append(signature)
            if len(self._tuned) == _MANY_TUNINGS:
                variety = {path: len({repr(seen.get(path)) for seen in self._tuned}) for path in signature}
                path = max(variety, key=lambda path: (variety[path], "." not in path))
                log.warn(
                    f"{self.subject.name} has been tuned for {_MANY_TUNINGS} signatures, mostly because {path} varies. "
                    f'With buckets={{"{path.partition(".")[0]}": "pow2"}}, similar values would share a winner.'
                )

    def failure(self, problem: str, trials: list[Trial] | None = None) -> TuningError:
        report = Report(best={}, trials=tuple(trials or ()), source="tuned", checked="none")
        return self._error(f"{self.subject.name} {problem}", report)


def _fallback(config: Config, *, lasting: bool = True) -> Choice:
    return Choice(config, Report(best=dict(config), trials=(), source="fallback", checked="none"), lasting)


def _show(signature: Mapping[str, Json]) -> str:
    return f"({', '.join(f'{path}={value}' for path, value in signature.items())})"

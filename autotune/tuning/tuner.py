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
from autotune.core.protocols import Compiled
from autotune.core.results import Report, TuningError, fastest, reasons
from autotune.core.signature import KeyBuilder
from autotune.frontend.dispatch import Dispatcher
from autotune.runners import locks
from autotune.runners.locks import storage_lock
from autotune.store.cache import FileStore, MemoryStore, Store
from autotune.store.tuned_files import index
from autotune.tuning import lookup, policy
from autotune.tuning.cache_policy import Prior
from autotune.tuning.policy import Mode, Resolution
from autotune.tuning.request import Chosen, KernelSpec, Request, Selection
from autotune.tuning.session import measure


class Tuner:
    """One for each decorated kernel. Safe to call from any number of threads."""

    def __init__(self, spec: KernelSpec, key_builder: KeyBuilder) -> None:
        self.spec, self.config_set, self.key_builder = spec, spec.config_set, key_builder
        self.report: Report | None = None
        self._chooser = Chooser(on_new_winner=self.forget_selections)
        self._memory = MemoryStore()
        self._selections: dict[Hashable, Selection] = {}
        self._dispatchers: weakref.WeakSet[Dispatcher] = weakref.WeakSet()
        self._lock = threading.RLock()
        policy.follow(self)

    @property
    def seconds(self) -> float | None:
        """How long the latest tuning took."""
        return self._chooser.seconds

    def resolve(self, call: Call, *, may_measure: bool = True) -> tuple[Selection, Compiled]:
        mode, device, signature = policy.current(), self.spec.backend.device(call), self.key_builder.signature(call)
        dispatch_key = mode, device, self.key_builder.dispatch_key(call, signature)
        with device.selected():
            selection, built = self._selections.get(dispatch_key), None
            if selection is None:
                selection, built = self._chooser.choose(self._request(call, signature, mode), may_measure=may_measure)
            if built is None and not self.config_set.is_single:
                with contextlib.suppress(Exception):  # Choosing again shows the error, beside any others.
                    built = self.spec.build(selection.config, call)
                if built is None:
                    request = self._request(call, signature, mode)
                    selection, built = self._chooser.choose(request, may_measure=may_measure, broken=selection.config)
            built = built or self.spec.build(selection.config, call)
        if policy.current() is not mode:  # Another thread has changed it meanwhile.
            selection = dataclasses.replace(selection, cacheable=False)
        if selection.cacheable:
            remember(self._selections, dispatch_key, selection)
        self.report = selection.report
        return selection, built

    def retune(self, call: Call) -> tuple[Selection, Compiled]:
        if not (mode := policy.current()).measures:
            return self.resolve(call)
        if obstacle := self.spec.obstacle(call):
            raise self.spec.failure(f"cannot be tuned {obstacle}")
        with storage_lock(call), self.spec.backend.device(call).selected():
            selection, built = self._chooser.choose(
                self._request(call, self.key_builder.signature(call), mode), afresh=True
            )
            self.report = selection.report
            return selection, built or self.spec.build(selection.config, call)

    def safest_configs(self, call: Call) -> Iterator[Config]:
        """For building one before the call's signature can be known."""
        return lookup.proven_first(self.config_set, self.spec.key(call, {}), self._store(policy.current()))

    def serve(self, dispatcher: Dispatcher) -> None:
        """Have a dispatcher's table cleared whenever a winner or the mode changes."""
        with self._lock:
            self._dispatchers.add(dispatcher)

    def forget(self) -> None:
        """Drop all that this process has learnt. The cache folder stays as it is."""
        self._memory = MemoryStore()
        self._chooser.forget_entries()
        self.forget_selections()

    def forget_selections(self) -> None:
        self._selections.clear()
        self._chooser.neighbourhood.clear()
        with self._lock:
            for dispatcher in self._dispatchers:
                dispatcher.table.clear()

    def _request(self, call: Call, signature: Mapping[str, Json], mode: Mode) -> Request:
        return Request(self.spec.under(mode), mode, call, signature, self.config_set.allowed(call), self._store(mode))

    def _store(self, mode: Mode) -> Store:
        return FileStore(settings.cache_dir()) if self.spec.under(mode).options.cache_results else self._memory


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
        self, request: Request, *, may_measure: bool = True, broken: Config | None = None, afresh: bool = False
    ) -> Chosen:
        """`broken` was chosen before and does not build for this call. `afresh` ignores all that is stored."""
        try:
            chosen = self._without_the_store(request, broken, afresh)
            selection, built = chosen or self._with_the_store(request, may_measure, broken, afresh)
        except TuningError as error:
            self._tell_supervisor(request, error.report)
            raise
        self._tell_supervisor(request, selection.report)
        return selection, built

    def forget_entries(self) -> None:
        self._known.clear()

    def _without_the_store(self, request: Request, broken: Config | None, afresh: bool) -> Chosen | None:
        if afresh:
            return None
        if request.spec.config_set.is_single and (only := request.only_config()) is not None:
            return Selection.unmeasured(only), None
        if request.mode.name == "off":
            return lookup.first_legal(request, request.allowed)
        if request.mode.name != "retune" and not request.mode.supervisor:
            for config, report in index.serve(request):
                if broken is None or config.id != broken.id:
                    return Selection(config, report), None
        return None

    def _with_the_store(self, request: Request, may_measure: bool, broken: Config | None, afresh: bool) -> Chosen:
        key, mode = request.key, request.mode

        def is_retuning() -> bool:
            return afresh or (mode.name == "retune" and self._tuned_in.get(key.id) is not mode)

        def suffices(prior: Prior) -> bool:
            is_broken = broken is not None and prior.best is not None and prior.best.id == broken.id
            return not is_retuning() and not is_broken and (prior.sufficient if mode.measures else prior.verified)

        with locks.timing_lock_released(), self._lock(key):
            if suffices(prior := self._prior(request, reload=is_retuning())):
                return self._adopt(request, prior), None
            if (only := request.only_config()) is not None and not afresh and not prior.is_known_bad(only):
                return Selection.unmeasured(only), None
            if not mode.measures:
                return lookup.on_a_miss(request, prior, self.neighbourhood)
            if not may_measure or request.spec.obstacle(request.call):
                return lookup.temporary_fallback(request, prior, warn=may_measure)
            with request.store.lease(key) as has_lease:
                revision_before, prior = prior.revision, self._prior(request, reload=True)
                if prior.revision != revision_before:  # Another rank has just tuned it.
                    self._tuned_in[key.id] = mode
                if suffices(prior):
                    return self._adopt(request, prior), None
                chosen = self._tune(request, prior.blank() if is_retuning() else prior, has_lease)
                self._tuned_in[key.id] = mode
                return chosen

    def _tune(self, request: Request, prior: Prior, has_lease: bool) -> Chosen:
        key, store, spec, terms = request.key, request.store, request.spec, request.spec.terms
        with store.journal(key, f"{terms.timer} {terms.check}", is_ours=has_lease) as journal:
            outcome = measure(request, prior, journal)
        trials, entry, winner, self.seconds = outcome.trials, outcome.entry, fastest(outcome.trials), outcome.seconds
        if winner is None:
            if prior.is_refuted_by(trials) or any(record.is_dangerous for record in entry.records):
                self._remember(key, _Known(store.commit(key, entry), own=True))
            journal.discard()
            trials = Prior(entry, request.allowed, terms, own=True).failures
            why = reasons(trials) + _HOW_TO_RETRY * any(record.is_dangerous for record in entry.records)
            raise spec.failure(f"has no working config for {key.shown_signature}:\n{why}", trials)

        stored = store.commit(key, entry)
        journal.discard()
        if stored.records is not entry.records:  # Another process got there first.
            theirs = Prior(stored, request.allowed, terms, own=False)
            if theirs.verified and not theirs.is_refuted_by(trials):
                return self._adopt(request, theirs), None
            stored = store.commit(key, entry.following(stored))
        self._remember(key, _Known(stored, own=True))
        log.info(
            f"{key.kernel}: tuned {len(trials)} configs for {key.shown_signature} in {self.seconds:.1f} s; "
            f"best is {winner.config}. Cache: {store.describe(key)}"
        )
        self._suggest_buckets(request)
        report = Prior(stored, request.allowed, terms, own=True).report(spec.config_set, "tuned", winner.config)
        return Selection(winner.config, report), outcome.built

    def _prior(self, request: Request, *, reload: bool) -> Prior:
        known = self._known.get(request.key.id)
        stored = request.store.load(request.key) if reload or known is None else None
        if stored is not None and (known is None or stored.revision != known.entry.revision):
            known = _Known(stored, own=False)
        return Prior(known.entry if known else None, request.allowed, request.spec.terms, own=bool(known and known.own))

    def _adopt(self, request: Request, prior: Prior) -> Selection:
        assert prior.entry is not None and prior.best is not None
        key = request.key
        if (known := self._known.get(key.id)) is None or known.entry is not prior.entry:
            self._remember(key, _Known(prior.entry, own=False))
            log.info(
                f"{key.kernel}: loaded {prior.best} for {key.shown_signature}. Cache: {request.store.describe(key)}"
            )
        return Selection(
            prior.best, prior.report(request.spec.config_set, "tuned" if prior.own else "cache", prior.best)
        )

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

    def _tell_supervisor(self, request: Request, report: Report) -> None:
        if supervisor := request.mode.supervisor:
            known = self._known.get(request.key.id) if report.source != "fallback" else None
            supervisor.resolutions.append(Resolution(request.key, known.entry if known else None, report))

    def _suggest_buckets(self, request: Request) -> None:
        if len(self._tuned) < _MANY_TUNINGS and request.signature not in self._tuned and not request.mode.supervisor:
            self._tuned.append(request.signature)
            if len(self._tuned) == _MANY_TUNINGS:
                variety = {path: len({repr(seen.get(path)) for seen in self._tuned}) for path in request.signature}
                path = max(variety, key=lambda path: (variety[path], "." not in path))
                log.warn(
                    f"{request.spec.name} has been tuned for {_MANY_TUNINGS} signatures, mostly because {path} varies. "
                    f'With buckets={{"{path.partition(".")[0]}": "pow2"}}, similar values would share a winner.'
                )

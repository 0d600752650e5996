"""Takes a call to its compiled config: looks the config up, and tunes if the lookup finds none."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, cast

from autotune.base import log, tally
from autotune.core.call import Call
from autotune.core.faults import WorkerError
from autotune.core.fingerprint import Json, digest
from autotune.core.protocols import Compiled
from autotune.core.results import Report, TuningError, reasons
from autotune.core.signature import KeyBuilder
from autotune.runners import locks
from autotune.runners.claims import is_borrowing
from autotune.runners.locks import storage_lock
from autotune.store.journal import Journal
from autotune.tuning import lookup
from autotune.tuning.background import Background
from autotune.tuning.cache_policy import CacheLookup, ResumePlan
from autotune.tuning.policy import Policy, Resolution
from autotune.tuning.recovery import name_reader
from autotune.tuning.request import KernelSpec, Request
from autotune.tuning.session import Outcome, measure
from autotune.tuning.winners import Selection, Winners
from profiler.ambient import unobserved

_MANY_TUNINGS = 32
_HOW_TO_RETRY = (
    "\nFaults are stored. If the data or the check was to blame, use tune(), AUTOTUNE_MODE=retune or run --retune."
)


class Tuner:
    """The cold path of one decorated kernel. Any number of threads may call it, each with its own `Policy`."""

    def __init__(self, spec: KernelSpec, key_builder: KeyBuilder) -> None:
        self.spec, self.config_set, self.key_builder = spec, spec.config_set, key_builder
        self.winners = Winners()
        self.report: Report | None = None  # Of the latest selection.
        self.seconds: float | None = None  # How long the latest tuning took.
        self._tuned: list[Mapping[str, Json]] = []
        self._background = Background(lambda request: self._slice(request) if request.slice else self._tune(request))

    @unobserved()
    def resolve(self, call: Call, policy: Policy, *, may_measure: bool = True) -> tuple[Selection, Compiled]:
        """Select the call's config, tuning if the policy allows that, and build it."""
        device, signature = self.spec.backend.device(call), self.key_builder.signature(call)
        dispatch_key = policy, device, self.spec.options.is_exact, self.key_builder.dispatch_key(call, signature)
        request = functools.partial(self._request, call, signature, policy, may_measure=may_measure)
        with device.selected():
            selection = self.winners.selection(dispatch_key) or self._select(request())
            compiled = selection.compiled
            if compiled is None and not self.config_set.is_single:
                with contextlib.suppress(Exception):  # Selecting again shows the error, beside any others.
                    compiled = self.spec.build(selection.config, call)
                if compiled is None:
                    selection = self._select(request(broken=selection.config))
            compiled = compiled or selection.compiled or self.spec.build(selection.config, call)
        if not selection.recheck_on and not selection.wants_call:  # Those depend on the call's values, or its time.
            self.winners.set_selection(dispatch_key, selection)
        self.report = selection.report
        return selection, compiled

    @unobserved()
    def retune(self, call: Call, policy: Policy) -> tuple[Selection, Compiled]:
        """Tune now, whatever is stored, unless the policy forbids measuring."""
        if not policy.measures:
            return self.resolve(call, policy)
        if reason := self.spec.cannot_measure_reason(call):
            raise self.spec.failure(f"cannot be tuned {reason}")
        with storage_lock(call), self.spec.backend.device(call).selected():
            selection = self._select(self._request(call, self.key_builder.signature(call), policy, afresh=True))
            self.report = selection.report
            return selection, selection.compiled or self.spec.build(selection.config, call)

    @unobserved()
    def learn_names(self, call: Call, policy: Policy) -> tuple[tuple[str, ...], Compiled | None]:
        """Build one config of a factory. Returns the callable's parameter names, and the build if it was local."""
        assert call.factory is not None
        spec, error = self.spec.under(policy), None
        with spec.backend.device(call).selected(), name_reader(spec, call, policy) as read_names:
            for config in lookup.proven_first(self.config_set, self.spec.key(call, {}), spec.store(self.winners)):
                if self.config_set.might_allow(config, call.factory):
                    try:
                        return read_names(config)
                    except WorkerError:
                        raise
                    except Exception as failure:
                        error = error or failure
        raise spec.failure(f"has no allowed config that builds for {call.describe()}") from error

    def _request(self, call: Call, signature: Mapping[str, Json], policy: Policy, **flags: Any) -> Request:
        allowed = self.config_set.allowed(call, self.spec.backend.device(call).name)
        spec = self.spec.under(policy)
        if spec.options.is_exact:  # A winner has the bits of one baseline.
            signature = {**signature, "exact.baseline": digest(next((config.id for config in allowed), ""))}
        return Request(spec, policy, self.winners, call, signature, allowed, **flags)

    def _select(self, request: Request) -> Selection:
        if request.policy.decide:
            return cast(Selection, request.policy.decide(request))
        try:
            tune = self._background.select if request.policy.mode == "background" and not request.afresh else self._tune
            selection = (None if request.afresh else lookup.lookup(request)) or tune(request)
            if further := request.further_configs():
                selection = self._tune(dataclasses.replace(request, only=further))
        except TuningError as error:
            _report_outcome(request, error.report)
            raise
        _report_outcome(request, selection.report)
        _count(request.spec, selection.report)
        return selection

    def _tune(self, request: Request) -> Selection:
        revision = request.cached.revision
        request.require_configs()
        with locks.timing_lock_released(), self.winners.tuning_lock(request.key):
            if not is_borrowing():
                return self._tune_under_lease(request, revision)
            if request.afresh:
                raise self.spec.failure(f"cannot be tuned {self.spec.cannot_measure_reason(request.call)}")
            return cast(Selection, lookup.temporary_fallback(request))

    def _tune_under_lease(self, request: Request, revision: str | None) -> Selection:
        key, store, policy, settings = request.key, request.store, request.policy, request.spec.settings
        with store.lease(key) as has_lease:
            cached = request.look_up(reload=True)
            if cached.revision != revision:  # Another thread or process has just tuned it.
                self.winners.retuned_under[key.id] = policy
            if not request.is_retuning and request.accepts(cached):
                return self._adopt(request, cached)
            plan = ResumePlan(cached, from_scratch=request.is_retuning)
            with store.journal(key, f"{settings.timer} {settings.check}", is_ours=has_lease) as journal:
                outcome = measure(request, plan, journal)
            self.seconds = outcome.seconds
            selection = self._commit(request, plan, outcome, journal)
            self.winners.retuned_under[key.id] = policy
            return selection

    def _slice(self, request: Request) -> Selection | None:
        """As `_tune`, but it waits for no other process. None if nothing was stored."""
        assert request.slice is not None
        key, store, settings, cached = request.key, request.store, request.spec.settings, request.look_up(reload=False)
        with self.winners.tuning_lock(key), store.lease(key, wait=False) as has_lease:
            if not has_lease or is_borrowing() or request.look_up(reload=True).revision != cached.revision:
                return None
            plan = ResumePlan(cached, from_scratch=False)
            with store.journal(key, f"{settings.timer} {settings.check}") as journal:
                outcome = measure(request, plan, journal)
            if outcome.result.recheck_on and request.slice.needs_real_data:
                journal.discard()
                return None
            self.seconds = outcome.entry.seconds
            return self._commit(request, plan, outcome, journal)

    def _commit(self, request: Request, plan: ResumePlan, outcome: Outcome, journal: Journal) -> Selection:
        """Store a tuning's entry and select its winner. Raises if no config worked."""
        key, store, trials, entry = request.key, request.store, outcome.result.trials, outcome.entry
        if (winner := outcome.result.winner) is None:
            has_faults = any(record.is_dangerous for record in entry.records)
            if has_faults or request.slice or plan.cached.is_refuted_by(trials):
                self.winners.replace_entry(key, store.commit(key, entry), own=True)
            journal.discard()
            failures = request.judge(entry, own=True).failures()
            why = reasons(failures) + _HOW_TO_RETRY * has_faults
            raise request.spec.failure(f"has no working config for {key.shown_signature}:\n{why}", failures)

        stored = store.commit(key, entry)
        journal.discard()
        if stored.records is not entry.records:  # Another process got there first.
            theirs = request.judge(stored, own=False)
            if theirs.verified and not theirs.is_refuted_by(trials):
                return self._adopt(request, theirs)
            stored = store.commit(key, entry.following(stored))
        self.winners.replace_entry(key, stored, own=True)
        log.info(
            f"{key.kernel}: tuned {len(trials)} configs for {key.shown_signature} in {outcome.seconds:.1f} s; "
            f"best is {winner.config}. Cache: {store.describe(key)}"
        )
        self._suggest_buckets(request)
        return request.select(request.judge(stored, own=True), winner.config, outcome.result.compiled)

    def _adopt(self, request: Request, cached: CacheLookup) -> Selection:
        """Select the winner of a tuning that another thread or process has just finished."""
        known = self.winners.entry(request.key)
        if cached.entry is not None and (known is None or known.entry is not cached.entry):
            self.winners.replace_entry(request.key, cached.entry, own=False)
            request.log_loaded(cached)
        return request.select(cached)

    def _suggest_buckets(self, request: Request) -> None:
        if len(self._tuned) >= _MANY_TUNINGS or request.signature in self._tuned or request.policy.is_supervised:
            return
        self._tuned.append(request.signature)
        if len(self._tuned) == _MANY_TUNINGS:
            variety = {path: len({repr(seen.get(path)) for seen in self._tuned}) for path in request.signature}
            path = max(variety, key=lambda path: (variety[path], "." not in path))
            log.warn(
                f"{request.spec.name} has been tuned for {_MANY_TUNINGS} signatures, mostly because {path} varies. "
                f'With buckets={{"{path.partition(".")[0]}": "pow2"}}, similar values would share a winner.'
            )


def _report_outcome(request: Request, report: Report) -> None:
    if on_resolved := request.policy.on_resolved:
        known = request.winners.entry(request.key) if report.source != "fallback" else None
        on_resolved(Resolution(request.key, known.entry if known else None, report))


def _count(spec: KernelSpec, report: Report) -> None:
    is_unchecked = report.checked == "none" and report.source != "fallback"
    tally.count(spec.backend.original, report.source, is_unchecked=is_unchecked)

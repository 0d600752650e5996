"""The rules for reusing a cache entry: whether its winner may be launched, and what a tuning still has to try."""

import copy
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from autotune.core.config import Config
from autotune.core.config_set import ConfigSet, ConfigView
from autotune.core.entry import Entry, Key, Record
from autotune.core.former_hashes import as_current
from autotune.core.options import DEFAULT_TIMEOUT
from autotune.core.protocols import RunResult
from autotune.core.results import Report, Source, Trial, cost_of_exactness, ran_out_of_memory
from autotune.core.times import BUGS, REJECTIONS

UNCHECKED, CONSENSUS, BASELINE = "off", "consensus", "baseline"


@dataclass(frozen=True)
class TuningSettings:
    """What the decorator now asks for: how trials are timed and checked, how many there may be, and of what configs."""

    timer: str
    check: str
    budget: float
    max_seconds: float
    declared_count: int
    declared: str
    timeout: float | None = None
    skips: bool = True  # Configs that are certain to be slow may be skipped.
    exact: bool = False
    has_baseline: bool = False


class CacheLookup:
    """An entry, or the lack of one, judged for one call. `own` says that this process made the entry."""

    def __init__(
        self,
        entry: Entry | None,
        allowed: ConfigView,
        settings: TuningSettings,
        *,
        own: bool,
        can_recheck: bool = False,
    ) -> None:
        self.can_recheck = can_recheck  # This call has real data where the tuning had placeholders.
        self.entry, self.allowed, self.settings, self.own = entry, allowed, settings, own
        # Times from another timer cannot be compared with ours, but a crash counts under any timer.
        same_timer = entry is not None and entry.timer == settings.timer
        records = [record for record in (entry.records if entry else ()) if same_timer or record.is_dangerous]
        self.records = {record.id: record for record in records}
        self.winner_id = entry.winner if entry and same_timer else None
        passed = (record for record in records if record.status == "ok")
        ranked = sorted(passed, key=lambda record: (record.id != self.winner_id, record.us or 0))
        self.best = next(self._allowed_among(ranked), None)  # The best stored config that this call may use.

    @property
    def verified(self) -> bool:
        """Whether there is a best config, and it was checked at least as strictly as is now asked."""
        return self.best is not None and self._is_verified(self.records[self.best.id])

    @property
    def servable(self) -> bool:
        """Whether a mode that never measures may launch the best config: it is verified, or its check was in vain."""
        return self.verified or (self.best is not None and self.records[self.best.id].check == self.settings.check)

    @property
    def sufficient(self) -> bool:
        """Whether the best config can be launched with nothing more to try."""
        if not self.verified or self.entry is None:
            return False
        if next(self._allowed_among(filter(self.is_in_doubt, self.records.values())), None) is not None:
            return False
        is_covered = self.allowed.id and self.allowed.id == as_current(self.entry.space)  # Spares a walk of the space.
        is_spent = len(self.counted) >= self.settings.budget or self.seconds_spent >= self.settings.max_seconds
        return bool(is_covered) or is_spent or all(config.id in self.records for config in self.allowed)

    @property
    def why_not_verified(self) -> str:
        if self.entry is not None and self.entry.timer != self.settings.timer:
            return f"it was made with another timer ({self.entry.timer}, not {self.settings.timer})"
        if self.best is None:
            return "none of the configs that worked is still declared and allowed for this call"
        return "its winner was not checked as the decorator now asks"

    @property
    def revision(self) -> str | None:
        return self.entry.revision if self.entry else None

    @property
    def counted(self) -> Collection[str]:
        """The ids of the trials that count against the budget: none if no config is usable, or configs were added."""
        entry, settings = self.entry, self.settings
        if entry is None or self.best is None:
            return ()
        has_grown = entry.declared != settings.declared and entry.declared_count <= settings.declared_count
        return () if has_grown else self.records

    @property
    def seconds_spent(self) -> float:
        return self.entry.seconds if self.entry and self.counted else 0.0

    def among(self, allowed: ConfigView) -> "CacheLookup":
        return CacheLookup(self.entry, allowed, self.settings, own=self.own, can_recheck=self.can_recheck)

    def tried(self) -> list[Config]:
        """The allowed configs that have a trial."""
        return list(self._allowed_among(self.records.values()))

    def failures(self) -> list[Trial]:
        trials = (self.records[config.id].trial(config) for config in self.tried())
        return [trial for trial in trials if trial.status != "ok"]

    def report(self, config_set: ConfigSet, source: Source, best: Config) -> Report:
        trials = []
        for record in self.records.values():
            config = config_set.find(record.config, record.id)
            if config is not None or (config := self.allowed.find(record.config, record.id)) is not None:
                trials.append(record.trial(config))
        checked, cost = self.records[best.id].checked, cost_of_exactness(trials, best) if self.settings.exact else None
        return Report(best=dict(best), trials=tuple(trials), source=source, checked=checked, exact_cost=cost)

    def is_known_bad(self, config: Config) -> bool:
        """Whether the config was rejected, crashed or hung, and so must not be launched without another trial."""
        records = self.entry.records if self.entry else ()
        return any(record.id == config.id and record.status in BUGS for record in records)

    def is_refuted_by(self, trials: Sequence[Trial]) -> bool:
        """Whether these trials show the stored winner to be wrong."""
        return any(trial.config.id == self.winner_id and trial.status in REJECTIONS for trial in trials)

    def is_in_doubt(self, record: Record) -> bool:
        """Whether a new trial might give another status than the stored one."""
        asked = self.settings.check
        if self.lacked_resources(record):
            return True
        if record.status == "skipped":
            return not self.settings.skips
        if record.status in REJECTIONS:  # The user's own check outranks a vote.
            return record.check != asked and asked != UNCHECKED and (_is_vote(record.check) or not _is_vote(asked))
        # A vote needs all its voters, and a baseline its rivals. Other checks can wait until a config is to be used.
        needs_all = _is_vote(asked) or self.settings.has_baseline
        return record.status == "ok" and needs_all and not self._is_verified(record)

    def lacked_resources(self, record: Record) -> bool:
        """Whether a trial failed for lack of time or memory, of which there may now be more."""
        if record.status == "timeout":
            return (self.settings.timeout or 0) > (record.timeout or 0)
        return record.status == "error" and not self.own and ran_out_of_memory(record.message)

    def _is_verified(self, record: Record) -> bool:
        if self.can_recheck and record.checked == "none":
            return False
        if is_verified(record, self.settings.check):
            return True
        # If the check could not fail on this process's data, only the next process repeats it.
        is_same_check = self.own and record.check == self.settings.check
        return is_same_check and all(other.checked == "none" for other in self.records.values())

    def _allowed_among(self, records: Iterable[Record]) -> Iterator[Config]:
        found = (self.allowed.find(record.config, record.id) for record in records)
        return (config for config in found if config is not None)


class ResumePlan:
    """What one tuning has left to try, given the entry. With `from_scratch`, it replaces the entry's trials."""

    def __init__(self, cached: CacheLookup, *, from_scratch: bool) -> None:
        self.retry: list[Record] = []  # Faults and timeouts that get another trial.
        if from_scratch:
            self.retry = [record for record in cached.records.values() if record.is_dangerous]
            cached = copy.copy(cached)
            cached.best, cached.records = None, {}
        self.cached, self._settings = cached, cached.settings
        self._resumed: dict[str, Record] = {}

    @property
    def records(self) -> list[Record]:
        return list((self.cached.records | self._resumed).values())

    @property
    def budget_left(self) -> float:
        return self._settings.budget - len({*self.cached.counted, *self._resumed})

    @property
    def seconds_left(self) -> float:
        return self._settings.max_seconds - self.cached.seconds_spent

    @property
    def vote_weights(self) -> dict[str, int]:
        """The stored best config votes once for each config that agreed with it before."""
        best, records = self.cached.best, self.cached.records
        if best is None or records[best.id].checked == "none":
            return {}
        return {best.id: sum(record.status == "ok" and record.checked != "none" for record in records.values())}

    def resume(self, records: Iterable[Record]) -> list[Trial]:
        """Take over the records of an unfinished tuning. Returns their trials, which have yet to be finalized."""
        trials = []
        for record in records:
            config = self.cached.allowed.find(record.config, record.id)
            if config is not None and not self.cached.lacked_resources(record):
                self._resumed[record.id] = record
                trials.append(record.trial(config))
        return trials

    def take(self, trial: Trial) -> None:
        """Count a trial that was made ahead of the search."""
        self._resumed[trial.config.id] = self.record(trial)

    def is_untried(self, config: Config) -> bool:
        return config.id not in self.cached.records and config.id not in self._resumed

    def to_repeat(self) -> list[Config]:
        """The stored configs to try again: those in doubt, and the best, which new configs are compared with."""
        return [config for config in self.cached.tried() if config.id not in self._resumed and self._repeats(config)]

    def is_known_to_crash(self, config: Config) -> bool:
        return (record := self.cached.records.get(config.id)) is not None and not self._may_run(record)

    def deserves_retrial(self, config: Config) -> bool:
        """Whether to try a stored config again when the best has failed. Not if this very check has rejected it."""
        record = self.cached.records[config.id]
        return self._may_run(record) and (record.status != "wrong" or record.check != self._settings.check)

    def record(self, trial: Trial) -> Record:
        return Record.of(trial, self._settings.check, self._settings.timeout or DEFAULT_TIMEOUT)

    def new_entry(self, key: Key, result: RunResult, *, seconds: float, is_complete: bool) -> Entry:
        """The entry with these trials added. A stored winner that this call may not use stays the winner."""
        cached, winner, trials = self.cached, self.cached.winner_id, result.trials
        if winner not in cached.records or any(trial.config.id == winner for trial in trials):
            winner = result.winner_id
        records = cached.records | {trial.config.id: self.record(trial) for trial in trials}
        first = next((c.id for c in cached.allowed if c.id not in records or records[c.id].status != "error"), None)
        return Entry(
            key=key,
            timer=self._settings.timer,
            space=cached.allowed.id if is_complete else "",
            declared_count=self._settings.declared_count,
            declared=self._settings.declared,
            seconds=cached.seconds_spent + seconds,
            winner=winner,
            records=tuple(records.values()),
            revision=cached.revision,
            recheck_on=result.recheck_on,
            baseline=first if first in records else None,
            calls=cached.entry.calls if cached.entry else 0,
        )

    def _repeats(self, config: Config) -> bool:
        record, best = self.cached.records[config.id], self.cached.best
        if best is None:  # The configs that lost a vote would only agree with each other.
            return self.deserves_retrial(config) if _is_vote(self._settings.check) else self._may_run(record)
        return config.id == best.id or self.cached.is_in_doubt(record)

    def _may_run(self, record: Record) -> bool:
        return not record.is_dangerous or self.cached.lacked_resources(record)


def is_verified(record: Record, asked: str) -> bool:
    """Whether a trial was checked at least as strictly as the check `asked`."""
    if asked == UNCHECKED:
        return True
    if record.check == asked:
        return asked.startswith((CONSENSUS, BASELINE)) or record.checked != "none"
    return _is_vote(asked) and record.checked in ("reference", "manual")


def _is_vote(check: str) -> bool:
    return check.startswith(CONSENSUS)

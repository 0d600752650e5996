"""What a stored entry is still good for. A stored winner is used only where it is valid."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from autotune.core.config import Config
from autotune.core.config_set import ConfigSet, ConfigView
from autotune.core.entry import Entry, Key, Record
from autotune.core.options import DEFAULT_TIMEOUT
from autotune.core.results import Report, Source, Trial, fastest, ran_out_of_memory

UNCHECKED, CONSENSUS = "off", "consensus"


@dataclass(frozen=True)
class TuningSettings:
    """How the decorator now asks for trials to be timed and checked, how many it allows, and of what configs."""

    timer: str
    check: str
    budget: float
    max_seconds: float
    declared_count: int
    declared: str
    timeout: float | None = None


class Prior:
    """An entry, or the lack of one, as it bears on one call. `own` says that this process made it."""

    def __init__(self, entry: Entry | None, allowed: ConfigView, terms: TuningSettings, *, own: bool) -> None:
        self.entry, self.own = entry, own
        self._allowed, self._terms = allowed, terms
        # Times from another timer cannot be compared with ours. A crash is a crash under any.
        same_timer = entry is not None and entry.timer == terms.timer
        records = [record for record in (entry.records if entry else ()) if same_timer or record.is_dangerous]
        self._records = {record.id: record for record in records}
        self._winner = entry.winner if entry and same_timer else None
        self._resumed: dict[str, Record] = {}
        self.retry: list[Record] = []  # Faults and timeouts that are to be tried again.
        ranked = sorted(
            (record for record in records if record.status == "ok"),
            key=lambda record: (record.id != self._winner, record.us or 0),
        )
        found = (allowed.find(record.config, record.id) for record in ranked)
        self.best = next((config for config in found if config is not None), None)

    @property
    def verified(self) -> bool:
        """Whether there is a best config, checked at least as is now asked."""
        return self.best is not None and self._is_verified(self._records[self.best.id])

    @property
    def sufficient(self) -> bool:
        """Whether the best config can be launched with nothing more to try."""
        if not self.verified or self.entry is None:
            return False
        doubtful = filter(self._is_in_doubt, self._records.values())
        if any(self._allowed.find(record.config, record.id) is not None for record in doubtful):
            return False
        is_covered = self._allowed.id and self._allowed.id == self.entry.space  # Spares a walk of the whole space.
        is_spent = self.budget_left <= 0 or self.seconds_left <= 0
        return bool(is_covered) or is_spent or not any(map(self.is_untried, self._allowed))

    @property
    def objection(self) -> str:
        """Why there is no verified best config in an entry."""
        if self.entry is not None and self.entry.timer != self._terms.timer:
            return f"it was made with another timer ({self.entry.timer}, not {self._terms.timer})"
        if self.best is None:
            return "none of the configs that worked is still declared and allowed for this call"
        return "its winner was not checked as the decorator now asks"

    @property
    def records(self) -> list[Record]:
        return list((self._records | self._resumed).values())

    @property
    def revision(self) -> str | None:
        return self.entry.revision if self.entry else None

    @property
    def failures(self) -> list[Trial]:
        trials = (self._records[config.id].trial(config) for config in self.tried())
        return [trial for trial in trials if trial.status != "ok"]

    @property
    def budget_left(self) -> float:
        return self._terms.budget - len({*(self._records if self._still_counts else ()), *self._resumed})

    @property
    def seconds_left(self) -> float:
        return self._terms.max_seconds - self._seconds_spent

    def tried(self) -> list[Config]:
        """The allowed configs that have a trial."""
        found = (self._allowed.find(record.config, record.id) for record in self._records.values())
        return [config for config in found if config is not None]

    def is_untried(self, config: Config) -> bool:
        return config.id not in self._records and config.id not in self._resumed

    def needs_trial(self, config: Config) -> bool:
        """Of those tried: what is in doubt, and the best so far, to compare the new with."""
        record = self._records[config.id]
        if config.id in self._resumed:
            return False
        if self.best is None:  # Those that lost a vote would only agree with each other.
            return self.deserves_retrial(config) if _is_vote(self._terms.check) else self._may_run(record)
        return config.id == self.best.id or self._is_in_doubt(record)

    def deserves_retrial(self, config: Config) -> bool:
        """For when the best so far has failed. What this very check has caught stays caught."""
        record = self._records[config.id]
        return self._may_run(record) and (record.status != "wrong" or record.check != self._terms.check)

    def is_known_bad(self, config: Config) -> bool:
        """Whether it must not be launched without another trial."""
        return any(
            record.id == config.id and (record.is_dangerous or record.status == "wrong")
            for record in (self.entry.records if self.entry else ())
        )

    @property
    def vote_weights(self) -> dict[str, int]:
        """In a vote, the best so far speaks for all the configs that once agreed with it."""
        if self.best is None or self._records[self.best.id].checked == "none":
            return {}
        return {self.best.id: sum(r.status == "ok" and r.checked != "none" for r in self._records.values())}

    def is_refuted_by(self, trials: Sequence[Trial]) -> bool:
        """Whether these trials show the stored winner to be wrong."""
        return any(trial.config.id == self._winner and trial.status == "wrong" for trial in trials)

    def blank(self) -> Prior:
        """For tuning from scratch: the same entry to replace, with nothing taken from it."""
        blank = copy.copy(self)
        blank.best, blank._records = None, {}
        blank.retry = [record for record in self._records.values() if record.is_dangerous]
        return blank

    def resuming(self, records: Iterable[Record]) -> tuple[Prior, list[Trial]]:
        """With what an unfinished tuning had measured, and those trials, which have yet to be settled."""
        resumed, trials = copy.copy(self), []
        resumed._resumed = {}
        for record in records:
            config = self._allowed.find(record.config, record.id)
            if config is not None and not self._may_go_better(record):
                resumed._resumed[record.id] = record
                trials.append(record.trial(config))
        return resumed, trials

    def updated(self, key: Key, trials: Sequence[Trial], *, seconds: float, is_complete: bool) -> Entry:
        """The entry with these trials in it. A winner that this call may not use stays the winner."""
        records = self._records | {trial.config.id: self.record(trial) for trial in trials}
        winner = self._winner
        if winner not in self._records or any(trial.config.id == winner for trial in trials):
            winner = best.config.id if (best := fastest(trials)) else None
        return Entry(
            key=key,
            timer=self._terms.timer,
            space=self._allowed.id if is_complete else "",
            declared_count=self._terms.declared_count,
            declared=self._terms.declared,
            seconds=self._seconds_spent + seconds,
            winner=winner,
            records=tuple(records.values()),
            revision=self.revision,
        )

    def record(self, trial: Trial) -> Record:
        return Record.of(trial, self._terms.check, self._terms.timeout or DEFAULT_TIMEOUT)

    def report(self, config_set: ConfigSet, source: Source, best: Config) -> Report:
        trials = []
        for record in self._records.values():
            config = config_set.find(record.config, record.id)
            if config is not None or (config := self._allowed.find(record.config, record.id)) is not None:
                trials.append(record.trial(config))
        checked = self._records[best.id].checked
        return Report(best=dict(best), trials=tuple(trials), source=source, checked=checked)

    @property
    def _still_counts(self) -> bool:
        """Whether what was spent counts against the limits. Not if it gave nothing usable, or configs were added."""
        entry, terms = self.entry, self._terms
        if entry is None or self.best is None:
            return False
        return entry.declared == terms.declared or entry.declared_count > terms.declared_count

    @property
    def _seconds_spent(self) -> float:
        return self.entry.seconds if self.entry and self._still_counts else 0.0

    def _may_run(self, record: Record) -> bool:
        return not record.is_dangerous or self._may_go_better(record)

    def _may_go_better(self, record: Record) -> bool:
        """Whether it failed for want of time or memory, of which there may now be more."""
        if record.status == "timeout":
            return (self._terms.timeout or 0) > (record.timeout or 0)
        return record.status == "error" and not self.own and ran_out_of_memory(record.message)

    def _is_in_doubt(self, record: Record) -> bool:
        asked = self._terms.check
        if self._may_go_better(record):
            return True
        if record.status == "wrong":  # A check of the user's own outranks a vote.
            return record.check != asked and asked != UNCHECKED and (_is_vote(record.check) or not _is_vote(asked))
        # A vote needs all its voters. Any other check can wait until a config is about to be used.
        return record.status == "ok" and _is_vote(asked) and not self._is_verified(record)

    def _is_verified(self, record: Record) -> bool:
        asked = self._terms.check
        if asked == UNCHECKED:
            return True
        if record.check == asked:  # A check that could not fail is made again by the next process.
            is_idle = self.own and all(other.checked == "none" for other in self._records.values())
            return _is_vote(asked) or record.checked != "none" or is_idle
        return _is_vote(asked) and record.checked in ("reference", "manual")


def _is_vote(check: str) -> bool:
    return check.startswith(CONSENSUS)

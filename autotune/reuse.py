"""What a stored entry is still good for. A stored winner is used only where it is valid."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass

from autotune.cache.entry import Entry, Key, Record
from autotune.candidates import Allowed, Candidates
from autotune.config import Config
from autotune.results import Report, Source, Trial, fastest

UNCHECKED, CONSENSUS = "off", "consensus"


@dataclass(frozen=True)
class Terms:
    """How the decorator now asks for trials to be timed and checked, how many it allows, and of what configs."""

    timer: str
    check: str
    budget: float
    max_seconds: float
    declared_count: int
    declared: str


class Prior:
    """An entry, or the lack of one, as it bears on one call. `own` says that this process made it."""

    def __init__(self, entry: Entry | None, allowed: Allowed, terms: Terms, *, own: bool) -> None:
        self.entry, self.own = entry, own
        self._allowed, self._terms = allowed, terms
        # Times from another timer cannot be compared with ours.
        records = entry.records if entry and entry.timer == terms.timer else ()
        self._records = {record.id: record for record in records}
        self._winner = entry.winner if entry and records else None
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
    def records(self) -> list[Record]:
        return list(self._records.values())

    @property
    def budget_left(self) -> float:
        return self._terms.budget - (len(self._records) if self._still_counts else 0)

    @property
    def seconds_left(self) -> float:
        return self._terms.max_seconds - self._seconds_spent

    def tried(self) -> list[Config]:
        """The allowed configs that have a trial."""
        found = (self._allowed.find(record.config, record.id) for record in self._records.values())
        return [config for config in found if config is not None]

    def is_untried(self, config: Config) -> bool:
        return config.id not in self._records

    def needs_trial(self, config: Config) -> bool:
        """Of those tried: what is in doubt, and the best so far, to compare the new with."""
        return self.best is None or config.id == self.best.id or self._is_in_doubt(self._records[config.id])

    def deserves_retrial(self, config: Config) -> bool:
        """For when the best so far has failed. What this very check has caught stays caught."""
        record = self._records.get(config.id)
        return record is None or record.status != "wrong" or record.check != self._terms.check

    @property
    def seniority(self) -> dict[str, int]:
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
        return blank

    def updated(self, key: Key, trials: Sequence[Trial], *, seconds: float, is_complete: bool) -> Entry:
        """The entry with these trials in it. A winner that this call may not use stays the winner."""
        records = self._records | {trial.config.id: Record.of(trial, self._terms.check) for trial in trials}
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
            revision=self.entry.revision if self.entry else None,
        )

    def report(self, candidates: Candidates, source: Source, best: Config) -> Report:
        trials = []
        for record in self._records.values():
            config = candidates.find(record.config, record.id)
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

    def _is_in_doubt(self, record: Record) -> bool:
        asked = self._terms.check
        if record.status == "wrong":  # A check of the user's own outranks a vote.
            return record.check != asked and asked != UNCHECKED and (_is_vote(record.check) or not _is_vote(asked))
        # A vote needs all its voters. Any other check can wait until a config is about to be used.
        return record.status == "ok" and _is_vote(asked) and not self._is_verified(record)

    def _is_verified(self, record: Record) -> bool:
        asked = self._terms.check
        if asked == UNCHECKED:
            return True
        if record.check == asked:  # A check that could not fail is made again by the next process.
            return _is_vote(asked) or record.checked != "none" or self.own
        return _is_vote(asked) and record.checked in ("reference", "manual")


def _is_vote(check: str) -> bool:
    return check.startswith(CONSENSUS)

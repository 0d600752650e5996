"""What one signature's trials say about other signatures. A cache entry and a row of a tuned file give the same."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from autotune.core.config import config_id
from autotune.core.entry import Entry, Key
from autotune.core.fingerprint import Json

Encoded = Mapping[str, Json]
Outcome = float | str  # Microseconds, or the status of a failure.

REJECTIONS = ("wrong", "disputed")
BUGS = (*REJECTIONS, "fault", "timeout")
FAILURES = (*BUGS, "error", "skipped")
_MOST_KEPT = 256  # Besides the bugs. This keeps a row within what a spreadsheet's cell holds.


@dataclass(frozen=True, slots=True)
class Times:
    """A signature's configs, each with its outcome. The winner comes first, if there is one."""

    key: Key
    configs: Sequence[Known]
    outcomes: Sequence[Outcome]
    bugs_elsewhere: Sequence[Known] = ()  # In a tuned file: those of the signatures that have no row.

    @classmethod
    def of(cls, entry: Entry) -> Times:
        passed = [record for record in entry.records if record.status == "ok" and entry.winner is not None]
        passed.sort(key=lambda record: (record.id != entry.winner, record.us or 0))
        trials: list[tuple[Encoded, Outcome]] = [(each.config, float(f"{each.us or 0:.5g}")) for each in passed]
        trials += [(record.config, record.status) for record in entry.records if record.status in FAILURES]
        kept = [trial for place, trial in enumerate(trials) if place < _MOST_KEPT or trial[1] in BUGS]
        return cls(entry.key, [known(config) for config, _ in kept], [outcome for _, outcome in kept])

    @property
    def winner(self) -> Known | None:
        return self.configs[0] if self.outcomes and not isinstance(self.outcomes[0], str) else None

    def bugs(self, statuses: Collection[str] = BUGS) -> Iterator[Known]:
        """The configs that were rejected, crashed or hung."""
        return (config for config, outcome in zip(self.configs, self.outcomes, strict=True) if outcome in statuses)

    def shares(self) -> list[float]:
        """Each config's share of the winner's speed, and 0 for a failure. A baseline may win against faster configs."""
        best = float(self.outcomes[0]) if self.winner else 0.0
        return [0.0 if isinstance(us, str) else best / us if us > best else 1.0 for us in self.outcomes]


@dataclass(frozen=True, slots=True)
class Known:
    """An encoded config. In its `id`, 8 and 8.0 are the same, since tools that rewrite JSON confuse them."""

    encoded: Encoded
    id: str


def known(encoded: Encoded) -> Known:
    """The config as one object that all signatures share, since there may be thousands of them."""
    try:
        return _shared(tuple(encoded), *encoded.values())
    except TypeError:  # A value is a list.
        return _known(encoded)


@functools.lru_cache(maxsize=8192, typed=True)
def _shared(names: tuple[str, ...], *values: Json) -> Known:
    return _known(dict(zip(names, values, strict=True)))


def _known(encoded: Encoded) -> Known:
    whole = {name: int(v) if type(v) is float and v.is_integer() else v for name, v in encoded.items() if v is not None}
    return Known(encoded, config_id(whole))

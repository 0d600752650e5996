"""What is launched, or said, when there is no winner and nothing may be measured."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from autotune.cache.entry import Entry, Key
from autotune.config import Config, config_id
from autotune.fingerprint import Json
from autotune.planning import distance
from autotune.reuse import Prior
from autotune.subject import Case
from autotune.tuned_files.serving import winners_of

Winner = tuple[Key, Mapping[str, Json]]


def known_winners(case: Case) -> list[Winner]:
    """Those of this code, device and compiler, for any signature."""
    key = case.key
    winners = [*winners_of(key.kernel), *_winners_in(case.store.neighbours(key))]
    return [winner for winner in winners if not _differences(key, winner[0])]


def in_order_of_promise(case: Case, prior: Prior, winners: Iterable[Winner] = ()) -> Iterator[Config]:
    """Allowed configs that are not known to be bad: this signature's best, its nearest neighbours', then any."""

    def proposals() -> Iterator[Config | None]:
        yield prior.best
        own = _winners_in([prior.entry] if prior.entry else [])
        for _, encoded in sorted([*own, *winners], key=lambda winner: distance(case.key, winner[0])):
            yield case.allowed.find(encoded, config_id(encoded))
        yield from case.allowed

    seen = set()
    for config in proposals():
        if config is not None and config.id not in seen and not prior.is_condemned(config):
            seen.add(config.id)
            yield config


def why_missed(case: Case, prior: Prior) -> str:
    """Why the nearest thing to a winner for this call is not one."""
    key = case.key
    if prior.entry is not None:
        return f"Its entry does not fit: {prior.objection}."
    keys = [other for other, _ in (*winners_of(key.kernel), *_winners_in(case.store.namesakes(key)))]
    if not keys:
        return f"Nothing is stored for this kernel; looked for {case.store.describe(key)}."
    # An entry for this very signature shows best what changed between tuning and now.
    nearest = min(keys, key=lambda k: (k.signature != key.signature, len(_differences(key, k)), distance(key, k)))
    differences = _differences(key, nearest)
    if nearest.signature != key.signature:
        differences.append(f"another signature, {nearest.shown_signature}")
    if not differences:
        return "Its row in a tuned file cannot be used."
    return f"The nearest entry is for {', and '.join(differences)}."


def _winners_in(entries: Iterable[Entry]) -> Iterator[Winner]:
    return ((entry.key, record.config) for entry in entries for record in entry.records if record.id == entry.winner)


def _differences(ours: Key, theirs: Key) -> list[str]:
    here, there = vars(ours), vars(theirs)
    labels = {"code": "other code", "device": "another device", "compiler": "another compiler"}
    return [f"{label} ({there[part]}, not {here[part]})" for part, label in labels.items() if here[part] != there[part]]

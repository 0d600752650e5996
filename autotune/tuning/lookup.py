"""What is launched, or said, when there is no winner and nothing may be measured."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping

from autotune.base import log
from autotune.core.config import Config, config_id
from autotune.core.config_set import ConfigSet
from autotune.core.entry import Entry, Key
from autotune.core.faults import describe
from autotune.core.fingerprint import Json
from autotune.core.results import Trial, reasons
from autotune.store.cache import Store
from autotune.store.tuned_files.index import winners_of
from autotune.tuning.cache_policy import Prior
from autotune.tuning.request import Chosen, Request, Selection
from autotune.tuning.search_plan import distance

Winner = tuple[Key, Mapping[str, Json]]


class Neighbourhood(dict[tuple[str, str], list[Winner]]):
    """A kernel's winners for any signature, by device and compiler. Read once, since a server may miss often."""

    def around(self, request: Request) -> list[Winner]:
        key = request.key
        if (winners := self.get(place := (key.device, key.compiler))) is None:
            known = [*winners_of(key.kernel), *_winners_in(request.store.neighbours(key))]
            winners = self[place] = [winner for winner in known if not _differences(key, winner[0])]
        return winners


def on_a_miss(request: Request, prior: Prior, neighbourhood: Neighbourhood) -> Chosen:
    """In the modes "cached" and "strict"."""
    signature = request.key.shown_signature
    if request.mode.name == "strict":
        why = _why_missed(request, prior)
        raise request.spec.failure(f'has no stored winner for {signature}, and the mode is "strict". {why}')
    selection, built = first_legal(request, _in_order_of_promise(request, prior, neighbourhood.around(request)))
    log.info(f"{request.spec.name}: nothing is stored for {signature}, so it runs with {selection.config}")
    return selection, built


def temporary_fallback(request: Request, prior: Prior, *, warn: bool) -> Chosen:
    """For a call that cannot be measured, though the next may be."""
    spec, (selection, built) = request.spec, first_legal(request, _in_order_of_promise(request, prior))
    if warn:
        obstacle = spec.obstacle(request.call)
        log.warn(
            f"{spec.name} cannot be tuned {obstacle}, and runs with {selection.config}. Call it once beforehand.",
            once=(spec.name, spec.code.digest, "stopgap"),
        )
    return dataclasses.replace(selection, cacheable=False), built


def proven_first(config_set: ConfigSet, key: Key, store: Store) -> Iterator[Config]:
    """The declared configs, after one that has won for some signature, and so is known to be safe to build."""
    winners = itertools.chain(winners_of(key.kernel), _winners_in(store.neighbours(key)))
    found = (config_set.find(encoded, config_id(encoded)) for _, encoded in winners)
    yield from itertools.islice((config for config in found if config is not None), 1)
    yield from config_set


def first_legal(request: Request, configs: Iterable[Config]) -> Chosen:
    trials = []
    for config in configs:
        try:
            return Selection.unmeasured(config), request.spec.build(config, request.call)
        except Exception as error:
            trials.append(Trial(config=config, status="error", message=describe(error)))
    if trials:
        raise request.spec.failure(f"has no config that compiles:\n{reasons(trials)}", trials)
    request.require_configs()
    raise request.spec.failure("has no config to launch: each has been wrong, crashed or hung")


def _in_order_of_promise(request: Request, prior: Prior, winners: Iterable[Winner] = ()) -> Iterator[Config]:
    """Allowed configs that are not known to be bad: this signature's best, its nearest neighbours', then any.

    Those that were running when a tuning ended come last.
    """

    def proposals() -> Iterator[Config | None]:
        yield prior.best
        own = _winners_in([prior.entry] if prior.entry else [])
        for _, encoded in sorted([*own, *winners], key=lambda winner: distance(request.key, winner[0])):
            yield request.allowed.find(encoded, config_id(encoded))
        yield from request.allowed

    left = request.store.journal(request.key, "", is_ours=False).recovered
    seen, doubted = {id for id, record in left.records.items() if record.is_dangerous}, []
    for config in proposals():
        if config is not None and config.id not in seen and not prior.is_known_bad(config):
            seen.add(config.id)
            if config.id in left.suspects and config is not prior.best:
                doubted.append(config)
            else:
                yield config
    yield from doubted


def _why_missed(request: Request, prior: Prior) -> str:
    """Why the nearest thing to a winner for this call is not one."""
    key = request.key
    if prior.entry is not None:
        return f"Its entry does not fit: {prior.objection}."
    keys = [other for other, _ in (*winners_of(key.kernel), *_winners_in(request.store.entries_for_kernel(key)))]
    if not keys:
        return f"Nothing is stored for this kernel; looked for {request.store.describe(key)}."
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

"""Finds a call's config without measuring anything, and without waiting for a tuning. `SOURCES` has the order."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator

from autotune.base import log, tally
from autotune.core.config import Config, config_id
from autotune.core.config_set import ConfigSet
from autotune.core.entry import Entry, Key, distance
from autotune.core.faults import describe
from autotune.core.results import Trial, TuningError, reasons
from autotune.runners.in_process import tunings_under_way
from autotune.store.cache import Store
from autotune.store.tuned_files.index import winners_of
from autotune.tuning.request import Request
from autotune.tuning.tuned_rows import neighbours_config, usable_rows
from autotune.tuning.winners import Selection, StoredWinner


def lookup(request: Request) -> Selection | None:
    """The selection of the first source that has one, or None if the call has to be tuned."""
    return next(filter(None, (source(request) for source in SOURCES)), None)


def single_config(request: Request) -> Selection | None:
    only = request.only_config() if request.spec.config_set.is_single else None
    return None if only is None else Selection.unmeasured(only)


def mode_off(request: Request) -> Selection | None:
    return _first_that_compiles(request, request.defaults) if request.policy.mode == "off" else None


def tuned_files(request: Request) -> Selection | None:
    if request.policy.mode == "retune" or request.policy.is_supervised:
        return None
    usable = (Selection(config, report) for config, report in usable_rows(request) if not request.is_broken(config))
    return _for_key(request, next(usable, None))


def cache_entry(request: Request) -> Selection | None:
    if request.is_retuning or not request.accepts(cached := request.cached):
        return None
    if cached.entry is not None and request.winners.add_entry(request.key, cached.entry):
        request.log_loaded(cached)
    selection = request.select(cached)
    if not request.policy.measures and selection.report.checked == "none" and request.spec.options.check:
        log.warn(
            f"{request.key.kernel}: the winner for {request.key.shown_signature} was stored unchecked. Tune it on real "
            "data, with a reference if the configs disagree.",
            once=(request.key.kernel, "unchecked entry"),
        )
    return selection


def full_form(request: Request) -> Selection | None:
    """The stored winner of this call with all its arguments, if the kernel has a `__full_signature__` to give that.

    It comes after the call's own stored winner, which an earlier release may have tuned.
    """
    complete = getattr(request.spec.backend.fn, "__full_signature__", None)
    if complete is None or request.policy.is_supervised:  # A batch worker needs a row for the call's own signature.
        return None
    full = dataclasses.replace(request, signature=complete(request.signature))
    selection = tuned_files(full) or cache_entry(full)
    return selection and dataclasses.replace(selection, key_id=request.key.id, entry=None)


def own_trial(request: Request) -> Selection | None:
    """For a function that calls itself while it is being tuned: the config under trial."""
    launcher = tunings_under_way.get().get(request.key.id) if tunings_under_way.get() else None
    if launcher is None or launcher.config is None:
        return None
    return dataclasses.replace(Selection.unmeasured(launcher.config), cacheable=False)


def only_allowed(request: Request) -> Selection | None:
    only = request.only_config()
    return None if only is None or request.cached.is_known_bad(only) else _for_key(request, Selection.unmeasured(only))


def left_alone(request: Request) -> Selection | None:
    """The call site's own config, for a launch that is not safe to repeat or to vary."""
    if (call_site := request.spec.call_site) is None:
        return None
    try:
        selection = _first_that_compiles(request, request.defaults)
    except TuningError:
        if request.spec.options.reference or not request.spec.options.check:  # Other configs can do without it.
            return None
        raise
    assert selection.compiled is not None
    if (reason := call_site.why_not_tuned(request.call, selection.compiled)) is None:
        return None
    tally.leave(request.spec.backend.original, reason)
    return selection


def mode_strict(request: Request) -> None:
    if request.policy.mode == "strict":
        problem = f'has no stored winner for {request.key.shown_signature}, and the mode is "strict".'
        raise request.spec.failure(f"{problem} {_why_missed(request)}")


def nearest_winner(request: Request) -> Selection | None:
    """In the mode "cached": the winner of the most similar signature."""
    if request.policy.measures:
        return None
    key = request.key

    def read() -> list[StoredWinner]:
        return [each for each in _other_winners(key, request.store) if not _differences(key, each[0])]

    selection = _first_that_compiles(request, _safe_configs(request, request.winners.neighbours(key, read)))
    log.info(f"{key.kernel}: nothing is stored for {key.shown_signature}, so it runs with {selection.config}")
    return _for_key(request, selection)


def temporary_fallback(request: Request) -> Selection | None:
    """A config for a call that cannot be measured. It is not remembered, so that the next call can be tuned."""
    spec = request.spec
    if request.may_measure and not (reason := spec.cannot_measure_reason(request.call)):
        return None
    selection = _first_that_compiles(request, _safe_configs(request))
    if request.may_measure:
        log.warn(
            f"{spec.name} cannot be tuned {reason}, and runs with {selection.config}. Call it once beforehand.",
            once=(spec.name, spec.code.digest, "temporary fallback"),
        )
    return dataclasses.replace(selection, cacheable=False)


SOURCES: tuple[Callable[[Request], Selection | None], ...] = (
    single_config,
    mode_off,
    own_trial,
    tuned_files,
    cache_entry,
    full_form,
    only_allowed,
    left_alone,
    mode_strict,
    nearest_winner,
    temporary_fallback,
)


def proven_first(config_set: ConfigSet, key: Key, store: Store) -> Iterator[Config]:
    """A config that has won for some signature, and so is known to be safe to build; then all declared configs."""
    found = (config_set.find(encoded, config_id(encoded)) for _, encoded in _other_winners(key, store))
    yield from itertools.islice((config for config in found if config is not None), 1)
    yield from config_set


def _for_key(request: Request, selection: Selection | None) -> Selection | None:
    return selection and dataclasses.replace(selection, key_id=request.key.id)


def _first_that_compiles(request: Request, configs: Iterable[Config]) -> Selection:
    trials = []
    for config in configs:
        try:
            return Selection.unmeasured(config, request.spec.build(config, request.call))
        except Exception as error:
            trials.append(Trial(config=config, status="error", message=describe(error)))
    if trials:
        raise request.spec.failure(f"has no config that compiles:\n{reasons(trials)}", trials)
    request.require_configs()
    raise request.spec.failure("has no config to launch: each has been wrong, crashed or hung")


def _safe_configs(request: Request, neighbours: Iterable[StoredWinner] = ()) -> Iterator[Config]:
    """The allowed configs that are not known to be bad: this signature's best, its nearest neighbours', then any.

    Configs that were running when an earlier tuning was cut off come last.
    """
    cached, key = request.cached, request.key

    def proposals() -> Iterator[Config | None]:
        yield cached.best
        own = _winners_in([cached.entry] if cached.entry else [])
        for other, encoded in sorted([*own, *neighbours], key=lambda winner: distance(key, winner[0])):
            if request.may_borrow_from(other):
                yield neighbours_config(encoded, request)
        yield from request.defaults

    unfinished = request.store.journal(key, "", is_ours=False).recovered
    seen, suspects = {id for id, record in unfinished.records.items() if record.is_dangerous}, []
    for config in proposals():
        if config is not None and config.id not in seen and not cached.is_known_bad(config):
            seen.add(config.id)
            if config.id in unfinished.suspects and config is not cached.best:
                suspects.append(config)
            else:
                yield config
    yield from suspects


def _other_winners(key: Key, store: Store) -> Iterator[StoredWinner]:
    return itertools.chain(winners_of(key.kernel), _winners_in(store.neighbours(key)))


def _why_missed(request: Request) -> str:
    """Why the nearest stored winner does not apply to this call."""
    key = request.key
    if request.cached.entry is not None:
        return f"Its entry does not fit: {request.cached.why_not_verified}."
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


def _winners_in(entries: Iterable[Entry]) -> Iterator[StoredWinner]:
    return ((entry.key, record.config) for entry in entries for record in entry.records if record.id == entry.winner)


def _differences(ours: Key, theirs: Key) -> list[str]:
    here, there = vars(ours), vars(theirs)
    labels = {"code": "other code", "device": "another device", "compiler": "another compiler"}
    return [f"{label} ({there[part]}, not {here[part]})" for part, label in labels.items() if here[part] != there[part]]

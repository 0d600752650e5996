"""Finds a call's config without measuring anything, and without waiting for a tuning. `SOURCES` has the order."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator

from autotune.base import log, tally
from autotune.core.config import Config, config_id
from autotune.core.config_set import ConfigSet
from autotune.core.entry import Key
from autotune.core.faults import describe
from autotune.core.results import Trial, TuningError, reasons
from autotune.core.times import Times, known
from autotune.runners.in_process import tunings_under_way
from autotune.store.cache import Store
from autotune.store.tuned_files.index import limit_for, working_rows
from autotune.tuning import prediction_check
from autotune.tuning.misses import why_missed
from autotune.tuning.predictions import ranked_configs
from autotune.tuning.request import Request
from autotune.tuning.tuned_rows import neighbours_config, usable_rows
from autotune.tuning.winners import Selection


def lookup(request: Request) -> Selection | None:
    """The selection of the first source that has one, or None if the call has to be tuned."""
    return next(filter(None, (source(request) for source in SOURCES)), None)


def single_config(request: Request) -> Selection | None:
    only = request.only_config() if request.spec.config_set.is_single else None
    return None if only is None else Selection.unmeasured(only)


def mode_off(request: Request) -> Selection | None:
    return first_that_compiles(request, request.defaults) if request.policy.mode == "off" else None


def tuned_files(request: Request) -> Selection | None:
    if request.policy.mode == "retune" or request.policy.is_supervised:
        return None
    usable = (Selection(config, report) for config, report in usable_rows(request) if not request.is_broken(config))
    return _for_key(request, next(usable, None))


def cache_entry(request: Request) -> Selection | None:
    if request.is_retuning or not request.accepts(cached := request.cached):
        return None
    if (config := _best_within_limit(request)) is None:
        return None
    if cached.entry is not None and request.winners.add_entry(request.key, cached.entry):
        request.log_loaded(cached)
    selection = request.select(cached, config)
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
        selection = first_that_compiles(request, request.defaults)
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
        tally.miss(request.spec.backend.original, request.key.id)
        problem = f'has no stored winner for {request.key.shown_signature}, and the mode is "strict".'
        raise request.spec.failure(f"{problem} {why_missed(request)}")


def predicted(request: Request) -> Selection | None:
    """In the mode "cached": the config that the other signatures' times suggest."""
    if request.policy.measures:
        return None
    spec, key = request.spec, request.key
    needs_check = prediction_check.wants_check(request)
    can_check = needs_check and request.may_measure and not spec.cannot_measure_reason(request.call)
    selection = prediction_check.first_that_passes(request, ranked_configs(request)) if can_check else None
    selection = selection or first_that_compiles(request, ranked_configs(request))
    tally.miss(spec.backend.original, key.id)
    missed = f"{key.kernel}: nothing is stored for {key.shown_signature}, so it runs with {selection.config}"
    log.info(missed)
    log.warn(f"{missed}. AUTOTUNE_LOG=INFO shows this kernel's other misses.", once=(key.kernel, key.code, "miss"))
    # A check that this call has to skip is left for the next call.
    return dataclasses.replace(selection, key_id=key.id, cacheable=can_check or not needs_check)


def temporary_fallback(request: Request) -> Selection | None:
    """A config for a call that cannot be measured. It is not remembered, so that the next call can be tuned."""
    spec = request.spec
    if request.may_measure and not (reason := spec.cannot_measure_reason(request.call)):
        return None
    if request.may_measure and request.policy.mode == "background" and spec.backend.device(request.call).capturing():
        return None  # That mode has a fallback of its own, and needs no warning.
    selection = first_that_compiles(request, ranked_configs(request))
    if request.may_measure:
        log.warn(
            f"{spec.name} cannot be tuned {reason}, and runs with {selection.config}. "
            "Call it once beforehand, in a way that can be tuned.",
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
    predicted,
    temporary_fallback,
)


def proven_first(config_set: ConfigSet, key: Key, store: Store) -> Iterator[Config]:
    """A config that has won for some signature, and so is known to be safe to build; then all declared configs."""
    stored = itertools.chain(
        (placed.times for placed in working_rows(key.kernel)), map(Times.of, store.neighbours(key))
    )
    winners = (times.winner.encoded for times in stored if times.winner)
    found = (config_set.find(encoded, config_id(encoded)) for encoded in winners)
    yield from itertools.islice((config for config in found if config is not None), 1)
    yield from config_set


def _best_within_limit(request: Request) -> Config | None:
    """The entry's best config. While serving, one that `--max-configs` kept, unless none of those is legal."""
    cached = request.cached
    if request.policy.measures or cached.entry is None or not (limit := limit_for(request.key)):
        return cached.best
    for record in cached.entry.stand_ins():
        config = request.allowed.find(record.config, record.id) if known(record.config).id in limit else None
        if config is not None and not request.is_broken(config):
            return config
    return None if any(neighbours_config(config.encoded, request) for config in limit.values()) else cached.best


def _for_key(request: Request, selection: Selection | None) -> Selection | None:
    return selection and dataclasses.replace(selection, key_id=request.key.id)


def first_that_compiles(request: Request, configs: Iterable[Config]) -> Selection:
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

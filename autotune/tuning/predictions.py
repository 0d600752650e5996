"""Ranks the configs for a call that has no winner, from what is stored for the kernel's other signatures."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator

from autotune.base import log
from autotune.core.changes import changes
from autotune.core.config import Config
from autotune.core.entry import Entry, Key
from autotune.core.times import BUGS, Known, Times, known
from autotune.prediction.predictor import Predictor
from autotune.store.tuned_files.index import limit_for, working_rows
from autotune.store.tuned_files.rows import canonical
from autotune.tuning.request import Request
from autotune.tuning.tuned_rows import neighbours_config

_SETTLED = 8  # A fit stays good until one in this many of its signatures is new.


def ranked_configs(request: Request) -> Iterator[Config]:
    """The configs that a call may launch with no trial, the likely fastest first.

    They are this signature's best, the predicted, and then `request.defaults`. Those that were wrong or crashed at this
    signature are left out. Those that were at another, or were running when a tuning was cut off, come last.
    """
    cached, risky = request.cached, _stored(request).risky
    unfinished = request.store.journal(request.key, "", is_ours=False).recovered
    seen, suspects, last = {id for id, record in unfinished.records.items() if record.is_dangerous}, [], []
    for config in _within_limit_first(request):
        if config.id in seen or cached.is_known_bad(config):
            continue
        seen.add(config.id)
        if config is not cached.best and known(config.encoded).id in risky:
            last.append(config)
        elif config is not cached.best and config.id in unfinished.suspects:
            suspects.append(config)
        else:
            yield config
    yield from suspects + last


def opening(request: Request) -> Iterator[Config]:
    """The predicted configs, for a search to start with. It checks them, so they may come from any signature."""
    stored = _stored(request)
    own, others = stored.older(request)
    every = itertools.chain(own, stored.predictor(None).ranked(request.signature), others)
    ranked = _distinct(config for config in every if config.id not in stored.wrong)
    yield from (found for config in ranked if (found := neighbours_config(config.encoded, request)) is not None)


def refit(request: Request) -> None:
    """Fit again, if enough has changed, for the calls of the mode "background", which do not wait for that."""
    kept = request.winners.last_derived
    if not isinstance(last := kept.get(_name(request)), _Stored) or _SETTLED * len(last.changed()) > last.size:
        (fresh := _fresh(request)).predictor(_fixed_part(request))
        kept[_name(request)] = fresh


def _within_limit_first(request: Request) -> Iterator[Config]:
    if limit := limit_for(request.key):
        yield from (config for config in _borrowed(request) if known(config.encoded).id in limit)
    yield from _borrowed(request)
    yield from request.defaults


def _borrowed(request: Request) -> Iterator[Config]:
    if (best := request.cached.best) is not None:
        yield best
    own = Times.of(request.cached.entry).winner if request.cached.entry else None  # Another timer may have chosen it.
    stored = _stored(request)
    # A winner of other code has not been held to this code's baseline.
    older, older_others = ((), ()) if request.spec.settings.has_baseline else stored.older(request)
    present = stored.predictor(_fixed_part(request)).ranked(request.signature)
    for configs in [own] if own else [], older, present, older_others:
        for config in configs:
            if (found := neighbours_config(config.encoded, request)) is not None:
                if configs is older or configs is older_others:
                    _warn_of_older(request, stored.older_key)
                yield found


def _fixed_part(request: Request) -> str | None:
    return request.fixed_part(request.key) if request.spec.settings.has_baseline else None


def _warn_of_older(request: Request, older: Key) -> None:
    key = request.key
    log.warn(
        f"{key.kernel}: its stored winners are stale, and serve only as fallbacks until it is tuned again: "
        f"{changes(older, key)}.",
        once=(key.kernel, key.code, "miss"),
    )


def _distinct(configs: Iterable[Known]) -> Iterator[Known]:
    seen = set[str]()
    return (config for config in configs if config.id not in seen and not seen.add(config.id))  # type: ignore[func-returns-value]


class _Stored:
    """The times of a kernel's signatures on one device, and the predictors that are fitted to them."""

    def __init__(self, request: Request) -> None:
        key, self._winners, self._seen = request.key, request.winners, request.winners.entries()
        rows = () if request.policy.is_supervised else working_rows(key.kernel)
        entries = (entry for entry in request.store.entries_for_kernel(key) if entry.key.id != key.id)
        own = [request.cached.entry] if request.cached.entry else []  # The next request is for another signature.
        from_files = (placed.times for placed in rows)
        # A function raises only as it runs. Other kernels do so as they are built, and the next config takes over.
        self._statuses = (*BUGS, "error") if request.spec.backend.kind == "function" else BUGS
        tuned: dict[str, Times] = {}
        builds: dict[tuple[str, str, str], dict[str, Times]] = defaultdict(dict)
        self.wrong: set[str] = set()  # On any device, since a config that is wrong on one is likely wrong on all.
        self.risky: set[str] = set()  # Those, and the others that a launch with no trial should avoid.
        for times in itertools.chain(from_files, map(Times.of, itertools.chain(entries, own))):
            if times.key.code in (key.code, request.spec.former_code):
                self.wrong.update(config.id for config in times.bugs())
            self.risky.update(config.id for config in (*times.bugs(self._statuses), *times.bugs_elsewhere))
            if times.winner and not request.is_built_alike(times.key) and times.key.device == key.device:
                builds[times.key.build].setdefault(canonical(times.key.signature), times)
            elif times.winner and times.key.device == key.device:
                # A released file has only the winner of an entry that may still be in the cache.
                first = tuned.setdefault(signature := canonical(times.key.signature), times)
                if len(first.configs) == 1 and first.winner == times.winner:
                    tuned[signature] = times
        self._groups: dict[str | None, list[Times]] = defaultdict(list, {None: list(tuned.values())})
        for times in tuned.values() if request.spec.settings.has_baseline else ():
            self._groups[request.fixed_part(times.key)].append(times)
        self._predictors: dict[str | None, Predictor] = {}
        # Of the earlier code and compilers, the most alike, and of those the one that was tuned most.
        self._older = max(
            (each for _, each in sorted(builds.items())), key=functools.partial(_likeness, key), default={}
        )
        self.older_key = next((times.key for times in self._older.values()), key)
        self._earlier, self.size = request.winners.predictors, len(tuned) + len(self._older)

    def changed(self) -> list[Entry]:
        """The entries that this process has got since."""
        return [now.entry for id, now in self._winners.entries().items() if self._seen.get(id) is not now]

    def with_new_bugs(self) -> "_Stored":
        failures = (record for entry in self.changed() for record in entry.records if record.status in self._statuses)
        self.risky = self.risky | {known(record.config).id for record in failures}
        return self

    def older(self, request: Request) -> tuple[list[Known], Iterator[Known]]:
        """What an earlier build found: its best for this very signature, and then its prediction."""
        own = self._older.get(canonical(request.signature))
        shares = [(-share, at) for at, share in enumerate(own.shares() if own else ()) if share]
        best = [own.winner, *(own.configs[at] for _, at in sorted(shares))] if own and own.winner else []

        def predicted() -> Iterator[Known]:
            yield from self._older_predictor.ranked(request.signature)

        return best, predicted()

    @functools.cached_property
    def _older_predictor(self) -> Predictor:
        return Predictor(list(self._older.values()))

    def predictor(self, fixed_part: str | None) -> Predictor:
        """The predictor over the winners of the signatures with this fixed part; with None, over everything."""
        if fixed_part not in self._groups:
            return Predictor([])
        if fixed_part not in self._predictors:
            tuned, predictor = self._groups[fixed_part], self._earlier.get(fixed_part)
            if predictor is None or not predictor.is_fitted_to(tuned):
                predictor = self._earlier[fixed_part] = Predictor(tuned, winners_only=fixed_part is not None)
            self._predictors[fixed_part] = predictor
        return self._predictors[fixed_part]


def _likeness(key: Key, build: dict[str, Times]) -> tuple[int, int]:
    other = next(iter(build.values())).key
    return sum(other.parts.get(name) == part for name, part in key.parts.items()) + (other.code == key.code), len(build)


def _stored(request: Request) -> _Stored:
    last = request.winners.last_derived.get(_name(request)) if request.policy.mode == "background" else None
    return last.with_new_bugs() if isinstance(last, _Stored) and last.size >= _SETTLED else _fresh(request)


def _fresh(request: Request) -> _Stored:
    return request.winners.derived(_name(request), lambda: _Stored(request))


def _name(request: Request) -> Hashable:
    return _Stored, request.key.build, request.spec.options.is_exact, request.policy.is_supervised

"""`KernelSpec` and `Request`: a kernel to tune, and one call of that kernel."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from autotune.base import log, settings
from autotune.core.call import Call
from autotune.core.config import Config
from autotune.core.config_set import ConfigSet, ConfigView
from autotune.core.entry import Entry, Key
from autotune.core.fingerprint import Fingerprint, Json, code_hash, combined_hash, digest, fingerprint
from autotune.core.former_hashes import as_former
from autotune.core.options import Options
from autotune.core.protocols import Backend, Compiled
from autotune.core.results import Report, Trial, TuningError
from autotune.runners import locks
from autotune.runners.checks.inputs import is_placeholder, with_members
from autotune.runners.claims import is_borrowing
from autotune.runners.request import Slice
from autotune.runners.timers import timer_id
from autotune.store.cache import FileStore, Store
from autotune.store.tuned_files.rows import canonical
from autotune.tuning.cache_policy import BASELINE, CONSENSUS, UNCHECKED, CacheLookup, TuningSettings
from autotune.tuning.policy import Policy
from autotune.tuning.winners import KnownEntry, Selection, Winners
from profiler.tensors import arrays_in, has_data, leaves_in

_NOTHING_AFTER_PRUNING = "Autotuner error: No valid autotuner configs after pruning."  # Programs match Triton's words.


@dataclass(frozen=True)
class CallSite:
    """What is special about a kernel whose calls bring their own config, which comes first among the allowed ones."""

    sizes: Collection[str]  # The arguments in which a call may differ from one whose winner it borrows.
    why_not_tuned: Callable[[Call, Compiled], str | None]  # Gets the call's own config, compiled.


@dataclass(frozen=True)
class KernelSpec:
    """A kernel and its tuning options. Fingerprints are computed at the first call, when the kernel's helpers exist."""

    name: str
    backend: Backend
    options: Options
    config_set: ConfigSet
    error: type[TuningError]
    call_site: CallSite | None = None
    wrapped: object = None  # The kernel that identifies the code, if `backend.fn` was put around it later.

    @functools.cached_property
    def code(self) -> Fingerprint:
        return fingerprint(self.wrapped or self.backend.fn, beside=self._all_code)

    @functools.cached_property
    def former_code(self) -> str:
        """The hash that the first release stored for this code, which covers its docstrings."""
        if not self.code.has_prose:
            return self.code.digest
        return fingerprint(self.wrapped or self.backend.fn, beside=self._all_code, prose=True).digest

    @property
    def settings(self) -> TuningSettings:
        timeout, exact = self.options.time_limit, self.options.is_exact
        has_baseline = exact or self.call_site is not None
        return dataclasses.replace(self._fixed_settings, timeout=timeout, exact=exact, has_baseline=has_baseline)

    def under(self, policy: Policy) -> KernelSpec:
        """This spec with the policy's overrides in its options."""
        if not policy.overrides:
            return self
        changed = dataclasses.replace(self, options=dataclasses.replace(self.options, **policy.overrides))
        vars(changed).update(code=self.code, former_code=self.former_code)
        return changed

    def key(self, call: Call, signature: Mapping[str, Json]) -> Key:
        variables = {f"${name}": value for name, value in getattr(self.backend, "variables", dict)().items()}
        identity, parts = vars(self.backend.identity(call)), {**self.code.parts, **variables}
        return Key(kernel=self.name, code=self.code.digest, signature=signature, parts=parts, **identity)

    def spellings(self, key: Key) -> list[Key]:
        """A key, and then the other keys under which a release has stored the very same thing."""
        compilers = dict.fromkeys([key.compiler, *sorted(getattr(self.backend, "former_compilers", set)())])
        signatures = {canonical(each): each for each in (key.signature, as_former(key.signature))}.values()
        every = itertools.product(dict.fromkeys([key.code, self.former_code]), compilers, signatures)
        return [dataclasses.replace(key, code=code, compiler=name, signature=each) for code, name, each in every]

    def store(self, winners: Winners) -> Store:
        _ = self._fixed_settings  # Stored hashes of docstrings are recognised only after this.
        return FileStore(settings.cache_dir()) if self.options.cache_results else winners.memory_store

    def build(self, config: Config, call: Call) -> Compiled:
        with locks.compiling(wait=False):
            compiled = self.backend.build(config, call)
        compiled.load()
        return compiled

    def cannot_measure_reason(self, call: Call) -> str | None:
        """Why nothing can be measured on this call, or None if it can be."""
        for name, value in call.named.items():
            if any(map(_is_plain_iterator, leaves_in(value))):
                return f"while {name} holds an iterator, which one trial would use up (pass a list)"
        return self.cannot_read_reason(call)

    def cannot_read_reason(self, call: Call) -> str | None:
        """Why the values of this call's tensors cannot be read, or None if they can be."""
        if self.backend.device(call).capturing():
            return "while a graph is being captured"
        if is_borrowing():
            return "in a thread that a tuning waits for, unless the thread is run by contextvars.copy_context().run"
        return None if all(map(has_data, arrays_in(call.named))) else "on fake or meta tensors, or under torch.func"

    def can_recheck(self, call: Call, placeholders: Sequence[str]) -> bool:
        """Whether an argument that held placeholder values at tuning has real values in this call."""
        if not placeholders or not (self.options.check or self.options.is_exact) or self.cannot_measure_reason(call):
            return False
        named = with_members(call.named)
        return not all(is_placeholder(named[name]) for name in placeholders if name in named)

    def failure(self, problem: str, trials: Iterable[Trial] = ()) -> TuningError:
        report = Report(best={}, trials=tuple(trials), source="tuned", checked="none")
        return self.error(f"{self.name} {problem}", report)

    @functools.cached_property
    def _fixed_settings(self) -> TuningSettings:
        options, config_set = self.options, self.config_set
        budget = options.budget_for(is_list=isinstance(config_set.declared, list))
        timer, seconds = timer_id(options, self._all_code), options.max_seconds or math.inf
        skips = options.strategy != "exhaustive"
        return TuningSettings(timer, self._check_id(), budget, seconds, *config_set.extent, skips=skips)

    @property
    def _all_code(self) -> list[object]:
        return [self.wrapped or self.backend.fn, *self.options.functions, *self.config_set.hooks]

    def _check_id(self) -> str:
        options = self.options
        if not options.check:
            return UNCHECKED
        settings: tuple[object, ...] = options.outputs, options.rtol, options.atol, options.max_mismatch or None
        if self.call_site and options.buckets:  # A winner for a bucket was not checked at the size that names it.
            settings += (sorted(options.buckets),)
        if not options.checks_explicitly:
            kind = BASELINE if self.call_site else CONSENSUS
            return f"{kind}#{digest(repr(settings))}" if settings != (None,) * len(settings) else kind
        callbacks = options.reference, options.manual_check
        code = [callback and code_hash(callback.fn, beside=self._all_code) for callback in callbacks]
        return f"explicit#{combined_hash(repr((code, settings)))}"


@dataclass(frozen=True)
class Request:
    """One call that needs a config, with everything that decides which config it gets."""

    spec: KernelSpec
    policy: Policy
    winners: Winners
    call: Call
    signature: Mapping[str, Json]
    allowed: ConfigView
    may_measure: bool = True  # False when the call only compiles, as under `warmup=True`.
    afresh: bool = False  # True for `tune()`, which ignores all that is stored.
    broken: Config | None = None  # A config that was chosen before, and does not compile for this call.
    slice: Slice | None = None  # The part of a background tuning that this call makes.
    only: Sequence[Config] = ()  # These are tried beside the stored winner, in place of a search.

    @functools.cached_property
    def key(self) -> Key:
        return self.spec.key(self.call, self.signature)

    @functools.cached_property
    def spellings(self) -> list[Key]:
        return self.spec.spellings(self.key)

    def is_built_alike(self, other: Key) -> bool:
        return other.build == self.key.build or any(other.build == key.build for key in self.spellings)

    @functools.cached_property
    def store(self) -> Store:
        return self.spec.store(self.winners)

    @functools.cached_property
    def cached(self) -> CacheLookup:
        """What the key's entry offered when the request first looked."""
        return self.look_up(reload=self.is_retuning)

    @property
    def defaults(self) -> Iterable[Config]:
        """The configs that would run without tuning. The first of them that works is the baseline."""
        return itertools.islice(self.allowed, 1) if self.spec.call_site else self.allowed

    def fixed_part(self, key: Key) -> str:
        """The part of a signature that must equal this call's for its winner to run here with no check."""
        if not self._settings.has_baseline:
            return ""
        sizes = self.spec.call_site.sizes if self.spec.call_site and not self._settings.exact else ()
        given = ((path, value) for path, value in key.signature.items() if value is not None)
        return canonical({p: v for p, v in given if p.partition(".")[0] not in sizes or p.endswith(".dtype")})

    @functools.cached_property
    def _settings(self) -> TuningSettings:
        return self.spec.settings

    @property
    def is_retuning(self) -> bool:
        is_done = self.winners.retuned_under.get(self.key.id) is self.policy
        return self.afresh or (self.policy.mode == "retune" and not is_done)

    def look_up(self, *, reload: bool) -> CacheLookup:
        """Judge the key's entry. The store is read only if the entry is not in memory, or to `reload` it."""
        known = self.winners.entry(self.key)
        stored = self.store.load(self.key) if reload or known is None else None
        if stored is None and known is None:
            former = next(filter(None, map(self.store.load, self.spellings[1:])), None)
            stored = former and dataclasses.replace(former, key=self.key)
        if stored is not None and (known is None or stored.revision != known.entry.revision):
            known = KnownEntry(stored, own=False)
        return self.judge(known.entry if known else None, own=bool(known and known.own))

    def judge(self, entry: Entry | None, *, own: bool) -> CacheLookup:
        placeholders = entry.recheck_on if entry and self.policy.measures and self.may_measure else ()
        can_recheck = self.spec.can_recheck(self.call, placeholders)
        return CacheLookup(entry, self.allowed, self.spec.settings, own=own, can_recheck=can_recheck)

    def further_configs(self) -> list[Config]:
        """The configs of the policy's `also_try` that this call may use, and that have had no trial."""
        if not self.policy.also_try or (tried := self.look_up(reload=True)).best is None:
            return []
        records = (record for record in self.policy.also_try.get(self.key.id, ()) if record.id not in tried.records)
        return [config for each in records if (config := self.allowed.find(each.config, each.id)) is not None]

    def accepts(self, cached: CacheLookup) -> bool:
        """Whether the entry's best config may be launched. A mode that measures also requires nothing left to try."""
        if cached.best is None or self.is_broken(cached.best) or self.only:
            return False
        return cached.sufficient if self.policy.measures else cached.servable

    def select(self, cached: CacheLookup, config: Config | None = None, compiled: Compiled | None = None) -> Selection:
        """The selection of a config in an entry: by default its best."""
        config = cached.best if config is None else config
        assert config is not None
        report = cached.report(self.spec.config_set, "tuned" if cached.own else "cache", config)
        recheck_on = (
            cached.entry.recheck_on if cached.entry and self.policy.measures and report.checked == "none" else ()
        )
        return Selection(
            config, report, compiled=compiled, key_id=self.key.id, entry=cached.entry, recheck_on=recheck_on
        )

    def log_loaded(self, cached: CacheLookup) -> None:
        key = self.key
        log.info(f"{key.kernel}: loaded {cached.best} for {key.shown_signature}. Cache: {self.store.describe(key)}")

    def is_broken(self, config: Config) -> bool:
        return self.broken is not None and config.id == self.broken.id

    def require_configs(self) -> list[Config]:
        """The first two allowed configs. Raises if there is none."""
        if not (configs := list(itertools.islice(self.allowed, 2))):
            error = self.spec.failure(
                f"has no config to try: {self.allowed.filter} left none for {self.call.describe()}"
            )
            if self.allowed.filter == "prune_configs_by" and self.spec.backend.kind == "triton":
                error.args = (f"{_NOTHING_AFTER_PRUNING} {error}",)
            raise error
        return configs

    def only_config(self) -> Config | None:
        """The only allowed config, unless there are several, or the user's check or the policy wants a trial of it."""
        first, *others = self.require_configs()
        return None if others or self.spec.options.checks_explicitly or self.policy.is_supervised else first


def _is_plain_iterator(value: object) -> bool:
    """A file or the program's own class may be an iterator too, and be passed for another use."""
    return type(value).__module__ in ("builtins", "itertools") and isinstance(value, Iterator)

"""Tunes one piece of batch work in a worker, and turns its winners into rows."""

import functools
import inspect
import itertools
import os
import tempfile
import textwrap
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from autotune.base.errors import first_line
from autotune.batch.loading import describe
from autotune.batch.messages import DeviceGroup, KernelResult, Outcome, Plan, version_of
from autotune.batch.op import Op, Shape, kernels_of, named, part_for, parts_of
from autotune.batch.verifying import Verifier
from autotune.core.bytecode import without_prose
from autotune.core.call import Call
from autotune.core.entry import Key, Record
from autotune.core.fingerprint import Json, code_hash, digest, without_comments
from autotune.core.former_hashes import as_former
from autotune.core.options import bucket_from
from autotune.core.results import TuningError
from autotune.store.tuned_files.rows import PLACE, Row, origin, rounded, row_for, texts, trial_row
from autotune.store.tuned_files.times_cell import with_times
from autotune.tuning.cache_policy import TuningSettings
from autotune.tuning.policy import Resolution, default_policy, supervising
from autotune.tuning.request import KernelSpec
from profiler.device import Gpu, device_at

_MOST_NUMBERED = 100_000  # Numbering a space means walking it.


class _Kernel:
    """What the rows of one kernel have in common."""

    def __init__(self, spec: KernelSpec, device: str, caller: object, source: str | None) -> None:
        self._spec, config_set = spec, spec.config_set
        identity = spec.backend.identity(Call((), {}, {"": torch.empty(0, device=device)}))
        self.key = Key(kernel=spec.name, code=spec.code.digest, signature={}, **vars(identity))
        self.spellings = spec.spellings(self.key)
        key, buckets = spec.options.key, list(map(_bucket_values, spec.options.buckets.values()))
        rules = *(where.fn for where in config_set.filters), *config_set.pruning.values(), *buckets
        digests = [code_hash(rule) for rule in rules]

        def terms(source: str | None) -> str:
            calls = caller if source is None else (caller, source)
            return f"({_as_released(spec.settings)}, {key!r}, {digests}, {calls}){'exact' * spec.settings.exact}"

        self.terms = digest(terms(source and without_comments(without_prose(textwrap.dedent(source)))))
        self.former_terms = digest(as_former(terms(source)))
        self.has_buckets = bool(buckets)

    @functools.cached_property
    def config_ids(self) -> dict[str, int]:
        config_set = self._spec.config_set
        numbered = enumerate(config_set if config_set.extent[0] <= _MOST_NUMBERED else ())
        return {config.id: number for number, config in numbered}


class BatchTuner:
    """The part that ops and recordings share. Its work must be done under `supervising(**changes)`."""

    def __init__(self, plan: Plan, name: str, device: str, threads: int) -> None:
        self._plan, self._name, self._device = plan, name, device
        lock_file = _device_lock_file(device)
        self.changes = {"isolate": True, "workers": threads, "device_lock_file": lock_file, **plan.changes}
        self._kernels: dict[tuple[str, str], _Kernel] = {}
        self._verifier = None if plan.to_verify is None else Verifier(plan.to_verify, plan.threshold)
        self.changes |= {"decide": self._verifier.decide} if self._verifier else {}

    @property
    def group(self) -> DeviceGroup:
        rows = [
            origin(key) | {"terms": terms}
            for kernel in self._kernels.values()
            for key, terms in itertools.product(kernel.spellings, (kernel.terms, kernel.former_terms))
        ]
        name = next((kernel.key.device for kernel in self._kernels.values()), self._device)
        return DeviceGroup(name, frozenset(texts(row, *PLACE) for row in rows), frozenset(map(version_of, rows)))

    def _add(self, tuned: Any, device: str, caller: object, source: str | None = None) -> None:
        """Give rows to a kernel. They are stale when the code that calls it changes: `caller`, or its `source`."""
        with supervising(**self.changes):
            kernel = _Kernel(tuned.tuner.spec.under(default_policy()), device, caller, source)
        self._kernels[kernel.key.kernel, kernel.key.code] = kernel

    def _amounts(self, shape: Any, key: Key) -> tuple[float | None, float | None]:
        """The floating-point operations and the bytes of one launch."""
        return None, None

    def _outcome(
        self, run: Callable[[], object], kernels: Iterable[Any], shape: Any, resolutions: list[Resolution]
    ) -> Outcome:
        failure = None
        resolutions.clear()
        for kernel in kernels:
            kernel.cache.clear()  # A warm call would not report its resolution.
        if verifier := self._verifier:
            verifier.shape, verifier.problems = vars(shape), {}
        torch.manual_seed(0)
        try:
            run()
            device_at(self._device).synchronize()
        except (Exception, SystemExit) as error:
            failure = str(error) if isinstance(error, TuningError) else describe(error)
        if verifier:
            problems = [*itertools.chain.from_iterable(verifier.problems.values()), *filter(None, [failure])]
            return Outcome(failure="\n".join(problems) or None)
        met = list({resolution.key.id: resolution for resolution in resolutions}.values())
        ours = [resolution for resolution in met if self._kernel_of(resolution) is not None]
        if not ours and failure is None:
            failure = f"{self._name}.run called none of its kernels"
        try:
            results = [self._result(resolution, shape) for resolution in ours]
        except Exception as error:  # In the op's `flops` or `bytes`.
            results, failure = [], describe(error)
        faults = [fault for resolution in ours for fault in _faults(resolution)]
        remarks = [remark for resolution in met if (remark := self._remark(resolution))]
        return Outcome(results=results, failure=failure, faults=faults, remarks=remarks)

    def _kernel_of(self, resolution: Resolution) -> _Kernel | None:
        return self._kernels.get((resolution.key.kernel, resolution.key.code))

    def _result(self, resolution: Resolution, shape: Any) -> KernelResult:
        key, entry, report = resolution.key, resolution.entry, resolution.report
        kernel, measured = self._kernels[key.kernel, key.code], report.source == "tuned"
        # A time from the cache may be that of another shape with this signature, and would give a false rate.
        is_exact = measured or (not kernel.has_buckets and _sizes(vars(shape)) <= _sizes(key.signature))
        flops, size = self._amounts(shape, key) if is_exact else (None, None)

        def row(record: Record, **more: Json) -> Row:
            rates = {"tflops": _rate(flops, record, 1e6), "gbps": _rate(size, record, 1e3)}
            number = kernel.config_ids.get(record.id)
            return row_for(key, record, vars(shape), op=self._name, config_id=number, **rates, **more)

        records = entry.records if entry else [Record.of(trial) for trial in report.trials]
        winner = next((record for record in records if entry and record.id == entry.winner), None)
        tried = records if self._plan.wants_trials else ()
        return KernelResult(
            row=with_times(row(winner, terms=kernel.terms), entry) if entry and winner else None,
            measured=measured,
            trials=[trial_row(row(record), record) for record in tried],
            entry=entry if self._plan.wants_entries else None,
        )

    def _remark(self, resolution: Resolution) -> str | None:
        name, entry, report = resolution.key.kernel, resolution.entry, resolution.report
        if self._kernel_of(resolution) is None:
            return f"{name} was called, and gets no row, since it is not in {self._name}.kernels"
        if report.source == "fallback":
            return f"{name} could not be measured on this call, and gets no row"
        launched = next((trial.config.id for trial in report.trials if trial.config == report.best), None)
        if entry and launched and launched != entry.winner:
            return f"{name} shares its row with a shape whose winner it may not use, so the file will not serve it"
        return None


class ShapeTuner(BatchTuner):
    """Tunes an op's shapes."""

    def __init__(self, plan: Plan, device: str, threads: int) -> None:
        self._op = plan.source.load()
        super().__init__(plan, self._op.name, device, threads)
        for op in parts_of(self._op):
            for kernel in kernels_of(op):
                self._add(kernel, device, *_calls(op))

    def tune(self, values: Shape, resolutions: list[Resolution]) -> Outcome:
        op = part_for(self._op, shape := named(self._op, values))
        return self._outcome(lambda: op.run(shape, self._device), kernels_of(op), shape, resolutions)

    def _amounts(self, shape: Any, key: Key) -> tuple[float | None, float | None]:
        op = part_for(self._op, shape)
        return op.flops(shape, key), op.bytes(shape, key)


def _as_released(settings: TuningSettings) -> str:
    """The settings as the `terms` column of tuned files hashes them. A change here makes every stored row stale."""
    fields = "timer", "check", "budget", "max_seconds", "declared_count", "declared", "timeout"
    return f"Terms({', '.join(f'{name}={getattr(settings, name)!r}' for name in fields)})"


def _bucket_values(bucket: Any) -> object:
    """A bucket function, or for a built-in bucket its edges, which its fingerprint (only its name) would miss."""
    if getattr(bucket, "__module__", None) != bucket_from.__module__:
        return bucket
    return [_bucket_values(value) for value in inspect.getclosurevars(bucket).nonlocals.values() if value is not bucket]


def _calls(op: Op) -> tuple[list[str], str]:
    """The kernel names and source that decide a shape's calls. A fingerprint would change with random globals."""
    names = [kernel.tuner.spec.name for kernel in kernels_of(op)]
    try:
        return names, inspect.getsource(op.run)
    except (OSError, TypeError):
        return names, ""


def _faults(resolution: Resolution) -> Iterator[str]:
    for trial in resolution.report.trials if resolution.report.source == "tuned" else ():
        if trial.status in ("fault", "timeout"):
            yield f"{trial.status} in {resolution.key.kernel} with {trial.config}: {first_line(trial.message)}"


def _rate(amount: float | None, record: Record, unit: float) -> float | None:
    return rounded(amount / record.us / unit) if amount is not None and record.us and record.status == "ok" else None


def _sizes(value: Json) -> set[int]:
    if isinstance(value, (dict, list)):
        return set().union(*map(_sizes, value.values() if isinstance(value, dict) else value))
    return {value} if type(value) is int else set()


def _device_lock_file(kind: str) -> str:
    """The lock file for a device. It is named after the device, so that other runs on this machine share it."""
    device = device_at(kind)
    name = f"jit-autotune-{os.getuid()}-{device.uuid if isinstance(device, Gpu) else 'cpu'}.turn"
    return os.path.join(tempfile.gettempdir(), name)

"""A cache entry, and its file format. Reading one only parses JSON: nothing is unpickled or evaluated."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, get_args

from autotune.base.text import bounded
from autotune.core.config import Config, config_id
from autotune.core.fingerprint import Json, digest
from autotune.core.former_hashes import as_current, has_former
from autotune.core.results import RESOURCES, Checked, Status, Trial, resources_of

# 2 adds these statuses, and the check "baseline". An entry without them is written as format 1.
_NEW_STATUSES = ("disputed", "inexact", "skipped")
FORMAT = 2


class DamagedEntry(ValueError):
    pass


class NewerFormat(ValueError):
    pass


@dataclass(frozen=True, kw_only=True)
class Key:
    """Everything that must match for a cache entry to apply to a call."""

    kernel: str
    code: str
    device: str
    compiler: str
    signature: Mapping[str, Json]
    # What the hashes of the code and the compiler were made from. It only serves to explain a miss.
    parts: Mapping[str, str] = dataclasses.field(default_factory=dict, compare=False, repr=False)

    @functools.cached_property
    def id(self) -> str:
        return digest(json.dumps([self.kernel, self.code, self.device, self.compiler, self.signature], sort_keys=True))

    @property
    def build(self) -> tuple[str, str, str]:
        """What must match for one signature's times to say anything about another's."""
        return self.code, self.device, self.compiler

    @property
    def shown_signature(self) -> str:
        return f"({', '.join(f'{path}={value}' for path, value in self.signature.items())})"


@dataclass(frozen=True, kw_only=True)
class Record:
    """A stored trial. `check` identifies the check that was asked for, and `checked` the check that was passed."""

    config: Mapping[str, Json]
    status: Status
    us: float | None
    spread_us: float | None
    metric: float | None
    message: str
    check: str
    checked: Checked
    deviation: float | None = None
    timeout: float | None = None  # The limit that the trial overran, if its status is "timeout".
    registers: int | None = None
    spills: int | None = None
    shared_bytes: int | None = None
    compile_s: float | None = None

    @classmethod
    def of(cls, trial: Trial, check: str = "", timeout: float | None = None) -> Record:
        overran = timeout if trial.status == "timeout" else None
        fields = _fields_of(trial, _TRIAL_FIELDS) | resources_of(trial)
        return cls(config=trial.config.encoded, check=check, timeout=overran, **fields)

    def trial(self, config: Config) -> Trial:
        return Trial(config=config, **_fields_of(self, _TRIAL_FIELDS), **resources_of(self))

    @functools.cached_property
    def id(self) -> str:
        return config_id(self.config)

    @property
    def is_dangerous(self) -> bool:
        """Whether running the config again could crash or hang a process."""
        return self.status in ("fault", "timeout")


@dataclass(frozen=True, kw_only=True)
class Entry:
    """A key's trials and winner. `timer` identifies the timer, and `space` the `Space` that was fully tried, if any."""

    key: Key
    timer: str
    space: str
    declared_count: int  # The number of declared configs, and below their hash. More configs renew the budget.
    declared: str
    seconds: float  # Spent on tuning so far.
    winner: str | None  # The id of a record.
    records: tuple[Record, ...]
    revision: str | None  # New with every commit.
    recheck_on: tuple[str, ...] = ()  # The arguments whose placeholder values kept the check from failing.
    baseline: str | None = None  # The id of the config that would have run without tuning, if it was measured.
    calls: int = 0  # How often a recording had this signature, if it was tuned from one.

    @property
    def gain(self) -> float | None:
        """The baseline's time over the winner's."""
        passed = [record for record in self.records if record.status == "ok" and record.us is not None]
        times, baseline = {record.id: bounded(record.us) for record in passed}, self.baseline
        if baseline is None and passed and len(self.records) >= self.declared_count:  # All were tried, in order.
            baseline = passed[0].id
        return times[baseline] / times[self.winner] if baseline in times and self.winner in times else None

    def stand_ins(self) -> list[Record]:
        """The winner, and then the records that passed the same check and so may take its place, fastest first."""
        if (winner := next((record for record in self.records if record.id == self.winner), None)) is None:
            return []
        if winner.checked == "none" and winner.check.startswith("baseline"):  # Nothing shows that the others agree.
            return [winner]
        passed = [r for r in self.records if (r.status, r.check, r.checked) == ("ok", winner.check, winner.checked)]
        return sorted(passed, key=lambda record: (record is not winner, record.us or 0))

    def following(self, other: Entry) -> Entry:
        """This entry with the revision of `other`, so that a commit replaces `other`."""
        return dataclasses.replace(self, revision=other.revision)


_TIME = (int, float, type(None))
_KEY_FIELDS: dict[str, Any] = {"kernel": str, "code": str, "device": str, "compiler": str, "signature": dict}
_ENTRY_FIELDS: dict[str, Any] = {"timer": str, "space": str, "declared_count": int, "declared": str}
_ENTRY_FIELDS |= {"seconds": (int, float), "revision": str}
_TRIAL_FIELDS: dict[str, Any] = {"status": str, "us": _TIME, "spread_us": _TIME, "metric": _TIME, "message": str}
_TRIAL_FIELDS |= {"checked": str, "deviation": _TIME}
_RECORD_FIELDS: dict[str, Any] = {"config": dict, **_TRIAL_FIELDS, "check": str, "timeout": _TIME}


def dumps(entry: Entry) -> str:
    """An entry as JSON, with one trial on each line for people who read or diff the file."""
    is_new = any(record.status in _NEW_STATUSES or record.checked == "baseline" for record in entry.records)
    configs: dict[str | None, Mapping[str, Json]] = {record.id: record.config for record in entry.records}
    head = {
        "format": FORMAT if is_new else 1,
        **_fields_of(entry.key, _KEY_FIELDS),
        **_fields_of(entry, _ENTRY_FIELDS),
        **({"recheck_on": entry.recheck_on} if entry.recheck_on else {}),
        **({"baseline": configs[entry.baseline]} if entry.baseline in configs else {}),
        **({"calls": entry.calls} if entry.calls else {}),
        **({"parts": entry.key.parts} if entry.key.parts else {}),
        "best": configs.get(entry.winner),
    }
    lines = [f" {json.dumps(name)}: {json.dumps(value)}," for name, value in head.items()]
    trials = ",\n".join(f"  {json.dumps(record_fields(record))}" for record in entry.records)
    return "\n".join(["{", *lines, ' "trials": [', trials, " ]", "}", ""])


def loads(content: bytes) -> Entry:
    try:
        data = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise DamagedEntry(f"it is not JSON: {error}" if content.strip() else "it is empty") from None
    version = _read(data, {"format": int})["format"]
    if version > FORMAT:
        raise NewerFormat(f"it has format {version}, and this release reads up to {FORMAT}")
    if version < 1:
        raise DamagedEntry(f"there is no format {version}")
    key = Key(**_read(data, _KEY_FIELDS), **_read({"parts": {}} | data, {"parts": dict}))
    data = as_current(data) if has_former(content) else data  # Not the key, which names the file.
    body = _read(data, {"best": (dict, type(None)), "trials": list})
    records = tuple(read_record(trial) for trial in body["trials"])
    winner = None if body["best"] is None else config_id(body["best"])
    if winner is not None and not any(record.id == winner and record.status == "ok" for record in records):
        raise DamagedEntry("its best config is not among its successful trials")
    fields = _read(data, _ENTRY_FIELDS)
    fields["recheck_on"] = tuple(map(str, _read({"recheck_on": []} | data, {"recheck_on": list})["recheck_on"]))
    fields |= _read({"calls": 0} | data, {"calls": int})
    if baseline := _read({"baseline": {}} | data, {"baseline": dict})["baseline"]:
        fields["baseline"] = config_id(baseline)
    return Entry(key=key, winner=winner, records=records, **fields)


def record_fields(record: Record) -> dict[str, Json]:
    return _fields_of(record, _RECORD_FIELDS) | resources_of(record)


def read_record(data: Json) -> Record:
    fields = _read(data, _RECORD_FIELDS)
    record = Record(**fields, **_read(dict.fromkeys(RESOURCES) | data, dict.fromkeys(RESOURCES, _TIME)))
    if record.status not in _STATUSES or record.checked not in _CHECKS:
        raise DamagedEntry(f"a trial has status {record.status!r} and was checked by {record.checked!r}")
    if record.status == "ok" and record.metric is None and not (record.us is not None and 0 <= record.us < math.inf):
        raise DamagedEntry(f"a successful trial has the time {record.us!r}")
    return record


_STATUSES, _CHECKS = get_args(Status), get_args(Checked)


def _fields_of(value: object, fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: getattr(value, name) for name in fields}


def _read(data: Json, fields: Mapping[str, Any]) -> dict[str, Any]:
    for name, kinds in fields.items():
        if not isinstance(data, dict) or not isinstance(data.get(name, ...), kinds):
            raise DamagedEntry(f"{name!r} is missing or of the wrong type")
    return {name: data[name] for name in fields}


UNLIKE = 2.0  # The distance for another device, dtype or flag: as much as a size four times as large.


def distance(ours: Key, theirs: Key) -> float:
    """How different two keys are. Each doubling of a size adds 1."""
    paths = sorted({*ours.signature, *theirs.signature})
    apart = sum(_apart(ours.signature.get(path), theirs.signature.get(path)) for path in paths)
    return apart + UNLIKE * (ours.device != theirs.device) + 0.1 * (ours.build != theirs.build)


def _apart(first: Json, second: Json) -> float:
    if (one := size_of(first)) and (other := size_of(second)):
        return abs(math.log2(one) - math.log2(other))
    if isinstance(first, list) and isinstance(second, list) and len(first) == len(second):
        return sum(map(_apart, first, second))
    return 0.0 if first == second else UNLIKE


def size_of(value: Json) -> float | None:
    """A value of a signature as a positive size, if it is one."""
    if isinstance(value, str) and value[:1] == ">" and value[1:].isdecimal():  # The bucket beyond the last edge.
        return 2 * int(value[1:]) + 1
    return max(value, 0.5) if type(value) is int and value >= 0 else None

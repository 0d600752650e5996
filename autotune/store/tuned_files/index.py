"""The tuned files named by `AUTOTUNE_CONFIGS`, as a kernel consults them. Trouble with one costs a warning."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from autotune.base import log, settings
from autotune.core.config import Config, config_id
from autotune.core.entry import Entry, Key, Record
from autotune.core.fingerprint import Json
from autotune.core.results import Checked, Report
from autotune.store.tuned_files import csv_reader, formats
from autotune.store.tuned_files.formats import is_number
from autotune.store.tuned_files.rows import Row, canonical, key_of, texts, value_of
from autotune.tuning.cache_policy import Prior

if TYPE_CHECKING:
    from autotune.tuning.request import Request

_WARNINGS_A_FILE = 20


class _Unusable(Exception):
    pass


@dataclass(frozen=True)
class _Offer:
    place: str  # The file and the line.
    key: Key
    row: Row


def serve(request: Request) -> Iterator[tuple[Config, Report]]:
    """The configs that the files give for this call and that it may use, fastest first."""
    offers: list[_Offer] = []
    for by_signature in _offers_for(request.spec.name):
        offers += by_signature.get(canonical(request.signature), ())
    here = [offer for offer in offers if offer.key.device == request.key.device]
    if offers and not here:  # Beside a row for this device, those for others are as they should be.
        reason = f"it is for {offers[0].key.device}, and this is {request.key.device}"
        _skip(offers[0].place, reason, once=(request.key.kernel, reason))
    usable = []
    for offer in here:
        try:
            usable.append((offer, *_accept(offer, request)))
        except _Unusable as problem:
            _skip(offer.place, str(problem))
    for offer, config, record in sorted(usable, key=lambda item: math.inf if item[2].us is None else item[2].us):
        key = request.key
        log.info(f"{key.kernel}: loaded {config} for {key.shown_signature} from {offer.place} ({settings.CONFIGS})")
        yield config, Report(best=dict(config), trials=(record.trial(config),), source="cache", checked=record.checked)


def winners_of(kernel: str) -> Iterator[tuple[Key, Mapping[str, Json]]]:
    """The key and encoded config of every row for a kernel of this name, whatever its code, device or signature."""
    for by_signature in _offers_for(kernel):
        for offers in by_signature.values():
            working = [offer for offer in offers if _worked(offer.row)]
            for offer in sorted(working, key=lambda offer: offer.row.get("us") or math.inf):
                yield offer.key, {name: value_of(offer.row, name, "config") for name in _listed(offer.row)}


def _accept(offer: _Offer, request: Request) -> tuple[Config, Record]:
    row, terms = offer.row, request.spec.terms
    if offer.key.code != request.key.code:
        raise _Unusable(f"it is stale: the code of {request.key.kernel} has changed")
    if offer.key.compiler != request.key.compiler:
        raise _Unusable(f"it is stale: it was tuned with {offer.key.compiler}, and this is {request.key.compiler}")
    if not _worked(row):
        outcome = f"us is {row.get('us')!r:.40}" + (f", status {row['status']!r:.40}" if row.get("status") else "")
        raise _Unusable(f"it is not that of a config that worked ({outcome})")
    config = _config(row, request)
    check, checked = texts(row, "check", "checked")
    record = Record(
        config=config.encoded,
        status="ok",
        us=row.get("us"),
        spread_us=None,
        metric=None,
        message="",
        check=check,
        checked=checked.lower() if checked.lower() in get_args(Checked) else "none",  # type: ignore[arg-type]
        deviation=row["error"] if is_number(row.get("error")) else None,
    )
    # A row is judged as an entry with one trial would be, whatever timer and budget made it.
    spent = {"space": "", "declared_count": 0, "declared": "", "seconds": 0.0, "revision": None}
    entry = Entry(key=request.key, timer=terms.timer, winner=record.id, records=(record,), **spent)  # type: ignore[arg-type]
    if not Prior(entry, request.allowed, terms, own=False).verified:
        raise _Unusable("it was not checked as the decorator now asks")
    return config, record


def _config(row: Row, request: Request) -> Config:
    parts = request.allowed.parts()
    names = dict.fromkeys(itertools.chain(request.spec.config_set.names, _listed(row), *parts))
    values = {name: value for name in names if (value := value_of(row, name, "config")) is not None}
    if values.keys() <= {"pre_hook"} and row.get("config_id") is not None:
        encoded = _numbered(row["config_id"], request).encoded
        readings = iter([encoded])
    else:
        encoded = values
        readings = (_reading_in(part, values) for part in parts if values.keys() <= part.keys())
    for reading in readings:
        if (config := request.allowed.find(reading, config_id(reading))) is not None:
            return config
    if not encoded:
        raise _Unusable("it has neither parameters nor a config_id")
    raise _Unusable(f"{Config(encoded)} is not among the configs that are declared, and allowed for this call")


def _reading_in(axes: Mapping[str, list[Json]], values: Mapping[str, Json]) -> dict[str, Json]:
    """The values as the configs spell them: a spreadsheet saves 1.0 as 1, and pandas 64 as 64.0."""

    def declared(value: Json, axis: list[Json]) -> Json:
        return min((item for item in axis if item == value), key=lambda i: type(i) is not type(value), default=value)

    return {name: declared(values.get(name), axis) for name, axis in axes.items()}


def _numbered(number: Json, request: Request) -> Config:
    if not is_number(number) or number % 1:
        raise _Unusable(f"config_id {number!r:.40} is not a whole number")
    count = 0
    for count, config in enumerate(request.spec.config_set, 1):
        if count == number + 1:
            return config
    raise _Unusable(f"config_id {number} is out of range: there are {count} configs, numbered from 0")


def _worked(row: Row) -> bool:
    """A row that was written by hand may give no time. It then ranks last."""
    us = row.get("us")
    return row.get("status") in (None, "ok") and (us is None or (is_number(us) and 0 <= us < math.inf))


def _listed(row: Row) -> list[str]:
    return row.get("parameters") or []


def _offers_for(kernel: str) -> list[dict[str, list[_Offer]]]:
    return [_read(path, _version(path)).get(kernel, {}) for path in settings.tuned_files()]


def _version(path: Path) -> object:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size


@functools.lru_cache(maxsize=256)
def _read(path: Path, version: object) -> dict[str, dict[str, list[_Offer]]]:
    """By kernel, then by signature."""
    try:
        if path.exists() and not path.is_file():  # Opening a pipe would hang.
            raise csv_reader.BadInput(f"{path} is not a plain file")
        contents = formats.parse(path, csv_reader.decode(path, csv_reader.read_bytes(path)))
    except (csv_reader.BadInput, OSError) as problem:
        log.warn(f"{problem}. Going on without this file ({settings.CONFIGS}).")
        return {}
    for line, reason in contents.unreadable[:_WARNINGS_A_FILE]:
        _skip(f"{path}, line {line}", reason)
    if (more := len(contents.unreadable) - _WARNINGS_A_FILE) > 0:
        log.warn(f"{path}: {more} more rows cannot be read, and are skipped ({settings.CONFIGS})")
    offers: dict[str, dict[str, list[_Offer]]] = {}
    for line, row in contents.rows:
        offer = _Offer(f"{path}, line {line}", key_of(row), row)
        offers.setdefault(offer.key.kernel, {}).setdefault(canonical(row["signature"]), []).append(offer)
    return offers


def _skip(place: str, reason: str, once: Hashable = None) -> None:
    log.warn(f"{place} is skipped: {reason} ({settings.CONFIGS})", once=once or (place, reason))

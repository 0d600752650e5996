"""Decides which rows of the tuned files a call may use."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import get_args

from autotune.base import log, settings
from autotune.core.config import Config, config_id
from autotune.core.entry import Record
from autotune.core.fingerprint import Json
from autotune.core.results import Checked, Report
from autotune.store.tuned_files.formats import is_number
from autotune.store.tuned_files.index import PlacedRow, parameters_of, rows_for, warn_skipped, worked
from autotune.store.tuned_files.rows import Row, canonical, texts, value_of
from autotune.tuning.cache_policy import is_verified
from autotune.tuning.request import Request


class _Unusable(Exception):
    pass


def usable_rows(request: Request) -> Iterator[tuple[Config, Report]]:
    """The configs that the files give for this call and that it may use, fastest first."""
    rows: list[PlacedRow] = []
    for by_signature in rows_for(request.spec.name):
        rows += by_signature.get(canonical(request.signature), ())
    here = [placed for placed in rows if placed.key.device == request.key.device]
    if rows and not here:  # Rows for other devices are worth a warning only if this device has none.
        reason = f"it is for {rows[0].key.device}, and this is {request.key.device}"
        warn_skipped(rows[0].place, reason, once=(request.key.kernel, reason))
    usable = []
    for placed in here:
        try:
            usable.append((placed, *_accept(placed, request)))
        except _Unusable as problem:
            warn_skipped(placed.place, str(problem))
    for placed, config, record in sorted(usable, key=lambda item: math.inf if item[2].us is None else item[2].us):
        key = request.key
        log.info(f"{key.kernel}: loaded {config} for {key.shown_signature} from {placed.place} ({settings.CONFIGS})")
        yield config, Report(best=dict(config), trials=(record.trial(config),), source="cache", checked=record.checked)


def _accept(placed: PlacedRow, request: Request) -> tuple[Config, Record]:
    row = placed.row
    if placed.key.code != request.key.code:
        raise _Unusable(f"it is stale: the code of {request.key.kernel} has changed")
    if placed.key.compiler != request.key.compiler:
        raise _Unusable(f"it is stale: it was tuned with {placed.key.compiler}, and this is {request.key.compiler}")
    if not worked(row):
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
    if not is_verified(record, request.spec.settings.check):  # The timer and the budget do not matter.
        raise _Unusable("it was not checked as the decorator now asks")
    return config, record


def _config(row: Row, request: Request) -> Config:
    parts = request.allowed.parts()
    names = dict.fromkeys(itertools.chain(request.spec.config_set.names, parameters_of(row), *parts))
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
    """The values as the configs declare them: a spreadsheet saves 1.0 as 1, and pandas saves 64 as 64.0."""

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

"""Decides which rows of the tuned files a call may use."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import get_args

from autotune.base import log, settings
from autotune.base.text import names_in
from autotune.core.changes import changes
from autotune.core.config import Config, config_id
from autotune.core.entry import Record
from autotune.core.fingerprint import Json
from autotune.core.former_hashes import as_current, as_former
from autotune.core.results import Checked, Report
from autotune.store.tuned_files.cells import matches
from autotune.store.tuned_files.formats import is_number
from autotune.store.tuned_files.index import PlacedRow, parameters_of, rows_for, warn_skipped, worked
from autotune.store.tuned_files.rows import Row, canonical, composed, texts, value_of
from autotune.tuning.cache_policy import is_verified
from autotune.tuning.request import Request


class _Unusable(Exception):
    pass


class _Stale(_Unusable):
    pass


def usable_rows(request: Request) -> Iterator[tuple[Config, Report]]:
    """The configs that the files give, and that this call may use: the verified first, and then the fastest."""
    rows: list[PlacedRow] = []
    for by_signature in rows_for(request.spec.name):
        for signature in dict.fromkeys(map(canonical, (request.signature, as_former(request.signature)))):
            rows += by_signature.get(signature, ())
    here = [placed for placed in rows if placed.key.device == request.key.device]
    if rows and not here:  # Rows for other devices are worth a warning only if this device has none.
        reason = f"it is for {rows[0].key.device}, and this is {request.key.device}"
        warn_skipped(rows[0].place, reason, once=(request.key.kernel, reason))
    usable = []
    for placed in here:
        try:
            usable.append((placed, *_accept(placed, request)))
        except _Unusable as problem:
            falls_back = request.policy.mode in ("cached", "background") and not request.spec.settings.has_baseline
            if not (isinstance(problem, _Stale) and falls_back):  # Then the prediction warns, once for the kernel.
                warn_skipped(placed.place, str(problem))
    for placed, config, record in sorted(usable, key=lambda item: _rank(item[2], request)):
        key = request.key
        if record.checked == "none" and not request.policy.measures and not request.is_broken(config):
            _warn_unchecked(placed, request)
        log.info(f"{key.kernel}: loaded {config} for {key.shown_signature} from {placed.place} ({settings.CONFIGS})")
        yield config, Report(best=dict(config), trials=(record.trial(config),), source="cache", checked=record.checked)


def _rank(record: Record, request: Request) -> tuple[bool, float]:
    return not is_verified(record, request.spec.settings.check), math.inf if record.us is None else record.us


def _warn_unchecked(placed: PlacedRow, request: Request) -> None:
    if request.spec.options.check and len(request.require_configs()) > 1:
        key = request.key
        log.warn(
            f"{key.kernel}: the winner for {key.shown_signature} was stored unchecked, in {placed.place}. Tune it on "
            "real data, with a reference if the configs disagree.",
            once=(key.kernel, "unchecked entry"),
        )


def _accept(placed: PlacedRow, request: Request) -> tuple[Config, Record]:
    row = placed.row
    if not request.is_built_alike(placed.key):
        raise _Stale(f"it is stale: {changes(placed.key, request.key)}")
    if not worked(row):
        outcome = f"us is {row.get('us')!r:.40}" + (f", status {row['status']!r:.40}" if row.get("status") else "")
        raise _Unusable(f"it is not that of a config that worked ({outcome})")
    config = _config(row, request)
    asked = request.spec.settings.check  # The timer and the budget do not matter.
    check, checked = map(as_current, texts(row, "check", "checked"))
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
    # A mode that never measures cannot repeat a check that showed nothing, so it serves the row with a warning.
    if not is_verified(record, asked) and (request.policy.measures or check != asked):
        raise _Unusable("it was not checked as the decorator now asks")
    return config, record


def _config(row: Row, request: Request) -> Config:
    names = dict.fromkeys(itertools.chain(request.spec.config_set.names, parameters_of(row), *request.allowed.parts()))
    encoded = {name: value for name in names if (value := value_of(row, name, "config")) is not None}
    if encoded.keys() <= {"pre_hook"} and row.get("config_id") is not None:
        encoded = _numbered(row["config_id"], request).encoded
    if (config := _find(as_current(encoded), request)) is not None:
        return config
    if not encoded:
        raise _Unusable("it has neither parameters nor a config_id")
    raise _Unusable(f"{Config(encoded)} is not among the configs that are declared, and allowed for this call")


def neighbours_config(cells: Mapping[str, Json], request: Request) -> Config | None:
    """The config that another signature's winner stands for, if that is certain and this call may use it."""
    if request.spec.config_set.find(cells, id := config_id(cells)) is not None:  # No other spelling need be tried.
        return request.allowed.find(cells, id)
    try:
        return _find(cells, request)
    except _Unusable:
        return None


def _find(cells: Mapping[str, Json], request: Request) -> Config | None:
    """The allowed config that these cells spell. A parameter with no cell has the value None."""
    if (config := request.allowed.find(cells, config_id(cells))) is not None:
        return config
    cells, parts = {composed(name): cell for name, cell in cells.items() if cell is not None}, request.allowed.parts()
    # Among all the declared values: that this call forbids one of two meanings does not show that the other was meant.
    every = [*request.spec.config_set.parts(), *parts]
    values = {}
    for name in names_in(every):
        if (cell := cells.pop(composed(name), None)) is not None:
            values[name], *others = matches(cell, (item for part in every for item in part.get(name, ()))) or [cell]
            if others:
                raise _Unusable(f"{name} is {cell!r:.40}, which may be {values[name]!r} or {others[0]!r}; write one")
    readings = (_reading_in(part, values) for part in parts if not cells and values.keys() <= part.keys())
    found = (request.allowed.find(reading, config_id(reading)) for reading in readings)
    return next((config for config in found if config is not None), None)


def _reading_in(axes: Mapping[str, list[Json]], values: Mapping[str, Json]) -> dict[str, Json]:
    """The values as these configs declare them, since other configs may declare 1 where these have 1.0."""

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


def stored_config(placed: PlacedRow, request: Request) -> tuple[Config | None, str | None]:
    """A row's config, if this call may use it; and why the row would not be served, if it would not."""
    config = None
    try:
        config = _config(placed.row, request)
        _accept(placed, request)
    except _Unusable as problem:
        return config, str(problem)
    return config, None

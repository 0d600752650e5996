"""The columns of a tuned file, and the conversion between rows and cache records."""

import json
import math
import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from autotune.base.errors import first_line
from autotune.core.entry import Key, Record
from autotune.core.fingerprint import Json
from autotune.core.results import RESOURCES

FORMAT = 1

Row = dict[str, Any]  # By column. None, like a missing column, is an empty cell.

PLACE = ("arch", "num_cu", "device")
BUILD = ("compiler", "revision", "code")
REQUIRED = ("format", "kernel", "device", "code", "signature")
# In this order. The shape's columns go before `config_id`, and the parameters' after it.
COLUMNS = (
    *("format", "op", "kernel", *PLACE, "compiler", "revision", "config_id"),
    *("us", "tflops", "gbps", "error", "checked", "check", "code", "signature", "parameters"),
)
TIMES = "trial.times"  # With a dot, so that no size or parameter in a released file has this name.
PARTS = "code.parts"
OWN_COLUMNS = frozenset({*COLUMNS, TIMES, PARTS, "metric", "status", "message", "terms", "shared_with"})

_DEVICE = re.compile(r"(?P<model>.*) \((?P<arch>\S+), (?P<num_cu>\d+) CUs\)")  # As `profiler.device` names one.
_POINT_ZERO = re.compile(r"(?<=\d)\.0(?=[]},])")


def origin(key: Key) -> Row:
    """The cells that say what was measured, and where."""
    compiler, _, revision = key.compiler.partition("+")
    return {"kernel": key.kernel, **place_of(key), "compiler": compiler, "revision": revision or None, "code": key.code}


def key_of(row: Row) -> Key:
    """The cache key that a row was made from."""
    kernel, arch, num_cu, device, compiler, revision, code = texts(row, "kernel", *PLACE, *BUILD)
    return Key(
        kernel=kernel,
        code=code,
        device=f"{device} ({arch}, {num_cu} CUs)" if arch or num_cu else device,
        compiler=f"{compiler}+{revision}" if revision else compiler,
        signature=row["signature"],
        parts=row[PARTS] if isinstance(row.get(PARTS), dict) else {},
    )


def place_of(key: Key) -> Row:
    if parts := _DEVICE.fullmatch(key.device):
        return {"arch": parts["arch"], "num_cu": int(parts["num_cu"]), "device": parts["model"]}
    return {"arch": None, "num_cu": None, "device": key.device}


def row_for(key: Key, record: Record, shape: Mapping[str, Json], **more: Json) -> Row:
    """The row for a stored trial. `more` adds the cells that neither the key nor the record gives."""
    sizes = {column_for(name, "shape"): value for name, value in shape.items()}
    taken = {column.lower() for column in sizes}
    parameters = {column_for(name, "config", taken): value for name, value in record.config.items()}
    at = COLUMNS.index("config_id")
    row: Row = dict.fromkeys([*COLUMNS[:at], *sizes, "config_id", *parameters, *COLUMNS[at + 1 :]])
    row |= {"format": FORMAT, **origin(key), **sizes, **parameters, "signature": dict(key.signature)}
    row |= {"us": _time(record), "error": rounded(record.deviation), "checked": record.checked, "check": record.check}
    row["parameters"] = list(record.config)
    row |= {PARTS: dict(key.parts)} if key.parts else {}
    return row | ({} if record.metric is None else {"metric": record.metric}) | more


def trial_row(row: Row, record: Record) -> Row:
    """A row of `row_for`, with the further columns of a profile file."""
    taken = {column.lower() for column in row}
    resources = {column_for(name, "trial", taken): getattr(record, name) for name in RESOURCES}
    return row | resources | {"status": record.status, "message": first_line(record.message) or None}


def column_for(name: str, kind: str, taken: Collection[str] = ()) -> str:
    """The column for a size or a parameter: its name, or `kind.name` if another column has that name."""
    return f"{kind}.{name}" if name.lower() in OWN_COLUMNS or name.lower() in taken else name


def value_of(row: Row, name: str, kind: str) -> Json:
    """What `row_for` stored for a size or a parameter."""
    name = composed(name)
    if (qualified := row.get(f"{kind}.{name}")) is not None or name.lower() in OWN_COLUMNS:
        return qualified
    if name in row or (kind == "config" and name not in (row.get("parameters") or ())):
        return row.get(name)
    return next((value for column, value in row.items() if column.lower() == name.lower()), None)


def shapes_of(row: Row, names: Sequence[str]) -> list[tuple[Json, ...]]:
    """The shape that a row was measured on, then the other shapes that have the same signature."""
    own = {name: value_of(row, name, "shape") for name in names}
    others = row["shared_with"] if isinstance(row.get("shared_with"), list) else []
    changes = [{}, *(change for change in others if isinstance(change, dict))]
    return [tuple([change.get(name, value) for name, value in own.items()]) for change in changes]


def slot(row: Row) -> tuple[str, ...]:
    """What a row is a winner for: the kernel, the device and the signature."""
    return *texts(row, "kernel", *PLACE), canonical(row.get("signature"))


def texts(row: Row, *columns: str) -> tuple[str, ...]:
    """These cells as text for comparing, since another program may have saved 132 as 132.0."""
    values = (row.get(column) for column in columns)
    shown = ("" if v is None else str(v).removesuffix(".0") if type(v) is float else str(v) for v in values)
    return tuple(composed(text).replace("\N{NO-BREAK SPACE}", " ") for text in shown)


def composed(text: str) -> str:
    """The text with each accent joined to its letter. Some systems save them apart."""
    return unicodedata.normalize("NFC", text)


def canonical(value: Json) -> str:
    """A value as JSON for comparing. 8 and 8.0 are the same, since tools that rewrite JSON confuse them."""
    return _POINT_ZERO.sub("", composed(json.dumps(value, sort_keys=True, ensure_ascii=False)))


def rounded(number: float | None) -> float | None:
    return None if number is None or not math.isfinite(number) else float(f"{number:.6g}")


def _time(record: Record) -> Json:
    if record.status == "ok":
        return rounded(record.us)
    return "inf" if record.is_dangerous else -1

"""Values as people read them, on a page or in a terminal."""

from __future__ import annotations

from collections.abc import Iterable, Mapping


def printable(text: str, keep: str = "") -> str:
    """Control characters are spelled out: a terminal would obey them, and a page would hide them."""
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() or letter in keep else repr(letter)[1:-1] for letter in text)


def clipped(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length - 1]}…"


def count(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def duration(us: float | None) -> str:
    if us is None:
        return "-"
    unit, size = ("s", 1e6) if us >= 999_500 else ("ms", 1e3) if us >= 999.5 else ("µs", 1)
    value = min(us, 1e300) / size
    return f"{value:.3g} {unit}" if not value >= 999.5 else f"{value:,.0f} {unit}"


def factor(ratio: float) -> str:
    return f"{ratio:.{2 if ratio < 9.995 else 1 if ratio < 99.95 else 0}f}\N{MULTIPLICATION SIGN}"


def assignments(values: Mapping[str, object], names: Iterable[str] | None = None) -> str:
    return ", ".join(f"{name}={values[name]}" for name in (values if names is None else names) if name in values)


def names_in(mappings: Iterable[Mapping[str, object]]) -> list[str]:
    return list(dict.fromkeys(name for mapping in mappings for name in mapping))

"""Text: decoding a file, and showing values as people read them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

# Latin-1 stands for every other encoding that extends ASCII: it reads any bytes, and writes the same bytes back.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]
_WIDE_ENCODINGS = ["utf_16_le", "utf_16_be", "utf_32_le", "utf_32_be"]


def decode_text(content: bytes, *, wide: bool = False) -> tuple[str, str]:
    """A file's text and its encoding. `wide` is for UTF-16 or UTF-32 that may lack a byte order mark."""
    import charset_normalizer  # Slow to import, and most programs read no such file.

    # The library takes code and tables for noise, so its noise threshold is off, and only wide text is sampled.
    encodings, sample = (_WIDE_ENCODINGS, 512) if wide else (_ENCODINGS, 1)
    options: dict[str, Any] = {"threshold": math.inf, "steps": 1, "chunk_size": sample, "preemptive_behaviour": False}
    match = charset_normalizer.from_bytes(content, cp_isolation=encodings, **options).best()
    return content.decode(encoding := match.encoding if match else "latin_1"), encoding


def printable(text: str, keep: str = "") -> str:
    """The text with control characters escaped, since a terminal would obey them and a page would hide them."""
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() or letter in keep else repr(letter)[1:-1] for letter in text)


def clipped(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length - 1]}…"


def headline(message: str) -> str:
    return clipped(message.strip().partition("\n")[0], 80)


def count(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def bounded(us: float | None) -> float:
    """The time clamped to a range that is safe for division and logarithms. A user's timer may return 0."""
    return min(us, 1e15) if us is not None and us > 1e-3 else 1e-3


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


def best_of(config: Mapping[str, object] | None) -> str:
    return "none" if config is None else assignments(config) or "(defaults)"


def names_in(mappings: Iterable[Mapping[str, object]]) -> list[str]:
    return list(dict.fromkeys(name for mapping in mappings for name in mapping))


def varying(mappings: Sequence[Mapping[str, object]]) -> list[str]:
    return [name for name in names_in(mappings) if _variety(mappings, [name]) > 1]


def telling_apart(signatures: Sequence[Mapping[str, object]]) -> list[str]:
    """The names that tell these signatures apart. A shape or dtype that follows from the other names is left out."""
    if not (names := varying(signatures)):
        return names_in(signatures)
    chosen = [name for name in names if "." not in name]
    for name in names:
        if _variety(signatures, [*chosen, name]) > _variety(signatures, chosen):
            chosen.append(name)
    return chosen


def _variety(mappings: Iterable[Mapping[str, object]], names: Sequence[str]) -> int:
    return len({repr([mapping.get(name, ...) for name in names]) for mapping in mappings})

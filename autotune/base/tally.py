"""What became of each kernel that this process launched, for the summary that `autotune exec` prints."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

_NAMES_SHOWN = 4
_MOST_MISSES = 100_000  # For each kernel, since a server's shapes never end.


@dataclass
class _Kernel:
    name: str
    sources: set[str] = field(default_factory=set)  # Those of its reports.
    is_unchecked: bool = False
    misses: set[str] = field(default_factory=set)  # The keys that had no winner, in a mode that never measures.
    why_left: str | None = None  # Why some of its launches were not ours to tune.

    @property
    def outcome(self) -> str:
        if "tuned" in self.sources or "cache" in self.sources:
            return "tuned" if "tuned" in self.sources else "loaded"
        return "not ours" if self.why_left else "not measured"


_kernels: dict[tuple[object, str], _Kernel] = {}
os.register_at_fork(after_in_child=_kernels.clear)


def count(function: Any, source: str, *, is_unchecked: bool = False) -> None:
    """Note that the kernel with this Python function got a config from a report's `source`."""
    kernel = _kernel(function)
    kernel.sources.add(source)
    kernel.is_unchecked |= is_unchecked


def miss(function: Any, key_id: str) -> None:
    """Note that a signature had no stored winner, and was not tuned."""
    if len(misses := _kernel(function).misses) < _MOST_MISSES:
        misses.add(key_id)


def leave(function: Any, reason: str) -> None:
    """Note that a kernel ran as its own code chose."""
    kernel = _kernel(function)
    kernel.why_left = kernel.why_left or reason


def why_left(name: str) -> str | None:
    return next((kernel.why_left for kernel in _kernels.values() if kernel.name == name and kernel.why_left), None)


def has_any() -> bool:
    return bool(_kernels)


def summary() -> Iterator[str]:
    kernels = list(_kernels.values())
    counts, unchecked = Counter(kernel.outcome for kernel in kernels), [k.name for k in kernels if k.is_unchecked]
    parts = [f"{counts['tuned']} tuned", f"{counts['loaded']} loaded", f"{len(unchecked)} unchecked"]
    parts += [f"{counts[outcome]} {outcome}" for outcome in ("not measured", "not ours") if counts[outcome]]
    yield f"{len(kernels)} kernel{'s' * (len(kernels) != 1)} ran: {', '.join(parts)}"
    if unchecked:
        yield f"unchecked: {_listed(unchecked)}"
    if missed := [kernel for kernel in kernels if kernel.misses]:
        total, is_capped = sum(len(k.misses) for k in missed), any(len(k.misses) == _MOST_MISSES for k in missed)
        each = _listed(f"{kernel.name} ({len(kernel.misses):,})" for kernel in missed)
        yield f"{'at least ' * is_capped}{total:,} signature{'s' * (total != 1)} had no stored winner: {each}"
    left = defaultdict(list)
    for kernel in kernels:
        if kernel.why_left:
            left[kernel.why_left].append(kernel.name)
    for reason, names in left.items():
        yield f"not ours: {_listed(names)} ({reason})"


def _kernel(function: Any) -> _Kernel:
    name = getattr(function, "__name__", type(function).__name__)
    return _kernels.setdefault((getattr(function, "__code__", None), name), _Kernel(name))


def _listed(names: Iterable[str]) -> str:
    names = sorted(names)
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return f"{', '.join(names[:_NAMES_SHOWN])}{more}"

"""`autotune calls FOLDER`: list the calls in a recording."""

from __future__ import annotations

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from autotune.base.text import assignments, clipped, count, printable, telling_apart
from autotune.core.results import aligned
from autotune.report.terminal import show

if TYPE_CHECKING:
    from autotune.recording.folder import Signature


def add_to(commands: Any) -> None:
    summary = "list the kernels, signatures, sizes and counts in a recording"
    parser = commands.add_parser("calls", help=summary, description=summary)
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="what AUTOTUNE_RECORD named")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from autotune.recording.folder import Recording

    show(listing(Recording(arguments.folder).signatures))
    return 0


def listing(signatures: Sequence[Signature]) -> Iterator[str]:
    kernels: dict[tuple[str, str], list[Signature]] = {}
    for signature in signatures:
        kernels.setdefault((signature.kernel.name, signature.kernel.code), []).append(signature)
    for (name, _), group in sorted(kernels.items(), key=lambda item: -_calls(item[1])):
        yield printable(f"{name}: {count(_calls(group), 'call')}, {count(len(group), 'signature')}")
        names = telling_apart([each.facts for each in group])
        rows = [[f"{each.calls:,}", f"{len(each.seen):,}", _described(each, names)] for each in group]
        yield from aligned([["calls", "distinct", "signature; sizes that varied"], *rows])
        yield ""
    yield f"{count(len(kernels), 'kernel')}, {count(len(signatures), 'signature')}, {count(_calls(signatures), 'call')}"


def _described(signature: Signature, names: Sequence[str]) -> str:
    varied = [f"{name}={low}..{high}" for name, (low, high) in signature.ranges.items() if low != high]
    return "; ".join(filter(None, [assignments(signature.facts, names) or "()", clipped(", ".join(varied), 200)]))


def _calls(signatures: Sequence[Signature]) -> int:
    return sum(signature.calls for signature in signatures)

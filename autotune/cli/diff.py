"""`autotune diff OLD NEW`: compare two tuned files, and fail if a row got slower."""

import argparse
import contextlib
import math
from pathlib import Path
from typing import Any

from autotune.report.terminal import show


def add_to(commands: Any) -> None:
    summary = "compare two tuned files; exit 1 if a row is slower"
    parser = commands.add_parser("diff", help=summary, description=summary)
    parser.add_argument("old", metavar="OLD", type=Path)
    parser.add_argument("new", metavar="NEW", type=Path)
    add_threshold(parser)
    parser.set_defaults(run=run)


def add_threshold(parser: argparse.ArgumentParser) -> None:
    def fraction(text: str) -> float:
        with contextlib.suppress(ValueError):
            if 0 <= (percent := float(text.removesuffix("%"))) < math.inf:
                return percent / 100
        raise argparse.ArgumentTypeError(f"must be a percentage, 0 or more; got {text!r}")

    summary = "how much slower a row may get (default: 5)"
    parser.add_argument("--threshold", metavar="PERCENT", type=fraction, default=0.05, help=summary)


def run(arguments: argparse.Namespace) -> int:
    from autotune.store.tuned_files import diff

    old, new = ([placed.row for placed in diff.read_whole(path)] for path in (arguments.old, arguments.new))
    show(diff.lines(changes := diff.compare(old, new), arguments.threshold))
    return int(any(change.kind(arguments.threshold) == "slower" for change in changes))

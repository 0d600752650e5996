"""`autotune precompile FOLDER -o OUT`: build every binary that serving a recorded model can need."""

import argparse
import sys
from pathlib import Path
from typing import Any

from autotune.base import settings
from autotune.base.errors import BadInput
from autotune.base.text import count, printable
from autotune.core.results import aligned
from autotune.report.terminal import show


def add_to(commands: Any) -> None:
    summary = "build the binaries that serving a recorded model can need, with no GPU"
    details = f"{summary}. The winners come from {settings.CONFIGS} and the cache."
    parser = commands.add_parser("precompile", help=summary, description=details)
    parser.add_argument("folder", type=Path, metavar="FOLDER", help=f"what {settings.RECORD} named")
    out = f"the folder to write, for {settings.BINARIES} to name"
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="OUT", help=out)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from autotune.recording.folder import Recording

    recording = Recording(arguments.folder)
    if missing := [path for path in settings.tuned_files() if not path.is_file()]:
        raise BadInput(f"there is no file {missing[0]}, which {settings.CONFIGS} names")
    from autotune.precompile.command import precompile

    result = precompile(recording, arguments.output, lambda line: print(line, flush=True))
    counts = sorted(((len(built), name) for name, built in result.built.items()), key=lambda each: -each[0])
    if counts:
        show(aligned([["binaries", "kernel"], *([f"{number:,}", printable(name)] for number, name in counts)]))
    show(map(printable, result.remarks))
    for failure in result.failures:
        print(f"autotune precompile: {printable(failure)}", file=sys.stderr)
    if counts:
        total = count(sum(number for number, _ in counts), "binary", "binaries")
        show([f"Wrote {total} of {count(len(counts), 'kernel')} to {arguments.output} ({result.size / 2**20:.1f} MiB)"])
    return 1 if result.failures or not counts else 0

"""`autotune report OUT.html`."""

import argparse
import os
from pathlib import Path
from typing import Any

from autotune.base.files import atomic_write
from autotune.base.text import count
from autotune.cli.cache import add_filters, select
from autotune.report.terminal import show


def add_to(commands: Any) -> None:
    summary = "write a page with plots of the cache's trials"
    parser = commands.add_parser("report", help=summary, description=summary)
    parser.set_defaults(run=run)
    parser.add_argument("out", metavar="OUT.html", type=_page_path)
    add_filters(parser)


def run(arguments: argparse.Namespace) -> int:
    from autotune.report.page import page

    if not (chosen := select(arguments)):
        return 2
    try:
        atomic_write(arguments.out.resolve(), page(chosen).encode())
    except OSError as error:
        raise OSError(f"cannot write {arguments.out}: {error.strerror}") from None
    kernels = count(len({each.entry.key.kernel for each in chosen}), "kernel")
    show([f"Wrote {arguments.out}: {kernels}, {count(len(chosen), 'signature')}."])
    return 0


def _page_path(text: str) -> Path:
    path = Path(os.path.expanduser(text))
    if path.suffix.lower() not in (".html", ".htm"):  # `autotune report kernel.py` must not replace the kernel.
        raise argparse.ArgumentTypeError(f"{text!r} does not end in .html")
    if not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"there is no folder {path.parent}")
    return path

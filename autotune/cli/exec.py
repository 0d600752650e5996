"""`autotune exec`: run a script as Python would, after `patch_triton()`."""

from __future__ import annotations

import argparse
import os
import runpy
import sys
from types import TracebackType
from typing import Any

from autotune.patching import patch_triton


def add_to(commands: Any) -> None:
    summary = "run a Python script with triton.autotune replaced by ours"
    parser = commands.add_parser("exec", help=summary, description=summary, usage="%(prog)s SCRIPT [ARGS...]")
    # PARSER takes one word and all that follow it. REMAINDER after a positional would swallow a `--`.
    parser.add_argument("argv", nargs=argparse.PARSER, metavar="SCRIPT", help="the script, then its own arguments")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    script = arguments.argv[0]
    if not os.path.exists(script):
        print(f"autotune: there is no script {script!r}; write: autotune exec SCRIPT [ARGS...]", file=sys.stderr)
        return 2
    sys.argv = arguments.argv
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.path.dirname(os.path.realpath(script))
    patch_triton()
    try:
        runpy.run_path(script, run_name="__main__")
    except Exception as error:  # It is the script's, so it gets its traceback and not a one-line summary.
        frames = _from_the_script_on(error.__traceback__)
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        return 1
    return 0


def _from_the_script_on(frames: TracebackType | None) -> TracebackType | None:
    while frames is not None and frames.tb_frame.f_globals.get("__name__") in (__name__, runpy.__name__):
        frames = frames.tb_next
    return frames

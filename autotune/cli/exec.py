"""`autotune exec`: run a script as Python would, after `patch_triton()`."""

import argparse
import builtins
import os
import sys
from importlib.machinery import SourceFileLoader
from types import ModuleType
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
    if not os.path.isfile(script):
        print(f"autotune: there is no script {script!r}; write: autotune exec SCRIPT [ARGS...]", file=sys.stderr)
        return 2
    sys.argv, path = arguments.argv, os.path.abspath(script)
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.path.dirname(os.path.realpath(script))
    _patch_with_children()
    # Not `runpy`, which takes `__main__` back while the script's threads and exit handlers still need it.
    main, loader = ModuleType("__main__"), SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __loader__=loader, __builtins__=builtins)
    sys.modules["__main__"], source = main, loader.get_data(path)
    try:
        exec(compile(source, path, "exec", dont_inherit=True), vars(main))
    except (Exception, KeyboardInterrupt) as error:  # Print the script's traceback, without this frame.
        frames = error.__traceback__ and error.__traceback__.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    return 0


def _patch_with_children() -> None:
    """Patch Triton here and in spawned children, which unpickle their preparation data before the script runs."""
    from multiprocessing import spawn

    patch_triton()
    prepare = spawn.get_preparation_data
    spawn.get_preparation_data = lambda name: {**prepare(name), "autotune": _PatchWhenUnpickled()}


class _PatchWhenUnpickled:
    def __reduce__(self) -> tuple[Any, ...]:
        return _patch_with_children, ()

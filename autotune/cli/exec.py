"""`autotune exec`: run a script or a module as Python would, after `patch_triton()`."""

import argparse
import atexit
import builtins
import os
import runpy
import sys
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any

from autotune.base import tally
from autotune.patching import Patch

_USAGE = "autotune exec [--all] (SCRIPT | -m MODULE) [ARGS...]"


def add_to(commands: Any) -> None:
    summary = "run a Python script or module, with its Triton kernels tuned by us"
    parser = commands.add_parser("exec", help=summary, description=summary, usage=_USAGE)
    parser.add_argument("--all", action="store_true", help="also tune the kernels that have no autotuner")
    parser.add_argument("-m", action="store_true", dest="is_module", help="run a module, as python -m does")
    # PARSER takes one word and all that follow it. REMAINDER after a positional would swallow a `--`.
    parser.add_argument("argv", nargs=argparse.PARSER, metavar="SCRIPT", help="the script, then its own arguments")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    sys.argv, target = arguments.argv, arguments.argv[0]
    if not arguments.is_module and not os.path.isfile(target):
        print(f"autotune: there is no script {target!r}; write: {_USAGE}", file=sys.stderr)
        return 2
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.getcwd() if arguments.is_module else os.path.dirname(os.path.realpath(target))
    _patch_with_children(arguments.all, os.getpid())
    # Not `runpy.run_module`, which takes `__main__` back while the script's threads and exit handlers still need it.
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins)
    try:
        if arguments.is_module:
            sys.argv[0] = "-m"  # Until the module has been found.
            runpy._run_module_as_main(target)  # type: ignore[attr-defined]  # noqa: SLF001 (it is `python -m` itself)
        else:
            loader = SourceFileLoader("__main__", path := os.path.abspath(target))
            vars(main).update(__file__=path, __loader__=loader)
            exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))
    except (Exception, KeyboardInterrupt) as error:  # Print the script's traceback, without this frame.
        frames = error.__traceback__ and error.__traceback__.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    return 0


def _patch_with_children(all_kernels: bool, parent: int) -> None:
    """Patch Triton here and in spawned children, which unpickle their preparation data before the script runs."""
    from multiprocessing import spawn, util

    Patch(all_kernels=all_kernels, counts=True)
    atexit.register(_print_summary, parent)
    # A forked child ends without its exit handlers.
    util.register_after_fork(tally, lambda _: util.Finalize(None, _print_summary, (parent,), exitpriority=0))
    prepare, patch = spawn.get_preparation_data, _PatchWhenUnpickled(all_kernels, parent)
    spawn.get_preparation_data = lambda name: {**prepare(name), "autotune": patch}


def _print_summary(parent: int) -> None:
    is_child = os.getpid() != parent
    if tally.has_any() or not is_child:
        prefix = f"autotune (process {os.getpid()})" if is_child else "autotune"
        print("".join(f"{prefix}: {line}\n" for line in tally.summary()), end="", file=sys.stderr, flush=True)


class _PatchWhenUnpickled:
    def __init__(self, *arguments: object) -> None:
        self._arguments = arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return _patch_with_children, self._arguments

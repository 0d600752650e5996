"""The `autotune` command. Exit status 0: done. 1: something could not be tuned. 2: bad usage or input.

Each module here is one command, and has `add_to(commands)`. All are imported for every command, so slow imports
are inside the functions.
"""

import argparse
import importlib
import pkgutil
import sys
from collections.abc import Sequence

from autotune.base.errors import BadInput
from autotune.core.results import TuningError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="autotune", description="An autotuner for JIT GPU kernels.")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", dest="command", required=True)
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}").add_to(commands)
    arguments = parser.parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except BadInput as error:
        print(f"autotune {arguments.command}: {error}", file=sys.stderr)
        return 2
    except (TuningError, ImportError, OSError) as error:
        print(f"autotune: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130

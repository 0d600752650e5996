"""`autotune source`: tune the constants in a header."""

import argparse
import contextlib
import logging
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from autotune.base import log, settings
from autotune.core.results import TuningError
from autotune.report.terminal import show

_EXAMPLE = """example:
  autotune source gemm-config.h --param TILE_M=16,32,64 --param TILE_N=32,64 \\
      --build make --check './gemm check' --run ./gemm --metric '([0-9.]+) GFLOP/s' --maximize
"""


def add_to(commands: Any) -> None:
    summary = "tune the #define, constexpr and const values in a C or C++ file"
    parser = commands.add_parser(
        "source", help=summary, description=summary, epilog=_EXAMPLE, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("file", metavar="FILE", help="it ends as it began, unless --apply is given")
    param_help = "values to try; NAME@LINE picks one of several definitions"
    add("--param", action="extend", nargs="+", required=True, metavar="NAME=V1,V2", help=param_help)
    add("--build", required=True, metavar="CMD", help="runs after each rewrite")
    add("--run", required=True, metavar="CMD", dest="measured", help="what is measured")
    add("--metric", metavar="REGEX", help="captures a number from the run's output (default: wall time)")
    add("--maximize", action="store_true", help="a higher metric is better")
    add("--check", metavar="CMD", help="a candidate is wrong unless this exits with 0")
    add("--timeout", type=float, default=600.0, metavar="S", help="seconds for each command (default: 600)")
    add("--budget", type=int, default=100, metavar="N", help="the most candidates to try (default: 100)")
    add("--apply", action="store_true", help="leave the winner in the file")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from autotune.source import tune_source

    options = {name: getattr(arguments, name) for name in ("build", "check", "metric", "maximize", "timeout", "budget")}
    try:
        with _progress_on_stderr():
            params = parse_params(arguments.param)
            report = tune_source(arguments.file, params, run=arguments.measured, apply=arguments.apply, **options)
    except ValueError as problem:
        print(f"autotune: {problem}", file=sys.stderr)
        return 2
    except TuningError as failure:
        show([str(failure.report)])
        raise
    outcome = "now holds the winner" if arguments.apply else "is unchanged; --apply writes the winner"
    ending = [report.diff, f"{arguments.file} {outcome}."]
    show([str(report), "", *(ending if report.diff else [f"{arguments.file} already holds the winner."])])
    return 0


def parse_params(params: Sequence[str]) -> dict[str, list[object]]:
    parsed: dict[str, list[object]] = {}
    for param in params:
        name, equals, values = (part.strip() for part in param.partition("="))
        if not (name and equals and values):
            raise ValueError(f"--param takes NAME=V1,V2; got {param!r}")
        if name in parsed:
            raise ValueError(f"--param names {name} twice; give all its values at once, as in {name}=V1,V2")
        parsed[name] = [_number_or_text(value.strip()) for value in _split(values)]
    return parsed


def _split(values: str) -> Iterator[str]:
    """Split a list of values at the commas outside brackets, quotes and template arguments."""
    from autotune.source.c_parser import Code, tokenize

    code, start, at = Code(list(tokenize(values))), 0, 0
    while code.text(at):
        if code.text(at) == ",":
            yield values[start : code.tokens[at].start]
            start = code.tokens[at].end
        at = code.after(at)
    yield values[start:]


def _number_or_text(value: str) -> object:
    """The value as a number, so that the search can order it, unless Python would spell it differently, as 010."""
    for kind in int, float:
        with contextlib.suppress(ValueError, OverflowError):
            if str(number := kind(value)) == value and math.isfinite(number):
                return number
    return value


@contextlib.contextmanager
def _progress_on_stderr() -> Iterator[None]:
    handler, level = logging.StreamHandler(), log.logger.level
    log.logger.addHandler(handler)
    if settings.log_level() is None:
        log.logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.logger.removeHandler(handler)
        log.logger.setLevel(level)

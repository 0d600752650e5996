"""`autotune run`: tune a file of shapes, on this machine's GPUs or on a cluster."""

from __future__ import annotations

import argparse
import contextlib
import csv
import math
import sys
import textwrap
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from autotune.base.errors import BadInput
from autotune.cli.diff import add_threshold
from autotune.cli.export import add_max_configs
from autotune.report.terminal import show

if TYPE_CHECKING:
    from autotune.batch.driver import Summary
    from autotune.batch.messages import Plan, Pool, Results
    from autotune.batch.op import Op, Shape

_MOST_LOAD = 64


def add_to(commands: Any) -> None:
    summary = "tune a recording, or every shape in a file, and keep the winners in a tuned file"
    parser = commands.add_parser("run", help=summary, description=summary)
    add = parser.add_argument
    bundled = "gemm, scaled_gemm, conv2d, fused_moe, rmsnorm, cpu_gemm"
    add("op", metavar="OP", help=f"the folder of a recording; or {bundled}, module:Class or file.py:Class")
    add("-i", "--input", type=Path, metavar="SHAPES", help="for an op: a table of shapes, or a tuned file")
    add("-o", "--output", type=Path, metavar="TUNED", help="a .csv, .tsv or .json file; what it has is not tuned again")
    add("--set", type=_setting, action="append", default=[], metavar="COLUMN=VALUE", help="a column that SHAPES lacks")
    add("--profile-file", type=Path, metavar="F", help="append every trial to this .csv or .tsv file")
    add("--retune", action="store_true", help="measure again, whatever the output and the cache have")
    add("--verify", action="store_true", help="only check and time what TUNED holds; exit 1 if any of it fails")
    add_threshold(parser)
    add_max_configs(parser)
    add("--budget", type=_whole(1), metavar="N", help="the most configs to try for each shape")
    add("--max-seconds", type=_positive(1e9), metavar="S", help="stop after this long; the same command goes on")
    add("--dry-run", action="store_true", help="print the shapes as they were read, and stop")
    add("--timeout", type=_positive(1e9), metavar="S", help="the seconds allowed for each config (default: 60)")
    add("--warmup", type=_whole(0), metavar="N", help="a fixed number of warm-up runs, in place of the race")
    add("--iters", type=_whole(1), metavar="N", help="a fixed number of timed runs, in place of the race")
    add("--gpus", type=_gpus, metavar="0,1", help="which of the visible GPUs to use (default: all)")
    add("--load-factor", type=_positive(_MOST_LOAD), metavar="X", help="workers for each GPU (an op: 1)")
    add("--scheduler", metavar="ADDRESS", help="tune on this Dask cluster")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from autotune.batch import loading, shapes

    _check_files(arguments)
    if arguments.input is None:
        return _run_recording(arguments)
    source = loading.find(arguments.op)
    op = source.load()
    file = shapes.read_file(arguments.input, op, arguments.set)
    listed, defaults = file.shapes, ", ".join(file.defaults)
    if defaults:  # Now as well as in the summary, which may be hours away.
        print(f"{arguments.input}: taking {defaults}. To choose, pass --set COLUMN=VALUE.", file=sys.stderr)
    if arguments.dry_run:
        _print_shapes(op, listed)
        return 0
    plan = {"source": source, "load_factor": arguments.load_factor or 1.0, "wants_entries": bool(arguments.scheduler)}
    return _tune(arguments, op, listed, plan, lambda rows: [f"Defaults taken: {defaults}."] * bool(defaults))


def _run_recording(arguments: argparse.Namespace) -> int:
    from autotune.batch import loading
    from autotune.batch.recorded import RecordedCalls
    from autotune.recording.folder import Recording

    if not Path(arguments.op).is_dir() and (":" in arguments.op or arguments.op in loading.bundled()):
        raise BadInput("an op needs a file of shapes: name it with -i")
    if arguments.set:
        raise BadInput("--set is for the columns of an op; a recording has none")
    op = RecordedCalls(Recording(Path(arguments.op)))
    if arguments.dry_run:
        show(map(op.title, op.signatures))
        return 0
    plan = {"source": op.source, "load_factor": arguments.load_factor, "usual_configs": op.usual_configs}
    return _tune(arguments, op, list(op.signatures), plan | {"wants_entries": True}, op.gains)


def _tune(
    arguments: argparse.Namespace,
    op: Op,
    listed: list[Shape],
    planned: dict[str, Any],
    last_lines: Callable[[Any], Iterable[str]],
) -> int:
    from autotune.batch import driver, limiting, messages, output
    from autotune.store.tuned_files import diff

    to_verify = diff.read_whole(arguments.output) if arguments.verify else None
    tuned = output.Output(arguments.output, op, is_read_only=arguments.verify)
    profile = output.ProfileFile(arguments.profile_file) if arguments.profile_file else None
    asked = {"budget": "budget", "timeout": "timeout", "warmup_iters": "warmup", "iters": "iters"}
    plan = messages.Plan(
        devices=tuple(op.devices),
        changes={option: value for option, flag in asked.items() if (value := getattr(arguments, flag)) is not None},
        retune=arguments.retune,
        gpus=arguments.gpus,
        wants_trials=profile is not None,
        to_verify=to_verify,
        threshold=arguments.threshold,
        **planned,
    )
    started, limit = time.monotonic(), arguments.max_seconds or math.inf

    def drive(plan: Plan, results: Results) -> Summary:
        trials = None if "also_try" in plan.changes else profile
        work = driver.Driver(op, listed, results, trials, retune=plan.retune or arguments.verify, max_seconds=limit)
        if listed:
            with contextlib.closing(_pool(plan, arguments.scheduler)) as pool:
                work.run(pool)
        else:
            results.save()
        return work.summary

    summary = limiting.run(drive, plan, tuned, arguments.max_configs) if arguments.max_configs else drive(plan, tuned)
    if arguments.verify:
        return _print_verdict(summary)
    slower = [each for pair in tuned.replaced if (each := diff.Change(*pair)).kind(arguments.threshold) == "slower"]
    show(["Rows that got slower:", *(f"  {change}" for change in slower), ""] * bool(slower))
    _print(summary, time.monotonic() - started)
    show(last_lines(tuned.rows))
    hint = f" To use it, set AUTOTUNE_CONFIGS={arguments.output.resolve()}" if len(tuned) else ""
    print(f"{arguments.output} has {len(tuned)} rows.{hint}")
    return int(bool(summary.failures or summary.faults))


def _check_files(arguments: argparse.Namespace) -> None:
    if arguments.output is None and not arguments.dry_run:
        raise BadInput("name the tuned file with -o, or pass --dry-run")
    if arguments.verify and (arguments.retune or arguments.profile_file or arguments.budget or arguments.max_configs):
        raise BadInput("--verify only reads; leave out --retune, --budget, --max-configs and --profile-file")
    if arguments.profile_file and arguments.output and arguments.profile_file.resolve() == arguments.output.resolve():
        raise BadInput("--profile-file and -o name the same file")


def _pool(plan: Plan, scheduler: str | None) -> Pool:
    from autotune.batch import dask_pool, local_pool

    return local_pool.LocalPool(plan) if scheduler is None else dask_pool.DaskPool(plan, scheduler)


def _print_shapes(op: Op, listed: list[Shape]) -> None:
    from autotune.batch.op import names_of
    from autotune.store.tuned_files.formats import to_cell

    # The `B` of a `batch_op` is the last column. It is left out if there are no batches.
    end = -1 if op.batch_op and all(shape[-1] == 1 for shape in listed) else None
    csv.writer(sys.stdout, lineterminator="\n").writerows(map(to_cell, row[:end]) for row in [names_of(op), *listed])


def _print_verdict(summary: Summary) -> int:
    show(line for failure in summary.failures for line in failure.splitlines())
    left = f", {summary.left} not reached in time" if summary.left else ""
    print(f"Shapes: {summary.tuned} verified, {len(summary.failures)} failed{left}.")
    return int(bool(summary.failures or summary.left))


def _print(summary: Summary, seconds: float) -> None:
    for title, items in ("Configs that crashed or hung", summary.faults), ("Shapes that failed", summary.failures):
        if items:
            print(f"{title}:", *(textwrap.indent(item, "  ") for item in items), "", sep="\n")
    counts = f"{summary.tuned} tuned, {summary.already_done} done before, {len(summary.failures)} failed"
    print(f"Shapes: {counts}, in {seconds:.1f} s.")
    if summary.left:
        print(f"The time was up with {summary.left} left. The same command goes on from here.")


def _whole(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.strip().isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"must be a whole number, {least} or more; got {text!r}")
        return int(text)

    return parse


def _positive(most: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        number = math.nan
        with contextlib.suppress(ValueError):
            number = float(text)
        if not 0 < number <= most:
            raise argparse.ArgumentTypeError(f"must be a number above 0, and at most {most:g}; got {text!r}")
        return number

    return parse


def _setting(text: str) -> tuple[str, str]:
    heading, _, cell = (part.strip() for part in text.partition("="))
    if not heading or not cell:
        raise argparse.ArgumentTypeError(f"must be COLUMN=VALUE, as in dtype=bf16; got {text!r}")
    return heading, cell


def _gpus(text: str) -> tuple[int, ...]:
    return tuple(dict.fromkeys(map(_whole(0), text.split(","))))

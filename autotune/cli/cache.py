"""`autotune cache list|show|clear`."""

import argparse
import json
import sys
from typing import Any

from autotune.base import settings
from autotune.base.text import count, printable
from autotune.report import terminal
from autotune.store.query import Filter, Stored, survey, unreadable, why_none


def add_to(commands: Any) -> None:
    summary = "list, show or remove the stored winners"
    parser = commands.add_parser("cache", help=summary, description=summary)
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)
    for name, run, summary in (
        ("list", _list, "list the entries, one to a line"),
        ("show", _show, "show entries with all their trials"),
        ("clear", _clear, "remove entries: all of them, unless some are picked"),
    ):
        action = actions.add_parser(name, help=summary, description=summary)
        action.set_defaults(run=run)
        action.add_argument("ids", nargs="*", metavar="ID", type=_word, help="an entry's id, or how it begins")
        add_filters(action)
        action.add_argument("--stale", action="store_true", help="only entries that newer code has replaced")
        action.add_argument("--json", action="store_true", help="print JSON")
    action.add_argument("--dry-run", action="store_true", help="say what would be removed, and remove nothing")


def add_filters(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--kernel", metavar="NAME", type=_word, help="only the kernel with this name")
    parser.add_argument("--device", metavar="WORDS", type=_word, help="only devices with this in their name, as H100")
    parser.add_argument("--compiler", metavar="WORDS", type=_word, help="the same for compilers, as 'triton 3.6'")


def filter_from(arguments: argparse.Namespace) -> Filter:
    ids = tuple(getattr(arguments, "ids", ()))
    return Filter(kernel=arguments.kernel, device=arguments.device, compiler=arguments.compiler, ids=ids)


def select(arguments: argparse.Namespace) -> list[Stored]:
    """The entries that the arguments select. If there are none, the reason is printed."""
    root, wanted = settings.cache_dir(), filter_from(arguments)
    found = survey(root)
    chosen = [each for each in found if wanted.admits(each.entry.key)]
    if problems := list(unreadable(root, found)):
        more = f"; and {count(len(problems) - 1, 'more file')}" if problems[1:] else ""
        _complain(f"left out {problems[0]}{more}")
    if not chosen:
        _complain(why_none(root, found, wanted))
    elif getattr(arguments, "stale", False) and not (chosen := [each for each in chosen if each.stale]):
        _complain("no entry is stale")
    return chosen


def _list(arguments: argparse.Namespace) -> int:
    chosen = select(arguments)
    if arguments.json:
        terminal.show([terminal.as_json(chosen, with_trials=False)])
    elif chosen:
        terminal.show(terminal.listing(chosen))
    return 0


def _show(arguments: argparse.Namespace) -> int:
    chosen = select(arguments)
    if arguments.json:
        terminal.show([terminal.as_json(chosen, with_trials=True)])
    else:
        terminal.show(line for each in chosen for line in terminal.details(each))
    return 0 if chosen else 2


def _clear(arguments: argparse.Namespace) -> int:
    from autotune.store.clear import clear

    root, wanted = settings.cache_dir(), filter_from(arguments)
    found = survey(root)
    cleared = clear(root, found, wanted, stale=arguments.stale, dry_run=arguments.dry_run)
    if arguments.json:
        removed = {"entries": list(map(str, cleared.entries)), "leftovers": list(map(str, cleared.leftovers))}
        left = {name: {str(path): why for path, why in getattr(cleared, name).items()} for name in ("kept", "failed")}
        terminal.show([json.dumps({"dry_run": arguments.dry_run, **removed, **left}, indent=1)])
    else:
        if arguments.dry_run and (removable := set(cleared.entries)):
            terminal.show(terminal.listing([each for each in found if each.path in removable]))
        terminal.show(printable(f"Leftover {path}") for path in cleared.leftovers if arguments.dry_run)
        terminal.show(printable(f"Kept {path}: {why}.") for path, why in cleared.kept.items())
        amount = count(len(cleared.entries), "entry", "entries")
        amount += f" and {count(len(cleared.leftovers), 'leftover file')}" if cleared.leftovers else ""
        terminal.show([printable(f"{'Would remove' if arguments.dry_run else 'Removed'} {amount} from {root}.")])
    for path, why in cleared.failed.items():
        _complain(f"cannot remove {path}: {why}")
    if found and not cleared.leftovers and not any(wanted.admits(each.entry.key) for each in found):
        _complain(why_none(root, found, wanted))
    return 1 if cleared.failed else 0


def _word(text: str) -> str:
    if not text.strip():  # An unset shell variable must not pick everything.
        raise argparse.ArgumentTypeError("it is empty")
    return text


def _complain(problem: str) -> None:
    print(f"autotune: {printable(problem)}", file=sys.stderr)

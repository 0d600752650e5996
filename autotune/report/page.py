"""The report: one page with no script, that loads nothing."""

from __future__ import annotations

import importlib.resources
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from autotune.base.text import (
    assignments,
    best_of,
    bounded,
    clipped,
    count,
    duration,
    factor,
    headline,
    telling_apart,
    varying,
)
from autotune.core.entry import Record
from autotune.core.markup import Markup, tag
from autotune.core.table import ranked, trial_table
from autotune.report.plots import Plots, is_timed
from autotune.report.winners import SHADES, WinnerGrid
from autotune.store.query import Stored, by_version

_HEAD = Markup(
    '<meta charset="utf-8"/><meta name="viewport" content="width=device-width, initial-scale=1"/>'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'"/>"""
)
_FASTEST_SHOWN, _REASONS_SHOWN = 8, 8
_MOST_SIGNATURES_WITH_TOOLTIPS = 100  # One for every trial doubles the size of the page.
_COLUMNS = ("Signature", "Winner", "Time", "vs median", "Trials", "Failed")


def page(found: Sequence[Stored]) -> str:
    """`found` is in the order that `survey` gives."""
    groups = sorted(by_version(found), key=lambda group: (group[0].entry.key.kernel, -max(e.written for e in group)))
    kernels = {each.entry.key.kernel for each in found}
    title = f"Tuning report: {clipped(min(kernels), 80) if len(kernels) == 1 else count(len(kernels), 'kernel')}"
    style = importlib.resources.files("autotune.report").joinpath("style.css").read_text(encoding="utf-8")
    head = tag("head", _HEAD, tag("title", title), tag("style", Markup(style)))
    body = tag("body", tag("h1", "Tuning report"), _contents(groups) if len(groups) > 1 else "", map(_kernel, groups))
    return f"<!doctype html>{tag('html', head, body, lang='en')}\n"


def _contents(groups: Sequence[Sequence[Stored]]) -> Markup:
    def row(group: Sequence[Stored]) -> Markup:
        key = group[0].entry.key
        link = tag("a", key.kernel, href=f"#kernel-{key.id}")
        return tag(
            "tr", (tag("td", cell) for cell in (link, key.device, key.compiler, _code(group), f"{len(group):,}"))
        )

    head = tag("tr", (tag("th", name) for name in ("Kernel", "Device", "Compiler", "Code", "Signatures")))
    return tag("nav", tag("table", tag("thead", head), tag("tbody", map(row, groups))))


def _kernel(group: Sequence[Stored]) -> Markup:
    key, names = group[0].entry.key, telling_apart([each.entry.key.signature for each in group])
    winners = WinnerGrid(group, names)
    parameters = varying([record.config for each in group for record in each.entry.records]) or None
    opened = next((each for each in group if each.winner), group[0])

    def signature(stored: Stored) -> Markup:
        plots = _plots(stored, tooltips=len(group) <= _MOST_SIGNATURES_WITH_TOOLTIPS)
        inside = tag("div", _facts(stored), plots, _tables(stored), id=stored.entry.key.id)
        return tag("details", _summary(stored, names, parameters), inside, open="" if stored is opened else None)

    return tag(
        "section",
        tag(
            "header",
            tag("div", tag("h2", key.kernel), tag("p", f"{key.device} · {key.compiler} · code {_code(group)}")),
            tag("dl", (tag("div", tag("dd", value), tag("dt", name)) for value, name in _totals(group))),
        ),
        _figure("The winner across signatures", _shades(), winners.plot(), _note(winners.compromise()))
        if winners.wins
        else "",
        tag(
            "div",
            tag("div", (tag("span", name) for name in _COLUMNS), class_="columns"),
            map(signature, group),
            class_="signatures",
        ),
        id=f"kernel-{key.id}",
    )


def _totals(group: Sequence[Stored]) -> Iterator[tuple[str, str]]:
    yield f"{len(group):,}", "signature" if len(group) == 1 else "signatures"
    yield f"{sum(len(each.entry.records) for each in group):,}", "trials"
    yield f"{sum(len(each.failures) for each in group):,}", "failed"
    yield duration(sum(bounded(each.entry.seconds) for each in group) * 1e6), "of tuning"
    if gains := [gain for each in group if (gain := _gain(each))]:
        yield factor(statistics.geometric_mean(gains)), "vs median config"


def _summary(stored: Stored, names: Sequence[str], parameters: Sequence[str] | None) -> Markup:
    entry, gain = stored.entry, _gain(stored)
    winner = "no winner" if stored.best is None else assignments(stored.best, parameters) or "(defaults)"
    return tag(
        "summary",
        tag("span", clipped(assignments(entry.key.signature, names), 300) or "every call"),
        tag("span", clipped(winner, 300), class_=None if stored.winner else "bad"),
        tag("span", duration(stored.us)),
        tag("span", factor(gain) if gain else "-"),
        tag("span", f"{len(entry.records):,}"),
        tag("span", f"{len(stored.failures):,}", class_="bad" if stored.failures else None),
    )


def _facts(stored: Stored) -> Markup:
    key = stored.entry.key
    facts = [assignments(key.signature), f"checked: {stored.winner.checked}" if stored.winner else ""]
    facts += [f"id {key.id}", "stale" if stored.stale else ""]
    return _note(" · ".join(filter(None, facts)))


def _plots(stored: Stored, *, tooltips: bool) -> Iterator[Markup]:
    if not any(map(is_timed, stored.entry.records)):
        yield _note("No config was timed, so there is nothing to plot.")
        return
    plots = Plots(stored, tooltips=tooltips)
    key = _key([("winner", "winner"), *((status, status) for status in sorted({r.status for r in stored.failures}))])
    ranks, progress = _figure("Time per config", key, plots.time_per_config()), plots.best_so_far()
    yield tag("div", ranks, _figure("Best so far", "", progress), class_="pair")
    if panels := plots.effects():
        hint = tag("small", "best, median and worst for each value; in brackets, how far apart the bests are")
        yield _figure("Each parameter's effect", hint, tag("div", panels, class_="panels"))


def _tables(stored: Stored) -> Iterator[Markup]:
    passed = [record for record in ranked(stored.entry.records, stored.best) if record.status == "ok"]
    if shown := passed[:_FASTEST_SHOWN]:
        rest = f"{len(shown)} of {len(passed):,}; all are in: autotune cache show {stored.entry.key.id}"
        hint = tag("small", rest) if len(passed) > len(shown) else ""
        yield _figure("Best configs", hint, tag("div", trial_table(shown, stored.best), class_="scrolls"))
    if reasons := _by_reason(stored.failures):
        rest = f"the {_REASONS_SHOWN} commonest of {len(reasons):,} reasons"
        hint = tag("small", rest) if len(reasons) > _REASONS_SHOWN else ""
        yield _figure("Failures", hint, *map(_reason, reasons[:_REASONS_SHOWN]))


def _by_reason(failures: Iterable[Record]) -> list[list[Record]]:
    groups = defaultdict(list)
    for record in failures:
        groups[record.status, re.sub(r"\d+", "", headline(record.message))].append(record)
    return sorted(groups.values(), key=len, reverse=True)


def _reason(records: Sequence[Record]) -> Markup:
    first, more = records[0], f" and {len(records) - 1:,} more" if len(records) > 1 else ""
    line = tag("p", tag("b", first.status, class_=first.status), f" in {clipped(best_of(first.config), 300)}{more}")
    return tag("div", line, tag("pre", clipped(first.message, 2000)) if first.message else "", class_="reason")


def _gain(stored: Stored) -> float | None:
    """The median config's time over the winner's."""
    if stored.winner is None or not is_timed(stored.winner):
        return None
    return statistics.median(bounded(r.us) for r in stored.entry.records if is_timed(r)) / bounded(stored.us)


def _code(group: Sequence[Stored]) -> str:
    return group[0].entry.key.code[:8] + (" (stale)" if all(each.stale for each in group) else "")


def _shades() -> Markup:
    limits = [*(f"≤{limit - 1:.0%}" for limit in SHADES), "more"]
    shades = [(f"shade{index}", limit) for index, limit in enumerate(limits)]
    return _key([("won", "winner"), ("", "slower by:"), *shades, ("failed", "failed")])


def _key(items: Iterable[tuple[str, str]]) -> Markup:
    return tag("small", (tag("span", tag("i", class_=class_) if class_ else "", name) for class_, name in items))


def _figure(title: str, hint: str, *content: str) -> Markup:
    return tag("figure", tag("figcaption", tag("b", title), hint), *content)


def _note(text: str) -> Markup:
    return tag("p", text, class_="note") if text else Markup()

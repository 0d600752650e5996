"""The report: one HTML page, which has no script and loads nothing. This module supplies its template's values."""

import importlib.resources
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from markupsafe import Markup

from autotune.base import text
from autotune.base.templates import render
from autotune.core.advice import advice_on
from autotune.core.entry import Record
from autotune.core.results import cells
from autotune.report.plots import Plots, is_timed
from autotune.report.winners import SHADES, WinnerGrid
from autotune.store.query import Stored, by_version

_MOST_SIGNATURES_WITH_TOOLTIPS = 100  # A tooltip for every trial doubles the size of the page.
_FASTEST_SHOWN = 8


def page(found: Sequence[Stored]) -> str:
    """The HTML for these entries, which are in the order that `survey` gives."""
    groups = sorted(by_version(found), key=lambda group: (group[0].entry.key.kernel, -max(e.written for e in group)))
    kernels = {each.entry.key.kernel for each in found}
    return render(
        "report/page.html.j2",
        title=text.clipped(min(kernels), 80) if len(kernels) == 1 else text.count(len(kernels), "kernel"),
        style=Markup(importlib.resources.files("autotune.report").joinpath("style.css").read_text(encoding="utf-8")),
        kernels=list(map(_kernel, groups)),
        bought=_bought(found),
        shades=[*(f"≤{limit - 1:.0%}" for limit in SHADES), "more"],
        assignments=text.assignments,
        best_of=text.best_of,
    )


def _kernel(group: Sequence[Stored]) -> dict[str, Any]:
    key, names = group[0].entry.key, text.telling_apart([each.entry.key.signature for each in group])
    tooltips = len(group) <= _MOST_SIGNATURES_WITH_TOOLTIPS
    return {
        "key": key,
        "code": key.code[:8] + (" (stale)" if all(each.stale for each in group) else ""),
        "totals": list(_totals(group)),
        "winners": WinnerGrid(group, names),
        "names": names,
        "parameters": text.varying([record.config for each in group for record in each.entry.records]) or None,
        "opened": next((each for each in group if each.winner), group[0]),
        "signatures": [_signature(each, tooltips) for each in group],
    }


def _signature(stored: Stored, tooltips: bool) -> dict[str, Any]:
    passed = [trial for trial in stored.ranking if trial.status == "ok"]
    return {
        "stored": stored,
        "gain": stored.entry.gain,
        "advice": advice_on(stored.ranking, stored.best),
        "plots": Plots(stored, tooltips=tooltips) if any(map(is_timed, stored.entry.records)) else None,
        "passed": len(passed),
        "fastest": cells(passed[:_FASTEST_SHOWN], stored.best),
        "reasons": _by_reason(stored.failures),
    }


def _totals(group: Sequence[Stored]) -> Iterator[tuple[str, str]]:
    yield f"{len(group):,}", "signature" if len(group) == 1 else "signatures"
    yield f"{sum(len(each.entry.records) for each in group):,}", "trials"
    yield f"{sum(len(each.failures) for each in group):,}", "failed"
    yield text.duration(sum(text.bounded(each.entry.seconds) for each in group) * 1e6), "of tuning"
    if gains := [gain for each in group if (gain := each.entry.gain)]:
        yield text.factor(statistics.geometric_mean(gains)), "vs baseline"
    yield from _bought(group)


def _bought(entries: Sequence[Stored]) -> list[tuple[str, str]]:
    """The time of a recording's calls with the baselines, and with the winners."""
    weighted = [(each.entry.calls * text.bounded(each.us), each.entry.gain) for each in entries if not each.stale]
    before, after = sum(us * gain for us, gain in weighted if gain), sum(us for us, gain in weighted if gain)
    if not after:
        return []
    times = f"{text.duration(before)} → {text.duration(after)}"
    return [(times, "recorded calls, baseline → tuned"), (text.factor(before / after), "weighted by calls")]


def _by_reason(failures: Iterable[Record]) -> list[list[Record]]:
    groups = defaultdict(list)
    for record in failures:
        groups[record.status, re.sub(r"\d+", "", text.headline(record.message))].append(record)
    return sorted(groups.values(), key=len, reverse=True)

"""Trials as an HTML table, for the page and for notebooks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Protocol

from autotune.base.text import best_of, bounded, clipped, duration, factor, headline, names_in
from autotune.core.markup import Markup, tag
from autotune.core.results import Report, fastest


class Tried(Protocol):
    """A `Trial`, or the `Record` that stores one."""

    @property
    def config(self) -> Mapping[str, object]: ...
    @property
    def status(self) -> str: ...
    @property
    def us(self) -> float | None: ...
    @property
    def spread_us(self) -> float | None: ...
    @property
    def metric(self) -> float | None: ...
    @property
    def message(self) -> str: ...


def ranked(trials: Sequence[Tried], best: Mapping[str, object] | None) -> list[Tried]:
    """The winner, the others that passed from the best down, then the failures."""
    # Nothing says whether a higher metric is better, but the winner's is the best either way.
    top = next((trial.metric for trial in trials if trial.config == best), None) or 0

    def place(trial: Tried) -> tuple[bool, bool, float]:
        behind = (trial.us or 0) if trial.metric is None else abs(trial.metric - top)
        return trial.status != "ok", trial.config != best, behind if trial.status == "ok" else 0

    return sorted(trials, key=place)


def cells(trials: Sequence[Tried], best: Mapping[str, object] | None) -> list[list[str]]:
    """A header, and a row for each of these ranked trials. The last column is the message."""
    names = names_in(trial.config for trial in trials)
    lead = trials[0] if trials and trials[0].status == "ok" and trials[0].config == best else None
    has_metric = any(trial.metric is not None for trial in trials)
    has_time = not has_metric or any(trial.us is not None for trial in trials)
    rows = [["", *names, *["metric"] * has_metric, *["time", "spread", "vs best"] * has_time, "status", ""]]
    for trial in trials:
        behind = factor(bounded(trial.us) / bounded(lead.us)) if lead and lead.us and trial.us else "-"
        rows.append(
            [
                "*" if trial is lead else "",
                *(str(trial.config.get(name, "-")) for name in names),
                *["-" if trial.metric is None else f"{trial.metric:.10g}"] * has_metric,
                *[duration(trial.us), duration(trial.spread_us), behind] * has_time,
                trial.status,
                trial.message,
            ]
        )
    return rows


def trial_table(trials: Sequence[Tried], best: Mapping[str, object] | None, caption: str = "") -> Markup:
    """Its few styles are inline, since a notebook drops style sheets."""
    head, *rows = cells(trials, best)
    return tag(
        "table",
        tag("caption", caption, style="caption-side:bottom;text-align:left") if caption else "",
        tag("thead", tag("tr", (tag("th", clipped(name, 40)) for name in head))) if rows else "",
        tag("tbody", map(_row, rows)),
    )


def _row(row: Sequence[str]) -> Markup:
    *values, message = row
    note = tag("td", headline(message), title=clipped(message, 2000), style="text-align:left") if message else tag("td")
    style = "font-weight:bold" if values[0] else None
    return tag("tr", (tag("td", clipped(value, 40)) for value in values), note, style=style)


_ROWS_SHOWN = 64


def table(report: Report) -> str:
    trials = ranked(report.trials, report.best)
    has_best = report.best or fastest(report.trials) or report.source == "fallback"
    best = best_of(report.best if has_best else None)
    caption = f"best: {best} (source: {report.source}, checked: {report.checked})"
    if hidden := trials[_ROWS_SHOWN:]:
        failed = sum(trial.status != "ok" for trial in hidden)
        caption += f". Only in report.trials: {len(hidden) - failed:,} slower, {failed:,} failed"
    # Without these classes, a notebook would typeset whatever lies between two dollar signs.
    return str(
        tag("div", trial_table(trials[:_ROWS_SHOWN], report.best, caption), class_="tex2jax_ignore mathjax_ignore")
    )

"""A `Report` in a notebook."""

from __future__ import annotations

from autotune.report.markup import tag
from autotune.report.tables import ranked, trial_table
from autotune.report.words import best_of
from autotune.results import Report, fastest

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

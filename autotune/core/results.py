"""The results of a tuning, and the table of trials that reports, notebooks, the terminal and the page all show."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from autotune.base.errors import first_line
from autotune.base.text import best_of, bounded, duration, factor, names_in, printable
from autotune.core.advice import advice_on
from autotune.core.config import Config

Status = Literal["ok", "wrong", "disputed", "inexact", "skipped", "error", "fault", "timeout"]
Source = Literal["tuned", "cache", "fallback"]
Checked = Literal["reference", "manual", "consensus", "baseline", "none"]

RESOURCES = ("registers", "spills", "shared_bytes", "compile_s")

_ROWS_SHOWN = 64
_REASONS_SHOWN = 8
_OUT_OF_MEMORY = re.compile(r"MemoryError|out of memory|ALLOC_FAILED|can(no|')t allocate memory", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class Trial:
    """The result of trying one config. `us` is the median time, and `spread_us` the width of the middle 60% of runs.

    A trial with a `metric` is ranked by the metric instead of its time: lower is better, unless `maximize`.
    """

    config: Config
    status: Status
    us: float | None = None
    spread_us: float | None = None
    metric: float | None = None
    maximize: bool = False
    message: str = ""
    checked: Checked = "none"
    deviation: float | None = None  # A winner's largest error, over the reference's largest magnitude.
    # Stored hashes may cover a trial's repr, so these stay out of it. Each is None where it is not known.
    registers: int | None = field(default=None, repr=False)  # For each thread.
    spills: int | None = field(default=None, repr=False)  # 4-byte words of local memory, for each thread.
    shared_bytes: int | None = field(default=None, repr=False)
    compile_s: float | None = field(default=None, repr=False)

    @property
    def cost(self) -> float | None:
        """The value that tuning minimises."""
        if self.metric is None:
            return self.us
        return -self.metric if self.maximize else self.metric


@dataclass(frozen=True, kw_only=True)
class Report:
    """The config chosen for one signature, and the trials behind the choice. `str(report)` is a table."""

    best: dict[str, Any]
    trials: tuple[Trial, ...]
    source: Source
    checked: Checked
    # With `exact`: the winner's time over that of the fastest config. Stored hashes may cover a report's repr.
    exact_cost: float | None = field(default=None, repr=False)

    @property
    def advice(self) -> tuple[str, ...]:
        """What to try next, as far as the trials show it."""
        return advice_on(self.trials, self.best)

    def __str__(self) -> str:
        trials = ranked(self.trials, self.best)
        rows = [[*row[:-1], _headline(row[-1])] for row in cells(trials[:_ROWS_SHOWN], self.best, plain=True)]
        lines = [line.removeprefix("  ") for line in aligned(rows)] if trials else []
        if len(trials) > _ROWS_SHOWN:
            lines.append(f"... and {len(trials) - _ROWS_SHOWN} slower or failed, in report.trials")
        return "\n".join([*lines, *map(printable, self.advice), self._caption(has_best=not trials)])

    def _repr_html_(self) -> str:
        from autotune.base.templates import render  # Jinja is slow to import.

        trials, caption = ranked(self.trials, self.best), self._caption(has_best=self.source == "fallback")
        if hidden := trials[_ROWS_SHOWN:]:
            failed = sum(trial.status != "ok" for trial in hidden)
            caption += f". Only in report.trials: {len(hidden) - failed:,} slower, {failed:,} failed"
        caption = ". ".join([caption, " ".join(self.advice)]) if self.advice else caption
        return render("core/table.html.j2", cells=cells(trials[:_ROWS_SHOWN], self.best), caption=caption)

    def _caption(self, *, has_best: bool) -> str:
        best = best_of(self.best if has_best or self.best or fastest(self.trials) else None)
        cost = "" if self.exact_cost is None else f", exact: {self.exact_cost:.2f}x the time of the fastest config"
        return f"best: {best} (source: {self.source}, checked: {self.checked}{cost})"


class TuningError(RuntimeError):
    """No config can be launched for this call. `report` holds the trials."""

    def __init__(self, message: str, report: Report) -> None:
        super().__init__(message)
        self.report = report

    def __str__(self) -> str:
        return str(self.args[0])

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.report)


def fastest(trials: Iterable[Trial]) -> Trial | None:
    return min((trial for trial in trials if trial.status == "ok"), key=lambda trial: trial.cost or 0, default=None)


def resources_of(trial: object) -> dict[str, Any]:
    """The `RESOURCES` that a trial or a record knows."""
    return {name: value for name in RESOURCES if (value := getattr(trial, name)) is not None}


def cost_of_exactness(trials: Sequence[Trial], best: Config) -> float:
    times = [bounded(trial.us) for trial in trials if trial.status in ("ok", "inexact")]
    return next(bounded(trial.us) for trial in trials if trial.config.id == best.id) / min(times)


def ran_out_of_memory(message: str) -> bool:
    return bool(_OUT_OF_MEMORY.search(first_line(message)))


def reasons(trials: Iterable[Trial]) -> str:
    """A summary of why the trials failed, with similar failures grouped."""
    groups: dict[tuple[str, str], list[Trial]] = {}
    for trial in trials:
        shape = "".join(character for character in _headline(trial.message) if not character.isdigit())
        groups.setdefault((trial.status, shape), []).append(trial)
    lines = []
    for first, *others in sorted(groups.values(), key=len, reverse=True)[:_REASONS_SHOWN]:
        lines.append(f"  {first.status} in {first.config}" + (f" and {len(others)} more:" if others else ":"))
        lines += [f"    {line}" for line in first.message.splitlines()]
    if len(groups) > _REASONS_SHOWN:
        lines.append(f"  ... and {len(groups) - _REASONS_SHOWN} other reasons, in the error's report")
    return "\n".join(lines)


def _headline(message: str) -> str:
    line = first_line(message)
    return line if len(line) <= 80 else f"{line[:77]}..."


def ranked(trials: Sequence[Trial], best: Mapping[str, object] | None) -> list[Trial]:
    """The trials in display order: the winner, the other passing trials from best to worst, then the failures."""
    # Nothing says whether a higher metric is better, but the winner's is the best either way.
    top = next((trial.metric for trial in trials if trial.config == best), None) or 0

    def place(trial: Trial) -> tuple[bool, bool, float]:
        behind = (trial.us or 0) if trial.metric is None else abs(trial.metric - top)
        return trial.status != "ok", trial.config != best, behind if trial.status == "ok" else 0

    return sorted(trials, key=place)


def cells(trials: Sequence[Trial], best: Mapping[str, object] | None, *, plain: bool = False) -> list[list[str]]:
    """A header, and a row for each of these ranked trials. The last column is the message.

    With `plain`, times are bare numbers of microseconds, which any terminal can print.
    """
    names = names_in(trial.config for trial in trials)
    lead = trials[0] if trials and trials[0].status == "ok" and trials[0].config == best else None
    has_metric = any(trial.metric is not None for trial in trials)
    has_time = not has_metric or any(trial.us is not None for trial in trials)

    def times(trial: Trial) -> list[str]:
        if plain:
            return ["-" if us is None else f"{us:.{2 if us < 100 else 0}f}" for us in (trial.us, trial.spread_us)]
        behind = factor(bounded(trial.us) / bounded(lead.us)) if lead and lead.us and trial.us else "-"
        return [duration(trial.us), duration(trial.spread_us), behind]

    headings = ["us", "spread"] if plain else ["time", "spread", "vs best"]
    known = [name for name in RESOURCES if any(getattr(trial, name) is not None for trial in trials)]
    rows = [["", *names, *["metric"] * has_metric, *headings * has_time, *known, "status", ""]]
    for trial in trials:
        values = (str(trial.config.get(name, "-")) for name in names)
        figures = ["-" if trial.metric is None else f"{trial.metric:.10g}"] * has_metric + times(trial) * has_time
        figures += [_resource(getattr(trial, name)) for name in known]
        rows.append(["*" if trial is lead else "", *values, *figures, trial.status, trial.message])
    return rows


def _resource(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}" if isinstance(value, float) else str(value)


def aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """The rows as lines, with right-aligned columns. The last column is free text, and may span several lines."""
    columns = [[printable(cell) for cell in row[:-1]] for row in rows]
    widths = [max(map(len, column)) for column in zip(*columns, strict=True)]
    for row, fixed in zip(rows, columns, strict=True):
        start = "".join(f"  {cell:>{width}}" for cell, width in zip(fixed, widths, strict=True) if width)
        for line in row[-1].split("\n"):
            yield f"{start}  {printable(line)}".rstrip()
            start = " " * len(start)

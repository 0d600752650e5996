"""What tuning tells its caller."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from autotune.core.config import Config

Status = Literal["ok", "wrong", "error", "fault", "timeout"]
Source = Literal["tuned", "cache", "fallback"]
Checked = Literal["reference", "manual", "consensus", "none"]

_ROWS_SHOWN = 64
_REASONS_SHOWN = 8
_OUT_OF_MEMORY = re.compile(r"MemoryError|out of memory|ALLOC_FAILED|can(no|')t allocate memory", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class Trial:
    """How one config fared. `us` is its median time, and `spread_us` the width of the middle 60% of its runs.

    A trial that has a `metric` is ranked by that and not by its time: lower is better, unless `maximize`.
    """

    config: Config
    status: Status
    us: float | None = None
    spread_us: float | None = None
    metric: float | None = None
    maximize: bool = False
    message: str = ""
    checked: Checked = "none"
    deviation: float | None = None  # Of a winner: its largest error, over the reference's largest magnitude.

    @property
    def cost(self) -> float | None:
        """What tuning makes as low as it can."""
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

    def __str__(self) -> str:
        ranked = sorted(self.trials, key=lambda trial: (trial.config != self.best, trial.cost is None, trial.cost or 0))
        names = list(dict.fromkeys(name for trial in ranked for name in trial.config))
        has_metric = any(trial.metric is not None for trial in ranked)
        rows = [["", *names, *(["metric"] if has_metric else ["us", "spread"]), "status", ""]]
        for place, trial in enumerate(ranked[:_ROWS_SHOWN]):
            mark = "*" if place == 0 and trial.config == self.best else ""
            values = [str(trial.config.get(name, "-")) for name in names]
            figures = [_metric(trial.metric)] if has_metric else [_time(trial.us), _time(trial.spread_us)]
            rows.append([mark, *values, *figures, trial.status, _headline(trial)])
        widths = [max(len(row[column]) for row in rows) for column in range(len(rows[0]) - 1)]
        lines = ["  ".join([*map(str.rjust, row, widths), row[-1]]).rstrip() for row in rows] if ranked else []
        if len(ranked) > _ROWS_SHOWN:
            lines.append(f"... and {len(ranked) - _ROWS_SHOWN} slower or failed, in report.trials")
        best = Config(self.best) if self.best or fastest(self.trials) or not ranked else "none"
        return "\n".join([*lines, f"best: {best} (source: {self.source}, checked: {self.checked})"])

    def _repr_html_(self) -> str:
        from autotune.core.table import table

        return table(self)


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


def ran_out_of_memory(message: str) -> bool:
    return bool(_OUT_OF_MEMORY.search(message.partition("\n")[0]))


def reasons(trials: Iterable[Trial]) -> str:
    """Why the trials failed, with the same reason told once."""
    groups: dict[tuple[str, str], list[Trial]] = {}
    for trial in trials:
        shape = "".join(character for character in _headline(trial) if not character.isdigit())
        groups.setdefault((trial.status, shape), []).append(trial)
    lines = []
    for first, *others in sorted(groups.values(), key=len, reverse=True)[:_REASONS_SHOWN]:
        lines.append(f"  {first.status} in {first.config}" + (f" and {len(others)} more:" if others else ":"))
        lines += [f"    {line}" for line in first.message.splitlines()]
    if len(groups) > _REASONS_SHOWN:
        lines.append(f"  ... and {len(groups) - _REASONS_SHOWN} other reasons, in the error's report")
    return "\n".join(lines)


def _time(us: float | None) -> str:
    return "-" if us is None else f"{us:.2f}" if us < 100 else f"{us:.0f}"


def _metric(value: float | None) -> str:
    return "-" if value is None else f"{value:.10g}"


def _headline(trial: Trial) -> str:
    line = trial.message.partition("\n")[0]
    return line if len(line) <= 80 else f"{line[:77]}..."

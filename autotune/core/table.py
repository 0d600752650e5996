"""The table of trials, which reports, notebooks, the terminal and the HTML page all show."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

from autotune.base.text import bounded, duration, factor, names_in, printable


class Tried(Protocol):
    """A `Trial`, or the `Record` that stores a trial."""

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
    """The trials in display order: the winner, the other passing trials from best to worst, then the failures."""
    # Nothing says whether a higher metric is better, but the winner's is the best either way.
    top = next((trial.metric for trial in trials if trial.config == best), None) or 0

    def place(trial: Tried) -> tuple[bool, bool, float]:
        behind = (trial.us or 0) if trial.metric is None else abs(trial.metric - top)
        return trial.status != "ok", trial.config != best, behind if trial.status == "ok" else 0

    return sorted(trials, key=place)


def cells(trials: Sequence[Tried], best: Mapping[str, object] | None, *, plain: bool = False) -> list[list[str]]:
    """A header, and a row for each of these ranked trials. The last column is the message.

    With `plain`, times are bare numbers of microseconds, which any terminal can print.
    """
    names = names_in(trial.config for trial in trials)
    lead = trials[0] if trials and trials[0].status == "ok" and trials[0].config == best else None
    has_metric = any(trial.metric is not None for trial in trials)
    has_time = not has_metric or any(trial.us is not None for trial in trials)

    def times(trial: Tried) -> list[str]:
        if plain:
            return ["-" if us is None else f"{us:.{2 if us < 100 else 0}f}" for us in (trial.us, trial.spread_us)]
        behind = factor(bounded(trial.us) / bounded(lead.us)) if lead and lead.us and trial.us else "-"
        return [duration(trial.us), duration(trial.spread_us), behind]

    headings = ["us", "spread"] if plain else ["time", "spread", "vs best"]
    rows = [["", *names, *["metric"] * has_metric, *headings * has_time, "status", ""]]
    for trial in trials:
        values = (str(trial.config.get(name, "-")) for name in names)
        figures = ["-" if trial.metric is None else f"{trial.metric:.10g}"] * has_metric + times(trial) * has_time
        rows.append(["*" if trial is lead else "", *values, *figures, trial.status, trial.message])
    return rows


def aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """The rows as lines, with right-aligned columns. The last column is free text, and may span several lines."""
    columns = [[printable(cell) for cell in row[:-1]] for row in rows]
    widths = [max(map(len, column)) for column in zip(*columns, strict=True)]
    for row, fixed in zip(rows, columns, strict=True):
        start = "".join(f"  {cell:>{width}}" for cell, width in zip(fixed, widths, strict=True) if width)
        for line in row[-1].split("\n"):
            yield f"{start}  {printable(line)}".rstrip()
            start = " " * len(start)

"""Advice on a search space. Each sentence says only what the trials show."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

from autotune.base.text import bounded, names_in

_NOTICEABLE = 1.03  # A smaller ratio of times is taken for noise.
_LEAST_VALUES_FOR_EDGE = 3  # Of two values, either is an edge.


class _Trial(Protocol):
    @property
    def config(self) -> Mapping[str, Any]: ...
    @property
    def status(self) -> str: ...
    @property
    def us(self) -> float | None: ...
    @property
    def spills(self) -> int | None: ...
    @property
    def message(self) -> str: ...


def advice_on(trials: Sequence[_Trial], best: Mapping[str, Any] | None) -> tuple[str, ...]:
    winner = next((trial for trial in trials if trial.config == best and _is_timed(trial)), None)
    return (*(_on_winner(trials, winner) if winner else ()), *_on_misfits(trials))


def _on_winner(trials: Sequence[_Trial], winner: _Trial) -> Iterator[str]:
    for name in names_in(trial.config for trial in trials):
        if edge := _edge(trials, winner, name):
            further = "larger" if edge == "largest" else "smaller"
            yield f"The winner has the {edge} {name} that was tried, {winner.config[name]}: try a {further} one."
        elif _never_mattered(trials, name):
            yield f"{name} never changed the time by more than {_NOTICEABLE - 1:.0%}: one value of it is enough."
    if winner.spills:
        yield f"The winner spills {winner.spills} registers a thread: try smaller blocks, or more warps."


def _on_misfits(trials: Sequence[_Trial]) -> Iterator[str]:
    misfits = sum(trial.status == "error" and "out of resource" in trial.message for trial in trials)
    if misfits and 2 * misfits >= len(trials):
        yield f"{misfits} of the {len(trials)} configs tried cannot fit this device: leave them out with where."


def _edge(trials: Sequence[_Trial], winner: _Trial, name: str) -> str | None:
    """The end of a parameter's range that the winner is at, if it clearly beats all configs with another value."""
    values: list[Any] = [trial.config.get(name) for trial in trials]
    value = winner.config.get(name)
    if not all(type(each) in (int, float) for each in values) or len(set(values)) < _LEAST_VALUES_FOR_EDGE:
        return None
    others = [bounded(trial.us) for trial in trials if _is_timed(trial) and trial.config[name] != value]
    if not others or min(others) < _NOTICEABLE * bounded(winner.us):
        return None
    is_least_possible = type(value) is int and value in (0, 1)
    return "largest" if value == max(values) else "smallest" if value == min(values) and not is_least_possible else None


def _never_mattered(trials: Sequence[_Trial], name: str) -> bool:
    """Whether most configs were tried with several values of a parameter, and each value had the same effect."""
    groups = defaultdict(list)
    for trial in trials:
        groups[repr([item for item in trial.config.items() if item[0] != name])].append(trial)
    compared = [group for group in groups.values() if len(group) > 1]
    timed = [group for group in compared if all(map(_is_timed, group))]
    if any(len({trial.status for trial in group}) > 1 for group in compared) or 2 * len(compared) <= len(groups):
        return False
    values, times = {repr(trial.config.get(name)) for trial in trials}, ([bounded(t.us) for t in g] for g in timed)
    is_covered = values == {repr(trial.config.get(name)) for group in timed for trial in group}
    return is_covered and all(max(each) <= _NOTICEABLE * min(each) for each in times)


def _is_timed(trial: _Trial) -> bool:
    return trial.status == "ok" and trial.us is not None

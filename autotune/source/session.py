"""One tuning of one file: puts the guard, the search and the runner together, and restores or keeps the file."""

import dataclasses
import itertools
import numbers
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autotune.base import log
from autotune.base.errors import require_known
from autotune.core.call import Call
from autotune.core.config_set import ConfigSet, ConfigView
from autotune.core.entry import Record
from autotune.core.protocols import Search
from autotune.core.results import Report, Trial, TuningError, fastest, reasons
from autotune.core.space import Space
from autotune.search.basic import Exhaustive, Limited
from autotune.source.backup import FileGuard
from autotune.source.commands import Command
from autotune.source.recipe import Recipe, StepFailed, compile_metric
from autotune.source.resume import environment_id, journal_path, resumed
from autotune.source.rewrite import Header
from autotune.source.runner import SourceRunner, describe
from autotune.source.signals import HeldSignals, Interrupted
from autotune.store.journal import Journal
from autotune.tuning.loop import tune


@dataclass(frozen=True, kw_only=True)
class SourceReport(Report):
    diff: str = ""  # From the original to the winner. Empty if they are the same.


def tune_source(
    file: str | os.PathLike[str],
    params: Space | Mapping[str, Iterable[Any]],
    *,
    build: Command,
    run: Command,
    check: Command | None = None,
    metric: str | None = None,
    maximize: bool = False,
    timeout: float = 600.0,
    budget: int = 100,
    apply: bool = False,
) -> SourceReport:
    """Try values for the `#define`, `constexpr` and `const` definitions in a file, and report the best.

    Args:
        file: A C or C++ source file. It is restored and rebuilt at the end, unless `apply`.
        params: The values for each `NAME` or `NAME@LINE`: numbers, or strings of source text.
        build: A line for the shell, or a list of a program and its arguments. So are `run` and `check`.
        run: What is measured.
        check: Runs after each build. A candidate is `wrong` unless it exits with 0.
        metric: A regular expression whose first group captures a number from `run`. Default: the wall time.
        maximize: A higher metric is better.
        timeout: Seconds allowed for each command.
        budget: The most candidates to try. A larger space is searched with the model.
        apply: Leave the winner in the file.

    Raises:
        ValueError: A name or a value cannot be used, or the build ignores the file. It holds the original.
        TuningError: Every candidate failed, or the last build did. The file holds the original.
        FileConflict: Another run has the file, or somebody has edited it. It is left as it is.
    """
    space = _space_of(params)
    allowed = _allowed_by(space)
    if not (isinstance(budget, numbers.Integral) and budget >= 1):
        raise ValueError(f"budget is a number of candidates, 1 or more; got {budget!r}")
    signals = HeldSignals()
    recipe = Recipe(
        build_command=build,
        check_command=check,
        run_command=run,
        metric=compile_metric(metric),
        maximize=maximize,
        timeout=timeout,
        folder=os.getcwd(),
        check_signals=signals.check,
    )
    size = sum(1 for _ in zip(range(budget + 1), _allowed_by(space), strict=False))
    if size == 0:
        raise ValueError("where allows none of the candidates")

    with signals, FileGuard(Path(file)) as guard:
        axes = [axis for product in space.products for axis in product.axes.items()]
        header = Header(os.fspath(file), guard.original, axes)
        try:
            with Journal(path := journal_path(guard, recipe), environment_id(guard, recipe)) as journal:
                if earlier := resumed(journal, allowed, maximize):
                    log.warn(f"resuming with {len(earlier)} measured by an earlier run; to start afresh, delete {path}")
                runner = SourceRunner(header, guard, recipe, journal)
                trials = _measure(runner, allowed, size, budget, journal, earlier)
                return _conclude(trials, header, guard, recipe, journal, apply)
        except Interrupted as interruption:
            guard.restore()
            log.warn(f"stopped by {interruption}. {file} is restored but not rebuilt; the same command resumes")
            raise


def _measure(
    runner: SourceRunner, allowed: ConfigView, size: int, budget: int, journal: Journal, earlier: Sequence[Trial]
) -> list[Trial]:
    """Run the search. `size` is the number of configs, counted up to one more than the budget."""
    if size > budget:
        log.info(f"searching for the best in {budget} tries, which is the budget")
    places = itertools.count(len(earlier) + 1)

    def record(trial: Trial) -> None:
        journal.ended(Record.of(trial))
        log.info(f"[{next(places)}/{min(size, budget)}] {describe(trial)}")

    tried = {trial.config.id for trial in earlier}
    untried = Exhaustive(allowed, lambda config: config.id not in tried, eager=False)
    search = untried if size <= budget else _modelled(allowed, earlier)
    return tune(Limited(search, budget - len(earlier), lambda: False), runner, record, earlier).trials


def _conclude(
    trials: Sequence[Trial], header: Header, guard: FileGuard, recipe: Recipe, journal: Journal, apply: bool
) -> SourceReport:
    report = SourceReport(best={}, trials=tuple(trials), source="tuned", checked="none")
    problems = []
    if winner := fastest(trials):
        diff = header.diff(winner.config)
        report = dataclasses.replace(report, best=dict(winner.config), checked=winner.checked, diff=diff)
    else:
        problems.append(f"every candidate failed:\n{reasons(trials)}")
    if winner and apply:
        guard.write(header.content(winner.config))
        try:
            recipe.build()
        except StepFailed as failure:
            problems.append(f"the winner, {winner.config}, is not applied: {failure}")
        else:
            guard.require_unedited()
            guard.keep()
    if problems or not apply:
        guard.restore()
        try:
            recipe.build()
        except StepFailed as failure:
            problems.append(f"the original does not build: {failure}")
    journal.discard()
    if problems:
        raise TuningError("\n".join([*problems, f"{guard.path} is as it was before tuning."]), report)
    return report


def _modelled(allowed: ConfigView, earlier: Sequence[Trial]) -> Search:
    from autotune.search.bayesian import BayesianSearch
    from autotune.search.domain import domain_of  # These import NumPy, which would double the start-up time.

    return BayesianSearch(domain_of(allowed), seed=0, known=[(trial.config.encoded, trial.cost) for trial in earlier])


def _space_of(params: object) -> Space:
    if isinstance(params, Space):
        return params
    if not isinstance(params, Mapping):
        raise TypeError(f'params is a Space, or a dict such as {{"TILE": [16, 32]}}; got {params!r}')
    return Space(**params)


def _allowed_by(space: Space) -> ConfigView:
    for product in space.products:
        for where in product.filters:
            require_known(where.required, product.axes, "where", "a parameter")
    return ConfigSet(space, {}).allowed(Call((), {}, {}))

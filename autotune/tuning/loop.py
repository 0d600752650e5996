"""The tuning loop."""

import math
from collections.abc import Callable, Sequence

from autotune.core.protocols import Runner, RunResult, Search
from autotune.core.results import Trial, fastest


def tune(search: Search, runner: Runner, record: Callable[[Trial], None], earlier: Sequence[Trial] = ()) -> RunResult:
    """Try the configs that the search proposes. The result includes `earlier`."""
    trials = list(earlier)
    while configs := search.ask(runner.width):
        leader = fastest(trials)
        batch = {}
        for trial in runner.evaluate(configs, cutoff=leader.us if leader and leader.us else math.inf):
            record(trial)
            batch[trial.config.id] = trial
        for config in configs:  # In the order asked, so that the search does not depend on which trial ended first.
            search.tell(batch[config.id])
            trials.append(batch[config.id])
    return runner.finalize(trials)

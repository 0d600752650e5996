import math

from autotune.core.config import Config
from autotune.core.protocols import RunResult
from autotune.core.results import Trial, fastest
from autotune.search.basic import Exhaustive
from autotune.tuning.loop import tune


class Recorded:
    """A runner with no device: a config's time is its value, and settling overturns the fastest."""

    width = 2

    def __init__(self):
        self.cutoffs = []

    def evaluate(self, configs, cutoff):
        self.cutoffs.append(cutoff)
        return (Trial(config=config, status="ok", us=config["us"]) for config in configs)

    def finalize(self, trials):
        final = [Trial(config=t.config, status="wrong") if t is fastest(trials) else t for t in trials]
        return RunResult(final, fastest(final) and fastest(final).config.id)


def test_the_loop_tries_each_allowed_config_once_and_lets_the_runner_have_the_last_word():
    runner, recorded = Recorded(), []
    search = Exhaustive((Config({"us": us}) for us in range(1, 601)), lambda config: config["us"] % 2 == 0)
    trials = tune(search, runner, recorded.append).trials
    assert [trial.us for trial in recorded] == list(range(2, 601, 2))
    assert runner.cutoffs == [math.inf, 2]
    assert (len(trials), trials[0].status, fastest(trials).us) == (300, "wrong", 4)


def test_exhaustive_search_is_lazy():
    endless = (Config({"n": n}) for n in range(10**12))
    assert Exhaustive(endless, lambda config: True).ask(4)[:2] == [{"n": 0}, {"n": 1}]

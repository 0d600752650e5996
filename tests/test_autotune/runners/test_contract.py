"""What every runner must do. Of the configs, `ms=0` fails, `ms=1` is wrong, and a lower `ms` is faster."""

import contextlib
import math
import re

import pytest
import torch

from autotune import autotune
from autotune.core.call import Call
from autotune.core.config import Config
from autotune.core.protocols import Observer
from autotune.core.results import Trial, fastest
from autotune.runners.in_process import InProcessRunner
from autotune.runners.isolated.runner import IsolatedRunner
from autotune.runners.request import RunRequest
from autotune.source.backup import FileGuard
from autotune.source.recipe import Recipe
from autotune.source.rewrite import Header
from autotune.source.runner import SourceRunner
from autotune.store.journal import Journal
from tests.support import Stopwatch

CONFIGS = [Config({"ms": ms}) for ms in (4, 0, 2, 1, 3)]
STATUSES = ["ok", "error", "ok", "wrong", "ok"]


@contextlib.contextmanager
def for_a_kernel(make):
    watch, x = Stopwatch(), torch.ones(4)

    @autotune(CONFIGS, reference=lambda x: 2 * x, do_bench=watch)
    def double(x, ms):
        watch.note(ms)
        x *= 2 * ms // ms + (ms == 1)

    spec = double.tuner.spec
    with make(RunRequest(spec.name, spec.backend, Call((x,), {}, {"x": x}), spec.options)) as runner:
        yield runner
    assert x.tolist() == [1] * 4


@contextlib.contextmanager
def for_a_header(path):
    path.write_text("#define ms 9\n")
    commands = {"build_command": "! grep 'ms 0' a.h", "check_command": "! grep 'ms 1' a.h", "run_command": "cat a.h"}
    rest = {"maximize": False, "timeout": 60, "folder": str(path.parent), "check_signals": lambda: None}
    recipe = Recipe(**commands, metric=re.compile(r"ms (\d+)"), **rest)
    with FileGuard(path) as guard:
        yield SourceRunner(Header("a.h", guard.original, [("ms", [])]), guard, recipe, Journal(None, ""))
    assert path.read_text() == "#define ms 9\n"


@pytest.fixture(params=["in process", "isolated", "source"])
def open_runner(request, tmp_path):
    """Opens a new runner. Closing it checks that the user's data is as it was."""
    return {
        "in process": lambda: for_a_kernel(lambda run: InProcessRunner(run, Observer())),
        "isolated": lambda: for_a_kernel(lambda run: IsolatedRunner(run, 60, Observer())),
        "source": lambda: for_a_header(tmp_path / "a.h"),
    }[request.param]


def evaluated(runner, configs):
    trials = list(runner.evaluate(configs, math.inf))
    assert len(trials) == len(configs)
    return sorted(trials, key=lambda trial: configs.index(trial.config))


def test_each_config_gets_one_trial_and_the_fastest_right_one_wins(open_runner):
    with open_runner() as runner:
        assert runner.width >= 1
        trials = evaluated(runner, CONFIGS[:2]) + evaluated(runner, CONFIGS[2:])
        result = runner.finalize(trials)
    for stage in trials, result.trials:
        assert [(trial.config, trial.status) for trial in stage] == list(zip(CONFIGS, STATUSES, strict=True))
        assert [trial.cost is not None for trial in stage] == [not trial.message for trial in stage]
    assert fastest(result.trials).config == {"ms": 2} and fastest(result.trials).checked != "none"
    assert not result.no_majority


def test_another_runners_trials_are_checked_again_before_one_wins(open_runner):
    with open_runner() as runner:
        (honest,) = evaluated(runner, [Config({"ms": 2})])
    figure = {"us": 1.0} if honest.metric is None else {"metric": 1.0}
    with open_runner() as runner:
        result = runner.finalize([honest, Trial(config=Config({"ms": 1}), status="ok", **figure)])
    assert [trial.status for trial in result.trials] == ["ok", "wrong"]


def test_with_no_working_config_there_is_no_winner(open_runner):
    with open_runner() as runner:
        assert list(runner.evaluate([], math.inf)) == runner.finalize([]).trials == []
        result = runner.finalize(evaluated(runner, CONFIGS[1::2]))
    assert (fastest(result.trials), result.compiled) == (None, None)

"""A process that can have no worker, as on a GPU in exclusive-process mode, is restarted after each crash."""

import json

import pytest

SCRIPT = """
import contextlib, ctypes, json, os, time
import torch
from autotune import Space, autotune
from autotune.tuning.policy import supervising


@autotune(Space(BLOCK=[1, 2, 3]), reference=lambda x: x + 1, timeout=1, iters=1)
def add_one(x, BLOCK):
    assert str(os.getpid()) == os.environ["PID"], "a worker was started"
    if BLOCK == 2:
        {failure}
    return x + 1


os.environ["PID"] = str(os.getpid())
with supervising(restartable=contextlib.nullcontext):
    assert add_one(torch.arange(2.0)).tolist() == [1, 2]
print(json.dumps({{trial.config["BLOCK"]: trial.status for trial in add_one.report.trials}}))
"""


@pytest.mark.parametrize(
    ("failure", "status", "crashes"), [("ctypes.string_at(0)", "fault", 2), ("time.sleep(60)", "timeout", 1)]
)
def test_the_next_process_blames_only_the_config_that_ended_the_last(python, failure, status, crashes):
    for _ in range(crashes):
        process = python(SCRIPT.format(failure=failure), wait=False)
        process.communicate(timeout=50)
        assert process.returncode != 0
    assert json.loads(python(SCRIPT.format(failure=failure))) == {"1": "ok", "2": status, "3": "ok"}

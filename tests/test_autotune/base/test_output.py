import os
import pty
import subprocess
import sys

import pytest

from autotune.base import settings
from tests.conftest import ROOT

SLOW = """
import time
from autotune import autotune
kernel = autotune([{"n": n} for n in range(4)], iters=1, warmup_iters=0)(lambda n: time.sleep(%s))
kernel()
"""


def on_terminal(source):
    ours, theirs = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, "-c", source], stderr=theirs, env=environment, check=True)
    os.write(theirs, b"end")
    shown = os.read(ours, 1 << 16).decode()
    os.close(ours), os.close(theirs)
    return shown


def test_long_tuning_shows_a_progress_bar_on_a_terminal():
    shown = on_terminal(SLOW % 0.2)
    assert "tuning <lambda>: timing" in shown
    assert "4/4" in shown


def test_tuning_is_silent_off_a_terminal(python):
    assert python(SLOW % 0.2) == ""


@pytest.mark.parametrize("variable", [{"AUTOTUNE_LOG": "info"}, {"TRITON_PRINT_AUTOTUNING": "1"}])
def test_a_variable_turns_the_log_on(python, variable):
    (line,) = python(SLOW % 0, **variable).splitlines()
    assert line.startswith("autotune: <lambda>: tuned 4 configs")


def test_a_bad_log_level_is_named_and_stops_nothing(python):
    assert "AUTOTUNE_LOG=LOUD is not a level" in python(SLOW % 0, AUTOTUNE_LOG="loud")


@pytest.mark.parametrize(
    ("allowed", "ranks", "threads"), [(64, "", 64), (64, "8", 8), (8, "8", 8), (4, "", 4), (64, "99", 1)]
)
def test_compile_threads_are_this_ranks_share_of_the_cores(monkeypatch, allowed, ranks, threads):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(allowed))
    monkeypatch.setattr(settings, "_container_cores", lambda: float("inf"))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", ranks)
    assert settings.compile_threads() == threads


def test_the_cache_defaults_to_the_users_cache_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("AUTOTUNE_CACHE_DIR", "")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert settings.cache_dir() == tmp_path / "autotune"

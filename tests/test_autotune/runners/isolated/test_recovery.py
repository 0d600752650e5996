import os
import signal
import threading

import pytest

from autotune import TuningError, mode
from autotune.runners import in_process
from tests.test_autotune.runners.isolated.villains import blocks_in, call, doubler, failures, notes


def ran_here(log):
    return {int(block) for block, pid in notes(log) if int(pid) == os.getpid()}


@pytest.fixture
def die(python, log):
    """Tune in a process that one of the configs ends."""

    def run(bad, when):
        process = python(
            f"""
            from tests.test_autotune.runners.isolated.villains import *
            call(doubler({str(log)!r}, {bad!r}, when={when!r}))
            """,
            wait=False,
        )
        output, _ = process.communicate(timeout=120)
        assert process.returncode < 0, output
        log.unlink()

    return run


def test_after_a_crash_in_process_the_next_run_keeps_its_times_and_gets_past_it(die, log, cache):
    bad = {3: "segfault", 5: "abort"}
    die(bad, "time")
    report = call(doubler(log, bad, when="time"))
    assert (failures(report), report.best, report.checked) == ({3: "fault", 5: "fault"}, {"BLOCK": 4}, "reference")
    assert set(blocks_in(log, "time")) == {3, 4, 5} and ran_here(log) == {4}
    assert not list(cache.rglob("*.journal"))


def test_after_preemption_the_config_that_was_running_is_tried_in_a_worker_and_can_win(die, log):
    die({5: "kill"}, "build")
    assert call(doubler(log)).best == {"BLOCK": 5}
    assert int(next(pid for block, pid in notes(log) if block == "5")) != os.getpid()
    assert ran_here(log) == set(range(6))


@pytest.mark.parametrize("options", [{}, {"reference": None}, {"strategy": "model", "budget": 6}])
def test_after_ctrl_c_what_was_timed_is_not_timed_again(log, options):
    call(doubler(log, cache_results=False, **options))
    *timed, last = blocks_in(log, "time")[:4]
    with pytest.raises(KeyboardInterrupt):
        call(doubler(log, {last: "Ctrl-C"}, when="time", **options))
    log.unlink()
    report = call(doubler(log, **options))
    assert (len(report.trials), report.best, report.checked != "none") == (6, {"BLOCK": 5}, True)
    assert set(timed).isdisjoint(blocks_in(log, "time"))


def test_a_long_tuning_times_as_it_goes_so_that_little_is_lost(log, monkeypatch):
    monkeypatch.setattr(in_process, "_CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(in_process, "_CHECKPOINT_SECONDS_WHILE_COMPILING", 0)
    with pytest.raises(KeyboardInterrupt):
        call(doubler(log, {4: "Ctrl-C"}))
    log.unlink()
    assert len(call(doubler(log)).trials) == 6 and set(blocks_in(log, "time")) == {4, 5}


def test_a_kept_trial_that_would_win_is_checked_again(log):
    with pytest.raises(KeyboardInterrupt):
        call(doubler(log, {5: "Ctrl-C"}, when="time"))
    report = call(doubler(log, {4: "out of memory", 5: "out of memory"}))
    assert (report.best, report.checked) == ({"BLOCK": 3}, "reference")


def test_times_are_not_kept_for_another_check(log):
    with pytest.raises(KeyboardInterrupt):
        call(doubler(log, {5: "Ctrl-C"}, when="time"))
    log.unlink()
    call(doubler(log, reference=lambda x: x + x))
    assert set(blocks_in(log, "time")) == set(range(6))


def test_a_poisoning_error_raises_at_once_and_the_next_run_gets_past_it(log):
    with pytest.raises(TuningError, match=r"BLOCK=2.*The next run will get past it.\n.*illegal memory access"):
        call(doubler(log, {2: "illegal access"}))
    assert max(blocks_in(log, "run")) == 2
    assert failures(call(doubler(log, {2: "illegal access"}))) == {2: "fault"}


def test_with_no_journal_the_error_points_to_isolation(log):
    with pytest.raises(TuningError, match="With isolate=True"):
        call(doubler(log, {2: "illegal access"}, cache_results=False))


@pytest.mark.parametrize(("how", "expected"), [("illegal access", {2: "fault"}), ("Ctrl-C", {})])
def test_a_suspect_that_no_worker_can_take_is_left_out_only_on_evidence(log, logged, how, expected):
    lock = threading.Lock()
    unsendable = {"post_hook": lambda arguments, exception: lock}
    with pytest.raises((TuningError, KeyboardInterrupt)):
        call(doubler(log, {2: how}, **unsendable))
    assert failures(call(doubler(log, **unsendable))) == expected
    assert len(logged()) == len(expected)


def test_a_bug_in_the_users_check_leaves_no_suspect(log):
    def check(out, ref):
        return 1 / int(os.environ["VILLAINS"].endswith("{})"))

    with pytest.raises(ZeroDivisionError):
        call(doubler(log, {9: "exit"}, manual_check=check))
    call(doubler(log, manual_check=check))
    assert {int(pid) for _, pid in notes(log)} == {os.getpid()}


def test_a_crash_just_after_a_run_is_got_past_too(python):
    script = """
        import ctypes, torch
        from autotune import Space, autotune

        @autotune(Space(BLOCK=[1, 2, 3]), reference=lambda x: x + 1, workers=1)
        def kernel(x, BLOCK):
            return torch.frombuffer((ctypes.c_float * 4).from_address(4096), dtype=x.dtype) if BLOCK == 2 else x + 1

        kernel(torch.ones(4))
        print({trial.config["BLOCK"]: trial.status for trial in kernel.report.trials}[2])
    """
    first = python(script, wait=False)
    assert (first.communicate()[0], first.returncode) == ("", -signal.SIGSEGV)
    assert python(script) == "fault"


def test_a_fallback_avoids_what_was_running_when_a_tuning_ended(log):
    with pytest.raises(TuningError):
        call(doubler(log, {0: "illegal access"}))
    with mode("cached"):
        assert call(doubler(log, {0: "illegal access"})).best != {"BLOCK": 0}

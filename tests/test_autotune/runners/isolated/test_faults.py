import ctypes
import os
import subprocess
import time
import weakref

import pytest
import torch

from autotune import Space, TuningError, autotune, mode
from autotune.core.faults import corrupts_context
from tests.support import InOrder, statuses
from tests.test_autotune.runners.isolated.villains import (
    blocks_in,
    call,
    doubler,
    failures,
    is_alive,
    misbehave,
    note,
    notes,
)

CRASHES = {
    "segfault": "SIGSEGV",
    "abort": "LLVM ERROR: cannot select",
    "exit": "exited with status 3",
    "kill": "SIGKILL",
}


def message(report, block):
    return next(trial.message for trial in report.trials if trial.config["BLOCK"] == block)


@pytest.mark.parametrize("when", ["build", "run", "time"])
@pytest.mark.parametrize("how", CRASHES)
def test_a_crash_costs_that_config_and_is_noticed_without_the_timeout(log, how, when):
    report = call(doubler(log, {2: how, 5: how}, when=when, timeout=3600))
    assert (failures(report), report.best, report.checked) == ({2: "fault", 5: "fault"}, {"BLOCK": 4}, "reference")
    assert CRASHES[how] in message(report, 2)


@pytest.mark.parametrize(
    ("how", "words"),
    [
        ("illegal access", "illegal memory access"),
        ("overrun", "wrote outside arg1"),
        ("underrun", "wrote outside arg0"),
    ],
)
def test_a_config_that_spoils_its_worker_is_a_fault_and_the_rest_get_a_new_one(log, how, words):
    report = call(doubler(log, {1: how, 5: how}, isolate=True))
    assert (failures(report), report.best) == ({1: "fault", 5: "fault"}, {"BLOCK": 4})
    assert words in message(report, 1)
    spoiled = {pid for block, pid in notes(log, "run") if block in "15"}
    assert spoiled.isdisjoint(pid for _, pid in notes(log, "time"))


@pytest.mark.parametrize("when", ["build", "run"])
@pytest.mark.parametrize("how", ["loop", "keep the GIL"])
def test_a_hang_is_a_timeout_of_the_right_config_and_its_process_is_dead(log, how, when):
    report = call(doubler(log, {1: how}, when=when, timeout=1, count=4))
    assert (failures(report), report.best) == ({1: "timeout"}, {"BLOCK": 3})
    assert message(report, 1) == f"still {'compiling' if when == 'build' else 'running'} after 1 s"
    assert not any(is_alive(pid) for block, pid in notes(log, when) if block == "1")


def test_a_hung_worker_is_killed_with_its_children_even_those_in_another_session(log):
    @autotune(Space(BLOCK=[1, 2]), timeout=1)
    def spawn(BLOCK):
        if BLOCK == 1:
            for detached in False, True:
                note(log, "child", subprocess.Popen(["sleep", "600"], start_new_session=detached).pid)
            misbehave("loop")

    spawn()
    assert [is_alive(pid) for (pid,) in notes(log)] == [False, False]


def test_a_death_is_noticed_though_a_forked_child_holds_the_socket(log):
    @autotune(Space(BLOCK=[1, 2]), timeout=3600)
    def fork(BLOCK):
        if BLOCK == 1:
            misbehave("loop" if ctypes.PyDLL(None).fork() == 0 else "exit")

    fork()
    assert statuses(fork.report) == {1: "fault", 2: "ok"}


def test_a_worker_killed_from_outside_costs_no_config(log):
    @autotune(Space(BLOCK=[1, 2, 3]), isolate=True)
    def victim(BLOCK):
        if BLOCK == 1 and not notes(log):
            note(log, "killed", "once")
            misbehave("kill")

    victim()
    assert (statuses(victim.report), notes(log)) == ({1: "ok", 2: "ok", 3: "ok"}, [["once"]])


def test_a_config_that_makes_a_later_one_crash_is_the_fault_and_its_victim_is_not():
    damage = []

    @autotune(Space(BLOCK=list(range(6))), isolate=True)
    def kernel(BLOCK):
        if BLOCK == 2:
            damage.append(True)
        elif BLOCK == 5 and damage:
            misbehave("segfault")

    kernel()
    assert failures(kernel.report) == {2: "fault"}
    assert message(kernel.report, 2).startswith("after it had run, BLOCK=5 could not: the worker was killed by SIGSEGV")


@pytest.mark.parametrize("how", ["kill", "loop"])
def test_builds_that_fail_only_side_by_side_are_made_one_at_a_time(how):
    building = []

    @autotune(Space(BLOCK=[1, 2]), factory=True, workers=2, timeout=1)
    def factory(BLOCK):
        building.append(BLOCK)
        time.sleep(0.2)
        misbehave(how if len(building) > 1 else None)
        building.remove(BLOCK)
        return lambda: None

    factory()()
    assert statuses(factory.report) == {1: "ok", 2: "ok"}


def test_the_tuning_of_a_kernel_that_a_config_calls_does_not_count_against_its_timeout():
    @autotune(Space(INNER=list(range(8))), do_bench=lambda call, quantiles: time.sleep(0.2) or 1.0)
    def inner(INNER):
        pass

    @autotune(Space(BLOCK=[1, 2]), timeout=1)
    def outer(BLOCK):
        inner()

    assert statuses(outer.tune()) == {1: "ok", 2: "ok"}


def test_a_lost_device_does_not_hide_the_fault_when_the_output_is_a_view():
    @autotune(Space(BLOCK=[1, 2, 3]), isolate=True)
    def kernel(out, BLOCK):
        if BLOCK == 2:  # From here on all work on the device fails, as on a GPU.
            torch.equal = lambda *tensors: misbehave("illegal access")
            misbehave("illegal access")
        out.fill_(1)

    kernel(torch.zeros(16)[:8])
    assert failures(kernel.report) == {2: "fault"}


def test_a_config_that_overwrites_the_reference_does_not_get_the_others_rejected():
    answers = []

    def reference(x):
        answers.append(2 * x)
        return answers[-1]

    @autotune(Space(BLOCK=[1, 2, 3]), isolate=True, reference=reference)
    def kernel(x, BLOCK):
        if BLOCK == 1:
            answers[-1].fill_(7)
        return 2 * x

    kernel(torch.ones(8))
    assert statuses(kernel.report) == {1: "fault", 2: "ok", 3: "ok"}


def test_a_winner_that_crashes_only_when_it_is_checked_again_loses():
    runs = []

    @autotune(Space(BLOCK=[1, 2]), isolate=True, reference=lambda x: x + 1, do_bench=InOrder())
    def kernel(x, BLOCK):
        runs.append(BLOCK)
        if BLOCK == 2 and runs.count(2) > 4:
            misbehave("segfault")
        return x + 1

    kernel(torch.ones(8))
    assert (statuses(kernel.report), kernel.report.checked) == ({1: "ok", 2: "fault"}, "reference")


@pytest.mark.parametrize("options", [{}, {"strategy": "model", "budget": 8}], ids=["exhaustive", "model"])
def test_a_vote_takes_in_the_configs_of_workers_that_have_died(options):
    @autotune(Space(BLOCK=list(range(8))), isolate=True, workers=1, max_seconds=600, **options)
    def kernel(x, BLOCK):
        misbehave("segfault" if BLOCK in (2, 6) else None)
        if BLOCK == 0:
            return x
        time.sleep(0.001)
        return 2 * x

    assert kernel(torch.ones(8))[0] == 2
    assert (failures(kernel.report), kernel.report.checked) == ({0: "wrong", 2: "fault", 6: "fault"}, "consensus")


def test_builds_run_side_by_side_in_the_worker(log):
    @autotune(Space(BLOCK=[1, 2]), factory=True, workers=2, timeout=30)
    def factory(BLOCK):
        note(log, "build", BLOCK)
        while len(notes(log)) < 2:
            time.sleep(0.01)
        return lambda: None

    factory()()
    assert statuses(factory.report) == {1: "ok", 2: "ok"}


def test_a_build_that_crashes_is_survived_when_the_key_names_the_callables_argument(log):
    report = call(doubler(log, {0: "abort"}, when="build", isolate=True, key=["x"]))
    assert failures(report) == {0: "fault"}
    with mode("strict"):
        assert call(doubler(log, {0: "abort"}, when="build", key=["x"])).source == "cache"


def test_faults_are_stored_even_with_no_winner_and_are_not_run_again(log):
    for _ in range(2):
        with pytest.raises(TuningError, match=r"fault in BLOCK=0 and 1 more:\s+the worker exited") as raised:
            call(doubler(log, {0: "exit", 1: "exit"}, count=2, isolate=True))
        assert failures(raised.value.report) == {0: "fault", 1: "fault"}
        assert sorted(blocks_in(log, "run")) == [0, 0, 1, 1]


@pytest.mark.parametrize("change", [{"count": 7}, {"do_bench": None}, {"reference": None}])
def test_a_stored_fault_stays_out_of_later_tuning_in_process(log, change):
    call(doubler(log, {2: "segfault"}, isolate=True))
    log.unlink()
    assert failures(call(doubler(log, {2: "segfault"}, **change))) == {2: "fault"}
    assert 2 not in blocks_in(log, "build")


def test_retuning_tries_a_stored_fault_again_and_only_in_a_worker(log):
    call(doubler(log, {5: "segfault"}, isolate=True))
    x, out = torch.ones(64), torch.zeros(64)
    assert failures(doubler(log, {5: "segfault"}).tune(x, out)) == {5: "fault"}
    assert doubler(log).tune(x, out).best == {"BLOCK": 5}


def test_a_timeout_is_tried_again_only_when_the_limit_grows(log):
    call(doubler(log, {5: "loop"}, timeout=1))
    for options in {"timeout": 1}, {"timeout": 0.5}, {}:
        assert call(doubler(log, **options)).source == "cache"
    log.unlink()
    assert call(doubler(log, timeout=30)).best == {"BLOCK": 5}
    assert sorted(blocks_in(log, "time")) == [4, 5]


@pytest.mark.parametrize("isolate", [False, True])
def test_running_out_of_memory_is_an_error_that_is_tried_again_by_the_next_process(log, isolate):
    kernel = doubler(log, {5: "out of memory"}, isolate=isolate)
    assert failures(call(kernel)) == {5: "error"}
    assert call(doubler(log, isolate=isolate)).best == {"BLOCK": 5}


def test_what_a_config_held_when_it_ran_out_of_memory_is_released():
    held = []

    @autotune(Space(BLOCK=[1, 2]), factory=True, workers=1)
    def factory(BLOCK):
        workspace = torch.zeros(8)
        held.append(weakref.ref(workspace))

        def run():
            if BLOCK == 1:
                raise torch.OutOfMemoryError(f"CUDA out of memory, beside {workspace.nbytes} bytes")
            assert held[0]() is None

        return run

    factory()()
    assert statuses(factory.report) == {1: "error", 2: "ok"}


def test_a_crash_in_the_reference_is_blamed_on_no_config(log, cache):
    with pytest.raises(TuningError, match=r"no config running.*SIGSEGV"):
        call(doubler(log, isolate=True, reference=lambda x: misbehave("segfault")))
    assert not list(cache.rglob("*.json"))


def test_a_bug_in_the_users_check_is_raised_as_itself_with_the_workers_traceback(log):
    with pytest.raises(ZeroDivisionError) as raised:
        call(doubler(log, isolate=True, manual_check=lambda out, ref: 1 / 0))
    assert "1 / 0" in str(raised.value.__cause__)


def test_the_variable_isolates_and_the_argument_overrules_it(log, monkeypatch):
    monkeypatch.setenv("AUTOTUNE_ISOLATE", "1")
    call(doubler(log))
    assert str(os.getpid()) not in {pid for _, pid in notes(log, "time")}
    log.unlink()
    call(doubler(log, isolate=False, cache_results=False))
    assert {pid for _, pid in notes(log)} == {str(os.getpid())}


@pytest.mark.parametrize(
    "options", [{"timeout": 0}, {"timeout": "5"}, {"timeout": 5, "isolate": False}, {"isolate": "yes"}]
)
def test_bad_options_are_refused_at_decoration(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        autotune([{}], **options)


@pytest.mark.parametrize(
    ("text", "poisons"),
    [
        ("Triton Error [CUDA]: an illegal memory access was encountered", True),
        ("CUDA error: misaligned address\nSearch for `cudaErrorMisalignedAddress'", True),
        ("CUDA error: unspecified launch failure", True),
        ("CUDA error: an illegal instruction was encountered", True),
        ("CUDA error: device-side assert triggered", True),
        ("CUDA error: uncorrectable ECC error encountered", True),
        ("cuLaunchKernel failed with CUDA_ERROR_ILLEGAL_ADDRESS", True),
        ("Triton Error [HIP]:  Code: 700, Messsage: an illegal memory access was encountered", True),
        ("hipErrorLaunchFailure", True),
        ("CUDA error: invalid argument\nCompile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.", False),
        ("CUDA error: too many resources requested for launch", False),
        ("CUDA out of memory. Tried to allocate 2 GiB", False),
        ("ptxas died with <Signals.SIGILL: 4>: Illegal instruction", False),
    ],
)
def test_errors_that_poison_a_context_are_told_from_those_that_do_not(text, poisons):
    assert corrupts_context(RuntimeError(text)) is poisons

import os
import signal
import threading
import types
from pathlib import Path

import pytest
import torch

from autotune import Space, TuningError, autotune
from autotune.runners.isolated import worker_factory, worker_pool
from autotune.runners.isolated.environment import WorkerEnv
from autotune.tuning.policy import supervising
from tests.test_autotune.runners.isolated.villains import call, doubler, eventually, failures, is_alive, note, notes


def workers(log):
    return {int(pid) for _, pid in notes(log, "time")}


def parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def test_one_worker_serves_many_signatures_and_exits_when_idle(log, monkeypatch):
    kernel = doubler(log, isolate=True)
    kernel(torch.ones(1), torch.ones(1))
    monkeypatch.setattr(worker_pool, "WORKER_IDLE_SECONDS", 0.1)
    kernel(torch.ones(2), torch.ones(2))
    (worker,) = workers(log)
    assert eventually(lambda: not is_alive(worker))
    assert not failures(call(kernel)) and len(workers(log)) == 2


def test_the_forkserver_exits_when_idle_and_visible_devices_reach_its_workers(log, monkeypatch):
    monkeypatch.setattr(worker_pool, "WORKER_IDLE_SECONDS", 0.1)
    monkeypatch.setattr(worker_pool, "FORKSERVER_IDLE_SECONDS", 0.1)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,1")
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "2")

    @autotune(Space(BLOCK=[1, 2]), isolate=True)
    def kernel(BLOCK):
        at_start = Path("/proc/self/environ").read_bytes().split(b"\0")
        assert {b"CUDA_VISIBLE_DEVICES=3,1", b"HIP_VISIBLE_DEVICES=2"} <= set(at_start)
        note(log, "forkserver", parent_of(os.getppid()))

    kernel.tune()
    assert eventually(lambda: not Path(f"/proc/{notes(log)[0][0]}").exists())


def test_threads_get_a_worker_each(log):
    kernel, reports = doubler(log, {1: "segfault"}, isolate=True), []
    tune = lambda n: reports.append(kernel.tune(torch.ones(n), torch.ones(n)))
    threads = [threading.Thread(target=tune, args=(n,)) for n in (1, 2, 3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert list(map(failures, reports)) == [{1: "fault"}] * 3


@pytest.mark.parametrize("busy_for", [2, worker_factory.ATTEMPTS])
def test_a_worker_that_cannot_start_is_tried_again_and_no_config_is_blamed(log, monkeypatch, tmp_path, cache, busy_for):
    real_capture, waits = WorkerEnv.capture, []

    def capture(device, variables):
        good = real_capture(device, variables)
        return good.__class__(**{**vars(good), "directory": str(tmp_path / "later")})

    def sleep(seconds):
        waits.append(seconds)
        if len(waits) == busy_for:
            (tmp_path / "later").mkdir()

    monkeypatch.setattr(WorkerEnv, "capture", capture)
    monkeypatch.setattr("tenacity.nap.time", types.SimpleNamespace(sleep=sleep))
    if busy_for < worker_factory.ATTEMPTS:
        assert not failures(call(doubler(log, isolate=True)))
    else:
        with pytest.raises(TuningError, match=r"no worker could be started in 6 attempts: .*later"):
            call(doubler(log, isolate=True))
        assert not list(cache.rglob("*.json"))
    assert waits[:2] == [0.25, 0.5]


def test_ctrl_c_kills_the_worker_at_once(log):
    def interrupt():
        eventually(lambda: notes(log, "run"))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        call(doubler(log, {0: "keep the GIL"}, timeout=3600))
    assert not is_alive(notes(log, "run")[0][1])


def test_all_die_with_a_caller_that_is_killed_even_if_it_has_forked(python, log):
    caller = python(
        f"""
        import ctypes, threading, time
        from tests.test_autotune.runners.isolated.villains import *

        def fork():
            eventually(lambda: notes({str(log)!r}, "run"), 100)
            if (child := ctypes.PyDLL(None).fork()) == 0:
                ctypes.PyDLL(None).pause()
            print(child, flush=True)

        threading.Thread(target=fork).start()
        call(doubler({str(log)!r}, {{0: "keep the GIL"}}, timeout=3600))
        """,
        wait=False,
    )
    fork = int(caller.stdout.readline())
    try:
        worker = int(notes(log, "run")[0][1])
        family = [worker, parent_of(worker), parent_of(parent_of(worker))]
        caller.kill()
        assert eventually(lambda: not any(map(is_alive, family)))
    finally:
        os.kill(fork, signal.SIGKILL)
        caller.kill()
        caller.communicate()


def test_a_forked_child_does_not_use_its_parents_worker(log):
    call(doubler(log, isolate=True))
    if (child := os.fork()) == 0:
        os._exit(len(worker_pool._idle) + len(worker_pool._forkservers))
    assert os.waitpid(child, 0)[1] == 0
    call(doubler(log, isolate=True, cache_results=False))
    assert len(workers(log)) == 1


def test_processes_that_take_turns_are_never_timed_together(log, tmp_path):
    def do_bench(call, quantiles):
        note(log, "timing", "begins")
        threading.Event().wait(0.02)
        note(log, "timing", "ends")
        return 1.0

    kernel = doubler(log, isolate=True, do_bench=do_bench)
    threads = [threading.Thread(target=kernel, args=(torch.ones(n), torch.ones(n))) for n in (1, 2, 3)]
    with supervising(device_lock_file=str(tmp_path / "turns")):
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert notes(log, "timing") == [["begins"], ["ends"]] * 18

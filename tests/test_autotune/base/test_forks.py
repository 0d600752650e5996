"""A forked child inherits no lock, and no unfinished work, from the threads that it does not have."""

import ast
import contextlib
import gc
import importlib
import io
import multiprocessing
import os
import sys
import threading

import pytest
import torch
import triton
import triton.language as tl

from autotune import Space, autotune, mode
from autotune.backends.triton import backend
from autotune.base import bounded, forks, progress
from autotune.base.files import LockHeld, file_lock
from autotune.base.patches import SharedPatch
from autotune.runners import claims, locks
from autotune.store.journal import Journal
from autotune.tuning import policy
from tests.support import InOrder, blocks

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")
PATIENCE = 30


def forked(work):
    (child := multiprocessing.get_context("fork").Process(target=work, daemon=True)).start()
    return child


def succeeds(child):
    child.join(PATIENCE)
    child.kill()
    return child.exitcode == 0


@contextlib.contextmanager
def another_thread(work):
    """Runs work(stop) in a thread, which stays inside its first call of `stop` until the block ends."""
    stopped, resume, process = threading.Event(), threading.Event(), os.getpid()

    def stop():
        if os.getpid() == process and not stopped.is_set():
            stopped.set()
            resume.wait(2 * PATIENCE)

    (thread := threading.Thread(target=work, args=(stop,))).start()
    try:
        assert stopped.wait(PATIENCE)
        yield resume
    finally:
        resume.set()
        thread.join()


def holding(lock):
    def hold(stop):
        with lock:
            stop()

    return another_thread(hold)


def add_one(**options):
    return autotune(blocks(1, 2), do_bench=InOrder(), **options)(lambda x, BLOCK: x + 1)


@pytest.mark.parametrize("stage", ["filtering", "compiling", "checking", "timing"])
def test_a_child_tunes_the_very_call_that_another_thread_was_tuning(stage):
    stops, view, parse = {}, torch.zeros(8)[:4], ast.parse

    def reach(name):
        stops.get(name, bool)()
        return True

    def run(x):
        reach("checking" if gc.isenabled() else "timing")
        return x + 1

    space = Space(BLOCK=[1, 2]).where(lambda BLOCK: reach("filtering"))
    options = {"factory": True, "cache_results": False, "warmup_iters": 0, "iters": 1}
    kernel = autotune(space, **options)(lambda BLOCK: reach("compiling") and (lambda x: run(x)))()

    def in_child():
        assert gc.isenabled() and ast.parse is parse
        assert kernel(view).tolist() == [1] * 4 and kernel.report.source == "tuned"

    with another_thread(lambda stop: stops.update({stage: stop}) or kernel(view)):
        assert succeeds(forked(in_child))
    assert kernel.report.source == "tuned"


def test_a_child_waits_for_its_parents_lease_and_takes_the_winner():
    stops = []
    timer = lambda call, quantiles: [stops[0]() or 1.0] * len(quantiles)
    kernel = autotune(blocks(1, 2), do_bench=timer)(lambda x, BLOCK: x + 1)

    def in_child():
        kernel(torch.ones(2))
        assert kernel.report.source == "cache"

    with another_thread(lambda stop: stops.append(stop) or kernel(torch.ones(2))):
        child = forked(in_child)
    assert succeeds(child)


def test_the_short_locks_are_free_in_a_child():
    kernel = add_one()
    held = [bounded._lock, policy._lock, locks._changed, claims._changed, kernel.tuner.winners._lock]
    held += [backend._interpreter_lock, getattr(type(kernel.tuner.spec).code, "lock", forks.lock())]

    def hold(stop):
        with contextlib.ExitStack() as stack:
            for lock in held:
                stack.enter_context(lock)
            stop()

    def in_child():
        with mode("tune"), backend._interpreter_lock:
            kernel(torch.ones(2))

    with another_thread(hold):
        assert succeeds(forked(in_child))


def test_the_thread_that_forks_keeps_its_own_locks_and_patches():
    lock, applied = forks.lock(), []
    patch = SharedPatch(lambda: applied.append(True) or applied.clear)

    def in_child():
        lock.release()
        assert applied
        patch.__exit__()
        assert not applied

    with holding(patch), lock, patch:
        assert succeeds(forked(in_child))


def test_a_child_does_not_keep_the_lease_of_a_parent_that_was_killed(python, tmp_path):
    parent = python(
        """
        import os, signal, sys
        from autotune.base.files import file_lock

        with file_lock("lease"):
            if os.fork() == 0:
                signal.alarm(60)
                print(os.getpid(), flush=True)
            signal.pause()
        """,
        wait=False,
    )
    with parent:
        child = int(parent.stdout.readline())
        try:
            parent.kill()
            parent.wait()
            with file_lock(tmp_path / "lease", timeout=0):
                pass
        finally:
            os.kill(child, 9)


def test_a_child_that_leaves_its_parents_blocks_leaves_the_lease_and_the_journal_alone(tmp_path):
    with contextlib.ExitStack() as stack:
        stack.enter_context(file_lock(tmp_path / "lease"))
        journal = stack.enter_context(Journal(path := tmp_path / "journal", ""))
        written = path.read_text()
        assert succeeds(forked(lambda: stack.close() or journal.discard()))
        assert path.read_text() == written and journal.is_kept
        with pytest.raises(LockHeld), file_lock(tmp_path / "lease", timeout=0):
            pass


def test_a_function_may_fork_in_its_trials_and_the_child_may_tune():
    inner = add_one()

    @autotune(blocks(1, 2), warmup_iters=0, iters=1)
    def outer(x, BLOCK):
        assert succeeds(forked(lambda: inner.tune(torch.ones(2))))
        return x * 2

    assert outer(torch.ones(8)[:2]).tolist() == [2, 2]
    assert [trial.status for trial in outer.report.trials] == ["ok", "ok"]


def test_garbage_collection_that_the_program_turned_off_stays_off():
    gc.disable()
    try:
        assert succeeds(forked(lambda: sys.exit(gc.isenabled())))
    finally:
        gc.enable()


@pytest.fixture
def until_the_fork_waits(monkeypatch):
    """until_the_fork_waits(event) sets the event once a fork has found a thread to wait for."""
    is_awaited = forks._is_awaited
    return lambda event: monkeypatch.setattr(forks, "_is_awaited", lambda frame: is_awaited(frame) and not event.set())


def test_a_fork_waits_for_an_import_that_a_tuning_has_begun(tmp_path, monkeypatch, until_the_fork_waits):
    (tmp_path / "slow_to_import.py").write_text("import sys\nsys.stop()\nvalue = 1")
    monkeypatch.syspath_prepend(tmp_path)
    load = lambda: importlib.import_module("slow_to_import").value
    kernel = autotune(blocks(1, 2), do_bench=InOrder())(lambda x, BLOCK: x + load())

    def tune(stop):
        monkeypatch.setattr(sys, "stop", stop, raising=False)
        kernel(torch.ones(2))

    with another_thread(tune) as resume:
        until_the_fork_waits(resume)
        assert succeeds(forked(load))


@pytest.mark.standin
def test_a_fork_waits_while_triton_hashes_a_kernel(cuda, monkeypatch, until_the_fork_waits):
    @triton.jit
    def fill(x, BLOCK: tl.constexpr):
        tl.store(x + tl.arange(0, BLOCK), 1.0)

    def build(stop):
        parse = fill.parse
        monkeypatch.setattr(fill, "parse", lambda: stop() or parse())
        autotune(blocks(2))(fill).warmup(torch.ones(2), grid=(1,))

    with another_thread(build) as resume:
        until_the_fork_waits(resume)
        assert succeeds(forked(lambda: sys.exit("recursion" in fill.cache_key)))


def test_a_child_writes_past_its_parents_progress_bar(monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    with progress.ProgressBar() as bar:
        bar.update("tuning", 1, lambda: 2)
        assert sys.stderr is not terminal
        assert succeeds(forked(lambda: sys.exit(sys.stderr is not terminal or progress._terminal.locked())))

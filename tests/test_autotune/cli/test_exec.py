import os
import subprocess
import sys
import textwrap

import pytest

from tests.conftest import ROOT


@pytest.fixture
def run(tmp_path):
    """run(source, *arguments) is `autotune exec` on a script in a folder of its own."""
    (tmp_path / "my project").mkdir()

    def run(source, *arguments, script="my project/train.py", flags=()):
        (tmp_path / "my project/train.py").write_text(textwrap.dedent(source))
        path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
        command = [sys.executable, "-B", "-m", "autotune", "exec", *flags, script, *arguments]
        environment = {**os.environ, "PYTHONPATH": path}
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=120)

    return run


def test_an_unchanged_script_is_tuned_by_us_and_may_set_tritons_variables_first(run, cache):
    done = run("""
        import os
        os.environ["TRITON_INTERPRET"] = "1"
        import torch, triton, triton.language as tl

        @triton.autotune([triton.Config({"BLOCK": size}) for size in (8, 16)], key=["n"])
        @triton.jit
        def center(x, n, BLOCK: tl.constexpr):
            i = tl.arange(0, BLOCK)
            values = tl.load(x + i, i < n, other=0)
            tl.store(x + i, values + tl.sum(values), i < n)

        x = torch.ones(2)
        center[(1,)](x, 2)
        print(x.tolist(), center.report.source)
    """)
    assert done.stdout == "[3.0, 3.0] tuned\n", done.stderr
    assert list(cache.rglob("*.json"))


def test_the_script_is_main_and_has_its_arguments_and_its_neighbours(run, tmp_path):
    (tmp_path / "my project/neighbour.py").write_text("name = 'neighbour'")
    arguments = ["--", "--help", "-h", "two words", "", "--"]
    done = run("import sys, neighbour; print(__name__, neighbour.name, sys.argv)", *arguments)
    assert done.stdout == f"__main__ neighbour {['my project/train.py', *arguments]}\n", done.stderr


def test_the_exit_status_is_the_scripts(run):
    assert run("raise SystemExit(7)").returncode == 7


@pytest.mark.parametrize("source", ["open('missing')", "import missing", "def ("])
def test_an_error_in_the_script_is_shown_as_python_shows_it(run, source):
    done = run(source)
    assert done.returncode == 1
    assert 'train.py", line 1' in done.stderr and "runpy" not in done.stderr and "exec.py" not in done.stderr


def test_a_missing_script_is_bad_usage(run):
    done = run("", script="python")
    assert (done.returncode, "there is no script 'python'" in done.stderr) == (2, True)


def test_ctrl_c_shows_where_the_script_was(run):
    done = run("import signal\nsignal.raise_signal(signal.SIGINT)")
    assert (done.returncode, 'train.py", line 2' in done.stderr) == (130, True)


def test_the_script_stays_main_for_its_threads_and_exit_handlers(run):
    done = run("""
        import atexit, os, pickle, threading

        class State:
            step: int

        def save(who):
            print(who, type(pickle.loads(pickle.dumps(State()))) is State)

        os.chdir("/")
        print(os.path.exists(__file__), State.__annotations__["step"] is int)
        atexit.register(save, "handler")
        threading.Thread(target=lambda: threading.main_thread().join() or save("thread")).start()
    """)
    assert done.stdout.splitlines() == ["True True", "thread True", "handler True"], done.stderr


def test_spawned_children_and_theirs_are_patched_before_they_import_the_script(run):
    done = run("""
        import multiprocessing
        from triton import autotune

        def work(depth):
            print(depth, autotune.__module__, flush=True)
            if depth < 2:
                child = multiprocessing.get_context("spawn").Process(target=work, args=[depth + 1])
                child.start()
                child.join()

        if __name__ == "__main__":
            work(0)
    """)
    assert done.stdout.splitlines() == [f"{depth} autotune.decorator" for depth in range(3)], done.stderr


def test_a_project_with_a_profiler_module_of_its_own_still_runs(run, tmp_path):
    (tmp_path / "my project/profiler.py").write_text("name = 'theirs'")
    done = run("""
        import profiler, triton

        @triton.autotune([triton.Config({}, num_warps=warps) for warps in (2, 4)], key=[])
        @triton.jit
        def kernel(x):
            pass

        print(profiler.name, type(kernel).__name__)
    """)
    assert done.stdout == "theirs Autotuner\n", done.stderr
    assert "left to Triton's autotuner" in done.stderr and "shadows" in done.stderr


def test_a_module_runs_as_under_python_m(run, tmp_path):
    (tmp_path / "server").mkdir()
    (tmp_path / "server/__init__.py").write_text("NAME = 'served'")
    (tmp_path / "server/__main__.py").write_text(
        "import sys\nfrom . import NAME\nprint(NAME, __name__, __spec__.name, sys.argv, sys.path[0])\nsys.exit(3)"
    )
    arguments = "--all", "-m", "--", "x"
    plain = subprocess.run([sys.executable, "-m", "server", *arguments], cwd=tmp_path, capture_output=True, text=True)
    done = run("", *arguments, script="server", flags=["--all", "-m"])
    assert (done.returncode, done.stdout) == (3, plain.stdout) and plain.stdout.startswith("served __main__")
    missing = run("", script="sever", flags=["-m"])
    assert missing.returncode == 1 and "No module named sever" in missing.stderr


MODEL = """
    import multiprocessing, os
    os.environ["TRITON_INTERPRET"] = "1"
    import torch, triton, triton.language as tl

    def double(x, BLOCK: tl.constexpr):
        tl.store(x + tl.arange(0, 4), 2 * tl.load(x + tl.arange(0, 4)))

    def on_zeros(x, BLOCK: tl.constexpr):
        tl.store(x, 0.0)

    @triton.jit
    def plain(x):
        tl.store(x, tl.load(x) + 1)

    @triton.jit
    def scatter(table):
        tl.store(tl.load(table).to(tl.pointer_type(tl.float32)), 5.0)

    def main():
        tuned = triton.autotune([triton.Config({"BLOCK": size}) for size in (8, 16)], key=[], rep=1)
        tuned(triton.jit(double))[(1,)](x := torch.arange(1.0, 5.0))
        tuned(triton.jit(on_zeros))[(1,)](torch.zeros(4))
        plain[(1,)](x[1:])
        scatter[(1,)](torch.tensor([x.data_ptr()]))
        print(x.tolist())

    if __name__ == "__main__":
        if method := os.environ.get("START"):
            (child := multiprocessing.get_context(method).Process(target=main)).start()
            child.join()
        else:
            main()
"""


def test_the_summary_counts_the_kernels_and_says_why_some_were_not_ours(run):
    first, second = run(MODEL), run(MODEL, flags=["--all"])
    assert first.stdout == second.stdout == "[5.0, 5.0, 6.0, 8.0]\n", first.stderr + second.stderr
    assert first.stderr.splitlines()[-3:] == [
        "autotune: 4 kernels ran: 2 tuned, 0 loaded, 1 unchecked, 2 not ours",
        "autotune: unchecked: on_zeros",
        "autotune: not ours: plain, scatter (no autotuner; --all tunes these)",
    ]
    assert second.stderr.splitlines()[-3::2] == [
        "autotune: 4 kernels ran: 1 tuned, 2 loaded, 1 unchecked, 1 not ours",
        "autotune: not ours: scatter (it writes through addresses that it reads or computes)",
    ]


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_a_child_tunes_all_kernels_too_and_prints_its_own_summary(run, method, monkeypatch):
    monkeypatch.setenv("START", method)
    lines = [line for line in run(MODEL, flags=["--all"]).stderr.splitlines() if " ran: " in line]
    assert [line.partition(": ")[2][:22] for line in lines] == ["4 kernels ran: 3 tuned", "0 kernels ran: 0 tuned"]

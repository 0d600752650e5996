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

    def run(source, *arguments, script="my project/train.py"):
        (tmp_path / "my project/train.py").write_text(textwrap.dedent(source))
        path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
        command = [sys.executable, "-B", "-m", "autotune", "exec", script, *arguments]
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

"""An interrupted run finds X=1 slow. Then it becomes the fastest, which only a new measurement can show."""

from pathlib import Path

import pytest

from autotune.source import resume, tune_source

RUN = "read _ _ X < ../include/a.h; [ $X = 4 -a ! -e ../calm ] && kill -INT $PPID && sleep 60; . ../src/cost.sh"


def tune(run=RUN):
    return tune_source("../include/a.h", {"X": [1, 2, 3, 5, 4]}, build="true", run=run, metric=r"\d+").best["X"]


def interrupt():
    Path("../calm").unlink(missing_ok=True)
    with pytest.raises(KeyboardInterrupt):
        tune()
    Path("../calm").touch()


@pytest.fixture(autouse=True)
def tree(tmp_path, monkeypatch):
    for folder in "include", "src", "build":
        (tmp_path / folder).mkdir()
    monkeypatch.chdir(tmp_path / "build")
    Path("../include/a.h").write_text("#define X 0\n")
    Path("../include/link.h").symlink_to("a.h")
    Path("../src/cost.sh").write_text('[ $X = 1 -a -z "$MENDED" ] && echo 9 || echo $X')


def test_another_login_and_a_rebuild_do_not_prevent_resuming(monkeypatch, logged):
    interrupt()
    monkeypatch.setenv("SSH_TTY", "/dev/pts/99")
    Path("main.o").touch()
    assert tune() == 2 and logged()[-1].startswith("resuming with 4 ")


@pytest.mark.parametrize("most_files", [100, 2])
def test_an_edit_to_another_source_starts_afresh_also_in_a_tree_too_large_to_watch(monkeypatch, most_files):
    monkeypatch.setattr(resume, "_MOST_FILES", most_files)
    interrupt()
    Path("../src/cost.sh").write_text("echo $X")
    assert tune() == 1


def test_the_rest_of_the_home_folder_is_not_watched(monkeypatch, tmp_path, logged):
    monkeypatch.setenv("HOME", str(tmp_path))
    interrupt()
    Path("../unrelated.c").touch()
    assert tune() == 2 and logged()[-1].startswith("resuming with 4 ")


def test_another_environment_starts_afresh(monkeypatch):
    interrupt()
    monkeypatch.setenv("MENDED", "1")
    assert tune() == 1


def test_another_command_starts_afresh():
    interrupt()
    assert tune(f"MENDED=1; {RUN}") == 1

"""Each way that a run can end, with the real compiler, `make` and signals."""

import os
import signal

import pytest

from autotune import Space
from autotune.cli import main
from autotune.source import tune_source

# An ignored signal is inherited, and the tests may themselves run under nohup or in the background.
WITH_DEFAULT_SIGNALS = ["env", "--default-signal"]


def test_without_apply_the_file_is_as_it_began_and_rebuilt(project, cache):
    status, output = project.tune("7,3")
    assert status == 0, output
    assert "-#define TILE 5 // rows\n+#define TILE 3 // rows\n" in output
    assert project.is_restored and project.is_up_to_date and project.program_says == "cost 5"
    assert not list(cache.rglob("*.journal"))


def test_with_apply_the_winner_is_written_and_rebuilt(project):
    assert project.tune("7,3", "--apply", "--maximize")[0] == 0
    assert project.header.read_bytes() == project.original.replace(b"5", b"7")
    assert not project.strays and project.is_up_to_date and project.program_says == "cost 7"


def test_a_failure_costs_that_candidate_only_and_its_output_is_shown(project):
    status, output = project.tune("1,101,102,103,9", "--check", "./program check")
    assert status == 0 and "best: TILE=9 " in output
    assert "TILE=1: wrong: the check exited with status 7\n    1 != 2" in output
    assert "TILE=101: error: the build exited with status 2" in output and "this tile does not fit" in output
    assert "TILE=102: fault: the run crashed: Segmentation fault\n    about to crash" in output
    assert "TILE=103: error: the run printed nothing that matches the metric\n    nothing to report" in output
    assert project.is_restored


def test_when_every_candidate_fails_the_original_is_restored(project):
    status, output = project.tune("102,101", "--apply")
    assert status == 1 and "every candidate failed" in output
    assert project.is_restored and project.program_says == "cost 5"


@pytest.mark.parametrize("options", [["--apply"], []])
def test_when_the_last_build_fails_the_original_is_restored(project, options):
    fails_the_second_time = "echo >> ../count; test $(wc -l < ../count) != 2 && make"
    status, output = project.tune("3", "--build", fails_the_second_time, *options)
    assert status == 1 and ("is not applied" if options else "the original does not build") in output
    assert project.is_restored
    assert project.program_says == "cost 5" if options else not project.is_up_to_date


def test_an_exception_restores_the_file(project, monkeypatch):
    def breaks_once_tuning_has_begun(TILE):
        return 1 / (not project.backup.exists())

    monkeypatch.chdir(project.folder)
    with pytest.raises(ZeroDivisionError):
        tune_source("config.h", Space(TILE=[3, 4]).where(breaks_once_tuning_has_begun), build="make", run="./program")
    assert project.builds == [3] and project.is_restored and not project.is_up_to_date


@pytest.mark.parametrize(("number", "expected"), [(signal.SIGINT, 130), (signal.SIGTERM, -15), (signal.SIGHUP, -1)])
def test_a_signal_restores_the_file_and_ends_the_candidate(project, number, expected):
    process = project.start("104", "--apply", launcher=WITH_DEFAULT_SIGNALS)
    pids = project.wait_for_hang()
    process.send_signal(number)
    status, output = project.finish(process)
    assert status == expected and f"stopped by {number.name}" in output and "Traceback" not in output
    assert project.is_restored and not project.is_up_to_date
    project.wait_for_death(pids)


def test_an_impatient_user_cannot_interrupt_the_restore(project):
    process = project.start("104", launcher=WITH_DEFAULT_SIGNALS)
    project.wait_for_hang()
    while process.poll() is None:
        process.send_signal(signal.SIGINT)
    assert project.is_restored


def test_under_nohup_a_hangup_stops_nothing(project):
    status, output = project.tune("3", "--check", "kill -HUP $PPID", launcher=["nohup"])
    assert status == 0 and "best: TILE=3 " in output


def test_after_kill_9_the_next_run_recovers_and_resumes(project):
    process = project.start("3,101,104,7")
    pids = project.wait_for_hang()
    process.kill()
    project.finish(process)
    assert project.backup.read_bytes() == project.original and b"104" in project.header.read_bytes()
    project.wait_for_death(pids)

    project.stop_hanging()
    status, output = project.tune("3,101,104,7")
    assert status == 0 and f"recovered {project.header} from {project.backup}" in output
    assert "resuming with 1 " in output and "TILE=101: error" in output and "best: TILE=3 " in output
    assert project.builds[:4] == [3, 104, 104, 7]
    assert project.is_restored and project.program_says == "cost 5"


def test_a_candidate_that_twice_took_the_run_down_is_passed_over(project):
    options = "--build", "true", "--run", "if grep -q 9 config.h; then kill -KILL $PPID; fi; echo cost 1"
    assert [project.tune("9,3", *options)[0] for _ in range(2)] == [-9, -9]
    status, output = project.tune("9,3", *options)
    assert status == 0 and "TILE=9: fault: earlier runs died" in output and project.is_restored


def test_an_edit_after_kill_9_is_kept_until_the_user_has_chosen(project):
    project.tune("3", "--run", "kill -KILL $PPID")
    edited = project.header.read_bytes() + b"// mine\n"
    project.header.write_bytes(edited)
    for _ in range(2):
        status, output = project.tune("4")
        assert status == 1 and f"{project.header} was changed" in output and str(project.backup) in output
        assert project.header.read_bytes() == edited and project.backup.read_bytes() == project.original
    project.backup.unlink()
    assert project.tune("4")[0] == 0
    assert project.header.read_bytes() == edited and not project.strays


@pytest.mark.parametrize("edit", ["echo // mine >> config.h", "sed -i '$a // mine' config.h"])
def test_an_edit_during_a_run_stops_it_and_is_kept(project, edit):
    status, output = project.tune("3,4", "--check", edit, "--apply")
    assert status == 1 and f"{project.header} was changed" in output and str(project.backup) in output
    assert project.header.read_bytes() == project.original.replace(b"5", b"3") + b"// mine\n"
    assert project.backup.read_bytes() == project.original and project.strays == {project.backup.name}


def test_an_edit_is_named_even_when_a_signal_ends_the_run(project):
    status, output = project.tune("3", "--check", "echo // mine >> config.h; kill $PPID; sleep 60")
    assert status == -15 and str(project.backup) in output and b"mine" in project.header.read_bytes()


def test_two_runs_exclude_each_other_under_any_name(project, tmp_path, capsys):
    (tmp_path / "soft.h").symlink_to(project.header)
    os.link(project.header, tmp_path / "hard.h")
    first = project.start("104")
    project.wait_for_hang()
    for name in project.header, tmp_path / "soft.h", tmp_path / "hard.h":
        assert main(["source", str(name), "--param", "TILE=3", "--build", "true", "--run", "true"]) == 1
        assert "another run is tuning" in capsys.readouterr().err
    first.terminate()
    project.finish(first)
    assert project.builds == [104] and project.is_restored

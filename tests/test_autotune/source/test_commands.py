import sys

import pytest

from autotune.source.commands import KEPT_BYTES, execute


def run(command, folder=".", timeout=60, check_signals=lambda: None):
    return execute(command, str(folder), timeout, check_signals)


def test_a_timeout_kills_the_whole_group_even_if_it_ignores_sigterm(project, tmp_path):
    def hold_the_clock_until_it_hangs():
        if (tmp_path / "started").exists() and not pids:
            pids.extend(project.wait_for_hang())
        (tmp_path / "started").touch()

    pids = []
    hang = "trap '' TERM; sleep 60 & echo waiting; echo $$ $! > pids; wait"
    ending = run(hang, tmp_path, 0.3, hold_the_clock_until_it_hangs)
    assert ending.code is None and ending.last_lines == ["waiting"] and len(pids) == 2
    project.wait_for_death(pids)


def test_a_stopped_build_leaves_no_half_written_target(project):
    def interrupt_once_it_is_half_written():
        if (project.folder / "out").exists():
            raise KeyboardInterrupt

    (project.folder / "Makefile").write_text("out:\n\techo half > out; sleep 60\n")
    with pytest.raises(KeyboardInterrupt):
        run("make", project.folder, check_signals=interrupt_once_it_is_half_written)
    assert not (project.folder / "out").exists()


def test_a_background_process_neither_holds_the_run_up_nor_outlives_it(project):
    ending = run("sleep 600 & echo $!")
    assert ending.code == 0
    project.wait_for_death(ending.output.split())


def test_a_command_that_prompts_gets_no_input_and_no_terminal():
    assert run("read answer || (: < /dev/tty) || echo neither").last_lines[-1] == "neither"


def test_only_the_end_of_a_flood_is_kept():
    ending = run(f"head -c {2 * KEPT_BYTES} /dev/zero | tr '\\0' x; echo; echo end")
    assert len(ending.output) == KEPT_BYTES and ending.last_lines == ["x" * 300, "end"]


def test_output_is_plain_text_whatever_its_bytes():
    assert run(r"printf '\033[1mcost\033[0m \377\r7\r\n'").output == "cost \ufffd\n7\n"


def test_a_list_is_not_given_to_a_shell():
    assert run([sys.executable, "-Sc", "import sys; print(sys.argv[1])", "$(echo a) *"]).output == "$(echo a) *\n"
    assert "no-such-program" in run(["no-such-program"]).output

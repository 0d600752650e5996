from tests.gpu_check import Step, run


def step(name, source, seconds=60):
    return Step(name, seconds, ["-c", source])


def test_it_goes_on_past_a_failure_and_a_hang_and_reports_both(capfd):
    steps = [step("fails", "exit(3)"), step("hangs", "import signal; signal.pause()", 0.5), step("last", "print(42)")]
    assert not run(steps, 600)
    figures, summary = capfd.readouterr().out.split("===== summary\n")
    assert "===== last\n42\n" in figures
    outcomes = [line.partition(" s  ")[2] for line in summary.splitlines()]
    assert outcomes == ["FAILED: exit status 3", "FAILED: it ran out of time", "passed"]


def test_a_step_that_overruns_can_print_what_it_has_found(capfd):
    source = "import signal, sys; signal.signal(signal.SIGINT, lambda *_: sys.exit(print(42))); signal.pause()"
    assert not run([step("overruns", source, 3)], 600)
    assert "===== overruns\n42\n" in capfd.readouterr().out


def test_a_step_that_there_is_no_time_for_is_not_a_pass(capfd):
    assert run([step("only", "")], 600)
    assert not run([step("only", "")], 0)
    assert "NOT RUN" in capfd.readouterr().out

import itertools

import pytest

from autotune import Report, Space, Trial, autotune
from autotune.cli import main
from autotune.core.config import Config
from autotune.core.results import fastest
from tests.support import Stopwatch

TOO_LARGE = "OutOfResources: out of resource: shared memory, Required: 9, Hardware limit: 1."


def advice(time, spills=None, **axes):
    """The advice for a space in which `time` gives each config's time, or the message of its failure."""
    trials = []
    for values in itertools.product(*axes.values()):
        outcome, config = time(*values), Config(dict(zip(axes, values, strict=True)))
        failed = {"status": "error", "message": outcome}
        trials.append(
            Trial(
                config=config,
                **(failed if isinstance(outcome, str) else {"status": "ok", "us": outcome}),
                spills=spills,
            )
        )
    report = Report(best=dict(fastest(trials).config), trials=tuple(trials), source="tuned", checked="none")
    assert all(sentence in str(report) and sentence in report._repr_html_() for sentence in report.advice)
    return " ".join(report.advice)


def test_a_winner_at_either_edge_is_named():
    assert "largest A that was tried, 8: try a larger" in advice(lambda a: 8 / a, A=[2, 4, 8])
    assert "smallest A that was tried, 2: try a smaller" in advice(lambda a: a, A=[2, 4, 8])


@pytest.mark.parametrize(
    ("time", "values"),
    [
        (lambda a: 1 + abs(a - 4), [2, 4, 8]),
        (lambda a: 1 / a, [2, 4]),
        (lambda a: a, [1, 2, 4]),
        (lambda a: {2: 2, 4: 1.01, 8: 1}[a], [2, 4, 8]),
        (lambda a: TOO_LARGE if a == 16 else 1 / a, [2, 4, 8, 16]),
        (len, ["a", "bb", "ccc"]),
    ],
    ids=["inside", "two values", "nothing smaller", "within noise", "the next failed", "not numbers"],
)
def test_no_edge_is_claimed_without_evidence(time, values):
    assert advice(time, A=values) == ""


def test_a_parameter_that_never_mattered_is_named_unless_it_did_once():
    assert advice(lambda a, b: a + b / 1000, A=[1, 2], B=[1, 2]).startswith("B never changed the time")
    assert advice(lambda a, b: a + (a == b == 2), A=[1, 2], B=[1, 2]) == ""
    assert advice(lambda a, b: "wrong" if a == b == 2 else a, A=[1, 2], B=[1, 2]) == ""


def test_spills_and_a_space_that_mostly_does_not_fit_are_named():
    assert "spills 12 registers" in advice(lambda a: a, spills=12, A=[1, 2])
    assert "2 of the 4 configs tried cannot fit" in advice(lambda a: TOO_LARGE if a > 2 else a, A=[1, 2, 3, 4])
    assert advice(lambda a: TOO_LARGE if a > 3 else a, A=[1, 2, 3, 4]) == ""


def test_a_search_with_the_default_budget_measures_the_baseline_once_and_reports_give_the_gain_over_it(cache, tmp_path):
    watch = Stopwatch()
    kernel = autotune(Space(A=range(20), B=range(20)), do_bench=watch)(lambda A, B: watch.note(8 if A + B else 24))
    kernel()
    assert len(watch.timed) == len(kernel.report.trials) == 100 and watch.timed.count(24) == 1
    assert main(["report", str(tmp_path / "page.html")]) == 0
    assert "<dd>3.00\N{MULTIPLICATION SIGN}</dd><dt>vs baseline</dt>" in (tmp_path / "page.html").read_text()

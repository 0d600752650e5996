from autotune import Report, Trial, autotune
from autotune.core.config import Config
from tests.support import InOrder
from tests.test_autotune.report.parsed import HOSTILE, parse, rows, text


def shown(best, *trials, source="tuned"):
    return parse(Report(best=best, trials=trials, source=source, checked="none")._repr_html_())


def tried(status="ok", config=None, **outcome):
    return Trial(config=Config(config or {}), status=status, **outcome)


def test_a_tuned_kernels_report_is_a_table_with_the_winner_first_and_failures_last():
    @autotune([{"BLOCK": size} for size in (0, 1, 2)], do_bench=InOrder(), check=False)
    def divide(n, BLOCK):
        return n // BLOCK

    divide(8)
    page = parse(divide.report._repr_html_())
    head, *body = rows(page)
    assert head == ["", "BLOCK", "time", "spread", "vs best", "status", ""]
    assert [(row[0], row[1], row[5]) for row in body] == [("*", "2", "ok"), ("", "1", "ok"), ("", "0", "error")]
    assert "ZeroDivisionError" in body[2][6]
    assert "best: BLOCK=2 (source: tuned, checked: none)" in text(page)


def test_names_values_and_messages_stay_text():
    page = shown({HOSTILE: HOSTILE}, tried(config={HOSTILE: HOSTILE}, us=1.0), tried("error", message=HOSTILE))
    assert {each.tag for each in page.iter()} == {"div", "table", "caption", "thead", "tbody", "tr", "th", "td"}
    assert f"{HOSTILE}={HOSTILE}" in text(page)
    assert HOSTILE in [cell.get("title") for cell in page.iter("td")]


def test_a_long_report_says_what_it_leaves_out():
    trials = [tried(config={"n": n}, us=n + 1.0) for n in range(100)]
    page = shown({"n": 0}, tried("wrong", {"n": -1}), *trials)
    assert len(rows(page)) == 65
    assert "36 slower, 1 failed" in text(page)


def test_metrics_are_ranked_from_the_winners_whichever_way_is_better():
    trials = [tried(config={"n": n}, metric=float(n)) for n in (2, 3, 1)]
    assert [row[2] for row in rows(shown({"n": 3}, *trials))] == ["metric", "3", "2", "1"]
    assert [row[2] for row in rows(shown({"n": 1}, *trials))] == ["metric", "1", "2", "3"]


def test_a_fallback_and_a_failure_name_no_measured_winner():
    assert text(shown({"n": 4}, source="fallback")) == "best: n=4 (source: fallback, checked: none)"
    failure = shown({}, tried("fault"))
    assert "best: none" in text(failure)
    assert rows(failure)[1][0] == ""

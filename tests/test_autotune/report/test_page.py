import itertools
import math
import random
import re

import pytest

from autotune.report.page import page
from autotune.store.query import survey
from tests.test_autotune.report.parsed import HOSTILE, having, parse, text
from tests.test_autotune.store.stored import store, trial


def drawn(root):
    return parse(page(survey(root)))


def points(plot, name):
    """Where the marks of a class are, from left to right. Up is a smaller y."""
    paths = "".join(path.get("d") for path in having(plot, name))
    return sorted((float(x), float(y)) for x, y in re.findall(r"M([\d.]+) ([\d.]+)", paths))


def labels(plot):
    return [each.text for each in plot.iter("text")]


def ticks(plot):
    """The height of each labelled time."""
    units = {"µs": 1, "ms": 1e3, "s": 1e6}
    found = ((re.fullmatch(r"(\S+) (µs|ms|s)", each.text), float(each.get("y")) - 4) for each in plot.iter("text"))
    return {float(match[1].replace(",", "")) * units[match[2]]: y for match, y in found if match}


@pytest.fixture
def four_trials(cache):
    failure = trial(status="wrong", message="3 of 8 differ", B=1)
    store(cache, trials=[trial(20.0, B=2), failure, trial(100.0, B=4), trial(10.0, B=8)])
    return drawn(cache)


def test_times_are_ranked_at_their_heights_on_the_axis_with_failures_marked_after_them(four_trials):
    [plot] = having(four_trials, "ranks")
    marks, axis = points(plot, "dots"), ticks(plot)
    assert [y for _, y in marks] == pytest.approx([axis[10], axis[20], axis[100]], abs=1)
    assert points(plot, "winner") == marks[:1]
    [(x, y)] = points(plot, "wrong")
    assert x > marks[-1][0] and y < axis[100]
    assert "B=1\nwrong: 3 of 8 differ" in text(plot)


def test_best_so_far_steps_down_at_the_trials_that_improved_on_it(four_trials):
    [plot] = having(four_trials, "progress")
    [line], axis = having(plot, "best"), ticks(plot)
    first, start, drop, end, _ = map(float, re.findall(r"[\d.]+", line.get("d")))
    columns = {each.text: float(each.get("x")) for each in plot.iter("text")}
    assert [first, start, drop, end] == pytest.approx([columns["1"], axis[20], columns["4"], axis[10]], abs=0.2)


def test_parameters_are_in_the_order_of_their_effect_and_a_constant_has_none(cache):
    grid = itertools.product([1, 2], [16, 8])
    store(cache, trials=[trial(10.0 * size + minor, minor=minor, size=size, same=0) for minor, size in grid])
    size, minor = having(drawn(cache), "effect")
    assert (size.get("aria-label"), minor.get("aria-label")) == ("Effect of size", "Effect of minor")
    assert labels(size)[-3:] == ["size (1.99\N{MULTIPLICATION SIGN})", "8", "16"]
    assert "size=16: 2 configs\nbest 161 µs, median 162 µs, worst 162 µs" in text(size)


def test_each_winner_is_compared_at_every_signature(cache):
    store(cache, signature={"n": 8}, trials=[trial(10.0, B=1), trial(40.0, B=2), trial(12.0, B=3)])
    store(cache, signature={"n": 16}, trials=[trial(status="fault", B=1), trial(20.0, B=2), trial(24.0, B=3)])
    report = drawn(cache)
    [plot] = having(report, "winners")
    assert [cell.get("class") for cell in plot.iter("rect")] == ["shade0", "failed", "shade4", "shade0"]
    assert [label[:4] for link in plot.iter("a") for label in labels(link)] == ["1.00", "faul", "4.00", "1.00"]
    assert "The best single config, B=3, takes 1.20" in text(report)
    targets = {f"#{each.get('id')}" for each in report.iter()}
    assert {link.get("href") for link in report.iter("a")} <= targets


def test_other_devices_compilers_and_code_are_never_mixed(cache):
    for where in {}, {"device": "A100"}, {"compiler": "triton 3.6"}, {"code": "v0", "days_old": 2}:
        store(cache, **where)
    headers = [text(header) for header in drawn(cache).iter("header")]
    assert ["(stale)" in header for header in headers] == [False, False, False, True]


def test_an_entry_with_no_winner_shows_its_failures_once_for_each_reason(cache):
    store(cache, trials=[trial(status="fault", message=f"signal {n}", B=n) for n in (6, 11)])
    report = drawn(cache)
    assert "no winner" in text(report)
    assert [text(reason) for reason in having(report, "reason")] == ["fault in B=6 and 1 moresignal 6"]


@pytest.mark.parametrize(
    "trials",
    [
        [trial(5.0)],
        [trial(0.0, B=1), trial(0.0, B=2)],
        [trial(1e-9, B=None), trial(1e300, B=[1, 2]), trial(10**400, B="x"), trial(1.0, other={})],
        [trial(100.0, B=1), trial(100.001, B=2), trial(math.nan, status="error", B=3)],
    ],
    ids=["alone", "zero", "extreme", "close"],
)
def test_odd_times_and_values_stay_on_the_plot(cache, trials):
    store(cache, trials=trials)
    [plot] = having(drawn(cache), "ranks")
    assert len(ticks(plot)) >= 2
    assert all(0 <= x <= 540 and 0 <= y <= 230 for x, y in points(plot, "dots"))
    assert len(points(plot, "dots")) == sum(each.status == "ok" for each in trials)


def test_scores_that_are_not_times_are_tabled_and_not_plotted(cache):
    best = trial(metric=9.5, B=2)
    store(cache, trials=[trial(metric=-1.0, B=1), best], winner=best)
    report = drawn(cache)
    assert having(report, "ranks") == [] and "9.5" in text(next(report.iter("table")))


def test_thousands_of_trials_make_a_small_page_that_keeps_the_winner_and_the_failures(cache):
    rng = random.Random(0)
    trials = [trial(rng.uniform(10, 99), B=n, W=n % 3) for n in range(2000)]
    store(cache, trials=[*trials, trial(status="timeout", B=-1, W=0)])
    html = page(survey(cache))
    assert len(html) < 100_000
    for plot in having(parse(html), "ranks") + having(parse(html), "progress"):
        assert len(points(plot, "winner")) == len(points(plot, "timeout")) == 1
    assert all(len(list(panel.iter("rect"))) <= 12 for panel in having(parse(html), "effect"))


def test_with_many_signatures_and_winners_each_is_marked_and_labels_are_thinned(cache):
    for n in range(120):
        store(cache, signature={"n": n, "x.shape": [n]}, trials=[trial(1.0, B=n % 20)])
    report = drawn(cache)
    [plot] = having(report, "winners")
    assert len(points(plot, "won")) == len(list(report.iter("details"))) == 120
    assert "8 others" in labels(plot) and "x.shape" not in labels(plot) and len(labels(plot)) < 80


def test_every_name_and_message_stays_text(cache):
    def tags(name, root):
        trials = [trial(1.0, **{name: name}), trial(2.0, **{name: 1}), trial(status="error", message=name, **{name: 2})]
        for device, n in itertools.product((name, "H100"), (name, 1)):
            store(root, name, device=device, compiler=name, signature={name: n}, trials=trials)
        report = drawn(root)
        return {(each.tag, *each.attrib) for each in report.iter()}, text(report)

    elements, shown = tags(f"{HOSTILE}\0\ud800", cache / "hostile")
    assert elements == tags("plain", cache / "plain")[0]
    assert rf"{HOSTILE}\x00\ud800" in shown

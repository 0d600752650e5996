"""The benchmark `trust`: its oracle, its scripted timer and its figures."""

import json
from dataclasses import replace

import pytest
import torch

from benchmarks.trust import draw, kinds, mutants, oracle, score, tuning
from benchmarks.trust.case import Subject, configs
from benchmarks.trust.mistakes import Edit


def step(p, g, BLOCK):
    p[:BLOCK] -= 1e-4 * g[:BLOCK]


STEP = Subject(
    "step",
    step,
    lambda: {"p": torch.randn(100), "g": torch.randn(100)},
    ("p",),
    expected=lambda p, g: p - 1e-4 * g,
    in_place=True,
)
LOST = score.Outcome("bug", "kind", False, False, "BLOCK=1 is ok", True, "consensus", [], 3, [], [])


def figures(*outcomes):
    return {result.name: result for result in score.results(outcomes)}


def test_the_oracle_sees_a_small_step_that_missed_one_element():
    oracle.verify(STEP.bug("short", "kind", configs("BLOCK", 100, 128), configs("BLOCK", 99)))


def test_a_false_label_stops_the_benchmark():
    with pytest.raises(oracle.BadCaseError, match="fails the oracle"):
        oracle.verify(STEP.honest(configs("BLOCK", 64, 128)))
    with pytest.raises(oracle.BadCaseError, match="passes the oracle"):
        oracle.verify(STEP.bug("short", "kind", configs("BLOCK", 128), configs("BLOCK", 256)))


def test_the_oracle_sees_a_changed_input():
    case = STEP.honest(configs("BLOCK", 128))
    arguments = case.arguments()
    case.launch(arguments, case.right[0])
    assert oracle.is_right(case, arguments, None, case.right[0])
    arguments["g"][7] = 0
    assert not oracle.is_right(case, arguments, None, case.right[0])


@pytest.mark.parametrize("with_check", [True, False])
def test_a_config_labelled_wrong_is_the_fastest_and_its_win_is_a_miss(with_check):
    case = STEP.bug("none", "kind", configs("BLOCK", 128, 512, 1024), configs("BLOCK", 256))
    outcome = tuning.tune(case, with_check)
    assert outcome.winner.startswith("BLOCK=256 is ok")
    assert not outcome.right


def test_a_wrong_winner_is_silent_only_with_no_warning():
    silent, warned = replace(LOST, right=False), replace(LOST, right=False, warnings=["unchecked"])
    found = figures(LOST, LOST, silent, warned, replace(LOST, with_check=True))
    assert found["trust: bugs that lose, with none"].value == 0.5
    assert found["trust: bugs that lose, with a reference"].value == 1
    assert found["trust: wrong winners with no warning"].value == 1
    assert ["NO WARNING" in miss for miss in score.misses([LOST, silent, warned])] == [True, False]


def test_honest_configs_count_in_bug_cases_too_and_only_the_whole_has_targets():
    found = figures(replace(LOST, rejected=["a", "b"]), replace(LOST, kind="", held_out=True, rejected=["c"]))
    seen, held_out, whole = (
        found[f"trust{part}: honest configs marked wrong"] for part in (", seen", ", held out", "")
    )
    assert (seen.value, held_out.value, whole.value) == (2, 1, 3)
    assert seen.reaches(seen.must) and not whole.reaches(whole.must)
    assert found["trust: consensus with no warning"].value == 1


def total(x, BLOCK):
    result = torch.zeros(())
    for start in range(0, len(x), BLOCK):
        result += x[start : start + BLOCK].sum()
    return result


TOTAL = Subject("total", total, lambda: {"x": torch.randn(96)}, expected=lambda x: x.sum())


def test_a_mutant_differs_in_one_line_and_its_labels_hold(tmp_path):
    honest = TOTAL.honest(configs("BLOCK", 32, 64, 128))
    rows = list(draw.draw(honest, [], most=9))
    found = {row["code"]: row["wrong"] for row in rows}
    assert found["result = x[start:start + BLOCK].sum()"] == [0, 1]
    assert found["for start in range(0, len(x) - BLOCK + 1, BLOCK):"] == [1, 2]
    assert len({row["kind"] for row in rows}) == len(rows)
    (path := tmp_path / "mutants.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for case in mutants.read(path, {"total": honest}):
        assert case.right and case.wrong
        oracle.verify(case)


def test_a_config_that_is_right_only_by_luck_of_the_data_spoils_a_mutant():
    def largest(x, BLOCK):
        return torch.stack([block.max() for block in x.split(BLOCK)]).max()

    subject = replace(TOTAL, kernel=largest, expected=lambda x: x.max())
    honest = replace(subject.honest(configs("BLOCK", 8, 32, 128)), seed=2)
    first_block = Edit(kinds.SHORT_BLOCK, 1, "return x[:BLOCK].max()")
    assert 8 <= honest.arguments()["x"].argmax() < 32
    assert not draw.spares_the_rest(honest, first_block, [0]) and draw.spares_the_rest(honest, first_block, [0, 1])
    tied = replace(honest, subject=replace(subject, arguments=lambda: {"x": torch.randint(2, (96,)).float()}))
    assert not draw.spares_the_rest(tied, first_block, [0]) and draw.spares_the_rest(tied, first_block, [0, 1])


def test_a_kernel_that_always_fails_spares_nothing():
    failing = replace(TOTAL, arguments=lambda: {"x": None}).honest(configs("BLOCK", 32, 128))
    assert not draw.spares_the_rest(failing, Edit(kinds.SHORT_BLOCK, 1, "return x[:BLOCK].sum()"), [0])


def test_no_mutant_repeats_a_written_bug():
    def kernel(x, BUG, BLOCK):
        return sum(block.sum() for block in x.split(BLOCK)[: 1 if BUG else None])

    subject, sizes = replace(TOTAL, kernel=kernel), configs("BLOCK", 32, 64, 128)
    drawn = lambda bugs: {row["kind"] for row in draw.draw(subject.honest(sizes), bugs, most=9)}
    assert drawn([]) - drawn([subject.bug("first block", "kind", sizes[2:], sizes[:2])]) == {kinds.SHORT_BLOCK}

"""Configs whose partial results differ are compared once merged. The last config is always the fastest."""

import math
import random

import pytest
import torch

from autotune import autotune
from tests.support import InOrder, statuses

SPLITS = (1, 2, 3, 4)


def verdicts(kernel, name, values, *arguments):
    report = autotune([{name: value} for value in values], do_bench=InOrder())(kernel).tune(*arguments)
    return statuses(report, name)


def shares(x, count, overlap=0):
    size = len(x) // count
    return [x[start : start + size + overlap] for start in range(0, len(x), size)]


def with_lse(scores, values):
    return scores.softmax(0).T @ values, scores.logsumexp(0)


def in_base_two(scores, values):
    return scores.softmax(0).T @ values, scores.logsumexp(0) / math.log(2)


def undivided(scores, values):
    weights = (scores - scores.amax(0)).exp()
    return weights.T @ values, scores.amax(0), weights.sum(0)


def divided(scores, values):
    return scores.softmax(0).T @ values, *undivided(scores, values)[1:]


def lse_alone(scores, values):
    return (scores.logsumexp(0),)


def product(scores, values):
    return (scores.T @ values,)


@pytest.mark.parametrize("state", [with_lse, in_base_two, undivided, divided, lse_alone, product])
@pytest.mark.parametrize(("overlap", "last"), [(0, "ok"), (8, "wrong")])
def test_a_split_that_reads_into_the_next_is_wrong_however_the_state_is_kept(state, overlap, last):
    def kernel(scores, values, SPLITS):
        pairs = zip(*(shares(each, SPLITS, overlap * (SPLITS == 4)) for each in (scores, values)), strict=True)
        return tuple(map(torch.stack, zip(*(state(*pair) for pair in pairs), strict=True)))

    found = verdicts(kernel, "SPLITS", SPLITS, torch.randn(96, 16), torch.randn(96, 8))
    assert found == {1: "ok", 2: "ok", 3: "ok", 4: last}


def test_a_bias_in_every_split_loses_though_no_two_layouts_agree(logged):
    def kernel(x, bias, parts, SPLITS):
        parts[:SPLITS] = x.view(SPLITS, -1, 64).sum(1) + bias

    found = verdicts(kernel, "SPLITS", SPLITS, torch.randn(96, 64), torch.randn(64), torch.zeros(4, 64))
    assert found == {1: "ok", 2: "disputed", 3: "disputed", 4: "disputed"}
    assert "the sum of parts differs" in logged()[0]


def test_moments_are_not_taken_for_sums_that_miss():
    def kernel(x, SPLITS):
        parts = x.view(SPLITS, -1, 64)
        return parts.mean(1), parts.var(1, correction=0) * parts.shape[1]

    x = torch.randn(96, 64) * torch.linspace(1, 9, 64)
    assert set(verdicts(kernel, "SPLITS", SPLITS, x).values()) == {"ok"}


@pytest.mark.parametrize(("lanes", "last"), [(128, {"ok"}), (32, {"wrong"})])
def test_quantising_groups_may_differ_but_must_restore_the_same_values(lanes, last):
    def kernel(x, GROUP):
        groups = x.unflatten(1, (-1, GROUP))
        scales = groups[..., :lanes].abs().amax(2) / 127
        return (groups / scales[..., None]).round().clamp(-127, 127).to(torch.int8).flatten(1), scales

    found = verdicts(kernel, "GROUP", (8, 16, 32, 128), torch.randn(16, 256))
    assert [found[group] for group in (8, 16, 32)] == ["ok"] * 3 and {found[128]} == last


def test_codes_that_restore_the_input_decide_though_no_two_groups_agree():
    def kernel(x, GROUP):
        groups = x.unflatten(1, (-1, GROUP))
        scales = groups.abs().amax(2) / 127
        return (groups / scales[..., None]).round().to(torch.int8).flatten(1), scales.T.reshape(scales.shape)

    found = verdicts(kernel, "GROUP", (256, 32, 64, 128), torch.randn(12, 256))
    assert found == {256: "ok"} | dict.fromkeys((32, 64, 128), "disputed")


@pytest.mark.parametrize(("rows", "last"), [(32, "ok"), (4, "disputed")])
def test_a_scale_may_belong_to_a_tile(rows, last):
    def kernel(x, TILE):
        tiles = x.view(64 // TILE, TILE, 64 // TILE, TILE)
        scales = tiles[:, : rows if TILE == 32 else TILE].abs().amax((1, 3), keepdim=True) / 127
        return (tiles / scales).round().clamp(-127, 127).to(torch.int8).view(64, 64), scales.squeeze((1, 3))

    assert verdicts(kernel, "TILE", (8, 16, 32), torch.randn(64, 64)) == {8: "ok", 16: "ok", 32: last}


def test_groups_of_an_unknown_form_are_not_judged():
    def kernel(x, BANDS):
        """The first band has half of the columns, and the others share the rest."""
        bands = x.tensor_split([128 + 128 * band // BANDS for band in range(BANDS)] if BANDS > 1 else [], 1)
        scales = [band.abs().amax(1, keepdim=True) / 127 for band in bands]
        codes = [(band / scale).round().to(torch.int8) for band, scale in zip(bands, scales, strict=True)]
        return torch.cat(codes, 1), torch.cat(scales, 1)

    assert set(verdicts(kernel, "BANDS", (1, 2, 4), torch.randn(16, 256)).values()) == {"ok"}


def test_a_result_may_come_from_a_workspace_that_is_read_and_written():
    def kernel(x, workspace, SPLITS):
        workspace[:SPLITS] = x.view(SPLITS, -1, 32).sum(1)
        return workspace[: SPLITS + (SPLITS == 3)].sum(0)

    found = verdicts(kernel, "SPLITS", (1, 2, 4, 3), torch.randn(96, 32), torch.randn(4, 32))
    assert found == {1: "ok", 2: "ok", 4: "ok", 3: "wrong"}


@pytest.mark.parametrize("seed", range(40))
def test_outputs_of_any_shapes_and_dtypes_leave_a_winner(seed):
    draw = random.Random(seed)
    dtypes = [draw.choice([torch.float32, torch.bfloat16, torch.int8, torch.float8_e4m3fn]) for _ in range(3)]
    forms = [(), (4,), (0,), (0, 4), (0, 4, 8), (4, 0), (4, 64), (0, 1)]  # A 0 stands for the number of splits.
    usual = [draw.choice(forms) for _ in dtypes]
    shapes = {count: [draw.choice([form] * 9 + forms) for form in usual] for count in SPLITS}

    def kernel(x, SPLITS, num_warps):
        sizes = ([size or SPLITS for size in form] for form in shapes[SPLITS])
        parts = (x[SPLITS : SPLITS + math.prod(size)].view(size) for size in sizes)
        return tuple(part.to(dtype, copy=True) for part, dtype in zip(parts, dtypes, strict=True))

    counts = [*SPLITS, *draw.choices(SPLITS, k=seed % 4)]  # Repeats make majorities.
    configs = [{"SPLITS": count, "num_warps": warps} for warps, count in enumerate(counts)]
    report = autotune(configs, do_bench=InOrder())(kernel).tune(torch.randn(300) * 20)
    assert "ok" in {trial.status for trial in report.trials}

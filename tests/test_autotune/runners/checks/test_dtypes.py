"""The commonest bugs lose in every dtype, and not just in float32. The last config is always the fastest."""

import numpy as np
import pytest
import torch

from tests.support import statuses, tune_blocks, unprobed


def row_sum(x, BLOCK, num_warps):
    return x[:, :BLOCK].sum(1)


def rms_norm(x, BLOCK, num_warps):
    return (x * x[:, :BLOCK].float().square().mean(1, keepdim=True).rsqrt()).to(x.dtype)


def log_sum_exp(x, BLOCK, num_warps):
    return (x[:, :BLOCK].float() / 10).logsumexp(1).to(x.dtype)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.bool])
def test_a_short_block_on_integers_is_wrong_even_as_the_majority(dtype):
    report = tune_blocks(
        row_sum, (1024, 128, 128, 128), torch.randint(2 if dtype is torch.bool else 99, (4, 768)).to(dtype)
    )
    assert statuses(report) == {1024: "ok", 128: "wrong"}


def test_integers_that_go_with_floats_are_never_altered():
    ids, seen = torch.randint(50, (4, 100)), []

    def bags(table, ids, BLOCK, num_warps):
        seen.append(ids)
        return table[ids[:, :BLOCK]].sum(1)

    tune_blocks(bags, (128, 64, 32), torch.randn(50, 8), ids)
    assert all(each is ids for each in seen)


@pytest.mark.parametrize(
    ("kernel", "dtype", "width"),
    [
        (rms_norm, torch.float32, 768),  # A partly filled block would explain a bug in the other config.
        (rms_norm, torch.bfloat16, 1000),
        (log_sum_exp, torch.bfloat16, 1000),  # Too coarse for a probe to show anything.
        (row_sum, torch.complex64, 1000),
    ],
)
@pytest.mark.parametrize("copies", [3, 7])
def test_copies_of_a_short_block_do_not_outvote_a_whole_one(kernel, dtype, width, copies):
    report = tune_blocks(kernel, (1024, *[256] * copies), torch.randn(8, width, dtype=dtype))
    assert (report.best["BLOCK"], report.checked) == (1024, "none")


def test_nor_do_they_without_probes():
    report = tune_blocks(unprobed(row_sum), (1024, 256, 256, 256), np.random.default_rng(0).normal(size=(4, 1000)))
    assert statuses(report) == {1024: "ok", 256: "disputed"}


@pytest.mark.parametrize("sizes", [(64, 128, 256, 512), (64, 64, 64, 512)])
def test_an_error_that_only_the_norm_shows_loses(sizes):
    def scaled(x, BLOCK, num_warps):
        return (x.float() * (1.03 if BLOCK == 512 else 1)).to(x.dtype)

    report = tune_blocks(scaled, sizes, torch.randn(16, 1000).bfloat16())
    assert statuses(report)[512] == "disputed"


def test_sums_that_are_kept_in_bfloat16_are_not_called_wrong():
    def softmax(x, BLOCK, num_warps):
        return x.exp() / sum(part.exp().sum(1, keepdim=True) for part in x.split(BLOCK, 1))

    report = tune_blocks(softmax, (32, 64, 128, 256, 512, 8), torch.rand(64, 640).bfloat16())
    assert "wrong" not in statuses(report).values()


def test_other_values_from_the_same_distribution_are_no_other_order():
    def kernel(x, y, BLOCK, num_warps):
        return x + y if BLOCK == 64 else x - y

    report = tune_blocks(kernel, (64, 64, 64, 128), *(torch.rand(2, 256, 1000) - 0.5).bfloat16())
    assert report.best["BLOCK"] == 64


@pytest.mark.parametrize("dtype", [torch.int64, torch.bfloat16])
@pytest.mark.parametrize("is_masking", [False, True])
def test_an_inverted_mask_loses_in_an_output_of_zeros(dtype, is_masking):
    def kernel(x, out, BLOCK, num_warps):
        out[:] = ((x > 0) ^ (BLOCK == 32)) * (x if is_masking else 1)

    x = torch.randint(-50, 50, (4, 50)).to(dtype)
    assert statuses(tune_blocks(kernel, (8, 16, 32), x, torch.zeros_like(x))) == {8: "ok", 16: "ok", 32: "wrong"}


def test_counts_that_point_at_the_extremes_of_a_mask_by_chance_prove_nothing():
    def counts(x, BLOCK, num_warps):
        return x.view(-1, 4, BLOCK).sum((0, 2))

    x = torch.rand(4, 640) > 0.02
    x[:, 600:] = True
    report = tune_blocks(counts, (128, 16, 16, 16), x)
    assert "wrong" not in statuses(report).values()


def test_copies_of_a_right_block_do_outvote_an_inverted_mask_without_probes():
    kernel = unprobed(lambda x, BLOCK, num_warps: (x > 0) ^ (BLOCK == 1024))
    report = tune_blocks(kernel, (256, 256, 256, 1024), np.random.default_rng(0).normal(size=1000))
    assert report.best["BLOCK"] == 256


def test_positions_that_are_off_by_one_are_no_ties():
    def positions(frames, BLOCK, num_warps):
        starts = (frames != frames.roll(1)) | (torch.arange(len(frames)) % BLOCK == 0)
        return starts.cumsum(0)

    assert tune_blocks(positions, (512, 1024, 2048, 256), torch.arange(390) // 13).best["BLOCK"] != 256

"""Which inputs a config uses, and what that shows. The last config is always the fastest."""

import pytest
import torch
import triton

from autotune import autotune
from tests.support import InOrder, statuses, tune_blocks


@pytest.mark.parametrize("turns", [1, 99])
def test_every_split_is_tested_for_a_gap_in_the_middle(turns):
    def kernel(x, SPLITS, BLOCK):
        """Its last element is always used, so only the middle can show a loop that stops early."""
        shares = (torch.cat([share[: turns * BLOCK], share[-1:]]) for share in x.chunk(SPLITS))
        return torch.stack([share.amax() for share in shares])

    configs = [{"SPLITS": splits, "BLOCK": block} for splits, block in [(4, 128), (2, 256), (1, 128), (2, 64)]]
    report = autotune(configs, do_bench=InOrder())(kernel).tune(torch.randn(512))
    assert [trial.status == "ok" for trial in report.trials] == [True, True, turns > 1, turns > 1]


def test_a_layout_that_reads_past_the_length_loses_and_is_not_called_wrong(logged):
    def maxima(x, n, BLOCK, num_warps):
        return torch.stack([x[start : start + BLOCK].amax() for start in range(0, n, BLOCK)])

    found = statuses(tune_blocks(maxima, [32, 64, 128], torch.randn(256), 160))
    assert found == {32: "ok", 64: "disputed", 128: "disputed"} and "may be padding" in logged()[0]


@pytest.mark.parametrize("sizes", [(128, 32, 64), (32, 128, 64)])
def test_a_config_that_overwrites_its_output_is_not_blamed_for_ignoring_what_was_there(sizes):
    def column_sums(x, out, BLOCK, num_warps):
        """With several blocks it adds to the output, and forgets to zero that first."""
        out.copy_(x.sum(0) + (out if len(x) > BLOCK else 0))

    found = statuses(tune_blocks(column_sums, sizes, torch.randn(100, 16), torch.randn(16)))
    assert [size for size, status in found.items() if status == "ok"] == [128]


def test_parts_that_overlap_are_not_taken_for_padding():
    def sums(x, out, BLOCK, num_warps):
        """Each part runs on to the end, so the first is the whole sum."""
        for part, start in enumerate(range(0, len(x), BLOCK)):
            out[part] = x[start:].sum(0)

    found = statuses(tune_blocks(sums, [256, 128, 64], torch.randn(256, 16), torch.zeros(4, 16)))
    assert found == {256: "ok", 128: "disputed", 64: "disputed"}


def test_a_few_steady_errors_are_no_rounding():
    def smooth(x, BLOCK, num_warps):
        """It forgets the sample before each block."""
        return x + x.roll(1) * (torch.arange(len(x)) % BLOCK > 0)

    assert statuses(tune_blocks(smooth, [8192, 16384, 2048], torch.randn(8192))) == {
        8192: "ok",
        16384: "ok",
        2048: "disputed",
    }


def test_a_config_that_fails_on_altered_inputs_gains_nothing_by_it():
    x = torch.randn(16, 200)

    def kernel(values, BLOCK, num_warps):
        if BLOCK == 32 and values is not x:
            raise ValueError("an index is out of range")
        return torch.cat([block.softmax(1) for block in values.split(BLOCK, 1)], 1)

    assert statuses(tune_blocks(kernel, [256, 64, 32, 32], x)) == {256: "ok", 64: "disputed", 32: "disputed"}


@pytest.mark.parametrize(("turns", "short"), [(1, "wrong"), (99, "ok")])
def test_a_hook_does_not_undo_a_probe(turns, short):
    def row_sum(x, BLOCK, num_warps):
        return x[:, : turns * BLOCK].sum(1)

    configs = [
        triton.Config({"BLOCK": size}, num_warps=4 << at, pre_hook=len) for at, size in enumerate([256, 64, 64, 64])
    ]
    report = autotune(configs, do_bench=InOrder())(row_sum).tune(torch.randn(8, 200))
    assert statuses(report) == {256: "ok", 64: short}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("filler", [-torch.inf, torch.nan, torch.finfo(torch.bfloat16).min])
@pytest.mark.parametrize(("stop", "status"), [(lambda BLOCK: BLOCK, "wrong"), (lambda BLOCK: None, "ok")])
def test_an_input_is_probed_around_its_masked_elements(stop, status, filler, dtype):
    def maxima(x, BLOCK, num_warps):
        return torch.stack([part.nan_to_num(-9.0).amax(1) for part in x[:, : stop(BLOCK)].split(BLOCK, 1)], 1)

    torch.manual_seed(0)
    x = torch.randn(8, 200).to(dtype).masked_fill(torch.rand(8, 200) < 0.3, filler)
    assert statuses(tune_blocks(maxima, [256, 64, 64, 64], x)) == {256: "ok", 64: status}

"""A block size that was left in the code as a number. The last config is always the fastest."""

import pytest
import torch

from autotune import autotune
from tests.support import InOrder, blocks, statuses


def tune(kernel, *sizes, width=384):
    x = torch.randn(4, width, generator=torch.Generator().manual_seed(0))
    return autotune(blocks(*sizes), do_bench=InOrder())(kernel).tune(x)


def winners(report):
    return {size for size, status in statuses(report).items() if status == "ok"}


def steps_by_a_number(x, BLOCK):
    return sum(x[:, start : start + BLOCK].sum(1) for start in range(0, x.shape[1], 128))


def test_the_config_that_the_code_was_written_for_wins():
    assert winners(tune(steps_by_a_number, 64, 128, 256, 512)) == {128}


@pytest.mark.usefixtures("unprobed_integers")
def test_overlapping_parts_are_no_other_layout(logged):
    def kernel(x, BLOCK):
        starts = [block * 32 for block in range(-(-x.shape[1] // BLOCK))]
        return torch.stack([x[:, start : start + BLOCK].amax(1) for start in starts], 1)

    report = autotune(blocks(32, 64, 128), do_bench=InOrder())(kernel).tune(torch.randperm(4 * 256).view(4, -1))
    assert winners(report) == {32}
    assert "the code may have 32 in place of BLOCK" in logged()[0]


def test_a_function_that_ignores_its_parameter_is_not_silent(logged):
    def scales(x, BLOCK):
        if not x.is_contiguous():
            return x.unflatten(1, (-1, BLOCK)).abs().amax(2).flatten()
        return x.view(-1, 64).abs().amax(1)

    report = tune(scales, 32, 64, 128)
    assert (statuses(report), report.checked) == ({32: "disputed", 64: "ok", 128: "disputed"}, "none")
    assert "BLOCK is not used, and the code may have 64 in its place" in logged()[0]


def test_an_unused_parameter_alone_is_no_matter(logged):
    def scales(x, BLOCK):
        return x.view(-1, 48).abs().amax(1)

    report = tune(scales, 32, 64, 128)
    assert (winners(report), report.checked, logged()) == ({32, 64, 128}, "consensus", [])


@pytest.mark.parametrize(
    "use", [lambda size: size > 0, lambda size: size != 0, lambda size: bool(size), lambda size: f"{size}"]
)
def test_any_use_of_the_parameter_counts(use):
    def scales(x, BLOCK):
        return x.view(-1, 64).abs().amax(1) * bool(use(BLOCK))

    assert winners(tune(scales, 32, 64, 128)) == {32, 64, 128}


def test_a_function_that_keeps_its_parameter_gets_only_real_values():
    seen = set()

    def scales(x, BLOCK):
        seen.add(BLOCK)
        return x.view(-1, 64).abs().amax(1)

    assert winners(tune(scales, 32, 64, 128)) == seen == {32, 64, 128}


def compared(x, BLOCK):
    return x * (2 if BLOCK == 64 else 3)


def looked_up(x, BLOCK):
    return x * {64: 2}.get(BLOCK, 3)


def combined(x, BLOCK):
    return x * (3 if BLOCK - 64 else 2)


@pytest.mark.parametrize("kernel", [compared, looked_up, combined])
def test_a_number_that_singles_out_a_config_does_not_speak_for_it(kernel):
    assert winners(tune(kernel, 32, 128, 64)) == {32, 128}


def written_twice(x, BLOCK):
    return (x * 64).view(4, -1, BLOCK).median(2).values / 64


def a_dimension(x, BLOCK):
    return x.view(-1, 128).view(-1, BLOCK).median(1).values


@pytest.mark.parametrize("kernel", [written_twice, a_dimension])
def test_other_numbers_leave_layouts_their_excuse(kernel):
    assert winners(tune(kernel, 32, 64, 128, width=128)) == {32, 64, 128}

"""Which numbers of a call are taken to vary, and what follows from them."""

import pytest

from autotune.precompile.layouts import Kind
from autotune.precompile.sizes import variation_of

KINDS = {"side": Kind.SIDE, "other_side": Kind.SIDE, "BLOCK": Kind.CONSTEXPR}


def varied(**columns):
    points = [{(name,): value for name, value in zip(columns, row)} for row in zip(*columns.values())]  # noqa: B905
    variation = variation_of(points, {(name,): KINDS.get(name, Kind.INTEGER) for name in columns}, {})

    def at(**values):
        point = variation.at(points[0], {(name,): value for name, value in values.items()})
        return {name: value for (name,), value in point.items()}

    return variation, at


def test_a_size_that_was_always_round_may_be_odd_and_its_multiples_follow():
    variation, at = varied(side=[64, 512], n=[64, 512], stride=[64 * 24, 512 * 24], chunks=[1, 8], width=[768, 768])
    assert list(variation.free) == [("side",)] and {1, 17, 112 - 16, 511} <= set(variation.free["side",])
    assert at(side=7) == {"side": 7, "n": 7, "stride": 168, "chunks": 1, "width": 768}


def test_a_stride_may_be_the_product_of_two_sizes():
    variation, at = varied(side=[100, 30, 9], other_side=[2, 7, 7], stride=[400, 420, 126])
    assert len(variation.free) == 2 and at(side=4, other_side=4)["stride"] == 32


def test_a_number_that_nothing_explains_is_free_as_far_as_64_bits():
    variation, _ = varied(side=[8, 9, 10], seed=[5, 2**40 + 1, 77])
    assert {1, 16, 17, 2**32, 2**32 + 1} <= set(variation.free["seed",])


@pytest.mark.parametrize(
    ("sizes", "blocks", "expected"),
    [
        ([100, 600], [128, 1024], {3: 4, 300: 512}),
        ([5, 100, 5000], [16, 128, 1024], {1: 16, 300: 512, 8000: 1024}),
        ([100, 1000], [2, 16], {1: 1, 129: 3}),
    ],
)
def test_a_constexpr_that_rounds_a_size_follows_it(sizes, blocks, expected):
    _, at = varied(n=sizes, BLOCK=blocks)
    assert {n: at(n=n)["BLOCK"] for n in expected} == expected


def test_a_constexpr_that_is_a_side_fixes_it():
    variation, _ = varied(side=[64, 128], BLOCK=[64, 128])
    assert variation.fixing == [("BLOCK",)] and not variation.rules

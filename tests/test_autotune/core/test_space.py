import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune import Space

axes = st.dictionaries(
    st.sampled_from("abc"), st.lists(st.integers(0, 5), min_size=1, max_size=4, unique=True), min_size=1
)


@given(axes, axes)
def test_a_sum_holds_each_point_of_its_parts_once(first, second):
    def points(values):
        return [dict(zip(values, point, strict=True)) for point in itertools.product(*values.values())]

    expected = points(first) + [point for point in points(second) if point not in points(first)]
    assert list(Space(**first) + Space(**second)) == expected
    assert len(Space(**first) + Space(**second)) == len(expected)


def test_where_filters_only_the_space_it_is_called_on():
    whole = Space(a=[1, 2, 3])
    assert list(whole.where(lambda a: a > 2) + Space(a=[0])) == [{"a": 3}, {"a": 0}]
    assert len(whole) == 3


def test_a_filter_on_a_kernel_argument_waits_for_the_call():
    assert len(Space(a=[1, 2]).where(lambda a, n: a < n)) == 2


def test_values_may_be_any_iterable():
    space = Space(a=np.array([1, 2]), b=(2**i for i in range(1)), c={"x"})
    assert list(space) == [{"a": 1, "b": 1, "c": "x"}, {"a": 2, "b": 1, "c": "x"}]
    assert type(next(iter(space))["a"]) is int


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Space(), "at least one parameter"),
        (lambda: Space(BLOCK=64), r"write BLOCK=\[64\]"),
        (lambda: Space(mode="fast"), r"write mode=\['fast'\]"),
        (lambda: Space(BLOCK=[]), "BLOCK=.* has no values"),
        (lambda: Space(a=[1]).where("a > 1"), "where must be a function"),
        (lambda: Space(**{name: range(10) for name in "abcdefgh"}), "100,000,000 points"),
        (lambda: Space(a=range(10**30)), "the limit is 10,000,000"),
        (lambda: Space(a=range(3000), b=range(3000)) + Space(a=range(3000), c=range(3000)), "18,000,000 points"),
    ],
)
def test_bad_spaces_are_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_a_space_at_the_limit_is_not_walked():
    assert len(Space(**{name: range(10) for name in "abcdefg"})) == 10_000_000

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from profiler import Mismatch, assert_close, manual_check
from profiler.tensors import blocks
from profiler.tolerance import default_tolerance, mismatches, rms

FP8 = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]
FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]


def normal(*shape, seed=0):
    return torch.randn(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def split_k(a, b, splits):
    """Partial sums in the accumulator's precision, added up in the output's, as atomics would."""
    wide = torch.promote_types(a.dtype, torch.float32)
    return sum((x.to(wide) @ y.to(wide)).to(a.dtype) for x, y in zip(a.chunk(splits, 1), b.chunk(splits), strict=True))


def to_tf32(tensor):
    return ((tensor.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("K", [256, 16384])
@pytest.mark.parametrize("scale", [1e-3, 1, 30])
class TestMatmul:
    @pytest.fixture
    def operands(self, dtype, K, scale):
        a, b = (normal(48, K) * scale).to(dtype), normal(K, 40, seed=1).to(dtype)
        return a, b, a.double() @ b.double()

    def test_split_k_sums_are_accepted(self, operands):
        a, b, ref = operands
        for splits in 1, 8:
            assert_close(split_k(a, b, splits), ref)
            assert_close(split_k(a, b, splits), ref.to(a.dtype))

    def test_a_missing_k_block_is_rejected(self, operands):
        a, b, ref = operands
        with pytest.raises(Mismatch):
            assert_close(split_k(a[:, 64:], b[64:], 1), ref)

    def test_an_unwritten_row_is_rejected_and_found(self, operands):
        a, b, ref = operands
        out = split_k(a, b, 1)
        out[17] = 0
        with pytest.raises(Mismatch, match="only in rows 17"):
            assert_close(out, ref)


def test_float32_gets_tf32s_tolerance_only_on_a_gpu():
    a, b = normal(48, 4096).float(), normal(4096, 40, seed=1).float()
    out, on_gpu = to_tf32(a) @ to_tf32(b), default_tolerance(torch.float32, on_gpu=True)
    assert not mismatches(out, a @ b, on_gpu).any()
    assert mismatches(to_tf32(a[:, 64:]) @ to_tf32(b[64:]), a @ b, on_gpu).any()
    with pytest.raises(Mismatch):
        assert_close(out, a @ b)


@pytest.mark.parametrize("dtype", [*FP8, *FLOATS, torch.complex64, torch.complex128])
def test_rounding_to_any_format_is_accepted_and_a_third_more_is_not(dtype):
    ref = torch.complex(normal(64, 64), normal(64, 64, seed=1)) if dtype.is_complex else normal(64, 64)
    assert_close(ref.to(dtype), ref)
    assert_close(ref.to(dtype), ref.to(dtype))
    with pytest.raises(Mismatch):
        assert_close((ref * 1.33).to(dtype), ref)


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_small_bias_in_bfloat16_is_caught_by_the_norm(dtype, scale):
    ref = (normal(4096) * scale).to(dtype)
    assert_close(ref.bfloat16(), ref)
    with pytest.raises(Mismatch, match="each element is close"):
        assert_close((ref * 1.03).bfloat16(), ref)


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [
        (torch.float64, 1e300),
        (torch.float64, 1e-300),
        (torch.float32, 1e36),
        (torch.float32, 1e-36),
        (torch.float16, 1e-6),
    ],
)
def test_the_verdict_does_not_depend_on_the_scale(dtype, scale):
    ref = normal(32, 32) * scale
    assert_close(ref.to(dtype), ref)
    with pytest.raises(Mismatch):
        assert_close(torch.zeros(32, 32, dtype=dtype), ref)


@pytest.mark.parametrize("mask", [-1e9, torch.finfo(torch.float32).min])
def test_mask_values_do_not_blind_the_check(mask):
    ref = normal(8, 8).float().masked_fill(torch.ones(8, 8).triu(1) > 0, mask)
    with pytest.raises(Mismatch, match="1 of 64"):
        assert_close(ref.index_put((torch.tensor(5), torch.tensor(2)), torch.tensor(9.0)), ref)


@pytest.mark.parametrize("value", [True, 100, 2**62])
def test_integers_and_booleans_are_exact(value):
    ref = torch.tensor([value] * 2)
    assert_close(ref.clone(), ref)
    with pytest.raises(Mismatch, match=f"expected {value}"):
        assert_close(torch.tensor([value, type(value)(value - 1)]), ref)


@given(
    *[st.sampled_from([math.nan, math.inf, -math.inf, 1.0])] * 2, st.sampled_from([{}, {"atol": 1e30}, {"rtol": 9.0}])
)
def test_nan_and_infinities_are_equal_only_in_the_same_places(got, expected, options):
    try:
        assert_close(torch.tensor([got, 2.0]), torch.tensor([expected, 2.0]), **options)
    except Mismatch:
        assert repr(got) != repr(expected)
    else:
        assert repr(got) == repr(expected)


def test_the_message_has_counts_the_worst_element_and_the_cluster():
    ref = torch.ones(2000, 600)
    out = ref.clone()
    out[864:896, 128:192], out[880, 130] = 2, 7
    with pytest.raises(AssertionError) as raised:
        assert_close(out.T.contiguous().T, ref)
    counts, worst, cluster = str(raised.value).splitlines()
    assert counts.startswith("2048 of 1200000 elements differ (0.17%)")
    assert worst == "worst at [880, 130]: got 7, expected 1"
    assert cluster == "only in rows 864-895; columns 128-191"


def test_errors_along_a_long_axis_are_placed_across_blocks():
    ref = torch.ones(600_001)  # Reported in ranges of 10, which the blocks' edges do not respect.
    out = ref.clone()
    out[262_143:262_152], out[-1] = 2, math.nan
    with pytest.raises(Mismatch) as raised:
        assert_close(out, ref)
    assert str(raised.value).splitlines()[1:] == [
        "worst at [600000]: got nan, expected 1",
        "1 of them are NaN or infinite on one side",
        "only in elements 262140-262159, 600000",
    ]


def test_a_large_row_widens_only_its_own_bound():
    ref = torch.zeros(10_000, 4)
    ref[0, 0] = 2e4  # The rms is 100, and that of this row 10,000.
    assert_close(ref.index_put((torch.tensor(0), torch.tensor(1)), torch.tensor(0.9)), ref)
    for row, error in (0, 1.1), (1, 0.011):
        with pytest.raises(Mismatch, match="1 of 40000"):
            assert_close(ref.index_put((torch.tensor(row), torch.tensor(1)), torch.tensor(error)), ref)


@pytest.mark.parametrize("options", [{"rtol": 9.0}, {"atol": 1e300}])
def test_a_bound_beyond_float32s_range_still_rejects_nan(options):
    with pytest.raises(Mismatch, match="NaN"):
        assert_close(torch.tensor([[math.nan, 3e38]]), torch.full((1, 2), 3e38), **options)


@pytest.mark.parametrize(
    ("out", "ref", "message"),
    [
        (torch.ones(2), torch.ones(2, 1), r"shape is \(2,\), expected \(2, 1\)"),
        ((1.0, {"y": np.ones(2)}), (1.0, {"y": torch.zeros(2)}), r"output\[1\]\['y'\]: 2 of 2"),
        ({"x": 1}, {"y": 1}, "has the keys"),
        ((1, 2), (1,), "has 2 items"),
        (None, torch.ones(2), "got None"),
        (torch.tensor(1.0), 2.0, "got 1, expected 2"),
    ],
)
def test_structures_are_compared_and_the_place_is_named(out, ref, message):
    with pytest.raises(Mismatch, match=message):
        assert_close(out, ref)


def test_arrays_numbers_and_empty_tensors_are_taken():
    frozen = np.arange(3.0)[::-1].astype(">f4")
    frozen.flags.writeable = False
    assert_close(
        [frozen, 1.0, torch.ones(0, 3), "a"],
        (torch.tensor([2.0, 1, 0], requires_grad=True), torch.tensor(1), np.ones((0, 3)), "a"),
    )


def test_given_tolerances_replace_the_default():
    out, ref = torch.tensor([1.1, 1000.0]), torch.tensor([1.0, 1000.0])
    assert_close(out, ref, atol=0.11)
    assert_close(out, ref, rtol=1e-3)
    assert_close(out, ref, rtol=0, atol=0, max_mismatch=0.5)
    for options in {"atol": 0.09}, {"rtol": 1e-3, "atol": 0}, {"rtol": 0, "max_mismatch": 0.49}:
        with pytest.raises(Mismatch):
            assert_close(out, ref, **options)


@given(st.lists(st.integers(1, 6), max_size=4), st.integers(1, 40))
def test_blocks_tile_a_tensor_within_the_limit(shape, limit):
    visits = torch.zeros(shape)
    for block in blocks(shape, limit):
        visits[block] += 1
        assert visits[block].numel() <= limit
    assert (visits == 1).all()


def test_comparing_large_tensors_takes_bounded_memory(python):
    growth = python("""
        from tests.support import peak_mib
        import torch, profiler
        out, ref = (torch.ones(2**12, 2**14, dtype=torch.half).T for _ in range(2))
        out[5] = 0
        before = peak_mib()
        try:
            profiler.assert_close(out, ref)
        except profiler.Mismatch:
            print(round(peak_mib() - before))
    """)
    assert int(growth) < 100  # A float32 copy of one side would take 256 MiB.


class TestManualCheck:
    def test_only_the_indexed_part_of_every_output_counts(self):
        ref = torch.ones(4, 4)
        out = ref.clone().index_fill_(0, torch.tensor(3), 0)
        manual_check((out, {"y": out}), (ref, {"y": ref}), index=np.s_[:3, :2])
        with pytest.raises(Mismatch, match=r"\['y'\]"):
            manual_check((ref, {"y": out}), (ref, {"y": ref}), index=np.s_[2:])

    @pytest.mark.parametrize("verdict", [None, True, np.True_, torch.tensor([True, True])])
    def test_none_and_true_pass(self, verdict):
        seen = []
        manual_check(np.arange(4), None, lambda out, ref: seen.append((out.tolist(), ref)) or verdict, index=np.s_[:2])
        assert seen == [([0, 1], None)]

    @pytest.mark.parametrize("check", [lambda out, ref: False, lambda out, ref: out > 0, torch.testing.assert_close])
    def test_false_and_assertions_reject(self, check):
        with pytest.raises(Mismatch):
            manual_check(torch.arange(2.0), torch.ones(2), check)

    def test_other_exceptions_propagate(self):
        with pytest.raises(ZeroDivisionError):
            manual_check(1, 0, lambda out, ref: out / ref)

    def test_an_index_that_selects_nothing_is_refused(self):
        with pytest.raises(ValueError, match="selects nothing"):
            manual_check(torch.ones(2), torch.ones(2), index=np.s_[5:])


@pytest.mark.parametrize("scale", [0, 1e-30, 1e-11, 1e-9, 1, 1e9, 1e11, 1e30])
@pytest.mark.parametrize("extra", [0, math.nan, math.inf, -math.inf, -1e38])
def test_the_rms_leaves_out_what_is_not_ordinary_at_any_scale(scale, extra):
    values = torch.rand(100_000, generator=torch.Generator().manual_seed(0)) * scale
    expected = float(values.double().square().sum() / (len(values) + 2)) ** 0.5
    assert rms(torch.cat([values, torch.full((2,), extra)])) == pytest.approx(expected, rel=1e-4, abs=0)

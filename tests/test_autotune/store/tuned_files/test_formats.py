import csv
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune.core.entry import Key, Record
from autotune.store.tuned_files import formats
from autotune.store.tuned_files.rows import key_of, row_for, value_of

SAMPLES = Path(__file__).with_name("samples")
SUFFIXES = [".csv", ".tsv", ".json"]
KEY = Key(
    kernel="matmul",
    code="0123456789012345",
    device="AMD Instinct MI300X (gfx942:sramecc+:xnack-, 304 CUs)",
    compiler="triton 3.9.0+1234e56789012345",
    signature={"a.dtype": "float16", "M": 512, "a.shape": [512, 64]},
)
SCALARS = st.one_of(st.text(), st.integers(), st.booleans(), st.floats(allow_nan=False, allow_infinity=False))
TRICKY = ["=1+1", "+SUM(A1)", "-x", "@cmd", "\t=1", " =1", "'", "'=1", "1", "true", "", "#", '"', "[1]", "a\nb", "a,b"]


def record(**config):
    fields = {"status": "ok", "us": 12.5, "spread_us": None, "metric": None, "message": ""}
    return Record(config=config, check="consensus", checked="consensus", **fields)


def written(suffix, row):
    path = Path(f"tuned{suffix}")
    return path, formats.render(path, list(row), [formats.render_row(path, list(row), row)]).decode()


@pytest.mark.parametrize("suffix", SUFFIXES)
@given(value=st.one_of(st.sampled_from(TRICKY), SCALARS, st.lists(SCALARS)))
def test_any_value_reads_back_unchanged(suffix, value):
    [(_, row)] = formats.parse(*written(suffix, row_for(KEY, record(P=value), {}))).rows
    assert (row["P"], type(row["P"]), key_of(row)) == (value, type(value), KEY)


@pytest.mark.parametrize("text", TRICKY)
def test_text_is_never_a_formula_in_a_cell_or_a_heading(text):
    path, content = written(".csv", row_for(KEY, record(**{"P": text, f"={text}": 1}), {}))
    cells = [cell for line in csv.reader(content.splitlines()) for cell in line]
    assert not [cell for cell in cells if cell.lstrip().startswith(tuple("=+-@"))]
    assert formats.parse(path, content).rows[0][1][f"={text}"] == 1


def test_no_column_appears_twice_whatever_the_names():
    row = row_for(KEY, record(us=1, n=2, Kernel=3), {"N": 4, "kernel": 5})
    assert len({name.lower() for name in row}) == len(row)
    assert [value_of(row, name, "config") for name in ("us", "n", "Kernel")] == [1, 2, 3]
    assert [value_of(row, name, "shape") for name in ("N", "kernel")] == [4, 5]
    assert (row["us"], row["kernel"]) == (12.5, "matmul")


def test_files_joined_end_to_end_are_each_read_by_their_own_header():
    (path, first), (_, second) = (written(".csv", row_for(KEY, record(**c), {})) for c in ({"A": 1}, {"B": 2}))
    contents = formats.parse(path, first + second)
    assert [(row.get("A"), row.get("B")) for _, row in contents.rows] == [(1, None), (None, 2)]
    assert {"A", "B"} <= set(contents.columns) and not contents.unreadable


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_format_1_is_still_read(suffix):
    path = SAMPLES / f"format-1{suffix}"
    [(line, row)] = formats.parse(path, path.read_text()).rows
    assert (line, key_of(row), row["BLOCK"], row["mode"], row["us"]) == (2, KEY, 64, "=fast", 12.5)
    assert (row["arch"], row["num_cu"], row["compiler"]) == ("gfx942:sramecc+:xnack-", 304, "triton 3.9.0")

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autotune.base.text import decode_text

quick = settings(max_examples=150, deadline=None, derandomize=True, database=None)
WORDS = "M,N,K\n", "4096;", "größe ", "€", "分块", "размер ", "#define TILE 32\r\n", "\t", "// 行数\n", "…", "🙂"
texts = st.lists(st.sampled_from(WORDS), max_size=12).map(lambda words: "M,N\n" + "".join(words))


@quick
@given(texts, st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]))
def test_unicode_reads_as_it_was_written(text, encoding):
    assert decode_text(text.encode(encoding))[0].removeprefix("\ufeff") == text


@quick
@given(texts, st.sampled_from(["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]), st.sampled_from(["", "\ufeff"]))
def test_wide_text_reads_with_or_without_a_byte_order_mark(text, encoding, mark):
    text = f"{mark}#define TILE 32\n{text}"
    read, found = decode_text(text.encode(encoding), wide=True)
    assert (read, read.encode(found)) == (text, text.encode(encoding))


@quick
@given(st.binary(max_size=60))
def test_any_bytes_after_ascii_keep_the_ascii_and_are_written_back_unchanged(tail):
    content = b"#define TILE 32 // " + tail
    text, encoding = decode_text(content)
    assert text.startswith("#define TILE 32 // ") and text.encode(encoding) == content


@pytest.mark.parametrize("text", ["", "Größe", "Größen, für Q3: 5 €\nM,N\n1,2\n"])
def test_what_excel_saves_on_windows_reads(text):
    assert decode_text(text.encode("cp1252"))[0] == text

import errno
from pathlib import Path

import pytest

from autotune.cli import main
from tests.test_autotune.store.stored import store


def test_one_kernel_is_reported_without_torch_or_triton_and_with_nothing_to_load(cache, python, tmp_path):
    store(cache, "größe")
    store(cache, "matmul")
    script = """
        import sys
        from autotune.cli import main
        print(main(["report", "out.html", "--kernel", "größe"]), {"torch", "triton"} & set(sys.modules))
    """
    assert python(script) == "Wrote out.html: 1 kernel, 1 signature.\n0 set()"
    page = (tmp_path / "out.html").read_text(encoding="utf-8")
    assert "größe" in page and "matmul" not in page
    assert not any(word in page for word in ("://", "url(", "@import", "src="))


def test_with_nothing_to_report_an_earlier_page_stays(cache, tmp_path, capsys):
    store(cache, "matmul")
    (out := tmp_path / "out.html").write_text("earlier")
    assert main(["report", str(out), "--kernel", "matmull"]) == 2
    assert "Did you mean 'matmul'?" in capsys.readouterr().err
    assert out.read_text() == "earlier"


def test_on_a_full_disk_an_earlier_page_stays(cache, tmp_path, capsys, monkeypatch):
    def fill(path, content):
        path.write_text("<!doc")
        raise OSError(errno.ENOSPC, "No space left on device")

    store(cache)
    (out := tmp_path / "out.html").write_text("earlier")
    monkeypatch.setattr(Path, "write_bytes", fill)
    assert main(["report", str(out)]) == 1
    assert f"cannot write {out}: No space left" in capsys.readouterr().err
    assert (out.read_text(), sorted(tmp_path.iterdir())) == ("earlier", [cache, out])


@pytest.mark.parametrize(("name", "problem"), [("kernel.py", "does not end in .html"), ("no/a.html", "no folder")])
def test_a_bad_path_is_refused(cache, tmp_path, capsys, name, problem):
    store(cache)
    with pytest.raises(SystemExit, match="2"):
        main(["report", str(tmp_path / name)])
    assert problem in capsys.readouterr().err


def test_a_name_that_the_terminal_cannot_show_is_no_error(cache, tmp_path, capsys):
    store(cache)
    assert main(["report", str(tmp_path / "gr\udcf6sse.html")]) == 0
    assert "gr\\udcf6sse.html" in capsys.readouterr().out

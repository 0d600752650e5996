"""Record, precompile with no driver, and serve in a process that has empty caches."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from autotune.backends.triton.binaries import folder
from autotune.base.errors import BadInput
from autotune.cli import main
from tests.conftest import ROOT

HERE = Path(__file__).parent


class Workflow:
    """`model.py`, tuned and recorded at one length, and then precompiled."""

    def __init__(self, root, **variables):
        self.root, self.out = root, root / "out"
        self.python(HERE / "model.py", 100, AUTOTUNE_RECORD=str(root / "calls"))
        self.printed = self.python("-m", "autotune", "precompile", "calls", "-o", self.out, **variables).stdout

    def python(self, *arguments, status=0, **variables):
        path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
        environment = {**os.environ, "PYTHONPATH": path, "AUTOTUNE_CACHE_DIR": str(self.root / "cache"), **variables}
        command = [sys.executable, "-B", *map(str, arguments)]
        done = subprocess.run(command, cwd=self.root, env=environment, capture_output=True, text=True, timeout=300)
        assert done.returncode == status, done.stderr
        return done

    def serve(self, out, *lengths, **variables):
        """What the model printed, and the warnings about binaries."""
        serving = {"AUTOTUNE_MODE": "cached", "AUTOTUNE_BINARIES": str(out), "TRITON_CACHE_DIR": f"{out}-triton"}
        done = self.python(HERE / "model.py", *lengths, **serving, **variables)
        return json.loads(done.stdout), [line for line in done.stderr.splitlines() if "AUTOTUNE_BINARIES" in line]


@pytest.fixture(scope="module")
def workflow(tmp_path_factory):
    return Workflow(tmp_path_factory.mktemp("precompile"))


@pytest.mark.standin
def test_a_moved_read_only_folder_serves_every_length_with_no_compiler(workflow, tmp_path):
    assert "Wrote 7 binaries of 2 kernels" in workflow.printed
    shutil.copytree(workflow.out, moved := tmp_path / "moved")
    for path in (files := [moved, *moved.rglob("*")]):
        path.chmod(0o555)
    served, warnings = workflow.serve(moved, 1, 7, 100, 112, 5000)
    assert (served["compiled"], served["block"], warnings) == ([], 128, [])
    assert list(tmp_path.iterdir()) == [moved] and [moved, *moved.rglob("*")] == files


@pytest.mark.standin
def test_what_is_missing_or_damaged_is_compiled_with_one_warning_each(workflow, tmp_path):
    shutil.copytree(workflow.out, out := tmp_path / "out")
    for item in folder.Binaries(out).items.values():
        for name, stored in item.files.items():
            if name == "left_alone.cubin" or name.startswith("cuda_utils"):
                (out / "files" / stored).write_bytes(b"cut short")
    served, (helper, unaligned, damaged) = workflow.serve(out, -100, -112)
    kernels = [name for name in served["compiled"] if name != "__triton_launcher"]
    assert kernels == ["cuda_utils", "add_one", "left_alone", "add_one"]
    assert "cuda_utils" in helper and ".so is damaged" in helper
    assert unaligned.startswith("add_one ") and "x is an unaligned *fp32, not a *fp32 aligned to 16 bytes" in unaligned
    assert damaged.startswith("left_alone ") and ".cubin is damaged" in damaged


@pytest.mark.standin
def test_the_sample_of_format_1_is_read_and_is_from_another_compiler(workflow, tmp_path):
    shutil.copytree(HERE / "format-1", out := tmp_path / "out")
    (item,) = (binaries := folder.Binaries(out)).items.values()
    assert json.loads(Path(binaries.paths(item)["add_one.json"]).read_text())["name"] == item.kernel == "add_one"
    served, (helper, other_compiler, absent) = workflow.serve(out, 100)
    assert {"cuda_utils", "add_one", "left_alone"} <= set(served["compiled"])
    assert "has none for this Triton and this Python" in helper
    assert "the compiler is triton 3." in other_compiler and "not triton 3.6.0+0" in other_compiler
    assert absent.startswith("left_alone ") and "has no binary of it" in absent


@pytest.mark.standin
def test_past_the_limit_nothing_is_built(workflow, tmp_path):
    program = (
        "import sys, autotune.cli as cli, autotune.precompile.command as c; c.MOST_BINARIES = 4; sys.exit(cli.main())"
    )
    done = workflow.python("-c", program, "precompile", "calls", "-o", tmp_path / "out", status=2)
    assert (
        "add_one has 2 configs" in done.stderr and "--max-configs" in done.stderr and "do_not_specialize" in done.stderr
    )
    assert not done.stdout and not (tmp_path / "out").exists()


def test_bad_input_is_named(tmp_path, capsys, monkeypatch):
    def error(calls, out):
        assert main(["precompile", str(calls), "-o", str(out)]) == 2
        return capsys.readouterr().err

    interpreted = HERE.parent / "recording" / "format-1"
    (tmp_path / "mine.txt").touch()
    assert "holds no recording" in error(tmp_path, tmp_path / "out")
    assert "holds other files, such as mine.txt" in error(interpreted, tmp_path)
    assert "is a file" in error(interpreted, tmp_path / "mine.txt")
    assert "has no kernel that Triton compiled for a GPU" in error(interpreted, tmp_path / "out")
    monkeypatch.setenv("AUTOTUNE_CONFIGS", str(tmp_path / "typo.csv"))
    assert "typo.csv, which AUTOTUNE_CONFIGS names" in error(interpreted, tmp_path / "out")


@pytest.mark.parametrize(
    ("index", "problem"),
    [
        (None, "has no binaries.json"),
        ('{"format": 1, "items": [', "is damaged"),
        ('{"format": 1, "items": [{"key": "A", "files": {"a.so": "../a.so"}}]}', "is damaged"),
        ('{"format": 2}', "has format 2, and this release reads format 1"),
    ],
)
def test_an_index_that_cannot_be_used_is_named(tmp_path, index, problem):
    if index:
        (tmp_path / "binaries.json").write_text(index)
    with pytest.raises(BadInput, match=problem):
        folder.Binaries(tmp_path)


def test_writing_again_leaves_only_the_new_files(tmp_path):
    for content in "old", "new":
        (source := tmp_path / "k.ptx").write_text(content)
        folder.write(tmp_path / "out", [folder.Item(key, {"k.ptx": str(source)}) for key in "AB"])
    assert [path.read_text() for path in (tmp_path / "out" / "files").iterdir()] == ["new"]


def test_naming_a_folder_imports_neither_torch_nor_triton(python):
    source = "import sys, autotune; print({'torch', 'triton'} & sys.modules.keys())"
    assert python(source, AUTOTUNE_BINARIES="anywhere") == "set()"

"""The rules of the source tree that import-linter does not hold."""

import re

from tests.conftest import ROOT

FOLDERS = {"autotune": "autotune", "kernels": "autotune_kernels", "profiler": "profiler"}
MODULES = [path.relative_to(ROOT) for folder in FOLDERS for path in (ROOT / folder).rglob("*.py")]


def test_the_wheel_has_every_package():
    listed = re.search(r"^packages = \[(.*?)\]", (ROOT / "pyproject.toml").read_text(), re.DOTALL | re.MULTILINE)[1]
    present = {".".join([FOLDERS[path.parts[0]], *path.parts[1:-1]]) for path in MODULES}
    assert set(re.findall(r'"(.*?)"', listed)) == present


def test_the_root_has_at_most_six_modules():
    assert 0 < len([path for path in MODULES if path.parent.name == "autotune"]) <= 6


def test_the_architecture_names_only_files_that_exist():
    named = re.findall(r"`([\w/]+(?:\.py|/))`", (ROOT / "docs" / "architecture.md").read_text())
    missing = [name for name in named if not (ROOT / name).exists() and not (ROOT / "autotune" / name).exists()]
    assert named and missing == []

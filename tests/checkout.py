"""`python -m tests.checkout ARGS` runs `python ARGS` as if this checkout were installed, and installs nothing."""

import os
import re
import sys

from tests.native import ROOT


def search_path():
    """A PYTHONPATH that has the packages under their installed names, and the entry points."""
    folder = ROOT / "build" / "uninstalled"
    metadata = folder / "jit_autotune-0.dist-info"
    metadata.mkdir(parents=True, exist_ok=True)
    if not (folder / "autotune_kernels").is_symlink():
        (folder / "autotune_kernels").symlink_to("../../kernels")
    # Python 3.10 has no TOML parser, and these tables differ from entry_points.txt only by their quotes.
    groups = re.findall(r"^\[project\.entry-points\.(.*\n(?:.+\n)+)", (ROOT / "pyproject.toml").read_text(), re.M)
    (metadata / "entry_points.txt").write_text("".join(f"[{group}" for group in groups).replace('"', ""))
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: jit-autotune\nVersion: 0\n")
    return os.pathsep.join(filter(None, [str(ROOT), str(folder), os.environ.get("PYTHONPATH")]))


def become_python(**variables):
    """Replace this process with a Python that gets its arguments."""
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], {**os.environ, **variables})


if __name__ == "__main__":
    become_python(PYTHONPATH=search_path())

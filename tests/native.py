"""Builds the stand-in's libcuda.so.1, alone or with the emulation's sources. Imports neither torch nor Triton."""

import hashlib
import importlib.util
import os
import subprocess
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
_STANDIN = ROOT / "tests" / "standin"


def package_folder(name):
    return Path(importlib.util.find_spec(name).submodule_search_locations[0])


def build_driver(name, more_sources=(), more_headers=()):
    """The path of the library, which is built once for each version of its sources."""
    folders = [_STANDIN, *more_sources]
    files = sorted(file for folder in folders for file in folder.glob("*.[ch]"))
    version = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]
    library = ROOT / "build" / f"{name}-{version}" / "libcuda.so.1"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        headers = [*folders, *more_headers, package_folder("triton") / "backends" / "nvidia" / "include"]
        flags = ["-O2", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", *(f"-I{folder}" for folder in headers)]
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:
            draft = Path(folder, library.name)
            sources = [file for file in files if file.suffix == ".c"]
            subprocess.run([os.environ.get("CC", "cc"), *flags, *sources, "-o", draft], check=True)
            draft.replace(library)
    return library

"""Gathers from Triton's cache what a serving process will ask it for: binaries, notes and C helpers."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import triton
from triton import knobs

from autotune.backends.triton.binaries.caches import CacheInFront, key_of_file
from autotune.backends.triton.binaries.facts import facts_of
from autotune.backends.triton.binaries.folder import Item
from autotune.backends.triton.fast_launch import VERSION
from autotune.backends.triton.stages import NEEDS_FILE

# By target: Triton's name for the backend, and the classes that build its helper and its launchers.
_BUILDERS = {"cuda": ("nvidia", "CudaUtils", "CudaLauncher"), "hip": ("amd", "HIPUtils", "HIPLauncher")}
_noted: dict[str, Item] = {}


class NotingCache(CacheInFront):
    """Notes the files that belong to no binary."""

    def get_file(self, filename: str) -> str | None:
        return self._note(filename, super().get_file(filename))

    def put(self, data: Any, filename: str, binary: bool = True) -> str:
        self._note(filename, path := super().put(data, filename, binary))
        return path

    def _note(self, filename: str, path: str | None) -> str | None:
        if path and (filename == NEEDS_FILE or filename.endswith(".so")):
            key = key_of_file(self.key, filename)
            _noted[key] = Item(key, {filename: path})
        return path


def items(kernels: Sequence[Any]) -> list[Item]:
    """The files of these compiled kernels, and all that were noted."""
    found = dict(_noted)
    for kernel in kernels:
        key, facts = CacheInFront.key_for(kernel.hash), facts_of(kernel.src, kernel.metadata._asdict())
        found[key] = Item(key, kernel.metadata_group, kernel.src.name, facts)
    return list(found.values())


def build_helpers(target: str, kernels: Sequence[Any], pool: Any) -> None:
    """Have Triton build its C modules: one for the driver and, in 3.6, a launcher for each list of argument types."""
    if not (3, 6) <= VERSION <= (3, 9) or target not in _BUILDERS:
        raise LookupError(f"how Triton {triton.__version__} builds them for {target} is not known")
    backend, utils, launcher = _BUILDERS[target]
    module = sys.modules[triton.backends.backends[backend].driver.__module__]
    by_types = {repr([each.src.signature, getattr(each.metadata, "tensordesc_meta", None)]): each for each in kernels}
    with _libcuda_to_link_with(module) if target == "cuda" else contextlib.nullcontext():
        builds = [pool.submit(_build, getattr(module, utils))]
        if VERSION == (3, 6):
            builds += [pool.submit(_build, getattr(module, launcher), k.src, k.metadata) for k in by_types.values()]
        for build in builds:
            build.result()


def _build(builder: Any, *arguments: Any) -> None:
    with contextlib.suppress(ImportError):  # Triton has stored the module, and cannot load it without a driver.
        builder(*arguments)


@contextlib.contextmanager
def _libcuda_to_link_with(module: Any) -> Iterator[None]:
    """A library with the names of the driver's functions. A linker may drop one that has none of those it needs."""
    header = (Path(module.__file__).parent / "include" / "cuda.h").read_text(errors="replace")
    source = "".join(f"void {name}(void) {{}}\n" for name in sorted(set(re.findall(r"\bcu[A-Z]\w+", header))))
    if (compiler := os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")) is None:
        raise LookupError("there is no C compiler; install gcc, or set CC")
    with tempfile.TemporaryDirectory() as folder, knobs.nvidia.scope():
        flags = "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", f"{folder}/libcuda.so.1"
        subprocess.run([compiler, "-x", "c", "-", *flags], input=source, text=True, check=True)
        knobs.nvidia.libcuda_path = folder
        yield

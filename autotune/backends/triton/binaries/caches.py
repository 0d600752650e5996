"""The base of our cache managers for Triton, and the keys under which a folder of binaries holds Triton's files."""

import base64
import functools
from pathlib import Path
from typing import Any

import triton
from triton import knobs
from triton.runtime.cache import CacheManager, FileCacheManager

from autotune.core.fingerprint import digest


class CacheInFront(CacheManager):  # type: ignore[misc]
    """Passes everything on to the manager that Triton had. That one is made late, since it creates a folder."""

    _usual: Any

    def __init__(self, key: str, **flags: bool) -> None:
        self.key, self._flags = key, flags

    @classmethod
    def install(cls) -> None:
        cls._usual = knobs.cache.manager_class or FileCacheManager
        knobs.cache.manager_class = cls

    @staticmethod
    def key_for(hash: str) -> str:
        """The `key` that Triton gives the manager of a kernel with this hash."""
        return base64.b32encode(bytes.fromhex(hash)).decode().rstrip("=")

    def get_file(self, filename: str) -> str | None:
        return self._behind.get_file(filename)  # type: ignore[no-any-return]

    def get_group(self, filename: str) -> dict[str, str] | None:
        return self._behind.get_group(filename)  # type: ignore[no-any-return]

    def put(self, data: Any, filename: str, binary: bool = True) -> str:
        return self._behind.put(data, filename, binary)  # type: ignore[no-any-return]

    def put_group(self, filename: str, group: dict[str, str]) -> Any:
        return self._behind.put_group(filename, group)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._behind, name)

    @functools.cached_property
    def _behind(self) -> Any:
        return self._usual(self.key, **self._flags)


def is_drivers_helper(filename: str) -> bool:
    return filename.startswith(("cuda_utils.", "hip_utils."))


def key_of_file(key: str, filename: str) -> str:
    """From Triton 3.8, its key for `cuda_utils` covers the folder that libcuda is in, which differs between hosts."""
    source = Path(triton.__file__).parent / "backends" / "nvidia" / "driver.c"
    if filename.startswith("cuda_utils.") and source.exists():
        return f"cuda_utils-{triton.__version__}-{digest(source.read_bytes().hex())}"
    return key

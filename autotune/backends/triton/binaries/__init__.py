"""The folder of binaries that `autotune precompile` writes, and `AUTOTUNE_BINARIES` names."""

import functools
from types import ModuleType

from autotune.base import settings
from autotune.base.import_hooks import when_imported


def serve_if_named() -> None:
    """Give Triton the folder, now or as it is imported: its driver builds a C helper at its first use."""
    if settings.binaries():
        _serve()


@functools.cache
def _serve() -> None:
    def install(triton: ModuleType) -> None:
        from autotune.backends.triton.binaries import serving

        serving.install()

    when_imported("triton", install)

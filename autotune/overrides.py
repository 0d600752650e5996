"""`override`: the user's configs for a kernel in somebody else's module."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from autotune.base.errors import require_known
from autotune.base.import_hooks import when_imported
from autotune.core.results import Report
from autotune.core.space import Space
from autotune.decorator import decorator_for, require_own_profiler


class Override:
    """The user's configs for one kernel. They last until `undo()` or the end of the `with` block."""

    def __init__(self, target: str, configs: Space | Iterable[Any], **options: Any) -> None:
        module, _, self._name = target.partition(":") if isinstance(target, str) else ("", "", "")
        if not all(part.isidentifier() for part in (*module.split("."), *self._name.split("."))):
            raise ValueError(f'override takes the name of a kernel, as in "package.module:kernel"; got {target!r}')
        self._target, self._wanted = target, decorator_for(configs, **options)
        self._kernel: Any = None
        if not self._wanted.configs:
            raise ValueError(f"configs is empty; give {target} at least one")
        if self._wanted.factory or self._wanted.options.prune_configs_by:
            raise TypeError("override takes neither factory nor prune_configs_by; filter configs with Space.where")
        self._undoing = contextlib.ExitStack()
        self._undoing.callback(when_imported(module, self._apply))

    @property
    def report(self) -> Report | None:
        """The report for the signature most recently tuned or loaded. None before the first launch."""
        return self._kernel.report if self._kernel else None

    def undo(self) -> None:
        """Give the kernel its own configs back."""
        self._undoing.close()

    def __enter__(self) -> Override:
        return self

    def __exit__(self, *error: object) -> None:
        self.undo()

    def _apply(self, module: ModuleType) -> None:
        found: Any = module
        for part in self._name.split("."):
            if not hasattr(found, part):
                require_known([part], dir(found), "override", f"a name in {module.__name__}")
            found = getattr(found, part)
        require_own_profiler()
        from autotune.frontend.triton.overriding import redirect

        try:
            self._kernel, undo = redirect(found, self._wanted.configs, self._wanted.options)
        except TypeError as error:
            raise TypeError(f"{self._target} cannot be overridden: {error}") from None
        self._undoing.callback(undo)


def override(target: str, configs: Space | Iterable[Any], **options: Any) -> Override:
    """Tune the Triton kernel "module:kernel" over these configs, before or after its module is imported.

    The config that each call brings is the baseline: others must give its outputs, and be at least 3% faster.
    `options` are those of `autotune`. A winner serves only the sizes that it was checked at, unless `buckets` is given.
    """
    return Override(target, configs, **options)

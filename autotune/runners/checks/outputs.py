"""Find a kernel's outputs, and keep old answers out of them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from autotune.core.faults import ConfigFailed
from autotune.runners.launcher import LoadedConfig, TrialLauncher
from profiler.closeness import is_numeric
from profiler.poison import Poison, can_spoil, spoil, spoiled
from profiler.tensors import arrays_in, as_tensor, memory_of, shares_memory


class Outputs:
    def __init__(self, launcher: TrialLauncher, named: Sequence[str] | None) -> None:
        self._launcher, self._named = launcher, named
        self._written: set[str] = set()
        self.poison = Poison(launcher.offloader)

    def observe(self, loaded: LoadedConfig, result: Any) -> None:
        """Learn from an entrant's first run. This may launch it again."""
        self._written.update(loaded.written)
        if not (self._named or self._written or loaded.compiled.writes is not None or holds_numbers(result)):
            self._written.update(self._discover(loaded))

    def names(self, loaded: LoadedConfig) -> list[str]:
        """The arguments named in `outputs`, or else those that some config writes, in the parameters' order."""
        if self._named:
            return list(self._named)
        views: dict[object, str] = {}  # One tensor passed twice, as in add(x, y, out=x), is one output.
        for name, value in loaded.call.named.items():
            if name in self._written:
                views[tuple((view.data_ptr(), view.shape, view.stride()) for view in memory_of(value))] = name
        return list(views.values())

    def behind(self, loaded: LoadedConfig, result: Any) -> list[str]:
        """The arguments that a result is a view of, as when a function ends in `return out`."""
        return [name for name, memory in loaded.saved.items() if shares_memory(memory, result)]

    def tensors(self, loaded: LoadedConfig, names: Sequence[str]) -> dict[str, torch.Tensor]:
        """The memory of these arguments, by label."""
        labelled: dict[str, torch.Tensor] = {}
        for name in names:
            memory = loaded.saved.get(name) or memory_of(loaded.call.named[name])
            labelled |= {f"{name}[{i}]" if len(memory) > 1 else name: view for i, view in enumerate(memory)}
        return labelled

    def results(self, loaded: LoadedConfig, names: Sequence[str], result: Any) -> dict[str, torch.Tensor]:
        """Those arguments, and whatever in `result` is not a view of one."""
        fresh = {
            f"the result{path}": torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
            for path, leaf in _numbers(result, "")
            if (tensor := as_tensor(leaf)).numel() and not self.behind(loaded, leaf)
        }
        arguments: dict[str, torch.Tensor] = self._launcher.offloader.beside_copies(self.tensors(loaded, names))
        return arguments | fresh

    def learn_poison(self, loaded: LoadedConfig, names: Sequence[str]) -> None:
        """Let an entrant that is taken to be right show which elements of these arguments it only stores to."""
        reads = loaded.compiled.reads or ()
        targets = self.tensors(loaded, [name for name in names if name in loaded.saved and name not in reads])

        def rerun(prepare: Callable[[], object]) -> dict[str, torch.Tensor]:
            result = self._launcher.run(loaded, prepare)
            return self.results(loaded, names, None if self._named else result)

        if self.poison.wants(targets):
            self.poison.learn(targets, rerun)

    def _discover(self, loaded: LoadedConfig) -> Iterator[str]:
        """A run that changed nothing may have stored the answer over itself. Spoil each argument, and see.

        Not integers, which may be indices or lengths.
        """
        for name in loaded.saved:
            for tensor in self.tensors(loaded, [name]).values():
                if tensor.is_floating_point() and can_spoil(tensor):
                    with contextlib.suppress(ConfigFailed):
                        self._launcher.run(loaded, lambda tensor=tensor: spoil(tensor))  # type: ignore[misc]
                        if not spoiled(self._launcher.offloader.beside_copies(tensor)).all():
                            yield name
        self._launcher.reset(loaded)


def holds_numbers(value: Any) -> bool:
    return next(_numbers(value, ""), None) is not None


def holds_arrays(value: Any) -> bool:
    return next(arrays_in(value), None) is not None


def _numbers(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if is_numeric(value):
        yield path, value
    elif isinstance(value, (tuple, list, Mapping)):
        for label, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _numbers(item, f"{path}[{label!r}]")

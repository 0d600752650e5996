"""A kernel's outputs: which arguments they are, and how they are poisoned."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from autotune.core.faults import ConfigFailed
from autotune.runners.launcher import LoadedConfig, TrialLauncher
from profiler.closeness import is_numeric
from profiler.poison import Poisoner, can_poison, is_poisoned, poison
from profiler.tensors import as_tensor, memory_of, shares_memory


class Outputs:
    def __init__(self, launcher: TrialLauncher, named: Sequence[str] | None) -> None:
        self._launcher, self._named = launcher, named
        self.written: set[str] = set()
        self.poisoner = Poisoner(launcher.offloader)

    def observe(self, loaded: LoadedConfig, result: Any) -> None:
        """Record which arguments a config's first run wrote. This may launch the config again."""
        self.written.update(loaded.written)
        is_unknown = not (self._named or self.written or loaded.compiled.writes is not None or holds_numbers(result))
        if is_unknown and loaded.is_contained and not loaded.compiled.is_function:  # A function's writes were seen.
            self.written.update(self._discover(loaded))

    def names(self, loaded: LoadedConfig) -> list[str]:
        """The arguments named in `outputs`, or else the arguments that some config writes, in parameter order."""
        if self._named:
            return list(self._named)
        views: dict[object, str] = {}  # One tensor passed twice, as in add(x, y, out=x), is one output.
        for name, value in loaded.call.named.items():
            if name in self.written:
                views[tuple((view.data_ptr(), view.shape, view.stride()) for view in memory_of(value))] = name
        return list(views.values())

    def aliased_arguments(self, loaded: LoadedConfig, result: Any) -> list[str]:
        """The arguments that a result is a view of, as when a function ends in `return out`."""
        return [name for name in loaded.saved if shares_memory(loaded.call.named[name], result)]

    def tensors(self, loaded: LoadedConfig, names: Sequence[str]) -> dict[str, torch.Tensor]:
        """The memory of these arguments, by label."""
        labelled: dict[str, torch.Tensor] = {}
        for name in names:
            memory = loaded.memory([name])
            labelled |= {f"{name}[{i}]" if len(memory) > 1 else name: view for i, view in enumerate(memory)}
        return labelled

    def results(self, loaded: LoadedConfig, names: Sequence[str], result: Any) -> dict[str, torch.Tensor]:
        """The tensors to compare, by label: the named arguments, and the parts of `result` that alias no argument."""
        fresh = {
            f"the result{path}": torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
            for path, leaf in _numbers(result, "")
            if (tensor := as_tensor(leaf)).numel() and not self.aliased_arguments(loaded, leaf)
        }
        arguments: dict[str, torch.Tensor] = self._launcher.offloader.beside_copies(self.tensors(loaded, names))
        return arguments | fresh

    def learn_poison(self, loaded: LoadedConfig, names: Sequence[str]) -> None:
        """Learn which elements of the named arguments may be poisoned, from a config that is taken to be correct."""
        reads, launcher = loaded.compiled.reads, self._launcher
        # The poison is not read, or all its effects are undone. A kernel could turn NaN into an index, and crash.
        is_safe = reads is not None or (loaded.is_contained and not loaded.launches_kernels)
        if not is_safe and launcher.has_hidden_state(loaded):
            return
        unread = [name for name in names if name in loaded.saved and name not in (reads or ())]

        def rerun(prepare: Callable[[], object]) -> dict[str, torch.Tensor]:
            result = launcher.run(loaded, prepare)
            return self.results(loaded, names, None if self._named else result)

        if self.poisoner.wants(self.tensors(loaded, unread)):
            launcher.reset(loaded)  # A hook may have resized the outputs.
            self.poisoner.learn(self.tensors(loaded, unread), rerun, only_stale=not is_safe)

    def updated(self, loaded: LoadedConfig) -> set[str]:
        """The outputs that the kernel is known to update in place, from the values that the caller gave."""
        by_ir = self.written.intersection(loaded.compiled.reads or ())
        return self.poisoner.read | (set() if self._launcher.resets_arguments(loaded) else by_ir)

    def _discover(self, loaded: LoadedConfig) -> Iterator[str]:
        """The arguments that a config writes, found by poisoning each argument in turn.

        A run that changed nothing may have stored the values that were already there. Integer arguments are skipped,
        since they may be indices or lengths.
        """
        self._launcher.reset(loaded)
        for name in loaded.saved:
            for tensor in self.tensors(loaded, [name]).values():
                if tensor.is_floating_point() and can_poison(tensor):
                    with contextlib.suppress(ConfigFailed):
                        self._launcher.run(loaded, lambda tensor=tensor: poison(tensor))  # type: ignore[misc]
                        if not is_poisoned(self._launcher.offloader.beside_copies(tensor)).all():
                            yield name
        self._launcher.reset(loaded)


def holds_numbers(value: Any) -> bool:
    return next(_numbers(value, ""), None) is not None


def _numbers(value: Any, path: str, inside: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    if is_numeric(value):
        yield path, value
    elif isinstance(value, (tuple, list, Mapping)) and id(value) not in inside:
        for label, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _numbers(item, f"{path}[{label!r}]", (*inside, id(value)))

"""Find a kernel's outputs, and keep old answers out of them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from autotune.core.faults import ConfigFailed
from autotune.runners.launcher import Entrant, Workbench
from profiler.closeness import is_numeric
from profiler.poison import Poison, can_spoil, spoil, spoiled
from profiler.tensors import arrays_in, as_tensor, memory_of, shares_memory


class Outputs:
    def __init__(self, bench: Workbench, named: Sequence[str] | None) -> None:
        self._bench, self._named = bench, named
        self._written: set[str] = set()
        self.poison = Poison()

    def observe(self, entrant: Entrant, result: Any) -> None:
        """Learn from an entrant's first run. This may launch it again."""
        self._written.update(entrant.written)
        if not (self._named or self._written or entrant.candidate.writes is not None or holds_numbers(result)):
            self._written.update(self._discover(entrant))

    def names(self, entrant: Entrant) -> list[str]:
        """The arguments named in `outputs`, or else those that some config writes, in the parameters' order."""
        if self._named:
            return list(self._named)
        views: dict[object, str] = {}  # One tensor passed twice, as in add(x, y, out=x), is one output.
        for name, value in entrant.call.named.items():
            if name in self._written:
                views[tuple((view.data_ptr(), view.shape, view.stride()) for view in memory_of(value))] = name
        return list(views.values())

    def behind(self, entrant: Entrant, result: Any) -> list[str]:
        """The arguments that a result is a view of, as when a function ends in `return out`."""
        return [name for name, memory in entrant.saved.items() if shares_memory(memory, result)]

    def tensors(self, entrant: Entrant, names: Sequence[str]) -> dict[str, torch.Tensor]:
        """The memory of these arguments, by label. What had no room for one copy has none for more."""
        labelled: dict[str, torch.Tensor] = {}
        for name in names:
            memory = entrant.saved.get(name) or memory_of(entrant.call.named[name])
            if not (name in entrant.saved and self._bench.snapshot.on_host(memory)):
                labelled |= {f"{name}[{i}]" if len(memory) > 1 else name: view for i, view in enumerate(memory)}
        return labelled

    def results(self, entrant: Entrant, names: Sequence[str], result: Any) -> dict[str, torch.Tensor]:
        """Those arguments, and whatever in `result` is not a view of one."""
        fresh = {
            f"the result{path}": torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
            for path, leaf in _numbers(result, "")
            if (tensor := as_tensor(leaf)).numel() and not self.behind(entrant, leaf)
        }
        return self.tensors(entrant, names) | fresh

    def learn_poison(self, entrant: Entrant, names: Sequence[str]) -> None:
        """Let an entrant that is taken to be right show which elements of these arguments it only stores to."""
        reads = entrant.candidate.reads or ()
        targets = self.tensors(entrant, [name for name in names if name in entrant.saved and name not in reads])

        def rerun(prepare: Callable[[], object]) -> dict[str, torch.Tensor]:
            result = self._bench.run(entrant, prepare)
            return self.results(entrant, names, None if self._named else result)

        if self.poison.wants(targets):
            # Without room for it there is no poison, and a check that then cannot fail says so.
            with contextlib.suppress(torch.OutOfMemoryError):
                self.poison.learn(targets, rerun)

    def _discover(self, entrant: Entrant) -> Iterator[str]:
        """A run that changed nothing may have stored the answer over itself. Spoil each argument, and see.

        Not integers, which may be indices or lengths.
        """
        for name in entrant.saved:
            for tensor in self.tensors(entrant, [name]).values():
                if tensor.is_floating_point() and can_spoil(tensor):
                    with contextlib.suppress(ConfigFailed):
                        self._bench.run(entrant, lambda tensor=tensor: spoil(tensor))  # type: ignore[misc]
                        if not spoiled(tensor).all():
                            yield name
        self._bench.reset(entrant)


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

"""Snapshots of the state that a trial may change: memory, tensors' attributes, and random number generators."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.nn.utils import parametrize

from profiler.offload import Offloader
from profiler.saved import Attributes, Bindings, Buffer, RandomState, Region, Saved, place_of
from profiler.tensors import MOST_OBJECTS, arrays_in, memory_of, objects_in, overlap, same_bits, span

_EAGER_COPY_BYTES = 32 << 20


class Snapshot:
    """The state that trials are restored to. `save` adds memory, which must still be unchanged at that time."""

    def __init__(self, arguments: Iterable[Any] = ()) -> None:
        self.offloader = Offloader()
        self._saved: dict[Hashable, Saved] = {}
        self._in_case: set[Saved] = set()
        self.objects = objects_in(list(arguments))  # All that the arguments refer to.
        self._generators: dict[torch.Generator, torch.Tensor] = {}
        self._save_generators([torch.default_generator, *self.objects])
        self._gpu_rng: dict[torch.device, torch.Tensor] = {}
        if torch.cuda.is_initialized():
            self._save_rng(torch.device("cuda", torch.cuda.current_device()))

    def save(self, value: Any, *, in_case: bool = False) -> None:
        """Save the arrays in a value. What is saved `in_case` is kept only if it changes; see `keeping_changes`."""
        self.save_attributes(value, in_case=in_case)
        for tensor in memory_of(value):
            self._save_range(tensor.untyped_storage(), *span(tensor), in_case)
            self._save_rng(tensor.device)

    def save_attributes(self, value: Any, *, in_case: bool = False) -> None:
        """Save each tensor's storage, shape, `grad` and version counter, but not its data."""
        tensors = [array for array in arrays_in(value) if isinstance(array, torch.Tensor)]
        for tensor in (*tensors, *(view._base for view in tensors if view._base is not None)):  # Views may not last.
            self._add((Attributes, id(tensor)), functools.partial(Attributes, tensor), in_case)

    def save_small(self, values: Iterable[Any]) -> None:
        """Save values that will probably only be read, as far as 32 MiB go. NumPy arrays are always saved."""
        self.save_attributes(values := list(values))
        self.save(_small(arrays_in(values), np.ndarray))

    def changed(self, value: Any) -> bool:
        """Whether any element of a saved value differs from what was saved."""
        pairs = ((tensor, self.original(tensor)) for tensor in memory_of(value))
        return any(saved is None or not same_bits(tensor, saved) for tensor, saved in pairs)

    def changed_outside(self, value: Any) -> set[Region]:
        """The saved ranges that have changed, other than those of the tensors in `value`."""
        own = {self._find(place_of(tensor.untyped_storage(), *span(tensor))) for tensor in memory_of(value)}
        return {region for region in self.regions if region not in own and region.changed()}

    def original(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """The saved values of a tensor from `memory_of`, or None if it was not saved, or has been resized since."""
        region = self._find(place_of(tensor.untyped_storage(), *span(tensor)))
        if not isinstance(region, Region):
            return None
        return region.saved.view(tensor.dtype).as_strided(tensor.shape, tensor.stride())

    @property
    def regions(self) -> list[Region]:
        """The saved ranges of memory, oldest first."""
        kept = (item for item in self._saved.values() if item not in self._in_case and item.key is not None)
        return [item for item in kept if isinstance(item, Region)]

    def restorer(self, value: Any, *, arguments: Any) -> Callable[[], None]:
        """A function that restores `value`, and the memory saved outside `arguments`, without waiting for a device."""
        wanted, known = {place_of(t.untyped_storage(), *span(t)) for t in memory_of(value)}, memory_of(arguments)
        views = [(region, region.live()) for region in reversed(self.regions)]
        views = [(r, live) for r, live in views if r.key in wanted or not any(overlap(live, t) for t in known)]
        # State that a first call creates is left in place, so that its creation is not timed.
        replaced = [item for item in self._saved.values() if isinstance(item, Bindings) and item.is_replaced]

        def restore() -> None:
            for bindings in replaced:
                bindings.restore()
            for region, live in views:
                region.restore(live)

        return restore

    def restore(self, *, is_last: bool = False) -> None:
        # Newest first, so that the oldest copy of overlapping memory prevails. Unchanged memory is left
        # alone, because it may be mapped read-only.
        items = list(self._saved.values())
        for item in reversed(items):
            if item.key is not None and (is_last or not isinstance(item, RandomState)) and item.changed():
                item.restore()
        self._saved = {}
        for item in items:  # A resized storage has a new address, and a freed one needs no copy.
            if (key := item.key) is not None:
                self._saved.setdefault(key, item)
        for generator, state in self._generators.items():
            generator.set_state(state)
        for device, state in self._gpu_rng.items():
            torch.cuda.set_rng_state(state, device)

    def close(self) -> None:
        """Restore the state for the last time, even through a Ctrl-C, and free the copies."""
        try:
            self.restore(is_last=True)
        except KeyboardInterrupt:
            self.restore(is_last=True)
            raise
        finally:
            self._saved.clear()
            self._in_case.clear()
            self.objects.clear()

    @contextlib.contextmanager
    def keeping_changes(self) -> Iterator[None]:
        """Drop what the `with` block saves `in_case` and does not change. It may be large, or be another thread's."""
        try:
            yield
        except BaseException:
            with contextlib.suppress(RuntimeError):  # A lost device must not hide the error that explains the loss.
                self._keep_changes()
            raise
        self._keep_changes()

    def save_margins_in_case(self, value: Any, margin_bytes: int) -> None:
        """Save the storage within `margin_bytes` of each view in `value`."""
        for tensor in memory_of(value):
            (start, stop), storage = span(tensor), tensor.untyped_storage()
            self._save_range(storage, max(0, start - margin_bytes), start, in_case=True)
            self._save_range(storage, stop, min(storage.nbytes(), stop + margin_bytes), in_case=True)

    def save_objects(self, is_trials: Callable[[Any], bool]) -> None:
        """Save what the arguments refer to, such as a module's buffers, which may change with no torch operation."""
        self.save_attributes(arrays := list(filter(Region.takes, self.objects)), in_case=True)
        self.save(_small(arrays, np.ndarray), in_case=True)
        for each in self.objects:
            if Bindings.takes(each):
                self._add((Bindings, id(each)), functools.partial(Bindings, each, is_trials), in_case=True)
        self._save_each(Buffer, self.objects)
        self._save_each(RandomState, self.objects)

    def save_outer(
        self, values: list[Any], variables: Iterable[Any], is_trials: Callable[[Any], bool], *, with_tensors: bool
    ) -> None:
        """Save which tensors are where, among values that a function names and variables that it assigns.

        Small NumPy arrays are saved too, since no write to one can be seen beforehand.
        `with_tensors` does the same for small tensors.
        """
        # Within `parametrize.cached()`, the real launch would reuse a trial's weights, which have no gradient.
        objects = objects_in([parametrize._cache, *values])
        self._save_generators(objects)
        self._save_each(RandomState, objects)
        self.save_attributes([each for each in objects if isinstance(each, torch.Tensor)], in_case=True)
        unseen = (np.ndarray, torch.Tensor) if with_tensors else np.ndarray
        self.save(_small(each for each in objects if isinstance(each, unseen)), in_case=True)
        for each in (*variables, *filter(Bindings.takes, objects)):
            # A longer list or dict is data, such as a vocabulary, and would be slow to compare.
            if not isinstance(each, (dict, list)) or len(each) <= MOST_OBJECTS:
                save = functools.partial(Bindings, each, is_trials, is_shared=True)
                self._add((Bindings, id(each)), save, in_case=True)

    def _save_each(self, kind: Any, values: Iterable[Any]) -> None:
        for each in filter(kind.takes, values):
            self._add((kind, id(each)), functools.partial(kind, each), in_case=True)

    def _keep_changes(self) -> None:
        unchanged = {item for item in self._in_case if item.key is None or not item.changed()}
        self._saved = {key: item for key, item in self._saved.items() if item not in unchanged}
        self._in_case.clear()

    def _save_range(self, storage: torch.UntypedStorage, start: int, stop: int, in_case: bool) -> None:
        if start < stop:
            self._add(place_of(storage, start, stop), lambda: Region(storage, start, stop, self.offloader), in_case)

    def _add(self, key: Hashable, save: Callable[[], Saved], in_case: bool) -> None:
        if (item := self._find(key)) is None:
            if key in self._saved:  # Something else had this address.
                self._saved[object()] = self._saved.pop(key)
            self._saved[key] = item = save()
            self._in_case.add(item)
        if not in_case:
            self._in_case.discard(item)

    def _find(self, key: Hashable) -> Saved | None:
        return item if (item := self._saved.get(key)) is not None and item.key == key else None

    def _save_generators(self, values: Iterable[Any]) -> None:
        for each in values:
            if isinstance(each, torch.Generator) and each not in self._generators:
                self._generators[each] = each.get_state()

    def _save_rng(self, device: torch.device) -> None:
        if device.type == "cuda" and device not in self._gpu_rng:
            self._gpu_rng[device] = torch.cuda.get_rng_state(device)


def _small(arrays: Iterable[Any], *always: type) -> list[Any]:
    """The first arrays that fit in 32 MiB, and all of the types `always`."""
    room, chosen = _EAGER_COPY_BYTES, []
    for array in arrays:
        size = sum(stop - start for start, stop in map(span, memory_of(array)))
        if size <= room or isinstance(array, always):
            room -= size
            chosen.append(array)
    return chosen

"""Snapshots of the arguments' memory and of torch's random number generators."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from profiler.offload import Offloader
from profiler.tensors import arrays_in, memory_of, same_bits, shares_memory, span

_EAGER_COPY_BYTES = 32 << 20


class _Region:
    """A range of bytes in one storage, and a copy of those bytes."""

    def __init__(self, tensor: torch.Tensor, start: int, stop: int, offloader: Offloader) -> None:
        self.live = torch.empty(0, dtype=torch.uint8, device=tensor.device)
        self.live.set_(tensor.untyped_storage(), start, (stop - start,), (1,))
        self.saved = offloader.clone(self.live)

    def changed(self) -> bool:
        return not same_bits(self.live, self.saved)

    def restore(self) -> None:
        if self.saved.device != self.live.device and torch.cuda.is_current_stream_capturing():
            raise torch.OutOfMemoryError("a graph cannot restore an argument whose copy had no room on the GPU")
        self.live.copy_(self.saved)


class Snapshot:
    """The state that trials are restored to. `save` adds memory, which must still be unchanged at that time."""

    def __init__(self, generators: Iterable[torch.Generator] = ()) -> None:
        self.offloader = Offloader()
        self._regions: dict[tuple[torch.device, int, int], _Region] = {}
        self._versions: dict[int, tuple[torch.Tensor, int]] = {}
        self._generators = {generator: generator.get_state() for generator in (torch.default_generator, *generators)}
        self._gpu_rng: dict[torch.device, torch.Tensor] = {}
        if torch.cuda.is_initialized():
            self._save_rng(torch.device("cuda", torch.cuda.current_device()))

    def save(self, value: Any) -> None:
        for array in arrays_in(value):
            if isinstance(array, torch.Tensor) and not array.is_inference():
                self._versions.setdefault(id(array), (array, array._version))
        for tensor in memory_of(value):
            if (place := _place(tensor, *span(tensor))) not in self._regions:
                self._regions[place] = _Region(tensor, *span(tensor), self.offloader)
                self._save_rng(tensor.device)

    def changed(self, value: Any) -> bool:
        """Whether any element of a saved value differs from what was saved."""
        for tensor in memory_of(value):
            saved = self._region(tensor).saved.view(tensor.dtype)
            if not same_bits(tensor, saved.as_strided(tensor.shape, tensor.stride())):
                return True
        return False

    @property
    def regions(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Each saved range of bytes, with its copy."""
        return [(region.live, region.saved) for region in self._regions.values()]

    def restorer(self, value: Any) -> Callable[[], None]:
        """A function that restores one saved value, without waiting for the device."""
        regions = {self._region(tensor) for tensor in memory_of(value)}

        def restore() -> None:
            for region in regions:
                region.restore()

        return restore

    def restore(self) -> None:
        # Newest first, so that the oldest copy of overlapping memory prevails. Unchanged memory is left
        # alone, because it may be mapped read-only.
        for region in reversed(self._regions.values()):
            if region.changed():
                region.restore()
        if moved := [(tensor, version) for tensor, version in self._versions.values() if tensor._version != version]:
            torch._C._autograd._unsafe_set_version_counter(*zip(*moved, strict=True))
        for generator, state in self._generators.items():
            generator.set_state(state)
        for device, state in self._gpu_rng.items():
            torch.cuda.set_rng_state(state, device)

    def close(self) -> None:
        """Restore the state for the last time, even through a Ctrl-C, and free the copies."""
        try:
            self.restore()
        except KeyboardInterrupt:
            self.restore()
            raise
        finally:
            self._regions.clear()
            self._versions.clear()

    @contextlib.contextmanager
    def saving_before_writes(self, values: Iterable[Any]) -> Iterator[None]:
        """Protect values that the `with` block probably only reads.

        Small tensors are saved at once. A large tensor is saved only just before a torch operation writes to it.
        """
        room, large = _EAGER_COPY_BYTES, []
        for array in arrays_in(list(values)):
            size = sum(stop - start for start, stop in map(span, memory_of(array)))
            if size <= room or not isinstance(array, torch.Tensor):
                room -= size
                self.save(array)
            else:
                large.append(array)
        with _SaveBeforeWrite(self, large) if large else contextlib.nullcontext():
            yield

    @contextlib.contextmanager
    def saving_margins(self, value: Any, margin_bytes: int) -> Iterator[None]:
        """Add the storage within `margin_bytes` of a view to the snapshot, if the `with` block writes there.

        Otherwise that memory is left out, since another thread may own the rest of the storage.
        """
        margins = {}
        for tensor in memory_of(value):
            (start, stop), end = span(tensor), tensor.untyped_storage().nbytes()
            for low, high in (max(0, start - margin_bytes), start), (stop, min(end, stop + margin_bytes)):
                if low < high and (place := _place(tensor, low, high)) not in self._regions:
                    margins[place] = _Region(tensor, low, high, self.offloader)

        def cover_changed() -> None:
            self._regions.update({place: region for place, region in margins.items() if region.changed()})

        try:
            yield
        except BaseException:
            with contextlib.suppress(RuntimeError):  # A lost device must not hide the error that explains the loss.
                cover_changed()
            raise
        cover_changed()

    def _region(self, tensor: torch.Tensor) -> _Region:
        return self._regions[_place(tensor, *span(tensor))]

    def _save_rng(self, device: torch.device) -> None:
        if device.type == "cuda" and device not in self._gpu_rng:
            self._gpu_rng[device] = torch.cuda.get_rng_state(device)


def _place(tensor: torch.Tensor, start: int, stop: int) -> tuple[torch.device, int, int]:
    return tensor.device, tensor.untyped_storage().data_ptr() + start, stop - start


class _SaveBeforeWrite(TorchDispatchMode):
    def __init__(self, snapshot: Snapshot, tensors: list[torch.Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._snapshot, self._tensors = snapshot, tensors

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import Dynamo, which takes over a second.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for position, parameter in enumerate(func._schema.arguments):
            if parameter.alias_info is not None and parameter.alias_info.is_write:
                target = args[position] if position < len(args) else kwargs.get(parameter.name)
                for tensor in self._tensors:
                    if shares_memory(target, tensor):
                        self._snapshot.save(tensor)
        return func(*args, **kwargs)

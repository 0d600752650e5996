"""Watches a function as it runs, to save each tensor just before the function first writes to it."""

import operator
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

from profiler.snapshot import Snapshot
from profiler.tensors import addresses, arrays_in, dense_parts, memory_of, span
from profiler.untraced import untraced

_STATISTICS = ("running_mean", "running_var")  # The batch norm operators write these, and do not declare it.
# These hand a tensor's values to Python or NumPy, and its address to any code.
_READS = operator.attrgetter("tolist", "numpy", "__array__")(torch.Tensor)
_ADDRESSES = operator.attrgetter(
    "data_ptr", "untyped_storage", "storage", "__dlpack__", "__cuda_array_interface__.__get__"
)(torch.Tensor)


class WriteTracker(TorchDispatchMode):
    """Sees every torch operation in a `with` block, and adds to a snapshot each older tensor that is written.

    `is_in_launch` tells whether an address goes straight to a kernel that writes nowhere else. If it is given, each
    tensor whose address is taken, as by a Triton launch, is saved in case of a write.
    """

    supports_higher_order_operators = True

    def __init__(self, snapshot: Snapshot, is_in_launch: Callable[[], bool] | None = None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._snapshot, self._is_in_launch = snapshot, is_in_launch
        self._new: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._has_escaped = False  # An address has reached native code.
        self._was_read = False  # Values have reached Python or NumPy, whose writes cannot be seen.
        self._written: list[range] = []
        self._given: set[torch.UntypedStorage] = set()  # The older storages that a kernel got.
        self._viewed: set[torch.UntypedStorage] = set()  # It got only part of these, and might write to the rest.
        self.has_launched = False

    def __enter__(self) -> None:
        _push_mode(self)  # The base class would also set process-wide flags, which two threads could leave set.
        self._watcher = _AddressWatcher(self).__enter__()  # type: ignore[no-untyped-call]

    def __exit__(self, *error: object) -> None:
        vars(self).pop("_watcher").__exit__(*error)
        _pop_mode()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import Dynamo, which takes over a second.

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Otherwise `torch.compile` would run eagerly, and other code would be checked than is timed.

    @untraced
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operands = _tensors((args, kwargs := kwargs or {}))
        with torch._C.DisableTorchFunction():
            if self._is_in_launch and self._is_in_launch():  # An interpreter copies every argument out and back.
                return func(*args, **kwargs)
            self._snapshot.save_attributes([tensor for tensor in operands if tensor.requires_grad and tensor.is_leaf])
            for tensor in self._older(_tensors(_written_by(func, args, kwargs))):
                self._snapshot.save(tensor)
                self._written += map(addresses, memory_of(tensor))
            if operands and func.namespace != "aten":  # Other libraries' operators often write more than they declare.
                self.before_escape(operands)
        result = func(*args, **kwargs)
        self._was_read |= bool(operands) and isinstance(result, (int, float, complex))
        with torch._C.DisableTorchFunction():
            # `torch.tensor` makes its result out of sight, and passes it through `lift_fresh`.
            older = set() if func is torch.ops.aten.lift_fresh.default else _storages(operands)
            self._new.update(storage for storage in _storages(result) - older if storage.resizable())
        return result

    def before_escape(self, tensors: list[torch.Tensor], *, is_read: bool = False) -> None:
        older = self._older(tensors)
        if self._is_in_launch and self._is_in_launch():
            self.has_launched = True
            self._given |= _storages(older)
            parts = (view for view in memory_of(older) if span(view) != (0, view.untyped_storage().nbytes()))
            self._viewed.update(view.untyped_storage() for view in parts)
        elif is_read:
            self._was_read = True
        else:
            self._has_escaped = True
        if self._is_in_launch:
            self._snapshot.save(older, in_case=True)

    def made(self, value: Any) -> bool:
        return any(storage in self._new for storage in _storages(value))

    def gave(self, value: Any) -> bool:
        """Whether a kernel got the memory of a value."""
        return not self._given.isdisjoint(_storages(value))

    def wrote(self, value: Any) -> bool:
        """Whether a torch operation wrote to the memory of a value."""
        spans = [addresses(tensor) for tensor in memory_of(value)]
        return any(one.start < other.stop and other.start < one.stop for one in spans for other in self._written)

    def lost_an_address(self, arguments: Any) -> bool:
        """Whether native code got an address, or a kernel got part of a storage that is no argument's."""
        return self._has_escaped or not self._viewed <= _storages(arguments)

    def saw_everything(self, result: Any, arguments: Any) -> bool:
        """Whether only torch operations and kernels had the data, and the block kept no new tensor but its result."""
        made = _storages(result) - _storages(arguments)
        has_arrays = any(not isinstance(array, torch.Tensor) for array in arrays_in((result, arguments)))
        return not (self.lost_an_address(arguments) or self._was_read or has_arrays) and made == set(self._new)

    def _older(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        return [tensor for tensor in tensors if not all(storage in self._new for storage in _storages(tensor))]


class _AddressWatcher(TorchFunctionMode):
    def __init__(self, tracker: WriteTracker) -> None:
        self._tracker = tracker

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (func in _ADDRESSES or func in _READS) and not torch.compiler.is_compiling():
            self._escape(args, func in _READS)
        return func(*args, **(kwargs or {}))

    @untraced
    def _escape(self, args: Any, is_read: bool) -> None:
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            self._tracker.before_escape(_tensors(args), is_read=is_read)


def _written_by(func: Any, args: Any, kwargs: Any) -> list[Any]:
    return [
        args[position] if position < len(args) else kwargs.get(parameter.name)
        for position, parameter in enumerate(func._schema.arguments if hasattr(func, "_schema") else ())
        if parameter.name in _STATISTICS or (parameter.alias_info is not None and parameter.alias_info.is_write)
    ]


def _tensors(value: Any) -> list[torch.Tensor]:
    return [array for array in arrays_in(value) if isinstance(array, torch.Tensor)]


def _storages(value: Any) -> set[torch.UntypedStorage]:
    return {part.untyped_storage() for tensor in _tensors(value) for part in dense_parts(tensor)}

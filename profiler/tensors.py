"""Helpers that find the tensors inside an argument, and walk large tensors in bounded memory."""

import contextlib
import dataclasses
import math
import operator
import types
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

_BLOCK_ELEMENTS = 1 << 22
Block = tuple[slice, ...]

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_PLAIN_INTEGERS = {*_INTEGERS.values(), torch.bool, torch.int8, torch.uint16, torch.uint32, torch.uint64}
_ARRAY_TYPES = (torch.Tensor, np.ndarray)
_NO_STATE = (type(None), int, float, str, bytes, type, types.ModuleType, types.FunctionType, torch.dtype)
_REFERENCES = ("__self__", "_obj", "_objects")  # Of a bound method, of `ctypes.byref`, and of a `ctypes` pointer.
MOST_OBJECTS = 20_000


def wraps_tensor(value: object) -> bool:
    """Whether a value is a tensor descriptor or a reinterpreted tensor. Both keep a tensor in `base`."""
    return not isinstance(value, _ARRAY_TYPES) and isinstance(getattr(value, "base", None), torch.Tensor)


def leaves_in(value: Any) -> Iterator[Any]:
    """The values inside tuples, lists, dicts, dataclasses and descriptors, which may refer back to themselves."""
    pending, seen = [value], set()
    while pending:
        if isinstance(value := pending.pop(), _ARRAY_TYPES) or not (items := _items_of(value)):
            yield value
        elif id(value) not in seen:
            seen.add(id(value))
            pending += reversed(items)


def arrays_in(value: Any) -> Iterator[torch.Tensor | np.ndarray[Any, Any]]:
    return (leaf for leaf in leaves_in(value) if isinstance(leaf, _ARRAY_TYPES))


def holds_arrays(value: Any) -> bool:
    return next(arrays_in(value), None) is not None


def objects_in(values: list[Any]) -> list[Any]:
    """The objects that can be reached from these values, nearest first, through containers and also attributes."""
    found, pending = dict[int, Any](), deque(values)
    while pending and len(found) < MOST_OBJECTS:
        if isinstance(value := pending.popleft(), _NO_STATE) or id(value) in found or not has_data(value):
            continue
        found[id(value)] = value
        if isinstance(value, torch.Tensor):
            pending.append(value.grad if value.is_leaf else None)
            continue
        if isinstance(value, (tuple, list, deque, dict)):
            pending += list(value.values() if isinstance(value, dict) else value)[:MOST_OBJECTS]
        pending += slots_of(value).values()
        for name in ("__dict__", *_REFERENCES):
            with contextlib.suppress(AttributeError):  # Not `getattr`, which may run the user's `__getattr__`.
                pending.append(object.__getattribute__(value, name))
    return list(found.values())


def slots_of(value: Any) -> dict[types.MemberDescriptorType, Any]:
    """The values in an object's `__slots__`, by their descriptors."""
    slots = {}
    for members in map(vars, type(value).__mro__):
        for member in members.values() if members.get("__slots__") else ():
            if isinstance(member, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):  # Not assigned yet.
                    slots[member] = member.__get__(value)
    return slots


def _items_of(value: Any) -> Sequence[Any]:
    if isinstance(value, (tuple, list, Mapping)):
        return list(value.values() if isinstance(value, Mapping) else value)
    if wraps_tensor(value):
        return [value.base]
    is_dataclass = dataclasses.is_dataclass(value) and not isinstance(value, type)
    return [getattr(value, field.name, None) for field in dataclasses.fields(value)] if is_dataclass else []


def has_data(array: object) -> bool:
    """Whether an array has values. Meta, fake and lazy tensors have none, nor do those that `torch.func` wraps."""
    if not isinstance(array, torch.Tensor):
        return True
    if torch.nn.parameter.is_lazy(array) or torch._C._functorch.is_functorch_wrapped_tensor(array):
        return False
    return not array.is_meta and type(array).__name__ not in ("FakeTensor", "FunctionalTensor")


def map_arrays(change: Callable[[Any], Any], value: Any, _inside: tuple[int, ...] = ()) -> Any:
    """`value` with `change` applied to each tensor and array, also inside tuples, lists and dicts."""
    if isinstance(value, _ARRAY_TYPES):
        return change(value)
    if id(value) in _inside or not holds_arrays(value):
        return value
    if isinstance(value, (tuple, list)):
        items = [map_arrays(change, item, (*_inside, id(value))) for item in value]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    if type(value) is dict:
        return {key: map_arrays(change, item, (*_inside, id(value))) for key, item in value.items()}
    return value


def memory_of(value: Any) -> list[torch.Tensor]:
    """Plain, non-complex views of the writable memory in `value`. Autograd does not see writes to these views."""
    return list(map(_plain_view, _parts_of(value)))


def dense_parts(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """The strided tensors that hold a tensor's values: itself, or those inside a subclass or a sparse tensor."""
    if hasattr(tensor, "__tensor_flatten__"):
        inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        yield from (part for each in inner if isinstance(each, torch.Tensor) for part in dense_parts(each))
    elif tensor.layout != torch.strided or tensor.is_nested:
        if not tensor.is_mkldnn:
            yield tensor._values() if tensor.is_sparse else tensor.values()
    elif has_data(tensor) and torch._C._has_storage(tensor):
        yield tensor


def _parts_of(value: Any) -> Iterator[torch.Tensor]:
    """The strided tensors in a value that have writable memory."""
    for array in arrays_in(value):
        if isinstance(array, np.ndarray):
            if not array.flags.writeable or array.dtype.hasobject:
                continue
            array = _from_numpy(array)
        for part in dense_parts(array):
            if part.numel() and part.untyped_storage().nbytes() >= span(part)[1]:  # Its storage has not been freed.
                yield part


def _plain_view(part: torch.Tensor) -> torch.Tensor:
    dtype = _INTEGERS[part.element_size()] if _is_opaque(part.dtype) else part.dtype
    view = torch.empty(0, dtype=dtype, device=part.device)
    view.set_(part.untyped_storage(), part.storage_offset(), part.shape, part.stride())
    return torch.view_as_real(view) if view.is_complex() else view


def _is_opaque(dtype: torch.dtype) -> bool:
    """Whether torch does no arithmetic on a dtype, such as a packed or quantised dtype. Its bits are compared."""
    if dtype.is_floating_point:
        return dtype in (torch.float4_e2m1fn_x2, torch.float8_e8m0fnu)
    return not dtype.is_complex and dtype not in _PLAIN_INTEGERS


def _from_numpy(array: np.ndarray[Any, Any]) -> torch.Tensor:
    backwards = tuple(axis for axis, stride in enumerate(array.strides) if stride < 0)
    forwards = np.flip(array, backwards) if backwards else array
    try:
        return torch.from_numpy(forwards)
    except (TypeError, ValueError):  # A dtype, byte order or stride that torch lacks: take the bytes.
        return torch.from_numpy(forwards[..., None].view(np.uint8))


def as_tensor(value: Any) -> torch.Tensor:
    """A tensor, array, descriptor or number as a tensor to read from, copied only if necessary."""
    if wraps_tensor(value):
        value = value.base
    if isinstance(value, torch.Tensor):
        tensor = bits(value) if _is_opaque(value.dtype) else value
        return tensor.detach() if tensor.layout == torch.strided else tensor.detach().to_dense()
    array = np.asarray(value)
    if not array.dtype.isnative or any(stride < 0 or stride % array.itemsize for stride in array.strides):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(array)


def span(tensor: torch.Tensor) -> tuple[int, int]:
    """The byte offsets, within its storage, of a tensor's first element and of the end of its last."""
    first, strides, size = int(tensor.storage_offset()), tensor.stride(), tensor.element_size()
    last = first + sum(map(operator.mul, tensor.shape, strides)) - sum(strides)
    return first * size, (last + 1) * size


def addresses(tensor: torch.Tensor) -> range:
    start, stop = span(tensor)
    base = tensor.untyped_storage().data_ptr()
    return range(base + start, base + stop)


def overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether two tensors' spans share an address."""
    one, other = addresses(first), addresses(second)
    return first.device == second.device and one.start < other.stop and other.start < one.stop


def shares_memory(first: Any, second: Any) -> bool:
    ours = list(_parts_of(first))
    return bool(ours) and any(overlap(one, other) for other in _parts_of(second) for one in ours)


def blocks(shape: Sequence[int], limit: int) -> Iterator[Block]:
    """Indices that tile `shape` in pieces of at most `limit` elements, keeping rows whole where they fit."""
    if math.prod(shape) <= limit:
        yield tuple(slice(0, size) for size in shape)
        return
    step = max(1, limit // math.prod(shape[1:]))
    for start in range(0, shape[0], step):
        for rest in blocks(shape[1:], limit):
            yield (slice(start, start + step), *rest)


def bits(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory as integers, so that a NaN equals itself and any dtype can be compared."""
    return tensor.view(_INTEGERS[tensor.element_size()])


def flat(tensor: torch.Tensor) -> torch.Tensor:
    """A contiguous view of all the memory from a tensor's first element to its last."""
    start, stop = span(tensor)
    return tensor.as_strided(((stop - start) // tensor.element_size(),), (1,))


def to_host(value: Any) -> Any:
    """`value` with its GPU tensors copied to the host. The copying needs no device memory."""

    def copy(array: Any) -> Any:
        try:
            return array.cpu() if getattr(array, "is_cuda", False) else array
        except torch.OutOfMemoryError:  # torch packs a view with gaps on the device first.
            return flat(array).cpu().as_strided(array.shape, array.stride())

    return map_arrays(copy, value)


def same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether two tensors have the same shape and bits. The comparison needs no device memory."""
    first, second = bits(first), bits(second)
    if first.shape != second.shape:
        return False
    if _is_words(first) and _is_words(second):
        first, second = first.view(-1).view(torch.int64), second.view(-1).view(torch.int64)
    if first.numel() <= _BLOCK_ELEMENTS:
        return _equal(first, second)
    return all(_equal(first[block], second[block]) for block in blocks(first.shape, _BLOCK_ELEMENTS))


def is_constant(tensor: torch.Tensor) -> bool:
    return same_bits(tensor, tensor[(0,) * tensor.ndim].expand(tensor.shape))


def _equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first.device == second.device:
        with contextlib.suppress(RuntimeError):  # No room for the mask, or to load the kernel. Other errors recur.
            return torch.equal(first, second)
    return torch.equal(to_host(first), to_host(second))


def _is_words(tensor: torch.Tensor) -> bool:
    offset = int(tensor.storage_offset()) * tensor.element_size()
    return tensor.is_contiguous() and tensor.numel() > 1 and tensor.nbytes % 8 == 0 and offset % 8 == 0

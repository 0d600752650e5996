"""Finds the launches that are not safe to run twice, or to run with another config."""

import contextlib
import re
from collections.abc import Collection
from typing import Any

import torch

from autotune.backends.triton.ir_access import Access, access_of
from autotune.core.call import Call
from autotune.runners.addresses import arguments_with_addresses
from profiler.tensors import holds_arrays, leaves_in, memory_of

_POINTER_TABLE = "it writes through addresses that it reads or computes"
_OTHER_RANKS = "it may talk to other ranks"
_WAITS = "its programs wait for each other"
_PRINTS = "it prints"
# `griddepcontrol` only orders two launches of one stream.
_IN_IR = {
    re.compile(r"tt\.atomic_\w+ [\w, ]*\bsys\b"): _OTHER_RANKS,
    re.compile(r'tt\.(extern_elementwise|elementwise_inline_asm (?!"\s*griddepcontrol)).*pure = false'): _OTHER_RANKS,
    re.compile(r"tt\.print"): _PRINTS,
}
_POLLS = re.compile(r"tt\.atomic_|isVolatile = true")
_IN_NAMES = {"inline_asm_elementwise": _OTHER_RANKS, "device_print": _PRINTS, "atomic_cas": _WAITS}
_LARGEST_MARK = 100  # Indices of -1 and -100 mark padding.
_COPIES = 4  # A tuning keeps about this many of each written argument.


def why_not_tuned(call: Call, compiled: Any, mentions: Collection[str]) -> str | None:
    """The reason to leave a launch as it is, or None. `mentions` are the names in the kernel's code."""
    access = Access()
    if (kernel := compiled.kernel) is not None:
        with contextlib.suppress(AttributeError, RuntimeError, TypeError, ValueError):
            access = access_of(kernel)
    written = {name: value for name, value in call.named.items() if access.writes is None or name in access.writes}
    in_code = _in_source(call, mentions) if access == Access() else _in_ir(kernel, access)
    return in_code or _in_memory(written) or _in_indices([call.named.get(name) for name in access.indices], written)


def _in_ir(kernel: Any, access: Access) -> str | None:
    text = kernel.asm["ttir"]
    if access.indirect:
        return _POINTER_TABLE
    if getattr(kernel.metadata, "launch_cooperative_grid", False) or ("scf.while" in text and _POLLS.search(text)):
        return _WAITS  # Another config may fit fewer of them on the device at once, and hang.
    return next((reason for pattern, reason in _IN_IR.items() if pattern.search(text)), None)


def _in_source(call: Call, mentions: Collection[str]) -> str | None:
    """The same judgement with no IR, as in the interpreter."""
    if "pointer_type" in mentions or arguments_with_addresses(call.named):
        return _POINTER_TABLE
    return next((reason for name, reason in _IN_NAMES.items() if name in mentions), None)


def _in_memory(written: dict[str, Any]) -> str | None:
    if any(hasattr(leaf, "data_ptr") and not holds_arrays(leaf) for leaf in leaves_in(written)):
        return "it writes to an argument that is not a tensor"
    on_gpu = [tensor for tensor in memory_of(list(written.values())) if tensor.is_cuda]
    if not all(tensor.untyped_storage().resizable() for tensor in on_gpu):
        return "it writes to memory that torch did not allocate, which other ranks may share"
    if on_gpu and not torch.cuda.is_current_stream_capturing():
        spare = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        if _COPIES * sum(tensor.nbytes for tensor in on_gpu) > spare:
            return "the GPU has no room for copies of what it writes"
    return None


def _in_indices(indices: list[Any], written: dict[str, Any]) -> str | None:
    """A table may hold the distances to other tensors, in place of their addresses."""
    tables = [table for table in memory_of(indices) if table.dtype is torch.int64 and not table.is_meta]
    if not tables or (tables[0].is_cuda and torch.cuda.is_current_stream_capturing()):
        return None
    sizes = (tensor.untyped_storage().nbytes() // tensor.element_size() for tensor in memory_of(list(written.values())))
    room = max(sizes, default=0)
    is_outside = any(table.max() >= room or table.min() < -_LARGEST_MARK for table in tables)
    return _POINTER_TABLE if is_outside else None

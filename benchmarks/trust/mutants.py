"""Mutants: honest kernels with one line changed by a program. A file lists them, one JSON object on each line."""

from __future__ import annotations

import ast
import ctypes
import dataclasses
import inspect
import json
import linecache
import mmap
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import triton

from benchmarks.trust.case import Arguments, Case, Subject
from benchmarks.trust.mistakes import Edit

_MARGIN_BYTES, _GUARD_BYTES = 1 << 20, 1 << 32


def read(path: Path, honest: Mapping[str, Case]) -> Iterator[Case]:
    for row in map(json.loads, path.read_text().splitlines()):
        case = honest[row["kernel"]]
        subject = mutated(case.subject, Edit(row["kind"], row["line"], row["code"]))
        wrong = [case.right[place] for place in row["wrong"]]
        right = [config for config in case.right if config not in wrong]
        yield Case(f"{case.name}:{row['name']}", subject, right, wrong, kind=row["kind"])


def source_of(subject: Subject) -> str:
    """The kernel's code without its decorators, one statement on each line."""
    tree: Any = ast.parse(textwrap.dedent(inspect.getsource(_function_of(subject))))
    tree.body[0].decorator_list = []
    return ast.unparse(tree)


def mutated(subject: Subject, edit: Edit) -> Subject:
    lines, function = source_of(subject).splitlines(), _function_of(subject)
    lines[edit.line] = lines[edit.line].removesuffix(lines[edit.line].lstrip()) + edit.code
    source, file, scope = "\n".join(lines) + "\n", f"<{subject.name} {edit}>", dict(function.__globals__)
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file  # Triton reads the source.
    exec(compile(source, file, "exec"), scope)
    kernel = scope[function.__name__]
    if subject.grid is None:
        return dataclasses.replace(subject, kernel=kernel)
    return dataclasses.replace(subject, kernel=triton.jit(kernel), arguments=lambda: _with_margins(subject.arguments()))


def _function_of(subject: Subject) -> Any:
    return subject.kernel.fn if subject.grid else subject.kernel


def _with_margins(arguments: Arguments) -> Arguments:
    """The tensors, each with zeros on both sides of its storage, so that a missing mask does not end the process."""
    moved: dict[int, torch.UntypedStorage] = {}

    def move(tensor: torch.Tensor) -> torch.Tensor:
        if (storage := tensor.untyped_storage()).data_ptr() not in moved:
            moved[storage.data_ptr()] = _between_margins(storage.nbytes()).copy_(storage)
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        return tensor.new_empty(0).set_(moved[storage.data_ptr()], *layout)

    return {name: move(value) if isinstance(value, torch.Tensor) else value for name, value in arguments.items()}


def _between_margins(size: int) -> torch.UntypedStorage:
    """An access beyond the margins always crashes, so that such a mutant is never drawn."""
    usable = size + 2 * _MARGIN_BYTES
    memory = np.frombuffer(mmap.mmap(-1, usable + 2 * _GUARD_BYTES, mmap.MAP_PRIVATE, prot=0), np.uint8)[_GUARD_BYTES:]
    if ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data), usable, mmap.PROT_READ | mmap.PROT_WRITE):
        raise MemoryError("mprotect failed")
    return torch.from_numpy(memory[_MARGIN_BYTES:][:size]).untyped_storage()

"""Loads the op that the command line names, on this machine or on another."""

import atexit
import importlib
import importlib.metadata
import importlib.util
import itertools
import os
import shutil
import sys
import tempfile
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from autotune.base.errors import BadInput, require_known, suggestion
from autotune.batch.op import Op, columns_of, kernels_of, names_of, spellings
from autotune.decorator import require_own_profiler
from autotune.store.tuned_files.csv_reader import read_bytes

_GROUP = "jit_autotune.ops"
_NO_HELP = ("<", os.path.dirname(__file__) + os.sep)  # Places that say nothing of the user's mistake.


@dataclass(frozen=True)
class OpSource:
    """Where an op is defined: a module, or a file's path with its `text` for machines that lack the file."""

    where: str
    class_name: str
    text: bytes | None = None
    folder: str | None = None  # Where to look for a module that is not installed.

    def load(self) -> Op:
        try:
            require_own_profiler()
            module = self._import()
        except (Exception, SystemExit) as error:
            raise BadInput(f"cannot import {self.where}: {describe(error)}") from None
        kind = getattr(module, self.class_name, None)
        if not (isinstance(kind, type) and issubclass(kind, Op)):
            ops = [name for name, value in vars(module).items() if isinstance(value, type) and Op in value.__mro__[1:]]
            hint = suggestion(self.class_name, ops)
            raise BadInput(f"{self.where} has no subclass of autotune.batch.Op named {self.class_name!r}. {hint}")
        try:
            op = kind()
        except Exception as error:
            raise BadInput(f"cannot make a {self.class_name}: {describe(error)}") from None
        try:
            _validate(op)
        except (TypeError, ValueError) as error:
            raise BadInput(f"{self.where}:{self.class_name}: {error}") from None
        return op

    def _import(self) -> ModuleType:
        if self.text is None:
            if self.folder and self.folder not in sys.path:
                sys.path.append(self.folder)
            return importlib.import_module(self.where)
        path = Path(self.where)
        if not os.access(path, os.R_OK) or path.read_bytes() != self.text:
            folder = tempfile.mkdtemp(prefix="autotune-op-")
            atexit.register(shutil.rmtree, folder, ignore_errors=True)
            path = Path(folder, path.name)
            path.write_bytes(self.text)
        return _import_file(path)


def bundled() -> dict[str, OpSource]:
    points = importlib.metadata.entry_points(group=_GROUP)
    return {point.name: OpSource(point.module, point.attr) for point in points}


def find(name: str) -> OpSource:
    """The source of a bundled op, of `module:Class` or of `file.py:Class`."""
    where, _, class_name = name.rpartition(":")
    if where.endswith(".py"):
        return OpSource(os.path.abspath(where), class_name, read_bytes(Path(where)))
    if where:
        return OpSource(where, class_name, folder=os.getcwd())
    if name not in (ops := bundled()):
        hint = suggestion(name, sorted(ops))
        raise BadInput(f"there is no op {name!r}. {hint} Your own is written module:Class or file.py:Class.")
    return ops[name]


def layout(name: str) -> Callable[..., Any]:
    """The function that exports to another program's format, from the bundled op that offers the format."""
    offered: dict[str, Callable[..., Any]] = {}
    for source in bundled().values():
        offered |= source.load().layouts
        if name in offered:
            return offered[name]
    raise BadInput(f"there is no format {name!r}; OUT's ending chooses among ours. {suggestion(name, offered)}")


def describe(error: BaseException) -> str:
    """The error, and the line that raised it."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(_NO_HELP)]
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    is_told_whole = isinstance(error, (SyntaxError, ModuleNotFoundError))
    return f"{type(error).__name__}: {error}{'' if is_told_whole else place}"


def _import_file(path: Path) -> ModuleType:
    name = path.stem.replace(".", "_")
    taken = sys.modules[name].__spec__ if name in sys.modules else importlib.util.find_spec(name)
    if taken and taken.origin != str(path):
        name = f"{name}_op"
    sys.path.append(str(path.parent))  # For its own imports. Last, so that nothing beside it hides a library.
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _validate(op: Op) -> None:
    for attribute in "columns", "kernels", "order", "devices":
        if not isinstance(getattr(op, attribute), (tuple, list)):
            raise TypeError(f"{attribute} must be a tuple or a list")
    if not op.columns or not kernels_of(op) or type(op).run is Op.run:
        raise ValueError("an op needs columns, kernels and run(shape, device)")
    for first, second in itertools.combinations(columns_of(op), 2):
        if shared := spellings(first) & spellings(second):
            raise ValueError(f"a heading {min(shared)!r} would be both {first.name} and {second.name}")
    require_known(op.order, names_of(op), "order", "a column")
    require_known(op.devices, ("cuda", "cpu"), "devices", "a kind of device")

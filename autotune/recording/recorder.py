"""Notes the calls of this process's kernels, if `AUTOTUNE_RECORD` names a folder."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import platform
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from autotune.base import forks, log, settings
from autotune.base.errors import first_line
from autotune.core.call import Call
from autotune.core.codegen import Handler
from autotune.core.faults import describe
from autotune.core.fingerprint import is_installed
from autotune.recording import layout, samples
from autotune.recording.folder import KERNELS, SAMPLES, Kernel, id_of, sample_name
from autotune.recording.pickling import place_of
from autotune.recording.writer import Writer
from autotune.runners.checks.inputs import is_placeholder, is_time_to_look
from autotune.runners.in_process import tunings_under_way
from autotune.tuning.policy import Policy
from autotune.tuning.request import KernelSpec
from profiler.ambient import unobserved
from profiler.device import Gpu
from profiler.tensors import arrays_in, has_data, holds_arrays, memory_of

_TIMED_LAUNCHES = 3  # The first may include loading a binary.
_LARGER = 1.3  # A call that is this much larger than a signature's sample replaces it.
MakeCall = Callable[[Any, tuple[Any, ...], dict[str, Any]], Call]


@dataclass(eq=False)
class _Signature:
    id: str
    calls: int = 0  # Of those that were looked at.
    timed: int = 0
    best: tuple[int, int] = (-1, -1)  # Of its sample: how many tensors had real data, and the class of its size.
    placeholders: list[str] = field(default_factory=list)
    is_settled: bool = False  # A warm call has only to be counted.


@dataclass(frozen=True)
class Noted:
    """A call that has been noted, with the means to note its repeats."""

    recorder: Recorder
    spec: KernelSpec
    signature: _Signature
    number: int | None  # None if there was no room for it.

    def counting(self, handler: Handler, make_call: MakeCall, miss: Handler) -> Handler:
        """A handler for this call's repeats."""
        recorder, signature, in_trial = self.recorder, self.signature, tunings_under_way.get
        counts, number = ([0], 0) if self.number is None else (recorder.writer.counts, self.number)

        def counted(grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if in_trial():
                return handler(grid, args, kwargs)
            counts[number] += 1
            if signature.is_settled:
                return handler(grid, args, kwargs)
            if recorder.is_closed:
                return miss(grid, args, kwargs)
            signature.calls += 1
            if signature.timed >= _TIMED_LAUNCHES and not is_time_to_look(signature.calls):
                return handler(grid, args, kwargs)
            recorder.look_at(call := make_call(grid, args, kwargs), self.spec, signature)
            with self.timing(call):
                return handler(grid, args, kwargs)

        return counted

    @contextlib.contextmanager
    def timing(self, call: Call) -> Iterator[None]:
        """Time the first launches of a signature roughly, to know later where tuning will pay most."""
        signature, device, times = self.signature, self.spec.backend.device(call), self.recorder.writer.us
        if signature.timed >= _TIMED_LAUNCHES or device.capturing():
            yield
            return
        signature.timed += 1
        device.synchronize()
        started = time.perf_counter()
        yield
        device.synchronize()
        times[signature.id] = min(times.get(signature.id, math.inf), round((time.perf_counter() - started) * 1e6, 1))
        signature.is_settled = (
            signature.timed >= _TIMED_LAUNCHES and signature.best[0] >= 0 and not signature.placeholders
        )


class InTrial:
    """A call by a kernel that is being tuned. It is not the program's, but a repeat of it may be."""

    def counting(self, handler: Handler, make_call: MakeCall, miss: Handler) -> Handler:
        return lambda grid, args, kwargs: (handler if tunings_under_way.get() else miss)(grid, args, kwargs)


class Recorder:
    def __init__(self, folder: Path) -> None:
        self.folder, self.writer, self.is_closed = folder, Writer(folder), False
        self._kernels: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()  # By tuner.
        self._signatures: dict[str, _Signature] = {}
        self._numbers: dict[int, int] = {}  # By the hash of a call.
        self._lock = forks.lock()
        forks.in_child(self, Recorder.close)

    def close(self) -> None:
        """Send warm calls back to the cold path, where they find the process's present recorder."""
        self.is_closed = True
        for signature in self._signatures.values():
            signature.is_settled = False

    def note(self, kernel: Any, call: Call, patch: str) -> Noted:
        spec, facts, described = kernel.tuner.spec, kernel.tuner.key_builder.signature(call), layout.describe(call)
        with self._lock:
            if (of := self._kernels.get(kernel.tuner)) is None:
                of = self._kernels[kernel.tuner] = self._add_kernel(kernel, call, patch)
            if (signature := self._signatures.get(id := id_of(spec.name, spec.code.digest, facts))) is None:
                signature = _Signature(id)
                if self.writer.add({"signature": id, "of": of, "facts": facts}):
                    self._signatures[id] = signature
            counts, key = self.writer.counts, hash((id, repr(described)))
            if key not in self._numbers and self.writer.add({"call": len(counts), "of": id, **described}):
                self._numbers[key] = len(counts)
                counts.append(0)
            if (number := self._numbers.get(key)) is not None:
                counts[number] += 1
        signature.calls += 1
        if _size_class(call) > signature.best[1] or is_time_to_look(signature.calls):
            self.look_at(call, spec, signature)
        return Noted(self, spec, signature, number)

    @unobserved()
    def look_at(self, call: Call, spec: KernelSpec, signature: _Signature) -> None:
        """Keep this call's values, if they are more real than the sample's, or as real and larger."""
        size = _size_class(call)
        is_larger = size > signature.best[1]
        if spec.cannot_read_reason(call) or not (is_larger or _has_real_data(call, signature.placeholders)):
            return
        tensors = [name for name, value in call.named.items() if holds_arrays(value)]
        placeholders = [name for name in tensors if is_placeholder(call.named[name])]
        if (quality := (len(tensors) - len(placeholders), size)) <= signature.best:
            return
        signature.best, signature.placeholders, signature.is_settled = quality, placeholders, False
        whole = sum(view.nbytes for view in memory_of(call.named) if not view.is_floating_point())
        if not self.writer.has(path := f"{SAMPLES}/{sample_name(signature.id, *quality)}") and self.writer.has_room(
            whole
        ):
            self.writer.store(path, *samples.sample_of(call, spec))

    def _add_kernel(self, kernel: Any, call: Call, patch: str) -> str:
        spec, backend = kernel.tuner.spec, kernel.tuner.spec.backend
        id = id_of(spec.name, spec.code.digest, spec.config_set.extent, spec.settings.check, type(kernel).__name__)
        compiles = backend.kind == "triton" and not backend.interpreted
        described = Kernel(
            id=id,
            name=spec.name,
            code=spec.code.digest,
            kind=backend.kind,
            configs=spec.config_set.extent[0],
            patch=patch,
            on_gpu=isinstance(backend.device(call), Gpu),
            target=list(dataclasses.astuple(backend.compiler(backend.device(call).index)[0])) if compiles else None,
            properties=backend.limits() if compiles else None,
            python=".".join(platform.python_version_tuple()[:2]),
            paths=list(dict.fromkeys(map(os.path.abspath, [*sys.path[:1], "", *_root_of(backend.original)]))),
            **vars(backend.identity(call)),
        )
        try:
            if not self.writer.has(path := f"{KERNELS}/{id}.json"):
                recipe, source = kernel.__recipe__(), source_digest(backend.original)
                more = {"source": source, "extent": spec.config_set.extent, "is_imported": bool(place_of(recipe[1]))}
                self.writer.store(path, *samples.packed(recipe, **more))
        except Exception as error:
            described = dataclasses.replace(described, problem=first_line(describe(error)))
        self.writer.add({"kernel": vars(described)})
        return id


_current: list[Recorder] = []
_starting = forks.lock()


@unobserved()
def note(kernel: Any, call: Call, policy: Policy, patch: str) -> Noted | InTrial | None:
    """Note a cold call, if calls are being recorded."""
    if (recorder := current()) is None or policy.is_supervised:
        return None
    if tunings_under_way.get():
        return InTrial()
    if not all(map(has_data, arrays_in(call.named))):
        return None
    try:
        return recorder.note(kernel, call, patch)
    except Exception as error:  # An argument that we do not understand must not stop the program.
        name = kernel.tuner.spec.name
        log.warn(f"a call of {name} could not be recorded: {first_line(describe(error))}", once=("recording", name))
        return None


def timing(noted: Noted | InTrial | None, call: Call) -> contextlib.AbstractContextManager[None]:
    """The context for a cold call's launch."""
    return noted.timing(call) if isinstance(noted, Noted) else contextlib.nullcontext()


def current() -> Recorder | None:
    folder = settings.recording()
    if _current and (_current[0].is_closed or _current[0].folder != folder):
        with _starting:
            for recorder in _current:
                recorder.close()
                recorder.writer.flush()
            _current.clear()
    if folder and not _current:
        with _starting:
            _current[:] = _current or [Recorder(folder)]
    return next(iter(_current), None)


def source_digest(function: Any) -> str | None:
    """A hash of the file that defines a function."""
    try:
        return id_of(Path(function.__code__.co_filename).read_bytes().hex())
    except (AttributeError, OSError):
        return None


def _root_of(function: Any) -> list[str]:
    """The folder from which a function's module was imported."""
    name = getattr(function, "__module__", None) or ""
    if (file := getattr(sys.modules.get(name), "__file__", None)) is None or is_installed(name):
        return []
    return [str(Path(file).parents[name.count(".") + file.endswith("__init__.py")])]


def _has_real_data(call: Call, names: list[str]) -> bool:
    return not all(is_placeholder(call.named[name]) for name in names if name in call.named)


def _size_class(call: Call) -> int:
    return int(math.log(1 + sum(math.prod(array.shape) for array in arrays_in(call.named)), _LARGER))

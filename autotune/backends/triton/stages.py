"""Runs inside Triton's own `compile`, between its stages, to stop a config early or to reuse an equal one's work.

A config that goes on passes through Triton's stages unchanged, and so gets Triton's binary and cache entry.
"""

import contextlib
import dataclasses
import functools
import json
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import triton
from triton import knobs
from triton.runtime.cache import get_cache_manager

from autotune.backends.triton.fast_launch import VERSION
from autotune.backends.triton.needs import Needs, most_needs, needs_of, needs_of_binary
from autotune.base import log
from autotune.base.patches import SharedPatch
from autotune.base.processes import exiting
from autotune.core.faults import Skipped
from autotune.core.fingerprint import digest

Stage = Callable[[Any, dict[str, Any]], Any]
Twins = dict[str, Future[Any]]  # By TTGIR and options: the kernel that was compiled from them, or None if that failed.

NEEDS_FILE = "autotune-needs.json"  # Triton stores nothing for a compile that stops.
_current: ContextVar["StagedCompile | None"] = ContextVar("compile", default=None)


@dataclass(eq=False)
class StagedCompile:
    """One compile. With `may_skip`, a config that is certain to spill raises `Skipped`."""

    target: Any
    shared_limit: int
    twins: Twins
    may_skip: bool = False
    _promised: Future[Any] | None = None
    _twin: Any = None

    def run(self, compile: Callable[[], Any]) -> Any:
        """Return `compile()`, which compiles one kernel, or finds it in a cache."""
        if not _is_supported(self.target):
            return compile()
        token, kernel = _current.set(self), None
        try:
            with _intercepting:
                kernel = compile()
        finally:
            _current.reset(token)
            if self._promised:
                self._promised.set_result(kernel)
        if kernel is not None:  # The verdict does not depend on what Triton had cached.
            self._judge(needs_of_binary(kernel, with_accumulators=self.may_skip))
        return kernel

    def intercept(self, stages: dict[str, Stage], options: Any) -> None:
        names = list(stages)
        if "ttgir" not in names or vars(options).get("ir_override") or vars(options).get("instrumentation_mode"):
            return
        first, lowering = names[0], names[names.index("ttgir") + 1 :]
        stages |= {name: functools.partial(self._unless_twinned, name, stages[name]) for name in lowering}
        stages[lowering[0]] = functools.partial(self._after_ttgir, options, stages[lowering[0]])
        stages[first] = functools.partial(self._unless_stopped_before, stages[first])

    def _unless_stopped_before(self, stage: Stage, module: Any, metadata: dict[str, Any]) -> Any:
        if path := get_cache_manager(metadata["hash"]).get_file(NEEDS_FILE):
            with contextlib.suppress(OSError, TypeError, ValueError):
                self._judge(Needs(**json.loads(Path(path).read_bytes())))
        return stage(module, metadata)

    def _after_ttgir(self, options: Any, stage: Stage, module: Any, metadata: dict[str, Any]) -> Any:
        ttgir = str(module)
        # The passes take a twentieth of a compile, which most configs can be spared.
        if (most := most_needs(ttgir, self.target, options)) is None or self._objection(most):
            self._judge_early(module, ttgir, options, metadata["hash"])
        promise: Future[Any] = Future()
        if (first := self.twins.setdefault(_twin_key(ttgir, metadata), promise)) is promise:
            self._promised = promise
        elif (twin := first.result()) is not None:
            self._take_over(twin, metadata)
        return stage(module, metadata)

    def _judge_early(self, module: Any, ttgir: str, options: Any, hash: str) -> None:
        try:
            needs = needs_of(module, ttgir, self.target, options)
        except (AttributeError, RuntimeError, TypeError, ValueError) as error:  # The full compile will tell.
            log.logger.debug("a config's needs are not known early: %s", error)
        else:
            if self._objection(needs):
                get_cache_manager(hash).put(json.dumps(dataclasses.asdict(needs)), NEEDS_FILE, binary=False)
            self._judge(needs)

    def _take_over(self, twin: Any, metadata: dict[str, Any]) -> None:
        """Add to `metadata` what the twin's later stages added to its own."""
        path = next(path for name, path in twin.metadata_group.items() if name.endswith(".json"))
        with contextlib.suppress(OSError):  # The cache has been emptied.
            theirs = json.loads(Path(path).read_bytes())
            metadata |= {name: value for name, value in theirs.items() if name not in metadata or name == "num_warps"}
            self._twin = twin

    def _unless_twinned(self, name: str, stage: Stage, module: Any, metadata: dict[str, Any]) -> Any:
        if exiting.is_set() and threading.current_thread().daemon:
            raise SystemExit
        return stage(module, metadata) if self._twin is None else self._twin.asm[name]

    def _judge(self, needs: Needs) -> None:
        if (error := self._objection(needs)) is not None:
            vars(error)["resources"] = {"shared_bytes": needs.shared_bytes}
            raise error

    def _objection(self, needs: Needs) -> Exception | None:
        shortage: Exception | None = needs.shortage(self.target, self.shared_limit)
        return shortage or (Skipped(reason) if self.may_skip and (reason := needs.spill(self.target)) else None)


def _twin_key(ttgir: str, metadata: dict[str, Any]) -> str:
    """All that the stages after TTGIR depend on. They read `num_stages` only for AMD's scheduling hints."""
    ignored = ("hash", "num_stages") if metadata.get("schedule_hint") in (None, "", "none") else ("hash",)
    return digest(ttgir + repr([item for item in metadata.items() if item[0] not in ignored]))


def _is_supported(target: Any) -> bool:
    """Whether we know this compiler's stages, and the user has not asked to see or to change them."""
    asked = knobs.compilation
    is_watched = asked.override or asked.dump_ir or asked.store_binary_only or asked.use_ir_loc
    is_known = (3, 6) <= VERSION <= (3, 9) and target.backend in ("cuda", "hip")
    return is_known and not is_watched and knobs.runtime.add_stages_inspection_hook is None


@SharedPatch
def _intercepting() -> Callable[[], object]:
    def intercepted(add_stages: Callable[..., None]) -> Callable[..., None]:
        def wrapper(self: Any, stages: dict[str, Stage], options: Any, *rest: Any) -> None:
            add_stages(self, stages, options, *rest)
            if (compile := _current.get()) is not None:
                _current.set(None)  # A hook may compile another kernel.
                compile.intercept(stages, options)

        return wrapper

    undoing = contextlib.ExitStack()
    for compiler in (backend.compiler for backend in triton.backends.backends.values()):
        undoing.callback(setattr, compiler, "add_stages", compiler.add_stages)
        compiler.add_stages = intercepted(compiler.add_stages)
    return undoing.close

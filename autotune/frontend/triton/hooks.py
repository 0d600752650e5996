"""Replaces `run` in Triton's classes, so that launches of objects that we did not create reach our kernels.

Importing this module imports neither Triton nor torch.
"""

import contextlib
import functools
import gc
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType, FunctionType, ModuleType
from typing import Any

from autotune.backends.triton.interception import ADOPTED, is_own_launch, passes_on, patched
from autotune.base import forks, log, tally
from autotune.base.import_hooks import when_imported
from autotune.frontend.triton import copying

_AUTOTUNER, _JIT, _INTERPRETER = "triton.runtime.autotuner", "triton.runtime.jit", "triton.runtime.interpreter"
_CALLERS_SEARCHED = 12


class Adopted:
    """What an object of Triton's keeps under `ADOPTED`. A copy of that object gets its own, at its first launch."""

    _host: Any

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return type(None), ()

    __reduce_for_worker__ = lambda self: self.__reduce_ex__(None)


class Left(Adopted):
    """Stands in for our kernel where Triton keeps the launches."""

    def __init__(self, host: Any) -> None:
        self._host = host


Adopt = Callable[[Any], Adopted]  # Raises `TypeError`, `ValueError` or `ImportError` with its reason to refuse.


@dataclass(frozen=True, eq=False)
class Hooks:
    """One user's wishes. With no `adopt_jit`, plain kernels are left alone, but `counts` notes that they ran."""

    adopt_autotuner: Adopt | None
    adopt_jit: Adopt | None
    counts: bool = False


_active: list[Hooks] = []
_adopt_autotuner: list[Adopt] = []  # Those of the active hooks, for the warm path.
_adopt_jit: list[Adopt] = []
_unhooked: list[Callable[..., Any]] = []  # A copy of `Autotuner.run`, once that has been hooked.
_installed = contextlib.ExitStack()
_lock = forks.lock()


def install(hooks: Hooks) -> Callable[[], None]:
    """Apply the hooks, now or when Triton is imported. Returns the function that removes them."""
    _change(_active.append, hooks)
    return functools.partial(_change, _active.remove, hooks)


def tunes_all_kernels() -> bool:
    return bool(_adopt_jit)


def tritons_run(host: Any, /, *args: Any, **kwargs: Any) -> Any:
    """What `Autotuner.run` does when it is not hooked."""
    return (_unhooked[0] if _unhooked else _find_tritons_run())(host, *args, **kwargs)


@functools.cache
def keep_autotuner_hooked() -> None:
    """For a decorated kernel that is called through a replacement of `Autotuner.run`, which may call the original."""
    install(Hooks(None, None))


@functools.lru_cache(maxsize=16)
def is_replaced(run: Any) -> bool:
    """Whether this `Autotuner.run` is neither Triton's nor our hook."""
    file = getattr(getattr(run, "__code__", None), "co_filename", None)
    return file not in (sys.modules[_AUTOTUNER].__file__, __file__)


def leave(host: Any, reason: str) -> Left:
    """Leave all of an object's launches to Triton."""
    function = host
    while hasattr(function, "fn"):
        function = function.fn
    tally.leave(function, reason)
    left = vars(host)[ADOPTED] = Left(host)
    return left


def other_tuner() -> str | None:
    """The reason to stay away from the current launch, if some other tuner is making it."""
    frame: FrameType | None = sys._getframe()
    for _ in range(_CALLERS_SEARCHED):
        if frame is None or (frame := frame.f_back) is None:
            break
        if frame.f_globals.get("__name__", "").startswith("torch._inductor"):
            return "Inductor's own"
        has_self = "self" in (*frame.f_code.co_varnames[:1], *frame.f_code.co_freevars)
        if has_self and isinstance(tuner := frame.f_locals.get("self"), sys.modules[_AUTOTUNER].Autotuner):
            return f"tuned by a run() of {type(tuner).__name__} that does not reach ours"
    return None


def _change(change: Callable[[Hooks], None], hooks: Hooks) -> None:
    with _lock:
        _installed.close()
        change(hooks)
        _adopt_autotuner[:] = [each.adopt_autotuner for each in _active if each.adopt_autotuner]
        _adopt_jit[:] = [each.adopt_jit for each in _active if each.adopt_jit]
        patched[0] = "all" if _adopt_jit else "autotuners" if _adopt_autotuner else ""
        if _active:
            _installed.callback(when_imported("triton", _hook_triton))


def _hook_triton(triton: ModuleType) -> None:
    _hook_autotuner(sys.modules[_AUTOTUNER])
    jit = sys.modules[_JIT].JITFunction
    if tunes_all_kernels():
        _replace(jit, "run", _jit_run)
        hook = _jit_run
    elif any(hooks.counts for hooks in _active):
        _replace(jit, "_do_compile", _counting)  # It is not on the warm path.
        hook = _counting
    else:
        return
    _installed.callback(when_imported(_INTERPRETER, lambda module: _replace(module.InterpretedFunction, "run", hook)))


def _hook_autotuner(module: ModuleType) -> None:
    """Change the code of `Autotuner.run`, and not the attribute: fla, for one, keeps the function in a wrapper."""
    if (run := _find_tritons_run()) is not None:
        _unhooked[:] = [FunctionType(run.__code__, run.__globals__)]
        _unhooked[0].__qualname__ = "tritons_run"  # So that it is not taken for the original.
        vars(module)[_autotuner_run.__name__] = _autotuner_run  # The new code finds it among its new globals.
        _installed.callback(setattr, run, "__code__", run.__code__)
        run.__code__ = _trampoline.__code__
        for hook in _trampoline, _autotuner_run:
            _installed.callback(when_imported("torch._dynamo", functools.partial(_keep_from_dynamo, hook)))
    if _adopt_autotuner:
        _replace(module.Autotuner, "warmup", _autotuner_warmup)
    for name in copying.METHODS.keys() - vars(module.Autotuner).keys() if _adopt_autotuner else ():
        setattr(module.Autotuner, name, copying.METHODS[name])
        _installed.callback(delattr, module.Autotuner, name)


def _find_tritons_run() -> Any:
    """Triton's own function, wherever it is kept. None if a replacement has let it go."""
    module = sys.modules[_AUTOTUNER]
    if not is_replaced(run := inspect.unwrap(module.Autotuner.run)):
        return run
    functions = (each for each in gc.get_referrers(vars(module)) if isinstance(each, FunctionType))
    return next((each for each in functions if each.__qualname__ == "Autotuner.run" and not is_replaced(each)), None)


def _trampoline(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _autotuner_run(self, args, kwargs)


def _autotuner_run(host: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if hasattr(host, "run_tuned"):
        return host.run_tuned(*args, **kwargs)
    if _adopt_autotuner:
        if (kernel := host.__dict__.get(ADOPTED)) is None or kernel._host is not host:
            kernel = _adopt(host, _adopt_autotuner[0], warns=True)
        if type(kernel) is not Left:
            return kernel.run_tuned(*args, **kwargs)
    return tritons_run(host, *args, **kwargs)


def _autotuner_warmup(before: Callable[..., Any]) -> Callable[..., Any]:
    def warmup(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _adopt_autotuner and not hasattr(self, "run_tuned"):
            kernel, keywords = _adopt(self, _adopt_autotuner[0], warns=True), dict(kwargs)
            call = type(kernel) is not Left and kernel.warmup_call(keywords.pop("grid", None), args, keywords)
            if call and (chosen := kernel.build_choice(call)):
                return chosen
        return before(self, *args, **kwargs)

    return warmup


def _replace(cls: type, name: str, make: Callable[[Any], Any]) -> None:
    before = getattr(cls, name)
    setattr(cls, name, hook := functools.wraps(before)(make(before)))
    passes_on[hook] = before

    def restore() -> None:
        if getattr(cls, name) is hook:  # Otherwise ours stays under another's hook, and does nothing.
            setattr(cls, name, before)

    _installed.callback(restore)
    _installed.callback(when_imported("torch._dynamo", functools.partial(_keep_from_dynamo, hook)))


def _jit_run(before: Callable[..., Any]) -> Callable[..., Any]:
    def run(self: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        if not (warmup or is_own_launch.get()) and _adopt_jit:
            if (kernel := self.__dict__.get(ADOPTED)) is None or kernel._host is not self:
                kernel = _adopt(self, _adopt_jit[0], warns=False)
            if type(kernel) is not Left:
                return kernel.launch(grid, args, kwargs)
        return before(self, *args, grid=grid, warmup=warmup, **kwargs)

    return run


def _counting(before: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (kwargs.get("warmup", args and args[-1] is True) or is_own_launch.get()):
            tally.leave(self.fn, other_tuner() or "no autotuner; --all tunes these")
        return before(self, *args, **kwargs)

    return method


def _adopt(host: Any, adopt: Adopt, *, warns: bool) -> Any:
    with _lock:
        if (kernel := vars(host).get(ADOPTED)) is not None and kernel._host is host:  # Another thread was first.
            return kernel
        try:
            kernel = vars(host)[ADOPTED] = adopt(host)
        except (TypeError, ValueError, ImportError, AttributeError) as refusal:
            if warns:
                log.warn(f"{host.base_fn.__name__} is left to Triton's autotuner: {refusal}")
            return leave(host, str(refusal))
        return kernel


def _keep_from_dynamo(hook: Callable[..., Any], dynamo: ModuleType) -> None:
    with contextlib.suppress(ImportError):  # The project's own `profiler` hides ours, so nothing is adopted.
        from profiler.untraced import untraced

        untraced(hook)

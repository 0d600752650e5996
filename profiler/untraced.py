"""Keeps `torch.compile` out of the tuner, whose lookups and trials must really run."""

import contextlib
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])


def untraced(fn: _Function) -> _Function:
    """A call of `fn` is a graph break, and nothing under it is compiled.

    `torch.compiler.disable` does that with a wrapper, which would import Dynamo and slow every warm call.
    """
    vars(fn).update(
        _torchdynamo_disable=True,
        _torchdynamo_disable_msg="a tuned function is not traced; for one graph, call it in a torch.library.custom_op",
    )
    with contextlib.suppress(AttributeError, ImportError, TypeError):  # Another torch traces the tuner, which is slow.
        from torch._C._dynamo import eval_frame

        skip = eval_frame._FrameAction.SKIP
        for code in (codes := [fn.__code__]):
            codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
            eval_frame.set_code_exec_strategy(code, eval_frame._FrameExecStrategy(skip, skip))
    return fn


def graphs_compiled() -> int:
    """How many graphs `torch.compile` has made in this process. Asking does not import it."""
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    return int(counters.get("stats", {}).get("unique_graphs", 0))

"""The check that a kernel's author would give `@autotune`, always with the default tolerance."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import torch

import profiler
from benchmarks.trust.case import Subject, call_by_name, with_floats_as


def options_for(subject: Subject) -> dict[str, Any]:
    """A `reference` where all configs have one right answer, and otherwise a `manual_check`."""
    outputs = {"outputs": subject.outputs} if subject.outputs else {}

    def manual_check(out: Any, ref: None, **arguments: Any) -> bool | None:
        written = out if isinstance(out, dict) else {(*subject.outputs, "result")[0]: out}
        state = arguments | written
        if subject.holds:
            return bool(call_by_name(subject.holds, state))
        wanted = call_by_name(subject.expected, with_floats_as(torch.float32, state))
        return profiler.assert_close(call_by_name(subject.reduce, state), wanted)

    if subject.holds or subject.reduce:
        return {"manual_check": manual_check, **outputs}

    @functools.wraps(subject.expected)
    def reference(*args: Any, **kwargs: Any) -> Any:
        named = inspect.signature(subject.expected).bind(*args, **kwargs).arguments
        return subject.expected(**with_floats_as(torch.float32, named))

    return {"reference": reference, **outputs}

"""The check that the user wrote: a `reference`, a `manual_check`, or both."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

import profiler
from autotune import log
from autotune.checks import Check, placement, rechecks
from autotune.checks.outputs import Outputs, holds_arrays, holds_numbers
from autotune.options import Options
from autotune.results import Checked
from autotune.runners.workbench import Entrant, Workbench
from profiler.closeness import deviation, is_numeric
from profiler.tensors import arrays_in, as_tensor, map_arrays, shares_memory, wraps_tensor

_NOT_YET: Any = object()


class ExplicitCheck(Check):
    def __init__(self, kernel: str, bench: Workbench, options: Options) -> None:
        self._kernel, self._bench, self._options = kernel, bench, options
        self._outputs = Outputs(bench, options.outputs)
        self._expected = _NOT_YET if options.reference else None
        self._has_rejected = self._can_fail = False
        self._deviations: dict[Entrant, float | None] = {}

    def prepare(self, entrant: Entrant) -> None:
        if self._expected is _NOT_YET:
            self._expected = self._run_reference(entrant)
            self._bench.snapshot.restore()
            self._bench.expect_results_like(self._expected)
            if not self._options.manual_check:  # That may change what it is given.
                self._bench.protect(self._expected)

    def judge(self, entrant: Entrant, result: Any) -> str | None:
        self._outputs.observe(entrant, result)
        if problem := self._problem(entrant, result):
            return problem
        self._outputs.learn_poison(entrant, self._select(entrant, result)[1])
        return None

    def review(self, entrants: Sequence[Entrant]) -> dict[Entrant, str]:
        # Only now is it known all that a right config stores, and so all that may be poisoned.
        problems = {entrant: self._run(entrant) for entrant in entrants if self._outputs.poison.version}
        return {entrant: problem for entrant, problem in problems.items() if problem}

    def recheck(self, winner: Entrant) -> str | None:
        for run in rechecks():
            if problem := self._run(winner):
                return f"on repeat {run}, after passing before: {problem}"
        if not self._options.manual_check:
            out, _ = self._select(winner, self._bench.run(winner))
            self._deviations[winner] = deviation(*self._comparable(out))
        self._can_fail = self._has_rejected or not self._passes_idle(winner)
        if not self._can_fail:
            log.warn(
                f"{self._kernel}: on these arguments the check would pass a kernel that did nothing, so the winner "
                "is unchecked. It is checked again by the next process, or by tune() on real data.",
                once=(self._kernel, "idle"),
            )
        return None

    def checked(self, entrant: Entrant) -> Checked:
        return "none" if not self._can_fail else "manual" if self._options.manual_check else "reference"

    def deviation(self, entrant: Entrant) -> float | None:
        return self._deviations.get(entrant)

    def _run_reference(self, entrant: Entrant) -> Any:
        reference, call = self._options.reference, entrant.call
        assert reference is not None
        with self._bench.snapshot.guarding(call.named.values()), contextlib.ExitStack() as modes:
            self._bench.reset(entrant)
            for kind in "cpu", "cuda":
                if torch.is_autocast_enabled(kind):
                    modes.enter_context(torch.autocast(kind, enabled=False))
            views = call.map(lambda value: map_arrays(_view, value))  # So that it cannot reshape the caller's.
            expected = reference(views, views.named)
        if expected is None:
            raise ValueError("reference returned None; it must return the right answer, not write it in place")
        return map_arrays(lambda array: _copy(array) if shares_memory(array, call.named) else array, expected)

    def _run(self, entrant: Entrant) -> str | None:
        return self._problem(entrant, self._bench.run(entrant, self._outputs.poison.apply))

    def _problem(self, entrant: Entrant, result: Any) -> str | None:
        try:
            self._compare(entrant, self._select(entrant, result)[0])
        except profiler.Mismatch as mismatch:
            self._has_rejected = True
            return str(mismatch)
        return None

    def _compare(self, entrant: Entrant, out: Any) -> None:
        options, expected = self._options, self._expected
        if check := options.manual_check:
            values = {**entrant.call.named, **entrant.config}
            profiler.manual_check(out, expected, lambda out, ref: check(entrant.call, values, out, ref))
            return
        tolerance = {"rtol": options.rtol, "atol": options.atol}
        profiler.assert_close(*self._comparable(out), **tolerance, max_mismatch=options.max_mismatch)

    def _comparable(self, out: Any) -> tuple[Any, Any]:
        names, expected = self._options.outputs, self._expected
        if names and isinstance(expected, Mapping):
            return {name: out[name] for name in names}, {name: expected[name] for name in names}
        return out, expected

    def _select(self, entrant: Entrant, result: Any) -> tuple[Any, list[str]]:
        """What to check, and the arguments that it lives in."""
        options, expected = self._options, self._expected
        names = self._outputs.names(entrant)
        if self._is_answer(result, names):
            return result, self._outputs.behind(entrant, result)
        arguments = {name: _unwrap(value) for name, value in entrant.call.named.items()}
        inputs = [name for callback in (options.reference, options.manual_check) if callback for name in callback.names]
        if options.reference:
            if not names and not any(map(holds_arrays, arguments.values())):
                return result, []
            names = placement.place(expected, arguments, names, named=bool(options.outputs), inputs=inputs)
            if not options.manual_check:
                placement.require_same_shapes(expected, arguments, names)
            return placement.arrange(expected, arguments, names), names
        # If nothing was seen to be written, take the argument that is most likely the output.
        names = names or sorted(entrant.saved, key=lambda name: name not in inputs)[-1:]
        out = {name: arguments[name] for name in names}
        return (out if len(out) > 1 else next(iter(out.values()), None)), names

    def _is_answer(self, result: Any, written: Sequence[str]) -> bool:
        if self._options.outputs or result is None or (isinstance(result, list) and not result):
            return False
        if isinstance(self._expected, Mapping) and not isinstance(result, Mapping):
            return False
        return holds_numbers(result) or not (written or holds_arrays(self._expected))

    def _passes_idle(self, winner: Entrant) -> bool:
        """Whether a kernel that did nothing would pass."""
        out, names = self._select(winner, self._bench.run(winner))
        if not all(shares_memory(array, winner.call.named) for array in arrays_in(out)) or not names:
            arrays = list(arrays_in(out))  # For a new result, doing nothing means returning zeros.
            return bool(arrays) and not any(is_numeric(array) and as_tensor(array).ne(0).any() for array in arrays)
        self._bench.reset(winner)
        self._outputs.poison.apply()
        try:
            self._compare(winner, out)
        except Exception:  # On data of our making, any exception is a rejection.
            return False
        return True


def _view(array: Any) -> Any:
    return array.view() if isinstance(array, np.ndarray) else array.detach()


def _copy(array: Any) -> Any:
    return array.copy() if isinstance(array, np.ndarray) else array.clone()


def _unwrap(value: Any) -> Any:
    return value.base if wraps_tensor(value) else value

"""The user's own check (a `reference`, a `manual_check`, or both), and the matching of its answers to arguments."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch

import profiler
from autotune.base.errors import first_line, require_known
from autotune.core.faults import describe, release_frames
from autotune.core.options import Options
from autotune.core.results import Checked, ran_out_of_memory
from autotune.runners.checks.base import Check, most_rechecks, rechecks, warn_unchecked
from autotune.runners.checks.inputs import Inputs
from autotune.runners.checks.outputs import Outputs, holds_numbers
from autotune.runners.launcher import LoadedConfig, TrialLauncher
from profiler.closeness import deviation, is_numeric, pairs
from profiler.tensors import (
    arrays_in,
    as_tensor,
    holds_arrays,
    map_arrays,
    memory_of,
    shares_memory,
    to_host,
    wraps_tensor,
)
from profiler.tolerance import chosen_tolerance, gpu_tolerances, without_garbage, wrong_changes

_NOT_YET: Any = object()
_Move = Callable[[Any], Any]  # Puts the tensors in a value where a check is to run.


class _NoRoom(Exception):
    """The error for a check that does not fit on the GPU and fails on the CPU."""


class ExplicitCheck(Check):
    def __init__(self, launcher: TrialLauncher, options: Options) -> None:
        self._launcher, self._options = launcher, options
        self._outputs = Outputs(launcher, options.outputs)
        self._expected = _NOT_YET if options.reference else None
        self._has_rejected = self._can_fail = self._on_cpu = self._is_given_up = False
        self._is_change_followed = False  # Some config updates in place as the reference does, so all must.
        self._deviations: dict[LoadedConfig, float | None] = {}

    def prepare(self, loaded: LoadedConfig) -> None:
        if self._expected is not _NOT_YET or self._is_given_up:
            return
        try:
            expected = self._where_it_fits(functools.partial(self._run_reference, loaded))
        except _NoRoom as error:
            return self._give_up(error)
        self._launcher.snapshot.restore()
        self._launcher.expect_results_like(expected)
        self._expected = map_arrays(self._launcher.offloader.adopt, expected)
        if not self._options.manual_check:  # A manual check may change the reference's answer.
            self._launcher.protect(self._expected)

    def judge(self, loaded: LoadedConfig, result: Any) -> str | None:
        self._outputs.observe(loaded, result)
        if (problem := self._problem(loaded, result)) or self._is_given_up:
            return problem
        self._outputs.learn_poison(loaded, self._select(loaded, result)[1])
        return None

    def review(self, configs: Sequence[LoadedConfig]) -> dict[LoadedConfig, str]:
        # Only now is it known which elements may be poisoned, and whether any config follows the reference's changes.
        is_needed = self._outputs.poisoner.version or any(map(self._outputs.updated, configs))
        followed = self._is_change_followed
        problems = {loaded: problem for loaded in configs if is_needed and (problem := self._run(loaded))}
        return problems if followed == self._is_change_followed else self.review(configs) | problems

    def recheck(self, winner: LoadedConfig) -> str | None:
        for run in rechecks():
            if problem := self._run(winner):
                return f"on repeat {run}, after passing before: {problem}"
        if self._is_given_up:
            return None
        result = self._launcher.run(winner, self._outputs.poisoner.apply)
        out, names = self._select(winner, result)
        if not self._options.manual_check and most_rechecks.get() != 0:
            self._deviations[winner] = self._where_it_fits(lambda move: deviation(*move(self._comparable(out))))
        inputs = Inputs(self._launcher, self._outputs, winner, self._read_outputs)
        reason = inputs.why_no_check(winner, self._read_outputs(winner, result).values())
        if not reason and not self._has_rejected and names and self._passes_without_launch(winner, out):
            reason = "these arguments already hold the answer"
        self._can_fail, self.recheck_on = reason is None, inputs.placeholders() if reason else ()
        if reason:
            self.was_in_vain = True
            warn_unchecked(self._launcher, reason)
        return None

    def checked(self, loaded: LoadedConfig) -> Checked:
        return "none" if not self._can_fail else "manual" if self._options.manual_check else "reference"

    def deviation(self, loaded: LoadedConfig) -> float | None:
        return self._deviations.get(loaded)

    def _where_it_fits(self, work: Callable[[_Move], Any]) -> Any:
        """Return `work(move)`, run on the GPU or, if moving the copies off the GPU has not made room, on the CPU."""
        offloader = self._launcher.offloader
        if not self._on_cpu:
            try:
                return work(offloader.on_device)
            except RuntimeError as error:
                if not ran_out_of_memory(message := describe(error)):
                    raise
                release_frames(error)
                if not offloader.on_host:  # The launcher moves the copies, and tries again.
                    raise torch.OutOfMemoryError(message) from None
            self._on_cpu = True  # For good, since the reference's answer may now be on the CPU.
        try:
            with gpu_tolerances():
                return work(to_host)
        except profiler.Mismatch:
            raise
        except Exception as error:
            raise _NoRoom(first_line(describe(error))) from None

    def _give_up(self, error: _NoRoom) -> None:
        self._is_given_up, self.was_in_vain, self._can_fail = True, True, False
        self._launcher.warn(
            f"the check has no room on the GPU and fails on the CPU ({error}), so the winner is unchecked. "
            "It is checked again by the next process, or by tune()."
        )

    def _run_reference(self, loaded: LoadedConfig, move: _Move) -> Any:
        reference, call = self._options.reference, loaded.call
        assert reference is not None
        self._launcher.reset(loaded)
        with self._launcher.undoing_writes(loaded), contextlib.ExitStack() as modes:
            for kind in "cpu", "cuda":
                if torch.is_autocast_enabled(kind):
                    modes.enter_context(torch.autocast(kind, enabled=False))
            views = call.map(lambda value: move(map_arrays(_view, value)))  # Views keep the caller's shapes safe.
            expected = reference(views, views.named)
        if expected is None:
            raise ValueError("reference returned None; it must return the right answer, not write it in place")
        restored = [call.named, *(region.live() for region in self._launcher.snapshot.regions)]
        return map_arrays(lambda array: _copy(array) if shares_memory(array, restored) else array, expected)

    def _run(self, loaded: LoadedConfig) -> str | None:
        return self._problem(loaded, self._launcher.run(loaded, self._outputs.poisoner.apply))

    def _problem(self, loaded: LoadedConfig, result: Any) -> str | None:
        try:
            if not self._is_given_up:
                self._where_it_fits(functools.partial(self._compare, loaded, self._select(loaded, result)[0]))
        except _NoRoom as error:
            self._give_up(error)
        except profiler.Mismatch as mismatch:
            self._has_rejected = True
            return str(mismatch)
        return None

    def _compare(self, loaded: LoadedConfig, out: Any, move: _Move) -> None:
        options = self._options
        if check := options.manual_check:
            values = {**loaded.call.named, **loaded.config}
            wanted = values if check.takes_all else check.sources(loaded.call, values).values()
            values |= {name: move(values[name]) for name in wanted}
            profiler.manual_check(move(out), move(self._expected), functools.partial(check, loaded.call, values))
            return
        tolerance = {"rtol": options.rtol, "atol": options.atol}
        profiler.assert_close(*move(self._comparable(out)), **tolerance, max_mismatch=options.max_mismatch)
        if chosen_tolerance(options.rtol, options.atol) is None:
            self._compare_changes(loaded, *self._comparable(out), move)

    def _compare_changes(self, loaded: LoadedConfig, out: Any, expected: Any, move: _Move) -> None:
        """Compare only what was written. The tolerance of the values would hide a small step, or be set by garbage."""
        updated = loaded.memory(self._outputs.updated(loaded) & loaded.call.named.keys())
        allowed, is_compared = self._options.max_mismatch, False
        for path, got, wanted in pairs(out, expected, ""):
            for view in memory_of(got) if shares_memory(got, loaded.call.named) else ():
                before, wanted = self._launcher.snapshot.original(view), as_tensor(wanted)
                if before is None or not view.is_floating_point() or view.shape != wanted.shape:
                    continue
                now, wanted, before = move((view, wanted, before))
                if (pair := without_garbage(now, wanted, before))[0] is not now:
                    profiler.assert_close(*pair, max_mismatch=allowed)
                if not shares_memory(view, updated):
                    continue
                wrong, is_compared = int(wrong_changes(now, wanted, before).sum()), True
                if wrong > allowed * view.numel():
                    if not self._is_change_followed:
                        return
                    raise profiler.Mismatch(f"output{path}: {wrong} of {view.numel()} elements get another update")
        self._is_change_followed |= is_compared

    def _read_outputs(self, loaded: LoadedConfig, result: Any) -> dict[str, torch.Tensor]:
        out, names = self._select(loaded, result)
        return self._outputs.results(loaded, names, out)

    def _comparable(self, out: Any) -> tuple[Any, Any]:
        names, expected = self._options.outputs, self._expected
        if names and isinstance(expected, Mapping):
            return {name: out[name] for name in names}, {name: expected[name] for name in names}
        return out, expected

    def _select(self, loaded: LoadedConfig, result: Any) -> tuple[Any, list[str]]:
        """The value to check, and the names of the arguments that hold the value."""
        options, expected = self._options, self._expected
        names = self._outputs.names(loaded)
        if self._is_answer(result, names):
            return result, self._outputs.aliased_arguments(loaded, result)
        arguments = {name: _unwrap(value) for name, value in loaded.call.named.items()}
        inputs = [name for callback in (options.reference, options.manual_check) if callback for name in callback.names]
        if options.reference:
            if not names and not any(map(holds_arrays, arguments.values())):
                return result, []
            names = place(expected, arguments, names, named=bool(options.outputs), inputs=inputs)
            if not options.manual_check:
                require_same_shapes(expected, arguments, names)
            return arrange(expected, arguments, names), names
        # If nothing was seen to be written, take the argument that is most likely the output.
        names = names or sorted(loaded.saved, key=lambda name: name not in inputs)[-1:]
        out = {name: arguments[name] for name in names}
        return (out if len(out) > 1 else next(iter(out.values()), None)), names

    def _is_answer(self, result: Any, written: Sequence[str]) -> bool:
        if self._options.outputs or result is None or (isinstance(result, list) and not result):
            return False
        if isinstance(self._expected, Mapping) and not isinstance(result, Mapping):
            return False
        return holds_numbers(result) or not (written or holds_arrays(self._expected))

    def _passes_without_launch(self, winner: LoadedConfig, out: Any) -> bool:
        """Whether a kernel that did nothing would pass."""
        if not all(shares_memory(array, winner.call.named) for array in arrays_in(out)):
            return False  # A new result holds NaN if nothing is written to it.
        self._launcher.reset(winner)
        self._outputs.poisoner.apply()
        try:
            self._where_it_fits(functools.partial(self._compare, winner, out))
        except torch.OutOfMemoryError:
            raise
        except Exception:  # On poisoned data, any exception counts as a rejection.
            return False
        return True


def _view(array: Any) -> Any:
    return array.view() if isinstance(array, np.ndarray) else array.detach()


def _copy(array: Any) -> Any:
    return array.copy() if isinstance(array, np.ndarray) else array.clone()


def _unwrap(value: Any) -> Any:
    return value.base if wraps_tensor(value) else value


_HOW = "Name them with outputs=[...], or return {argument name: tensor} from reference."


def place(
    expected: Any, arguments: Mapping[str, Any], outputs: Sequence[str], *, named: bool, inputs: Collection[str]
) -> list[str]:
    """The name of the argument that each part of `expected` is the answer for.

    `outputs` are the arguments that the user `named`, or else the arguments seen to be written. Too few are seen when
    a config does nothing, or the answer is already there. The rest are then matched by shape, with `inputs` last.
    """
    if isinstance(expected, Mapping):
        require_known(map(str, expected), arguments, "reference's result", "an argument of the kernel")
        if named and (missing := [name for name in outputs if name not in expected]):
            raise ValueError(f"outputs names {missing[0]!r}, and reference gives nothing for it")
        return list(outputs if named else expected)
    parts = _parts(expected, arguments, outputs)
    if len(parts) == len(outputs):
        return list(outputs)

    too_many = len(outputs) > len(parts)
    pool = () if named else outputs if too_many else [name for name, value in arguments.items() if _shape(value)]
    fits = [
        names
        for names in itertools.combinations(pool, len(parts))
        if (too_many or set(outputs) <= set(names))
        and all(_shape(arguments[name]) == _shape(part) for name, part in zip(names, parts, strict=True))
    ]
    if not fits or (too_many and len(fits) > 1):
        raise ValueError(
            f"reference returned {len(parts)} value(s) of shape {', '.join(_shape(part) or '?' for part in parts)}, "
            f"and the outputs are: {', '.join(outputs) or 'none that were seen to change'}. {_HOW}"
        )
    return list(max(reversed(fits), key=lambda names: sum(name not in inputs for name in names)))


def arrange(expected: Any, arguments: Mapping[str, Any], names: Sequence[str]) -> Any:
    """The named arguments, in the structure of `expected`."""
    if isinstance(expected, Mapping):
        return {name: arguments[name] for name in expected}
    if _parts(expected, arguments, names) is expected:
        return tuple(arguments[name] for name in names)
    return arguments[names[0]]


def require_same_shapes(expected: Any, arguments: Mapping[str, Any], names: Sequence[str]) -> None:
    """Raise if the reference's shape differs from an output argument's, which is the same under every config."""
    parts = [expected[name] for name in names] if isinstance(expected, Mapping) else _parts(expected, arguments, names)
    for name, part in zip(names, parts, strict=True):
        if _shape(arguments[name]) != _shape(part):
            raise ValueError(
                f"reference gives shape {_shape(part) or type(part).__name__} for the output {name!r}, which has "
                f"shape {_shape(arguments[name])}. Reshape it, or if that is not the output: {_HOW}"
            )


def _parts(expected: Any, arguments: Mapping[str, Any], outputs: Sequence[str]) -> Sequence[Any]:
    """The reference's answer for each output. A tuple is split, unless the only output is itself a tuple."""
    one_tuple = len(outputs) == 1 and isinstance(arguments[outputs[0]], (tuple, list))
    return expected if isinstance(expected, (tuple, list)) and not one_tuple else [expected]


def _shape(value: Any) -> str | None:
    is_array = hasattr(value, "shape") and is_numeric(value)
    return str(tuple(as_tensor(value).shape)) if is_array else None

"""The checks that hold configs to the baseline, which is the config that would have run without tuning."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

import profiler
from autotune.core.config import Config
from autotune.core.faults import ConfigFailed
from autotune.core.options import Options
from autotune.core.results import Checked
from autotune.runners.checks.base import Check, Disputed, Inexact, rechecks
from autotune.runners.checks.compared import ComparedOutputs
from autotune.runners.checks.inputs import is_placeholder
from autotune.runners.launcher import LoadedConfig, TrialLauncher
from profiler.probes import ProbeFailed, Results
from profiler.tensors import bits, same_bits


class BaselineCheck(Check):
    """Passes a config whose outputs are close to the baseline's, and that writes nowhere else."""

    needs_all = True

    def __init__(self, launcher: TrialLauncher, options: Options, baseline: Config) -> None:
        self._launcher, self._options, self._config = launcher, options, baseline
        self._outputs = ComparedOutputs(launcher, options)
        self._baseline: LoadedConfig | None = None  # None until it has run, and after it has failed.
        self._is_steady = True
        self._passed: set[LoadedConfig] = set()

    def judge(self, loaded: LoadedConfig, result: Any) -> str | None:
        self._outputs.observe(loaded, result)
        if loaded.config.id == self._config.id:
            self._baseline = loaded
        return None

    def screen(self, configs: Sequence[LoadedConfig], fresh: Sequence[LoadedConfig]) -> Mapping[LoadedConfig, str]:
        return self.review(fresh) if self._baseline else {}

    def review(self, configs: Sequence[LoadedConfig]) -> Mapping[LoadedConfig, str]:
        if (baseline := self._baseline) is None:
            return dict.fromkeys(configs, Inexact(f"the baseline, {self._config}, does not run"))
        with self._noticing_failure():
            self._inputs, self._rules = self._outputs.prepare([baseline])
            self._expected = self._kept(self._inputs.run(baseline, {}))
            self._elsewhere = self._launcher.snapshot.changed_outside(baseline.call.named)
            self._test_steadiness(baseline)
        problems = {loaded: self._problem(loaded) for loaded in configs if loaded is not baseline}
        self._passed.update(loaded for loaded in configs if self._is_steady and not problems.get(loaded))
        return {loaded: problem for loaded, problem in problems.items() if problem}

    def recheck(self, winner: LoadedConfig) -> str | None:
        if self._baseline is None:
            return self.review([winner])[winner]
        for run in rechecks() if winner is not self._baseline else ():
            if problem := self._problem(winner):
                return type(problem)(f"on repeat {run}, after passing before: {problem}")
        if problem := self._problem_on_other_data(winner):
            return problem
        if self._is_steady and not self.was_in_vain and (reason := self._why_no_check(winner)):
            self.was_in_vain, self.recheck_on = True, self._inputs.placeholders()
            self._launcher.warn(
                f"{reason}, so no config can be shown to match the baseline. The baseline stays until the kernel is "
                "tuned on real data, which happens when a placeholder argument gets real values.",
                once="unchecked",
            )
        return None

    def checked(self, loaded: LoadedConfig) -> Checked:
        if loaded not in self._passed or self.was_in_vain:
            return "none"
        return "manual" if self._options.manual_check else "baseline"

    def _test_steadiness(self, baseline: LoadedConfig) -> None:
        if self._is_steady and (
            problem := next(filter(None, (self._problem(baseline) for _ in rechecks(least=1))), None)
        ):
            self._is_steady = False
            self._launcher.warn(
                f"the baseline, {self._config}, differs from itself between runs, and so it stays: "
                f"{problem.splitlines()[0]}",
                once="unsteady",
            )

    def _problem(self, loaded: LoadedConfig) -> str | None:
        if not self._is_steady:
            return Inexact("the baseline differs from itself between runs")
        results = self._inputs.run(loaded, {})
        if self._launcher.snapshot.changed_outside(loaded.call.named) - self._elsewhere:
            return "it writes outside its arguments, where the baseline does not"
        return self._difference(loaded, results, self._expected)

    def _problem_on_other_data(self, winner: LoadedConfig) -> str | None:
        """Zeros may hide a part that is left out, and round numbers another order of summation. Noise shows both."""
        if self._baseline in (None, winner) or (self._options.manual_check and not self._options.exact):
            return None
        if not (probes := self._inputs.probes([self._baseline, winner])):
            return None
        with contextlib.suppress(ProbeFailed):
            for seed in rechecks():
                values = {probe.name: probe.jittered(seed) for probe in probes}
                expected = self._kept(self._inputs.run(self._baseline, values))
                if problem := self._difference(winner, self._inputs.run(winner, values), expected):
                    return type(problem)(f"with noise on the inputs, {problem}")
        return None

    def _difference(self, loaded: LoadedConfig, results: Results, expected: Results) -> str | None:
        if check := self._options.manual_check:
            judge = functools.partial(check, loaded.call, {**loaded.call.named, **loaded.config})
            try:
                profiler.manual_check(_as_argument(results), _as_argument(self._kept(expected)), judge)
            except profiler.Mismatch as mismatch:
                return str(mismatch)
            return None
        with self._outputs.tolerances():
            for name, wanted in expected.items():
                if not (rules := self._rules(name)).is_close(results[name], wanted):
                    return f"{name} differs from the baseline's: {rules.describe(results[name], wanted)}"
        return None

    def _why_no_check(self, winner: LoadedConfig) -> str | None:
        return self._outputs.why_no_check(self._inputs, winner, has_outputs=bool(self._expected))

    def _kept(self, results: Results) -> Results:
        return {name: self._launcher.offloader.clone(result) for name, result in results.items()}

    @contextlib.contextmanager
    def _noticing_failure(self) -> Iterator[None]:
        try:
            yield
        except ConfigFailed:
            self._baseline = None
            raise


class ExactCheck(BaselineCheck):
    """Passes a config that passes `first`, and whose outputs have the baseline's bits."""

    def __init__(self, launcher: TrialLauncher, options: Options, baseline: Config, first: Check) -> None:
        super().__init__(launcher, options, baseline)
        self._first = first

    def prepare(self, loaded: LoadedConfig) -> None:
        self._first.prepare(loaded)

    def judge(self, loaded: LoadedConfig, result: Any) -> str | None:
        problem = self._first.judge(loaded, result)
        return super().judge(loaded, result) or problem

    def screen(self, configs: Sequence[LoadedConfig], fresh: Sequence[LoadedConfig]) -> Mapping[LoadedConfig, str]:
        # Inexact configs are timed, to tell what exactness costs.
        return _undisputed(self._first.screen(configs, fresh))

    def review(self, configs: Sequence[LoadedConfig]) -> Mapping[LoadedConfig, str]:
        wrong = _undisputed(self._first.review(configs))
        self.no_majority = self._first.no_majority
        return {**wrong, **super().review([loaded for loaded in configs if loaded not in wrong])}

    def recheck(self, winner: LoadedConfig) -> str | None:
        problem = self._first.recheck(winner) or super().recheck(winner)
        self.recheck_on = self.recheck_on or self._first.recheck_on
        return problem

    def checked(self, loaded: LoadedConfig) -> Checked:
        first = "none" if self.was_in_vain else self._first.checked(loaded)
        return first if first != "none" or self._options.checks_explicitly else super().checked(loaded)

    def deviation(self, loaded: LoadedConfig) -> float | None:
        return self._first.deviation(loaded)

    def _difference(self, loaded: LoadedConfig, results: Results, expected: Results) -> str | None:
        if results.keys() != expected.keys():
            return Inexact("it has other outputs than the baseline")
        for name, wanted in expected.items():
            if (result := results[name]).shape != wanted.shape or result.dtype != wanted.dtype:
                return Inexact(f"{name} has another shape or dtype than the baseline's")
            if not same_bits(result, wanted):
                count = int(torch.count_nonzero(bits(result) != bits(wanted.to(result.device))))
                return Inexact(f"{name} differs from the baseline's in {count} of {result.numel()} elements")
        return None

    def _why_no_check(self, winner: LoadedConfig) -> str | None:
        if reason := super()._why_no_check(winner):
            return reason
        self._launcher.reset(winner)
        inputs = self._inputs.read_only or self._inputs.tensors
        floats = [tensor for tensor in inputs.values() if tensor.is_floating_point() and tensor.numel() > 1]
        return "constant inputs show no rounding" if floats and all(map(is_placeholder, floats)) else None


def _as_argument(results: Results) -> Any:
    return next(iter(results.values())) if len(results) == 1 else tuple(results.values())


def _undisputed(problems: Mapping[LoadedConfig, str]) -> dict[LoadedConfig, str]:
    """Under `exact`, the baseline settles a dispute."""
    return {loaded: problem for loaded, problem in problems.items() if not isinstance(problem, Disputed)}

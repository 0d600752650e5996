"""Tunes the signatures of a recording in a batch worker."""

import dataclasses
import os
from functools import partial
from types import SimpleNamespace
from typing import Any

from autotune.base import tally
from autotune.batch import unpickling
from autotune.batch.loading import describe
from autotune.batch.messages import KernelResult, Outcome, Plan
from autotune.batch.recorded import Parcel, RecordedCalls, RecordedKernels
from autotune.batch.tuner import BatchTuner
from autotune.patching import patch_triton
from autotune.recording.folder import Kernel
from autotune.store.tuned_files.rows import rounded
from autotune.tuning.policy import Resolution


class ReplayTuner(BatchTuner):
    def __init__(self, plan: Plan, device: str, threads: int) -> None:
        super().__init__(plan, RecordedCalls.name, device, threads)
        source: RecordedKernels = plan.source
        recorded = [kernel for kernel, _ in source.kernels]
        if device == "cpu" and any(kernel.kind == "triton" and kernel.target is None for kernel in recorded):
            os.environ.setdefault("TRITON_INTERPRET", "1")  # As when it was recorded.
        if patches := {kernel.patch for kernel in recorded} - {""}:
            patch_triton(all_kernels="all" in patches)
        self._recorded = {kernel.id: kernel for kernel in recorded}
        self._loaded: dict[str, Any] = {}  # By id: our kernel, or why there is none.
        for kernel, recipe in source.kernels:
            try:
                self._loaded[kernel.id] = recipe if isinstance(recipe, str) else self._load(kernel, recipe)
            except (Exception, SystemExit) as error:
                self._loaded[kernel.id] = str(error) if type(error) is LookupError else describe(error)

    def tune(self, parcel: Parcel, resolutions: list[Resolution]) -> Outcome:
        kernel, recorded = self._loaded[parcel.kernel], self._recorded[parcel.kernel]
        if isinstance(kernel, str):
            return Outcome(failure=f"the kernel cannot be loaded: {kernel}")
        if isinstance(sample := parcel.sample, str):
            if kernel.tuner.spec.call_site and "holds addresses" in sample:  # It needs no winner, even under strict.
                return Outcome(remarks=[f"{recorded.name} is left as it is: {sample}"])
            return Outcome(failure=f"the call cannot be rebuilt: {sample}")
        try:
            call = unpickling.call_from(sample, parcel.facts, self._device if recorded.kind == "triton" else None)
        except Exception as error:
            return Outcome(failure=f"the call cannot be rebuilt: {describe(error)}")

        # A Triton launch that is not safe to tune may not be safe to make alone either.
        run = (
            partial(call.launch, kernel)
            if call.grid is None
            else partial(kernel.resolve, call.grid, call.args, call.kwargs)
        )
        kernels = [each for each in self._loaded.values() if not isinstance(each, str)]
        outcome = self._outcome(run, kernels, SimpleNamespace(call=parcel.shape[0]), resolutions)
        own = recorded.name, kernel.tuner.spec.code.digest
        return dataclasses.replace(outcome, results=[_weighted(each, own, parcel.calls) for each in outcome.results])

    def _remark(self, resolution: Resolution) -> str | None:
        if resolution.report.source == "fallback" and (reason := tally.why_left(resolution.key.kernel)):
            return f"{resolution.key.kernel} is left as it is: {reason}"
        return super()._remark(resolution) if self._kernel_of(resolution) else None

    def _load(self, recorded: Kernel, recipe: Any) -> Any:
        kernel = unpickling.kernel_from(recorded, recipe)
        self._add(kernel, self._device if recorded.kind == "triton" or recorded.on_gpu else "cpu", "")
        return kernel


def _weighted(result: KernelResult, own: tuple[str, str], calls: int) -> KernelResult:
    """The result, with what it takes to say what tuning has bought."""
    if (entry := result.entry) is None or result.row is None:
        return result
    row = result.row | {"baseline_us": entry.gain and rounded(entry.gain * result.row["us"])}
    is_own = (entry.key.kernel, entry.key.code) == own  # Not a kernel that it calls.
    return dataclasses.replace(result, row=row, entry=dataclasses.replace(entry, calls=calls) if is_own else entry)

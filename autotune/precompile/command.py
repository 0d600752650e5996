"""Loads a recording's kernels with no GPU, plans their binaries, builds them and writes the folder."""

import json
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import as_completed
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from autotune.backends.triton.binaries import folder
from autotune.base import settings
from autotune.base.errors import BadInput, first_line
from autotune.base.progress import ProgressBar
from autotune.base.text import clipped, count
from autotune.batch import unpickling
from autotune.batch.loading import describe
from autotune.patching import patch_triton
from autotune.precompile.plan import Job, KernelPlan, TooMany
from autotune.recording.folder import Kernel, Recording, Signature
from autotune.runners.compile_pool import CompilePool
from profiler.device import triton_device

MOST_BINARIES = 5000
Lines = list[tuple[Signature, dict[str, Any]]]


@dataclass
class Result:
    built: dict[str, dict[str, Any]] = field(default_factory=dict)  # By kernel, and then by Triton's hash.
    remarks: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    size: int = 0


def precompile(recording: Recording, out: Path, say: Callable[[str], None]) -> Result:
    """This takes over the process's Triton, so call it in a process of its own."""
    folder.require_replaceable(out)
    result = Result()
    by_gpu = _triton_kernels(recording, result)
    for variable in settings.BINARIES, settings.RECORD, "TRITON_INTERPRET":
        os.environ.pop(variable, None)
    from autotune.backends.triton.binaries import collecting, offline

    gpus = [offline.RecordedGpu(first.device, first.target or (), first.properties or {}) for first, *_ in by_gpu]
    (driver := offline.OfflineDriver(gpus)).install()
    collecting.NotingCache.install()
    if patches := {kernel.patch for kernels in by_gpu for kernel in kernels} - {""}:
        patch_triton(all_kernels="all" in patches)
    plans: list[list[KernelPlan]] = []
    lines = _lines_by_kernel(recording)
    for index, kernels in enumerate(by_gpu):
        driver.set_device(index)
        plans.append([])
        for plan in _loaded(recording, kernels, result, lambda: MOST_BINARIES - _planned(plans)):
            plans[-1].append(plan)
            _fill(plan, lines.pop(plan.recorded.id, []), plans, result)
    every = [plan for group in plans for plan in group]
    if untuned := [p.recorded.name for p in every if p.choices and p.choices.is_empty and p.recorded.configs > 1]:
        problem = "Only fallbacks are built, since no winner is stored for this code, GPU and compiler"
        result.remarks.append(f"{problem}: {', '.join(untuned)}")
    say(f"Building {count(_planned(plans), 'binary', 'binaries')} on {count(settings.compile_threads(), 'core')}")
    for index, group in enumerate(plans):
        driver.set_device(index)
        with CompilePool(triton_device(), None) as pool:
            built = _build(group, pool, result)
            try:
                collecting.build_helpers(gpus[index].target[0], built, pool)
            except Exception as error:
                result.failures.append(f"Triton's C helpers are left out: {first_line(error)}")
    if result.built:
        result.size = folder.write(out, collecting.items([k for each in result.built.values() for k in each.values()]))
    return result


def _triton_kernels(recording: Recording, result: Result) -> list[list[Kernel]]:
    """The kernels that Triton compiled, for each GPU."""
    by_gpu: dict[str, list[Kernel]] = {}
    for kernel in {signature.kernel.id: signature.kernel for signature in recording.signatures}.values():
        if kernel.target and kernel.properties:
            by_gpu.setdefault(json.dumps([kernel.device, kernel.target]), []).append(kernel)
        elif kernel.target:
            raise BadInput(f"{recording.folder} does not hold the limits of its GPU; record it again")
        else:
            reason = "it ran in Triton's interpreter" if kernel.kind == "triton" else "it is not a Triton kernel"
            result.remarks.append(f"{kernel.name} is left out: {reason}")
    if not by_gpu:
        reasons = clipped("; ".join(result.remarks), 300) or "it has no calls"
        raise BadInput(f"{recording.folder} has no kernel that Triton compiled for a GPU: {reasons}")
    return list(by_gpu.values())


def _loaded(
    recording: Recording, kernels: Sequence[Kernel], result: Result, room: Callable[[], int]
) -> Iterator[KernelPlan]:
    for recorded in kernels:
        try:
            kernel = unpickling.kernel_from(recorded, recording.recipe_of(recorded))
            if kernel.tuner.spec.code.digest != recorded.code:
                result.remarks.append(f"{recorded.name} has changed since it was recorded; its present code is built")
        except (Exception, SystemExit) as error:
            reason = str(error) if type(error) is LookupError else describe(error)
            result.failures.append(f"{recorded.name} cannot be loaded: {reason}")
        else:
            yield KernelPlan(recording, recorded, kernel, room())


def _lines_by_kernel(recording: Recording) -> dict[str, Lines]:
    found: dict[str, Lines] = {}
    for signature, line in recording.calls():
        if "grid" in line and isinstance(line.get("arguments"), dict):  # The recording has warned of any other.
            found.setdefault(signature.kernel.id, []).append((signature, line))
    return found


def _fill(plan: KernelPlan, lines: Lines, plans: Sequence[Sequence[KernelPlan]], result: Result) -> None:
    name = plan.recorded.name
    try:
        plan.add(lines)
    except TooMany:
        largest = max((each for group in plans for each in group), key=lambda each: len(each.jobs))
        raise _refusal(largest if _planned(plans) > MOST_BINARIES else plan) from None
    result.failures += [f"a call of {name} cannot be made again: {problem}" for problem in plan.problems]
    if plan.settings:
        result.remarks.append(f"{name} is built for only the recorded values of {', '.join(plan.settings)}")


def _refusal(plan: KernelPlan) -> BadInput:
    configs = count(len({job.config.id for job in plan.jobs.values()}), "config")
    sizes = f", each for the specialisations of {clipped(', '.join(plan.varied), 200)}" * bool(plan.varied)
    return BadInput(
        f"serving could need more than {MOST_BINARIES:,} binaries, which is the limit. {plan.recorded.name} has "
        f"{configs}{sizes}. Keep fewer configs with --max-configs, on run or export, or list the integers that vary in "
        "the kernel's do_not_specialize."
    )


def _planned(plans: Sequence[Sequence[KernelPlan]]) -> int:
    return sum(len(plan.jobs) for group in plans for plan in group)


def _build(plans: Sequence[KernelPlan], pool: CompilePool, result: Result) -> list[Any]:
    """Build all jobs, and then those that serving would go on to where one has failed."""
    outcomes: dict[Job, Any] = {}
    with ProgressBar(delay=1, log_every=30) as bar:
        while waiting := [(plan, job) for plan in plans for job in plan.jobs.values() if job not in outcomes]:
            builds = {pool.submit(p.backend.build_binary, job.config, job.request.call): job for p, job in waiting}
            for build in as_completed(builds):
                outcomes[builds[build]] = build.exception() or build.result()
                bar.update("binaries", len(outcomes), lambda: _planned([plans]))
            for plan in plans:
                _go_on_after_failures(plan, outcomes)
    for plan in plans:
        _account_for(plan, outcomes, result)
    return [outcome for outcome in outcomes.values() if not isinstance(outcome, BaseException)]


def _go_on_after_failures(plan: KernelPlan, outcomes: dict[Job, Any]) -> None:
    for job in list(plan.jobs.values()):
        # Any other error at a size that was never recorded is taken to mean that the kernel does not support the size.
        is_too_large = type(error := outcomes[job]).__name__ == "OutOfResources"
        if job.is_default and isinstance(error, BaseException) and (job.is_recorded or is_too_large):
            try:
                plan.add_after(job)
            except TooMany:
                raise _refusal(plan) from None


def _account_for(plan: KernelPlan, outcomes: dict[Job, Any], result: Result) -> None:
    name, errors, is_served = plan.recorded.name, Counter[str](), False
    for job in plan.jobs.values():
        if isinstance(outcome := outcomes[job], BaseException):
            errors[type(outcome).__name__ + ": " + clipped((str(outcome).strip().splitlines() or [""])[-1], 200)] += 1
        else:
            result.built.setdefault(name, {})[outcome.hash] = outcome
            is_served |= job.is_recorded
    if errors:
        failed = count(sum(errors.values()), "binary", "binaries")
        lines = result.remarks if is_served else result.failures
        lines.append(f"{name}: {failed} cannot be built, here or in serving. {errors.most_common(1)[0][0]}")

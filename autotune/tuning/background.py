"""The mode "background": a call with no winner launches a prediction, and later calls tune in small slices.

A slice is an ordinary tuning that resumes the key's entry with a config or two. So it needs nothing of an earlier call.
"""

import dataclasses
import itertools
import threading
import time
from collections.abc import Callable

from autotune.base import forks
from autotune.base.bounded import remember
from autotune.core.config import Config
from autotune.core.results import TuningError
from autotune.core.times import REJECTIONS
from autotune.runners import locks
from autotune.runners.request import Slice
from autotune.tuning import background_job
from autotune.tuning.background_job import Job
from autotune.tuning.cache_policy import CONSENSUS, CacheLookup
from autotune.tuning.lookup import first_that_compiles
from autotune.tuning.predictions import ranked_configs
from autotune.tuning.request import Request
from autotune.tuning.winners import Selection

_SHARE_OF_TIME = 0.045  # Under 5%, with room for the cold calls that follow a slice.
_USUAL_SLICE_SECONDS = 0.03
_QUORUM = 3  # The first slice has this many configs, so that they can outvote one of them.
_RECENT_SECONDS = 1.0
_PATIENCE = 8  # Turns that are passed up, to wait for real data, or for a call that gets the binaries that were built.

Tune = Callable[[Request], Selection | None]


class _Turns:
    """Lets one slice run at a time, and only with time that the process has earned."""

    def __init__(self) -> None:
        self.reset()
        forks.in_child(self, _Turns.reset)

    def reset(self) -> None:
        self.lock, self.next = threading.Lock(), 0.0

    def wait_after(self, seconds: float) -> None:
        self.next = time.monotonic() + seconds / _SHARE_OF_TIME


_turns = _Turns()


class Background:
    """One kernel's jobs. `tune` makes a tuning, or a slice of one, and gives None if the slice came to nothing."""

    def __init__(self, tune: Tune) -> None:
        self._tune = tune
        self._jobs: dict[str, Job] = {}
        forks.in_child(self, Background.clear)

    def clear(self) -> None:
        self._jobs.clear()

    def select(self, request: Request) -> Selection:
        job = self._jobs.get(request.key.id)
        if job is None or job.request.policy is not request.policy or (request.cached.can_recheck and not job.rechecks):
            job = None
        fallback = _fallback(request, job)
        assert fallback.compiled is not None
        if job is None:
            remember(self._jobs, request.key.id, job := Job(request, fallback.config, fallback.compiled.kernel))
            if not _turns.next:
                _turns.wait_after(_USUAL_SLICE_SECONDS)
        elif _is_due(job) and not request.spec.cannot_measure_reason(request.call) and _turns.lock.acquire(False):
            started = time.monotonic()
            try:
                if winner := self._take_turn(request, job, fallback):
                    self._jobs.pop(request.key.id, None)
                    job.stop()
                    return winner
            finally:
                _turns.wait_after(time.monotonic() - started)
                _turns.lock.release()
            fallback = _fallback(dataclasses.replace(request), job)  # The slice may have shown it to be wrong.
        return dataclasses.replace(fallback, key_id=request.key.id, wants_call=lambda: _counts_and_is_due(job))

    def _take_turn(self, request: Request, job: Job, fallback: Selection) -> Selection | None:
        """Make a slice. Returns the winner if the search has ended."""
        job.follow(cached := request.look_up(reload=True))
        if request.accepts(cached) or job.is_exhausted:  # Another rank has finished it, or there is no more to try.
            return self._tune(request)
        if cached.entry is not None and cached.revision != request.cached.revision:  # Another rank has made a slice.
            with request.winners.tuning_lock(request.key):
                request.winners.replace_entry(request.key, cached.entry, own=False)
        assert fallback.compiled is not None
        if fallback.compiled.kernel is not job.binary:  # Its sizes or alignments need other binaries.
            job.unlike += 1
            if job.unlike > _PATIENCE * _PATIENCE or fallback.config.id != job.fallback.id:
                job.fallback, job.unlike = fallback.config, 0
                job.build_for(request, fallback.compiled.kernel)
            return None
        if not (configs := _configs_for_slice(job, cached)):
            return None
        job.unlike = 0
        part = Slice(configs, job.built, len(configs) == len(job.waiting), needs_real_data=job.in_vain < _PATIENCE)
        try:
            made = self._tune(dataclasses.replace(request, slice=part))
        except TuningError as error:
            if not error.report.trials or any(trial.status == "fault" for trial in error.report.trials):
                raise
        else:
            if made is None:
                job.in_vain += 1
                return None
        cached = request.look_up(reload=False)
        job.finish(configs, cached)
        if not request.accepts(cached) or (job.rechecks and job.waiting):
            return None
        return self._tune(dataclasses.replace(request, afresh=True)) if _is_disputed(cached) else request.select(cached)


def _fallback(request: Request, job: Job | None) -> Selection:
    """The job's fallback for as long as it may run, so that results change only once; otherwise the prediction."""
    cached = request.cached
    kept = request.allowed.find(job.fallback.encoded, job.fallback.id) if job else None
    first = [kept] if kept is not None and not cached.is_known_bad(kept) and not request.is_broken(kept) else []
    # Slices may have left a best that no check has confirmed.
    last = [cached.best] if cached.best is not None and cached.records[cached.best.id].checked == "none" else []
    predicted = (config for config in ranked_configs(request) if config not in last)
    return first_that_compiles(request, itertools.chain(first, predicted, last))


def _configs_for_slice(job: Job, cached: CacheLookup) -> list[Config]:
    ready = job.ready()
    has_voters = cached.best is not None and cached.records[cached.best.id].checked != "none"
    wanted = 1 if has_voters or job.tried or not cached.settings.check.startswith(CONSENSUS) else _QUORUM
    return ready[:wanted] if len(ready) >= min(wanted, len(job.waiting)) else []


def _is_disputed(cached: CacheLookup) -> bool:
    """Whether the first configs may have outvoted a majority that came one at a time."""
    statuses: list[str] = [record.status for record in cached.records.values()]
    return cached.settings.check.startswith(CONSENSUS) and sum(map(statuses.count, REJECTIONS)) >= statuses.count("ok")


def _counts_and_is_due(job: Job) -> bool:
    job.calls += 1
    job.last_call = time.monotonic()
    return job.last_call >= _turns.next and _is_due(job)


def _is_due(job: Job) -> bool:
    """Whether there is time for a slice, and this is the costliest job that is being called and could make one."""
    if (now := time.monotonic()) < _turns.next or not locks.is_idle() or not job.can_go_on:
        return False
    with background_job.threads.changed:
        rivals = [other for other in background_job.jobs if now - other.last_call < _RECENT_SECONDS]
    return not any(other.cost > job.cost and other.can_go_on for other in rivals)

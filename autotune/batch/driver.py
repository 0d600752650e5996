"""Hands out shapes, and takes in what comes of them. Every shape is tuned once on each model of device."""

from __future__ import annotations

import contextlib
import time
from collections import Counter, deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from autotune.base import log, settings
from autotune.batch.messages import Lost, Outcome, Pool, Site, Stamp
from autotune.batch.op import Op, Shape, show, sort_key
from autotune.batch.output import Output, ProfileFile
from autotune.batch.progress import RunProgress
from autotune.core.entry import Entry
from autotune.store.cache import FileStore
from autotune.store.tuned_files.rows import slot

_POLL_SECONDS = 0.1
_MOST_LOSSES = 3  # Of one shape, which may be what brings the nodes down.
_PATIENCE_SECONDS = 300  # With nothing being tuned, for a worker to start or for a lost one to be replaced.


@dataclass
class Summary:
    """A shape counts once for each model of device."""

    tuned: int = 0
    already_done: int = 0
    failures: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)


@dataclass
class _Queue:
    shapes: deque[Shape]
    idle: list[Hashable] = field(default_factory=list)


class Driver:
    def __init__(
        self, op: Op, shapes: Sequence[Shape], output: Output, profile: ProfileFile | None, *, retune: bool = False
    ) -> None:
        self._op, self._output, self._profile, self._retune = op, output, profile, retune
        # The largest go first: a bucket is then measured at its top, and the run does not end on one long shape.
        self._shapes = sorted(shapes, key=sort_key(op), reverse=True)
        self._queues: dict[Site, _Queue] = {}
        self._sites: dict[Hashable, Site] = {}
        self._busy: dict[Hashable, Shape] = {}
        self._losses: Counter[tuple[Site, Shape]] = Counter()
        self._profiled: set[Stamp] = set()
        self._any_lost = False
        self._last_active = time.monotonic()
        self.summary = Summary()

    def run(self, pool: Pool) -> None:
        with contextlib.ExitStack() as cleanup:
            progress = cleanup.enter_context(contextlib.closing(RunProgress()))
            cleanup.callback(self._output.save)
            while True:
                for worker, reply in pool.replies(_POLL_SECONDS):
                    if isinstance(reply, Site):
                        self._welcome(worker, reply)
                    elif isinstance(reply, Lost):
                        self._lose(worker, reply.reason)
                    else:
                        self._take(worker, reply)
                self._hand_out(pool)
                self._output.save_if_due()
                if self._is_over(pool):
                    return
                if self._queues:
                    failed = len(self.summary.failures)
                    total = len(self._shapes) * len(self._queues) - self.summary.already_done
                    progress.show(self.summary.tuned + failed, total, failed)

    def _welcome(self, worker: Hashable, site: Site) -> None:
        if site not in self._queues:
            if any(other.places == site.places for other in self._queues):  # Their rows would replace each other.
                log.warn(f"{worker} is not used: it has other code or another compiler than the first {site.name}")
                return
            done = set() if self._retune else self._output.done_at(site)
            self._queues[site] = _Queue(deque(shape for shape in self._shapes if shape not in done))
            self.summary.already_done += len(self._shapes) - len(self._queues[site].shapes)
        self._sites[worker] = site
        self._queues[site].idle.append(worker)

    def _lose(self, worker: Hashable, reason: str) -> None:
        log.warn(f"{worker} cannot be used: {reason}", once=(str(worker), reason))
        self._any_lost = True
        if (site := self._sites.pop(worker, None)) is None:
            return
        if (shape := self._busy.pop(worker, None)) is None:
            self._queues[site].idle.remove(worker)
            return
        self._losses[site, shape] += 1
        if self._losses[site, shape] < _MOST_LOSSES:
            self._queues[site].shapes.append(shape)
        else:
            self._fail(site, shape, f"{_MOST_LOSSES} workers were lost while they tuned it")

    def _take(self, worker: Hashable, outcome: Outcome) -> None:
        site, shape = self._sites[worker], self._busy.pop(worker)
        self._queues[site].idle.append(worker)
        self.summary.faults += [f"{self._title(site, shape)}: {fault}" for fault in outcome.faults]
        for remark in outcome.remarks:
            log.warn(f"{self._title(site, shape)}: {remark}", once=remark)
        for finding in outcome.findings:
            if finding.entry is not None:
                _keep(finding.entry)
            if self._profile is not None and finding.trials:
                signature = slot(finding.trials[0])
                if finding.measured or not (signature in self._profiled or self._output.has(signature)):
                    self._profile.append(finding.trials)
                self._profiled.add(signature)
        if outcome.failure is not None:
            self._fail(site, shape, outcome.failure)
        else:
            self._output.add(site, shape, outcome.findings)
            self.summary.tuned += 1

    def _hand_out(self, pool: Pool) -> None:
        for queue in self._queues.values():
            while queue.idle and queue.shapes:
                worker = queue.idle.pop()
                self._busy[worker] = queue.shapes.popleft()
                pool.send(worker, self._busy[worker])

    def _is_over(self, pool: Pool) -> bool:
        if self._busy or (pool.is_starting and not self._queues):
            self._last_active = time.monotonic()
            return False
        is_patient = time.monotonic() < self._last_active + _PATIENCE_SECONDS
        if pool.is_starting:  # It may have another model of device, or a broken one that will never answer.
            if is_patient:
                return False
            self.summary.failures.append(f"a worker was given up, since it did not start in {_PATIENCE_SECONDS} s")
        if not self._queues and self._any_lost:
            self.summary.failures.append("every shape: no worker could be started")
            return True
        stranded = {site: queue.shapes for site, queue in self._queues.items() if queue.shapes}
        if not self._queues or (stranded and pool.can_grow and is_patient):  # At first, nodes may be queued for hours.
            log.warn("waiting for workers to join the cluster", once=(self, self._last_active))
            return False
        for site, shapes in stranded.items():
            for shape in shapes:
                self._fail(site, shape, f"no worker with {site.name} is left")
        return True

    def _fail(self, site: Site, shape: Shape, reason: str) -> None:
        self.summary.failures.append(f"{self._title(site, shape)}: {reason}")

    def _title(self, site: Site, shape: Shape) -> str:
        return show(self._op, shape) + (f" on {site.name}" if len(self._queues) > 1 else "")


def _keep(entry: Entry) -> None:
    """Put an entry from another machine in this one's cache, for `export` and `report`."""
    store = FileStore(settings.cache_dir())
    if (present := store.commit(entry.key, entry)).records != entry.records:
        store.commit(entry.key, entry.following(present))

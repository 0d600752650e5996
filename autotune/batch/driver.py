"""The driver, which hands shapes to workers and collects their results. Each shape is tuned once on each GPU model."""

import contextlib
import datetime
import math
import time
from collections import Counter, deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from autotune.base import log, settings
from autotune.base.progress import ProgressBar
from autotune.batch.messages import DeviceGroup, Lost, Outcome, Pool, Results, RowVersion
from autotune.batch.op import Op, Shape, show, sort_key
from autotune.batch.output import ProfileFile
from autotune.batch.recorded import RecordedCalls
from autotune.core.entry import Entry
from autotune.store.cache import FileStore
from autotune.store.tuned_files.rows import slot

_POLL_SECONDS = 0.1
_MOST_LOSSES = 3  # Workers lost on one shape, which may itself be crashing the nodes.
_MOST_RESTARTS = 64  # For one shape, on a GPU in exclusive-process mode, where each faulty config costs one or two.
_TIMEOUT_SECONDS = 300  # How long an idle run waits for a worker to start, or for a lost worker's replacement.


@dataclass
class Summary:
    """The totals of a run. A shape counts once for each model of device."""

    tuned: int = 0
    already_done: int = 0
    left: int = 0  # When the time was up.
    failures: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)


@dataclass
class _Queue:
    shapes: deque[Shape]
    idle: list[Hashable] = field(default_factory=list)


class Driver:
    """After `max_seconds` from the first worker's start, it saves what is done, and stops."""

    def __init__(
        self,
        op: Op,
        shapes: Sequence[Shape],
        output: Results,
        profile: ProfileFile | None,
        *,
        retune: bool = False,
        max_seconds: float = math.inf,
    ) -> None:
        self._op, self._output, self._profile, self._retune = op, output, profile, retune
        self._recorded, self._max_seconds = op if isinstance(op, RecordedCalls) else None, max_seconds
        # The largest go first: a bucket is then measured at its top, and the run does not end on one long shape.
        self._shapes = list(shapes) if self._recorded else sorted(shapes, key=sort_key(op), reverse=True)
        self._queues: dict[DeviceGroup, _Queue] = {}
        self._groups: dict[Hashable, DeviceGroup] = {}
        self._busy: dict[Hashable, Shape] = {}
        self._losses: Counter[tuple[DeviceGroup, Shape]] = Counter()
        self._restarts: Counter[tuple[DeviceGroup, Shape]] = Counter()
        self._profiled: set[RowVersion] = set()
        self._any_lost = False
        self._started = 0.0  # When the first worker was ready.
        self._last_active = time.monotonic()
        self.summary = Summary()

    def run(self, pool: Pool) -> None:
        with contextlib.ExitStack() as cleanup:
            progress = cleanup.enter_context(ProgressBar(log_every=30.0))
            cleanup.callback(self._output.save)
            while True:
                for worker, reply in pool.replies(_POLL_SECONDS):
                    if isinstance(reply, DeviceGroup):
                        self._add_worker(worker, reply)
                    elif isinstance(reply, Lost):
                        self._remove_worker(worker, reply.reason)
                    else:
                        self._record(worker, reply)
                if self._started and time.monotonic() > self._started + self._max_seconds:
                    self.summary.left = len(self._busy) + sum(len(queue.shapes) for queue in self._queues.values())
                    return
                self._assign(pool)
                self._output.save_if_due()
                if self._is_over(pool):
                    return
                if self._queues:
                    self._show_progress(progress)

    def _show_progress(self, bar: ProgressBar) -> None:
        """The counts leave out the shapes that were done before this run, which would spoil the estimate."""
        self._started = self._started or time.monotonic()
        failed, total = len(self.summary.failures), len(self._shapes) * len(self._queues) - self.summary.already_done
        done, text = self.summary.tuned + failed, f"shapes, {failed} failed" if failed else "shapes"
        if 0 < done < total:
            left = (time.monotonic() - self._started) / done * (total - done)
            text += f", about {datetime.timedelta(seconds=round(left))} left"
        bar.update(text, done, lambda: total)

    def _add_worker(self, worker: Hashable, group: DeviceGroup) -> None:
        if group not in self._queues:
            if any(other.places == group.places for other in self._queues):  # Their rows would replace each other.
                log.warn(f"{worker} is not used: it has other code or another compiler than the first {group.name}")
                return
            done = set() if self._retune else self._output.done_at(group)
            self._queues[group] = _Queue(deque(shape for shape in self._shapes if shape not in done))
            self.summary.already_done += len(self._shapes) - len(self._queues[group].shapes)
        self._groups[worker] = group
        self._queues[group].idle.append(worker)

    def _remove_worker(self, worker: Hashable, reason: str) -> None:
        log.warn(f"{worker} cannot be used: {reason}", once=(str(worker), reason))
        self._any_lost = True
        if (group := self._groups.pop(worker, None)) is None:
            return
        if (shape := self._busy.pop(worker, None)) is None:
            self._queues[group].idle.remove(worker)
            return
        self._losses[group, shape] += 1
        if self._losses[group, shape] < _MOST_LOSSES:
            self._queues[group].shapes.append(shape)
        else:
            self._fail(group, shape, f"{_MOST_LOSSES} workers were lost while they tuned it")

    def _record(self, worker: Hashable, outcome: Outcome) -> None:
        group, shape = self._groups[worker], self._busy.pop(worker)
        self._queues[group].idle.append(worker)
        self._restarts[group, shape] += outcome.can_resume
        if outcome.can_resume and self._restarts[group, shape] <= _MOST_RESTARTS:
            self._queues[group].shapes.appendleft(shape)
            return
        self.summary.faults += [f"{self._title(group, shape)}: {fault}" for fault in outcome.faults]
        for remark in outcome.remarks:
            log.warn(f"{self._title(group, shape)}: {remark}", once=remark)
        for result in outcome.results:
            if result.entry is not None:
                _keep(result.entry)
            if self._profile is not None and result.trials:
                signature = slot(result.trials[0])
                if result.measured or not (signature in self._profiled or self._output.has(signature)):
                    self._profile.append(result.trials)
                self._profiled.add(signature)
        if outcome.failure is not None:
            self._fail(group, shape, outcome.failure)
        else:
            self._output.add(group, shape, outcome.results)
            self.summary.tuned += 1

    def _assign(self, pool: Pool) -> None:
        for queue in self._queues.values():
            while queue.idle and queue.shapes:
                worker = queue.idle.pop()
                shape = self._busy[worker] = queue.shapes.popleft()
                pool.send(worker, self._recorded.parcel(shape) if self._recorded else shape)

    def _is_over(self, pool: Pool) -> bool:
        if self._busy or (pool.is_starting and not self._queues):
            self._last_active = time.monotonic()
            return False
        may_wait = time.monotonic() < self._last_active + _TIMEOUT_SECONDS
        if pool.is_starting:  # It may have another model of device, or a broken one that will never answer.
            if may_wait:
                return False
            self.summary.failures.append(f"a worker was given up, since it did not start in {_TIMEOUT_SECONDS} s")
        if not self._queues and self._any_lost:
            self.summary.failures.append("every shape: no worker could be started")
            return True
        stranded = {group: queue.shapes for group, queue in self._queues.items() if queue.shapes}
        if not self._queues or (stranded and pool.can_grow and may_wait):  # At first, nodes may be queued for hours.
            log.warn("waiting for workers to join the cluster", once=(self, self._last_active))
            return False
        for group, shapes in stranded.items():
            for shape in shapes:
                self._fail(group, shape, f"no worker with {group.name} is left")
        return True

    def _fail(self, group: DeviceGroup, shape: Shape, reason: str) -> None:
        self.summary.failures.append(f"{self._title(group, shape)}: {reason}")

    def _title(self, group: DeviceGroup, shape: Shape) -> str:
        title = self._recorded.title(shape) if self._recorded else show(self._op, shape)
        return title + (f" on {group.name}" if len(self._queues) > 1 else "")


def _keep(entry: Entry) -> None:
    """Put an entry from another machine in this one's cache, for `export` and `report`."""
    store = FileStore(settings.cache_dir())
    if (present := store.commit(entry.key, entry)).records != entry.records:
        store.commit(entry.key, entry.following(present))

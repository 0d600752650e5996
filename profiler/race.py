"""The race, which finds the fastest of many configs in few runs.

Configs run in rounds, and are compared only within a round, where all meet the same clocks and the same
competition for the device. A config drops out as soon as a rule below says that it has lost.
"""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from profiler.timing import Timing

# Slow start: how far above its true time a config may be on its first, second, third... run, while clocks ramp
# up and caches fill. On one recorded AMD card the first run is up to 4.3 times slow.
_SLOW_START = (4.5, 3.0, 1.8, 1.35, 1.25)
# Hiccup: a single run proves nothing if a scheduler's time slice could explain it.
_HICCUP_US = 4000.0
# Steady: two runs this close show that the slow start is over. Losing both by the margin is then enough.
_STEADY, STEADY_MARGIN = 1.02, 1.2
# Sweep: in the final, it is enough to lose this many rounds in a row, each by more than the device wanders.
_SWEEP = 3
# Tie: a difference this small is not worth more device time.
_TIE = 1.005
# Time up: the final ends after this many rounds, or when the leader has had this many runs, or this long, in it.
_MOST_ROUNDS, _MOST_RUNS, _LONGEST_FINAL_US = 26, 64, 100_000.0
# Short kernels run several times a turn: the timer's resolution and jitter are large beside them.
_LEAST_TURN_US, _MOST_RUNS_A_TURN = 100.0, 8


@dataclass(eq=False)
class Lane:
    """A config in the race. `sample(n)` returns the microseconds of n more runs, or [] if the config has failed."""

    sample: Callable[[int], list[float]]
    turns: list[float] = field(default_factory=list)
    failed: bool = False
    us: float = math.inf
    spread_us: float | None = None

    def take_turn(self) -> None:
        if runs := self.sample(self.runs_a_turn):
            self.turns.append(max(statistics.median(runs), 1e-3))
        self.failed = not runs

    @property
    def runs_a_turn(self) -> int:
        return min(math.ceil(_LEAST_TURN_US / self.turns[-1]), _MOST_RUNS_A_TURN) if self.turns else 1

    @property
    def warm(self) -> bool:
        steady = len(self.turns) > 1 and max(self.turns[-2:]) <= _STEADY * min(self.turns[-2:])
        return steady or len(self.turns) > len(_SLOW_START)

    @property
    def margin(self) -> float:
        """The factor by which this lane must be slower than another to have clearly lost."""
        return STEADY_MARGIN if self.warm else _SLOW_START[len(self.turns) - 1]

    @property
    def wander(self) -> float:
        """The ratio of this lane's slowest time to its fastest, after the first run. A smaller lead may be drift."""
        return min(max(self.turns[1:]) / min(self.turns[1:]), STEADY_MARGIN)

    def clearly_behind(self, rival: Sequence[float]) -> bool:
        """Whether this lane clearly lost its last two rounds to `rival`. A brief slowdown cannot explain both."""
        if len(self.turns) == 1 and self.turns[0] - rival[-1] < _HICCUP_US:
            return False
        return all(ours > self.margin * theirs for ours, theirs in zip(self.turns[:-3:-1], rival[::-1], strict=False))


def run_heats(lanes: Sequence[Lane], cutoff: float = math.inf) -> None:
    """Run each lane until it is warm, or is clearly slower than another or than `cutoff`."""
    _race(lanes, cutoff, final=False)


def run_final(lanes: Sequence[Lane]) -> None:
    """Race again the lanes that the heats left in doubt, until a lane has won. The winner gets the lowest `us`."""
    lanes = [lane for lane in lanes if not lane.failed]
    while lanes:
        best = min(lane.us for lane in lanes)
        finalists = [lane for lane in lanes if lane.us <= best * lane.margin]
        if winner := _race(finalists, math.inf, final=True):
            for lane in lanes:
                if lane not in finalists:  # This lane was already behind before the device slowed down.
                    lane.us = max(lane.us, winner.us * _TIE)
            return
        lanes = [lane for lane in lanes if not lane.failed]


def _race(lanes: Sequence[Lane], cutoff: float, *, final: bool) -> Lane | None:
    running, leader = list(lanes), None
    handicap: dict[Lane, float] = {}  # Each lane's time over the leader's, when they last met.
    for rounds in range(1, _MOST_ROUNDS + 1):
        for lane in running:
            lane.take_turn()
        if not (running := [lane for lane in running if not lane.failed]):
            return None
        recent = rounds if final else min(rounds, 2)
        pace = [min(times) for times in zip(*(lane.turns[-recent:] for lane in running), strict=True)]
        standing = {lane: statistics.median(_ratios(lane.turns, pace)) for lane in running}
        leader = min(running, key=standing.__getitem__)
        handicap |= {lane: standing[lane] / standing[leader] for lane in running}
        running = [lane for lane in running if not _is_out(lane, leader, rounds, cutoff, final)]
        all_warm = all(lane.warm for lane in running)
        is_spent = rounds * leader.runs_a_turn >= _MOST_RUNS or sum(leader.turns[-rounds:]) >= _LONGEST_FINAL_US
        time_up = rounds >= _SWEEP and is_spent
        if all_warm and (not final or len(running) == 1 or time_up):
            break
    assert leader is not None
    _write_times([lane for lane in lanes if not lane.failed], leader, handicap)
    return leader


def _is_out(lane: Lane, leader: Lane, rounds: int, cutoff: float, final: bool) -> bool:
    if lane.clearly_behind([cutoff] * 2):
        return True
    if lane is leader or (final and rounds < 2):
        return False
    if lane.clearly_behind(leader.turns[-rounds:]):
        return True
    if not final or rounds < _SWEEP:
        return False
    ratios = _ratios(lane.turns, leader.turns[-_SWEEP:])
    return lane.warm and min(ratios) * _TIE > max(lane.wander, leader.wander)


def _ratios(turns: Sequence[float], others: Sequence[float]) -> list[float]:
    return [ours / theirs for ours, theirs in zip(turns[-len(others) :], others, strict=True)]


def _write_times(lanes: Sequence[Lane], leader: Lane, handicap: dict[Lane, float]) -> None:
    """Set each lane's `us` to its median without slow starts and bursts, but never below a lane that beat it."""
    for lane in lanes:
        calm = Timing(tuple(us for us in lane.turns if us <= STEADY_MARGIN * min(lane.turns)))
        lane.us, lane.spread_us = calm.median_us, calm.spread_us if len(calm.samples) > 1 else None
    for lane in lanes:
        if lane is not leader and lane.us <= leader.us:
            lane.us = max(leader.us * handicap[lane], math.nextafter(leader.us, math.inf))

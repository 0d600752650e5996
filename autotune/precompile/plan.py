"""Lists the binaries that one recorded kernel can need, without compiling any."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from autotune.batch import unpickling
from autotune.batch.loading import describe
from autotune.core.config import Config
from autotune.precompile.configs import Choices
from autotune.precompile.layouts import Kind, Place, Point, RecordedCall, hollow, shown
from autotune.precompile.sizes import Variation, doubled, variation_of
from autotune.recording.folder import Kernel, Recording, Signature
from autotune.tuning.policy import Policy
from autotune.tuning.request import Request

Calls = Sequence[tuple[Signature, RecordedCall]]
MakeRequest = Callable[[RecordedCall, Point], Request]
_CALLS_FOR_A_BINARY = 4  # Many more combinations of sizes than the limit on binaries are refused before they are tried.


class TooMany(Exception):
    """The kernel needs more binaries than there is room for."""


@dataclass(eq=False)
class Job:
    """One binary, as a config and a call that needs it."""

    request: Request
    config: Config
    is_recorded: bool = False  # The call was really made.
    is_default: bool = False  # If it does not build, serving goes on to the next legal config.


class KernelPlan:
    def __init__(self, recording: Recording, recorded: Kernel, kernel: Any, room: int) -> None:
        self.recorded, self.backend = recorded, kernel.tuner.spec.backend
        self._recording, self._kernel, self._room, self._policy = recording, kernel, room, Policy("cached")
        self.jobs: dict[Hashable, Job] = {}
        self.choices: Choices | None = None
        self.varied: dict[str, None] = {}  # The free numbers that make a difference.
        self.settings: dict[str, None] = {}  # The constexprs that keep to their recorded values.
        self.problems: dict[str, None] = {}

    def add(self, lines: Iterable[tuple[Signature, Mapping[str, Any]]]) -> None:
        """Add the binaries of these recorded calls, and of the calls that they stand for. Raises `TooMany`."""
        passed = {parameter.name for parameter in self.backend.jit.params if not parameter.is_constexpr}
        calls = ((signature, RecordedCall.of(line, passed)) for signature, line in lines)
        for family in _grouped(calls, lambda call: call.form):
            try:
                make = self._maker(family)
                for call in {(signature.id, _coarse(call)): call for signature, call in family}.values():
                    self._add(make(call, call.numbers), is_recorded=True)
            except TooMany:
                raise
            except Exception as error:
                self.problems[str(error) if type(error) is LookupError else describe(error)] = None
            else:
                self._vary(family, make)

    def add_after(self, failed: Job) -> None:
        """Add the legal config that serving tries once that of `failed` has not built."""
        later = itertools.dropwhile(lambda config: config.id != failed.config.id, failed.request.defaults)
        for config in itertools.islice(later, 1, 2):
            self._job(failed.request, config, failed.is_recorded).is_default = True

    def _vary(self, family: Calls, make: MakeRequest) -> None:
        points, kinds = [call.numbers for _, call in family], family[0][1].kinds
        tops = self._bucket_tops(points, kinds)
        variations = [variation := variation_of(points, kinds, tops)]
        self.settings |= dict.fromkeys(map(shown, variation.settings))
        if fixing := variation.fixing:
            for part in _grouped(family, lambda call: [call.numbers[place] for place in fixing]):
                self._vary(part, make)
            return
        # One value of a size does not show what follows it: it may be everything of that size, or nothing.
        if still := [place for place in tops if points[0][place] and len({point[place] for point in points}) == 1]:
            alone = [{**points[0], place: 2 * points[0][place]} for place in still]
            together = [doubled(points[0], kinds, place) for place in still]
            variations = [variation_of(points, kinds, tops, imagined) for imagined in (alone, together)]
        for bases in _grouped(family, lambda call: [call.flags, *(call.numbers[each] for each in variation.settings)]):
            for each in variations:
                self._explore(each, functools.partial(self._try, make, bases[0][1], each))

    def _explore(self, variation: Variation, binaries_at: Callable[[Point], Hashable]) -> None:
        """Try each free number's values, keep one for each effect that they have, and try all combinations of those."""
        # A heuristic may ask about two sizes at once, so the others are tried as recorded, and as round numbers.
        round_values = {place: values[-1] for place, values in variation.free.items()}
        contexts = [{}, round_values][: len(variation.free)]
        telling: dict[Place, list[int]] = {}
        for place, values in variation.free.items():
            by_effect: dict[Hashable, int] = {}
            for value in values:
                factor = place in variation.factors and math.gcd(value, 16)
                by_effect.setdefault((factor, *(binaries_at({**others, place: value}) for others in contexts)), value)
            if len(by_effect) > 1:
                telling[place], self.varied[shown(variation.names.get(place, place))] = list(by_effect.values()), None
        if math.prod(map(len, telling.values())) > _CALLS_FOR_A_BINARY * self._room:
            raise TooMany
        for chosen in itertools.product(*telling.values()):
            binaries_at(dict(zip(telling, chosen, strict=True)))

    def _try(self, make: MakeRequest, base: RecordedCall, variation: Variation, values: Point) -> Hashable:
        try:
            return self._add(make(base, variation.at(base.numbers, values)), is_recorded=False)
        except TooMany:
            raise
        except Exception:  # A heuristic or a filter refuses such a call, as it would in serving.
            return None

    def _add(self, request: Request, *, is_recorded: bool) -> Hashable:
        self.choices = self.choices or Choices(request, self.recorded.device)
        jobs = [self._job(request, config, is_recorded) for config in self.choices.possible_configs(request)]
        for job in jobs[-1:]:
            job.is_default = True
        return frozenset(jobs)

    def _job(self, request: Request, config: Config, is_recorded: bool) -> Job:
        job = self.jobs.setdefault(self.backend.specialisation(config, request.call), Job(request, config))
        job.is_recorded |= is_recorded
        if len(self.jobs) > self._room:
            raise TooMany
        return job

    def _maker(self, family: Calls) -> MakeRequest:
        """How to make the family's calls. A sample gives their objects, and shows which arguments are positional."""
        names, first = self.backend.jit.arg_names, family[0][1]

        def make(positional: int, examples: Mapping[str, Any], grid: Any, call: RecordedCall, point: Point) -> Request:
            keywords = call.values(point, examples)
            args = tuple(map(keywords.pop, itertools.takewhile(call.arguments.__contains__, names[:positional])))
            grid = tuple(call.grid) if isinstance(call.grid, list) else grid
            return self._kernel.request(grid, args, keywords, self._policy)  # type: ignore[no-any-return]

        for signature in dict.fromkeys(signature for signature, _ in family):
            with contextlib.suppress(LookupError):
                sample = self._recording.sample_of(signature)
                example = unpickling.call_from(sample, signature.facts, None, _hollow_tensors(sample))
                first.values(first.numbers, examples := dict(zip(names, example.args, strict=False), **example.kwargs))
                return functools.partial(make, len(example.args), examples, example.grid)
        objects = {name: value.get("object") for name, value in first.arguments.items() if isinstance(value, dict)}
        dtypes = {name: self.backend.dtype_named(text) for name, text in objects.items()}
        return functools.partial(make, len(names), dtypes, (1,))

    def _bucket_tops(self, points: Sequence[Point], kinds: Mapping[Place, Kind]) -> Point:
        """For each size that has buckets, where the bucket of its largest value ends."""
        buckets, tops = self._kernel.tuner.spec.options.buckets, {}
        for place, kind in kinds.items():
            if kind <= Kind.INTEGER and (bucket := buckets.get(place[0])):
                tops[place] = largest = max(point[place] for point in points)
                with contextlib.suppress(Exception):  # The user's function may take only shapes, or give labels.
                    tops[place] = max(largest, int(bucket(largest)))
        return tops


def _grouped(calls: Iterable[tuple[Signature, RecordedCall]], key: Callable[[RecordedCall], object]) -> Iterator[Calls]:
    groups: dict[str, list[tuple[Signature, RecordedCall]]] = {}
    for each in calls:
        groups.setdefault(repr(key(each[1])), []).append(each)
    yield from groups.values()


def _coarse(call: RecordedCall) -> Hashable:
    """Equal for calls whose sizes are alike in magnitude and in the powers of two that divide them."""
    sizes = call.numbers.items()
    return repr(call.flags), *(n if call.kinds[at] is Kind.CONSTEXPR else (n.bit_length(), n & -n) for at, n in sizes)


def _hollow_tensors(sample: Mapping[str, Any]) -> list[Any]:
    return [hollow(each["dtype"], tuple(each["shape"]), tuple(each["strides"]), "cpu", 0) for each in sample["tensors"]]

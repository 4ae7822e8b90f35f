"""How much load one device can take within a latency target, learned from what it was given."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from statistics import median
from typing import Literal, NamedTuple

from fleet_cost.advice.latency_fit import MAX_EXTRAPOLATION, RESOLUTION, LatencyFit, Reading, Trend
from fleet_cost.advice.profiles import Profile
from fleet_cost.throughput.estimate import Bounded
from fleet_cost.usage import INPUT_WEIGHT

MIN_STEPS = 4
# Half-widths in natural logarithms. They are judgements, and have met only simulated fleets.
_ALWAYS = 0.04
_ONE_STEP = 0.2
_PER_EXTRAPOLATION = 0.1
_BLIND = 0.3
_INPUT_WEIGHTS = (0.1, 0.5)  # the plausible ends of INPUT_WEIGHT


# The time for each further token: a request's mean, or each single gap. Their p95s can differ by
# half, since a gap that waits for another's prompt is long and a mean hides it.
TokenMeasure = Literal["tpot", "itl"]
TOKEN_MEASURES: tuple[TokenMeasure, ...] = ("tpot", "itl")


class Target(NamedTuple):
    """The p95 seconds allowed for the first token, and for each further one."""

    ttft: float
    tpot: float
    measure: TokenMeasure = "tpot"

    def times(self, factor: float) -> "Target":
        """Return a target that is `factor` times as slow."""
        return Target(self.ttft * factor, self.tpot * factor, self.measure)


class LoadPoint(NamedTuple):
    """What happened at one load per device."""

    load: float
    utilization: float | None
    ttft: float | None
    tpot: float | None
    itl: float | None = None

    def strain(self, target: Target) -> float:
        """Return the worse latency as a multiple of its target."""
        per_token = getattr(self, target.measure) or self.tpot or self.itl or 0
        return max((self.ttft or 0) / target.ttft, per_token / target.tpot)


def measures_of(points: Sequence[LoadPoint]) -> list[TokenMeasure]:
    """Return the measures that most of some points have, the preferred one first."""
    return [
        measure
        for measure in TOKEN_MEASURES
        if 2 * sum(bool(getattr(point, measure)) for point in points) > len(points)
    ]


class LoadLimit(NamedTuple):
    """Load per device."""

    load: float
    half_width: float
    # The factor by which batching may yet beat the estimate, on a device that was never pressed.
    stretch: float
    basis: str
    # Neither utilization nor latency showed how near the limit it ran.
    blind: bool = False


@dataclass(frozen=True, eq=False)
class Curve:
    """Medians by load, the lightest first, so that an incident does not pass for a limit."""

    points: Sequence[LoadPoint]
    steps: int
    groups: Sequence[Sequence[LoadPoint]]  # the quarter hours behind each point

    @cached_property
    def measures(self) -> list[TokenMeasure]:
        """How the engine reports the time for each further token."""
        return measures_of(self.points)

    @cached_property
    def trends(self) -> dict[str, Trend | None]:
        """Each latency's trend, where three points or more have it."""
        known = {metric: _readings(self.points, metric) for metric in ("ttft", *TOKEN_MEASURES)}
        return {
            name: Trend.through(each) if len(each) >= 3 else None for name, each in known.items()
        }

    @cached_property
    def has_latency(self) -> bool:
        """Whether the engine reported any."""
        return any(point.ttft or point.tpot or point.itl for point in self.points)

    def at_peak(self, metric: str) -> float | None:
        """Return the worst of a latency's medians at the highest loads."""
        return max((getattr(point, metric) or 0 for point in self.points[-3:]), default=0) or None

    def fit(self, metric: str) -> LatencyFit | None:
        """Return a latency at any load, if the loads seen differ enough."""
        groups = [found for group in self.groups if (found := _readings(group, metric))]
        return LatencyFit.of(_readings(self.points, metric), groups)


def _readings(points: Sequence[LoadPoint], metric: str) -> list[Reading]:
    return [(point.load, seconds) for point in points if (seconds := getattr(point, metric))]


def _median(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return median(known) if known else None


def learn_curve(profile: Profile) -> Curve | None:
    """Return load against utilization and latency, once there is an hour of it."""
    if (loaded := sum(map(len, profile.by_load))) < MIN_STEPS:
        return None
    sampled = profile.sample
    rows = (
        LoadPoint(step.load or 0, step.utilization, *latencies)
        for step, latencies in zip(sampled, profile.latencies(sampled.start.tolist()), strict=True)
    )
    groups = [list(islice(rows, len(sample))) for sample in profile.samples]
    points = [LoadPoint._make(map(_median, zip(*group, strict=True))) for group in groups]
    return Curve(points, loaded, groups)


def crossing(points: Sequence[LoadPoint], target: Target) -> float | None:
    """Return the load above which the target is missed: infinite if never, None if always."""
    held = [index for index, point in enumerate(points) if point.strain(target) <= 1]
    if not held:
        return None
    if held[-1] == len(points) - 1:
        return math.inf
    good, bad = points[held[-1]], points[held[-1] + 1]
    if not good.strain(target):
        return good.load
    # In a batch or a queue, the reciprocal of latency falls in a straight line with load.
    room, short = 1 / good.strain(target) - 1, 1 - 1 / bad.strain(target)
    return good.load + max(bad.load - good.load, 0) * room / (room + short)


def capacity_at(curve: Curve, target: Target) -> LoadLimit | None:
    """Return the load at which a device is full or misses the target. None if it always did."""
    if (limit := _limit(curve, target)) is None or not curve.has_latency:
        return limit
    # Where latency hardly rises with load, a small error in it is a large one in capacity.
    less, more = (_limit(curve, target.times(1 + error)) for error in (-RESOLUTION, RESOLUTION))
    doubt = math.log((more or limit).load / (less or limit).load) / 2
    return limit._replace(half_width=math.hypot(limit.half_width, min(doubt, _BLIND)))


def _limit(curve: Curve, target: Target) -> LoadLimit | None:
    top = curve.points[-1]
    noise = math.hypot(_ALWAYS, _ONE_STEP / math.sqrt(curve.steps))
    if (limit := crossing(curve.points, target)) is None:
        return None
    if limit < math.inf:
        return LoadLimit(limit, noise, 1.0, "the load at which it misses the latency target")

    def beyond(load: float, stretch: float, basis: str) -> LoadLimit:
        further = _PER_EXTRAPOLATION * math.log(load / top.load)
        return LoadLimit(load, math.hypot(noise, further), stretch, basis)

    by_latency = _extrapolate(curve, target)
    if top.utilization and _utilization_follows_load(curve.points):
        full = top.load / min(top.utilization, 1)
        if by_latency < full:
            return beyond(by_latency, (full / by_latency) ** 0.25, "its latency's trend")
        stretch = min(math.sqrt(full / top.load), by_latency / full)
        within = ", within the latency target" if curve.has_latency else ""
        return beyond(full, stretch, f"its load per busy second{within}")
    if by_latency < math.inf:
        load = min(by_latency, MAX_EXTRAPOLATION * top.load)
        return beyond(load, math.sqrt(by_latency / top.load), "its latency's trend")
    return LoadLimit(top.load, math.hypot(noise, _BLIND), 1.0, "its highest load", blind=True)


def _utilization_follows_load(points: Sequence[LoadPoint]) -> bool:
    """A GPU counts as busy while any kernel runs, so one request at a time can read as 100%."""
    light, top = points[len(points) // 3], points[-1]
    if not (light.utilization and top.utilization) or top.load < 1.3 * light.load:
        return True
    return top.utilization / light.utilization > math.pow(top.load / light.load, 0.3)


def _extrapolate(curve: Curve, target: Target) -> float:
    """Return the load at which latency's trend reaches the target, or infinity if it has none."""
    measures = curve.measures
    measure = target.measure if target.measure in measures else next(iter(measures), "tpot")
    limits = [math.inf]
    for metric, allowed in (("ttft", target.ttft), (measure, target.tpot)):
        if trend := curve.trends[metric]:
            limits.append(max(trend.load_at(allowed), curve.points[-1].load))
    return min(limits)


def mix_width(one: float, other: float) -> float:
    """Return the doubt that comes of comparing loads with different input for each output."""

    def heavier(weight: float) -> float:
        return math.log((1 + weight * one) / (1 + weight * other))

    return max(abs(heavier(weight) - heavier(INPUT_WEIGHT)) for weight in _INPUT_WEIGHTS)


def capacity_ratio(source: LoadLimit, target: LoadLimit, *doubts: float) -> Bounded:
    """Return the target's capacity over the source's. The less pressed side may be underrated."""
    width = math.hypot(source.half_width, target.half_width, *doubts)
    span = Bounded.around(target.load / source.load, width)
    lean = target.stretch / source.stretch
    return Bounded(span.low * min(lean, 1), span.middle, span.high * max(lean, 1))

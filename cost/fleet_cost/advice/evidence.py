"""How a candidate chip's capacity compares with today's, from the best evidence there is."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from msgspec import Struct

from fleet_core.text import latency, plural
from fleet_core.units import format_duration
from fleet_cost.advice.bakeoffs import BakeoffRun
from fleet_cost.advice.capacity import (
    LoadLimit,
    LoadPoint,
    Target,
    capacity_at,
    capacity_ratio,
    crossing,
    measures_of,
    mix_width,
)
from fleet_cost.advice.results import EvidenceKind
from fleet_cost.advice.situation import Situation
from fleet_cost.catalogue import Accelerator
from fleet_cost.savings import MoveResult
from fleet_cost.throughput.curves import operating_point
from fleet_cost.throughput.estimate import Bounded, estimate_ratio
from fleet_cost.throughput.physics import Job, has_specs, usual_replica
from fleet_cost.throughput.published import Setup
from fleet_cost.usage import INPUT_WEIGHT

# A replica must hold this many requests' caches beside the weights, to serve at all.
MIN_BATCH = 4
# A p95 against the mean that the model gives.
_TAIL = 1.3
# Half-widths in natural logarithms: a benchmark against real traffic, on both sides or on one.
_SYNTHETIC, _ONE_SIDED = 0.07, 0.2
_PER_SHAPE_DISTANCE = 0.1
# How far a sweep that stopped early, or sent too few requests, may understate its chip.
_UNFINISHED, _SHORT = 1.5, 1.7
# Estimates are made at targets this far apart, so that like workloads share them.
_TARGET_STEP = 1.15
_NO_LATENCY = "latency was not measured, so check it before moving"
_UNLIKE = "one side times single gaps between tokens and the other a request's mean"


class RejectedError(Exception):
    """A candidate cannot do the job. The message says why."""


class Evidence(Struct, frozen=True):
    """A candidate's capacity per chip over today's."""

    ratio: Bounded
    kind: EvidenceKind
    text: str
    doubt: str = ""  # why it cannot carry a verdict, whatever its range
    caveats: tuple[str, ...] = ()


def describe(target: Target) -> str:
    """Return a target in words."""
    return (
        f"the latency target ({latency(target.ttft)} to the first token, "
        f"{latency(target.tpot)} for each further one)"
    )


def _own_capacity(here: Situation, target: Target) -> LoadLimit:
    """Credit uncounted work to today's chip, never to a candidate, so it prompts no move."""
    assert here.curve is not None
    assert here.capacity is not None
    limit = here.capacity if target == here.target else capacity_at(here.curve, target)
    limit = limit or here.capacity
    return limit._replace(load=limit.load / here.counted)


def _common_target(
    here: Situation, own: Sequence[LoadPoint], theirs: Sequence[LoadPoint]
) -> tuple[Target, tuple[str, ...]]:
    """Return the target by a measure that both sides have, and the caveat if there is none."""
    if not all(any(p.ttft or p.tpot or p.itl for p in side) for side in (own, theirs)):
        # Holding only today's chip to its speed would flatter the other.
        return here.relaxed.target, (_NO_LATENCY,) * (here.profile.usage.output_tokens > 0)
    mine, others = measures_of(own), measures_of(theirs)
    shared = [measure for measure in mine if measure in others]
    if not shared:
        return here.target, (_UNLIKE if mine and others else _NO_LATENCY,)
    measure = next((each for each in here.measures if each in shared), shared[0])
    if measure in here.measures or not here.measures:
        return here.target_by(measure), ()
    return here.target._replace(measure=measure), ()


def from_fleet(here: Situation, peer: Situation, rival: Situation | None) -> Evidence:
    """Compare with the same model on another chip. `rival` runs it on today's chip."""
    assert here.curve is not None
    assert peer.curve is not None
    target, caveats = _common_target(here, here.curve.points, peer.curve.points)
    own, theirs = _own_capacity(here, target), capacity_at(peer.curve, target)
    if theirs is None:
        raise RejectedError(f"{peer.profile.name} misses {describe(target)} at every load")
    ratio = capacity_ratio(own, theirs, mix_width(here.profile.mix, peer.profile.mix))
    # If today's chip does better elsewhere in the fleet, the gap may be tuning or load.
    if rival and rival.curve and (shown := capacity_at(rival.curve, target)):
        ratio = Bounded(min(ratio.low, theirs.load / shown.load), ratio.middle, ratio.high)
    ratio = Bounded(ratio.low, ratio.middle, ratio.high / peer.counted)
    bases = f"its capacity is from {theirs.basis}, and today's from {own.basis}"
    text = (
        f"measured in this fleet: {peer.profile.name} ran this model on {peer.chip.name} for "
        f"{format_duration(peer.profile.seconds)}; "
        + (f"each chip's capacity is from {own.basis}" if own.basis == theirs.basis else bases)
    )
    if here.job and peer.job and here.job.precision != peer.job.precision:
        text += f"; it runs in {peer.job.precision.name}, not {here.job.precision.name}"
    doubt = _doubt_of_load(here, peer.chip, ratio) if own.blind else ""
    return Evidence(ratio, "fleet", text, _UNLIKE if _UNLIKE in caveats else doubt, caveats)


def from_move(move: MoveResult) -> Evidence:
    """Compare by a finished move. Its two ratios differ by how much it also right-sized."""
    low, high = sorted((move.work_per_device, move.work_per_busy_device))
    spread = math.exp(_SYNTHETIC)
    text = (
        f"measured in this fleet: after a move from {move.source}, {move.target} did "
        f"{move.work_per_device:.2f} times the work per device, and "
        f"{move.work_per_busy_device:.2f} times per busy device"
    )
    ratio = Bounded(low / spread, math.sqrt(low * high), high * spread)
    return Evidence(ratio, "fleet", text, "that move had another workload's requests and target")


def _doubt_of_load(here: Situation, chip: Accelerator, ratio: Bounded) -> str:
    """Say so if today's chip could merely be lightly loaded, with nothing to show it."""
    plausible = bool((here.profile.steps.utilization > 0).any())
    if plausible and here.job and has_specs(here.chip) and has_specs(chip):
        setups = Setup(here.job, here.chip), Setup(here.job, chip)
        plausible = ratio.low <= estimate_ratio(*setups).ratio.high
    return "" if plausible else "nothing shows how near its limit today's chip runs"


class Sweep(NamedTuple):
    """One chip's runs at one size and request shape."""

    runs: Sequence[BakeoffRun]

    @property
    def mix(self) -> float:
        """Uncached input tokens for each output token."""
        return _mix(self.runs[0])

    def distance(self, request: tuple[float, float], cached: float) -> float:
        """Return how unlike a request its own is, in natural logarithms."""
        run = self.runs[0]
        return math.hypot(
            math.log(run.input_tokens / request[0]),
            math.log(run.output_tokens / request[1]),
            math.log((1.01 - run.cached) / (1.01 - cached)),
        )

    @property
    def points(self) -> list[LoadPoint]:
        """Its levels, the lightest first."""
        points = [
            LoadPoint(
                run.output_per_second * (1 + INPUT_WEIGHT * _mix(run)) / run.chips,
                *(None, run.ttft, run.tpot, run.itl),
            )
            for run in self.runs
        ]
        return sorted(points, key=lambda point: point.load)

    def capacity(self, target: Target) -> LoadLimit | None:
        """Return the most load per chip within the target, or None if no run kept it."""
        points = self.points
        stretch = _SHORT if any(run.short for run in self.runs) else 1.0
        if (limit := crossing(points, target)) is None:
            return None
        if limit < math.inf:
            return LoadLimit(limit, 0.04, stretch, "at the latency target")
        top = points[-1].load
        levelled = len(points) > 1 and top < 1.15 * points[-2].load
        if levelled or any(point.strain(target) > 1 for point in points):
            return LoadLimit(top, 0.04, stretch, "at saturation")
        return LoadLimit(top, 0.04, stretch * _UNFINISHED, "still climbing at the end of its sweep")


def _mix(run: BakeoffRun) -> float:
    return run.input_tokens * (1 - run.cached) / run.output_tokens


def best_sweep(runs: Sequence[BakeoffRun], here: Situation) -> Sweep | None:
    """Return, of the sweeps most like a workload's requests, the one with the most capacity."""
    if not runs:
        return None
    groups: list[list[BakeoffRun]] = []
    for run in runs:
        shape = (run.input_tokens, run.output_tokens), run.cached
        alike = (g for g in groups if g[0].chips == run.chips and Sweep(g).distance(*shape) < 0.3)
        if group := next(alike, None):
            group.append(run)
        else:
            groups.append([run])
    sweeps = [Sweep(group) for group in groups]
    wanted = here.request, here.profile.cached
    nearest = min(sweep.distance(*wanted) for sweep in sweeps)
    near = (sweep for sweep in sweeps if sweep.distance(*wanted) < nearest + 0.3)
    return max(near, key=lambda sweep: sweep.capacity(here.target) or (0,))


def from_bakeoff(here: Situation, sweep: Sweep, control: Sweep | None) -> Evidence:
    """Compare a candidate's sweep with one of today's chip, or else with the fleet's own record."""
    assert here.curve is not None
    if control and not control.capacity(here.target):
        control = None
    target, caveats = _common_target(here, (control or here.curve).points, sweep.points)
    if (theirs := sweep.capacity(target)) is None:
        raise RejectedError(f"no run of its bake-off keeps {describe(target)}")
    runs = [*sweep.runs, *(control.runs if control else ())]
    if not all(run.counts_failures for run in runs):
        caveats += ("the results do not say how many requests failed",)
    unlike = _PER_SHAPE_DISTANCE * sweep.distance(here.request, here.profile.cached)
    text = (
        f"your bake-off: {plural(len(sweep.runs), 'run')} on {runs[0].accelerator}, {theirs.basis}"
    )
    doubt = _UNLIKE if _UNLIKE in caveats else ""
    if not any(run.ttft or run.tpot or run.itl for run in sweep.runs):
        doubt = "the bake-off has no latencies"
    if control and (own := control.capacity(target)):
        ratio = capacity_ratio(own, theirs, _SYNTHETIC, unlike, mix_width(control.mix, sweep.mix))
        text += f", against {len(control.runs)} on {here.chip.name}, {own.basis}"
        return Evidence(ratio, "bake-off", text, doubt, caveats)
    own = _own_capacity(here, target)
    if here.profile.measure != "tokens" or own.blind:
        doubt = f"{here.chip.name} has no bake-off, and its capacity is not known from the fleet"
    ratio = capacity_ratio(own, theirs, _ONE_SIDED, unlike, mix_width(here.profile.mix, sweep.mix))
    text += (
        f", against the fleet's own {here.chip.name}; a sweep of that too would narrow the range"
    )
    return Evidence(ratio, "bake-off", text, doubt, caveats)


@lru_cache(maxsize=16384)
def best_setup(job: Job, chip: Accelerator, sizes: tuple[int, ...], target: Target) -> Setup | None:
    """Return the smallest replica that is nearly the most efficient within a latency target."""
    rates: dict[Setup, float] = {}
    for size in sizes:
        if not job.token_bytes:
            return Setup(job, chip, size)
        setup = Setup(job, chip, size, tpot=target.tpot / _TAIL, ttft=target.ttft / _TAIL)
        if point := operating_point(setup):
            rates[setup] = point.tokens_per_second_per_chip
    best = max(rates.values(), default=0)
    return next((setup for setup, rate in rates.items() if rate > 0.75 * best), None)


def _todays_setup(here: Situation) -> tuple[Setup, Target]:
    assert here.job is not None
    # A workload that beats the estimate of its own chip shows the estimate to be too slow.
    tries = 12 if here.measures and not here.misses_target else 1
    return _source(here.job, here.chip, here.wishes.chips_per_replica, _stepped(here.target), tries)


@lru_cache(maxsize=16)
def _stepped(target: Target) -> Target:
    ttft, tpot = (_TARGET_STEP ** round(math.log(s, _TARGET_STEP)) for s in target[:2])
    return Target(ttft, tpot)


@lru_cache(maxsize=4096)
def _source(
    job: Job, chip: Accelerator, stated: int | None, target: Target, tries: int
) -> tuple[Setup, Target]:
    """Return how the estimate has today's chip, and the target at which both sides are held."""
    usual = usual_replica(job, chip)
    sizes = (stated,) if stated else tuple(sorted({usual, max(usual, min(2 * usual, 8))}))
    for slower in (target.times(_TARGET_STEP**step) for step in range(tries)):
        if setup := best_setup(job, chip, sizes, slower):
            return setup, slower
    return Setup(job, chip), target


def from_estimate(
    here: Situation, chip: Accelerator, sizes: tuple[int, ...]
) -> tuple[Evidence, int]:
    """Compare by published results or the calibrated model. Return a replica's chips too."""
    source, target = _todays_setup(here)
    if (there := best_setup(source.job, chip, sizes, target)) is None:
        raise RejectedError(f"by the estimate it cannot keep {describe(here.target)}")
    return _estimate(source, there), there.chips or 1


@lru_cache(maxsize=16384)
def _estimate(source: Setup, target: Setup) -> Evidence:
    ratio, kind, text = estimate_ratio(source, target)
    return Evidence(ratio, kind, text, "nobody has measured it" if kind == "modelled" else "")

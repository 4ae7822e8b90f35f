"""How a candidate chip's capacity compares with today's, from the best evidence there is."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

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
    mix_width,
)
from fleet_cost.advice.profiles import INPUT_WEIGHT
from fleet_cost.advice.results import EvidenceKind
from fleet_cost.advice.situation import Situation, rounded
from fleet_cost.catalogue import Accelerator
from fleet_cost.throughput.calibration import shipped_calibration
from fleet_cost.throughput.curves import operating_point
from fleet_cost.throughput.estimate import Bounded, estimate_ratio
from fleet_cost.throughput.physics import Job, has_specs, usual_replica
from fleet_cost.throughput.published import Setup

# A p95 against the mean that the model gives.
_TAIL = 1.3
# Half-widths in natural logarithms: a benchmark against real traffic, on both sides or on one.
_SYNTHETIC, _ONE_SIDED = 0.07, 0.2
_PER_SHAPE_DISTANCE = 0.1


class RejectedError(Exception):
    """A candidate cannot do the job. The message says why."""


class Evidence(NamedTuple):
    """A candidate's capacity per chip over today's."""

    ratio: Bounded
    kind: EvidenceKind
    text: str
    doubt: str = ""  # why it cannot carry a verdict, whatever its range


def _too_slow(target: Target) -> str:
    return (
        f"the latency target ({latency(target.ttft)} to the first token, "
        f"{latency(target.tpot)} for each further one)"
    )


def _own_capacity(here: Situation) -> LoadLimit:
    """Credit uncounted work to today's chip, never to a candidate, so it prompts no move."""
    assert here.capacity is not None
    return here.capacity._replace(load=here.capacity.load / here.counted)


def from_fleet(here: Situation, peer: Situation, rival: Situation | None) -> Evidence:
    """Compare with the same model on another chip. `rival` runs it on today's chip."""
    assert peer.curve is not None
    own, theirs = _own_capacity(here), capacity_at(peer.curve, here.target)
    if theirs is None:
        raise RejectedError(f"{peer.profile.name} misses {_too_slow(here.target)} at every load")
    ratio = capacity_ratio(own, theirs, mix_width(here.profile.mix, peer.profile.mix))
    # If today's chip does better elsewhere in the fleet, the gap may be tuning or load.
    if rival and rival.curve and (shown := capacity_at(rival.curve, here.target)):
        ratio = Bounded(min(ratio.low, theirs.load / shown.load), ratio.middle, ratio.high)
    ratio = Bounded(ratio.low, ratio.middle, ratio.high / peer.counted)
    bases = f"its capacity is from {theirs.basis}, and today's from {own.basis}"
    text = (
        f"measured in this fleet: {peer.profile.name} ran this model on {peer.chip.name} for "
        f"{format_duration(peer.profile.seconds)}; "
        + (f"each chip's capacity is from {own.basis}" if own.basis == theirs.basis else bases)
    )
    if not (peer.curve.has_latency and here.curve and here.curve.has_latency):
        text += "; latency was not reported, so check it before moving"
    if here.job and peer.job and here.job.precision != peer.job.precision:
        text += f"; it runs in {peer.job.precision.name}, not {here.job.precision.name}"
    return Evidence(ratio, "fleet", text, _doubt_of_load(here, peer.chip, ratio))


def _doubt_of_load(here: Situation, chip: Accelerator, ratio: Bounded) -> str:
    """Say so if today's chip could merely be lightly loaded, with nothing to show it."""
    if not _own_capacity(here).blind:
        return ""
    plausible = any(step.utilization for step in here.profile.steps)
    if plausible and here.job and has_specs(here.chip) and has_specs(chip):
        setups = Setup(here.job, here.chip), Setup(here.job, chip)
        plausible = ratio.low <= estimate_ratio(*setups, shipped_calibration()).ratio.high
    return "" if plausible else "nothing shows how near its limit today's chip runs"


class Sweep(NamedTuple):
    """One chip's runs at one size and request shape."""

    runs: Sequence[BakeoffRun]

    @property
    def mix(self) -> float:
        """Input tokens for each output token."""
        return self.runs[0].input_tokens / self.runs[0].output_tokens

    def distance(self, request: tuple[float, float]) -> float:
        """Return how unlike a request its own is, in natural logarithms."""
        run = self.runs[0]
        return math.hypot(
            math.log(run.input_tokens / request[0]), math.log(run.output_tokens / request[1])
        )

    def capacity(self, target: Target) -> LoadLimit | None:
        """Return the most load per chip within the target, or None if no run kept it."""
        points = sorted(
            LoadPoint(
                run.output_per_second
                * (1 + INPUT_WEIGHT * run.input_tokens / run.output_tokens)
                / run.chips,
                0.0,
                run.ttft or 0.0,
                run.tpot or 0.0,
            )
            for run in self.runs
        )
        if (limit := crossing(points, target)) is None:
            return None
        if limit < math.inf:
            return LoadLimit(limit, 0.04, 1.0, "at the latency target")
        levelled = len(points) > 1 and points[-1].load < 1.15 * points[-2].load
        if levelled or any(point.strain(target) > 1 for point in points):
            return LoadLimit(points[-1].load, 0.04, 1.0, "at saturation")
        return LoadLimit(points[-1].load, 0.04, 1.5, "still climbing at the end of its sweep")


def best_sweep(runs: Sequence[BakeoffRun], here: Situation) -> Sweep | None:
    """Return, of the sweeps most like a workload's requests, the one with the most capacity."""
    groups: list[list[BakeoffRun]] = []
    for run in runs:
        request = (run.input_tokens, run.output_tokens)
        alike = (g for g in groups if g[0].chips == run.chips and Sweep(g).distance(request) < 0.3)
        if group := next(alike, None):
            group.append(run)
        else:
            groups.append([run])
    sweeps = [Sweep(group) for group in groups]
    nearest = min((sweep.distance(here.request) for sweep in sweeps), default=0)
    near = (sweep for sweep in sweeps if sweep.distance(here.request) < nearest + 0.3)
    return max(near, key=lambda sweep: sweep.capacity(here.target) or (0,), default=None)


def from_bakeoff(here: Situation, sweep: Sweep, control: Sweep | None) -> Evidence:
    """Compare a candidate's sweep with one of today's chip, or else with the fleet's own record."""
    run = sweep.runs[0]
    if (theirs := sweep.capacity(here.target)) is None:
        raise RejectedError(f"no run of its bake-off keeps {_too_slow(here.target)}")
    unlike = _PER_SHAPE_DISTANCE * sweep.distance(here.request)
    text = f"your bake-off: {plural(len(sweep.runs), 'run')} on {run.accelerator}, {theirs.basis}"
    doubt = "" if any(r.ttft or r.tpot for r in sweep.runs) else "the bake-off has no latencies"
    if control and (own := control.capacity(here.target)):
        ratio = capacity_ratio(own, theirs, _SYNTHETIC, unlike, mix_width(control.mix, sweep.mix))
        text += f", against {len(control.runs)} on {here.chip.name}, {own.basis}"
        return Evidence(ratio, "bake-off", text, doubt)
    if here.profile.measure != "tokens" or _own_capacity(here).blind:
        doubt = f"{here.chip.name} has no bake-off, and its capacity is not known from the fleet"
    mix = mix_width(here.profile.mix, sweep.mix)
    ratio = capacity_ratio(_own_capacity(here), theirs, _ONE_SIDED, unlike, mix)
    text += (
        f", against the fleet's own {here.chip.name}; a sweep of that too would narrow the range"
    )
    return Evidence(ratio, "bake-off", text, doubt)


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


def feasible_setup(here: Situation, chip: Accelerator, sizes: tuple[int, ...]) -> Setup:
    """Return how the workload would sit on a chip."""
    assert here.job is not None
    if setup := best_setup(here.job, chip, sizes, Target(*map(rounded, here.target))):
        return setup
    raise RejectedError(f"by the estimate it cannot keep {_too_slow(here.target)}")


def from_estimate(here: Situation, there: Setup) -> Evidence:
    """Compare by published results or the calibrated model, each chip at its best set-up."""
    job, stated = there.job, here.wishes.chips_per_replica
    usual = usual_replica(job, here.chip)
    sizes = (stated,) if stated else tuple(sorted({usual, max(usual, min(2 * usual, 8))}))
    source = best_setup(job, here.chip, sizes, Target(*map(rounded, here.target)))
    return _estimate(source or Setup(job, here.chip), there)


@lru_cache(maxsize=16384)
def _estimate(source: Setup, target: Setup) -> Evidence:
    ratio, kind, text = estimate_ratio(source, target, shipped_calibration())
    return Evidence(ratio, kind, text, "nobody has measured it" if kind == "modelled" else "")

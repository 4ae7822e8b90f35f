"""One chip's throughput against another's, as a range."""

import math
from functools import lru_cache
from statistics import fmean
from typing import Literal, NamedTuple, Self

from msgspec import Struct

from fleet_core.text import latency, plural
from fleet_cost.throughput.calibration import Calibration, position, shipped_calibration
from fleet_cost.throughput.curves import CurvePoint, fastest, operating_point
from fleet_cost.throughput.published import (
    Measurement,
    Setup,
    credits_by_source,
    setup_of,
)

# A published result matches when its request shape and load are this near: within about 2 times.
_MATCHING = 0.35
# How far one matching source pulls the estimate its way. Software differs between sources.
_SOURCE_WEIGHT = 1.5
_UNHURRIED = 0.1  # seconds for each token, beyond which a limit is much like none
_NUDGE = 1.25  # a typical error in a chip's speed
_MOST_LEVERAGE = 4.0


class Bounded(Struct, frozen=True):
    """An estimate and the range around it."""

    low: float
    middle: float
    high: float

    @classmethod
    def around(cls, middle: float, half_width: float = 0.0) -> Self:
        """Return a range that is symmetric in natural logarithms."""
        return cls(middle * math.exp(-half_width), middle, middle * math.exp(half_width))

    def times(self, factor: float) -> "Bounded":
        """Return the range scaled by a positive number."""
        return Bounded(self.low * factor, self.middle * factor, self.high * factor)

    def inverse(self) -> "Bounded":
        """Return the range of one over the figure."""
        return Bounded(1 / self.high, 1 / self.middle, 1 / self.low)


class Estimate(NamedTuple):
    """A throughput ratio and where it came from."""

    ratio: Bounded
    kind: Literal["published", "modelled"]
    evidence: str


class TooSlowError(Exception):
    """A chip cannot meet a latency target at any load. The message says how near it comes."""

    def __init__(self, setup: Setup, best: CurvePoint) -> None:
        super().__init__(
            f"{setup.chip.name} cannot meet the target: one request alone on "
            f"{plural(best.chips_per_replica, 'chip')} gets about {latency(best.tpot_seconds)} "
            f"for each token, and {latency(best.ttft_seconds)} to the first"
        )


def _required_point(setup: Setup, calibration: Calibration) -> CurvePoint:
    if point := operating_point(setup, calibration):
        return point
    raise TooSlowError(setup, fastest(setup, calibration))


def log_ratio(source: Setup, target: Setup, calibration: Calibration) -> float:
    """Return the logarithm of the target's throughput per chip over the source's."""
    here, there = (_required_point(setup, calibration) for setup in (source, target))
    return math.log(there.tokens_per_second_per_chip / here.tokens_per_second_per_chip)


def leverage(source: Setup, target: Setup, calibration: Calibration) -> float:
    """Return how many times an error in the chips' speed shows in their throughput.

    It is 1 at full load. Near a latency limit a slower chip also has to take a smaller batch.
    """
    gains = []
    for setup in (source, target):
        tpot, ttft = (limit and limit * _NUDGE for limit in (setup.tpot, setup.ttft))
        gains.append(log_ratio(setup, setup._replace(tpot=tpot, ttft=ttft), calibration))
    return min(1 + max(fmean(gains), 0) / math.log(_NUDGE), _MOST_LEVERAGE)


@lru_cache(maxsize=16384)
def estimate_ratio(
    source: Setup, target: Setup, calibration: Calibration | None = None
) -> Estimate:
    """Return the target's throughput per chip over the source's, with an 80% range.

    Each side is at its `operating_point`. Raises TooSlowError if one of them has none.
    """
    calibration = calibration or shipped_calibration()
    guess = log_ratio(source, target, calibration)
    if source == target:
        return Estimate(Bounded.around(1.0), "modelled", "the same chip on both sides")
    width = calibration.half_width(source, target, guess) * leverage(source, target, calibration)
    others = _matching(target, calibration)
    pairs = [(a, b) for a in _matching(source, calibration) for b in others if a.trial == b.trial]
    if not pairs:
        evidence = _describe_model(source, target, calibration)
        return Estimate(Bounded.around(math.exp(guess), width), "modelled", evidence)
    ratios = [other.per_chip / one.per_chip for one, other in pairs]
    missed = fmean(calibration.missed(other) - calibration.missed(one) for one, other in pairs)
    sources = sorted({one.source for one, _ in pairs})
    weight = _SOURCE_WEIGHT * len(sources)
    span = Bounded.around(math.exp(guess + missed * weight / (1 + weight)), width)
    seen = " to ".join(dict.fromkeys(f"{ratio:.2f}" for ratio in (min(ratios), max(ratios))))
    credit = "; ".join(f"{name} ({credits_by_source()[name].credit})" for name in sources)
    evidence = f"published results for this model on both chips give {seen} times: {credit}"
    return Estimate(span, "published", evidence)


def _matching(setup: Setup, calibration: Calibration) -> list[Measurement]:
    """Return the results for this chip, model shape, precision, request shape and limits."""
    job = setup.job

    def place(each: Setup) -> tuple[float, ...]:
        tpot = min(each.tpot or _UNHURRIED, _UNHURRIED)
        return (*position(each.job, each.concurrency or math.inf), math.log(tpot, 4))

    def matches(other: Setup) -> bool:
        model = other.job.model
        same = (model.layers, model.experts) == (job.model.layers, job.model.experts)
        same = same and math.isclose(model.params_b, job.model.params_b, rel_tol=0.01)
        same = same and (other.job.precision == job.precision or not job.token_bytes)
        return same and math.dist(place(setup), place(other)) < _MATCHING

    if setup.split or job.cached > _MATCHING:  # no result was measured so
        return []
    rows = (row for row in calibration.rows if row.accelerator == setup.chip.name)
    return [
        row for row in rows if (row.output_tokens or not job.token_bytes) and matches(setup_of(row))
    ]


def _describe_model(source: Setup, target: Setup, calibration: Calibration) -> str:
    counts = [
        f"{calibration.results_like(setup) or 'none'} on {setup.chip.name}"
        for setup in (source, target)
    ]
    return (
        f"a prefill and decode model calibrated on {len(calibration.rows)} published results "
        f"(for this kind of model, {' and '.join(counts)}); none compares the two on this workload"
    )

"""One chip's throughput against another's, as a range."""

import math
from statistics import fmean
from typing import Literal, NamedTuple, Self

from msgspec import Struct

from fleet_cost.throughput.calibration import Calibration
from fleet_cost.throughput.published import (
    Measurement,
    Setup,
    credits_by_source,
    position,
    setup_of,
)

# A published result matches when its request shape and load are this near: within about 2 times.
_MATCHING = 0.35
# How far one matching source pulls the estimate its way. Software differs between sources.
_SOURCE_WEIGHT = 1.5


class Bounded(Struct, frozen=True):
    """An estimate and the range around it."""

    low: float
    middle: float
    high: float

    @classmethod
    def around(cls, middle: float, half_width: float = 0.0) -> Self:
        """Return a range that is symmetric in natural logarithms."""
        return cls(middle * math.exp(-half_width), middle, middle * math.exp(half_width))


class Estimate(NamedTuple):
    """A throughput ratio and where it came from."""

    ratio: Bounded
    kind: Literal["published", "modelled"]
    evidence: str


def estimate_ratio(source: Setup, target: Setup, calibration: Calibration) -> Estimate:
    """Return the target's throughput per chip over the source's, with an 80% range."""
    if source == target:
        return Estimate(Bounded.around(1.0), "modelled", "the same chip on both sides")
    guess = calibration.log_rate(target) - calibration.log_rate(source)
    width = calibration.half_width(source, target, guess)
    pairs = [
        (one, other)
        for one in _matching(source, calibration)
        for other in _matching(target, calibration)
        if one.trial == other.trial
    ]
    if not pairs:
        evidence = _describe_model(source, target, calibration)
        return Estimate(Bounded.around(math.exp(guess), width), "modelled", evidence)
    ratios = [other.per_chip / one.per_chip for one, other in pairs]
    missed = fmean(
        math.log(ratio) - calibration.log_rate(setup_of(b)) + calibration.log_rate(setup_of(a))
        for ratio, (a, b) in zip(ratios, pairs, strict=True)
    )
    sources = sorted({one.source for one, _ in pairs})
    weight = _SOURCE_WEIGHT * len(sources)
    span = Bounded.around(math.exp(guess + missed * weight / (1 + weight)), width)
    seen = " to ".join(dict.fromkeys(f"{ratio:.2f}" for ratio in (min(ratios), max(ratios))))
    credit = "; ".join(f"{name} ({credits_by_source()[name].credit})" for name in sources)
    evidence = f"published results for this model on both chips give {seen} times: {credit}"
    return Estimate(span, "published", evidence)


def _matching(setup: Setup, calibration: Calibration) -> list[Measurement]:
    """Return the results for this chip, model shape, precision, request shape and load."""
    here, job = position(setup), setup.job

    def matches(other: Setup) -> bool:
        model = other.job.model
        same = (model.layers, model.experts) == (job.model.layers, job.model.experts)
        same = same and math.isclose(model.params_b, job.model.params_b, rel_tol=0.01)
        same = same and (other.job.precision == job.precision or not job.token_bytes)
        return same and math.dist(here, position(other)) < _MATCHING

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

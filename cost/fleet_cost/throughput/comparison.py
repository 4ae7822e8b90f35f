"""One what-if: a model on one chip against another at the same speed for users, with no fleet."""

import math
from typing import Literal

from msgspec import Struct

from fleet_core.text import money, plural
from fleet_cost.catalogue import Offer
from fleet_cost.throughput.calibration import shipped_calibration
from fleet_cost.throughput.curves import CurvePoint, curve, fastest, operating_point
from fleet_cost.throughput.estimate import Bounded, TooSlowError, estimate_ratio
from fleet_cost.throughput.physics import room_for
from fleet_cost.throughput.precision import supports
from fleet_cost.throughput.published import Setup, measurements

Verdict = Literal[
    "target_cheaper",
    "source_cheaper",
    "undecided",
    "unpriced",
    "target_too_slow",
    "source_too_slow",
    "both_too_slow",
]
_SWEEP = (0.25, 0.5, 1, 2)  # times the estimated concurrency


class Side(Struct, frozen=True, kw_only=True):
    """How the model sits on one of the chips, and what that costs. Prices are USD per chip-hour."""

    accelerator: str
    precision: str
    chips_per_replica: int
    fits: bool  # on the chips asked for
    precision_supported: bool
    meets_target: bool
    near_limit: bool  # whether it can meet the target at all is within the estimate's error
    operating_point: CurvePoint | None
    fastest: CurvePoint
    curve: list[CurvePoint]
    list_price: float | None
    price: float | None  # that the comparison uses
    price_basis: Literal["yours", "list"]
    offers: list[Offer]
    cost_per_million_output_tokens: float | None


class BakeoffPlan(Struct, frozen=True):
    """The loads at which to benchmark one side."""

    accelerator: str
    chips: int
    concurrencies: list[int]


class Comparison(Struct, frozen=True, kw_only=True):
    """The target over the source. Throughput is per chip, and cost is per token.

    The ratios are None if either chip cannot meet the latency target.
    """

    model: str
    precision: str
    input_tokens: float
    output_tokens: float
    concurrency: float | None
    tpot_seconds: float | None
    ttft_seconds: float | None
    cached_share: float
    split: bool
    source: Side
    target: Side
    throughput_ratio: float | None
    throughput_ratio_low: float | None
    throughput_ratio_high: float | None
    cost_ratio: float | None
    cost_ratio_low: float | None
    cost_ratio_high: float | None
    mixed_prices: bool  # one is the user's own, and the other a list price
    # The price of one chip at which both cost the same per token, the other's staying as it is.
    break_even_target_price: Bounded | None
    break_even_source_price: Bounded | None
    verdict: Verdict
    experiment: list[BakeoffPlan]  # empty where the evidence carries the verdict
    evidence_kind: str
    evidence: str
    notes: list[str]


def compare(
    here: Setup, there: Setup, prices: tuple[float | None, float | None] = (None, None)
) -> Comparison:
    """Return the estimate, at the user's prices or else at list prices.

    What does not fit or is not supported is estimated anyway, and said.
    """
    old, new = _side(here, prices[0]), _side(there, prices[1])
    ratio: Bounded | None
    try:
        ratio, kind, evidence = estimate_ratio(here, there)
    except TooSlowError as error:
        ratio, kind, evidence = None, "modelled", f"by a calibrated model, {error}"
    cost = (
        ratio.inverse().times(new.price / old.price) if ratio and new.price and old.price else None
    )
    verdict = _verdict(old, new, cost)
    # Across vendors, software that no model sees has moved results by more than the range.
    unproven = ratio and kind == "modelled" and here.chip.vendor != there.chip.vendor
    doubted = verdict == "undecided" or unproven or old.near_limit or new.near_limit
    doubted = doubted or _is_beyond_results(here)
    mixed = cost is not None and old.price_basis != new.price_basis
    notes = [*_notes(here, old), *_notes(there, new), *_price_notes(old, new, ratio, mixed=mixed)]
    return Comparison(
        model=here.job.model.name,
        precision=old.precision,
        input_tokens=here.job.input_tokens,
        output_tokens=here.job.output_tokens,
        concurrency=here.concurrency,
        tpot_seconds=here.tpot,
        ttft_seconds=here.ttft,
        cached_share=here.job.cached,
        split=here.split,
        source=old,
        target=new,
        throughput_ratio=ratio.middle if ratio else None,
        throughput_ratio_low=ratio.low if ratio else None,
        throughput_ratio_high=ratio.high if ratio else None,
        cost_ratio=cost.middle if cost else None,
        cost_ratio_low=cost.low if cost else None,
        cost_ratio_high=cost.high if cost else None,
        mixed_prices=mixed,
        break_even_target_price=ratio.times(old.price) if ratio and old.price else None,
        break_even_source_price=ratio.inverse().times(new.price) if ratio and new.price else None,
        verdict=verdict,
        experiment=[_plan(old), _plan(new)]
        if doubted and here.job.token_bytes and here != there
        else [],
        evidence_kind=kind,
        evidence=evidence,
        notes=list(dict.fromkeys(notes)),
    )


def _side(setup: Setup, own_price: float | None) -> Side:
    job, chip = setup.job, setup.chip
    point, best = operating_point(setup), fastest(setup)
    price = own_price or chip.list_price()
    limits = ((best.tpot_seconds, setup.tpot), (best.ttft_seconds, setup.ttft))
    strain = max((math.log(took / limit) for took, limit in limits if limit), default=-math.inf)
    hourly = point.tokens_per_second_per_chip * 3600 if point and job.token_bytes else None
    return Side(
        accelerator=chip.name,
        precision=job.precision.name,
        chips_per_replica=(point or best).chips_per_replica,
        fits=setup.chips is None or room_for(job, chip, setup.chips) >= 1,
        precision_supported=supports(chip, job.precision),
        meets_target=point is not None,
        near_limit=abs(strain) < shipped_calibration().speed_width,
        operating_point=point,
        fastest=best,
        curve=curve(setup) if job.token_bytes else [],
        list_price=chip.list_price(),
        price=price,
        price_basis="yours" if own_price else "list",
        offers=chip.price_spread(),
        cost_per_million_output_tokens=price / hourly * 1e6 if price and hourly else None,
    )


def _verdict(old: Side, new: Side, cost: Bounded | None) -> Verdict:
    if not old.meets_target:
        return "source_too_slow" if new.meets_target else "both_too_slow"
    if not new.meets_target:
        return "target_too_slow"
    if cost is None:
        return "unpriced"
    if cost.high < 1:
        return "target_cheaper"
    return "source_cheaper" if cost.low > 1 else "undecided"


def _plan(side: Side) -> BakeoffPlan:
    load = side.operating_point.concurrency if side.operating_point else 1
    loads = sorted({max(round(load * step), 1) for step in _SWEEP})
    return BakeoffPlan(side.accelerator, side.chips_per_replica, loads)


def _is_beyond_results(setup: Setup) -> bool:
    longest = max((row.input_tokens or 0) + (row.output_tokens or 0) for row in measurements())
    return setup.job.input_tokens + setup.job.output_tokens > longest


def _notes(setup: Setup, side: Side) -> list[str]:
    job, chip = setup.job, setup.chip
    notes = []
    if not side.fits:
        notes.append(
            f"{job.model.name} does not fit {setup.chips} x {chip.name}; "
            f"the estimate is for {plural(side.chips_per_replica, 'chip')}."
        )
    if not side.precision_supported:
        notes.append(
            f"{chip.name} cannot compute in {job.precision.name}; "
            "the estimate keeps those weights and computes in 16 bits."
        )
    room = room_for(job, chip, side.chips_per_replica)
    if setup.concurrency and setup.concurrency > room:
        notes.append(f"{chip.name} has memory for {int(room)} such requests; the others wait.")
    if side.near_limit:
        notes.append(
            f"Whether {chip.name} can meet the target at all is within the estimate's error."
        )
    if _is_beyond_results(setup):
        notes.append("No published result has requests this long, so the range may be too narrow.")
    if side.price is None:
        notes.append(f"{chip.name} has no list price.")
    return notes


def _price_notes(old: Side, new: Side, ratio: Bounded | None, *, mixed: bool) -> list[str]:
    """Say where a list price, and not the chips, may decide which is cheaper."""
    if not (ratio and old.price and new.price) or (old == new):
        return []
    notes = []
    if mixed:
        own, listed = (old, new) if old.price_basis == "yours" else (new, old)
        notes.append(
            f"This sets your price for {own.accelerator} against a list price for "
            f"{listed.accelerator}, on which you might get a discount too."
        )
    for side, flip in ((old, new.price / ratio.middle), (new, old.price * ratio.middle)):
        dearer = (side.price or 0) > flip
        flipping = [
            f"{offer.provider} ({money(offer.usd_per_chip_hour)})"
            for offer in side.offers
            if offer.plan == "on-demand" and (offer.usd_per_chip_hour > flip) != dearer
        ]
        if flipping and side.price_basis == "list":
            notes.append(
                f"The provider decides: by the estimate, {side.accelerator} is the "
                f"{'cheaper' if dearer else 'dearer'} chip on demand at {' or '.join(flipping)}."
            )
    return notes

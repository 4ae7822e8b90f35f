"""One what-if: a model on one chip against another, with no fleet."""

from msgspec import Struct

from fleet_core.text import plural
from fleet_cost.catalogue import Accelerator
from fleet_cost.throughput.calibration import Calibration, shipped_calibration
from fleet_cost.throughput.curves import fastest, operating_point
from fleet_cost.throughput.estimate import estimate_ratio
from fleet_cost.throughput.physics import Job, room_for
from fleet_cost.throughput.precision import supports
from fleet_cost.throughput.published import Setup


class Side(Struct, frozen=True):
    """How the model sits on one of the chips."""

    accelerator: str
    chips_per_replica: int
    fits: bool  # on the chips asked for
    precision_supported: bool
    list_price: float | None  # USD per chip-hour


class Comparison(Struct, frozen=True, kw_only=True):
    """The target over the source. Throughput is per chip; cost is per token at list prices."""

    model: str
    precision: str
    input_tokens: float
    output_tokens: float
    concurrency: int | None
    source: Side
    target: Side
    throughput_ratio: float
    throughput_ratio_low: float
    throughput_ratio_high: float
    cost_ratio: float | None
    cost_ratio_low: float | None
    cost_ratio_high: float | None
    evidence_kind: str
    evidence: str
    notes: list[str]


def compare(
    job: Job,
    source: Accelerator,
    target: Accelerator,
    chips: int | None = None,
    concurrency: int | None = None,
    calibration: Calibration | None = None,
) -> Comparison:
    """Return the estimate. What does not fit or is not supported is estimated anyway, and said."""
    here, there = (Setup(job, chip, chips, concurrency) for chip in (source, target))
    ratio, kind, evidence = estimate_ratio(here, there, calibration or shipped_calibration())
    old, new = _side(here), _side(there)
    price = new.list_price / old.list_price if new.list_price and old.list_price else None
    return Comparison(
        model=job.model.name,
        precision=job.precision.name,
        input_tokens=job.input_tokens,
        output_tokens=job.output_tokens,
        concurrency=concurrency,
        source=old,
        target=new,
        throughput_ratio=ratio.middle,
        throughput_ratio_low=ratio.low,
        throughput_ratio_high=ratio.high,
        cost_ratio=price and price / ratio.middle,
        cost_ratio_low=price and price / ratio.high,
        cost_ratio_high=price and price / ratio.low,
        evidence_kind=kind,
        evidence=evidence,
        notes=list(dict.fromkeys([*_notes(here, old), *_notes(there, new)])),
    )


def _side(setup: Setup) -> Side:
    job, chip, chips, *_ = setup
    return Side(
        accelerator=chip.name,
        chips_per_replica=(operating_point(setup) or fastest(setup)).chips_per_replica,
        fits=chips is None or room_for(job, chip, chips) >= 1,
        precision_supported=supports(chip, job.precision),
        list_price=chip.list_price(),
    )


def _notes(setup: Setup, side: Side) -> list[str]:
    job, chip, chips, concurrency, *_ = setup
    notes = []
    if not side.fits:
        notes.append(
            f"{job.model.name} does not fit {chips} x {chip.name}; "
            f"the estimate is for {plural(side.chips_per_replica, 'chip')}."
        )
    if not side.precision_supported:
        notes.append(
            f"{chip.name} cannot compute in {job.precision.name}; "
            "the estimate keeps those weights and computes in 16 bits."
        )
    room = room_for(job, chip, side.chips_per_replica)
    if concurrency and concurrency > room:
        notes.append(f"{chip.name} has memory for {int(room)} such requests; the others wait.")
    if side.list_price is None:
        notes.append(f"{chip.name} has no list price.")
    return notes

"""How many devices to commit to at a quoted price, found by replaying demand.

A committed device is paid for in every hour, and spares the on-demand price only in the hours in
which it is needed. So one more pays for itself if it is needed for a greater part of the time
than the committed price is of the on-demand price. Nothing else in fleetctl sizes a commitment.
"""

import bisect
import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from fleet_core.units import HOURS_PER_MONTH, MONTH, WEEK
from fleet_cost.catalogue import Accelerator

# How far demand is taken to drift in a week until history says otherwise. It is a judgement, and
# it weighs as much as one week of history.
ASSUMED_DRIFT = 0.05
# The fall in demand whose cost is given, unless another is asked for.
USUAL_FALL = 0.25
_Z_80 = 1.2816  # the standard deviations on each side of an 80% range
_WEEKS_PER_MONTH = MONTH / WEEK


class DemandStep(NamedTuple):
    """The mean devices in use in one stretch of time. Time with no demand needs its step too."""

    start: float
    seconds: float
    devices: float  # with those that existing terms cover
    prepaid: float = 0.0  # how many existing terms cover
    needed: float | None = None  # of `devices`, once idle ones are freed; None is all


class _Steps(NamedTuple):
    """Steps as columns, since sizing passes over them a hundred times."""

    start: NDArray[np.float64]
    seconds: NDArray[np.float64]
    devices: NDArray[np.float64]
    prepaid: NDArray[np.float64]


class CommitmentSize(Struct, frozen=True, kw_only=True):
    """A commitment, and what it would have saved. Money is for a month; a loss is negative."""

    devices: int  # more than the existing terms
    best: bool  # no other size saves more
    on_demand_price: float  # per device-hour
    committed_price: float
    term_months: float
    history_weeks: float
    # The history is at least a quarter of the term, and the low end of the range is a saving.
    well_founded: bool
    mean_demand: float  # devices, beyond the existing terms
    monthly_cost_before: float  # of that demand, all on demand
    monthly_cost_after: float  # of the commitment and of the demand above it
    monthly_saving: float  # if demand stays as it was
    monthly_saving_low: float  # an 80% range, as demand drifts over the term
    monthly_saving_high: float
    demand_low: float  # the part of today's demand that is left at the low end
    term_cost: float  # what is owed over the term, whatever happens
    use: float | None  # the part of the committed hours that demand would have filled
    break_even_use: float  # below this use, the commitment loses money
    break_even_fall: float | None  # the fall in all demand at which it saves nothing
    fall: float
    monthly_saving_if_demand_falls: float  # by `fall`
    monthly_saving_if_idle_freed: float
    devices_if_idle_freed: int  # the best size, had they been freed first


def listed_discount(chip: Accelerator, term_months: float) -> tuple[float, str] | None:
    """Return what a provider's list takes off a chip's price for a term, and whose list it is."""
    for offer in chip.offers:
        if offer.plan == "committed" and offer.term == f"{term_months / 12:g}y":
            listed = chip.list_price(offer.provider) or offer.usd_per_chip_hour
            return 1 - offer.usd_per_chip_hour / listed, f"{offer.provider}'s list price"
    return None


def size_commitment(
    steps: Sequence[DemandStep],
    on_demand: float,
    committed: float,
    *,
    term_months: float = 12,
    fall: float = USUAL_FALL,
    devices: int | None = None,
) -> CommitmentSize:
    """Return the commitment that saves most on any demand at any two prices, or judge `devices`.

    `steps` are in order and not empty; prices are per device-hour, and `on_demand` is above zero.
    Demand that falls leaves the existing terms in use, so it comes out of the new commitment first.
    """
    break_even = committed / on_demand
    *columns, needed = (np.array(each, np.float64) for each in zip(*steps, strict=True))
    held = _Steps(*columns)
    freed = held._replace(devices=np.where(np.isnan(needed), held.devices, needed))
    best = _best_size(held, break_even)
    size = best if devices is None else devices

    def saving(replayed: _Steps, scale: float = 1.0) -> float:
        return (_used(replayed, size, scale) * on_demand - size * committed) * HOURS_PER_MONTH

    weeks = sum(step.seconds for step in steps) / WEEK
    # The mean of a random walk over a term strays by a step times the root of a third of the term.
    spread = _weekly_drift(steps, size, weeks) * math.sqrt(term_months * _WEEKS_PER_MONTH / 3)
    low = math.exp(-_Z_80 * min(spread, 10))
    demand, expected, least = _used(held, math.inf), saving(held), saving(held, low)
    before = demand * on_demand * HOURS_PER_MONTH
    # In tenths of a percent.
    losing = bisect.bisect(range(1001), False, key=lambda n: saving(held, 1 - n / 1000) < -1e-6)
    return CommitmentSize(
        devices=size,
        best=size == best,
        on_demand_price=on_demand,
        committed_price=committed,
        term_months=term_months,
        history_weeks=weeks,
        well_founded=least > 0 and round(weeks) >= int(term_months * _WEEKS_PER_MONTH / 4),
        mean_demand=demand,
        monthly_cost_before=before,
        monthly_cost_after=before - expected,
        monthly_saving=expected,
        monthly_saving_low=least,
        monthly_saving_high=saving(held, 1 / low),
        demand_low=low,
        term_cost=size * committed * HOURS_PER_MONTH * term_months,
        use=_used(held, size) / size if size else None,
        break_even_use=break_even,
        break_even_fall=(losing - 1) / 1000 if expected > 0 else None,
        fall=fall,
        monthly_saving_if_demand_falls=saving(held, 1 - fall),
        monthly_saving_if_idle_freed=saving(freed),
        devices_if_idle_freed=_best_size(freed, break_even),
    )


def _used(steps: _Steps, size: float, scale: float = 1.0) -> float:
    """Return how many devices of a new commitment are in use on average, with demand scaled."""
    _, seconds, devices, prepaid = steps
    # Where existing terms cover it all, they may have room for growth too.
    beyond = devices * min(1, scale) > prepaid + 1e-9
    used = seconds * np.minimum(size, devices * scale - prepaid)
    return float(used[beyond].sum() / seconds.sum())


def _best_size(steps: _Steps, break_even: float) -> int:
    """Return how many devices each pay for themselves, in all the history and in its last week.

    The last week keeps out demand that has already gone.
    """
    ends = steps.start + steps.seconds
    spans = steps, _Steps(*(column[ends > ends[-1] - WEEK] for column in steps))

    def loses(n: int) -> bool:
        return any(_used(span, n + 1) - _used(span, n) <= break_even + 1e-9 for span in spans)

    return bisect.bisect(range(math.ceil(steps.devices.max())), False, key=loses)


def _weekly_drift(steps: Sequence[DemandStep], size: int, weeks: float) -> float:
    """Return the usual change from week to week in the demand that would be under commitment."""
    end = steps[-1].start + steps[-1].seconds
    seconds: dict[float, float] = defaultdict(float)
    covered: dict[float, float] = defaultdict(float)
    for step in steps:
        week = (step.start - end) // WEEK
        seconds[week] += step.seconds
        covered[week] += step.seconds * min(step.devices, step.prepaid + size)
    levels = [covered[week] / seconds[week] for week in seconds if seconds[week] > 0.9 * WEEK]
    changes = [2 * (b - a) / (a + b) if a + b else 0.0 for a, b in pairwise(levels)]
    evidence = min(weeks, len(changes) + 1)
    return math.sqrt((ASSUMED_DRIFT**2 + sum(change**2 for change in changes)) / evidence)

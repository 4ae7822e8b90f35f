"""From an option's monthly bill to its saving, its migration, its payback and its standing."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from fleet_core.text import count, money, percent
from fleet_core.units import MONTH
from fleet_cost.advice.results import (
    Action,
    EvidenceKind,
    MigrationCost,
    Option,
    OptionKind,
    Standing,
)
from fleet_cost.advice.situation import Situation
from fleet_cost.advice.sizing import Timetable
from fleet_cost.advice.steps import Column
from fleet_cost.catalogue import Accelerator
from fleet_cost.throughput.estimate import Bounded

_NOTHING = "it saves nothing"
_MISSES = "it misses the latency target at today's peak, and is sized to do no better"
SCHEDULE_NOTE = "A schedule saves only if the hosts that it frees stop being billed."


class Deployed(Struct, frozen=True):
    """The on-demand devices that an option runs on. With no timetable they are today's."""

    chip: Accelerator
    rate: float  # per device-hour
    listed: bool
    timetable: Timetable | None = None
    sizes: Sequence[float] = ()  # for each of its blocks
    ratio: float = 1.0  # one device's capacity over today's

    def devices_in(self, here: Situation) -> Column:
        """Return how many would have run in each of a workload's steps."""
        steps = here.profile.steps
        if self.timetable:
            return np.array(self.sizes)[self.timetable.block_at(steps.start)]
        return steps.devices if here.varies else np.minimum(steps.devices, here.devices)

    @property
    def fullest(self) -> float:
        """The highest load that any device would get, as a part of its capacity."""
        blocks = zip(self.timetable.blocks if self.timetable else (), self.sizes, strict=True)
        return max((block.need / size for block, size in blocks if size), default=0) / self.ratio

    @property
    def spare(self) -> float:
        """How far its load could grow before that is all of its capacity."""
        return max(1 / fullest - 1, 0) if (fullest := self.fullest) else 0


class Proposal(Struct, frozen=True):
    """An option before it is judged."""

    kind: OptionKind
    label: str
    accelerator: str
    devices: float
    new_cost: Bounded  # monthly, of whatever replaces today's devices
    kept_devices: float  # of today's
    evidence_kind: EvidenceKind
    evidence: str
    weeks: float | None = None  # of engineering, if it takes a migration
    fallback: bool = False  # some of today's devices are kept for a while
    doubt: str = ""
    caveats: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    other_vendor: bool = False
    deployed: Deployed | None = None
    replica: int = 1
    ratio: Bounded | None = None  # one device's capacity over today's
    price: float | None = None
    dearest: float = math.inf  # the price from which it is no cheaper per token

    def at_price(self, price: float) -> "Proposal":
        """Return the same devices at another price."""
        scaled = self.new_cost.times(price / (self.price or price))
        return replace(self, price=price, new_cost=scaled)


class Plan(NamedTuple):
    """A judged option, and what it came from."""

    option: Option
    proposal: Proposal


def _migration(here: Situation, proposal: Proposal) -> MigrationCost:
    if (weeks := proposal.weeks) is None:
        return MigrationCost()
    rates, stated = here.policy.migration, here.wishes.migration_cost
    engineering = weeks * rates.engineer_week if stated is None else stated
    both = rates.run_both_for / MONTH
    # Prepaid devices are there to fall back on at no further cost.
    old_cost = here.baseline - here.stranded(0)
    parts = (
        engineering,
        proposal.new_cost.middle * both,
        old_cost * rates.fallback * rates.fallback_for / MONTH if proposal.fallback else 0.0,
        rates.move_back_chance * (engineering + old_cost * both),
    )
    return MigrationCost(*parts, sum(parts))


def shortfall(here: Situation, saving: float, once: float, against: float, currency: str) -> str:
    """Return why a monthly saving does not count as real, or nothing if it does."""
    policy = here.policy
    if saving < 0.005:
        return _NOTHING
    if saving < policy.min_monthly_saving:
        return f"it saves under {money(policy.min_monthly_saving, currency)} a month"
    if saving < policy.min_saving * against:
        return f"it saves under {percent(policy.min_saving)}"
    if saving * policy.horizon_months <= once:
        return (
            f"it takes over {policy.horizon_months:g} months to pay back "
            f"a migration of {money(once, currency)}"
        )
    return ""


def _standing(
    here: Situation, proposal: Proposal, kept: float, once: float, currency: str
) -> tuple[Standing, str]:
    new, doubt = proposal.new_cost, proposal.doubt
    # A workload too small to fill today's chip can look cheaper on any smaller one.
    if not doubt and (proposal.price or 0) >= proposal.dearest:
        doubt = "it may be no cheaper per token, and save only by being smaller"
    least = here.policy.min_saving_across_vendors

    def falls_short(cost: float) -> str:
        saving = here.baseline - kept - cost
        reason = shortfall(here, saving, once, here.baseline, currency)
        if not reason and proposal.other_vendor and saving < least:
            return (
                f"a change of vendor must save {money(least, currency)} a month "
                "(advisor.min_saving_across_vendors)"
            )
        return reason

    if reason := falls_short(new.middle):
        freed = (here.kept_devices - proposal.kept_devices) * here.device_month
        if here.floor and new.middle < freed:
            return "rejected", f"{reason} while today's devices are prepaid"
        if reason == _NOTHING and here.baseline - kept > new.low:
            reason = "it may save something, but more likely saves nothing"
        return "rejected", reason + (" beyond right-sizing" if _beyond(here, reason) else "")
    at_worst = falls_short(new.high)
    if not (at_worst or doubt):
        return "proven", ""
    reason = doubt or f"at the low end of its range {at_worst}"
    # Among many wide ranges one always looks good, so a trial needs more than its middle.
    if proposal.evidence_kind == "prices" or falls_short(math.sqrt(new.middle * new.high)):
        return "rejected", f"at the low end of its range {at_worst}" if at_worst else reason
    return "promising", reason


def _beyond(here: Situation, reason: str) -> bool:
    return here.baseline < here.cost and reason.startswith(("it saves", "it may save"))


def judge(here: Situation, proposal: Proposal, currency: str) -> Plan:
    """Return a proposal's savings and standing."""
    new, migration, ratio = proposal.new_cost, _migration(here, proposal), proposal.ratio
    kept, once = here.cash(proposal.kept_devices), migration.total
    saving, low, high = (here.cost - kept - cost for cost in (new.middle, new.high, new.low))
    right_sizing = here.cost - here.baseline
    chip, chip_low = saving - right_sizing, low - right_sizing
    standing, reason = _standing(here, proposal, kept, once, currency)
    # The multiple of its new bill at which it just pays back by the horizon.
    even = max(1 + (chip - once / here.policy.horizon_months) / new.middle, 0) if new.middle else 0
    option = Option(
        kind=proposal.kind,
        label=proposal.label,
        accelerator=proposal.accelerator,
        devices=proposal.devices,
        standing=standing,
        reason=reason,
        caveats=proposal.caveats + (_MISSES,) * (here.misses_at_peak and bool(proposal.deployed)),
        monthly_cost=kept + new.middle,
        monthly_saving=saving,
        monthly_saving_low=low,
        monthly_saving_high=high,
        annual_saving=12 * saving,
        saving_fraction=saving / here.cost,
        right_sizing_saving=right_sizing,
        chip_saving=chip,
        chip_saving_low=chip_low,
        freed_capacity=here.stranded(proposal.kept_devices),
        migration=migration,
        payback_months=once / chip if once and chip > 0 else None,
        payback_months_high=once / chip_low if once and chip_low > 0 else None,
        price=proposal.price,
        break_even_price=proposal.price * even if proposal.price and ratio and even else None,
        throughput_ratio=ratio.middle if ratio else None,
        throughput_ratio_low=ratio.low if ratio else None,
        throughput_ratio_high=ratio.high if ratio else None,
        break_even_throughput_ratio=ratio.middle / even
        if proposal.price and ratio and even
        else None,
        evidence_kind=proposal.evidence_kind,
        evidence=proposal.evidence,
        notes=proposal.notes,
    )
    return Plan(option, proposal)


def followed_by(before: Option, after: Option, action: Action) -> Option:
    """Return `after`, which is priced as a whole, as `before` and then one more action."""
    earlier = before.actions or (Action(before.kind, before.label, before.monthly_saving),)
    return replace(after, label=f"{before.label}, then {action.label}", actions=(*earlier, action))


def size_range(sizes: Sequence[float]) -> str:
    """Return '8-32'."""
    return f"{count(min(sizes))}-{count(max(sizes))}"

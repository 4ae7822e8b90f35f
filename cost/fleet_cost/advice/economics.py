"""From an option's monthly bill to its saving, its migration, its payback and its standing."""

import math
from typing import NamedTuple

from fleet_core.text import money, percent
from fleet_core.units import HOUR, HOURS_PER_MONTH
from fleet_cost.advice.results import EvidenceKind, MigrationCost, Option, OptionKind, Standing
from fleet_cost.advice.situation import Situation
from fleet_cost.throughput.estimate import Bounded

_MONTH = HOURS_PER_MONTH * HOUR


class Proposal(NamedTuple):
    """An option before it is judged."""

    kind: OptionKind
    label: str
    accelerator: str
    devices: float
    new_cost: Bounded  # monthly, of whatever replaces today's devices
    kept_devices: float  # of today's
    evidence_kind: EvidenceKind
    evidence: str
    migration: MigrationCost = MigrationCost()
    doubt: str = ""
    notes: tuple[str, ...] = ()
    other_vendor: bool = False


def migration_cost(here: Situation, weeks: float, new_cost: float, fallback: bool) -> MigrationCost:
    """Return what a change costs once, given its engineering and the new monthly bill."""
    rates, stated = here.policy.migration, here.wishes.migration_cost
    engineering = weeks * rates.engineer_week if stated is None else stated
    both = rates.run_both_for / _MONTH
    # Prepaid devices are there to fall back on at no further cost.
    old_cost = here.baseline - here.prepaid
    parts = (
        engineering,
        new_cost * both,
        old_cost * rates.fallback * rates.fallback_for / _MONTH if fallback else 0.0,
        rates.move_back_chance * (engineering + old_cost * both),
    )
    return MigrationCost(*parts, sum(parts))


def shortfall(here: Situation, saving: float, once: float, against: float, currency: str) -> str:
    """Return why a monthly saving does not count as real, or nothing if it does."""
    policy = here.policy
    if saving < 0.005:
        return "it saves nothing"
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


def _standing(here: Situation, proposal: Proposal, currency: str) -> tuple[Standing, str]:
    new, kept = proposal.new_cost, here.cash(proposal.kept_devices)
    least = here.policy.min_saving_across_vendors

    def falls_short(cost: float) -> str:
        saving = here.baseline - kept - cost
        reason = shortfall(here, saving, proposal.migration.total, here.baseline, currency)
        if not reason and proposal.other_vendor and saving < least:
            return (
                f"a change of vendor must save {money(least, currency)} a month "
                "(advisor.min_saving_across_vendors)"
            )
        return reason

    if reason := falls_short(new.middle):
        freed = (here.kept_devices() - proposal.kept_devices) * here.device_month
        if here.prepaid and new.middle < freed:
            return "rejected", f"{reason} while today's devices are prepaid"
        return "rejected", reason + (" beyond right-sizing" if _beyond(here, reason) else "")
    at_worst = falls_short(new.high)
    if not (at_worst or proposal.doubt):
        return "proven", ""
    reason = proposal.doubt or f"at the low end of its range {at_worst}"
    # Among many wide ranges one always looks good, so a trial needs more than its middle.
    if proposal.evidence_kind == "prices" or falls_short(math.sqrt(new.middle * new.high)):
        return "rejected", f"at the low end of its range {at_worst}" if at_worst else reason
    return "promising", reason


def _beyond(here: Situation, reason: str) -> bool:
    return here.baseline < here.cost and reason.startswith("it saves")


def judge(here: Situation, proposal: Proposal, currency: str) -> Option:
    """Return a proposal's savings and standing."""
    new, once = proposal.new_cost, proposal.migration.total
    kept = here.cash(proposal.kept_devices)
    saving, low, high = (here.cost - kept - cost for cost in (new.middle, new.high, new.low))
    right_sizing = here.cost - here.baseline
    chip, chip_low = saving - right_sizing, low - right_sizing
    standing, reason = _standing(here, proposal, currency)
    return Option(
        kind=proposal.kind,
        label=proposal.label,
        accelerator=proposal.accelerator,
        devices=proposal.devices,
        standing=standing,
        reason=reason,
        monthly_cost=kept + new.middle,
        monthly_saving=saving,
        monthly_saving_low=low,
        monthly_saving_high=high,
        annual_saving=12 * saving,
        saving_fraction=saving / here.cost,
        right_sizing_saving=right_sizing,
        chip_saving=chip,
        chip_saving_low=chip_low,
        freed_capacity=kept - proposal.kept_devices * here.device_month,
        migration=proposal.migration,
        payback_months=once / chip if once and chip > 0 else None,
        payback_months_high=once / chip_low if once and chip_low > 0 else None,
        evidence_kind=proposal.evidence_kind,
        evidence=proposal.evidence,
        notes=proposal.notes,
    )


def break_even_factor(here: Situation, option: Option, new_cost: float) -> float | None:
    """Return the multiple of its new bill at which an option just pays back by the horizon."""
    room = option.chip_saving - option.migration.total / here.policy.horizon_months
    factor = 1 + room / new_cost
    return factor if factor > 0 else None

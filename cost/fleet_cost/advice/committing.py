"""Commitments to the devices that remain once the other advice is taken, by chip and site."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from fleet_core.text import count, percent
from fleet_core.units import HOURS_PER_MONTH, WEEK, format_duration
from fleet_cost.advice.economics import Deployed, Plan, Proposal, followed_by, judge
from fleet_cost.advice.evidence import RejectedError
from fleet_cost.advice.fleet import AdvisedFleet, SharedCapacity
from fleet_cost.advice.results import Action, Option, SharedCommitment
from fleet_cost.advice.situation import Situation
from fleet_cost.commitments import CommitmentSize, DemandStep, listed_discount, size_commitment
from fleet_cost.throughput.estimate import Bounded

_OWED = "A commitment is owed for its term, and so rules out a move until it ends."
# Devices that are less busy than this are not committed to until their need is known.
_UNDER_USED = 0.3


class Share(NamedTuple):
    """A workload's part of a commitment."""

    whole: SharedCommitment
    part: float


def unchanged(here: Situation) -> Deployed:
    """Return a workload's devices as they are."""
    return Deployed(here.chip, here.on_demand_month / HOURS_PER_MONTH, here.profile.at_list_price)


def discount_for(here: Situation, deployed: Deployed | None) -> tuple[float, str]:
    """Return what a year takes off the price, and who says so, or raise RejectedError."""
    wishes = here.wishes
    if deployed is None or (deployed.chip is here.chip and "spot" in here.profile.plans):
        raise RejectedError("it would not run on whole on-demand devices")
    if wishes.on_premises:
        raise RejectedError("the workload must stay on premises")
    if wishes.research or wishes.frequent_model_changes or not here.saw_a_day:
        raise RejectedError("nothing shows that its size will hold for a year")
    usage = here.profile.usage
    observed = usage.busy_s + usage.idle_s
    if not (deployed.timetable or here.was_sized) and usage.busy_s < _UNDER_USED * observed:
        busy = percent(usage.busy_s / observed)
        raise RejectedError(f"its devices are {busy} busy, so some may have to go first")
    if (stated := here.policy.commitment_discount) is not None:
        return stated, "advisor.commitment_discount"
    if deployed.listed and (listed := listed_discount(deployed.chip, 12)):
        return listed
    raise RejectedError("no discount is known; set advisor.commitment_discount")


def _size(
    members: Mapping[Situation, Deployed], steps: Sequence[DemandStep], fleet: AdvisedFleet
) -> SharedCommitment:
    """The lowest price among the members stands for all, so that no saving is overstated."""
    here, deployed = min(members.items(), key=lambda member: member[1].rate)
    discount, origin = discount_for(here, deployed)
    site = here.profile.account.site
    fixed = fleet.quotes.tariff(site, deployed.chip).overhead_rate
    return SharedCommitment(
        deployed.chip.name,
        site,
        tuple(sorted({each.profile.name for each in members})),
        f"{percent(discount)} off ({origin})",
        size_commitment(steps, deployed.rate, deployed.rate - discount * (deployed.rate - fixed)),
    )


def _may_commit(here: Situation, deployed: Deployed | None) -> bool:
    try:
        discount_for(here, deployed)
    except RejectedError:
        return False
    return deployed is not None and deployed.rate > 0


def alone(here: Situation, deployed: Deployed | None, fleet: AdvisedFleet) -> Share | None:
    """Return what one workload would commit to by itself, to weigh its options by."""
    if deployed is None or not _may_commit(here, deployed):
        return None
    profile, past = here.profile, here.profile.steps
    prepaid = np.zeros(len(past))
    if deployed.chip is here.chip:
        capacity = fleet.capacity(profile.account.site, deployed.chip.name)
        prepaid = capacity.covering(past.prepaid, 1, past.start)
    levels: dict[tuple[float, float], float] = defaultdict(float)
    levels[0, 0] = profile.span - profile.seconds
    pairs = zip(deployed.devices_in(here).round().tolist(), prepaid.round().tolist(), strict=True)
    for level, seconds in zip(pairs, past.seconds.tolist(), strict=True):
        levels[level] += seconds
    scale = min(WEEK / profile.span, 1)
    steps, start = [], 0.0
    for level, seconds in levels.items():
        steps.append(DemandStep(start, seconds * scale, *level))
        start += seconds * scale
    whole = _size({here: deployed}, steps, fleet)
    return Share(whole, 1.0) if whole.sizing.devices else None


def share_out(
    running: Mapping[Situation, Deployed | None], fleet: AdvisedFleet
) -> dict[Situation, Share]:
    """Size one commitment for each chip and site, and divide it by each workload's use of it."""
    pools: dict[tuple[str, str], dict[Situation, Deployed]] = defaultdict(dict)
    for here, deployed in running.items():
        if deployed and _may_commit(here, deployed):
            pools[here.profile.account.site, deployed.chip.name][here] = deployed
    shares: dict[Situation, Share] = {}
    for (site, chip), members in pools.items():
        # What a workload leaves behind is still paid for, and others draw on it.
        holders = [
            here
            for here, deployed in running.items()
            if (here.profile.account.site, here.chip.name) == (site, chip)
            if here in members or deployed is None or deployed.chip is not here.chip
        ]
        steps = _demand(members, holders, fleet.capacity(site, chip))
        whole = _size(members, steps, fleet)
        if whole.sizing.devices and whole.sizing.monthly_saving >= fleet.policy.min_monthly_saving:
            uses = _uses(members, steps, whole.sizing)
            shares |= {here: Share(whole, use / sum(uses.values())) for here, use in uses.items()}
    return {here: share for here, share in shares.items() if share.part}


def _demand(
    members: Mapping[Situation, Deployed], holders: Iterable[Situation], capacity: SharedCapacity
) -> list[DemandStep]:
    starts = np.unique(np.concatenate([here.profile.steps.start for here in members]))
    seconds, devices, prepaid, on_demand = np.zeros((4, len(starts)))
    for here, deployed in members.items():
        at = starts.searchsorted(here.profile.steps.start)
        devices[at] += deployed.devices_in(here)
        seconds[at] = here.profile.steps.seconds
    for here in holders:
        past = here.profile.steps[np.isin(here.profile.steps.start, starts)]
        at = starts.searchsorted(past.start)
        prepaid[at] += past.prepaid
        on_demand[at] += past.devices - past.prepaid
    columns = starts, seconds, devices, capacity.covering(prepaid, on_demand, starts)
    steps = list(map(DemandStep, *(column.tolist() for column in columns)))
    if not any(here.varies for here in members):
        return steps
    # A commitment is paid for in pauses too, and in those at the ends of the history.
    stops = [step.start + step.seconds for step in steps]
    resumes = [step.start for step in steps[1:]]
    resumes.append(steps[0].start + max(here.profile.span for here in members))
    pauses = [DemandStep(a, b - a, 0) for a, b in zip(stops, resumes, strict=True) if b > a]
    return sorted(steps + pauses)


def _uses(
    members: Mapping[Situation, Deployed], steps: Iterable[DemandStep], sizing: CommitmentSize
) -> dict[Situation, float]:
    start, seconds, devices, prepaid = np.array([step[:4] for step in steps]).T
    drawn = seconds * np.clip(devices - prepaid, 0, sizing.devices)
    covered = np.divide(drawn, devices, out=np.zeros_like(drawn), where=devices > 0)
    return {
        here: float(covered[start.searchsorted(here.profile.steps.start)] @ each.devices_in(here))
        for here, each in members.items()
    }


def with_commitment(here: Situation, plan: Plan | None, share: Share, currency: str) -> Option:
    """Return a plan followed by a commitment, or with no plan the commitment alone."""
    whole, part = share
    sizing = whole.sizing
    devices, saving = round(part * sizing.devices, 6), part * sizing.monthly_saving
    more = here.prepaid and whole.accelerator == here.chip.name
    label = f"commit to {count(devices)}" + (" more" if more else "")
    before = plan.option if plan else _nothing(here, whole, currency)
    history = format_duration(round(sizing.history_weeks * 7) * WEEK / 7)
    short = () if sizing.well_founded else (f"a year's commitment rests on {history} of history",)
    pooled = (
        f"This is its part of one commitment to {sizing.devices} x {whole.accelerator}, shared by "
        f"{len(whole.workloads)} workloads."
    )
    low = part * sizing.monthly_saving_low
    option = replace(
        before,
        monthly_cost=before.monthly_cost - saving,
        monthly_saving=before.monthly_saving + saving,
        monthly_saving_low=before.monthly_saving_low + low,
        monthly_saving_high=before.monthly_saving_high + part * sizing.monthly_saving_high,
        annual_saving=before.annual_saving + 12 * saving,
        saving_fraction=before.saving_fraction + saving / here.cost,
        chip_saving=before.chip_saving + saving,
        chip_saving_low=before.chip_saving_low + low,
        committed_devices=devices,
        standing="proven" if sizing.well_founded else "promising",
        reason="" if sizing.well_founded else "demand may not last for the term",
        caveats=before.caveats + short,
        notes=(*before.notes, *[pooled] * (len(whole.workloads) > 1), _OWED),
    )
    of_all = f" (its part of {sizing.devices})" * (devices != sizing.devices)
    if plan:
        return followed_by(before, option, Action("commit", label + of_all, saving))
    label += f"{'' if more else ' x'} {whole.accelerator}{of_all}"
    return replace(option, label=label, devices=devices)


def _nothing(here: Situation, whole: SharedCommitment, currency: str) -> Option:
    text = f"the demand for {whole.accelerator} at its site replayed, at {whole.quote}"
    free = Bounded.around(0.0)
    proposal = Proposal("commit", "", whole.accelerator, 0, free, here.devices, "prices", text)
    option = judge(here, proposal, currency).option
    return replace(option, right_sizing_saving=0.0, chip_saving=0.0, chip_saving_low=0.0)

"""The verdict on each workload, and the fleet's totals."""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from fleet_core.units import DAY, HOUR
from fleet_cost.advice import committing, remarks, wording
from fleet_cost.advice.bake_off_commands import bake_off_command
from fleet_cost.advice.choices import Choice
from fleet_cost.advice.committing import Share, with_commitment
from fleet_cost.advice.evidence import RejectedError
from fleet_cost.advice.fleet import AdvisedFleet
from fleet_cost.advice.results import (
    Advice,
    AdviceTotals,
    Option,
    Rejection,
    SharedCommitment,
    Verdict,
    WorkloadAdvice,
)
from fleet_cost.advice.situation import Situation

_VERDICTS: dict[str, Verdict] = {"commit": "commit"}
_VERDICTS |= dict.fromkeys(("right-size", "schedule", "smaller", "slice"), "right-size")


def advise_fleet(fleet: AdvisedFleet) -> tuple[list[WorkloadAdvice], list[SharedCommitment]]:
    """Return advice for what ran in the last day of data, the best saving first.

    The commitments are those that the workloads' advice has a part in.
    """
    latest = max((here.profile.last for here in fleet.situations), default=0)
    current = [here for here in fleet.situations if here.profile.last > latest - DAY]
    choices = _choose([here for here in current if not remarks.missing_to_judge(here)], fleet)
    running = {
        here: choices[here].deployed if here in choices else committing.unchanged(here)
        for here in current
        if here.cost
    }
    shares = committing.share_out(running, fleet)
    advice = [
        _judged(choices[here], shares.get(here), fleet)
        if here in choices
        else _unjudged(here, shares.get(here), fleet)
        for here in current
    ]
    return sorted(advice, key=_rank), list(dict.fromkeys(each.whole for each in shares.values()))


def _choose(workloads: Sequence[Situation], fleet: AdvisedFleet) -> dict[Situation, Choice]:
    """Choose in turn, since workloads that share a commitment can free only what is above it."""
    sharing = {here: pool for here in workloads if (pool := _shared_pool(here, fleet))}
    above = {pool: -float(fleet.signed(here)) for here, pool in sharing.items()}
    for here, pool in sharing.items():
        above[pool] += here.devices - here.prepaid_devices
    choices = {}
    for here in sorted(workloads, key=lambda here: -here.cost):
        if here in sharing:
            here.releasable = min(here.devices, max(above[sharing[here]], 0))
        choices[here] = choice = Choice(here, fleet)
        if here in sharing and choice.plan:
            option, proposal = choice.plan
            kept = min(option.schedule) if option.kind == "schedule" else proposal.kept_devices
            above[sharing[here]] -= here.devices - max(kept, here.floor)
    return choices


def _shared_pool(here: Situation, fleet: AdvisedFleet) -> tuple[str, str] | None:
    pool = here.profile.account.site, here.chip.name
    partly = 0 < here.prepaid_devices < here.devices and not here.varies
    soon = here.prepaid_devices < here.devices and fleet.signed(here)
    return pool if soon or (partly and fleet.capacity(*pool).at(fleet.now)) else None


def _rank(advice: WorkloadAdvice) -> tuple[bool, float, float]:
    saving = advice.shown.monthly_saving if advice.shown else 0
    return advice.advised is None, -saving, -(advice.monthly_cost or 0)


def _today(here: Situation) -> WorkloadAdvice:
    profile, account = here.profile, here.profile.account
    return WorkloadAdvice(
        workload=profile.name,
        site=account.site,
        team=account.team,
        model=account.model,
        accelerator=account.accelerator,
        own_labels=dict(account.labels),
        devices=here.devices,
        price=profile.rate,
        at_list_price=profile.at_list_price,
        list_prices=tuple(here.chip.price_spread()),
        simulated=bool(account.simulated),
        monthly_cost=None if profile.rate is None else here.cost,
        hours_observed=profile.seconds / HOUR,
        verdict="cannot-tell",
        summary="",
    )


def _unjudged(here: Situation, share: Share | None, fleet: AdvisedFleet) -> WorkloadAdvice:
    """A commitment needs only a history of devices, so it can be advised where nothing else can."""
    missing = remarks.missing_to_judge(here)
    if share is None:
        text = f"Cannot tell: {missing}."
        return replace(_today(here), summary=text, held_back=(text,))
    option = with_commitment(here, None, share, fleet.currency)
    text = f"Cannot tell whether fewer or other devices would do: {missing}."
    advice = replace(
        _today(here), verdict="commit", advised=option, options=(option,), held_back=(text,)
    )
    return replace(advice, summary=wording.summary(advice, fleet.currency))


def _judged(choice: Choice, share: Share | None, fleet: AdvisedFleet) -> WorkloadAdvice:
    here, currency = choice.here, fleet.currency
    advised = choice.plan and choice.plan.option
    if share:
        advised = with_commitment(here, choice.plan, share, currency)
    options = _options(choice, advised, fleet)
    trial = choice.trial and choice.trial.option
    if trial and advised and trial.monthly_saving <= advised.monthly_saving:
        trial = None
    contender = _contender(choice)
    advice = replace(
        _with_speed(_today(here), choice),
        chips_per_replica=here.layout.replica if here.knows_replica else None,
        caveat=here.caveat,
        held_back=tuple(remarks.held_back(choice, options, fleet)),
        advised=advised,
        move=choice.move and choice.move.option,
        trial=trial,
        contender=contender,
        would_change=tuple(remarks.would_change(choice, contender, share, fleet)),
        peak_load=here.peak.need / here.peak.today if here.may_shrink else None,
        for_leaving_gpus=choice.suits.in_favour if here.chip.kind == "gpu" else (),
        against_leaving_gpus=choice.suits.against if here.chip.kind == "gpu" else (),
        options=tuple(options),
        rejected=(*([] if share else [_no_commitment(choice)]), *choice.rejected),
        notes=tuple(remarks.notes(here, fleet)),
    )
    if advised or trial:
        verdict = _VERDICTS.get(advised.kind, "migrate") if advised else "bake-off"
        return replace(advice, verdict=verdict, summary=wording.summary(advice, currency))
    if missing := remarks.missing_to_compare(choice, fleet):
        return replace(advice, summary=f"Cannot tell whether another chip costs less: {missing}.")
    return replace(advice, verdict="stay", summary=remarks.why_stay(here, contender, fleet))


def _options(choice: Choice, advised: Option | None, fleet: AdvisedFleet) -> list[Option]:
    """Return the advised option, then the rest. Only one of them can be taken."""
    options = [plan.option for plan in choice.plans]
    if advised and advised.kind != "commit" and (instead := choice.commitment_as_it_is):
        option = with_commitment(choice.here, None, instead, fleet.currency)
        reason = "it keeps devices that the advice gives up"
        proven = sum(each.standing == "proven" for each in options)
        options.insert(proven, replace(option, standing="rejected", reason=reason))
    return [*filter(None, [advised]), *(each for each in options if each is not advised)]


def _no_commitment(choice: Choice) -> Rejection:
    here, reason = choice.here, "too few on-demand devices are needed for long enough"
    try:
        committing.discount_for(here, committing.unchanged(here))
    except RejectedError as error:
        reason = str(error)
    else:
        reason = reason if choice.deployed else "the devices that it would be for are to change"
    return Rejection("a commitment", reason)


def _contender(choice: Choice) -> Option | None:
    if (plan := choice.contender) is None:
        return None
    deployed = plan.proposal.deployed
    return replace(
        plan.option,
        verdict_flips_at_price=choice.flip_price(plan),
        list_prices=tuple(deployed.chip.price_spread()) if deployed else (),
    )


def _with_speed(advice: WorkloadAdvice, choice: Choice) -> WorkloadAdvice:
    """Add what concerns only a workload that makes tokens."""
    here, plan = choice.here, choice.contender
    if not (here.profile.usage.output_tokens and here.curve):
        return advice
    target = here.target
    loads = [point.load for point in here.curve.points]
    loads += [loads[-1] * beyond for beyond in (1.1, 1.2, 1.3)]
    command = plan and bake_off_command(here, plan.option.accelerator, plan.proposal.replica)
    return replace(
        advice,
        bake_off_command=command or "",
        ttft_target_seconds=target.ttft,
        tpot_target_seconds=target.tpot,
        tpot_measure=target.measure,
        stated_targets=tuple(sorted({"ttft", "tpot"} & here.wishes.model_fields_set)),
        ttft_today_seconds=here.delivered("ttft"),
        tpot_today_seconds=here.delivered(target.measure),
        curve=tuple(filter(None, map(here.latency_at, loads))),
    )


def only(advice: Advice, kept: Sequence[WorkloadAdvice]) -> Advice:
    """Return the advice for some of its workloads."""
    names = {(each.site, each.workload) for each in kept}
    commitments = (c for c in advice.commitments if names & {(c.site, w) for w in c.workloads})
    return replace(
        advice, workloads=tuple(kept), total=add_up(kept), commitments=tuple(commitments)
    )


def add_up(workloads: Sequence[WorkloadAdvice]) -> AdviceTotals:
    """Return the fleet's totals, which count one option for each workload."""
    taken = [each.advised for each in workloads if each.advised]
    unproven = [each.trial for each in workloads if each.trial and not each.advised]
    return AdviceTotals(
        monthly_cost=math.fsum(each.monthly_cost or 0 for each in workloads),
        monthly_saving=math.fsum(option.monthly_saving for option in taken),
        monthly_saving_low=math.fsum(option.monthly_saving_low for option in taken),
        monthly_saving_high=math.fsum(option.monthly_saving_high for option in taken),
        annual_saving=math.fsum(option.annual_saving for option in taken),
        right_sizing_saving=math.fsum(option.right_sizing_saving for option in taken),
        chip_saving=math.fsum(option.chip_saving for option in taken),
        migration_cost=math.fsum(option.migration.total for option in taken),
        unproven_saving=math.fsum(option.monthly_saving for option in unproven),
    )

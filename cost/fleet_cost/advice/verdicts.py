"""Weighing every option for each workload, and adding up the fleet."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from msgspec.structs import replace

from fleet_core.text import money, percent
from fleet_core.units import DAY, HOUR, format_time
from fleet_cost.advice import stays, wording
from fleet_cost.advice.evidence import RejectedError
from fleet_cost.advice.fleet import AdvisedFleet
from fleet_cost.advice.moves import examine, move_options
from fleet_cost.advice.results import (
    AdviceTotals,
    Option,
    Rejection,
    Verdict,
    WorkloadAdvice,
)
from fleet_cost.advice.situation import Situation
from fleet_cost.advice.suitability import Suitability, suitability
from fleet_cost.terms import Capacity, Price

# A workload from which right-sizing takes this much is told to do that first.
_UNDER_USED = 0.3
# A measured saving of this part of the bill is named even where it is not advised.
_NOTABLE = 0.05
_MEASURED = ("fleet", "bake-off")
_VERDICTS: dict[str, Verdict] = {"right-size": "right-size", "commit": "commit"}
_STANDINGS = ("proven", "promising", "rejected")
_STAYS: dict[str, Callable[[Situation, AdvisedFleet], Option]] = {
    "right-sizing": stays.right_size,
    "a commitment": stays.commit,
    "another provider": stays.change_provider,
    "a hosted API": stays.hosted_api,
}


def advise_fleet(fleet: AdvisedFleet) -> list[WorkloadAdvice]:
    """Return advice for each workload that ran in the last day of data, the best saving first."""
    ends = {here: here.profile.steps[-1].start for here in fleet.situations}
    latest = max(ends.values(), default=0)
    advice = [advise(here, fleet) for here, end in ends.items() if end > latest - DAY]
    return sorted(advice, key=_rank)


def _rank(advice: WorkloadAdvice) -> tuple[bool, float, float]:
    saving = advice.shown.monthly_saving if advice.shown else 0
    return advice.advised is None, -saving, -(advice.monthly_cost or 0)


def advise(here: Situation, fleet: AdvisedFleet) -> WorkloadAdvice:
    """Return the verdict on one workload, with every option and every refusal."""
    profile, account = here.profile, here.profile.account
    blank = WorkloadAdvice(
        workload=profile.name,
        site=account.site,
        team=account.team,
        model=account.model,
        accelerator=account.accelerator,
        own_labels=dict(account.labels),
        devices=here.devices,
        monthly_cost=None if profile.rate is None else here.cost,
        hours_observed=profile.seconds / HOUR,
        verdict="stay",
        summary="",
    )
    if not here.cost:
        return _no_advice(blank, f"{account.accelerator} has no price")
    if here.capacity is None:
        trains = account.purpose == "training"
        why = "it is training" if trains else "under an hour of its work was counted"
        return _no_advice(blank, why)
    suits = suitability(here)
    options, rejected, replicas = _consider(here, fleet, suits)
    advised, move, trial = _choose(here, options)
    summary = wording.summary(here, advised, move, trial, fleet.currency)
    serves_tokens = bool(profile.usage.output_tokens)
    return replace(
        blank,
        verdict=_VERDICTS.get(advised.kind, "migrate") if advised else _idle_verdict(trial),
        summary=summary or _why_stay(here, options, fleet),
        caveat=here.caveat,
        held_back=tuple(_held_back(here, options, rejected, fleet)),
        advised=advised,
        move=move,
        trial=trial,
        bake_off_command=wording.bake_off_command(here, trial, replicas[trial.accelerator])
        if trial and serves_tokens
        else "",
        ttft_target_seconds=here.target.ttft if serves_tokens else None,
        tpot_target_seconds=here.target.tpot if serves_tokens else None,
        peak_load=here.peak.need / here.peak.today if here.may_shrink else None,
        for_leaving_gpus=suits.in_favour if here.chip.kind == "gpu" else (),
        against_leaving_gpus=suits.against if here.chip.kind == "gpu" else (),
        options=tuple(options),
        rejected=tuple(rejected),
        notes=tuple(_notes(here, fleet)),
    )


def _no_advice(blank: WorkloadAdvice, reason: str) -> WorkloadAdvice:
    text = f"No advice: {reason}."
    return replace(blank, summary=text, held_back=(text,))


def _held_back(
    here: Situation, options: Sequence[Option], rejected: Sequence[Rejection], fleet: AdvisedFleet
) -> Iterable[str]:
    """Name each measured saving that is not advised, and what keeps one from being measured."""
    if here.counted < 1:
        yield (
            f"Hosts with {percent(1 - here.counted)} of its busy time count no work, and are taken "
            "to serve as much as the rest. Scrape their engines or, if they are other hosts' "
            "workers, set counts_are_complete."
        )
    for option in options:
        resized = option.kind == "right-size"
        saving = (option.monthly_saving if resized else option.chip_saving) + option.freed_capacity
        measured = option.evidence_kind in _MEASURED and option.kind != "split"
        if measured and option.standing == "rejected" and saving >= _NOTABLE * here.cost:
            catch = f", but {option.reason}"
            if option.freed_capacity:
                catch = f" once the term of the prepaid devices ends{_term_end(here, fleet)}"
            yield f"{option.label} would save {money(saving, fleet.currency)} a month{catch}."
    peers = fleet.peers(here)
    for each in rejected:
        if each.candidate in peers:
            yield f"{each.candidate} runs this model too, but {each.reason}."


def _idle_verdict(trial: Option | None) -> Verdict:
    return "bake-off" if trial else "stay"


def _consider(
    here: Situation, fleet: AdvisedFleet, suits: Suitability
) -> tuple[list[Option], list[Rejection], dict[str, int]]:
    """Return the options, best first; the refusals; and each candidate's replica size."""
    options, rejected, replicas = [], [], {}
    for name, build in _STAYS.items():
        try:
            options.append(build(here, fleet))
        except RejectedError as reason:
            rejected.append(Rejection(name, str(reason)))
    rejected.append(Rejection("spot", stays.why_not_spot(here, fleet)))
    for chip in fleet.candidates(here):
        try:
            candidate = examine(here, chip, fleet, suits)
        except RejectedError as reason:
            rejected.append(Rejection(chip.name, str(reason)))
        else:
            options += move_options(here, candidate, fleet, suits)
            replicas[chip.name] = candidate.shape.replica
    return sorted(options, key=partial(_order, here)), rejected, replicas


def _order(here: Situation, option: Option) -> tuple[int, float]:
    """Order by standing, then by the lower half of the range, net of migration."""
    saving = (option.monthly_saving + option.monthly_saving_low) / 2
    net = saving - option.migration.total / here.policy.horizon_months
    return _STANDINGS.index(option.standing), -net


def _choose(
    here: Situation, options: Sequence[Option]
) -> tuple[Option | None, Option | None, Option | None]:
    """Return the option to take, the best proven change of chip, and the one to try."""
    proven = [option for option in options if option.standing == "proven"]
    move = next((option for option in proven if option.kind in ("move", "split")), None)
    smaller = next((option for option in proven if option.kind == "right-size"), None)
    advised = proven[0] if proven else None
    if smaller and smaller.saving_fraction >= _UNDER_USED:
        advised = smaller
    promising = (option for option in options if option.standing == "promising")
    trial = None if move else next(promising, None)
    if trial and advised and trial.monthly_saving <= advised.monthly_saving:
        trial = None
    return advised, move, trial


def _why_stay(here: Situation, options: Sequence[Option], fleet: AdvisedFleet) -> str:
    others = [option for option in options if option.kind in ("move", "split")]
    if not others:
        return "Stay: no other accelerator qualifies."
    measured = [option for option in others if option.evidence_kind in _MEASURED]
    nearest = (measured or others)[0]
    text = f"Stay. The nearest alternative is {nearest.label}, but {nearest.reason}."
    later = nearest.chip_saving_low + nearest.freed_capacity
    if nearest.freed_capacity and later > 0:
        text += (
            f" Once the term ends{_term_end(here, fleet)}, "
            f"it would save at least {money(later, fleet.currency)} a month."
        )
    return text


def _term_end(here: Situation, fleet: AdvisedFleet) -> str:
    terms, account = fleet.tables.terms, here.profile.account
    rows: list[Capacity | Price] = [*terms.capacity, *terms.prices]
    ends = [
        row.until
        for row in rows
        if row.plan in ("committed", "owned") and row.holds(fleet.now)
        if row.accelerator in ("", account.accelerator)
        if row.site.casefold() in ("", account.site.casefold())
    ]
    known = [end for end in ends if end]
    return f" ({format_time(max(known))[:10]})" if known and len(known) == len(ends) else ""


def _notes(here: Situation, fleet: AdvisedFleet) -> Iterable[str]:
    profile = here.profile
    if here.shape is None and (model := here.wishes.model or profile.account.model):
        yield (
            f"Only measurements are used ({fleet.models.unknown(model)}). "
            "Describe it in [[advisor.models]] to get estimates."
        )
    elif here.shape and here.shape.kv_values_per_token and profile.request is None:
        yield "Requests were not counted, so estimates assume about 2,000 tokens in each."
    if not here.knows_replica:
        yield (
            f"The size of a replica is unknown, so sizes start at {here.layout.replica} and have "
            "no spare replica; set chips_per_replica."
        )
    if here.misses_target:
        yield "It misses its latency target today, at every load seen."
    if profile.seconds < 0.95 * DAY and not here.varies:
        yield "Under a day was seen, so a move is sized to match today's devices."
    if here.prepaid:
        yield (
            f"{money(here.prepaid, fleet.currency)} a month is owned or committed. Freeing that is "
            f"capacity, not cash, until its term ends{_term_end(here, fleet)}."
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

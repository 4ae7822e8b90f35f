"""What is said beside a verdict: what it leaves out, what is missing, and what would change it."""

from collections.abc import Iterator, Sequence

from fleet_core.text import count, latency, money, percent
from fleet_core.units import DAY, format_time
from fleet_cost.advice.choices import MEASURED, Choice
from fleet_cost.advice.committing import Share
from fleet_cost.advice.fleet import AdvisedFleet
from fleet_cost.advice.results import Option
from fleet_cost.advice.situation import Situation
from fleet_cost.advice.wording import qualified
from fleet_cost.terms import PREPAID, Capacity, Price
from fleet_cost.throughput.physics import has_specs

# A measured saving of this part of the bill is named even where it is not advised.
_NOTABLE = 0.05


def missing_to_judge(here: Situation) -> str:
    """Return what keeps any option from being weighed, or nothing."""
    if not here.cost:
        return f"{here.chip.name} has no price; add one to the price list"
    if here.capacity is not None:
        return ""
    if here.profile.account.purpose == "training":
        return "it is training, and nothing counts its steps or samples"
    return "under an hour of its work was counted; scrape its engine, or import its tokens"


def missing_to_compare(choice: Choice, fleet: AdvisedFleet) -> str:
    """Return what keeps every other chip from being priced, if that is for want of data."""
    here = choice.here
    if choice.contender or here.wishes.on_premises or here.wishes.providers:
        return ""
    if others := [name for name in fleet.peers(here) if name != here.chip.name]:
        unpriced = all(_reason(choice, name).startswith("no price") for name in others)
        return f"{others[0]} runs its model but has no price" if unpriced else ""
    if any(fleet.runs(here, chip) for chip in fleet.candidates(here)):
        return ""
    if here.job is None or here.profile.account.purpose == "training" or not has_specs(here.chip):
        return "nothing has measured its model on another chip; run a canary or a bake-off"
    return (
        "" if fleet.tables.terms.list_prices else f"no other chip has a price in {fleet.currency}"
    )


def _reason(choice: Choice, candidate: str) -> str:
    return next(each.reason for each in choice.rejected if each.candidate == candidate)


def why_stay(here: Situation, nearest: Option | None, fleet: AdvisedFleet) -> str:
    """Return the nearest alternative, and why it fails."""
    if nearest is None:
        return "Stay: no other accelerator qualifies."
    text = f"Stay. The nearest alternative is {nearest.label}, but {qualified(nearest)}."
    later = nearest.chip_saving_low + nearest.freed_capacity
    if nearest.freed_capacity and later > 0:
        text += (
            f" Once the term ends{_term_end(here, fleet)}, "
            f"it would save at least {money(later, fleet.currency)} a month."
        )
    return text


def held_back(choice: Choice, options: Sequence[Option], fleet: AdvisedFleet) -> Iterator[str]:
    """Name each measured saving that is not advised, and what keeps one from being measured."""
    here = choice.here
    if here.counted < 1:
        yield (
            f"Hosts with {percent(1 - here.counted)} of its busy time count no work, and are taken "
            "to serve as much as the rest. Scrape their engines or, if they are other hosts' "
            "workers, set counts_are_complete."
        )
    if signed := fleet.signed(here):
        yield (
            f"{signed} more {here.chip.name} are signed for at its site, so giving up that many "
            "saves nothing."
        )
    for option in options:
        resized = option.kind == "right-size"
        saving = (option.monthly_saving if resized else option.chip_saving) + option.freed_capacity
        measured = option.evidence_kind in MEASURED and option.kind not in ("split", "schedule")
        if measured and option.standing == "rejected" and saving >= _NOTABLE * here.cost:
            catch = f", but {qualified(option)}"
            if option.freed_capacity:
                until = f" once the term of the prepaid devices ends{_term_end(here, fleet)}"
                catch = qualified(option, until)
            yield f"{option.label} would save {money(saving, fleet.currency)} a month{catch}."
    peers = fleet.peers(here)
    for each in choice.rejected:
        if each.candidate in peers:
            yield f"{each.candidate} runs this model too, but {each.reason}."
    yield from _if_slower(here, fleet)


def _if_slower(here: Situation, fleet: AdvisedFleet) -> Iterator[str]:
    slower = here.relaxed
    if (saving := here.baseline - slower.baseline) >= _NOTABLE * here.cost:
        yield (
            f"If users could wait {latency(slower.target.ttft)} for the first token and "
            f"{latency(slower.target.tpot)} for each further one, {count(slower.kept_devices)} x "
            f"{here.chip.name} would do, for {money(saving, fleet.currency)} a month less than at "
            "today's speed; state `ttft` and `tpot` to have that advised."
        )


def would_change(
    choice: Choice, contender: Option | None, share: Share | None, fleet: AdvisedFleet
) -> Iterator[str]:
    """Name the prices, speeds and loads at which the verdict would be another."""
    here, plan, currency = choice.here, choice.plan, fleet.currency
    if contender and choice.contender:
        wins = choice.move is not None or (plan is not None and plan.option.kind == "smaller")
        yield from _of_chip(contender, wins, bool(choice.contender.proposal.doubt), currency)
    if plan and (spare := plan.proposal.deployed and plan.proposal.deployed.spare):
        yield f"The advised size is full if peak traffic rises by {percent(spare)}."
    if share and (fall := share.whole.sizing.break_even_fall) is not None:
        yield f"The commitment loses money if demand falls by more than {percent(fall)}."
    if here.floor:
        yield f"Its prepaid devices can be given up when their term ends{_term_end(here, fleet)}."
    yield from _if_slower(here, fleet)


def _of_chip(option: Option, wins: bool, in_doubt: bool, currency: str) -> Iterator[str]:
    chip, flip = option.accelerator, option.verdict_flips_at_price
    if flip:
        limit, used = f"{money(flip, currency)} a device-hour", money(option.price, currency)
        outcome = "could pay, if a bake-off bore it out," if in_doubt else "would be advised"
        verdict = f"is no longer advised above {limit}" if wins else f"{outcome} at {limit} or less"
        yield qualified(option, f"{chip} {verdict}; it is priced here at {used}") + "."
    elif option.price:
        yield f"No price would make {chip} pay: {option.reason}."
    if needed := option.break_even_throughput_ratio:
        yield (
            f"The move breaks even if one {chip} does {needed:.2f} times the work of today's chip; "
            f"the evidence gives {option.throughput_ratio_low:.2f} to "
            f"{option.throughput_ratio_high:.2f}."
        )


def _term_end(here: Situation, fleet: AdvisedFleet) -> str:
    terms, account = fleet.tables.terms, here.profile.account
    rows: list[Capacity | Price] = [*terms.capacity, *terms.prices]
    ends = [
        row.until
        for row in rows
        if row.plan in PREPAID and row.holds(fleet.now)
        if fleet.concerns(row, account.site, account.accelerator)
    ]
    known = [end for end in ends if end]
    return f" ({format_time(max(known))[:10]})" if known and len(known) == len(ends) else ""


def notes(here: Situation, fleet: AdvisedFleet) -> Iterator[str]:
    """Name what the advice had to assume."""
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
    if reused := max(round(here.prepaid_devices - here.floor), 0):
        yield f"On-demand work at its site can take over {reused} of its prepaid devices."
    if owed := here.stranded(0):
        yield (
            f"{money(owed, fleet.currency)} a month is owned or committed. Freeing that is "
            f"capacity, not cash, until its term ends{_term_end(here, fleet)}."
        )

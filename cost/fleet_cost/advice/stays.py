"""The options that need no other chip: fewer devices, another provider and a hosted API."""

import math
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from fleet_core.text import count, money, percent
from fleet_core.units import HOURS_PER_MONTH, MONTH
from fleet_cost.advice.economics import (
    SCHEDULE_NOTE,
    Deployed,
    Plan,
    Proposal,
    judge,
    shortfall,
    size_range,
)
from fleet_cost.advice.evidence import RejectedError
from fleet_cost.advice.fleet import AdvisedFleet
from fleet_cost.advice.latency_fit import MAX_EXTRAPOLATION
from fleet_cost.advice.quotes import price_caveats
from fleet_cost.advice.situation import Situation
from fleet_cost.advice.sizing import NEXT_WEEK, Shape, Timetable, right_sized, sized
from fleet_cost.throughput.estimate import Bounded


def _why_not_smaller(here: Situation) -> str:
    if here.profile.account.purpose == "training":
        return "training uses what it is given"
    if here.capacity is None:
        return "under an hour of its work was counted"
    if here.misses_target:
        return "it misses its latency target already"
    if here.capacity.blind:
        return "neither utilization nor latency shows how near its limit it runs"
    return "it needs a day of traffic, to see the daily peak"


def right_size(here: Situation, fleet: AdvisedFleet) -> Plan:
    """Return the same chip with fewer devices."""
    if not here.may_shrink:
        raise RejectedError(_why_not_smaller(here))
    if here.kept_devices >= here.devices - 0.01:
        raise RejectedError("its peak, headroom and spare replicas need all of its devices")
    return _resized(here, here.timetable, fleet.currency)


def schedule(here: Situation, fleet: AdvisedFleet) -> Plan:
    """Return the same chip with a size for each hour of the week."""
    if not here.may_shrink:
        raise RejectedError(_why_not_smaller(here))
    if here.elastic:
        raise RejectedError("it is sized by the hour already")
    if here.weekly is None:
        fixed = "`autoscaling = false` keeps it at one size"
        raise RejectedError(fixed if here.saw_a_week else "it needs a week of traffic")
    return _resized(here, here.weekly, fleet.currency)


def _resized(here: Situation, timetable: Timetable, currency: str) -> Plan:
    assert here.capacity is not None
    weekly, chip = timetable is not here.timetable, here.chip.name
    shape = here.by_host(here.layout) if weekly else here.layout
    sizes = right_sized(timetable.blocks, 1.0, shape)
    if weekly and len(set(sizes)) == 1:
        raise RejectedError("every hour of the week needs the same whole hosts")
    steps = here.profile.steps
    prepaid = max(here.floor, float(steps.prepaid.max()) * here.varies)
    floors = [min(block.today, prepaid) for block in timetable.blocks]

    def billed(sizes: Sequence[float]) -> float:
        """Prepaid devices are owed in the quiet hours too."""
        owed = timetable.mean(list(map(max, sizes, floors))) if prepaid else 0
        return min(owed if owed > here.floor + 0.01 else timetable.mean(sizes), here.devices)

    kept = min(timetable.mean(sizes), here.devices)
    label = f"{count(kept)} x {chip}" + (", by the hour" if here.elastic else "")
    rate = here.on_demand_month / HOURS_PER_MONTH
    deployed = Deployed(here.chip, rate, here.profile.at_list_price, timetable, sizes)
    devices = deployed.devices_in(here)
    load = float((steps.demand(here.policy.headroom)[devices > 0] / devices[devices > 0]).max())
    proposal = Proposal(
        "schedule" if weekly else "right-size",
        f"{size_range(sizes)} x {chip} by schedule" if weekly else label,
        chip,
        kept,
        Bounded.around(0.0),
        billed(sizes),
        "fleet",
        f"its own traffic replayed, with capacity from {here.capacity.basis}",
        caveats=_latency_caveats(here, load),
        notes=(SCHEDULE_NOTE,) * weekly,
        deployed=deployed,
    )
    option = judge(here, proposal, currency).option
    doubt = math.exp(math.hypot(here.capacity.half_width, NEXT_WEEK * weekly))
    ends = (right_sized(timetable.blocks, ratio, shape) for ratio in (1 / doubt, doubt))
    low, high = (here.cost - here.cash(billed(each)) for each in ends)
    reason = shortfall(here, option.monthly_saving, 0, here.cost, currency)
    if not reason and (at_worst := shortfall(here, low, 0, here.cost, currency)):
        reason = f"at the low end of its range {at_worst}"
    if reason and min(sizes) < here.floor:
        reason += " while today's devices are prepaid"
    option = replace(
        option,
        standing="rejected" if reason else "proven",
        reason=reason,
        monthly_saving_low=low,
        monthly_saving_high=high,
        right_sizing_saving=option.monthly_saving,
        chip_saving=0.0,
        chip_saving_low=0.0,
        schedule=tuple(sizes) * weekly,
        latency=here.latency_at(load),
    )
    return Plan(option, proposal)


def _latency_caveats(here: Situation, load: float) -> tuple[str, ...]:
    """Say so if nothing shows how fast a device answers at the load that it would get."""
    assert here.curve is not None
    times = load / here.curve.points[-1].load
    if not here.profile.usage.output_tokens or times <= 1:
        return ()
    if not here.curve.has_latency:
        return ("latency was not measured, so shrink in steps",)
    unseen = f"each device would get {times:.1f} times the load seen, so shrink in steps"
    return (unseen,) * (times > MAX_EXTRAPOLATION)


def why_not_spot(here: Situation, fleet: AdvisedFleet) -> str:
    """Return the discount and its catch. Nothing here knows how often devices are taken away."""
    if here.wishes.on_premises:
        return "the workload must stay on premises"
    if here.prepaid or "spot" in here.profile.plans:
        return "it is on a prepaid or spot plan already"
    site = fleet.quotes.tariff(here.profile.account.site, here.chip).site
    sellers = here.providers or {site.provider.casefold()} - {""}
    prices = here.list_prices
    discounts = [
        (1 - offer.usd_per_chip_hour / listed, offer.provider)
        for offer in here.chip.offers
        if offer.plan == "spot" and (not sellers or offer.provider in sellers)
        if (listed := prices.get(offer.provider.casefold(), prices.get("")))
    ]
    if not discounts:
        return "no spot price is known"
    discount, provider = min(discounts)
    return (
        f"{provider} lists it at {percent(discount)} off, but such devices can be taken away at "
        "short notice, so it is never advised; it suits work that can be interrupted"
    )


def change_provider(here: Situation, fleet: AdvisedFleet) -> Plan:
    """Return the same chip from the cheapest of the providers that the workload names."""
    listed = fleet.quotes.listed(here, here.chip)
    quotes = [quote for _, quote in listed if quote.sizes[-1] >= min(here.layout.replica, 8)]
    if here.wishes.on_premises:
        raise RejectedError("the workload must stay on premises")
    if not quotes or (quote := min(quotes)).rate >= (here.profile.rate or 0):
        raise RejectedError("no allowed provider lists this chip for less")
    priced = f"{quote.origin} is {money(quote.rate, fleet.currency)}"
    if not here.providers:
        raise RejectedError(f"{priced}; name the workload's `providers` to have it compared")
    shape = Shape(here.layout.replica, math.lcm(here.layout.step, quote.instance))
    devices = here.timetable.mean(sized(here.timetable.blocks, 1.0, shape))
    cost = devices * quote.rate * HOURS_PER_MONTH
    proposal = Proposal(
        "provider",
        f"{count(devices)} x {here.chip.name} at {quote.origin.split()[0]}",
        here.chip.name,
        devices,
        Bounded.around(cost),
        0.0,
        "prices",
        f"the same chip: {priced}, without storage or network",
        here.policy.migration.same_vendor_weeks,
        caveats=price_caveats(here, quote),
        price=quote.rate,
    )
    return judge(here, proposal, fleet.currency)


def hosted_api(here: Situation, fleet: AdvisedFleet) -> Plan:
    """Return the workload's tokens at a hosted API's prices."""
    profile, tables = here.profile, fleet.tables
    if here.wishes.on_premises:
        raise RejectedError("the workload must stay on premises")
    if profile.measure != "tokens" or profile.account.purpose == "training":
        raise RejectedError("it needs counts of served input and output tokens")
    names = (profile.account.model, here.shape.name if here.shape else "")
    general = tables.api_prices.get("*")
    own = (price for name in names if (price := tables.api_price(name)) is not general)
    if (price := next(own, general)) is None:
        raise RejectedError("no price is known; add one to the api_prices table")
    if (allowed := here.providers) and price.name.casefold() not in allowed:
        raise RejectedError(f"{price.name or 'its provider'} is not among the allowed providers")
    usage = profile.usage
    millions = MONTH / profile.span / 1e6 / here.counted
    cost = usage.input_tokens * price.input_per_million
    cost = (cost + usage.output_tokens * price.output_per_million) * millions
    cached = min(usage.cached_tokens, usage.input_tokens) * price.input_per_million * millions
    proposal = Proposal(
        "api",
        f"hosted API{f' ({price.name})' if price.name else ''}",
        "",
        0.0,
        Bounded(cost - cached, cost, cost),
        0.0,
        "prices",
        "its own tokens at the API's prices; the high end takes cached tokens to be free",
        here.policy.migration.api_weeks,
        fallback=True,
        doubt="the price is not for this model" if price is general else "",
        notes=("Check the API's latency, rate limits and terms for your data.",),
    )
    return judge(here, proposal, fleet.currency)


BUILDERS: dict[str, Callable[[Situation, AdvisedFleet], Plan]] = {
    "right-sizing": right_size,
    "a schedule": schedule,
    "another provider": change_provider,
    "a hosted API": hosted_api,
}

"""The options that need no other chip: a smaller size, a cheaper plan and a hosted API."""

import math

from msgspec.structs import replace

from fleet_core.text import count, money, percent
from fleet_core.units import HOUR, HOURS_PER_MONTH
from fleet_cost.advice.economics import Proposal, judge, migration_cost, shortfall
from fleet_cost.advice.evidence import RejectedError
from fleet_cost.advice.fleet import AdvisedFleet
from fleet_cost.advice.quotes import allowed_providers, list_quotes, tariff_for
from fleet_cost.advice.results import Option
from fleet_cost.advice.situation import Situation
from fleet_cost.advice.sizing import Shape, mean_devices, right_sized, span_of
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


def right_size(here: Situation, fleet: AdvisedFleet) -> Option:
    """Return the same chip with fewer devices."""
    if not (here.may_shrink and here.capacity):
        raise RejectedError(_why_not_smaller(here))
    if (kept := here.kept_devices()) >= here.devices - 0.01:
        raise RejectedError("its peak, headroom and spare replicas need all of its devices")
    label = f"{count(kept)} x {here.chip.name}" + (", by the hour" if here.elastic else "")
    text = f"its own traffic replayed, with capacity from {here.capacity.basis}"
    proposal = Proposal(
        "right-size", label, here.chip.name, kept, Bounded(0, 0, 0), kept, "fleet", text
    )
    option = judge(here, proposal, fleet.currency)
    doubt = math.exp(here.capacity.half_width)
    low, high = (here.cost - here.cash(here.kept_devices(ratio)) for ratio in (1 / doubt, doubt))
    reason = shortfall(here, low, 0, here.cost, fleet.currency)
    if reason and option.freed_capacity:
        reason += " while today's devices are prepaid"
    elif reason and not shortfall(here, option.monthly_saving, 0, here.cost, fleet.currency):
        reason = f"at the low end of its range {reason}"
    return replace(
        option,
        standing="rejected" if reason else "proven",
        reason=reason,
        monthly_saving_low=low,
        monthly_saving_high=high,
    )


def _discount(here: Situation) -> tuple[float, str]:
    if (stated := here.policy.commitment_discount) is not None:
        return stated, "advisor.commitment_discount"
    for offer in here.chip.offers:
        if offer.plan == "committed" and offer.term == "1y" and here.profile.at_list_price:
            listed = here.chip.list_price(offer.provider) or offer.usd_per_chip_hour
            return 1 - offer.usd_per_chip_hour / listed, f"{offer.provider}'s one-year list price"
    raise RejectedError("no discount is known; set advisor.commitment_discount")


def commit(here: Situation, fleet: AdvisedFleet) -> Option:
    """Return a commitment to the devices that are needed often enough to pay for it."""
    if here.prepaid or "spot" in here.profile.plans:
        raise RejectedError("it is on a prepaid or spot plan already")
    discount, origin = _discount(here)
    if here.wishes.research or here.wishes.frequent_model_changes or not here.may_shrink:
        raise RejectedError("nothing shows that its size will hold for a year")
    sizes = right_sized(here.blocks, 1.0, here.layout)
    hours = [(size, block.share) for size, block in zip(sizes, here.blocks, strict=True)]

    def cost(base: float) -> float:
        above = sum(share * max(size - base, 0) for size, share in hours)
        return (base * (1 - discount) + above) * here.device_month

    base = min({0.0, *sizes}, key=cost)
    proposal = Proposal(
        "commit",
        f"commit to {count(base)} x {here.chip.name}",
        here.chip.name,
        base,
        Bounded.around(cost(base)),
        0.0,
        "prices",
        f"its own traffic replayed, at {percent(discount)} off ({origin})",
        notes=("A commitment is owed for its term, and so rules out a move until it ends.",),
    )
    return judge(here, proposal, fleet.currency)


def why_not_spot(here: Situation, fleet: AdvisedFleet) -> str:
    """Return the discount and its catch. Nothing here knows how often devices are taken away."""
    if here.wishes.on_premises:
        return "the workload must stay on premises"
    if here.prepaid or "spot" in here.profile.plans:
        return "it is on a prepaid or spot plan already"
    site = tariff_for(fleet.tariffs, here.profile.account.site, here.chip, fleet.now).site
    sellers = allowed_providers(here) or {site.provider.casefold()} - {""}
    discounts = [
        (1 - offer.usd_per_chip_hour / listed, offer.provider)
        for offer in here.chip.offers
        if offer.plan == "spot" and (not sellers or offer.provider in sellers)
        if (listed := here.chip.list_price(offer.provider))
    ]
    if not discounts:
        return "no spot price is known"
    discount, provider = min(discounts)
    return (
        f"{provider} lists it at {percent(discount)} off, but such devices can be taken away at "
        "short notice, so it is never advised; it suits work that can be interrupted"
    )


def change_provider(here: Situation, fleet: AdvisedFleet) -> Option:
    """Return the same chip from the cheapest of the providers that the workload names."""
    listed = list_quotes(here, here.chip, fleet.tariffs, fleet.now)
    quotes = [quote for _, quote in listed if quote.sizes[-1] >= min(here.layout.replica, 8)]
    if here.wishes.on_premises:
        raise RejectedError("the workload must stay on premises")
    if not quotes or (quote := min(quotes)).rate >= (here.profile.rate or 0):
        raise RejectedError("no allowed provider lists this chip for less")
    priced = f"{quote.origin} is {money(quote.rate, fleet.currency)}"
    if not allowed_providers(here):
        raise RejectedError(f"{priced}; name the workload's `providers` to have it compared")
    shape = Shape(here.layout.replica, math.lcm(here.layout.step, quote.instance))
    devices = mean_devices(here.blocks, 1.0, shape)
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
        migration_cost(here, here.policy.migration.same_vendor_weeks, cost, fallback=False),
        notes=() if here.profile.at_list_price else (_AGAINST_LIST,),
    )
    return replace(judge(here, proposal, fleet.currency), price=quote.rate)


_AGAINST_LIST = "This compares your contract price today with a list price there."


def hosted_api(here: Situation, fleet: AdvisedFleet) -> Option:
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
    if (allowed := allowed_providers(here)) and price.name.casefold() not in allowed:
        raise RejectedError(f"{price.name or 'its provider'} is not among the allowed providers")
    usage = profile.usage
    millions = HOURS_PER_MONTH * HOUR / span_of(profile.steps) / 1e6 / here.counted
    cost = usage.input_tokens * price.input_per_million
    cost = (cost + usage.output_tokens * price.output_per_million) * millions
    cached = usage.cached_tokens * price.input_per_million * millions
    proposal = Proposal(
        "api",
        f"hosted API{f' ({price.name})' if price.name else ''}",
        "",
        0.0,
        Bounded(cost - cached, cost, cost),
        0.0,
        "prices",
        "its own tokens at the API's prices; the high end takes cached tokens to be free",
        migration_cost(here, here.policy.migration.api_weeks, cost, fallback=True),
        "the price is not for this model" if price is general else "",
        ("Check the API's latency, rate limits and terms for your data.",),
    )
    return judge(here, proposal, fleet.currency)

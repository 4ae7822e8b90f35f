"""What a candidate chip would cost this workload, and in which shapes it can be had."""

from collections.abc import Iterator
from typing import NamedTuple

from fleet_cost.advice.evidence import RejectedError
from fleet_cost.advice.situation import Situation
from fleet_cost.catalogue import Accelerator, Offer
from fleet_cost.tariffs import Tariff, Tariffs
from fleet_cost.usage import Series

# Chips that one fast interconnect joins, where a price is by the chip.
_HOST = 8
_TPU_SLICES = (1, 4, 8, 16, 32, 64)
_ALIKE = 0.7  # a seller's price for today's chip, against what is paid
_CLOUD_ONLY = {"Google", "AWS", "Microsoft"}


class SizedPrice(NamedTuple):
    """A price per device-hour with the user's overheads, and the sizes that it is for."""

    rate: float
    listed: bool
    origin: str
    sizes: tuple[int, ...]  # that a replica can have
    instance: int = 1  # chips that are rented together
    spot: bool = False


def tariff_for(tariffs: Tariffs, site: str, chip: Accelerator, now: float) -> Tariff:
    """Return how a new host of some chips would be charged."""
    # An empty host would stand for unused capacity, which bears no overheads by the host.
    return tariffs.of(Series("\0", site, accelerator=chip.name, host_devices=_HOST), now)


def _sizes(chip: Accelerator, offer: Offer | None = None) -> tuple[int, ...]:
    if chip.kind == "tpu":
        return _TPU_SLICES
    if offer and offer.instance:
        return tuple(size for size in range(1, offer.chips + 1) if offer.chips % size == 0)
    most = max([_HOST, *(each.chips for each in chip.offers)])
    return tuple(size for size in (1, 2, 4, 8, 16) if size <= most)


def allowed_providers(here: Situation) -> set[str]:
    """Return the providers that a workload is held to. Empty is any."""
    return {provider.casefold() for provider in here.wishes.providers}


def _check_allowed(here: Situation, chip: Accelerator, provider: str, owned: bool) -> None:
    if here.wishes.on_premises:
        if chip.vendor in _CLOUD_ONLY:
            raise RejectedError("the workload must stay on premises, and this chip is only rented")
        if not owned:
            raise RejectedError("the workload must stay on premises, and no owned price is known")
        return
    sellers = {offer.provider for offer in chip.offers}
    if provider and (provider in sellers or chip.vendor not in _CLOUD_ONLY):
        sellers = {provider}
    if (allowed := allowed_providers(here)) and sellers and not owned and not sellers & allowed:
        raise RejectedError(f"it is not to be had from {' or '.join(sorted(allowed))}")


def own_quote(
    here: Situation, chip: Accelerator, peer: Situation | None, tariffs: Tariffs, now: float
) -> SizedPrice | None:
    """Return the price that the fleet already pays for a chip, or has in its price list."""
    tariff = tariff_for(tariffs, (peer or here).profile.account.site, chip, now)
    provider = tariff.site.provider.casefold()
    # What prepaid devices cost says little about the next one, if a price list does.
    if peer and peer.profile.rate and not (peer.prepaid and tariff.price):
        profile = peer.profile
        _check_allowed(here, chip, provider, "owned" in profile.plans)
        origin = f"what {profile.name} pays"
        spot = "spot" in profile.plans
        return SizedPrice(profile.rate or 0, profile.at_list_price, origin, _sizes(chip), spot=spot)
    if tariff.price and tariff.rate:
        _check_allowed(here, chip, provider, tariff.price.plan == "owned")
        rate, spot = tariff.all_in(tariff.rate), tariff.price.plan == "spot"
        return SizedPrice(rate, False, tariff.price.source or "your price", _sizes(chip), spot=spot)
    _check_allowed(here, chip, "", owned=False)
    return None


def price_caveats(here: Situation, quote: SizedPrice) -> tuple[str, ...]:
    """Return what must be said wherever a price is set against today's."""
    unlike = "a list price against your contract price"
    if not quote.listed:
        unlike = "your contract price against a list price today"
    caveats = {
        unlike: quote.listed != here.profile.at_list_price,
        "a spot price, for devices that can be taken away": quote.spot
        and "spot" not in here.profile.plans,
    }
    return tuple(caveat for caveat, holds in caveats.items() if holds)


def list_quotes(
    here: Situation, chip: Accelerator, tariffs: Tariffs, now: float
) -> Iterator[tuple[str, SizedPrice]]:
    """Yield each published on-demand price that the workload may use, with its provider."""
    tariff = tariff_for(tariffs, here.profile.account.site, chip, now)
    if chip.name not in tariffs.terms.list_prices:
        return
    if chip.own_list_price:
        rate = tariff.all_in(chip.own_list_price)
        yield "", SizedPrice(rate, True, "your catalogue's list price", _sizes(chip))
        return
    allowed = allowed_providers(here)
    for offer in chip.offers:
        if offer.plan == "on-demand" and (not allowed or offer.provider in allowed):
            origin = f"{offer.provider} {offer.instance}".strip() + " list price"
            rate = tariff.all_in(offer.usd_per_chip_hour)
            yield offer.provider, SizedPrice(rate, True, origin, _sizes(chip, offer), offer.chips)


def choose_listed(
    here: Situation, quotes: list[tuple[str, SizedPrice]], site_provider: str
) -> SizedPrice:
    """Return the site's provider's price, the cheapest of those allowed, or else the median."""
    cheapest: dict[str, SizedPrice] = {}
    for provider, quote in sorted(quotes, key=lambda pair: (pair[1].rate, -pair[1].sizes[-1])):
        cheapest.setdefault(provider, quote)
    if allowed_providers(here):
        return min(cheapest.values())
    if site_provider in cheapest:
        return cheapest[site_provider]
    # A seller that is cheap throughout would make any of its chips look like a saving.
    today, bar = here.chip.list_prices(), _ALIKE * (here.profile.rate or 0)
    alike = [
        quote for seller, quote in cheapest.items() if not seller or today.get(seller, bar) >= bar
    ]
    if not alike:
        raise RejectedError(
            f"only {' and '.join(cheapest)} lists it, where today's chip is cheaper too; "
            "name the workload's `providers` to have it compared"
        )
    return alike[len(alike) // 2]

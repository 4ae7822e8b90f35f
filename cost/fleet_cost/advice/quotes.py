"""What a candidate chip would cost this workload, and in which shapes it can be had."""

from collections.abc import Sequence
from functools import cache, lru_cache
from typing import NamedTuple

from fleet_cost.advice.evidence import RejectedError
from fleet_cost.advice.situation import Situation
from fleet_cost.catalogue import Accelerator, Offer
from fleet_cost.tariffs import Tariff, Tariffs
from fleet_cost.terms import Terms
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


class Quotes:
    """The prices of one moment. Each is worked out once, however many workloads ask."""

    def __init__(self, terms: Terms, now: float) -> None:
        self._tariffs, self._now = Tariffs(terms), now
        self.tariff = cache(self._tariff)
        self._listed = cache(self._list)

    def _tariff(self, site: str, chip: Accelerator) -> Tariff:
        """Return how a new host of some chips would be charged."""
        # An empty host would stand for unused capacity, which bears no overheads by the host.
        series = Series("\0", site, accelerator=chip.name, host_devices=_HOST)
        return self._tariffs.of(series, self._now)

    def listed(self, here: Situation, chip: Accelerator) -> Sequence[tuple[str, SizedPrice]]:
        """Return each published on-demand price that the workload may use, with its provider.

        The cheapest is first.
        """
        return self._listed(here.profile.account.site, chip, here.providers)

    def _list(
        self, site: str, chip: Accelerator, allowed: frozenset[str]
    ) -> Sequence[tuple[str, SizedPrice]]:
        tariff = self.tariff(site, chip)
        if chip.name not in self._tariffs.terms.list_prices:
            return []
        if chip.own_list_price:
            rate = tariff.all_in(chip.own_list_price)
            return [("", SizedPrice(rate, True, "your catalogue's list price", _sizes(chip)))]
        quotes = []
        for offer in chip.offers:
            if offer.plan == "on-demand" and (not allowed or offer.provider in allowed):
                origin = f"{offer.provider} {offer.instance}".strip() + " list price"
                rate = tariff.all_in(offer.usd_per_chip_hour)
                quote = SizedPrice(rate, True, origin, _sizes(chip, offer), offer.chips)
                quotes.append((offer.provider, quote))
        return sorted(quotes, key=lambda pair: (pair[1].rate, -pair[1].sizes[-1]))


@lru_cache(maxsize=1024)
def _sizes(chip: Accelerator, offer: Offer | None = None) -> tuple[int, ...]:
    if chip.kind == "tpu":
        return _TPU_SLICES
    if offer and offer.instance:
        return tuple(size for size in range(1, offer.chips + 1) if offer.chips % size == 0)
    most = max([_HOST, *(each.chips for each in chip.offers)])
    return tuple(size for size in (1, 2, 4, 8, 16) if size <= most)


def _check_allowed(here: Situation, chip: Accelerator, provider: str, owned: bool) -> None:
    if here.wishes.on_premises:
        if chip.vendor in _CLOUD_ONLY:
            raise RejectedError("the workload must stay on premises, and this chip is only rented")
        if not owned:
            raise RejectedError("the workload must stay on premises, and no owned price is known")
        return
    if not (allowed := here.providers):
        return
    sellers = {offer.provider for offer in chip.offers}
    if provider and (provider in sellers or chip.vendor not in _CLOUD_ONLY):
        sellers = {provider}
    if sellers and not owned and not sellers & allowed:
        raise RejectedError(f"it is not to be had from {' or '.join(sorted(allowed))}")


def own_quote(
    here: Situation, chip: Accelerator, peer: Situation | None, quotes: Quotes
) -> SizedPrice | None:
    """Return the price that the fleet already pays for a chip, or has in its price list."""
    tariff = quotes.tariff((peer or here).profile.account.site, chip)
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


def choose_listed(
    here: Situation, quotes: list[tuple[str, SizedPrice]], site_provider: str
) -> SizedPrice:
    """Return the site's provider's price, the cheapest of those allowed, or else the median."""
    cheapest: dict[str, SizedPrice] = {}
    for provider, quote in quotes:
        cheapest.setdefault(provider, quote)
    if here.providers:
        return min(cheapest.values())
    if site_provider in cheapest:
        return cheapest[site_provider]
    # A seller that is cheap throughout would make any of its chips look like a saving.
    today, bar = here.list_prices, _ALIKE * (here.profile.rate or 0)
    alike = [
        quote for seller, quote in cheapest.items() if not seller or today.get(seller, bar) >= bar
    ]
    if not alike:
        raise RejectedError(
            f"only {' and '.join(cheapest)} lists it, where today's chip is cheaper too; "
            "name the workload's `providers` to have it compared"
        )
    return alike[len(alike) // 2]

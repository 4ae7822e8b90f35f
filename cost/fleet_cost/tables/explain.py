"""Why a device gets its price, in words."""

from msgspec import Struct

from fleet_core.text import money, plural, some
from fleet_core.units import HOURS_PER_MONTH
from fleet_cost.catalogue import Catalogue
from fleet_cost.tariffs import Tariff, Tariffs, scope_key
from fleet_cost.terms import Capacity, Price, Scoped
from fleet_cost.usage import Series


class Quote(Struct, frozen=True, kw_only=True):
    """The price of a host's devices of one kind. An unknown price is None."""

    host: str
    site: str
    accelerator: str
    devices: int
    plan: str
    per_device_hour: float | None  # with hosting and overheads, but not electricity
    source: str  # a table's line, 'catalogue', or nothing
    why: str


def quote(tariffs: Tariffs, catalogue: Catalogue, series: Series, devices: int, at: float) -> Quote:
    """Return the price that the cost function gives a series at a time."""
    tariff, terms = tariffs.of(series, at), tariffs.terms
    pools = tariff.capacity
    reasons = [_pool(pool, tariff, terms.currency) for pool in pools]
    outside = _rate(tariff, series, catalogue, terms.currency)
    reasons.append(f"beyond that, {outside}" if pools else outside)
    if winner := tariff.price:
        scopes = set(tariffs.scopes(tariff.account))
        rivals = (row for row in terms.prices if row is not winner and not row.overhead)
        beaten = [row.source for row in rivals if row.holds(at) and scope_key(row) in scopes]
        reasons += [f"it outranks {some(beaten)}"] if beaten else []
    if tariff.hourly is not None:
        reasons += [
            f"{'less' if row.amount < 0 else 'plus'} {row.overhead}, "
            f"{_amount(row, series, terms.currency)} ({row.source})"
            for row in tariff.overheads
        ]
    contract = pools[0] if pools else tariff.price
    return Quote(
        host=series.host,
        site=tariff.account.site,
        accelerator=tariff.account.accelerator,
        devices=devices,
        plan=tariff.account.plan,
        per_device_hour=tariff.hourly,
        source=contract.source if contract else "" if tariff.rate is None else "catalogue",
        why="; ".join(reasons),
    )


def rate(amount: float, currency: str) -> str:
    """Return a price to the cent, or with the further digits that it has, up to four."""
    rounded = money(amount, currency)
    if not 0.1 <= abs(amount) < 100 or round(amount, 4) == round(amount, 2):
        return rounded
    return rounded.rstrip("0123456789.") + f"{abs(amount):.4f}".rstrip("0")


def scope_of(row: Scoped) -> str:
    """Return which devices a row is for."""
    site, host = row.site and f" at {row.site}", row.host and f" on {row.host}"
    return f"{row.accelerator or 'any device'}{site}{host}"


def _amount(row: Price, series: Series, currency: str) -> str:
    if row.per == "percent":
        return f"{abs(row.amount):g}%"
    shared = f" over {plural(series.host_devices, 'device')}" if row.per == "host-hour" else ""
    return f"{price_of(abs(row.amount), row, currency)} a {unit_of(row)}{shared}"


def unit_of(row: Price) -> str:
    """Return what a row's price is for."""
    return row.per.replace("hour", "calendar-month") if row.calendar else row.per


def price_of(hourly: float, row: Scoped, currency: str) -> str:
    """Return one of a row's hourly rates as the row states it."""
    return rate(hourly * HOURS_PER_MONTH if row.calendar else hourly, currency)


def _pool(pool: Capacity, tariff: Tariff, currency: str) -> str:
    price = price_of(pool.hourly, pool, currency) + " a calendar month" * pool.calendar
    cost = f"at {price}" if pool.hourly else "that cost nothing more"
    text = f"{pool.source} covers {plural(pool.count, f'{pool.plan} device')} {cost}"
    text += " for their owner alone" * pool.exclusive
    if pool.hosting_hourly:
        text += f", plus {rate(pool.hosting_hourly, currency)} hosting"
    return text + (_electricity(tariff, currency) if pool.plan == "owned" else "")


def _electricity(tariff: Tariff, currency: str) -> str:
    site = tariff.site
    if site.price_per_kwh is None:
        return ", without electricity, as the site has no price_per_kwh"
    return (
        f", plus electricity at {rate(site.price_per_kwh, currency)} a kWh x PUE {site.pue or 1:g}"
    )


def _rate(tariff: Tariff, series: Series, catalogue: Catalogue, currency: str) -> str:
    if row := tariff.price:
        text = f"{row.source}, for {scope_of(row)}: {_amount(row, series, currency)}"
        return text + (_electricity(tariff, currency) if row.plan == "owned" else "")
    name = tariff.account.accelerator
    chip = catalogue.find(name)
    if chip is None:
        return f"no row prices it, and it is not in the catalogue{catalogue.hint(name)}"
    if tariff.rate is None:
        lacking = "has no price for it" if currency == "USD" else "has prices in USD only"
        return f"no row prices it, and the catalogue {lacking}"
    providers = [each for each in chip.list_prices() if each]
    if tariff.site.provider in providers:
        providers = [tariff.site.provider]
    basis = f"{'the median of' if len(providers) > 1 else 'from'} {', '.join(providers)}"
    return (
        f"list price {rate(tariff.rate, currency)}, {basis if providers else 'from your catalogue'}"
    )

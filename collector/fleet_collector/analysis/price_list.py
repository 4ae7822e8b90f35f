"""The price of each device that the ledger knows, under today's tables."""

from collections import Counter
from collections.abc import Iterator

from msgspec import Struct

from fleet_collector.ledger import hosts, periods, repricing
from fleet_collector.ledger.store import Ledger
from fleet_core.errors import suggest
from fleet_core.units import format_time
from fleet_cost.tables import Tables
from fleet_cost.tables.explain import Quote, quote, scope_of, selects
from fleet_cost.tariffs import Tariff, Tariffs
from fleet_cost.terms import Capacity, Price
from fleet_cost.usage import Series


class Selection(Struct, frozen=True):
    """Which devices to show. Where the ledger has none like it, it describes one to price."""

    accelerator: str = ""
    site: str = ""
    host: str = ""
    host_devices: int = 1


class PriceList(Struct, kw_only=True):
    """What `fleetctl prices` prints."""

    at: str
    currency: str
    devices: list[Quote]  # one that is only described counts zero devices
    prices: list[Price]  # the rows in effect
    capacity: list[Capacity]
    warnings: list[str]


def price_list(ledger: Ledger, tables: Tables, at: float, wanted: Selection) -> PriceList:
    """Return each host's price at a time, and doubts about the tables."""
    terms, tariffs = tables.terms, Tariffs(tables.terms)
    chip = tables.catalogue.find(wanted.accelerator)
    kind = chip.name if chip else terms.names.get(wanted.accelerator.casefold(), wanted.accelerator)
    asked = Price(amount=0, accelerator=kind, site=wanted.site, host=wanted.host)
    with ledger.reading():
        fleet = dict(_fleet(ledger))
        stale = repricing.stale_since(ledger, terms, 0, periods.present(ledger))
    shown = {s: count for s, count in fleet.items() if selects(asked, tariffs.of(s, at))}
    if not shown and kind:
        shown = {Series(wanted.host, wanted.site, "", "", kind, wanted.host_devices): 0}
    warnings = [*tables.warnings, *_unused(tables, [tariffs.of(s, at) for s in fleet], at)]
    if stale is not None:
        warnings.append(
            "the ledger was priced under other tables; to apply these to the past, run "
            f"fleetctl reprice --since {format_time(stale)}"
        )
    return PriceList(
        at=format_time(at),
        currency=terms.currency,
        devices=[quote(tariffs, tables.catalogue, s, count, at) for s, count in shown.items()],
        prices=[row for row in terms.prices if row.holds(at)],
        capacity=[row for row in terms.capacity if row.holds(at)],
        warnings=warnings,
    )


def _fleet(ledger: Ledger) -> Iterator[tuple[Series, int]]:
    """Yield each host's kinds of device with their number: as last reported, else as imported."""
    live = hosts.listing(ledger)
    for host in live:
        if host.state != "retired" and (said := hosts.details(ledger, host.host)):
            size = sum(said.accelerators.values())
            for name, count in said.accelerators.items():
                yield Series(host.host, said.site, said.rack, said.team, name, size), count
    names = ledger.tariffs().terms.names
    counts = Counter(
        (host, names.get(name.casefold(), name))
        for host, name in ledger.db.execute("SELECT host, name FROM devices")
    )
    reporting = {host.host for host in live}
    imported = {}
    for (number,) in ledger.db.execute("SELECT id FROM series WHERE imported ORDER BY host, id"):
        series = ledger.series[number]
        if series.host not in reporting:
            imported[series.host, names.get(series.accelerator.casefold(), series.accelerator)] = (
                series
            )
    for key, series in imported.items():
        yield series, min(counts[key], series.host_devices) or series.host_devices


def _unused(tables: Tables, fleet: list[Tariff], at: float) -> Iterator[str]:
    """Point out rows that select none of the known devices, as a misspelt name does."""
    if not fleet:
        return
    known = {
        name: {getattr(tariff.account, name) for tariff in fleet} - {""}
        for name in ("host", "site", "accelerator")
    }
    by_host: dict[str, list[Tariff]] = {"": fleet}
    for tariff in fleet:
        by_host.setdefault(tariff.account.host, []).append(tariff)
    for row in (*tables.terms.prices, *tables.terms.capacity):
        if row.holds(at) and not any(selects(row, each) for each in by_host.get(row.host, ())):
            hints = (
                suggest(value, values)
                for name, values in known.items()
                if (value := getattr(row, name)) and value not in values
                if name != "accelerator" or not tables.catalogue.find(value)
            )
            billed = ", but is billed" if isinstance(row, Capacity) else ""
            yield f"{row.source} ({scope_of(row)}) matches no known device{billed}{next(hints, '')}"
    folded = {host.casefold().partition(".")[0]: host for host in known["host"]}
    for host in sorted({row.host for row in tables.terms.placements} - known["host"]):
        if meant := folded.get(host.casefold().partition(".")[0]):
            yield f"the hosts table has {host}, which matches no known host; did you mean {meant}?"

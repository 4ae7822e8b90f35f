"""The price of each device that the ledger knows, under today's tables."""

from collections.abc import Iterable, Iterator

from msgspec import Struct

from fleet_collector.ledger import coverage, hosts, labels, periods, repricing
from fleet_collector.ledger.store import Ledger
from fleet_core.units import format_time
from fleet_cost.names import HostNames
from fleet_cost.tables import Tables
from fleet_cost.tables.doubts import doubts
from fleet_cost.tables.explain import Quote, quote
from fleet_cost.tariffs import Tariffs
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
    kind = terms.accelerator(wanted.accelerator)
    hosts_asked = HostNames([wanted.host])

    def is_asked(series: Series) -> bool:
        account = tariffs.of(series, at).account
        return (
            kind in ("", account.accelerator)
            and wanted.site.casefold() in ("", account.site.casefold())
            and (not wanted.host or bool(hosts_asked.matching(account.host)))
        )

    with ledger.reading():
        fleet = dict(_fleet(ledger))
        known = [*fleet, *labels.examples(ledger, tables.label_keys)]
        stale = repricing.stale_since(ledger, terms, 0, periods.present(ledger))
    shown = {s: count for s, count in fleet.items() if is_asked(s)}
    if not shown and kind:
        shown = {Series(wanted.host, wanted.site, "", "", kind, wanted.host_devices): 0}
    warnings = [*tables.warnings, *doubts(tables, known, at)]
    if stale is not None:
        warnings.append(
            "the ledger was priced under other tables; to apply these to the past, run "
            f"fleetctl reprice --since {format_time(stale)}"
        )
    return PriceList(
        at=format_time(at),
        currency=terms.currency,
        devices=[quote(tariffs, tables.catalogue, s, count, at) for s, count in shown.items()],
        prices=tariffs.prices(at),
        capacity=[row for row in terms.capacity if row.holds(at)],
        warnings=warnings,
    )


def table_doubts(
    ledger: Ledger, tables: Tables, until: float, asked: Iterable[str] = ()
) -> list[str]:
    """Return the rows that match nothing in the ledger, as of its last data before a time.

    Labels that no table names are checked for double spellings only if `asked`.
    """
    if not (held := periods.extent(ledger)):
        return []
    fleet = labels.examples(ledger, (*tables.label_keys, *asked))
    return doubts(tables, fleet, min(until, held[1]) - 1, ledger.tariffs())


def _fleet(ledger: Ledger) -> Iterator[tuple[Series, int]]:
    """Yield each host's kinds of device with their number: as last reported, else as imported."""
    live = hosts.listing(ledger)
    for host in live:
        if host.state != "retired" and (said := hosts.details(ledger, host.host)):
            size = sum(said.accelerators.values())
            for name, count in said.accelerators.items():
                yield said.series(host.host)._replace(accelerator=name, host_devices=size), count
    terms = ledger.tariffs().terms
    reporting = {host.host for host in live}
    yield from {
        (series.host, terms.accelerator(series.accelerator)): (
            series,
            min(count, series.host_devices),
        )
        for series, count in coverage.imported_fleet(ledger)
        if series.host not in reporting
    }.values()

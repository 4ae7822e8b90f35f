"""hosts.csv, racks.csv and sites.csv: where things are."""

from pathlib import Path

from msgspec.structs import asdict, replace

from fleet_cost.sheets import Column
from fleet_cost.sheets.numbers import WATTS
from fleet_cost.tables.reading import FROM, HOST, UNTIL, Register, TableLoader, read_dates
from fleet_cost.terms import Placement, Site

_LABELS = ("site", "rack", "team")
_HOSTS = (
    Column("host", required=True, aliases=HOST.aliases),
    *map(Column, _LABELS),
    Column("resource_id", aliases=("instance_id",)),
    FROM,
    UNTIL,
)
_RACKS = (
    Column("rack", required=True),
    Column("budget_watts", "number", required=True, aliases=("budget",), units=WATTS),
    Column("site"),
)
_SITES = (
    Column("site", required=True),
    Column("provider"),
    Column("pue", "number"),
    Column("price_per_kwh", "money", aliases=("tariff", "tariff_per_kwh"), units={"/kwh": 1}),
    Column(
        "carbon_g_per_kwh",
        "number",
        aliases=("grid_intensity", "carbon_intensity"),
        units={"g": 1, "g/kwh": 1, "kg/kwh": 1000},
    ),
)
_PROVIDERS = {"amazon": "aws", "google": "gcp", "google cloud": "gcp", "microsoft": "azure"}
_LEAST_LIKELY_BUDGET_WATTS = 200


def read_hosts(path: Path | None, reading: TableLoader) -> tuple[Placement, ...]:
    """Return the labels that override hosts' own."""
    register: Register[str, object] = Register("the host's labels")
    placements = []
    for row, labels in reading.labelled_rows(path, _HOSTS):
        host, dates = row.need("host", row.scope), read_dates(row)
        if resource := row.text("resource_id"):
            reading.resource_ids.setdefault(resource, set()).add(host)
        place = {name: row.text(name) for name in _LABELS}
        if register.add(row, host, (place, labels), dates):
            placements.append(
                Placement(host=host, since=dates.since, until=dates.until, labels=labels, **place)
            )
    register.check_dates(reading)
    return tuple(placements)


def read_racks(path: Path | None, reading: TableLoader) -> dict[tuple[str, str], float]:
    """Return watts by site and rack. An empty site is any."""
    register: Register[tuple[str, str], float] = Register("the rack's budget")
    for row in reading.rows(path, _RACKS):
        rack, watts = row.need("rack", row.scope), row.number("budget_watts", low=1)
        if watts is None:
            row.warn(f"rack {rack} has no budget, so its draw is not checked")
            continue
        if watts < _LEAST_LIKELY_BUDGET_WATTS:
            row.warn(f"{watts:g} W is little for a rack; for kilowatts write {watts:g} kW")
        register.add(row, (row.scope("site"), rack), watts)
    return register.values()


def provider_of(name: str) -> str:
    """Return a provider's name as the catalogue spells it."""
    return _PROVIDERS.get(name.casefold(), name.casefold())


def read_sites(path: Path | None, reading: TableLoader) -> dict[str, Site]:
    """Return the sites. The row `*`, under the key '', fills in what the others leave out."""
    register: Register[str, Site] = Register("the site")
    providers = reading.catalogue.providers()
    for row in reading.rows(path, _SITES):
        row.need("site", row.text)
        provider = provider_of(row.text("provider"))
        if provider and provider not in providers:
            row.warn(f"{provider!r} is none of {', '.join(providers)}; list prices are the median")
        site = Site(
            provider=provider,
            pue=row.number("pue", low=1, high=5),
            price_per_kwh=row.number("price_per_kwh"),
            carbon_g_per_kwh=row.number("carbon_g_per_kwh", high=2000),
        )
        if 0 < (site.carbon_g_per_kwh or 0) < 2:
            row.warn("carbon_g_per_kwh is in grams, and this looks like kilograms")
        register.add(row, row.scope("site"), site)
    sites = register.values()
    default = sites.get("", Site())
    return {
        name: replace(default, **{k: v for k, v in asdict(site).items() if v not in (None, "")})
        for name, site in sites.items()
    }

"""The user's CSV tables, read and checked together."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from fleet_core.errors import InputError
from fleet_core.labels import Labels
from fleet_cost.catalogue import Catalogue, load_catalogue
from fleet_cost.sharing import Sharing
from fleet_cost.sheets import PLAIN, Layout
from fleet_cost.tables.budgets import ApiPrice, read_api_prices, read_budgets
from fleet_cost.tables.capacity import read_capacity
from fleet_cost.tables.mappings import read_mappings
from fleet_cost.tables.places import read_hosts, read_racks, read_sites
from fleet_cost.tables.prices import read_prices
from fleet_cost.tables.reading import TableLoader
from fleet_cost.tables.sharing import read_sharing
from fleet_cost.terms import Terms

__all__ = ["ApiPrice", "Tables", "load_tables"]


@dataclass(frozen=True)
class Tables:
    """Everything that the tables say. Money is in `terms.currency`."""

    terms: Terms
    catalogue: Catalogue
    racks: dict[tuple[str, str], float] = field(default_factory=dict)  # watts by site and rack
    budgets: dict[str, float] = field(default_factory=dict)  # a month, by team
    # A month, for the spend that has all of some values, which are more than a team alone.
    label_budgets: dict[Labels, float] = field(default_factory=dict)
    label_keys: tuple[str, ...] = ()  # the labels and other dimensions that the tables name
    api_prices: dict[str, ApiPrice] = field(default_factory=dict)  # by casefolded model, or '*'
    sharing: Sharing = field(default_factory=Sharing)
    resource_ids: dict[str, set[str]] = field(default_factory=dict)  # the hosts that have each
    warnings: tuple[str, ...] = ()  # doubts that did not stop the reading, each with its place

    @cached_property
    def _folded_racks(self) -> dict[tuple[str, str], float]:
        return {(site.casefold(), rack.casefold()): w for (site, rack), w in self.racks.items()}

    def rack_budget(self, site: str, rack: str) -> float | None:
        """Return a rack's budget in watts, from its site's row or else from one with no site."""
        for key in ((site, rack), ("", rack)):
            folded = (key[0].casefold(), key[1].casefold())
            if watts := self.racks.get(key) or self._folded_racks.get(folded):
                return watts
        return None

    def api_price(self, model: str) -> ApiPrice | None:
        """Return the hosted price to compare a model with. A row may leave out its publisher."""
        names = (model.casefold(), model.casefold().rpartition("/")[2], "*")
        return next((self.api_prices[name] for name in names if name in self.api_prices), None)


def load_tables(
    *,
    prices: Path | None = None,
    capacity: Path | None = None,
    hosts: Path | None = None,
    racks: Path | None = None,
    sites: Path | None = None,
    mappings: Path | None = None,
    budgets: Path | None = None,
    sharing: Path | None = None,
    splits: Path | None = None,
    api_prices: Path | None = None,
    catalogue: Path | None = None,
    currency: str = "USD",
    layouts: Mapping[Path | None, Layout] = {},
) -> Tables:
    """Read and check the tables that are given. Raises InputError at the first fault."""
    if not re.fullmatch("[A-Za-z]{3}", currency):
        raise InputError(f"currency: {currency!r} is not a code of three letters, such as EUR")
    warnings: list[str] = []
    chips = load_catalogue(catalogue, warnings, layouts.get(catalogue, PLAIN))
    reading = TableLoader(chips, currency.upper(), warnings, layouts)
    by_site = read_sites(sites, reading)
    listed = {chip.name: chip.list_prices() for chip in chips if reading.currency == "USD"}
    terms = Terms(
        currency=reading.currency,
        prices=read_prices(prices, reading),
        capacity=read_capacity(capacity, reading, by_site),
        placements=read_hosts(hosts, reading),
        mappings=read_mappings(mappings, reading),
        sites=by_site,
        names=reading.names,
        families=tuple(sorted(reading.families)),
        list_prices={name: each for name, each in listed.items() if each},
        power_models={chip.name: chip.power_model for chip in chips if chip.power_model},
        overrides=_overrides(chips),
    )
    limits = read_budgets(budgets, reading)
    teams = {scope: scope[0][1] for scope in limits if [*dict(scope)] == ["team"]}
    return Tables(
        terms,
        chips,
        racks=read_racks(racks, reading),
        budgets={team: limits[scope] for scope, team in teams.items()},
        label_budgets={scope: amount for scope, amount in limits.items() if scope not in teams},
        sharing=read_sharing(sharing, splits, reading),
        label_keys=tuple(sorted(reading.label_keys)),
        api_prices=read_api_prices(api_prices, reading),
        resource_ids=reading.resource_ids,
        warnings=tuple(warnings),
    )


def _overrides(chips: Catalogue) -> tuple[str, ...]:
    def pricing(catalogue: Catalogue) -> set[str]:
        return {
            f"{chip.name}: {fact}"
            for chip in catalogue
            for fact in (*chip.aliases, chip.own_list_price, chip.power_model)
            if fact is not None
        }

    shipped = load_catalogue()
    return () if chips is shipped else tuple(sorted(pricing(chips) - pricing(shipped)))

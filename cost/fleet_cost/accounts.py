"""Whose a series is: its labels after hosts.csv and the mapping table."""

from collections.abc import Iterable, Iterator
from functools import cache
from graphlib import TopologicalSorter

from fleet_core.labels import PROVIDER, WELL_KNOWN
from fleet_core.text import UNASSIGNED
from fleet_cost.dated import DatedIndex
from fleet_cost.names import HostNames
from fleet_cost.terms import Derivation, Placement, Terms
from fleet_cost.usage import Account, Series

ANY = "*"

_UNPLACED = Placement(host="")


def derivation_order(rows: Iterable[Derivation]) -> list[tuple[str, list[str]]]:
    """Return each derived label with those it is derived from, after any that it depends on.

    Raises graphlib.CycleError.
    """
    sources: dict[str, dict[str, None]] = {}
    for row in rows:
        sources.setdefault(row.set_label, {})[row.if_label] = None
    order = TopologicalSorter(sources).static_order()
    return [(key, list(sources[key])) for key in order if key in sources]


class Accounts:
    """Gives each series its account under one set of Terms."""

    def __init__(self, terms: Terms) -> None:
        self._accelerator, self._families_of = terms.accelerator, terms.families_of
        self._site = cache(terms.site)
        self.hosts = HostNames(
            [
                *(row.host for row in terms.prices),
                *(row.host for row in terms.capacity),
                *(row.host for row in terms.placements),
                *(row.if_value for row in terms.mappings if row.if_label == "host"),
            ]
        )
        self._placements = DatedIndex(terms.placements, lambda row: row.host.casefold())
        self._mappings = DatedIndex(
            terms.mappings, lambda row: (row.set_label, row.if_label, row.if_value.casefold())
        )
        self._order = derivation_order(terms.mappings)
        self._spellings: dict[tuple[str, str], str] = {}
        for key, value in _values_given(terms):
            self._spellings.setdefault((key, value.casefold()), value)

    def of(self, series: Series, time: float) -> Account:
        """Return a series' account, without a plan.

        A workload's own label beats hosts.csv, which beats the host's own.
        """
        hosts = self.hosts.matching(series.host)
        rows = self._placements.latest(hosts, time)
        placed = min(rows, key=lambda row: row.host != series.host, default=_UNPLACED)
        own = {"team": series.workload_team, "workload": series.workload, "model": series.model}
        own = {key: value for key, value in (*own.items(), *series.workload_labels) if value}
        stated = {
            "site": placed.site or series.site,
            "rack": placed.rack or series.rack,
            "team": placed.team or series.team,
            **dict(series.labels + placed.labels),
            **own,
        }
        # The word that reports print for an empty label means one.
        values = {key: value for key, value in stated.items() if value.casefold() != UNASSIGNED}
        values |= {
            "host": series.host,
            "accelerator": self._accelerator(series.accelerator),
            "purpose": series.purpose,
        }
        values[PROVIDER] = values.get(PROVIDER) or self._site(values.get("site", "")).provider
        self._derive(values, {"purpose", *WELL_KNOWN, *own}, hosts, time)
        spelt = {
            key: self._spellings.get((key, value.casefold()), value)
            for key, value in values.items()
            if value
        }
        site, rack, host, team, workload, model, accelerator, purpose = (
            spelt.pop(key, "") for key in Account._fields[:8]
        )
        return Account(
            *(site, rack, host, team, workload, model, accelerator, purpose),
            precision=series.precision,
            unit=series.unit,
            simulated=series.simulated,
            labels=tuple(sorted(spelt.items())),
        )

    def _derive(self, values: dict[str, str], own: set[str], hosts: list[str], time: float) -> None:
        """Apply the mapping table. `own` are the keys whose values describe the workload.

        A stated value stands, unless it is the host's and the derived one is the workload's.
        """
        own.intersection_update(key for key, value in values.items() if value)
        for target, sources in self._order:
            found = []
            for source in sources if target not in own else ():
                value = values.get(source, "").casefold()
                names = hosts if source == "host" else [value]
                if source == "accelerator":
                    names += map(str.casefold, self._families_of(values[source]))
                keys = [
                    (target, source, name) for name in ([*names, ANY] if value else [UNASSIGNED])
                ]
                if source in own or not values.get(target):
                    found += self._mappings.latest(keys, time)
            if found:
                row = min(found, key=lambda row: (row.if_label not in own, row.if_value == ANY))
                values[target] = "" if row.set_value.casefold() == UNASSIGNED else row.set_value
                own.update([target] if row.if_label in own else ())


def _values_given(terms: Terms) -> Iterator[tuple[str, str]]:
    """Yield the labels that the tables give out. Reported ones take their spelling."""
    for row in terms.placements:
        yield from (("site", row.site), ("rack", row.rack), ("team", row.team), *row.labels)
    yield from ((row.set_label, row.set_value) for row in terms.mappings)
    for pool in terms.capacity:
        yield from (("site", pool.site), ("team", pool.team), *pool.labels)
    yield from ((row.if_label, row.if_value) for row in terms.mappings if row.if_label == "team")

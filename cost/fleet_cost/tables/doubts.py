"""Rows that match nothing, and names that may be one, as a slip of spelling leaves them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from operator import attrgetter

from fleet_core.errors import suggest
from fleet_core.labels import BUILT_IN
from fleet_core.text import UNASSIGNED, some
from fleet_cost.accounts import ANY
from fleet_cost.names import spellings
from fleet_cost.tables import Tables
from fleet_cost.tables.explain import scope_of
from fleet_cost.tariffs import Tariffs, scope_key
from fleet_cost.terms import Capacity, Price, Scoped
from fleet_cost.usage import Series

_MAX_HINTS = 10  # each compares a name with all the known ones


def doubts(
    tables: Tables, fleet: Iterable[Series], at: float, in_use: Tariffs | None = None
) -> list[str]:
    """Return what looks wrong in the rows that hold at a time, given every known series.

    Tariffs that are `in_use` save looking each series up again, if they are of these tables.
    """
    lookup = in_use if in_use and in_use.terms == tables.terms else Tariffs(tables.terms)
    seen = _Seen(tables, lookup, fleet, at)
    if not seen.tariffs:
        return []
    return [*seen.unused_prices(), *seen.unused_names(), *seen.ambiguous_hosts(), *seen.twins()]


class _Seen:
    def __init__(self, tables: Tables, lookup: Tariffs, fleet: Iterable[Series], at: float) -> None:
        self._tables, self._lookup, self._at = tables, lookup, at
        self.tariffs = [self._lookup.of(series, at) for series in fleet]
        self._accounts = {tariff.account for tariff in self.tariffs}
        pools = self._lookup.pools(at).values()
        unused = {self._lookup.of_unused(pool, at).account for pool in pools}
        self._values: dict[str, set[str]] = defaultdict(set)
        for name in BUILT_IN:
            self._values[name] = set(map(attrgetter(name), self._accounts)) - {""}
        for labels in {account.labels for account in self._accounts}:
            for key, value in labels:
                self._values[key].update([value] if value else ())
        for account in unused:
            for key, value in (("team", account.team), *account.labels):
                self._values[key].update([value] if value else ())
        self._hosts: dict[str, list[str]] = defaultdict(list)
        for host in sorted(self._values["host"]):
            for name in self._lookup.accounts.hosts.matching(host):
                self._hosts[name].append(host)
        self._folded = {key: set(map(str.casefold, each)) for key, each in self._values.items()}
        self._folded["host"] = set(self._hosts)
        chips = self._values["accelerator"]
        kinds = (name for chip in chips for name in (chip, *tables.terms.families_of(chip)))
        self._folded["accelerator"] = set(map(str.casefold, kinds))
        self._hints = 0

    def _lacks(self, key: str, value: str) -> bool:
        name = value.casefold()
        return name not in ("", ANY, UNASSIGNED) and name not in self._folded.get(key, ())

    def _hint(self, key: str, value: str) -> str:
        self._hints += 1
        return (
            suggest(value, sorted(self._values.get(key, ()))) if self._hints <= _MAX_HINTS else ""
        )

    def unused_prices(self) -> Iterator[str]:
        scopes = {scope for each in set(map(self._lookup.scopes, self._accounts)) for scope in each}
        drawn = {number for tariff in self.tariffs for number in tariff.pools}
        prices = self._lookup.prices(self._at)
        alike = Counter((row.overhead, scope_key(row)) for row in prices)
        used = {row for tariff in self.tariffs for row in (tariff.price, *tariff.overheads)}
        rows: list[Scoped] = [
            *(
                row
                for row in prices
                if row not in used
                if scope_key(row) not in scopes or alike[row.overhead, scope_key(row)] > 1
            ),
            *(pool for n, pool in sorted(self._lookup.pools(self._at).items()) if n not in drawn),
        ]
        # A provider's list prices many chips that a fleet does not have.
        spare = [r for r in rows if isinstance(r, Price) and scope_key(r)[:2] == ("", "")]
        if len(spare := [row for row in spare if scope_key(row) not in scopes]) > 1:
            chips = some(sorted({row.accelerator for row in spare}), 20)
            yield f"the prices table has rows for {chips}, which match no known device"
            rows = [row for row in rows if row not in spare]
        for row in rows:
            hints = (
                self._hint(key, value)
                for key in ("host", "site", "accelerator")
                if (value := getattr(row, key)) and value not in self._values.get(key, ())
                if key != "accelerator" or not self._tables.catalogue.find(value)
            )
            what = f"{row.source} ({scope_of(row)})"
            billed = ", but is billed" if isinstance(row, Capacity) else ""
            if billed and scope_key(row) in scopes:
                yield f"{what} is billed, but its devices are priced under another plan"
            else:
                yield f"{what} matches no known device{billed}{next(hints, '')}"

    def unused_names(self) -> Iterator[str]:
        tables, terms, at = self._tables, self._tables.terms, self._at
        named = {
            "hosts": [("host", row.host) for row in terms.placements if row.holds(at)],
            "racks": [
                pair for key in tables.racks for pair in zip(("site", "rack"), key, strict=True)
            ],
            "sites": [("site", name) for name in terms.sites],
            "mappings": [(row.if_label, row.if_value) for row in terms.mappings if row.holds(at)],
            "budgets": [
                *(("team", team) for team in tables.budgets),
                *(pair for scope in tables.label_budgets for pair in scope),
            ],
        }
        for table, pairs in named.items():
            missing: dict[str, list[str]] = defaultdict(list)
            for key, value in dict.fromkeys(pairs):
                if self._lacks(key, value):
                    missing[key].append(value)
            for key, values in missing.items():
                verb = "matches" if len(values) == 1 else "match"
                hint = self._hint(key, values[0]) if len(values) == 1 else ""
                yield f"the {table} table has {some(values, 20)}, which {verb} no known {key}{hint}"
        models = self._folded.get("model", set())
        served = {ANY, *models, *(model.rpartition("/")[2] for model in models)}
        if models and (unserved := sorted(tables.api_prices.keys() - served)):
            yield f"the api_prices table has {some(unserved, 20)}, which no workload serves"

    def ambiguous_hosts(self) -> Iterator[str]:
        for name, hosts in self._hosts.items():
            if len({host.casefold() for host in hosts}) > 1:
                yield f"the tables' host {name} matches {some(hosts)}; write their full names"
        for host in sorted(self._values["host"]):
            names = self._lookup.accounts.hosts
            if "." not in host and not names.matching(host) and (alike := names.alike(host)):
                yield f"the host {host} could be {' or '.join(sorted(alike))}, so it matches none"

    def twins(self) -> Iterator[str]:
        for names in spellings(row.host for row in self._tables.terms.placements):
            yield f"the hosts table has {' and '.join(names)}; keep one spelling"
        for key, values in sorted(self._values.items()):
            if same := [" and ".join(names) for names in spellings(values)]:
                yield f"{some(same)} differ only in letter case, and each is a {key} of its own"

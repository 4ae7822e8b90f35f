"""A collector's answers to another. They come from its own ledger alone, so none can loop."""

import contextlib
import hashlib
from collections.abc import Iterator, Sequence
from itertools import pairwise

import msgspec
from msgspec.structs import replace

from fleet_collector import callers
from fleet_collector.analysis.figures import Sums
from fleet_collector.analysis.request import Request
from fleet_collector.analysis.sources import SPEND_FIELDS, Entry, LedgerSource, keeping
from fleet_collector.analysis.team_limits import tenancy
from fleet_collector.ledger import coverage, labels
from fleet_collector.ledger.closings import Closing
from fleet_collector.ledger.queries import Where, key_of, selector
from fleet_collector.ledger.store import Ledger
from fleet_collector.settings import CollectorSettings
from fleet_collector.sites.messages import (
    MAX_RANGES,
    VERSION,
    Buckets,
    Correction,
    HeldHost,
    Kind,
    LatencyRow,
    MonthClosed,
    Names,
    Omission,
    Outline,
    Reading,
    Readings,
    Reads,
    SumsRow,
    SumsTable,
)
from fleet_collector.views.opened import ledger_findings, name_doubts, silent_hosts
from fleet_core.errors import InputError
from fleet_core.ranges import Ranges
from fleet_core.units import HOUR
from fleet_cost.latency import Histograms
from fleet_cost.usage import Account, merge

_MOST_SPANS = 20


@contextlib.contextmanager
def _for_teams(teams: Names) -> Iterator[None]:
    """Answer as if the token were limited to some teams, as the asker's own caller is."""
    caller = callers.current()
    caller.require(*teams)
    with callers.answering(replace(caller, teams=teams or caller.teams)):
        yield


def outline(
    settings: CollectorSettings, now: float, *, earliest: int, since: int, until: int, teams: Names
) -> Outline:
    """Return what the ledger holds: its currency from `since`, and its hosts from `earliest`."""
    token = callers.current()
    with (
        _for_teams(teams),
        Ledger.read(settings.state_dir, lambda: now) as ledger,
        ledger.reading(),
    ):
        tables = settings.tables()
        source = LedgerSource(ledger, tables)
        extent = source.extent()
        shown = tenancy(ledger, token).hosts if token.limited else None
        hosts = [h for h in _hosts(ledger, earliest, until) if shown is None or h.host in shown]
        capacity = tuple(
            row
            for row in tables.terms.capacity
            if row.since < until and (row.until or until) > since and token.sees(row.team)
        )
        sites = {*(each.site for each in hosts), *(row.site for row in capacity)}
        return Outline(
            version=VERSION,
            id="" if token.limited else str(ledger.get("id")),
            teams=token.teams,
            currency=source.currency(since, until) if extent or tables.terms.capacity else None,
            dimensions=list(source.dimensions()),
            extent=extent,
            merged_days=sorted(ledger.merged_days),
            may_be_simulated=source.may_be_simulated(since),
            closed=[_month(each) for each in source.closings()],
            hosts=hosts,
            capacity=[
                hashlib.sha256(msgspec.json.encode(replace(row, source=""))).hexdigest()[:16]
                for row in capacity
            ],
            tariffed=sorted(n for n in sites if tables.terms.site(n).price_per_kwh is not None),
        )


def _month(closing: Closing) -> MonthClosed:
    return MonthClosed(closing.month, closing.tz, closing.since, closing.until, closing.closed_at)


def _hosts(ledger: Ledger, since: int, until: int) -> Iterator[HeldHost]:
    booked = labels.host_sites(ledger)
    for host, (site, card, spans) in sorted(coverage.by_host(ledger, since, until).items()):
        placed, simulated = booked.get(host, (site, False))
        bridge = HOUR
        while len(spans) > _MOST_SPANS:
            spans, bridge = Ranges.union(spans, bridge), 4 * bridge
        # Two simulators make up the same UUIDs.
        yield HeldHost(host, placed, "" if simulated else card, list(spans))


def readings(
    settings: CollectorSettings,
    now: float,
    *,
    reads: Sequence[Reads],
    where: Where,
    unfiltered: bool,
    teams: Names,
    without: Sequence[Omission],
) -> Readings:
    """Return each reading. With `unfiltered`, sums ignore `where`, as spreading needs."""
    if sum(len(each.ranges) for each in reads) > MAX_RANGES:
        raise InputError(f"reads: ask for at most {MAX_RANGES:,} ranges at once")
    if unfiltered:
        callers.current().require_fleet("spreading across sites needs every team's spend")
    with (
        _for_teams(teams),
        Ledger.read(settings.state_dir, lambda: now) as ledger,
        ledger.reading(),
    ):
        request = Request(0, where={name: tuple(values) for name, values in where.items()})
        reader = _Reader(settings, ledger, request.where, without, unfiltered=unfiltered)
        found = [reader.read(r.kind, r.by, *span) for r in reads for span in r.ranges]
    return Readings(VERSION, found)


class _Reader:
    def __init__(
        self,
        settings: CollectorSettings,
        ledger: Ledger,
        where: Where,
        without: Sequence[Omission],
        *,
        unfiltered: bool,
    ) -> None:
        self._settings, self._tables, self._ledger = settings, settings.tables(), ledger
        self._where, self._without = where, without
        self._filters = {} if unfiltered else where  # of sums and adjustments
        self._sources: dict[Names, LedgerSource] = {}

    def read(self, kind: Kind, by: Names, since: int, until: int) -> Reading:
        source, ledger = self._source(by), self._ledger
        match kind:
            case "sums" | "spend":
                fields = SPEND_FIELDS if kind == "spend" else Sums._fields
                entries = self._entries(by, since, until, spend_only=kind == "spend")
                return Reading(sums=_table(self._filtered(entries), by, fields))
            case "adjustments":
                return Reading(corrections=list(self._corrections(by, since, until)))
            case "latency":
                found = source.latencies(since, until, by, self._where, key_of)
                return Reading(latency=[LatencyRow(k, *map(_buckets, found[k])) for k in found])
            case "currency":
                with contextlib.suppress(InputError):
                    return Reading(currency=source.currency(since, until))
                return Reading()
            case "notes":
                quiet = silent_hosts(ledger, since, until)
                return Reading(notes=[*source.notes(since, until), *quiet])
            case "findings":
                settings, tables = self._settings, self._tables
                return Reading(
                    findings=ledger_findings(settings, tables, ledger, self._where, since, until),
                    notes=name_doubts(ledger, tables, until, by),
                )

    def _source(self, by: Names) -> LedgerSource:
        if by not in self._sources:
            names = (*by, *self._where, "simulated")
            self._sources[by] = LedgerSource(self._ledger, self._tables, names, keeping(names))
        return self._sources[by]

    def _omitted(self, since: int, until: int) -> set[str]:
        during = (each for each in self._without if each.since < until and each.until > since)
        return {host.casefold() for each in during for host in each.hosts}

    def _entries(self, by: Names, since: int, until: int, *, spend_only: bool) -> Iterator[Entry]:
        cuts = {t for each in self._without for t in (each.since, each.until) if since < t < until}
        for low, high in pairwise([since, *sorted(cuts), until]):
            omitted = self._omitted(low, high)
            source = self._source((*by, "host") if omitted else by)
            entries = source.entries(low, high, spend_only=spend_only)
            yield from (entry for entry in entries if entry[0].host.casefold() not in omitted)

    def _filtered(self, entries: Iterator[Entry]) -> list[Entry]:
        """Keep what passes. An empty row that does not pass tells that something else was there."""
        passes, booked = selector(self._filters), list(entries)
        kept = [entry for entry in booked if passes(entry[0])]
        if booked and not kept:
            others = ((name, f"not {'|'.join(values)}") for name, values in self._filters.items())
            return [(Account().having(others), Sums())]
        return kept

    def _corrections(self, by: Names, since: int, until: int) -> Iterator[Correction]:
        passes = selector(self._filters)
        source = self._source((*by, "host") if self._without else by)
        for closing, cause, entries in source.adjustments(since, until):
            assert closing
            omitted = self._omitted(closing.since, closing.until)
            if kept := [e for e in entries if passes(e[0]) and e[0].host.casefold() not in omitted]:
                yield Correction(_month(closing), *cause, _table(kept, by, Sums._fields))


def _table(entries: list[Entry], by: Names, fields: Sequence[str]) -> SumsTable:
    groups = merge(((key_of(a, by), bool(a.simulated)), sums) for a, sums in entries)
    places = (Sums._fields.index(name) for name in fields)
    used = [at for at in places if any(sums[at] for sums in groups.values())]
    rows = [SumsRow(*key, [sums[at] for at in used]) for key, sums in groups.items()]
    return SumsTable([Sums._fields[at] for at in used], rows)


def _buckets(histograms: Histograms) -> list[Buckets]:
    return [Buckets(bounds, tuple(counts)) for bounds, counts in histograms.items()]

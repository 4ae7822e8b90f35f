"""Workload profiles from the ledger."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, lru_cache, partial

import numpy as np

from fleet_collector.analysis.advising.latencies import LatencyReader
from fleet_collector.ledger import books, columns, periods
from fleet_collector.ledger.peaks import Peaks
from fleet_collector.ledger.periods import Period
from fleet_collector.ledger.schema import PERIOD
from fleet_collector.ledger.store import Ledger
from fleet_cost.advice.history import HOST_TIME, SUMS, History, build_profiles, rows_of
from fleet_cost.advice.profiles import HostTime, Place, Profile
from fleet_cost.advice.steps import Column
from fleet_cost.usage import Account, Series, pool

_UNKNOWN, _NOWHERE = -2, -1


def read_profiles(ledger: Ledger, since: float, until: float) -> list[Profile]:
    """Return the profiles in a range. They read more from `ledger` as they are used."""
    lengths = {
        period: min(period.latest - period.start, PERIOD)
        for period in periods.within(ledger, since, until)
        # A compacted day hides its peaks, and a period that has just begun lacks most hosts.
        if period.seconds == PERIOD and period.latest - period.start >= PERIOD / 3
    }
    by_start, place_of = {period.start: period for period in lengths}, cache(Place.of)

    @lru_cache(maxsize=32)
    def hosts_in(start: int) -> dict[Place, dict[str, Column]]:
        rows, accounts = _read(ledger, "books", [by_start[start]], HOST_TIME)
        hosts: dict[Place, dict[str, Column]] = defaultdict(dict)
        for number, times in zip(rows[:, 1].tolist(), rows[:, 2:], strict=True):
            own, host = hosts[place_of(accounts[number])], accounts[number].host
            own[host] = own[host] + times if host in own else times
        return hosts

    def hosts_at(place: Place, start: float) -> list[HostTime]:
        return [HostTime(*each.tolist()) for each in hosts_in(int(start))[place].values()]

    history = History(
        {period.start: seconds for period, seconds in lengths.items()},
        *_read(ledger, "books_pooled", list(lengths), SUMS),
        (latencies := LatencyReader(ledger)).at,
        hosts_at,
        partial(_peaks, ledger, list(lengths)),
    )
    profiles = build_profiles(history)
    latencies.fetch({Place.of(each.account): each.sample.start.tolist() for each in profiles})
    return profiles


def _read(
    ledger: Ledger, table: str, wanted: Sequence[Period], fields: Sequence[Sequence[str]]
) -> tuple[Column, dict[int, Account]]:
    """Return some periods' rows, settled or not, and the accounts that their numbers stand for."""
    rows = columns.book_rows(ledger, table, wanted, fields)
    ids, rows[:, 1] = np.unique(rows[:, 1], return_inverse=True)
    accounts = dict(enumerate(ledger.accounts.many(ids.astype(int).tolist())))
    numbers, parts = {account: number for number, account in accounts.items()}, [rows]
    for period in wanted:
        if period.dirty and (priced := books.current(ledger, period)):
            priced = priced if table == "books" else pool(priced.items())
            for account in priced:
                accounts[numbers.setdefault(account, len(accounts))] = account
            numbered = ((numbers[account], amounts) for account, amounts in priced.items())
            parts.append(np.array(list(rows_of(period.start, numbered, fields))))
    return np.concatenate(parts) if len(parts) > 1 else rows, accounts


def _peaks(
    ledger: Ledger, wanted: Sequence[Period], places: Mapping[Place, int]
) -> Iterator[tuple[int, Column]]:
    """Yield periods' starts with each place's peak. Its hosts' are added, as if they coincided."""
    first = min(period.start for period in wanted)
    # A series keeps its account until the terms change, or one of their rows begins or ends.
    turns = {
        period.start: (period.terms, max([first, *tariffs.edges(first, period.start + 1)]))
        for period in wanted
        for tariffs in [ledger.tariffs(period.terms)]
    }

    @cache
    def place_of(series: Series, terms: int, time: int) -> int:
        return places.get(Place.of(ledger.tariffs(terms).accounts.of(series, time)), _NOWHERE)

    by_series: dict[tuple[int, int], Column] = defaultdict(lambda: np.zeros(0, int))
    for period, series, peaks in columns.peak_rows(ledger, wanted):
        turn = turns[period.start]
        if (lacking := series.max() + 1 - len(by_series[turn])) > 0:
            by_series[turn] = np.append(by_series[turn], np.full(lacking, _UNKNOWN))
        known = by_series[turn]
        if new := series[known[series] == _UNKNOWN].tolist():
            known[new] = [place_of(each, *turn) for each in ledger.series.many(new)]
        yield period.start, np.bincount(known[series] + 1, peaks, len(places) + 1)[1:]
    unsettled: dict[int, Column] = defaultdict(lambda: np.zeros(len(places) + 1))
    for labels, by_period in Peaks(ledger, wanted).unsettled.items():
        for start, peak in by_period.items():
            unsettled[start][place_of(labels, *turns[start])] += peak.devices
    yield from unsettled.items()

"""The busiest sample of each series in each period, which the period's sums would hide."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from fleet_collector.ledger import facts
from fleet_collector.ledger.archive.engine import Row
from fleet_collector.ledger.archive.reading import Among
from fleet_collector.ledger.facts import WonFacts
from fleet_collector.ledger.periods import Period, listed
from fleet_collector.ledger.schema import LISTED
from fleet_collector.ledger.store import Ledger
from fleet_cost.columns import groups, integers
from fleet_cost.facts import Peak
from fleet_cost.usage import Account, Series

RAISE = """
INSERT INTO peaks VALUES (?, ?, ?, ?, ?) ON CONFLICT DO UPDATE
SET devices = max(devices, excluded.devices), seconds = max(seconds, excluded.seconds)
WHERE excluded.devices > devices OR excluded.seconds > seconds"""
_AMONG = f"FROM {{}} WHERE period {LISTED} AND series {LISTED}"
_SETTLED = f"SELECT period, total(devices), max(seconds) {_AMONG} AND of_facts IN (0, 1) GROUP BY 1"
_OF_AGENTS = f"SELECT period, series, devices, seconds {_AMONG} AND of_facts = 0"


def add(ledger: Ledger, peaks: Mapping[tuple[int, int], Sequence[float]]) -> None:
    """Take agents' peaks by period and series id, where they are higher than those held."""
    rows = [(start, False, series, *peak) for (start, series), peak in sorted(peaks.items())]
    ledger.db.executemany(RAISE, rows)


def forget_facts(ledger: Ledger, periods: Iterable[Period]) -> None:
    """Drop the peaks of some periods' stored facts, which may have been displaced or undone."""
    delete = f"DELETE FROM peaks WHERE period {LISTED} AND of_facts"
    ledger.db.execute(delete, (listed(periods),))


def add_facts(ledger: Ledger, periods: Sequence[Period], won: WonFacts) -> None:
    """Take the peaks of the stored facts that count in a run of periods."""
    starts, series, devices, seconds = _of(periods, won)
    ids = {number: ledger.series.id(won.series[number]) for number in dict.fromkeys(series)}
    rows = zip(starts, map(ids.__getitem__, series), devices, seconds, strict=True)
    ledger.db.executemany("INSERT INTO peaks VALUES (?, 1, ?, ?, ?)", rows)


def _of(periods: Sequence[Period], won: WonFacts) -> list[list[Any]]:
    """Return columns: the period's start, the place in `won.series`, and the fields of a Peak."""
    first, group = groups(won.period, won.facts.series)
    devices = won.facts.busiest(group, len(first))
    first, devices = first[~np.isnan(devices)], devices[~np.isnan(devices)]
    starts = integers([period.start for period in periods])[won.period[first]]
    columns = starts, won.facts.series[first], devices, won.longest_ms[first] / 1000
    return [column.tolist() for column in columns]


class Peaks:
    """Reads some periods of one state of the ledger."""

    def __init__(self, ledger: Ledger, periods: Iterable[Period]) -> None:
        self._ledger = ledger
        self._periods = list(periods)
        self._expected: set[int] = set()

    def expect(self, workload: str, host: str) -> None:
        """Name what `of` will be asked about, so that each archive file is read once."""
        self._expected.update(self._series(workload, host))

    def of(self, workload: str, host: str, wanted: Callable[[Account], bool]) -> dict[int, Peak]:
        """Return some accounts' peak by period. Those of hosts are added, as if they coincided.

        The accounts are among those of `workload`, and of `host` unless that is empty.
        """
        ledger = self._ledger

        def is_wanted(series: Series) -> bool:
            return any(wanted(ledger.tariffs(n).of(series, at).account) for n, at in self._turns)

        numbers = [n for n in self._series(workload, host) if is_wanted(ledger.series[n])]
        found = {row[0]: Peak(*row[1:]) for row in self._select(_SETTLED, numbers, dirty=False)}
        # Late data for an archived period gives a series a second row.
        agents: dict[tuple[int, int], Peak] = {}
        for row in self._select(_OF_AGENTS, numbers, dirty=True):
            agents[row[:2]] = Peak(*map(max, row[2:], agents.get(row[:2], row[2:])))
        fresh = [(start, peak) for (start, _), peak in agents.items()]
        for series, by_period in self.unsettled.items():
            fresh += by_period.items() if is_wanted(series) else ()
        for start, peak in fresh:
            devices, seconds = found.get(start, (0, 0))
            found[start] = Peak(devices + peak.devices, max(seconds, peak.sample_seconds))
        return found

    def _series(self, workload: str, host: str) -> list[int]:
        where, value = ("host = ?", host) if host else ("workload = ? COLLATE NOCASE", workload)
        rows = self._ledger.db.execute(f"SELECT id FROM series WHERE {where}", (value,))
        return [number for (number,) in rows]

    def _select(self, query: str, series: list[int], *, dirty: bool) -> list[Row]:
        if not (starts := self._starts[dirty]):
            return []
        values, span = (json.dumps(starts), json.dumps(series)), (starts[0], starts[-1] + 1)
        among = Among("series", self._expected) if self._expected >= set(series) else None
        return self._ledger.archive.select("peaks", *span, query, values, among=among)

    @cached_property
    def _starts(self) -> list[list[int]]:
        return [[p.start for p in self._periods if p.dirty == dirty] for dirty in (False, True)]

    @cached_property
    def _turns(self) -> list[tuple[int, int]]:
        """Terms and a time for each stretch in which a series keeps one account."""
        spans: dict[int, list[int]] = defaultdict(list)
        for period in self._periods:
            spans[period.terms].append(period.start)
        return [
            (number, time)
            for number, starts in spans.items()
            for time in (starts[0], *self._ledger.tariffs(number).edges(starts[0], starts[-1] + 1))
        ]

    @cached_property
    def unsettled(self) -> dict[Series, dict[int, Peak]]:
        """The peaks of the stored facts in periods that are not settled."""
        found: dict[Series, dict[int, Peak]] = defaultdict(dict)
        for period in self._periods:
            if period.dirty and (won := facts.within(self._ledger, [period])):
                for start, series, *peak in zip(*_of([period], won), strict=True):
                    found[won.series[series]][start] = Peak(*peak)
        return found

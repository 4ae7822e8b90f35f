"""The busiest sample of each series in each period, which the period's sums would hide."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property

from fleet_collector.ledger import facts
from fleet_collector.ledger.facts import HostFacts
from fleet_collector.ledger.periods import Period
from fleet_collector.ledger.store import Ledger
from fleet_cost.facts import Fact, Peak, busiest
from fleet_cost.usage import Account, Series

_RAISE = """
INSERT INTO peaks VALUES (?, ?, ?, ?, ?) ON CONFLICT DO UPDATE
SET devices = max(devices, excluded.devices), seconds = max(seconds, excluded.seconds)
WHERE excluded.devices > devices OR excluded.seconds > seconds"""
_SUMS = """
SELECT period, total(devices), max(seconds) FROM peaks
WHERE period IN (SELECT value FROM json_each(?)) AND of_facts IN (0, ?)
AND series IN (SELECT value FROM json_each(?)) GROUP BY 1"""


def add(ledger: Ledger, peaks: Mapping[tuple[int, int], Peak], *, of_facts: bool = False) -> None:
    """Take peaks by period and series id, where they are higher than those held."""
    rows = [(start, of_facts, series, *peak) for (start, series), peak in sorted(peaks.items())]
    ledger.db.executemany(_RAISE, rows)


def forget_facts(ledger: Ledger, period: Period) -> None:
    """Drop the peaks of a period's stored facts, which may have been displaced or undone."""
    ledger.db.execute("DELETE FROM peaks WHERE period = ? AND of_facts", (period.start,))


def add_facts(ledger: Ledger, period: Period, host: HostFacts) -> None:
    """Take the peaks of the stored facts that count for a host."""
    peaks = {(period.start, ledger.series.id(series)): peak for series, peak in _of(host).items()}
    add(ledger, peaks, of_facts=True)


def _of(host: HostFacts) -> dict[Series, Peak]:
    joined: dict[Series, list[Fact]] = defaultdict(list)
    for series, each in host.labelled:
        joined[series] += each
    peaks = ((series, busiest(each)) for series, each in joined.items())
    return {series: Peak(peak.devices, host.longest_ms / 1000) for series, peak in peaks if peak}


class Peaks:
    """Reads some periods of one state of the ledger."""

    def __init__(self, ledger: Ledger, periods: Iterable[Period]) -> None:
        self._ledger = ledger
        self._periods = list(periods)

    def of(self, workload: str, host: str, wanted: Callable[[Account], bool]) -> dict[int, Peak]:
        """Return some accounts' peak by period. Those of hosts are added, as if they coincided.

        The accounts are among those of `workload`, and of `host` unless that is empty.
        """
        ledger = self._ledger

        def is_wanted(series: Series) -> bool:
            return any(wanted(ledger.tariffs(n).of(series, at).account) for n, at in self._turns)

        where, value = ("host = ?", host) if host else ("workload = ? COLLATE NOCASE", workload)
        known = ledger.db.execute(f"SELECT id FROM series WHERE {where}", (value,)).fetchall()
        numbers = json.dumps([number for (number,) in known if is_wanted(ledger.series[number])])
        found: dict[int, Peak] = {}
        for settled, starts in self._starts.items():
            rows = ledger.db.execute(_SUMS, (starts, settled, numbers))
            found |= {start: Peak(devices, seconds) for start, devices, seconds in rows}
        for series, by_period in self._unsettled.items():
            for start, peak in by_period.items() if is_wanted(series) else ():
                devices, seconds = found.get(start, (0, 0))
                found[start] = Peak(devices + peak.devices, max(seconds, peak.sample_seconds))
        return found

    @cached_property
    def _starts(self) -> dict[bool, str]:
        return {
            settled: json.dumps([p.start for p in self._periods if settled != bool(p.dirty)])
            for settled in (True, False)
        }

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
    def _unsettled(self) -> dict[Series, dict[int, Peak]]:
        found: dict[Series, dict[int, Peak]] = defaultdict(dict)
        for period in self._periods:
            for host in facts.within(self._ledger, period) if period.dirty else ():
                for series, peak in _of(host).items():
                    found[series][period.start] = peak
        return found

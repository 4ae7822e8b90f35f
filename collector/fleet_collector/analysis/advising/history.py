"""Workload profiles from the ledger."""

from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache

from fleet_collector.ledger import books, latency, periods, queries
from fleet_collector.ledger.latency import LatencyMetric
from fleet_collector.ledger.peaks import Peaks
from fleet_collector.ledger.schema import PERIOD
from fleet_collector.ledger.store import Ledger
from fleet_cost.advice.profiles import Interval, Latencies, Place, Profile, build_profiles
from fleet_cost.latency import quantile
from fleet_cost.usage import Usage, usage_of

_P95 = 0.95


def read_profiles(ledger: Ledger, since: float, until: float) -> list[Profile]:
    """Return the profiles in a range. They read more from `ledger` as they are used."""

    @lru_cache(maxsize=32)
    def hosts_in(start: float) -> dict[Place, list[Usage]]:
        hosts: dict[Place, list[Usage]] = defaultdict(list)
        for _, rows in queries.by_period(ledger, start, start + PERIOD, ("host", *Place._fields)):
            for (_, *labels), amounts in rows.items():
                hosts[Place(*labels)].append(usage_of(amounts))
        return hosts

    peaks = Peaks(ledger, periods.within(ledger, since, until))

    def peaks_of(place: Place) -> dict[float, float]:
        found = peaks.of(place.workload, "", lambda account: Place.of(account) == place)
        return {start: peak.devices for start, peak in found.items()}

    return build_profiles(
        _intervals(ledger, since, until),
        _LatencyReader(ledger).at,
        lambda place, start: hosts_in(start).get(place, ()),
        peaks_of,
    )


def _intervals(ledger: Ledger, since: float, until: float) -> Iterator[Interval]:
    for period in periods.within(ledger, since, until):
        # A compacted day hides its peaks, and a period that has just begun lacks most hosts.
        seconds = min(period.latest - period.start, period.seconds)
        if period.seconds == PERIOD and seconds >= PERIOD / 3:
            rows = books.current(ledger, period, "books_pooled")
            yield Interval(
                period.start, seconds, books.pool(rows.items()) if period.dirty else rows
            )


class _LatencyReader:
    """Looks up one workload's histograms for one period."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._bounds = latency.all_bounds(ledger)
        self._journal: dict[tuple[int, int], list[tuple[int, int, bytes]]] = defaultdict(list)
        for start, account, metric, bounds, counts in latency.journal(ledger):
            self._journal[start, account].append((metric, bounds, counts))
        self._accounts: dict[Place, list[int]] = defaultdict(list)
        for number, labels in latency.pooled_accounts(ledger).items():
            self._accounts[Place.of(labels)].append(number)
        # An endpoint whose own tenant has no workers stands before another's.
        working = {each._replace(accelerator="") for each in self._accounts if each.accelerator}
        self._shared = {p[:3]: p for p in self._accounts if not p.accelerator and p not in working}

    def at(self, place: Place, start: float) -> Latencies:
        """Return the workers' p95s, or else those of an endpoint that holds no device."""
        found = self._of(place, int(start))
        endpoint = place._replace(accelerator="")
        if endpoint not in self._accounts:
            endpoint = self._shared.get(endpoint[:3], endpoint)
        return found if any(found) else self._of(endpoint, int(start))

    def _of(self, place: Place, start: int) -> Latencies:
        sums: dict[int, dict[int, int]] = defaultdict(lambda: defaultdict(int))
        for account in self._accounts.get(place, ()):
            rows = latency.stored_counts(self._ledger, start, account)
            for metric, bounds, counts in (*rows, *self._journal.get((start, account), ())):
                sums[metric][bounds] += int.from_bytes(counts, "little")
        return (
            self._p95(sums[LatencyMetric.TTFT] or sums[LatencyMetric.FRONTEND_TTFT]),
            self._p95(sums[LatencyMetric.TPOT]),
            self._p95(sums[LatencyMetric.ITL] or sums[LatencyMetric.FRONTEND_ITL]),
        )

    def _p95(self, packed: dict[int, int]) -> float | None:
        histograms = {
            self._bounds[bounds]: latency.unpack(counts, len(self._bounds[bounds]) + 1)
            for bounds, counts in packed.items()
        }
        return quantile(histograms, _P95)

"""Each workload's p95 latencies, period by period."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from fleet_collector.ledger import columns, latency
from fleet_collector.ledger.latency import LatencyMetric
from fleet_collector.ledger.store import Ledger
from fleet_cost.advice.profiles import Latencies, Place
from fleet_cost.advice.steps import Column, known
from fleet_cost.latency import quantile

_P95 = 0.95
# Each of Latencies, and what stands in for it where the workers have none.
_METRICS = (
    (LatencyMetric.TTFT, LatencyMetric.FRONTEND_TTFT),
    (LatencyMetric.TPOT,),
    (LatencyMetric.ITL, LatencyMetric.FRONTEND_ITL),
)


class LatencyReader:
    """Reads one state of the ledger."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._bounds = latency.all_bounds(ledger)
        self._journal = list(latency.journal(ledger))
        # Each histogram's metric, bounds and counts, by its account and its period's start.
        self._rows: dict[int, dict[int, list[tuple[int, int, bytes]]]] = defaultdict(dict)
        self._accounts: dict[Place, list[int]] = defaultdict(list)
        for number, labels in latency.pooled_accounts(ledger).items():
            self._accounts[Place.of(labels)].append(number)
        # An endpoint whose own tenant has no workers stands before another's.
        working = {each._replace(accelerator="") for each in self._accounts if each.accelerator}
        self._shared = {p[:3]: p for p in self._accounts if not p.accelerator and p not in working}

    def fetch(self, wanted: Mapping[Place, Sequence[float]]) -> None:
        """Read some periods of many places, which is faster than `at` reading each in turn."""
        lacking: dict[int, list[int]] = defaultdict(list)
        for place, starts in wanted.items():
            for each in (place, self._endpoint(place)):
                for account in self._accounts.get(each, ()):
                    new = [start for start in map(int, starts) if start not in self._rows[account]]
                    self._rows[account] |= {start: [] for start in new}
                    lacking[account] += new
        if fresh := {account: set(starts) for account, starts in lacking.items() if starts}:
            unfolded = (row for row in self._journal if row[0] in fresh.get(row[1], ()))
            for row in (*columns.latency_rows(self._ledger, fresh), *unfolded):
                self._rows[row[1]][row[0]].append(row[2:])

    def at(self, place: Place, starts: Sequence[float]) -> Iterator[Latencies]:
        """Return the workers' p95s, or else those of an endpoint that holds no device."""
        self.fetch({place: starts})
        found, endpoint = self._of(place, starts), self._endpoint(place)
        if endpoint in self._accounts and not (timed := (found > 0).any(0)).all():
            found = np.where(timed, found, self._of(endpoint, starts))
        ttft, tpot, itl = map(known, found)
        return zip(ttft, tpot, itl, strict=True)

    def _endpoint(self, place: Place) -> Place:
        own = place._replace(accelerator="")
        return own if own in self._accounts else self._shared.get(own[:3], own)

    def _of(self, place: Place, starts: Sequence[float]) -> Column:
        """Return a row for each of Latencies, with a column for each start."""
        packed: dict[int, dict[int, list[int]]] = defaultdict(
            lambda: defaultdict(lambda: [0] * len(starts))
        )
        for account in self._accounts.get(place, ()):
            for at, start in enumerate(starts):
                for metric, bounds, counts in self._rows[account][int(start)]:
                    packed[metric][bounds][at] += int.from_bytes(counts, "little")
        found = np.full((len(_METRICS), len(starts)), np.nan)
        for row, metrics in zip(found, _METRICS, strict=True):
            for metric in filter(packed.__contains__, metrics):
                np.copyto(row, self._p95s(packed[metric]), where=np.isnan(row))
        return found

    def _p95s(self, packed: Mapping[int, list[int]]) -> Column:
        counts = {}
        for number, histograms in packed.items():
            size = 8 * (len(bounds := self._bounds[number]) + 1)
            joined = b"".join([each.to_bytes(size, "little") for each in histograms])
            counts[bounds] = np.frombuffer(joined, "<u8").reshape(len(histograms), -1)
        if len(counts) == 1:
            return _p95s_in(*counts.popitem())
        by_period = zip(*(each.tolist() for each in counts.values()), strict=True)
        mixed = (quantile(dict(zip(counts, each, strict=True)), _P95) for each in by_period)
        return np.array([math.nan if each is None else each for each in mixed])


def _p95s_in(bounds: Sequence[float], counts: Column) -> Column:
    """Do as `quantile` does, for each row of counts."""
    below, rows = counts.cumsum(1, dtype=float), np.arange(len(counts))
    wanted = _P95 * below[:, -1]
    at = (below < wanted[:, None]).sum(1)
    edges, held = np.array([0, *bounds, bounds[-1]]), counts[rows, at]
    inside = (wanted - (below[rows, at] - held)) / np.where(held, held, np.nan)
    return np.asarray(edges[at] + (edges[at + 1] - edges[at]) * inside)

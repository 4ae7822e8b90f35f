"""One stretch of time as the server holds it, and what was noticed in reading it."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass

from fleet_collector.ingest.prometheus.client import PrometheusClient, RawSeries
from fleet_collector.ingest.prometheus.noticed import Noticed
from fleet_core.metrics.labels import LabelMap, SeriesLabels
from fleet_core.units import DAY, HOUR, MINUTE

# A series that is scraped less often than this has gaps, as it has for Prometheus itself.
LONGEST_INTERVAL_MS = 5 * MINUTE * 1000
MARGIN_MS = 8 * MINUTE * 1000  # read on each side, to see how the samples at the edges go on
FEW_SAMPLES = 4  # fewer do not show their interval
_EARLIER_SAMPLES = 60


@dataclass
class QueryWindow:
    """The time from `start_ms` to `end_ms`. Its facts depend on no window before it."""

    client: PrometheusClient
    selector: str
    labels: LabelMap
    noticed: Noticed
    names: Collection[str]  # the metrics that the server has for it
    start_ms: int
    end_ms: int
    since_ms: int  # where the whole import begins, and so any gap at the earliest
    longest_gap_ms: int

    def read(self, name: str, matchers: str = "", *, last: bool = False) -> list[RawSeries]:
        """Return a metric's series, with a margin. With `last`, their values at the end."""
        if name not in self.names:
            return []
        end_ms = self.end_ms if last else self.end_ms + MARGIN_MS
        return self.client.read(
            name, (matchers, self.selector), self.start_ms - MARGIN_MS, end_ms, last=last
        )

    def read_among(
        self, name: str, label: str, values: Collection[str], *matchers: str, last: bool = True
    ) -> list[RawSeries]:
        """Return what a metric says of some pods. The selector is for devices and engines only."""
        if name not in self.names:
            return []
        span = self.start_ms - MARGIN_MS, self.end_ms + MARGIN_MS * (not last)
        return self.client.read_among(name, label, values, matchers, *span, last=last)

    def before(
        self,
        name: str,
        matchers: str,
        late: Iterable[SeriesLabels],
        labels: tuple[str, ...],
        identity: Callable[[SeriesLabels], Hashable],
    ) -> list[RawSeries]:
        """Return the last samples before the margin of series that it says too little of.

        They are looked for by the first of `labels` that each has, and in the last hours first.
        """
        wanted = {identity(each): each for each in late}
        found: list[RawSeries] = []
        kept = slice(-_EARLIER_SAMPLES, None)
        end_ms = self.start_ms - MARGIN_MS
        for back_ms in (2 * HOUR * 1000, max(DAY * 1000, self.longest_gap_ms) + MARGIN_MS):
            values = defaultdict(set)
            for each in wanted.values():
                label = next((label for label in labels if label in each), labels[0])
                values[label].add(each.get(label, ""))
            span, end_ms = (self.start_ms - back_ms, end_ms), self.start_ms - back_ms
            found += [
                RawSeries(series.labels, series.times[kept].copy(), series.values[kept].copy())
                for label, among in values.items()
                for series in self.client.read_among(
                    name, label, among, (matchers, self.selector), *span
                )
                if identity(series.labels) in wanted
            ]
            for series in found:
                wanted.pop(identity(series.labels), None)
        return found

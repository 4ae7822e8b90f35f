"""Walking through a server's history a window at a time, and booking each window."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from operator import attrgetter
from typing import NamedTuple

from fleet_collector.ingest.booking import Booked, Booking
from fleet_collector.ingest.prometheus.client import PrometheusClient, selector
from fleet_collector.ingest.prometheus.facts import FACT_MS, DeviceFacts, ScrapedFleet
from fleet_collector.ingest.prometheus.noticed import Noticed
from fleet_collector.ingest.prometheus.window import MARGIN_MS, QueryWindow
from fleet_collector.ledger.facts import Labelled
from fleet_collector.ledger.schema import PERIOD
from fleet_collector.ledger.store import Ledger
from fleet_collector.settings.prometheus import PrometheusSettings
from fleet_core.metrics.exporters import EXPORTERS
from fleet_core.metrics.labels import LabelMap
from fleet_core.metrics.page import COUNTERS
from fleet_core.units import DAY, HOUR
from fleet_cost.catalogue import Catalogue
from fleet_cost.facts import Fact
from fleet_cost.usage import Series

_WANTED = {metric.name for each in EXPORTERS for metric in each.metrics} | COUNTERS.keys()
# A window is sized to hold this many samples, so that memory does not grow with the fleet.
_SAMPLES = 5_000_000
_SAMPLES_LIKE_A_FACT = 45
_STEP_MS, _FIRST_MS, _LONGEST_MS = PERIOD * 1000, HOUR * 1000, DAY * 1000


class ReadWindow(NamedTuple):
    """What was read between two times."""

    start_ms: int
    end_ms: int
    fleet: ScrapedFleet | None

    def by_host(self, *, fine: bool) -> dict[str, list[DeviceFacts]]:
        """Work out the facts, once. Gaps may begin before the window."""
        hosts = defaultdict(list)
        for each in self.fleet.facts(fine=fine) if self.fleet else ():
            hosts[each.series.host].append(each)
        return hosts


class PrometheusSource:
    """One server. `stand_ins` are the values of meanings for which a series has no label."""

    def __init__(
        self,
        settings: PrometheusSettings,
        catalogue: Catalogue,
        stand_ins: Mapping[str, str] = {},
        tries: int = 5,
    ) -> None:
        self.client, self.noticed = PrometheusClient(settings, tries), Noticed()
        self._settings, self._catalogue = settings, catalogue
        self._labels = LabelMap(settings.labels, stand_ins)
        self._length_ms = _FIRST_MS
        self._densest = 0.0  # samples a millisecond

    def read(self, since_ms: int, start_ms: int, until_ms: int) -> Iterator[ReadWindow]:
        """Yield the windows from `start_ms` on, of a range that began at `since_ms`."""
        empty = False
        while start_ms < until_ms:
            end_ms = min(until_ms, start_ms + _LONGEST_MS)
            if not empty or self._names(start_ms, end_ms):
                end_ms = min(until_ms, start_ms // _STEP_MS * _STEP_MS + self._length_ms)
            samples, fleet = self.client.samples, None
            if names := self._names(start_ms, end_ms):
                window = QueryWindow(
                    self.client, self._settings.selector, self._labels, self.noticed, names,
                    start_ms, end_ms, since_ms, round(self._settings.bill_gaps * 1000),
                )  # fmt: skip
                fleet = ScrapedFleet(window, self._catalogue)
            if fleet:
                density = (self.client.samples - samples) / (end_ms - start_ms + 2 * MARGIN_MS)
                self._resize(max(density, len(fleet) * _SAMPLES_LIKE_A_FACT / FACT_MS))
            empty = not fleet
            yield ReadWindow(start_ms, end_ms, fleet)
            start_ms = end_ms

    def newest(self, start_ms: int, end_ms: int) -> int:
        """Return the time of the newest sample of a device or an engine after `start_ms`, or 0.

        Any time from `end_ms` on may stand for a later one.
        """
        names = sorted(self._names(start_ms, end_ms) & _WANTED, key=lambda n: (n in COUNTERS, n))
        newest_ms = 0
        for back_ms in (MARGIN_MS, HOUR * 1000):
            for name in names:
                span = max(start_ms, end_ms - back_ms), end_ms + MARGIN_MS
                found = self.client.read(name, [self._settings.selector], *span)
                newest_ms = max([newest_ms, *(int(series.times[-1]) for series in found)])
                if newest_ms >= end_ms:
                    break
            if newest_ms or end_ms - back_ms <= start_ms:
                break
        return newest_ms

    def _names(self, start_ms: int, end_ms: int) -> set[str]:
        """Return the server's metrics in a range, or none if no device or engine is among them."""
        span = start_ms - MARGIN_MS, end_ms + MARGIN_MS
        names = set(self.client.names(*span))
        if (wanted := names & _WANTED) and (matchers := self._settings.selector):
            wanted = set(
                self.client.names(*span, (selector(n, [matchers]) for n in sorted(wanted)))
            )
        return names - _WANTED | wanted if wanted else set()

    def _resize(self, density: float) -> None:
        self._densest = max(self._densest, density, 1e-9)
        length = min(_SAMPLES / self._densest, 4 * self._length_ms, _LONGEST_MS)
        self._length_ms = max(_STEP_MS, int(length) // _STEP_MS * _STEP_MS)


def book_host(
    ledger: Ledger, booking: Booking, host: str, found: list[DeviceFacts]
) -> tuple[Labelled, Booked, Booked]:
    """Book a host's window. Return its readings, and what came of them and of its gaps."""
    observed = _labelled(ledger, found, attrgetter("observed"))
    booked = booking.book(host, observed)
    gaps = booking.book(host, _labelled(ledger, found, attrgetter("gaps")), gap=True)
    for each in found:
        if each.counted:
            booking.hold(ledger.devices.id(each.device), *each.counted)
    return observed, booked, gaps


def _labelled(
    ledger: Ledger, found: list[DeviceFacts], pick: Callable[[DeviceFacts], list[Fact]]
) -> Labelled:
    """Return some of a host's facts as the ledger takes them. Call it in a transaction."""
    by_series: dict[Series, list[Fact]] = defaultdict(list)
    for each in found:
        if facts := pick(each):
            number, series = ledger.devices.id(each.device), each.series
            job = each.job and ledger.jobs.id(each.job)
            for fact in facts:
                fact.device, fact.job = number, job
            model = series.model and ledger.spelling(series.model)
            by_series[series._replace(model=model)] += facts
    return list(by_series.items())

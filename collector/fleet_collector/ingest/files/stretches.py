"""Preparing a host's rows for the ledger, outside any transaction."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from fleet_collector.ingest.files.inventory import Inventory
from fleet_collector.ingest.files.records import FileRecord
from fleet_collector.ingest.files.telemetry import Telemetry
from fleet_collector.ingest.files.timeline import SPAN, START, HostStretch
from fleet_core.ranges import Ranges


class Gap(NamedTuple):
    """Time to bill in which a device has no row."""

    device: int
    labels: int  # of the row before it
    host_devices: int
    start_ms: int
    end_ms: int


@dataclass
class Stretch:
    """A window of one host's rows, with the time that they leave out."""

    host: str
    inventory: Inventory
    records: list[FileRecord]
    gaps: list[Gap]
    silences: Ranges  # of the whole host, which are not billed

    def by_size(self) -> Iterator[tuple[int, list[FileRecord]]]:
        """Yield the rows, with the number of devices that the host had when they were taken."""
        for start, end, size in self.inventory.sizes:
            yield size, _starting_in(self.records, start, end)


def stretches(
    telemetry: Telemetry, host: str, inventory: Inventory, size: int
) -> Iterator[Stretch]:
    """Yield a host's stretches in order of time."""
    last_labels = {number: first.labels for number, first in telemetry.hosts[host].first.items()}
    # Devices are read one after another, so their first and last rows never quite line up.
    ragged = telemetry.interval_ms * (1 - telemetry.jitter)
    for window in telemetry.windows(host, size):
        up = Ranges.union(map(SPAN, window.context), telemetry.options.bill_gaps * 1000)
        by_device: dict[int, list[FileRecord]] = defaultdict(list)
        for record in window.context:
            by_device[record.device].append(record)
        gaps = []
        edges = {edge for run in up for edge in run}
        for device, tenure in inventory.tenures.items():
            rows = by_device[device]
            spans = Ranges.union(map(SPAN, rows))
            own = _starting_in(rows, window.start_ms, window.end_ms)
            missing = Ranges(
                (start, end)
                for start, end in up.clip(*tenure).minus(spans)
                if end - start >= ragged or not edges & {start, end}
            )
            for size_then, start, end in _by_size(missing, window, inventory):
                before = bisect_left(rows, start, key=START)
                labels = rows[before - 1].labels if before else last_labels[device]
                gaps.append(Gap(device, labels, size_then, start, end))
            last_labels[device] = own[-1].labels if own else last_labels[device]
        holes = Ranges((earlier[1], later[0]) for earlier, later in pairwise(up))
        silences = holes.clip(window.start_ms, window.end_ms)
        yield Stretch(host, inventory, window.records, gaps, silences)


def _starting_in(records: list[FileRecord], start: int, end: int) -> list[FileRecord]:
    return records[bisect_left(records, start, key=START) : bisect_left(records, end, key=START)]


def _by_size(
    times: Ranges, window: HostStretch, inventory: Inventory
) -> Iterator[tuple[int, int, int]]:
    inside = times.clip(window.start_ms, window.end_ms)
    for start, end, size in inventory.sizes if inside else ():
        for low, high in inside.clip(start, end):
            yield size, low, high

"""Preparing a host's rows for the ledger, outside any transaction."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from fleet_collector.ingest.files import ranges
from fleet_collector.ingest.files.inventory import Inventory
from fleet_collector.ingest.files.ranges import Ranges
from fleet_collector.ingest.files.records import Record
from fleet_collector.ingest.files.sums import Entry, add_up
from fleet_collector.ingest.files.telemetry import Telemetry
from fleet_collector.ingest.files.timeline import SPAN, START, Window


class Gap(NamedTuple):
    """Time to bill in which a device has no row."""

    device: int
    labels: int  # of the row before it
    host_devices: int
    start_ms: int
    end_ms: int


@dataclass
class Batch:
    """A window of one host, ready to be claimed and booked."""

    host: str
    inventory: Inventory
    records: list[Record]
    covered: dict[int, Ranges]  # by device
    entries: list[Entry]  # what to book if the ledger has none of that time
    gaps: list[Gap]
    silences: Ranges  # of the whole host, which are not billed


def batches(telemetry: Telemetry, host: str, inventory: Inventory, size: int) -> Iterator[Batch]:
    """Yield a host's batches in order of time."""
    last_labels = {number: first.labels for number, first in telemetry.hosts[host].first.items()}
    # Devices are read one after another, so their first and last rows never quite line up.
    ragged = telemetry.interval_ms * (1 - telemetry.jitter)
    for window in telemetry.windows(host, size):
        up = ranges.union(map(SPAN, window.context), telemetry.options.bill_gaps * 1000)
        by_device: dict[int, list[Record]] = defaultdict(list)
        for record in window.context:
            by_device[record.device].append(record)
        covered, gaps = {}, []
        edges = {edge for run in up for edge in run}
        for device, tenure in inventory.tenures.items():
            rows = by_device[device]
            spans = ranges.union(map(SPAN, rows))
            if own := _starting_in(rows, window.start_ms, window.end_ms):
                covered[device] = ranges.clip(spans, own[0].start_ms, own[-1].end_ms)
            missing = [
                (start, end)
                for start, end in ranges.minus(ranges.clip(up, *tenure), spans)
                if end - start >= ragged or not edges & {start, end}
            ]
            for size_then, start, end in _by_size(missing, window, inventory):
                before = bisect_left(rows, start, key=START)
                labels = rows[before - 1].labels if before else last_labels[device]
                gaps.append(Gap(device, labels, size_then, start, end))
            last_labels[device] = own[-1].labels if own else last_labels[device]
        holes = [(earlier[1], later[0]) for earlier, later in pairwise(up)]
        silences = ranges.clip(holes, window.start_ms, window.end_ms)
        entries = entries_of(window.records, inventory)
        yield Batch(host, inventory, window.records, covered, entries, gaps, silences)


def entries_of(records: list[Record], inventory: Inventory) -> list[Entry]:
    """Return the sums of rows that are in order of time."""
    return [
        entry
        for start, end, size in inventory.sizes
        for entry in add_up(_starting_in(records, start, end), size)
    ]


def _starting_in(records: list[Record], start: int, end: int) -> list[Record]:
    return records[bisect_left(records, start, key=START) : bisect_left(records, end, key=START)]


def _by_size(times: Ranges, window: Window, inventory: Inventory) -> Iterator[tuple[int, int, int]]:
    inside = ranges.clip(times, window.start_ms, window.end_ms)
    for start, end, size in inventory.sizes if inside else ():
        for low, high in ranges.clip(inside, start, end):
            yield size, low, high

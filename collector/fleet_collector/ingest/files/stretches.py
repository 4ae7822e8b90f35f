"""Preparing a host's rows for the ledger, outside any transaction."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fleet_collector.ingest.files.inventory import Inventory
from fleet_collector.ingest.files.telemetry import Telemetry
from fleet_collector.ingest.files.timeline import HostStretch, covered
from fleet_core.ranges import Ranges
from fleet_cost.columns import Ints, groups, integers
from fleet_cost.fact_columns import FactColumns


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
    facts: FactColumns  # as in a HostStretch
    gaps: list[Gap]
    silences: Ranges  # of the whole host, which are not billed

    def host_devices(self) -> Ints:
        """Return for each fact the number of devices that the host had when it was taken."""
        starts, _, sizes = zip(*self.inventory.sizes, strict=True)
        return integers(sizes)[np.searchsorted(starts[1:], self.facts.start_ms, "right")]


def stretches(
    telemetry: Telemetry, host: str, inventory: Inventory, size: int
) -> Iterator[Stretch]:
    """Yield a host's stretches in order of time."""
    last_labels = {number: first.labels for number, first in telemetry.hosts[host].first.items()}
    # Devices are read one after another, so their first and last rows never quite line up.
    ragged = telemetry.interval_ms * (1 - telemetry.jitter)
    for window in telemetry.windows(host, size):
        context, facts = window.context, window.facts
        up = covered(context.start_ms, context.end_ms, telemetry.options.bill_gaps * 1000)
        spans, gaps = context.time_by_device(), []
        edges = {edge for run in up for edge in run}
        for device, tenure in inventory.tenures.items():
            missing = Ranges(
                (start, end)
                for start, end in up.clip(*tenure).minus(spans.get(device, Ranges()))
                if end - start >= ragged or not edges & {start, end}
            )
            if sized := list(_by_size(missing, window, inventory)):
                own = context.device == device
                before = context.start_ms[own].searchsorted([start for _, start, _ in sized])
                labels = np.append(last_labels[device], context.series[own])[before].tolist()
                gaps += [Gap(device, n, *each) for n, each in zip(labels, sized, strict=True)]
        lasts = len(facts) - 1 - groups(facts.device[::-1])[0]
        last_labels.update(
            zip(facts.device[lasts].tolist(), facts.series[lasts].tolist(), strict=True)
        )
        holes = Ranges((earlier[1], later[0]) for earlier, later in pairwise(up))
        yield Stretch(host, inventory, facts, gaps, holes.clip(window.start_ms, window.end_ms))


def _by_size(
    times: Ranges, window: HostStretch, inventory: Inventory
) -> Iterator[tuple[int, int, int]]:
    inside = times.clip(window.start_ms, window.end_ms)
    for start, end, size in inventory.sizes if inside else ():
        for low, high in inside.clip(start, end):
            yield size, low, high

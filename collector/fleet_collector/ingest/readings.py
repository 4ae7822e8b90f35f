"""What the rules are shown: samples as they are booked, and facts from any other source."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fleet_core.messages import Device, Sample, Workload
from fleet_core.topics import Origin
from fleet_cost.facts import Fact
from fleet_cost.tariffs import Tariff
from fleet_cost.usage import Account, Series, Usage


class Slice(NamedTuple):
    """One workload's part of one kind of accelerator on a host.

    Device time that nobody owns has no `workload`; an engine on a host without devices has no
    `devices`. `usage` holds only what was new to the ledger, with prefill and decode counted once.
    """

    series: Series
    tariff: Tariff  # with the resolved labels, the hourly rate and the power model
    usage: Usage
    workload: Workload | None = None
    devices: Sequence[Device] = ()
    facts: Mapping[str, Fact] = {}  # by the device's name, where there is no sample


class HostUsage(NamedTuple):
    """What one host did between two times, in seconds."""

    start: float
    end: float
    slices: list[Slice]


class Reading(NamedTuple):
    """A sample that was just committed. It is never a duplicate, but may be replayed backlog."""

    origin: Origin
    place: Account  # the host's site, rack, host and team, after hosts.csv
    sample: Sample
    slices: list[Slice]


def wall_watts(sample: Sample) -> float | None:
    """Return the sum of a host's own meters, if each has a reading. 0 W is no reading."""
    feeds = [meter.watts or 0.0 for meter in sample.meters if meter.scope == "host"]
    return sum(feeds) if feeds and all(feeds) else None

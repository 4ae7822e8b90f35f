"""What intake hands to those who watch samples as they are booked."""

from typing import NamedTuple

from fleet_core.messages import Device, Sample, Workload
from fleet_core.topics import Origin
from fleet_cost.tariffs import Tariff
from fleet_cost.usage import Account, Series, Usage


class Slice(NamedTuple):
    """One workload's part of one kind of accelerator in a sample.

    Device time that nobody owns has no `workload`; an engine on a host without devices has no
    `devices`. `usage` holds only what was new to the ledger, with prefill and decode counted once.
    """

    series: Series
    tariff: Tariff  # with the resolved labels, the hourly rate and the power model
    usage: Usage
    workload: Workload | None
    devices: list[Device]


class Reading(NamedTuple):
    """A sample that was just committed. It is never a duplicate, but may be replayed backlog."""

    origin: Origin
    place: Account  # the host's site, rack, host and team, after hosts.csv
    sample: Sample
    slices: list[Slice]

"""What a simulated fleet consists of."""

import math
import zlib
from dataclasses import dataclass
from typing import Literal

from fleet_core.topics import Origin
from fleet_core.units import DAY, HOUR, WEEK
from fleetctl.simulator.hardware import Chip, SimulatedJob

Fault = Literal["hang", "lost_gpu", "xid", "silent_host", "latency"]
Kind = Literal["low_utilization", "rack_power", "cheaper_accelerator", "unused_capacity"] | Fault

_BUSIEST_HOUR = 14
_WEEKEND_TRAFFIC = 0.85
# A spot host is taken away for one in so many stretches of time.
_SPOT_STRETCH, _SPOT_ODDS = 3 * HOUR, 8


@dataclass(frozen=True)
class SimulatedSite:
    """A place, whose traffic follows its own clock."""

    name: str
    utc_offset_hours: int


@dataclass(frozen=True)
class Burst:
    """A load that comes at the same time each week."""

    start: float  # seconds into the week
    seconds: float
    load: float

    def part_of(self, start: float, end: float) -> float:
        """Return the part of a range of Unix times that it fills."""

        def so_far(time: float) -> float:
            weeks, rest = divmod(time - self.start, WEEK)
            return weeks * self.seconds + min(rest, self.seconds)

        return (so_far(end) - so_far(start)) / (end - start)


@dataclass(frozen=True)
class Deployment:
    """A workload, with its load (a fraction of capacity) at night and at a weekday's peak."""

    name: str
    team: str
    site: SimulatedSite
    job: SimulatedJob
    low: float = 0.3
    high: float = 0.85
    power_cap_watts: float | None = None
    bursts: tuple[Burst, ...] = ()
    spot: bool = False  # its hosts come and go

    def mean_load(self, start: float, end: float) -> float:
        """Return the load over a range of Unix times, with its bursts, before noise."""
        load = self.load((start + end) / 2)
        for burst in self.bursts:
            load += (burst.load - load) * burst.part_of(start, end)
        return load

    def load(self, time: float) -> float:
        """Return the daily and weekly cycle's load at a Unix time."""
        if self.job.training:
            return self.high
        day, second = divmod(time + self.site.utc_offset_hours * HOUR, DAY)
        wave = (1 + math.cos((second - _BUSIEST_HOUR * HOUR) / DAY * math.tau)) / 2
        if day % 7 in (2, 3):  # Unix time began on a Thursday
            wave *= _WEEKEND_TRAFFIC
        return self.low + (self.high - self.low) * wave


@dataclass(frozen=True)
class SimulatedHost:
    """A machine, all of whose devices run one deployment."""

    origin: Origin
    deployment: Deployment
    device_ids: tuple[str, ...]
    metered: bool
    salt: int  # where its noise starts

    def is_away(self, time: float) -> bool:
        """Tell whether its provider has taken it back."""
        if not self.deployment.spot:
            return False
        return zlib.crc32(f"{self.salt} {time // _SPOT_STRETCH}".encode()) % _SPOT_ODDS == 0


@dataclass(frozen=True)
class Commitment:
    """Devices that are paid for from a Unix time on."""

    chip: Chip
    count: int
    site: SimulatedSite
    since: float


@dataclass(frozen=True)
class SimulatedRack:
    """Hosts on one power feed. Rented TPU hosts have no rack name and no budget."""

    name: str
    hosts: tuple[SimulatedHost, ...]
    budget_watts: int | None
    has_pdu: bool


@dataclass(frozen=True)
class PlantedCase:
    """Something for the rules to find, or to leave alone.

    `subject` is a rack for `rack_power`, a host for `lost_gpu`, `xid` and `silent_host`, a
    commitment for `unused_capacity`, and otherwise a workload.

    A fault holds for the Unix times [since, until); the others always do.
    """

    kind: Kind
    subject: str
    description: str
    since: float | None = None
    until: float | None = None


@dataclass(frozen=True)
class SimulatedFleet:
    """The hardware, and the answers that its samples do not give away."""

    seed: int
    racks: tuple[SimulatedRack, ...]
    planted: tuple[PlantedCase, ...]
    look_alikes: tuple[PlantedCase, ...]
    commitments: tuple[Commitment, ...] = ()
    holders: bool = False  # some of its devices are held by pods and Slurm jobs

    @property
    def hosts(self) -> list[SimulatedHost]:
        """Every host."""
        return [host for rack in self.racks for host in rack.hosts]

    @property
    def devices(self) -> int:
        """How many accelerators there are."""
        return sum(len(host.device_ids) for host in self.hosts)

"""Hosts, workloads and racks, as rules see them. The collector keeps them up to date."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from fleet_core.labels import Labels
from fleet_core.messages import Device, Sample
from fleet_core.messages import Workload as Counters
from fleet_core.units import DAY, HOUR, HOURS_PER_MONTH
from fleet_cost.facts import Fact
from fleet_cost.usage import Account
from fleet_rules.windows import Latencies, Totals, Window, WindowTotals

Source = Literal["pdu", "bmc", "modelled"]
Departure = Literal["lost", "stopped", "timeout"]

NO_TOTALS = Totals()
# A PDU feed that has given no reading for this long is taken to have been removed.
FEED_MEMORY = HOUR


def present(**labels: str) -> dict[str, str]:
    """Return the labels that have a value."""
    return {name: value for name, value in labels.items() if value}


def shared(labels: Iterable[Mapping[str, str]]) -> dict[str, str]:
    """Return the labels that all of some subjects have."""
    each = [set(one.items()) for one in labels]
    return dict(sorted(set.intersection(*each))) if each else {}


def monthly(hourly: float | None) -> float | None:
    """Return an hourly rate over a month."""
    return None if hourly is None else hourly * HOURS_PER_MONTH


class Identity(NamedTuple):
    """What tells one part of a host from another."""

    site: str
    team: str
    workload: str
    accelerator: str
    model: str
    role: str
    namespace: str = ""


@dataclass(slots=True, eq=False)
class Host:
    """A machine with an agent. Its power figures are those of its last live sample."""

    key: str
    site: str = ""
    rack: str = ""
    team: str = ""
    own_labels: Labels = ()
    interval: float = 10.0
    heard: float = 0.0  # by the collector's clock
    overdue: float = 0.0  # when it counts as absent, unless it is heard again
    quiet: bool = False  # it has been found absent, and has sent no live sample since
    departure: Departure = "timeout"
    departed: float = 0.0  # when its last will or its farewell came
    drained: bool = False
    certificate_ends: float | None = None
    most_devices: int = 0
    hourly: float | None = None
    watts: float | None = None
    metered: bool = False  # `watts` is its BMC's
    overhead_watts: float | None = None  # BMC less devices, when both were last known
    peak_watts: float = 0.0
    device_watts: float = 0.0
    device_count: int = 0
    limit_watts: float | None = None  # of one device
    throttled: float | None = None  # the part of device time spent held back by power
    thermal: float | None = None  # and by heat
    parts: dict[tuple[str, ...], "Part"] = field(default_factory=dict)
    feeds: set[tuple[str, str]] = field(default_factory=set)  # the PDUs it reads, by rack and id
    sample: Sample | None = None  # only while it is being judged
    # For telling live samples from backlog.
    epoch: str = ""
    seq: int = 0
    end: float = 0.0
    elapsed: float = 0.0
    lag: float = 0.0
    steady: int = 0
    skew: float = 0.0

    @property
    def owner(self) -> str:
        """The host's team, else that of a workload on it."""
        teams = (part.identity.team for part in self.parts.values())
        return self.team or next(filter(None, teams), "")

    @property
    def further(self) -> dict[str, str]:
        """Its own labels, and the further ones that all of its parts have."""
        return shared(part.further for part in self.parts.values()) | dict(self.own_labels)

    @property
    def labels(self) -> Mapping[str, str]:
        """Where it is and whose it is."""
        return self.further | present(
            site=self.site, rack=self.rack, host=self.key, team=self.owner
        )

    @property
    def patience(self) -> float:
        """Seconds after which the next sample is overdue."""
        return 1.5 * self.interval + 10


@dataclass(slots=True, eq=False)
class Part:
    """One workload's share of one host."""

    key: str
    identity: Identity
    host: Host
    workload: "TrackedWorkload"
    seen: float = 0.0
    account: Account | None = None  # in its last sample
    further: dict[str, str] = field(default_factory=dict)  # its purpose, plan and the user's labels
    load: float = 0.0  # devices' worth of work, in the last sample
    size: float = 0.0  # devices held
    hourly: float | None = None  # per device
    # These hold only while it is being judged: a sample's readings, or else facts by device.
    facts: Mapping[str, Fact] = field(default_factory=dict)
    devices: Sequence[Device] = ()
    counters: Counters | None = None
    elapsed: float = 0.0

    @property
    def labels(self) -> Mapping[str, str]:
        """Where it is and whose it is."""
        named = self.identity._asdict() | {"role": "", "host": self.host.key}
        return self.further | present(**named, rack=self.host.rack)


@dataclass(slots=True, eq=False)
class TrackedWorkload:
    """A deployment's devices of one type, or those of one host that nobody holds."""

    key: str
    own_labels: dict[str, str]
    parts: set[Part] = field(default_factory=set)
    totals: Sequence[float] = NO_TOTALS  # since the collector started
    latencies: Latencies = field(default_factory=dict)
    windows: dict[float, Window] = field(default_factory=dict)
    last: float = 0.0  # the end of its newest sample
    load: float = 0.0
    peak: float = 0.0  # since it was last judged
    judged: float = 0.0
    # What its history in the store does not hold yet.
    saved: Sequence[float] = NO_TOTALS
    saved_at: float = 0.0
    unsaved_peak: float = 0.0

    @property
    def name(self) -> str:
        """What people call it."""
        return self.own_labels.get("workload") or f"unassigned on {self.own_labels.get('host')}"

    @property
    def labels(self) -> Mapping[str, str]:
        """Whose it is, with its host and its rack if it has only one."""
        hosts, racks = {p.host.key for p in self.parts}, {p.host.rack for p in self.parts}
        host, rack = (each.pop() if len(each) == 1 else "" for each in (hosts, racks))
        further = shared(part.further for part in self.parts)
        return further | self.own_labels | present(host=host, rack=rack)

    @property
    def blind(self) -> bool:
        """Whether one of its hosts has stopped reporting."""
        return any(part.host.quiet for part in self.parts)

    @property
    def hourly(self) -> float | None:
        """What its priced devices cost."""
        rates = [part.hourly * part.size for part in self.parts if part.hourly is not None]
        return sum(rates) if rates else None

    def over(self, length: float) -> WindowTotals | None:
        """Return its last `length` seconds, or None while too much of them is missing."""
        return self.windows[length].span(self.last, self.totals)

    def refill(self, length: float, steps: Sequence[Sequence[float]]) -> None:
        """Rebuild a window from steps, oldest first: each a start, an end, a peak and Totals."""
        marks, totals = [], list(self.totals)
        # Working back from the running totals gives what they were at the start of each step.
        for start, _, peak, *amounts in reversed(steps):
            totals = list(map(operator.sub, totals, amounts))
            marks.append((start, totals, peak))
        window = self.windows[length] = Window(length)
        for start, before, peak in reversed(marks):
            window.mark(start, before, self.latencies.copy())
            window.reach(peak)
        if self.totals is self.saved and not any(self.totals):
            self.last = self.judged = self.saved_at = steps[-1][1]


class Feed(NamedTuple):
    """A PDU's last reading."""

    watts: float
    expires: float


@dataclass(slots=True)
class Tally:
    """What a rack's history in the store does not hold yet."""

    readings: int = 0
    watts: float = 0.0  # summed over the readings
    peak_watts: float = 0.0
    device_s: float = 0.0  # for which throttling is known
    throttled_s: float = 0.0
    thermal_s: float = 0.0


class RackMinute(NamedTuple):
    """A rack over the minute, or the longer time, that ends at `time`."""

    time: float
    watts: float  # the mean of the readings
    peak_watts: float
    source: Source
    complete: bool
    device_s: float
    throttled_s: float
    thermal_s: float
    hosts: int
    silent_hosts: int
    host_watts: float  # the highest that any one of its hosts has drawn


@dataclass(slots=True, eq=False)
class Rack:
    """Hosts behind one power budget."""

    key: str
    site: str
    name: str
    budget: float | None
    neighbours: Mapping[str, "Rack"]  # the racks of its site, itself included
    hosts: set[Host] = field(default_factory=set)
    feeds: dict[str, Feed] = field(default_factory=dict)
    host_watts: float = 0.0  # with each silent host at its last draw
    silent: set[Host] = field(default_factory=set)  # or no longer giving any wattage
    unknown: set[Host] = field(default_factory=set)  # never gave a wattage
    modelled: set[Host] = field(default_factory=set)
    watts: float | None = None
    source: Source = "modelled"
    blind: bool = False  # part of `watts` is out of date, so it may be too low
    peaks: tuple[float, float] = (0.0, 0.0)  # yesterday's and today's
    day: int = 0
    tally: Tally = field(default_factory=Tally)
    saved_at: float = 0.0

    @property
    def labels(self) -> Mapping[str, str]:
        """Where it is. Its owner is the team that draws the most."""
        draws: dict[str, float] = {}
        for host in self.hosts:
            draws[host.owner] = draws.get(host.owner, 0) + (host.watts or 0)
        team = max(sorted(filter(None, draws)), key=draws.__getitem__, default="")
        further = shared(host.further for host in self.hosts)
        return further | present(site=self.site, rack=self.name, team=team)

    @property
    def complete(self) -> bool:
        """Whether `watts` is current and counts every host."""
        return not self.blind and (self.source == "pdu" or not self.unknown)

    def measure(self, now: float) -> None:
        """Work out the draw from the best source that is current."""
        feeds = self.feeds
        current = [feed.watts for feed in feeds.values() if feed.expires > now] if feeds else ()
        if len(current) < len(feeds):
            feeds = self.feeds = {n: f for n, f in feeds.items() if f.expires + FEED_MEMORY > now}
        if feeds and len(current) == len(feeds):
            self.watts, self.source, self.blind = sum(current), "pdu", False
        else:
            self.watts = self.host_watts if len(self.unknown) < len(self.hosts) else None
            self.source = "modelled" if self.modelled else "bmc"
            self.blind = bool(feeds or self.silent)
        if (watts := self.watts) is not None:
            tally = self.tally
            tally.readings += 1
            tally.watts += watts
            if watts > tally.peak_watts:
                tally.peak_watts = watts
                self.reach(watts, now)

    def close_minute(self, now: float) -> RackMinute | None:
        """Return what it has tallied, if anything, and start a new tally."""
        tally = self.tally
        if not tally.readings:
            return None
        self.tally, self.saved_at = Tally(), now
        return RackMinute(
            now,
            tally.watts / tally.readings,
            tally.peak_watts,
            self.source,
            self.complete,
            tally.device_s,
            tally.throttled_s,
            tally.thermal_s,
            len(self.hosts),
            len(self.silent),
            max([host.peak_watts for host in self.hosts], default=0.0),
        )

    def reach(self, watts: float, time: float) -> None:
        """Count a draw towards the peak of the last day or two."""
        if (day := int(time // DAY)) != self.day:
            self.peaks, self.day = (self.peaks[1] if day == self.day + 1 else 0.0, 0.0), day
        if watts > self.peaks[1]:
            self.peaks = (self.peaks[0], watts)

"""Which hosts, workloads and racks exist, and how they belong together."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Self

from fleet_cost.usage import Account
from fleet_rules.subjects import Feed, Host, Identity, Part, Rack, TrackedWorkload, present
from fleet_rules.windows import Window

Budgets = Callable[[str, str], float | None]

# A workload that a reporting host has not named for this long has left it.
_ABSENCE = 300.0
_MAX_FEEDS = 64  # for one host
_SEPARATOR = "\x1f"


class WorkloadKey(NamedTuple):
    """What tells one workload from another. Devices that nobody holds are told apart by host."""

    site: str
    team: str
    workload: str
    accelerator: str
    host: str
    namespace: str = ""

    @classmethod
    def of(cls, account: Account) -> Self:
        """Return the key of the workload that an account belongs to."""
        host = "" if account.workload else account.host
        place = (account.site, account.team, account.workload, account.accelerator)
        return cls(*place, host, account.value("namespace"))

    @classmethod
    def parse(cls, key: str) -> Self:
        """Return the parts of a `TrackedWorkload.key`."""
        return cls(*key.split(_SEPARATOR, len(cls._fields) - 1))

    @property
    def text(self) -> str:
        """The `TrackedWorkload.key` that has these parts."""
        return _key(self)


def _key(parts: tuple[str, ...]) -> str:
    """The last part is a namespace. Stored alerts and history have keys without an empty one."""
    return _SEPARATOR.join(parts if parts[-1] else parts[:-1])


class Fleet:
    """The subjects of rules. It notes what was touched and what has gone, for the engine."""

    def __init__(self, budgets: Budgets) -> None:
        self.hosts: dict[str, Host] = {}
        self.workloads: dict[str, TrackedWorkload] = {}
        self.racks: dict[str, Rack] = {}
        self.touched_workloads: dict[TrackedWorkload, None] = {}
        self.touched_racks: dict[Rack, None] = {}
        self.gone: list[tuple[str, str]] = []  # scope and key
        self.unsaved: set[str] = set()  # hosts that were added, changed or removed
        self.drained: set[str] = set()  # hosts that their scheduler has taken out of service
        self.lengths: tuple[float, ...] = ()  # of the windows that rules read
        self._budgets = budgets
        self._sites: dict[str, dict[str, Rack]] = {}
        self._spellings: dict[tuple[str, str], tuple[str, str]] = {}
        self._homes: dict[Host, Rack] = {}

    def set_budgets(self, budgets: Budgets) -> None:
        """Give every rack its budget from a new table."""
        self._budgets = budgets
        for rack in self.racks.values():
            rack.budget = budgets(rack.site, rack.name)

    def set_windows(self, lengths: Iterable[float]) -> None:
        """Keep windows of these lengths. New ones start empty."""
        self.lengths = tuple(sorted(set(lengths)))
        for workload in self.workloads.values():
            self._open_windows(workload)

    def place(self, name: str, site: str, rack: str, team: str) -> Host:
        """Return a host, after adding it or moving it as needed."""
        host = self.hosts.get(name)
        if host and host.rack == rack and host.site == site and host.team == team:
            return host
        host = self.hosts[name] = host or Host(name)
        if (host.site, host.rack) != (site, rack):
            self._leave_rack(host)
            if rack:
                self._homes[host] = self.rack(site, rack)
                self._homes[host].hosts.add(host)
                self._homes[host].host_watts += host.watts or 0
                self._classify(host, self._homes[host], current=not host.quiet)
        host.site, host.rack, host.team = site, rack, team
        self.unsaved.add(name)
        return host

    def rack(self, site: str, name: str) -> Rack:
        """Return a rack, after adding it if it is new. Its name may come in any letter case."""
        site, name = self._spellings.setdefault((site.casefold(), name.casefold()), (site, name))
        key = f"{site}{_SEPARATOR}{name}"
        if (rack := self.racks.get(key)) is None:
            neighbours = self._sites.setdefault(site, {})
            rack = Rack(key, site, name, self._budgets(site, name), neighbours)
            self.racks[key] = neighbours[name] = rack
        return rack

    def draw(self, host: Host, watts: float | None, *, metered: bool) -> Rack | None:
        """Take a host's draw, and return its rack. Without a figure, the last one stands."""
        rack, before, was_metered = self._homes.get(host), host.watts, host.metered
        if watts is not None:
            host.watts, host.metered = watts, metered
            if watts > host.peak_watts:
                host.peak_watts = watts
        if rack:
            rack.host_watts += (host.watts or 0) - (before or 0)
            if watts is None or before is None or metered != was_metered or host in rack.silent:
                self._classify(host, rack, current=watts is not None)
            self.touched_racks[rack] = None
        return rack

    def meter(self, host: Host, name: str, feed: str, reading: Feed | None, now: float) -> None:
        """Take a host's reading of one feed of a rack. Without one, the last runs out by itself."""
        rack = self.rack(host.site, name)
        if (name, feed) not in host.feeds:
            if len(host.feeds) >= _MAX_FEEDS:
                return
            host.feeds.add((name, feed))
            self.unsaved.add(host.key)
        rack.feeds[feed] = reading or rack.feeds.get(feed) or Feed(0.0, now)
        self.touched_racks[rack] = None

    def forget_feeds(self, host: Host) -> None:
        """Stop waiting for the PDUs that a host used to read."""
        for name, feed in host.feeds:
            if (host.site.casefold(), name.casefold()) in self._spellings:
                rack = self.rack(host.site, name)
                rack.feeds.pop(feed, None)
                self._drop_if_empty(rack)
        host.feeds.clear()

    def lose_sight(self, host: Host) -> None:
        """Note that a host's figures are out of date."""
        host.quiet = True
        self.unsaved.add(host.key)
        if rack := self._homes.get(host):
            self._classify(host, rack, current=False)
            rack.blind = rack.blind or rack.source != "pdu"

    def drain(self, host: Host, drained: bool) -> None:
        """Note whether a host is drained or cordoned."""
        if drained != host.drained:
            host.drained = drained
            (self.drained.add if drained else self.drained.discard)(host.key)
            self.unsaved.add(host.key)

    def add_part(self, host: Host, identity: Identity, start: float) -> Part:
        """Put a workload on a host, from a time."""
        site, team, name, accelerator, model, _, namespace = identity
        on = "" if name else host.key
        key = WorkloadKey(site, team, name, accelerator, on, namespace).text
        workload = self.workload(key, start)
        labels = present(site=site, team=team, workload=name, accelerator=accelerator, host=on)
        workload.own_labels = present(model=model) | workload.own_labels | labels
        part = Part(_key((host.key, *identity)), identity, host, workload, start)
        host.parts[identity] = part
        workload.parts.add(part)
        self.unsaved.add(host.key)
        return part

    def workload(self, key: str, start: float) -> TrackedWorkload:
        """Return a workload, after adding it if it is new."""
        if (workload := self.workloads.get(key)) is None:
            workload = TrackedWorkload(key, {}, last=start, judged=start, saved_at=start)
            self.workloads[key] = workload
            self._open_windows(workload)
        return workload

    def book(self, part: Part, totals: Sequence[float], load: float, end: float) -> None:
        """Add the Totals of a part, from a sample that ended at `end`, to its workload."""
        workload = part.workload
        if end < workload.last - totals[0] - _ABSENCE:
            self._rewind(workload, end - totals[0])
        sums = workload.totals = list(map(operator.add, workload.totals, totals))
        # Its hosts report the same seconds side by side, and the clock counts them once.
        fresh = end - workload.last
        if fresh < totals[0]:
            sums[0] -= totals[0] - max(fresh, 0.0)
        if fresh > 0:
            workload.last = end
        workload.load += load - part.load
        part.load, part.seen = load, end
        if workload.load > workload.peak:
            workload.peak = workload.load
        self.touched_workloads[workload] = None

    def drop_absent(self, host: Host, end: float) -> None:
        """Deal with the workloads that a host's sample, which ended at `end`, did not name."""
        for part in [part for part in host.parts.values() if part.seen != end]:
            part.workload.load -= part.load
            part.load = part.size = 0.0
            if abs(end - part.seen) >= _ABSENCE:
                self._remove_part(part)

    def retire(self, name: str) -> None:
        """Forget a host, and whatever only it was part of."""
        if host := self.hosts.pop(name, None):
            for part in list(host.parts.values()):
                self._remove_part(part)
            self.drain(host, False)
            self.forget_feeds(host)
            self._leave_rack(host)
            self.gone += [("host", name), ("absent/host", name)]
            self.unsaved.add(name)

    def prune(self, now: float) -> None:
        """Forget workloads that have been gone for longer than any window, and racks left empty."""
        horizon = now - max(self.lengths, default=0)
        for workload in [w for w in self.workloads.values() if not w.parts and w.last < horizon]:
            del self.workloads[workload.key]
        for rack in [rack for rack in self.racks.values() if not rack.hosts]:
            rack.measure(now)
            self._drop_if_empty(rack)

    def _open_windows(self, workload: TrackedWorkload) -> None:
        kept = workload.windows
        workload.windows = {length: kept.get(length) or Window(length) for length in self.lengths}
        for length, window in workload.windows.items():
            if length not in kept:
                window.mark(workload.last, workload.totals, workload.latencies.copy())

    def _rewind(self, workload: TrackedWorkload, start: float) -> None:
        """Start the windows over, because the clock has stepped back."""
        workload.last = workload.judged = workload.saved_at = start
        workload.windows = {}
        self._open_windows(workload)

    def _remove_part(self, part: Part) -> None:
        workload = part.workload
        del part.host.parts[part.identity]
        workload.parts.remove(part)
        workload.load -= part.load
        self.unsaved.add(part.host.key)
        self.gone.append(("part", part.key))
        if not workload.parts:
            self.gone.append(("workload", workload.key))
            self.touched_workloads.pop(workload, None)

    def _leave_rack(self, host: Host) -> None:
        if rack := self._homes.pop(host, None):
            for members in (rack.hosts, rack.silent, rack.unknown, rack.modelled):
                members.discard(host)
            rack.host_watts = sum(each.watts or 0 for each in rack.hosts)
            self._drop_if_empty(rack)

    def _drop_if_empty(self, rack: Rack) -> None:
        if not rack.hosts and not rack.feeds:
            del self.racks[rack.key], self._sites[rack.site][rack.name]
            del self._spellings[rack.site.casefold(), rack.name.casefold()]
            self.touched_racks.pop(rack, None)
            self.gone += [("rack", rack.key), ("absent/rack", rack.key)]

    @staticmethod
    def _classify(host: Host, rack: Rack, *, current: bool) -> None:
        known = host.watts is not None
        for members, belongs in (
            (rack.unknown, not known),
            (rack.silent, known and not current),
            (rack.modelled, known and not host.metered),
        ):
            (members.add if belongs else members.discard)(host)

"""Finding the hosts that two collectors bill for the same time."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from fleet_collector.ledger import periods
from fleet_collector.sites.messages import HeldHost, Omission
from fleet_core.ranges import Ranges

_MOST_OMISSIONS = 16


class Doubled(NamedTuple):
    """A host's time that an earlier collector bills too."""

    host: str
    collector: str
    spans: Ranges


class Billed:
    """The hosts of the collectors that are counted so far."""

    def __init__(self) -> None:
        self._held: dict[tuple[str, ...], list[tuple[str, HeldHost]]] = defaultdict(list)

    def add(self, collector: str, hosts: Iterable[HeldHost]) -> None:
        """Count a collector's hosts."""
        for host in hosts:
            for key in _keys(host):
                self._held[key].append((collector, host))

    def doubled(self, hosts: Iterable[HeldHost]) -> Iterator[Doubled]:
        """Yield what is counted already of another collector's hosts."""
        for host in hosts:
            alike = {id(h): (name, h) for key in _keys(host) for name, h in self._held.get(key, ())}
            for collector, other in alike.values():
                # With no site to go by, other cards mean another machine.
                if not host.site and host.card and other.card and host.card != other.card:
                    continue
                own = Ranges.union(host.spans)
                if both := own.minus(own.minus(Ranges.union(other.spans))):
                    yield Doubled(host.host, collector, both)


def _keys(host: HeldHost) -> list[tuple[str, ...]]:
    return [(host.site.casefold(), host.host.casefold()), *([(host.card,)] if host.card else ())]


def omissions(doubled: Iterable[Doubled]) -> list[Omission]:
    """Return what a collector must leave out, in whole quarter hours."""
    hosts: dict[tuple[int, int], set[str]] = defaultdict(set)
    for each in doubled:
        for since, until in each.spans:
            hosts[periods.floor(since), periods.ceiling(until)].add(each.host)
    if len(hosts) > _MOST_OMISSIONS:  # each is one more reading of the ledger
        starts, ends = zip(*hosts, strict=True)
        hosts = {(min(starts), max(ends)): set().union(*hosts.values())}
    return [Omission(sorted(names), *span) for span, names in sorted(hosts.items())]

"""Which of the ledger's hosts each line of a bill pays for."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from math import fsum

from fleet_core.text import some
from fleet_cost.catalogue import Catalogue
from fleet_cost.chip_names import chip_and_variant
from fleet_cost.invoices.lines import BillLine, Metered
from fleet_cost.names import HostNames

UNUSED_COMMITMENTS = "unused commitments"


def resource_key(resource: str) -> str:
    """Return the end of an id, which is the same in 'arn:...:instance/i-0a1' and in 'i-0A1'."""
    return resource.rstrip("/").rpartition("/")[2].casefold()


@dataclass
class Match:
    """Some lines and what the ledger has for them. Either side may be empty.

    One host can have several resources in turn, and one resource, such as a TPU slice, many hosts.
    """

    name: str  # empty for lines that name nothing
    by: str = ""  # resource_id, tag, name, accelerator or commitment
    lines: list[BillLine] = field(default_factory=list)
    metered: dict[str, Metered] = field(default_factory=dict)

    @property
    def cost(self) -> float:
        """The ledger's."""
        return fsum(each.cost for each in self.metered.values())

    @property
    def metered_hours(self) -> float:
        """The ledger's device-hours."""
        return fsum(hours for each in self.metered.values() for hours in each.hours)

    @property
    def usage(self) -> list[BillLine]:
        """The lines that charge for time."""
        return [line for line in self.lines if line.kind in ("usage", "unused_commitment")]

    def timed(self) -> list[tuple[BillLine, float]]:
        """Return the lines that count time, each with its device-hours.

        Where the accelerators have lines of their own, the machine's lines repeat their time.
        """
        lines = [line for line in self.lines if line.kind == "usage" and line.hours]
        if own := [(line, line.hours) for line in lines if line.per == "device"]:
            return own
        host_hours = fsum(sum(each.hours) / each.devices for each in self.metered.values())
        devices = self.metered_hours / host_hours if host_hours else 0
        return [(line, line.hours * devices) for line in lines]

    @property
    def billed_hours(self) -> float | None:
        """The bill's device-hours, if they can be told."""
        hours = fsum(hours for _, hours in self.timed())
        return hours if hours > 0 else None


class ChipFinder:
    """Finds the accelerator that a line's words name, as a chip or as an instance type."""

    def __init__(self, catalogue: Catalogue) -> None:
        self._words = {chip_and_variant(chip.name)[0]: chip.name for chip in catalogue}
        self._words |= {
            offer.instance.casefold(): chip.name
            for chip in catalogue
            for offer in chip.offers
            if offer.instance
        }
        self.find = cache(self._find)

    def is_instance(self, name: str) -> bool:
        """Tell whether a name is an instance type or a chip, and no more."""
        return name.casefold() in self._words

    def _find(self, text: str) -> str:
        """Return the chip's name without its variant, such as h100, or nothing."""
        text = re.sub(r"tpu[ -]", "tpu", text.casefold())
        words = (*re.findall(r"[\w.-]+", text), *re.findall(r"[a-z0-9]+", text))
        found = (chip_and_variant(self._words[word])[0] for word in words if word in self._words)
        return next(found, "")


def match(
    lines: Iterable[BillLine],
    metered: Mapping[str, Metered],
    resource_ids: Mapping[str, Collection[str]],
    catalogue: Catalogue,
) -> list[Match]:
    """Return matches that hold every line and everything metered, each once.

    `resource_ids` has the hosts of each id, as users and agents wrote them.
    """
    hosts = {name: each for name, each in metered.items() if each.payer.host}
    finder, chips = _HostFinder(hosts, resource_ids), ChipFinder(catalogue)
    machines: dict[tuple[str, str, tuple[str, ...]], list[BillLine]] = defaultdict(list)
    by_chip: dict[str, list[BillLine]] = defaultdict(list)
    unused = Match(UNUSED_COMMITMENTS, "commitment")
    for line in lines:
        if line.kind == "unused_commitment":
            unused.lines.append(line)
        elif line.resource or line.name or line.tags:
            machines[line.resource, line.name, line.tags].append(line)
        else:
            by_chip[chips.find(line.description) if line.kind == "usage" else ""].append(line)

    # A credit may lack the tag or the name by which its machine's usage was matched.
    found = {key: finder.find(*key) for key in machines}
    known = {key[0]: each for key, each in found.items() if key[0] and each[1]}
    matches: dict[str, Match] = {}
    strangers: dict[str, Match] = {}
    for (resource, name, tags), own in machines.items():
        by, names = found[resource, name, tags]
        by, names = (by, names) if names else known.get(resource, ("", []))
        if not names:
            called = finder.listed(resource or name) or name or resource or tags[0]
            strangers.setdefault(resource or called, Match(called)).lines += own
            continue
        joined = matches.get(names[0]) or Match("", by)
        for host in names:
            if (other := matches.get(host)) is not joined:
                joined.lines += other.lines if other else []
                joined.metered |= other.metered if other else {host: hosts[host]}
                matches |= dict.fromkeys(other.metered if other else [host], joined)
        joined.lines += own
    result = list({id(each): each for each in matches.values()}.values())
    for each in result:
        each.name = some(sorted(each.metered), 2)

    rest = {name: each for name, each in metered.items() if name not in matches}
    for chip, own in by_chip.items():
        alike = {
            name: rest.pop(name)
            for name in hosts.keys() & rest.keys()
            if chip and chips.find(hosts[name].payer.accelerator) == chip and not hosts[name].owned
        }
        result.append(
            Match(chip.upper(), "accelerator" if alike else "", own, dict(sorted(alike.items())))
        )
    sites = {"", *(each.payer.site for found in result for each in found.metered.values())}
    for name, pool in list(rest.items()):
        if not pool.payer.host and not pool.owned and pool.payer.site in sites:
            unused.metered[name] = rest.pop(name)
    result += [unused] if unused.lines or unused.metered else []
    return [*result, *strangers.values(), *(Match(n, metered={n: m}) for n, m in rest.items())]


class _HostFinder:
    def __init__(self, hosts: Collection[str], resource_ids: Mapping[str, Collection[str]]) -> None:
        self._names = HostNames(hosts)
        self._spelt: dict[str, list[str]] = defaultdict(list)
        for host in hosts:
            self._spelt[host.casefold()].append(host)
        self._ids: dict[str, list[tuple[str, str]]] = defaultdict(list)
        for resource, names in resource_ids.items():
            self._ids[resource_key(resource)] += [(resource.casefold(), name) for name in names]

    def find(self, resource: str, name: str, tags: tuple[str, ...]) -> tuple[str, list[str]]:
        """Return how a line was matched, and to which hosts."""
        for by, names in (
            ("resource_id", self._with_id(resource or name)),
            *(("tag", [tag]) for tag in tags),
            *(("name", [each]) for each in (name, resource_key(name), resource_key(resource))),
        ):
            folded = {found for each in names for found in self._names.matching(each)[:1]}
            if folded:
                return by, sorted(host for each in folded for host in self._spelt[each])
        return "", []

    def listed(self, resource: str) -> str:
        """Return the host that has an id, whether or not it was monitored."""
        return min(self._with_id(resource), default="")

    def _with_id(self, resource: str) -> list[str]:
        whole = resource.casefold()
        return [
            host
            for stated, host in self._ids.get(resource_key(resource), ())
            if whole.endswith(stated) or stated.endswith(whole)
        ]


def settle_hours(matches: Iterable[Match], month_hours: float) -> bool:
    """Decide whose hours a bill counts where it does not say. Return True for devices'.

    They are machines', unless one has more than the month has, or their sum is plainly the
    ledger's device-hours.
    """
    unsure: list[BillLine] = []
    stated = device_hours = host_hours = 0.0
    too_many = False
    for each in matches:
        lines = [line for line in each.lines if line.kind == "usage" and not line.per]
        if each.metered and (hours := fsum(line.hours for line in lines)):
            unsure += lines
            stated, device_hours = stated + hours, device_hours + each.metered_hours
            host_hours += fsum(sum(one.hours) / one.devices for one in each.metered.values())
            too_many |= hours > 1.01 * month_hours * len(each.metered)
    devices = device_hours > host_hours and (too_many or abs(stated - device_hours) < stated / 5)
    for line in unsure:
        line.per = "device" if devices else "host"
    return devices

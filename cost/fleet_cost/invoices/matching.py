"""Which of the ledger's hosts each line of a bill pays for."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from math import fsum

from fleet_core.errors import InputError
from fleet_core.text import some
from fleet_cost.catalogue import Catalogue
from fleet_cost.chip_names import chip_and_variant
from fleet_cost.invoices.lines import BillLine, Metered
from fleet_cost.names import HostNames

UNUSED_COMMITMENTS = "unused commitments"

_LONGEST_MONTH_HOURS = 745  # with the hour that summer time gives back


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
    def devices(self) -> float:
        """How many its hosts have on average, or 0 without any."""
        hosts = [(sum(e.hours), e.devices) for e in self.metered.values() if e.payer.host]
        host_hours = fsum(hours / devices for hours, devices in hosts)
        return fsum(hours for hours, _ in hosts) / host_hours if host_hours else 0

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
        devices = self.devices
        return [(line, line.hours * devices) for line in lines]

    @property
    def billed_hours(self) -> float | None:
        """The bill's device-hours, if they can be told."""
        hours = fsum(hours for _, hours in self.timed())
        return hours if hours > 0 else None

    @property
    def plan(self) -> str:
        """The plan that most of the money was billed under, if the bill says."""
        costs: Counter[str] = Counter()
        for line in self.usage:
            costs[line.plan] += round(line.amount * 100)
        return max(costs, key=costs.__getitem__, default="")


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
    sites: Collection[str] = (),
) -> list[Match]:
    """Return matches that hold every line and everything metered, each once.

    `resource_ids` has the hosts of each id, as users and agents wrote them. With `sites`, which
    are casefolded, what lies elsewhere is matched only by a line that names it.
    """
    hosts = {name: each for name, each in metered.items() if each.payer.host}
    near = {n: e for n, e in metered.items() if not sites or e.payer.site.casefold() in sites}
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
    if sites:  # they settle a short name that hosts of several domains share
        local = _HostFinder(hosts.keys() & near.keys(), {})
        found = {key: each if each[1] else local.find(*key) for key, each in found.items()}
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
            for name in sorted(hosts.keys() & near.keys() & rest.keys())
            if chip and chips.find(hosts[name].payer.accelerator) == chip and not hosts[name].owned
        }
        for each in _by_variant(Match(chip.upper(), "accelerator" if alike else "", own, alike)):
            _refuse_several_providers(each)
            # A contract's invoice counts the hours that were bought, used or not.
            for name in () if unused.lines else _commitments(rest, [each], chips):
                each.metered[name] = rest.pop(name)
            result.append(each)
    drawn = _commitments(rest, result, None if unused.lines else chips)
    unused.metered = {name: rest.pop(name) for name in drawn}
    result += [unused] if unused.lines or unused.metered else []
    return [*result, *strangers.values(), *(Match(n, metered={n: m}) for n, m in rest.items())]


def _by_variant(whole: Match) -> list[Match]:
    """Divide a chip's lines among its variants, if each line names one and each has a line."""
    parts = {host.payer.accelerator: Match("", whole.by) for host in whole.metered.values()}
    if len(parts) < 2:
        return [whole]
    for line in whole.lines:
        text = line.description.casefold().replace(" ", "")
        said = {name: sum(word in text for word in name.casefold().split("-")) for name in parts}
        best, *tied = (name for name in parts if said[name] == max(said.values()))
        if tied:
            return [whole]
        parts[best].lines.append(line)
    for name, host in whole.metered.items():
        parts[host.payer.accelerator].metered[name] = host
        parts[host.payer.accelerator].name = host.payer.accelerator
    return list(parts.values()) if all(part.lines for part in parts.values()) else [whole]


def _refuse_several_providers(found: Match) -> None:
    if len(providers := sorted({each.provider for each in found.metered.values()} - {""})) > 1:
        raise InputError(
            f"the bill's {found.name} lines name no machine, and such hosts run at "
            f"{some(providers)}; say which sites the bill is for with --site"
        )


def _commitments(
    metered: Mapping[str, Metered], matches: Iterable[Match], chips: ChipFinder | None
) -> list[str]:
    """Return the unused commitments at some matches' sites; with `chips`, of their chips only."""
    payers = [each.payer for found in matches for each in found.metered.values()]
    sites = {"", *(payer.site for payer in payers)}
    kinds = {chips.find(payer.accelerator) for payer in payers} if chips else set()
    return [
        name
        for name, pool in metered.items()
        if not (pool.payer.host or pool.owned) and pool.payer.site in sites
        if not chips or chips.find(pool.payer.accelerator) in kinds
    ]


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


def settle_hours(matches: Iterable[Match]) -> bool:
    """Decide whose hours a bill counts where it does not say. Return True for devices'.

    They are machines', unless one has more than any month has, or their sum is plainly the
    ledger's device-hours. Some providers bill 730 hours even for February.
    """
    unsure: list[BillLine] = []
    stated = device_hours = host_hours = 0.0
    too_many = False
    for each in matches:
        lines = [line for line in each.lines if line.kind == "usage" and not line.per]
        if each.devices and (hours := fsum(line.hours for line in lines)):
            unsure += lines
            stated, device_hours = stated + hours, device_hours + each.metered_hours
            host_hours += each.metered_hours / each.devices
            pools = fsum(sum(one.hours) for one in each.metered.values() if not one.payer.host)
            machines = sum(bool(one.payer.host) for one in each.metered.values())
            too_many |= hours > 1.01 * (_LONGEST_MONTH_HOURS * machines + pools / each.devices)
    devices = device_hours > host_hours and (too_many or abs(stated - device_hours) < stated / 5)
    for line in unsure:
        line.per = "device" if devices else "host"
    return devices

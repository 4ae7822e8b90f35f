"""What was measured (a Series and its Usage) and what it cost (an Account and its Amounts)."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from fleet_core.labels import Labels as Labels
from fleet_cost.quantities import Quantities, RowT, add_all
from fleet_cost.quantities import add as add
from fleet_cost.quantities import merge as merge
from fleet_cost.quantities import subtract as subtract

# The `output` of prepaid capacity that no device drew on, in a period in which devices reported.
UNUSED = "unused"
# What an uncached input token counts as, in output tokens, in a workload's load.
INPUT_WEIGHT = 0.25


class Series(NamedTuple):
    """Who used some device time, as the agent or the imported file said it."""

    host: str
    site: str = ""
    rack: str = ""
    team: str = ""  # the host's
    accelerator: str = ""  # the driver's name; empty for an engine that holds no device
    host_devices: int = 1  # what a host-hour price is divided by
    workload: str = ""
    workload_team: str = ""
    model: str = ""
    purpose: str = ""
    role: str = ""
    precision: str = ""
    unit: str = ""
    imported: bool = False
    simulated: bool = False
    labels: Labels = ()  # the host's, which hosts.csv overrides
    workload_labels: Labels = ()  # the workload's own, which nothing overrides
    # In a day that the first release merged: this time did not fit in that many prepaid devices.
    beyond: int = 0


class Account(NamedTuple):
    """Who pays, after the user's tables and the catalogue had their say. Empty is unassigned."""

    site: str = ""
    rack: str = ""
    host: str = ""
    team: str = ""
    workload: str = ""
    model: str = ""
    accelerator: str = ""  # the catalogue's name, else the driver's
    purpose: str = ""
    precision: str = ""
    unit: str = ""
    plan: str = ""  # on-demand, spot, committed, owned, list or unpriced
    output: str = ""  # what its deployment counted, such as "requests+tokens"; or UNUSED
    simulated: bool = False
    labels: Labels = ()

    def value(self, dimension: str) -> str:
        """Return the account's value of a built-in dimension or of a label."""
        if dimension in _BUILT_IN:
            return getattr(self, dimension)  # type: ignore[no-any-return]
        return dict(self.labels).get(dimension, "") if self.labels else ""

    def having(self, pairs: Iterable[tuple[str, str]]) -> "Account":
        """Return the account with other values of some built-in dimensions or labels."""
        values = dict(pairs)
        fields: dict[str, Any] = {key: values[key] for key in values if key in self._fields}
        labels = dict(self.labels) | {key: values[key] for key in values if key not in fields}
        return self._replace(**fields, labels=tuple(sorted(p for p in labels.items() if p[1])))

    @property
    def held(self) -> bool:
        """Whether anyone held the devices. A host's team owns them, which is not holding them."""
        return bool(self.workload or self.model)

    def series(self, host_devices: int = 1) -> Series:
        """Return a series that would be booked to this account, for looking up its tariff."""
        place = self.host, self.site, self.rack, self.team, self.accelerator, host_devices
        return Series(*place, self.workload, self.team, self.model, workload_labels=self.labels)

    def pooled(self) -> "Account":
        """Return the account that this one is part of when racks and hosts are not told apart."""
        return Account(self.site, "", "", *self[3:])


_BUILT_IN = frozenset(Account._fields)


class Usage(Quantities):
    """Measured quantities. All add up, except the last, of which the greatest counts.

    A quantity that can be unknown has a `_s` partner: the seconds for which it was known. While
    that is zero the quantity is unknown, not zero. Device seconds are weighted by share.
    """

    __slots__ = ()
    busy_s: float = 0.0
    idle_s: float = 0.0
    unobserved_s: float = 0.0
    measured_j: float = 0.0
    measured_s: float = 0.0
    unmetered_busy_s: float = 0.0  # observed without energy, so left to a power model
    unmetered_idle_s: float = 0.0
    host_j: float = 0.0  # the devices' part of their host's wall energy
    host_s: float = 0.0
    throttled_s: float = 0.0
    memory_fraction_s: float = 0.0  # fraction in use, times seconds
    memory_s: float = 0.0
    input_tokens: int = 0
    input_s: float = 0.0
    cached_tokens: int = 0
    cached_s: float = 0.0
    output_tokens: int = 0
    output_s: float = 0.0
    requests: int = 0
    requests_s: float = 0.0
    units: int = 0
    units_s: float = 0.0
    peak_memory_fraction: float = 0.0

    @property
    def billed_s(self) -> float:
        """Device-seconds, whatever is known about them."""
        return self.busy_s + self.idle_s + self.unobserved_s


class Charges(Quantities):
    """What the cost function makes of a Usage. All add up."""

    __slots__ = ()
    busy_cost: float = 0.0
    idle_cost: float = 0.0
    unobserved_cost: float = 0.0
    prepaid_cost: float = 0.0  # the part that is owed whether or not the devices are used
    list_cost: float = 0.0  # at list prices; what was paid, where there is none
    unpriced_s: float = 0.0
    list_priced_s: float = 0.0
    modelled_j: float = 0.0
    modelled_s: float = 0.0
    facility_j: float = 0.0  # where the site has a PUE
    carbon_g: float = 0.0
    carbon_s: float = 0.0
    metered_output_tokens: float = 0.0  # made in time whose energy is known

    @property
    def cost(self) -> float:
        """What was spent."""
        return self.busy_cost + self.idle_cost + self.unobserved_cost


class Amounts(Charges, Usage):
    """A Usage with its Charges."""

    __slots__ = ()


AMOUNT_FIELDS = Amounts._fields
NOTHING = Amounts()
NO_USAGE = Usage()
# The part of a Usage that engines count; the fields before it describe devices.
WORK = slice(Usage._fields.index("input_tokens"), -1)
SPECKS = [1e-9 if field.endswith("_cost") else 1e-5 for field in AMOUNT_FIELDS]
COUNTED = [isinstance(value, int) for value in NO_USAGE[:-1]]


def pool(entries: Iterable[tuple[Account, Amounts]]) -> dict[Account, Amounts]:
    """Return totals without racks and hosts."""
    return merge((account.pooled(), amounts) for account, amounts in entries)


def usage_of(amounts: Amounts) -> Usage:
    """Return the measured half of some Amounts."""
    return Usage._make(amounts[len(Charges._fields) :])


def total(parts: Iterable[Amounts]) -> Amounts:
    """Return the sum of any number of Amounts."""
    return add_all([*parts] or [NOTHING])


def tidy(amounts: RowT) -> RowT:
    """Return a Usage or Amounts without the specks that floating-point subtraction leaves."""
    specks = SPECKS[-len(amounts) :]
    return amounts._make([v if v > speck else 0 for v, speck in zip(amounts, specks, strict=True)])


def changes_anything(change: Amounts) -> bool:
    """Tell whether signed amounts have more money or hours than subtraction leaves behind."""
    return abs(change.cost) > 1e-7 or abs(change.billed_s) > 1e-4


def portion(usage: Usage, begin: float, end: float) -> Usage:
    """Return the part of a Usage between two fractions of it.

    Counts stay whole, and those of adjoining parts add up to the original exactly.
    """
    size = end - begin
    parts = [
        round(value * end) - round(value * begin) if whole else value * size
        for value, whole in zip(usage, COUNTED, strict=False)
    ]
    return Usage._make((*parts, usage[-1]))


def divided(usage: Usage, weights: Collection[float]) -> Iterator[Usage]:
    """Yield a portion of a Usage for each weight. They add up to it."""
    whole, done = sum(weights), 0.0
    for weight in weights:
        begin, done = done, done + weight
        yield portion(usage, begin / whole, done / whole)

"""Everything that turns quantities into money.

The ledger stores the Terms that each period was priced under, so a field may be added here,
with a default, but never renamed or removed. Times are Unix seconds and ranges are half-open.
An empty `accelerator`, `site` or `host` matches any. Accelerators have their catalogue names.
"""

from collections import Counter
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from fleet_core.labels import Labels
from fleet_cost.chip_names import chip_and_variant, covers, look_up

Plan = Literal["on-demand", "spot", "committed", "owned"]
PREPAID = ("committed", "owned")  # the plans that are owed whether or not the devices are used


class Dated(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A row of a table that holds for a range of time."""

    since: int = 0
    until: int | None = None

    def holds(self, time: float) -> bool:
        """Tell whether the row is in effect."""
        return self.since <= time and (self.until is None or time < self.until)


class Scoped(Dated, frozen=True, kw_only=True):
    """A dated row that selects devices."""

    accelerator: str = ""
    site: str = ""
    host: str = ""
    source: str = ""  # such as 'prices.csv line 3'
    # Every calendar month costs the same. The row's hourly rate is then that of 730 hours.
    calendar: bool = False


class Price(Scoped, frozen=True, kw_only=True):
    """A rate. With an `overhead` name it is added to the price, and may be negative."""

    amount: float
    per: Literal["device-hour", "host-hour", "percent"] = "device-hour"  # percent: overheads only
    plan: Plan = "on-demand"
    overhead: str = ""


class Capacity(Scoped, frozen=True, kw_only=True):
    """Devices that are paid for whether or not they report."""

    count: int
    plan: Literal["committed", "owned"]
    hourly: float  # per device: the committed rate, or the purchase price over the life
    hosting_hourly: float = 0.0  # per device
    team: str = ""  # who pays for the part that nobody used
    labels: Labels = ()  # of that part
    exclusive: bool = False  # only devices with that team and those labels draw on it

    @property
    def rate(self) -> float:
        """What a device costs an hour, with hosting."""
        return self.hourly + self.hosting_hourly

    @property
    def rank(self) -> tuple[bool, ...]:
        """Pools are drawn on in this order: an owner's own, then the most specific."""
        return not self.exclusive, not self.host, not self.site


class Placement(Dated, frozen=True, kw_only=True):
    """Labels that override a host's own. An empty one overrides nothing."""

    host: str
    site: str = ""
    rack: str = ""
    team: str = ""
    labels: Labels = ()


class Derivation(Dated, frozen=True, kw_only=True):
    """A row of the mapping table: where one dimension has a value, a label or the team gets one."""

    if_label: str
    if_value: str  # '*' is any other value, and 'unassigned' none
    set_label: str
    set_value: str


class Site(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A site's supplier and power."""

    provider: str = ""
    pue: float | None = None
    price_per_kwh: float | None = None
    carbon_g_per_kwh: float | None = None


class PowerModel(Struct, frozen=True):
    """The draw of a chip that reports none: a straight line in utilization."""

    idle_watts: float
    busy_watts: float


class Terms(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The user's tables and the part of the catalogue that pricing needs."""

    currency: str = "USD"
    prices: tuple[Price, ...] = ()
    capacity: tuple[Capacity, ...] = ()
    placements: tuple[Placement, ...] = ()
    mappings: tuple[Derivation, ...] = ()
    sites: dict[str, Site] = {}  # the key '' holds for sites that are not listed
    names: dict[str, str] = {}  # the catalogue's or a table's, for `accelerator`
    families: tuple[str, ...] = ()  # rows' names, such as H100, that select their variants
    # Per device-hour in `currency`, by accelerator and provider; the provider '' is the median.
    list_prices: dict[str, dict[str, float]] = {}
    power_models: dict[str, PowerModel] = {}
    # What the user's catalogue changes of those three, as text. An upgrade leaves it as it is.
    overrides: tuple[str, ...] = ()

    def dated(self) -> tuple[Dated, ...]:
        """Return every row that has dates."""
        return (*self.prices, *self.capacity, *self.placements, *self.mappings)

    def accelerator(self, name: str) -> str:
        """Return the name that the catalogue or the tables have for a reported one."""
        return look_up(self.names, name) or name

    def families_of(self, accelerator: str) -> list[str]:
        """Return the families that an accelerator is a variant of, the narrowest first."""
        found = [family for family in self.families if covers(family, accelerator)]
        return sorted(found, key=lambda family: -len(chip_and_variant(family)[1]))

    def site(self, name: str) -> Site:
        """Return a site's row, in any letter case, else the one for sites that are not listed."""
        alike = (row for key, row in self.sites.items() if key.casefold() == name.casefold())
        return self.sites.get(name) or next(alike, None) or self.sites.get("") or Site()

    def agrees_with(self, other: "Terms", start: int, end: int) -> bool:
        """Tell whether what the user set that bears on a range is the same in other Terms."""
        # The hosts table is long, and few of its rows change.
        same = set(self.placements).intersection(other.placements)
        mine, theirs = (
            replace(each, placements=tuple(row for row in each.placements if row not in same))
            for each in (self, other)
        )
        return mine._during(start, end) == theirs._during(start, end)

    def _during(self, start: int, end: int) -> object:

        def effective(row: Dated) -> Dated:
            row = replace(row, until=None) if row.until and row.until >= end else row
            return replace(row, source="") if isinstance(row, Scoped) else row

        rows = self.dated()
        bearing = Counter(effective(r) for r in rows if r.since < end and (r.until or end) > start)
        # Of two labels that derive the same one, the first in the table wins.
        order = [
            *dict.fromkeys(
                (r.set_label, r.if_label) for r in self.mappings if effective(r) in bearing
            )
        ]
        return self.currency, self.sites, self.overrides, bearing, order

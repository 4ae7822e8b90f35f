"""What one collector asks another, and what it gets. Every amount adds up across collectors.

Keys may be added within a version. One whose absence would change a figure needs a new version.
"""

from itertools import pairwise
from typing import Annotated, Literal

from msgspec import Meta, Struct

from fleet_rules.alerts import Alert

VERSION = 1
OUTLINE_PATH = "/api/v1/ledger"
SUMS_PATH = "/api/v1/sums"

MAX_RANGES = 4000  # in one request
_LAST_TIME = 15 * 10**10  # after any range that --until takes, and before the calendar's end

Time = Annotated[int, Meta(ge=0, le=_LAST_TIME)]
Moment = Annotated[float, Meta(ge=0, le=_LAST_TIME)]
Amount = Annotated[float, Meta(ge=-1e24, le=1e24)]
Span = tuple[Time, Time]
Names = tuple[str, ...]
Kind = Literal["sums", "spend", "adjustments", "latency", "currency", "notes", "findings"]


class Versioned(Struct):
    """What every version of a reply has."""

    version: int


class MonthClosed(Struct, frozen=True):
    """A closed month."""

    month: str
    tz: str
    since: Time
    until: Time
    closed_at: Moment


class HeldHost(Struct, array_like=True):
    """The time for which a ledger bills a host."""

    host: str
    site: str
    card: str  # the least UUID of its devices, if they have any
    spans: list[Span]


class Outline(Versioned):
    """What a ledger holds."""

    id: str  # empty for a token that is limited to teams
    teams: Names | None  # that the token is limited to
    currency: Annotated[str, Meta(pattern="^[A-Z]{3}$")] | None  # None if it bills nothing
    dimensions: list[str]
    extent: tuple[Moment, Moment] | None
    merged_days: list[Time]
    may_be_simulated: bool
    closed: list[MonthClosed]
    hosts: list[HeldHost]
    capacity: list[str]  # a digest of each row of capacity.csv
    tariffed: list[str]  # the sites that have a price for electricity


class Reads(Struct):
    """One kind of reading, for each of some ranges."""

    kind: Kind
    ranges: list[Span]
    by: Names = ()


class Omission(Struct):
    """Hosts to leave out for a time, because another collector bills them."""

    hosts: list[str]
    since: Time
    until: Time


class SumsRow(Struct, array_like=True):
    """The sums of the accounts that have some values of the dimensions asked for."""

    key: Names
    simulated: bool
    amounts: list[Amount]


class SumsTable(Struct):
    """Rows of amounts. A field that is not listed is zero in every row."""

    fields: list[str] = []
    rows: list[SumsRow] = []


class Correction(Struct):
    """What one cause changed in a closed month. The amounts are signed."""

    closed: MonthClosed
    kind: str
    cause: str
    sums: SumsTable


class Buckets(Struct, array_like=True):
    """A latency histogram. The last count is of what lies above the last bound."""

    bounds: tuple[Annotated[float, Meta(ge=0, le=1e12)], ...]
    counts: tuple[Annotated[float, Meta(ge=0, le=1e24)], ...]

    def __post_init__(self) -> None:
        if len(self.counts) != len(self.bounds) + 1 or any(
            a >= b for a, b in pairwise(self.bounds)
        ):
            raise ValueError("a histogram's counts do not fit its bounds")


class LatencyRow(Struct, array_like=True):
    """Time to first token and inter-token latency."""

    key: Names
    ttft: list[Buckets]
    itl: list[Buckets]


class Reading(Struct, omit_defaults=True):
    """The answer for one range. Which keys it has depends on its kind."""

    sums: SumsTable | None = None
    corrections: list[Correction] = []
    latency: list[LatencyRow] = []
    currency: str | None = None  # None if the range has several
    notes: list[str] = []
    findings: list[Alert] = []


class Readings(Versioned):
    """The answers, in the order asked, from one state of the ledger."""

    readings: list[Reading]

"""What a report holds. `reporting` assembles one."""

from typing import Any, Literal

from msgspec import Struct

from fleet_collector.analysis.figures import Figures
from fleet_collector.analysis.forecast import Forecast


class Coverage(Struct):
    """What the totals rest on."""

    unobserved_device_hours: float
    unpriced_device_hours: float
    list_priced_device_hours: float
    unpriced_accelerators: list[str]
    list_priced_accelerators: list[str]


class ClosedMonth(Struct):
    """A closed month that the range covers, or a part of."""

    month: str
    tz: str
    closed_at: str


class AdjustmentRow(Struct):
    """What one cause changed in a closed month."""

    month: str | None  # InfluxDB does not know it
    kind: str
    cause: str
    amount: float
    device_hours: float
    rows: list[Figures]  # the `amount` of each of the report's groups


CollectorState = Literal[
    "ok", "duplicate", "overlap", "currency", "timeout", "unreachable", "refused",
    "misconfigured", "too_old", "too_new", "bad_reply", "failed",
]  # fmt: skip


class CollectorPart(Struct):
    """How one collector stands in a report on many sites."""

    name: str
    url: str  # of its app; empty for the collector that made the report
    state: CollectorState
    counted: bool  # some or all of its figures are in the total
    cause: str  # why it is not counted whole, or what else to know of it

    @property
    def lacking(self) -> bool:
        """Whether the total lacks some or all of its figures."""
        return self.state not in ("ok", "duplicate")


class Report(Struct, kw_only=True):
    """The report. Its JSON is a public interface: add keys, and never rename one."""

    since: str
    until: str
    tz: str
    currency: str
    simulated: bool  # some of it is
    simulated_fraction: float | None  # of the observed device-hours; None if that is unknown
    by: list[str]
    filters: dict[str, list[str]]
    input_weight: float
    previous_since: str
    previous_until: str | None = None
    data_since: str | None = None  # the quarter hour of the first sample, in the range or not
    data_until: str | None = None
    total: Figures
    rows: list[Figures]
    coverage: Coverage
    forecast: Forecast | None
    findings: list[dict[str, Any]] = []
    notes: list[str] = []
    closed: list[ClosedMonth] = []
    adjustments: list[AdjustmentRow] = []  # posted in the range; they are not part of any `cost`
    partial: bool = False  # some collector's figures are not in it
    collectors: list[CollectorPart] = []  # of a report on many sites

"""Turning changes to the books into `cost` and `cost_hourly` entries, and latency into points.

Changes wait as sums in the `unsent` table, so an outage of any length takes little room.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable

from fleet_collector.influx import lines
from fleet_collector.influx.label_tags import LabelTags
from fleet_collector.ledger import outbox, periods
from fleet_collector.ledger.latency import recorded_periods
from fleet_collector.ledger.latency_queries import latencies
from fleet_collector.ledger.outbox import Queue
from fleet_collector.ledger.schema import ADJUSTED, PERIOD
from fleet_collector.ledger.store import Ledger
from fleet_collector.settings import InfluxSettings
from fleet_core.labels import Labels
from fleet_core.units import HOUR
from fleet_cost.latency import quantile
from fleet_cost.unit_costs import Breakdown, breakdown, traits
from fleet_cost.usage import AMOUNT_FIELDS, Account, Amounts

TAGS = ("site", "team", "workload", "model", "accelerator")
FIELDS = ("cost", *AMOUNT_FIELDS[:-1], *Breakdown._fields)
MEASUREMENTS = {PERIOD: "cost", HOUR: "cost_hourly", ADJUSTED: "cost_adjustment"}
# An hour or a period is closed once its last samples have had this long to come.
GRACE_SECONDS = 60
ROWS_AT_ONCE = 5000
_PERIODS_AT_ONCE = 96


def seal(ledger: Ledger, settings: InfluxSettings | None = None) -> int:
    """Move some unsent changes into the outbox, under a new revision. Return how many."""
    with ledger.writing():
        closed = periods.floor(ledger.clock() - GRACE_SECONDS, HOUR)
        if not (rows := outbox.take_unsent(ledger, closed, ROWS_AT_ONCE)):
            return 0
        own = LabelTags(ledger, settings or InfluxSettings())
        revision = ledger.get("revision", 0) + 1
        ledger.put("revision", revision)

        # Labels that InfluxDB would hold alike are added up here, or one would overwrite the other.
        sums: dict[tuple[int, int, Labels], Counter[str]] = defaultdict(Counter)
        for seconds, start, account, amounts in rows:
            values = [*((tag, account.value(tag)) for tag in TAGS), *own.of(account, start)]
            tags = tuple((tag, lines.tag_value(value)) for tag, value in values)
            sums[seconds, start, tags].update(fields_of(account, amounts))
        own.save()
        identity = {"ledger": ledger.get("id")}
        points = [
            lines.line(
                MEASUREMENTS[seconds],
                dict(tags) | identity,
                {**fields, "revision": revision},
                start * 10**9 + revision,
            )
            for (seconds, start, tags), fields in sums.items()
            if any(abs(value) > 1e-9 for value in fields.values())
        ]
        # Tells dashboards that hourly entries exist.
        hours = sorted({start for seconds, start, _ in sums if seconds == HOUR})
        points += [lines.line("rollup", {}, {"suffix": "_hourly"}, hour * 10**9) for hour in hours]
        outbox.put_lines(ledger, Queue.COST, points)
    return len(rows)


def fields_of(account: Account, amounts: Amounts) -> dict[str, float]:
    """Return an entry's fields. All are signed amounts, and all are always there."""
    values = (amounts.cost, *amounts[:-1], *breakdown(traits(account), amounts))
    return dict(zip(FIELDS, values, strict=True))


def select_sums(measurement: str, fields: Iterable[str], condition: str, *groups: str) -> str:
    """Return the InfluxQL that adds up entries' fields for each set of tags."""
    sums = ", ".join(f'sum("{field}") AS "{field}"' for field in fields)
    return f"SELECT {sums} FROM {measurement} WHERE {condition} GROUP BY {', '.join(groups)}"


def queue_latency(ledger: Ledger) -> None:
    """Queue the quantiles of each period that has closed since the last call. They are final."""
    with ledger.writing():
        closed = periods.floor(ledger.clock() - GRACE_SECONDS)
        since = ledger.get("latency_exported_to", 0)
        identity = {"ledger": ledger.get("id")}
        for start in recorded_periods(ledger, since, closed, _PERIODS_AT_ONCE):
            points = [
                lines.line(
                    "latency",
                    dict(zip(TAGS, key, strict=True)) | identity,
                    {
                        f"{name}_p{rank}": quantile(histograms, rank / 100)
                        for name, histograms in latency._asdict().items()
                        for rank in (50, 95, 99)
                    },
                    start * 10**9 + 1,
                )
                for key, latency in latencies(ledger, start, start + PERIOD, TAGS).items()
            ]
            outbox.put_lines(ledger, Queue.EVENTS, points)
            ledger.put("latency_exported_to", start + PERIOD)

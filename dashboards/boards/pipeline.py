"""Pipeline health."""

from dashboards import figures as f
from dashboards.figures import COST, COUNT, lately, reading
from dashboards.frame import dashboard
from dashboards.panels import chart, stat, table
from dashboards.queries import Figure, Source, raw

_COLLECTORS = Source('"collector"', (), "1m")
_HOSTS = lately(Source(raw("host"), ("site",), "1m"), "15m")
_EACH = ["ledger"]  # each collector has a ledger id of its own

_REPORTING = reading("Hosts reporting", COUNT, "last", "hosts_reporting")
_SILENT = reading("Hosts silent", COUNT, "last", "hosts_silent")
_LISTED = Figure("At list price", f.FRACTION, 'sum("list_priced_s")', per=f.DEVICE_HOURS.value)


def _rate(title: str, counter: str) -> Figure:
    return Figure(title, "cps", f'non_negative_derivative(last("{counter}"), 1s)')


DASHBOARD = dashboard(
    "fleet-pipeline",
    "Pipeline health",
    "Whether the other dashboards can be trusted: what arrives, what waits and what is lost.",
    [
        stat(COST, f.COVERAGE, "Observed device time over billed device time.", width=6),
        stat(COST, f.UNOBSERVED_SPEND, "What billed time with no reading cost.", width=6),
        stat(COST, _LISTED, "Device time priced from the catalogue, not your prices.", width=6),
        stat(COST, f.UNPRICED_HOURS, "Device time that has no price at all.", width=6),
        table(
            "Collectors",
            "Each collector's last word in the range's last 5 minutes; the counts are lifetime.",
            lately(_COLLECTORS, "5m"),
            _SILENT,
            _REPORTING,
            reading("Samples", COUNT, "last", "samples"),
            reading("Duplicates", COUNT, "last", "duplicates"),
            reading("Refused", COUNT, "last", "refused"),
            reading("Points dropped", COUNT, "last", "points_dropped"),
            reading("Ledger size", "bytes", "last", "ledger_bytes"),
            by=_EACH,
        ),
        chart(
            "Samples",
            "Booked, received twice and refused, by collector. Duplicates are harmless.",
            _COLLECTORS,
            _rate("Booked", "samples"),
            _rate("Duplicates", "duplicates"),
            _rate("Refused", "refused"),
            by=_EACH,
        ),
        chart("Hosts", "Hosts by collector.", _COLLECTORS, _REPORTING, _SILENT, by=_EACH),
        chart(
            "Outbox",
            "Points that waited for InfluxDB, by collector.",
            _COLLECTORS,
            reading("Points", COUNT, "max", "outbox_points"),
            by=_EACH,
        ),
        chart(
            "Outbox age",
            "How long the oldest point had waited, by collector.",
            _COLLECTORS,
            reading("Age", "s", "max", "outbox_age_seconds"),
            by=_EACH,
        ),
        table(
            "Agents",
            "The worst of each host's samples in the range's last 15 minutes.",
            _HOSTS,
            reading("Delay", "s", "max", "lag_seconds"),
            reading("Backlog", COUNT, "max", "backlog"),
            reading("Dropped", COUNT, "max", "dropped"),
            reading("Unreadable sources", COUNT, "max", "problems"),
            by=["host", "site"],
            links={"host": "fleet-host"},
        ),
    ],
)

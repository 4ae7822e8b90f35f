"""Savings opportunities."""

from dashboards.figures import MONEY, lately, reading
from dashboards.frame import dashboard
from dashboards.panels import chart, stat, table
from dashboards.queries import SHARED_VARIABLES, Figure, Source

# The advisor writes a snapshot every hour.
_TOTALS = Source('"saving_total"', (), "1h")
_LATEST = lately(_TOTALS, "75m")
_WORKLOADS = lately(Source('"saving"', SHARED_VARIABLES, "1h"), "75m")


def _monthly(title: str, field: str) -> Figure:
    return reading(title, MONEY, "last", field)


_SAVING = _monthly("Saving a month", "monthly_saving")
_LOW = _monthly("Low estimate", "monthly_saving_low")
_HIGH = _monthly("High estimate", "monthly_saving_high")

DASHBOARD = dashboard(
    "fleet-savings",
    "Savings opportunities",
    "The advisor's verdicts at the end of the range. `fleetctl advise` gives the evidence.",
    [
        stat(_LATEST, _SAVING, "The best option of each workload, counted once."),
        stat(_LATEST, _LOW, "The low end of the monthly saving's range."),
        stat(_LATEST, _HIGH, "The high end of the monthly saving's range."),
        stat(
            _LATEST,
            _monthly("From right-sizing", "right_sizing_saving"),
            "Saved each month by holding fewer devices.",
        ),
        stat(
            _LATEST,
            _monthly("From other chips", "chip_saving"),
            "Saved each month by moving, beyond what right-sizing saves.",
        ),
        stat(
            _LATEST,
            _monthly("Worth a bake-off", "unproven_saving"),
            "A further monthly saving whose evidence is too weak to act on.",
        ),
        table(
            "Verdicts",
            "Click a workload to see what its tokens cost now.",
            _WORKLOADS,
            _SAVING,
            _LOW,
            _HIGH,
            _monthly("Cost a month", "monthly_cost"),
            reading("Verdict", "string", "last", "verdict"),
            reading("Target", "string", "last", "target"),
            reading("Evidence", "string", "last", "evidence"),
            reading("Caveats", "string", "last", "caveats"),
            reading("Migration cost", MONEY, "last", "migration_cost"),
            reading("Payback", "suffix: months", "last", "payback_months"),
            by=["workload", "site", "team", "namespace", "model", "accelerator"],
            links={"workload": "fleet-serving"},
        ),
        chart(
            "Saving on offer",
            "The monthly saving and its range, which fall as advice is taken.",
            _TOTALS,
            _LOW,
            _SAVING,
            _HIGH,
            width=24,
        ),
    ],
    since="7d",
)

"""Cost overview."""

from dashboards import figures as f
from dashboards.figures import COST
from dashboards.frame import dashboard
from dashboards.panels import chart, stat, table

_COLUMNS = (f.SPEND, f.IDLE_SPEND, f.UTILIZATION, f.UNIT_COST)

DASHBOARD = dashboard(
    "fleet-cost",
    "Cost overview",
    "What the fleet costs, who spends it, and how much of it pays for idle time.",
    [
        stat(COST, f.SPEND, "What was billed. A range over 25 hours counts closed hours only."),
        stat(COST, f.IDLE_SPEND, "The part of spend during which devices were seen to be idle."),
        stat(COST, f.UTILIZATION, "Busy device time over observed device time."),
        stat(COST, f.OUTPUT_TOKENS, "Tokens that the serving engines generated."),
        stat(COST, f.UNIT_COST, "Spend on workloads that count tokens, idle time included."),
        stat(
            COST,
            f.UNPRICED_HOURS,
            "Device time that spend leaves out because it has no price.",
            limits=[(0.01, "orange")],
        ),
        stat(COST, f.HELD_IDLE_SPEND, "Idle spend on devices that a workload held.", width=12),
        stat(COST, f.NOT_HELD_SPEND, "Idle spend on devices that were free to give out.", width=12),
        chart("Spend by team", "Spend in each interval.", COST, f.SPEND, by=["team"], bars=True),
        chart(
            "Spend by accelerator",
            "Spend in each interval.",
            COST,
            f.SPEND,
            by=["accelerator"],
            bars=True,
        ),
        chart(
            "Idle spend over time", "Idle spend in each interval.", COST, f.IDLE_SPEND, bars=True
        ),
        chart(
            "Unit cost by accelerator",
            "Cost per million output tokens, over all models; Serving economics splits them.",
            COST,
            f.UNIT_COST,
            by=["accelerator"],
        ),
        table(
            "Idle spend by holder",
            "Who held the idle devices. The workload unassigned is nobody.",
            COST,
            f.IDLE_SPEND,
            by=["team", "workload"],
            links={"workload": "fleet-utilization"},
        ),
        table(
            "Teams",
            "Click a team to see where its idle money goes.",
            COST,
            *_COLUMNS,
            by=["team"],
            links={"team": "fleet-utilization"},
            width=12,
        ),
        table(
            "Accelerators",
            "Click an accelerator to see what it serves.",
            COST,
            *_COLUMNS,
            by=["accelerator"],
            links={"accelerator": "fleet-serving"},
            width=12,
        ),
    ],
    since="7d",
)

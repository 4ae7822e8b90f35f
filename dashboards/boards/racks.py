"""Racks and power."""

from dashboards import figures as f
from dashboards.figures import COST, lately, reading
from dashboards.frame import choice, dashboard
from dashboards.panels import chart, stat, table
from dashboards.queries import Figure, Source, raw, total

_RACKS = Source('"rack"', ("site", "rack"), "1m")
_HOSTS = lately(Source(raw("host"), ("site", "rack"), "1m"), "15m")
_RACK = ["site", "rack"]

_OF_BUDGET = Figure("Peak of budget", f.FRACTION, 'max("peak_watts") / last("budget_watts")')
_PEAK = reading("Peak draw", "watt", "max", "peak_watts")
_BUDGET = reading("Budget", "watt", "last", "budget_watts")
_POWER = Figure("Power-throttled", f.FRACTION, total("throttled_seconds"), total("device_seconds"))
_HEAT = Figure("Heat-throttled", f.FRACTION, total("thermal_seconds"), total("device_seconds"))
_MODELLED = Figure("Modelled share", f.FRACTION, total("modelled_j"), per=f.ENERGY.value)

DASHBOARD = dashboard(
    "fleet-racks",
    "Racks and power",
    "How near each rack is to its power budget, and whether its devices are held back.",
    [
        stat(COST, f.ENERGY, "The devices' own energy, in all racks and none.", width=6),
        stat(COST, _MODELLED, "The part of that energy which no device measured.", width=6),
        stat(
            _RACKS,
            _POWER,
            "Device time held back by a power limit.",
            width=6,
            limits=[(0.05, "orange")],
        ),
        stat(_RACKS, _HEAT, "Device time held back by heat.", width=6, limits=[(0.01, "orange")]),
        table(
            "Racks",
            "Draw is measured by a pdu or by each host's bmc, or else modelled from the devices.",
            _RACKS,
            _OF_BUDGET,
            _PEAK,
            _BUDGET,
            _POWER,
            _HEAT,
            reading("Most hosts silent", f.COUNT, "max", "silent_hosts"),
            by=[*_RACK, "source"],
            links={"rack": "fleet-racks"},
        ),
        chart(
            "Draw against budget",
            "Each interval's peak; the lines are where the shipped rules warn and go critical.",
            _RACKS,
            _OF_BUDGET,
            by=_RACK,
            limits=[(0.8, "orange"), (0.89, "red")],
        ),
        chart(
            "Draw",
            "Each interval's peak, named by where the figure came from.",
            _RACKS,
            _PEAK,
            by=[*_RACK, "source"],
        ),
        chart(
            "Throttled time", "Device time held back by a power limit.", _RACKS, _POWER, by=_RACK
        ),
        table(
            "Metered hosts",
            "Wall power in the range's last 15 minutes, for hosts that have a meter.",
            _HOSTS,
            reading("Wall power", "watt", "mean", "watts"),
            by=["host", "rack"],
            links={"host": "fleet-host"},
            width=12,
        ),
    ],
    variable=choice("rack", '"rack"', ["site"]),
)

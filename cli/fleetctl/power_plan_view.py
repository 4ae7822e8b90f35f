"""Racks' power plans in the terminal."""

from collections.abc import Collection

from fleet_collector.alerting.racks import Racks
from fleet_collector.views.power_plans import METHOD, plan_lines
from fleet_core.text import printable
from fleetctl.terminal import console, plain


def print_plans(found: Racks, names: Collection[str]) -> None:
    """Print the plans of each rack that has them."""
    out, asked = console(), {name.casefold() for name in names}
    racks = [r for r in found.racks if r.plans is not None or r.rack.casefold() in asked]
    if not racks:
        out.print(
            "No rack peaked above the target. `--rack NAME` shows how many hosts one can take."
        )
    for rack in racks:
        title = f"Rack {rack.rack}{f' at {rack.site}' if rack.site else ''}"
        out.print(plain("SIMULATED fleet: " * found.simulated + title, "bold"))
        for line in plan_lines(rack):
            out.print(printable(line), soft_wrap=line.startswith("    "))
        out.print()
    if any(rack.plans for rack in racks):
        out.print(METHOD)

"""A simulated cloud's bill for a simulated fleet, with a difference of each usual kind."""

import io
from collections.abc import Iterator

from fleet_collector.views.spreadsheet import Cell, write_rows
from fleet_core.units import DAY, HOUR, format_time
from fleetctl.simulator.fleet import SimulatedFleet

_COLUMNS = (
    *("BillingPeriodStart", "ChargePeriodStart", "ChargePeriodEnd", "BillingCurrency"),
    *("ChargeCategory", "ChargeDescription", "ResourceName", "ConsumedQuantity", "ConsumedUnit"),
    "BilledCost",
)
_RAISED = 1.06  # the first host's chip costs this much more than the price list says
_STARTING_HOURS = 6  # the last host is billed for these before its agent first reports


def simulated_bill(fleet: SimulatedFleet, since: int, until: int) -> str:
    """Return a FOCUS file for some whole days at the end of a month."""
    period, out = f"{format_time(since)[:7]}-01T00:00:00Z", io.StringIO()
    rows = (
        [period, format_time(start), format_time(end), "USD", *rest]
        for start, end, *rest in _lines(fleet, since, until)
    )
    write_rows(out, _COLUMNS, rows)
    return out.getvalue()


def _lines(
    fleet: SimulatedFleet, since: int, until: int
) -> Iterator[tuple[int, int, str, str, Cell, Cell, Cell, float]]:
    first, last = fleet.hosts[0], fleet.hosts[-1]
    machines = [(host.origin.host, host) for host in fleet.hosts] + [("forgotten-vm", first)]
    for name, host in machines:
        chip = host.deployment.job.chip
        price = chip.price_per_hour * (_RAISED if chip == first.deployment.job.chip else 1)
        spans = [(day, day + DAY) for day in range(since, until, DAY)]
        spans += [(since - _STARTING_HOURS * HOUR, since)] if name == last.origin.host else []
        for start, end in spans:
            hours = (end - start) / HOUR * len(host.device_ids)
            words = f"{chip.name} (simulated)"
            yield start, end, "Usage", words, name, hours, "Device-Hours", round(hours * price, 2)
    yield since, until, "Credit", "Outage (simulated)", first.origin.host, None, None, -250.0

"""Telemetry of small fleets, in rows of several hours."""

from fleet_core.units import format_time
from tests.support.books import HOUR, T0

HEADER = (
    "time,host,device,accelerator,utilization_pct,workload,team,site,"
    "input_tokens,output_tokens,requests\n"
)


def run(workload, devices, hours, *, start=T0, step=12, chip="H100-SXM", busy=90, **more):
    """Return the rows of a workload in some hours after `start`, `step` hours at a time."""
    host, team, site = more.get("host", workload), more.get("team", ""), more.get("site", "ams")
    work = ",".join(map(str, more.get("work", ("", "", ""))))
    return "".join(
        f"{format_time(start + hour * HOUR)},{host},{device},{chip},{busy},{workload},"
        f"{team},{site},{work}\n"
        for hour in hours[::step]
        for device in range(devices)
    )


def book(books, *rows, step=12):
    books.take(HEADER + "".join(rows), interval=step * HOUR)
    return books

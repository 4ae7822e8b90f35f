"""Jobs as sentences and as CSV."""

from collections.abc import Iterator
from typing import TextIO

from msgspec.structs import asdict

from fleet_collector.analysis.jobs import JobFigures, JobList, ListedJob
from fleet_collector.views.spreadsheet import write_rows
from fleet_core.text import UNASSIGNED, count, money, percent, printable, some

_STATES = {
    "running": "still running, or its last sample is on its way",
    "unknown": "its host has reported nothing since",
}
ESTIMATED = "Figures marked ~ are the job's part of its hosts' readings, not of its own devices'."


def write_csv(out: TextIO, found: JobList) -> None:
    """Write a row for each job."""
    figures = JobFigures.__struct_fields__
    names = [*ListedJob.__struct_fields__[len(figures) :], *figures, "currency"]
    rows = (
        asdict(job) | {"hosts": " ".join(job.hosts), "currency": found.currency}
        for job in found.jobs
    )
    write_rows(out, names, (map(row.get, names) for row in rows))


def describe(found: JobList, asked: str) -> str:
    """Return a few lines for each job that was asked for, as for the end of its output."""
    blocks = ["\n".join(map(printable, _lines(job, found.currency))) for job in found.jobs]
    nothing = (
        f"No sample has named job {printable(asked)}. It held no accelerator, ended between two "
        "samples, or its first one is on its way."
    )
    return "\n\n".join(blocks or [nothing]) + "\n"


def _lines(job: ListedJob, currency: str) -> Iterator[str]:
    pod, about = job.scheduler == "kubernetes", "~" * job.estimated
    title = f"Pod {job.namespace}/{job.name}" if pod else f"Job {job.id} ({job.name})"
    owner = f"user {job.user}, " * bool(job.user) + f"team {job.team or UNASSIGNED}"
    yield f"{title}, {owner}{', simulated' * job.simulated}"
    yield f"Time     {job.start} to {job.end}; {job.outcome or _STATES.get(job.state, job.state)}"
    held = f"{count(job.devices)} {job.accelerator}" + f" (MIG {job.slice})" * bool(job.slice)
    yield f"Held     {held} on {some(job.hosts)}: {count(job.device_hours)} device-hours"
    used = [
        f"{about}{percent(job.utilization)} busy" * (job.utilization is not None),
        f"{about}{percent(job.peak_memory_fraction)} of memory at the peak"
        * (job.peak_memory_fraction is not None),
        f"{about}{count(job.energy_kwh)} kWh" * (job.energy_kwh is not None),
        f"{count(job.unobserved_device_hours)} device-hours not observed"
        * (job.unobserved_device_hours > job.device_hours / 100),
    ]
    yield f"Used     {', '.join(filter(None, used))}"
    idle = f", of which {about}{money(job.idle_cost, currency)} idle" * (job.idle_cost is not None)
    yield f"Cost     {'unpriced' if job.cost is None else money(job.cost, currency)}{idle}"
    if job.smaller_request:
        saving = f", and saved {money(job.saving, currency)}" * (job.saving is not None)
        yield f"Smaller  {job.smaller_request} would have held its peaks{saving}"
    if job.estimated and job.utilization is not None:
        yield ESTIMATED

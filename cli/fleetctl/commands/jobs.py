"""`fleetctl jobs`."""

import sys
import time
from typing import Annotated, Literal

import typer

from fleet_collector.analysis.jobs import JobList, JobOrder, ListedJob
from fleet_collector.ledger.job_queries import JobState
from fleet_collector.views import jobs as view
from fleet_collector.web.job_questions import AskJob, AskJobs
from fleet_core.errors import InputError
from fleet_core.text import UNKNOWN, count, money, percent, plural
from fleetctl.options import (
    ConfigOption,
    SinceOption,
    TokenFileOption,
    UntilOption,
    UrlOption,
    WhereOption,
    ZoneOption,
    seconds_of,
)
from fleetctl.remote import Local, Remote, connect
from fleetctl.terminal import console, print_json, table

app = typer.Typer()

_ROWS_SHOWN = 30
_POLL_SECONDS = 2
_OF_A_LIST = ("since", "until", "team", "user", "namespace", "where", "state", "sort", "limit")
Values = Annotated[
    list[str] | None, typer.Option(metavar="NAME", help="Keep only this value. Repeatable.")
]


@app.command()
def jobs(
    context: typer.Context,
    job: Annotated[
        str | None, typer.Argument(metavar="[ID]", help="A job's id, or a pod's [namespace/]name.")
    ] = None,
    since: SinceOption = "7d",
    until: UntilOption = None,
    tz: ZoneOption = "UTC",
    team: Values = None,
    user: Values = None,
    namespace: Values = None,
    where: WhereOption = None,
    state: Annotated[JobState | None, typer.Option(help="Only those in this state.")] = None,
    sort: Annotated[
        JobOrder, typer.Option(help="Highest first; for utilization, lowest first.")
    ] = "cost",
    limit: Annotated[
        int | None, typer.Option(min=0, help=f"0 is all. Default: {_ROWS_SHOWN} in a table.")
    ] = None,
    wait: Annotated[
        str, typer.Option(metavar="DURATION", help="With ID: wait this long for its last sample.")
    ] = "0s",
    config: ConfigOption = None,
    url: UrlOption = None,
    token_file: TokenFileOption = None,
    output: Annotated[
        Literal["table", "json", "csv"], typer.Option("--format", help="How to print the result.")
    ] = "table",
) -> None:
    """List jobs and pods with their use and cost, or sum up one from its start to its end."""
    collector = connect(config, url, token_file)
    for name in _OF_A_LIST if job else ("wait",):
        if (origin := context.get_parameter_source(name)) and origin.name != "DEFAULT":
            raise InputError(f"--{name} {'is for a list, so leave out' if job else 'needs'} the ID")
    if job:
        found = _await(collector, job, wait)
    else:
        named = {"team": team, "user": user, "namespace": namespace}
        filters = [f"{key}={value}" for key, values in named.items() for value in values or ()]
        question = AskJobs(
            since=since,
            until=until,
            tz=tz,
            where=(*filters, *(where or ())),
            state=(state,) if state else (),
            sort=sort,
            limit=_ROWS_SHOWN * (output == "table") if limit is None else limit,
        )
        found = collector.ask(question)
    if output == "json":
        print_json(found)
    elif output == "csv":
        view.write_csv(sys.stdout, found)
    elif job:
        sys.stdout.write(view.describe(found, job))
    else:
        _print_table(found)


def _await(collector: Local | Remote, job: str, wait: str) -> JobList:
    deadline = time.monotonic() + seconds_of("--wait", wait)
    while True:
        found, left = collector.ask(AskJob(job)), deadline - time.monotonic()
        if left <= 0 or not any(each.state == "running" for each in found.jobs):
            return found
        time.sleep(min(left, _POLL_SECONDS))


def _print_table(found: JobList) -> None:
    span = f"from {found.since} to {found.until}"
    if not found.count:
        print(
            f"No job or pod matches {span}. They come from agents that read Kubernetes or Slurm, "
            "and from fleetctl import."
        )
        return

    def cells(job: ListedJob) -> list[str]:
        about = "~" * (job.estimated and job.utilization is not None)
        pod = job.scheduler == "kubernetes" or job.name == job.id
        return [
            job.name if pod else f"{job.id} {job.name}",
            job.user or job.team or job.namespace or UNKNOWN,
            job.outcome or job.state,
            count(job.devices),
            count(job.device_hours),
            about + percent(job.utilization),
            about + percent(job.peak_memory_fraction),
            about + count(job.energy_kwh),
            money(job.cost, found.currency),
            about + money(job.idle_cost, found.currency),
            money(job.saving, found.currency),
        ]

    headers = ["job or pod", "owner", "state", ">held", ">device\nhours?", ">util", ">HBM\npeak?"]
    headers += [">kWh?", ">cost", ">idle", ">could\nsave?"]
    console().print(table(headers, map(cells, found.jobs), "Jobs and pods"))
    total, simulated = found.total, any(job.simulated for job in found.jobs)
    saving = f" Smaller requests could have saved {money(total.saving, found.currency)}."
    lines = [
        f"\n{plural(found.count, 'simulated job' if simulated else 'job')} {span}:",
        f"{count(total.device_hours)} device-hours and {money(total.cost, found.currency)}."
        + saving * bool(total.saving),
        f"The first {len(found.jobs)} are shown; --limit 0 shows all."
        * (len(found.jobs) < found.count),
        view.ESTIMATED * any(job.estimated and job.utilization is not None for job in found.jobs),
    ]
    print(*filter(None, lines), sep="\n")

"""The list of jobs and pods, and the page of one."""

import io
from functools import partial
from typing import Annotated, Any

from msgspec import Meta
from msgspec.structs import asdict

from fleet_collector.alerting.queries import current_alerts
from fleet_collector.analysis.devices_now import hosts_now
from fleet_collector.analysis.jobs import JobHistory, JobList, ListedJob, find_job, job_history
from fleet_collector.analysis.request import Request
from fleet_collector.ledger.store import Ledger
from fleet_collector.settings import CollectorSettings
from fleet_collector.views.charts import KINDS
from fleet_collector.views.jobs import ESTIMATED, describe, write_csv
from fleet_collector.web.job_questions import AskJobs
from fleet_collector.web.pages import heat_map
from fleet_collector.web.pages.frame import DownloadablePage, address, attempt
from fleet_collector.web.pages.holdings import holding
from fleet_collector.web.pages.widgets import Chart, ChartSeries, Listing, ListingColumn, paged
from fleet_collector.web.questions import Document, Names
from fleet_core.errors import InputError
from fleet_core.text import count, money, percent

# Each chart's title and unit, and its figures with their names.
_CHARTS = (
    (
        "Utilization and memory",
        "percent",
        {"utilization": "utilization", "peak_memory_fraction": "peak memory"},
    ),
    ("Power of a device", "watts", {"watts": "mean power"}),
    ("Time throttled by power", "percent", {"throttled": "throttled"}),
)


class JobTablePage(DownloadablePage, kw_only=True):
    """A page with a table of jobs."""

    section = "Explore"

    sort: str = ""
    q: str = ""
    page: Annotated[int, Meta(ge=1)] = 1

    def table(self, found: JobList) -> Listing:
        """Return a page of the jobs."""
        cash = partial(money, currency=found.currency)
        columns = [
            ListingColumn("name", "job", link=lambda r: address("job", id=r["id"], site=r["site"])),
            ListingColumn("cost", "spend", cash),
            ListingColumn("idle_cost", "idle", cash),
            ListingColumn("saving", "could save", cash),
            ListingColumn("utilization", "utilization", percent),
            ListingColumn("id", "id"),
            ListingColumn("team", "team", link=partial(self.page_of, "team")),
            ListingColumn("user", "user"),
            ListingColumn("state", "state"),
            ListingColumn("accelerator", "accelerator"),
            ListingColumn("start", "start, UTC", lambda iso: iso[5:16].replace("T", " ")),
            ListingColumn("devices", "devices", count),
        ]
        rows, total = list(map(asdict, found.jobs)), asdict(found.total)
        return paged(columns, rows, sort=self.sort, q=self.q, page=self.page, total=total)


class AskJobsPage(JobTablePage, kw_only=True):
    """The jobs of a range. With `format`, they are a file."""

    path = "/jobs"
    template = "jobs.html"
    team_limit = "applied"

    since: str = "24h"
    until: str | None = None
    tz: str = "UTC"
    where: Names = ()  # each KEY=VALUE

    def answer(self, settings: CollectorSettings, now: float) -> Document:
        """Return the page or the file."""
        if self.format != "csv":
            return super().answer(settings, now)
        found = self._jobs(settings, now)
        found.jobs = [ListedJob(**row) for row in self.table(found).whole]
        write_csv(out := io.StringIO(), found)
        return Document("text/csv", out.getvalue().encode(), [])

    def main_part(self, values: dict[str, Any]) -> Any:
        """Return the jobs."""
        return values["table"]

    def context(self, settings: CollectorSettings, now: float) -> dict[str, Any]:
        """Return the table."""
        found = attempt(self._jobs, settings, now)
        jobs = found.jobs if isinstance(found, JobList) else []
        return {
            "table": attempt(self.table, found) if isinstance(found, JobList) else found,
            "simulated": any(job.simulated for job in jobs),
            "estimated": any(job.estimated for job in jobs),
        }

    def _jobs(self, settings: CollectorSettings, now: float) -> JobList:
        asked = AskJobs(since=self.since, until=self.until, tz=self.tz, where=self.where)
        return asked.answer(settings, now)


class AskJobPage(JobTablePage, kw_only=True):
    """One job from its start, or the list of those that go by an id."""

    path = "/job"
    template = "job.html"
    team_limit = "applied"

    id: str
    site: str | None = None  # tells clusters apart

    def main_part(self, values: dict[str, Any]) -> Any:
        """Return its history, or the jobs."""
        return values["charts" if values["job"] else "table"]

    def context(self, settings: CollectorSettings, now: float) -> dict[str, Any]:
        """Return the job, its history and the devices that it holds."""
        with Ledger.read(settings.state_dir, lambda: now) as ledger, ledger.reading():
            found = find_job(ledger, settings.tables(), self.id, self.site)
            if not found.jobs:
                raise InputError(describe(found, self.id))
            simulated = any(job.simulated for job in found.jobs)
            if len(found.jobs) > 1:
                return {"job": None, "table": attempt(self.table, found), "simulated": simulated}
            (job,) = found.jobs
            past = job_history(ledger, job)
            hosts = [
                host._replace(
                    devices=[d for d in host.devices if any(h.job == job.id for h in d.holders)]
                )
                for host in hosts_now(ledger, {"host": job.hosts})
                if host.current
            ]
        own = {"workload": job.workload, "team": job.team, "site": job.site}
        where = {name: (value,) for name, value in own.items()} | {"host": tuple(job.hosts)}
        request = Request(past.edges[0], past.edges[-1], where=where)
        return {
            "held": attempt(holding, settings, request, now),
            "job": job,
            "own": own,
            "currency": found.currency,
            "simulated": simulated,
            "estimate": ESTIMATED,
            "charts": _charts(past, found.currency),
            "devices": Listing(heat_map.device_columns(self), heat_map.device_rows(hosts)),
            "alerts": [
                alert
                for alert in current_alerts(settings.state_dir)
                if job.state != "finished"
                and (
                    all(alert.labels.get(name, "") == value for name, value in own.items())
                    or ("workload" not in alert.labels and alert.labels.get("host") in job.hosts)
                )
            ],
        }


def _charts(past: JobHistory, currency: str) -> list[Chart]:
    def series(name: str, label: str, tone: str = "") -> ChartSeries:
        return ChartSeries(label, [step[name] if step else None for step in past.steps], tone)

    *starts, end = past.edges
    spend = [series(kind, kind, kind) for kind in KINDS]
    charts = [Chart("Spend", starts, spend, currency, stacked=True, end=end)]
    for title, unit, figures in _CHARTS:
        lines = [series(name, label) for name, label in figures.items()]
        # The books cannot tell a device that was never throttled from one that does not say.
        never = "throttled" in figures and not any(lines[0].values)
        charts.append(Chart(title, starts, [] if never else lines, unit, end=end))
    return charts

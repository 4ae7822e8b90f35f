"""What can be asked about jobs and pods."""

from typing import Annotated

from msgspec import Meta

from fleet_collector.analysis.jobs import JobList, JobOrder, find_job, list_jobs
from fleet_collector.analysis.request import Request
from fleet_collector.ledger.job_queries import JobState
from fleet_collector.ledger.store import Ledger
from fleet_collector.settings import CollectorSettings
from fleet_collector.views.jobs import describe
from fleet_collector.web.questions import API, Document, Names, Question
from fleet_core.labels import parse_filters


class AskJobs(Question[JobList], kw_only=True):
    """The jobs of a range."""

    path = API + "jobs"
    returns = JobList
    team_limit = "applied"
    slow = True

    since: str = "7d"
    until: str | None = None
    tz: str = "UTC"
    where: Names = ()  # each KEY=VALUE
    state: tuple[JobState, ...] = ()
    sort: JobOrder = "cost"
    limit: Annotated[int, Meta(ge=0)] = 0

    def answer(self, settings: CollectorSettings, now: float) -> JobList:
        """Return the jobs."""
        asked = Request.parse(
            now=now, since=self.since, until=self.until, tz=self.tz, where=parse_filters(self.where)
        )
        with Ledger.read(settings.state_dir, lambda: now) as ledger:
            return list_jobs(
                ledger,
                settings.tables(),
                asked.since,
                asked.until,
                where=asked.where,
                states=self.state,
                order=self.sort,
                limit=self.limit,
            )


class AskJob(Question[JobList]):
    """One job, from its start."""

    path = API + "jobs/{id}"
    returns = JobList
    team_limit = "applied"

    id: str

    def answer(self, settings: CollectorSettings, now: float) -> JobList:
        """Return the jobs that go by an id. None is no error: an epilog asks for every job."""
        with Ledger.read(settings.state_dir, lambda: now) as ledger:
            return find_job(ledger, settings.tables(), self.id)


class AskJobText(Question[Document]):
    """The same in words, for a host that has curl and no fleetctl."""

    path = API + "jobs/{id}/text"
    returns = Document
    media_types = ("text/plain",)
    team_limit = "applied"

    id: str

    def answer(self, settings: CollectorSettings, now: float) -> Document:
        """Return the text."""
        found = AskJob(self.id).answer(settings, now)
        return Document("text/plain", describe(found, self.id).encode(), [])

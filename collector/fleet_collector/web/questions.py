"""What can be asked of a collector's state.

A command answers a question itself, or sends it to a collector, which answers it with the same
code. So both print the same. A question's fields are the API's parameters. `callers` says how it
learns who asks, and declares who may.
"""

import io
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Generic, NamedTuple, TypeVar

from msgspec import Meta, Struct

from fleet_collector import callers
from fleet_collector.analysis.report import Report
from fleet_collector.analysis.request import Request
from fleet_collector.analysis.statements import Statements, build_statements
from fleet_collector.analysis.team_limits import visible_hosts
from fleet_collector.callers import Caller, Role, TeamLimit
from fleet_collector.ledger import hosts
from fleet_collector.ledger.store import Ledger
from fleet_collector.settings import CollectorSettings
from fleet_collector.views.export import FileFormat, export
from fleet_collector.views.live import Live, read_live
from fleet_collector.views.opened import Opened, SourceName, open_report
from fleet_collector.views.status import Status, read_fleet_status
from fleet_core.labels import BUILT_IN, parse_filters
from fleet_core.units import parse_range
from fleet_cost.advice.results import Advice

AnswerT = TypeVar("AnswerT")
MadeT = TypeVar("MadeT")
Names = tuple[str, ...]

API = "/api/v1/"
WARNINGS_HEADER = "Fleetctl-Warnings"

_MEDIA_TYPES = {
    "csv": "text/csv",
    "focus": "text/csv",
    "markdown": "text/markdown",
    "html": "text/html",
}


class Document(NamedTuple):
    """An answer that is a file, not JSON."""

    media_type: str
    body: bytes
    warnings: list[str]
    status: int = 200  # a page is sent even if parts of it failed


class Question(Struct, Generic[AnswerT], kw_only=True, omit_defaults=True):
    """A request, and how to answer it."""

    path: ClassVar[str]
    method: ClassVar[str] = "GET"
    returns: ClassVar[Any]
    media_types: ClassVar[Names] = ("*/*",)  # of a Document
    # Slow questions wait in a queue of their own, so that they delay no others.
    slow: ClassVar[bool] = False
    # So do those that take seconds on a large fleet, so that they delay no page.
    lengthy: ClassVar[bool] = False
    reads_only: ClassVar[bool] = True  # by default, only of a GET
    role: ClassVar[Role] = "viewer"
    team_limit: ClassVar[TeamLimit] = "refused"

    def __init_subclass__(cls) -> None:
        """Give a question that declares nothing the safe defaults."""
        cls.team_limit = vars(cls).get("team_limit", "refused")
        cls.reads_only = vars(cls).get("reads_only", cls.method == "GET")
        if not cls.reads_only and cls.role == "viewer":
            cls.role = "operator"

    @property
    def caller(self) -> Caller:
        """Who is asking."""
        return callers.current()

    def answer(self, settings: CollectorSettings, now: float) -> AnswerT:
        """Return the answer, or raise InputError."""
        raise NotImplementedError


class ReportQuestion(Question[AnswerT], kw_only=True):
    """The options of a report."""

    slow = True

    since: str = "30d"
    until: str | None = None
    tz: str = "UTC"
    by: Names = ()
    team: Names = ()
    workload: Names = ()
    model: Names = ()
    accelerator: Names = ()
    site: Names = ()
    rack: Names = ()
    host: Names = ()
    purpose: Names = ()
    plan: Names = ()
    where: Names = ()  # each KEY=VALUE
    spread_unassigned: bool = False
    pool: Names = ()
    source: SourceName = "ledger"

    def request(self, now: float) -> Request:
        """Return what the options spell."""
        named = (f"{name}={value}" for name in BUILT_IN for value in getattr(self, name))
        return Request.parse(
            now=now,
            since=self.since,
            until=self.until,
            tz=self.tz,
            by=self.by,
            where=parse_filters([*named, *self.where]),
            spread=self.spread_unassigned,
            pools=self.pool,
        )

    def made(
        self,
        settings: CollectorSettings,
        request: Request,
        now: float,
        make: Callable[[Opened], MadeT],
        also: Names | None = (),
    ) -> MadeT:
        """Return what `make` makes of the source. `across_sites` says what many sites ask of it."""
        if self.source == "sites":
            from fleet_collector.sites.gathering import across_sites

            return across_sites(settings, request, now, make, also)
        with open_report(settings, request, self.source, now) as opened:
            return make(opened)


class AskReport(ReportQuestion[Report], kw_only=True):
    """The report as data."""

    path = API + "report"
    returns = Report
    team_limit = "applied"

    def answer(self, settings: CollectorSettings, now: float) -> Report:
        """Return the report."""
        return self.made(settings, self.request(now), now, lambda opened: opened.report())


class AskExport(ReportQuestion[Document], kw_only=True):
    """The report as a file."""

    path = API + "export"
    returns = Document
    media_types = tuple(_MEDIA_TYPES.values())
    team_limit = "applied"

    format: FileFormat = "csv"
    limit: Annotated[int, Meta(ge=0)] = 40

    def answer(self, settings: CollectorSettings, now: float) -> Document:
        """Return the file."""
        also = {"focus": None, "html": ("workload", "model")}.get(self.format, ())
        return self.made(settings, self.request(now), now, self._document, also)

    def _document(self, opened: Opened) -> Document:
        body = io.BytesIO()
        out = io.TextIOWrapper(body, "utf-8", newline="", write_through=True)
        warnings = export(out, opened, self.format, self.limit)
        return Document(_MEDIA_TYPES[self.format], body.getvalue(), warnings)


class AskStatements(Question[Statements], kw_only=True):
    """A month's charges, payer by payer."""

    path = API + "statements"
    returns = Statements
    team_limit = "applied"
    slow = True

    month: str
    by: str = "team"
    only: str | None = None
    tz: str | None = None

    def answer(self, settings: CollectorSettings, now: float) -> Statements:
        """Return the statements."""
        with Ledger.read(settings.state_dir, lambda: now) as ledger:
            result = build_statements(ledger, settings.tables(), self.month, self.by, self.tz)
        return result if self.only is None else result.only(self.only)


class Hosts(Struct):
    """Every host that has reported, and those that should have."""

    now: float
    hosts: list[hosts.ListedHost]
    never_reported: list[str] = []  # hosts of hosts.csv


class AskHosts(Question[Hosts]):
    """The hosts."""

    path = API + "hosts"
    returns = Hosts
    team_limit = "applied"

    def answer(self, settings: CollectorSettings, now: float) -> Hosts:
        """Return the hosts by name."""
        with Ledger.read(settings.state_dir, lambda: now) as ledger:
            unseen = hosts.never_reported(ledger, settings.sites_served, now)
            missing = [row.host for row in unseen if self.caller.sees(row.team)]
            return Hosts(now, visible_hosts(ledger), missing)


class AskStatus(Question[Status]):
    """The collector's condition."""

    path = API + "status"
    returns = Status

    def answer(self, settings: CollectorSettings, now: float) -> Status:
        """Return the status."""
        with Ledger.read(settings.state_dir, lambda: now) as ledger:
            return read_fleet_status(settings, ledger)


class AskTop(Question[Live]):
    """The fleet now."""

    path = API + "top"
    returns = Live
    team_limit = "applied"

    def answer(self, settings: CollectorSettings, now: float) -> Live:
        """Return the present rates."""
        with Ledger.read(settings.state_dir, lambda: now) as ledger:
            return read_live(settings.state_dir, settings.tables(), ledger)


class AskAdvice(Question[Advice], kw_only=True):
    """What would cost less elsewhere."""

    path = API + "advice"
    returns = Advice
    team_limit = "applied"
    lengthy = True

    since: str | None = None
    until: str | None = None

    def answer(self, settings: CollectorSettings, now: float) -> Advice:
        """Return the advice."""
        from fleet_collector.analysis.advising.service import fleet_advice

        first, last = parse_range(self.since or "1970-01-01", self.until, now=now)
        start, end = first if self.since else None, last if self.until else None
        with Ledger.read(settings.state_dir, lambda: now) as ledger:
            return fleet_advice(ledger, settings.tables(), settings.advisor, start, end)

"""The collectors of one report: what each has answered, and which of them are counted."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fleet_collector import callers
from fleet_collector.analysis.figures import Sums
from fleet_collector.analysis.report import CollectorPart, CollectorState
from fleet_collector.analysis.request import Request
from fleet_collector.sites.links import Link, NoAnswerError
from fleet_collector.sites.messages import Kind, Names, Omission, Outline, Reading, Reads, SumsTable
from fleet_collector.sites.overlap import Billed, Doubled, omissions
from fleet_core.text import plural, some
from fleet_core.units import MINUTE, format_duration

# An agent that moves to another collector sends again what the first has not acknowledged.
HANDOVER_SECONDS = 5 * MINUTE
_MOST_OMITTED_HOSTS = 2000


class Read(NamedTuple):
    """One reading that every collector is asked for."""

    kind: Kind
    by: Names
    since: int
    until: int


@dataclass(eq=False)
class Member:
    """One collector."""

    link: Link
    outline: Outline | None = None
    failure: NoAnswerError | None = None
    state: CollectorState = "ok"
    cause: str = ""
    without: list[Omission] = field(default_factory=list)
    readings: dict[Read, Reading] = field(default_factory=dict)

    @property
    def name(self) -> str:
        """What the report calls it."""
        return self.link.name

    @property
    def holds(self) -> Outline:
        """The outline of one that has answered."""
        assert self.outline
        return self.outline

    def part(self, *, counted: bool) -> CollectorPart:
        """Return what the report says of it."""
        return CollectorPart(self.name, self.link.app_url, self.state, counted, self.cause)

    def introduce(self, **options: Any) -> None:
        """Ask what it holds."""
        try:
            self.outline = self.link.outline(**options)
        except NoAnswerError as error:
            self.failure = error

    def fetch(self, wanted: Collection[Read], **options: Any) -> None:
        """Ask for the readings that it has not given yet."""
        batches: dict[tuple[Kind, Names], list[Read]] = defaultdict(list)
        for read in wanted:
            if read not in self.readings:
                batches[read.kind, read.by].append(read)
        if not (asked := [read for batch in batches.values() for read in batch]):
            return
        reads = [Reads(kind, [r[2:] for r in batch], by) for (kind, by), batch in batches.items()]
        try:
            found = self.link.readings(reads=reads, without=self.without, **options).readings
        except NoAnswerError as error:
            self.failure = error
            return
        if len(found) == len(asked) and all(map(_fits, asked, found)):
            self.readings |= zip(asked, found, strict=True)
        else:
            self.failure = NoAnswerError("bad_reply", "its sums do not fit the question")


def _fits(read: Read, reading: Reading) -> bool:
    def shaped(table: SumsTable) -> bool:
        shape = len(read.by), len(table.fields)
        return all((len(row.key), len(row.amounts)) == shape for row in table.rows)

    if read.kind in ("sums", "spend"):
        return reading.sums is not None and shaped(reading.sums) and _possible(read, reading.sums)
    return all(shaped(each.sums) for each in reading.corrections) and all(
        len(row.key) == len(read.by) for row in reading.latency
    )


def _possible(read: Read, table: SumsTable) -> bool:
    """Tell whether no amount is negative, and no row has a part of time without the whole."""
    if any(min(row.amounts, default=0) < 0 for row in table.rows):
        return False
    for row in table.rows if read.kind == "sums" else ():
        has = dict.fromkeys(Sums._fields, 0.0) | dict(zip(table.fields, row.amounts, strict=True))
        observed = has["busy_s"] + has["idle_s"]
        billed = observed + has["unobserved_s"]
        if (has["simulated_s"] and not observed) or (has["list_priced_s"] and not billed):
            return False
    return True


def choose_currency(members: Sequence[Member], own: str) -> str:
    """Return this machine's currency if any collector bills in it, else the first collector's."""
    used = [m.outline.currency for m in members if m.outline and m.outline.currency]
    return own if own in used or not used else used[0]


def count_once(
    members: Sequence[Member], request: Request, span: tuple[int, int], currency: str
) -> list[Member]:
    """Give each its state, and return those to add up. Of two that overlap, the first counts."""
    counted: list[Member] = []
    billed = Billed()
    for member in members:
        if reason := _reason_to_leave_out(member, counted, request, currency):
            member.state, member.cause = reason
            if member.state == "refused" and callers.current().limited:  # it may name other teams
                member.cause = "its token does not allow this"
            continue
        doubled = list(billed.doubled(member.holds.hosts))
        lasting = [each for each in doubled if each.spans.size > HANDOVER_SECONDS]
        member.state, member.cause = _overlap(doubled, lasting, span)
        if (without := omissions(lasting)) != member.without:
            member.without, member.readings = without, {}
        if sum(len(each.hosts) for each in without) > _MOST_OMITTED_HOSTS:
            member.state = "overlap"
            member.cause = f"{_shared(lasting)}, so none of its figures are counted"
            continue
        billed.add(member.name, member.holds.hosts)
        counted.append(member)
    return counted


def _reason_to_leave_out(
    member: Member, counted: Sequence[Member], request: Request, currency: str
) -> tuple[CollectorState, str] | None:
    if member.failure:
        return member.failure.state, str(member.failure)
    holds = member.holds
    if holds.teams is not None:
        asked = {team.casefold() for team in request.where.get("team", ("",))}
        if not asked <= {team.casefold() for team in holds.teams}:
            return "refused", (
                f"its token sees only {some(holds.teams)}; filter by team, or use a token for "
                "the whole fleet"
            )
    if holds.currency not in (None, currency):
        return "currency", (
            f"it bills in {holds.currency}, which is never added to {currency}; the filter "
            f"collector={member.name} shows it alone"
        )
    for other in counted:
        # A copied state folder has the same id, and may have gone on to serve other hosts.
        if holds.id and (holds.id, _names(holds)) == (other.holds.id, _names(other.holds)):
            return "duplicate", f"it is the same ledger as {other.name}, which is counted once"
        if {*holds.capacity} & {*other.holds.capacity}:
            return "overlap", (
                f"it bills the same row of capacity.csv as {other.name}, so none of its figures "
                "are counted; give each collector only its own site's rows, with the site named"
            )
    return None


def _names(outline: Outline) -> set[tuple[str, str]]:
    return {(each.site, each.host) for each in outline.hosts}


def _overlap(
    doubled: list[Doubled], lasting: list[Doubled], span: tuple[int, int]
) -> tuple[CollectorState, str]:
    if omitted := [each for each in lasting if each.spans.clip(*span)]:
        return "overlap", f"{_shared(omitted)}, and that time is counted only there"
    if brief := [each for each in doubled if each.spans.clip(*span)]:
        longest = format_duration(max(each.spans.size for each in brief))
        return "ok", f"{_shared(brief)} for up to {longest}, which is counted at both"
    return "ok", ""


def _shared(doubled: list[Doubled]) -> str:
    others = some(sorted({each.collector for each in doubled}))
    if callers.current().limited:  # the hosts may be another team's
        return f"{others} also bills some of its hosts"
    hosts = sorted({each.host for each in doubled})
    return f"{others} also bills {plural(len(hosts), 'host')} of it ({some(hosts, 3)})"

"""Asking every collector at once, in a few rounds, for what one document needs.

The document is first made from empty readings, which shows what it reads. Those are fetched in
one request to each collector, and it is made again, until it lacks nothing. So a total and its
rows come from one state of each ledger, and a collector that fails in any round is in none of it.
"""

import itertools
from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeVar

from fleet_collector import callers
from fleet_collector.analysis.request import Request, month_start, previous_range
from fleet_collector.ledger import periods
from fleet_collector.settings import CollectorSettings
from fleet_collector.sites.links import Link, OwnLedger, RemoteCollector
from fleet_collector.sites.members import Member, choose_currency, count_once
from fleet_collector.sites.messages import MAX_RANGES
from fleet_collector.sites.opened import OpenedSites, open_sites
from fleet_collector.sites.source import Answers
from fleet_core.errors import InputError, ServiceError
from fleet_core.http import in_thread
from fleet_core.labels import COLLECTOR
from fleet_core.units import DAY, WEEK

DocumentT = TypeVar("DocumentT")


def across_sites(
    settings: CollectorSettings,
    request: Request,
    now: float,
    make: Callable[[OpenedSites], DocumentT],
    also: Iterable[str] | None = (),
) -> DocumentT:
    """Return what `make` makes of all sites. It runs several times, so it must change nothing.

    The source tells accounts apart by the request's dimensions and `also`; None is all of them.
    """
    tables, teams = settings.tables(), callers.current().teams or ()
    span = periods.floor(request.since), periods.ceiling(request.until or now)
    members = _introduced(settings, request, now, span)
    currency = choose_currency(members, settings.currency)
    where = {name: values for name, values in request.where.items() if name != COLLECTOR}
    while True:
        if not (counted := count_once(members, request, span, currency)):
            causes = "; ".join(f"{each.name}: {each.cause}" for each in members)
            # Those that answered were left out for what was asked, such as another team.
            kind = ServiceError if any(each.failure for each in members) else InputError
            raise kind(f"no collector gave its figures. {causes}")
        answers = Answers(counted, currency, now)
        parts = [each.part(counted=each in counted) for each in members if not _is_listed_too(each)]
        try:
            document = make(open_sites(settings, tables, request, answers, parts, also))
        except InputError as error:
            if not answers.wanted:
                absent = [each.name for each in members if each.failure]
                more = f" (without {', '.join(absent)}, which gave no figures)" * bool(absent)
                raise InputError(f"{error}{more}") from None
        if not answers.wanted:
            return document
        wanted = list(itertools.islice(answers.wanted, MAX_RANGES))
        _at_once(
            partial(each.fetch, wanted, where=where, unfiltered=request.spread, teams=teams)
            for each in counted
        )


def _introduced(
    settings: CollectorSettings, request: Request, now: float, span: tuple[int, int]
) -> list[Member]:
    """Return the collectors that the filters keep, each with its outline or its failure."""
    if not settings.collectors:
        raise InputError("--source sites needs [[collectors]] in the configuration")
    links: list[Link] = [*map(RemoteCollector, settings.collectors), OwnLedger(settings, now)]
    names = [link.name.casefold() for link in links]
    kept = [name.casefold() for name in request.where.get(COLLECTOR, names)]
    if unknown := [name for name in kept if name not in names]:
        raise InputError(f"--where: no collector is named {unknown[0]!r}; use {', '.join(names)}")
    members = [Member(link) for link in links if link.name.casefold() in kept]
    since, until = span
    # A report also reads the period before its own, and the month and week of its forecast.
    end = min(until, now)
    before = previous_range(since, until, request.zone)[0], month_start(end - 1, request.zone)
    earliest = max(0, periods.floor(min(*before, end - WEEK), DAY))
    teams = callers.current().teams or ()
    _at_once(
        partial(each.introduce, earliest=earliest, since=since, until=until, teams=teams)
        for each in members
    )
    # A machine with no data of its own is no site, and cannot stand in for those that are.
    return [m for m in members if m.link.app_url or m.failure or m.holds.extent] or members


def _is_listed_too(member: Member) -> bool:
    """Collectors may share one list, which then names each of them."""
    return isinstance(member.link, OwnLedger) and member.state == "duplicate"


def _at_once(calls: Iterable[Callable[[], None]]) -> None:
    for call in [in_thread(call) for call in calls]:
        call.result()

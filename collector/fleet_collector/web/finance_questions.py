"""Why cost changed, closing a month, and what to commit to."""

import math
import re
from functools import partial
from typing import Annotated, Literal

from msgspec import Meta

from fleet_collector.analysis.commitments import CommitmentOffer, CommitmentPlan, plan_commitments
from fleet_collector.analysis.explanation import Explanation, explain_change
from fleet_collector.analysis.request import Request, month_start
from fleet_collector.app.month_end import CloseRecord, close_month, reopen_month
from fleet_collector.ledger.store import Ledger
from fleet_collector.settings import CollectorSettings
from fleet_collector.web.questions import API, Names, Question
from fleet_core.errors import InputError
from fleet_core.labels import parse_filters
from fleet_core.messages import MAX_TEXT_LENGTH
from fleet_core.text import printable
from fleet_core.units import format_time, parse_fraction, parse_range, parse_time, parse_zone
from fleet_cost.commitments import USUAL_FALL
from fleet_cost.tables import Tables

_MAX_TERM_MONTHS = 120


class AskExplanation(Question[Explanation], kw_only=True):
    """The causes of a change in spend."""

    path = API + "explain"
    returns = Explanation
    team_limit = "applied"
    slow = True

    since: str | None = None
    until: str | None = None
    month: str | None = None
    previous_since: str | None = None
    previous_until: str | None = None
    tz: str = "UTC"
    by: Names = ()
    where: Names = ()  # each KEY=VALUE

    def answer(self, settings: CollectorSettings, now: float) -> Explanation:
        """Return the explanation."""
        since, until, zone = self.since or "30d", self.until, parse_zone(self.tz)
        if self.month is not None:
            if self.since or self.until:
                raise InputError("give --month, or --since and --until, not both")
            if not re.fullmatch(r"[2-5]\d{3}-(0[1-9]|1[0-2])", self.month):
                raise InputError(f"--month: {self.month!r} is not a month; write it like 2026-03")
            first = parse_time(self.month, now=now, zone=zone)
            since, until = self.month, format_time(month_start(first, zone, 1))
        where = parse_filters(self.where)
        request = Request.parse(
            now=now, since=since, until=until, tz=self.tz, by=self.by, where=where
        )
        against = None
        if self.previous_since and self.previous_until:
            try:
                against = parse_range(self.previous_since, self.previous_until, now=now, zone=zone)
            except InputError as error:
                raise InputError(re.sub("--(?=since|until)", "--previous-", str(error))) from None
        elif self.previous_since or self.previous_until:
            raise InputError("give both --previous-since and --previous-until, or neither")
        with Ledger.read(settings.state_dir, lambda: now) as ledger:
            return explain_change(ledger, settings.tables(), request, settings.report, against)


class ChangeMonth(Question[CloseRecord], kw_only=True):
    """The close of a month, or its reopening."""

    path = API + "months"
    method = "POST"
    returns = CloseRecord
    slow = True
    role = "admin"

    month: str
    state: Literal["closed", "open"]
    reason: Annotated[str, Meta(max_length=MAX_TEXT_LENGTH)] = ""
    tz: str | None = None

    def answer(self, settings: CollectorSettings, now: float) -> CloseRecord:
        """Do as `fleetctl close` does, and return the record."""
        change = partial(close_month, tz=self.tz) if self.state == "closed" else reopen_month
        by, reason = self.caller.name, printable(self.reason)
        return change(settings, self.month, by=by, reason=reason, clock=lambda: now)


class AskCommitments(Question[CommitmentPlan], kw_only=True):
    """What to commit to, and how existing commitments are used."""

    path = API + "commitments"
    returns = CommitmentPlan
    lengthy = True

    price: Names = ()  # each CHIP=PRICE, or a price alone
    discount: str | None = None
    term: str = "1y"
    start: str | None = None
    fall: str | None = None
    devices: Annotated[int, Meta(ge=1, le=10**7)] | None = None
    accelerator: str = ""
    site: str = ""
    since: str | None = None
    until: str | None = None

    def answer(self, settings: CollectorSettings, now: float) -> CommitmentPlan:
        """Return the plan."""
        tables = settings.tables()
        first, last = parse_range(self.since or "1970-01-01", self.until, now=now)
        offer = CommitmentOffer(
            prices=dict(_quoted(text, tables) for text in self.price),
            discount=None if self.discount is None else _part(self.discount, "--discount"),
            term_months=_term_months(self.term),
            start=parse_time(self.start, now=now, option="--start") if self.start else None,
            fall=USUAL_FALL if self.fall is None else _part(self.fall, "--fall"),
            devices=self.devices,
            accelerator=tables.terms.accelerator(self.accelerator),
            site=self.site,
        )
        span = first if self.since else None, last if self.until else None
        with Ledger.read(settings.state_dir, lambda: now) as ledger:
            return plan_commitments(ledger, tables, settings.advisor, offer, *span)


def _quoted(text: str, tables: Tables) -> tuple[str, float]:
    name, _, figure = text.rpartition("=")
    try:
        price = float(figure)
    except ValueError:
        price = math.nan
    if not 0 < price < 1e9:
        raise InputError(f"--price: {text!r} is not a price per device-hour, like H100=2.60")
    return tables.terms.accelerator(name.strip()), price


def _part(text: str, option: str) -> float:
    try:
        part = parse_fraction(text)
    except InputError as error:
        raise InputError(f"{option}: {error}") from None
    if part >= 1:
        raise InputError(f"{option}: {text!r} leaves nothing; give less than 100%")
    return part


def _term_months(text: str) -> int:
    match = re.fullmatch(r"(\d{1,3}) ?(y|yrs?|years?|mo|months?)", text.strip().lower())
    months = int(match[1]) * (12 if match[2][0] == "y" else 1) if match else 0
    if not 0 < months <= _MAX_TERM_MONTHS:
        raise InputError(f"--term: {text!r} is not a term of up to ten years, like 1y or 6mo")
    return months

"""Month end: the close, the bill, why cost changed, and who pays."""

from datetime import datetime
from typing import Any, Literal, NamedTuple

from msgspec.structs import asdict

from fleet_collector.analysis.months import Month, find_month
from fleet_collector.analysis.request import month_start
from fleet_collector.analysis.sources import LedgerSource
from fleet_collector.analysis.statements import Statements
from fleet_collector.app.month_end import close_history
from fleet_collector.ledger import invoices, periods, reconciliations
from fleet_collector.ledger.queries import group
from fleet_collector.ledger.store import Ledger
from fleet_collector.settings import CollectorSettings
from fleet_collector.views import reconciliation, statements, waterfall
from fleet_collector.web.finance_questions import AskExplanation, ChangeMonth
from fleet_collector.web.pages.frame import DownloadablePage, attempt
from fleet_collector.web.pages.widgets import Listing, ListingColumn, paged
from fleet_collector.web.questions import AskStatements, Document, Question
from fleet_core.labels import CALENDAR
from fleet_core.text import exact_money

_GROUPS_SHOWN = 15


class MonthAdjustment(NamedTuple):
    """A correction to a closed month, and the month that it is charged in."""

    corrects: str
    charged_in: str
    cause: str
    amount: float


class AskMonthEndPage(DownloadablePage, kw_only=True):
    """One month, as finance has it."""

    path = "/month-end"
    template = "month_end.html"
    section = "Month end"
    team_limit = "applied"

    month: str = ""  # default: the last that is over and has data, else the present one
    view: Literal["close", "change"] = "close"
    by: str = "team"
    sort: str = ""
    q: str = ""
    page: int = 1

    def main_part(self, values: dict[str, Any]) -> Any:
        """Return the payers' totals, or the explanation."""
        return (
            values["payers"]
            if self.view == "close"
            else values["change"] and values["change"]["found"]
        )

    def context(self, settings: CollectorSettings, now: float) -> dict[str, Any]:
        """Return the month's parts. Its bill and its closes are the whole fleet's."""
        tables = settings.tables()
        with Ledger.read(settings.state_dir, lambda: now) as ledger, ledger.reading():
            months = _months(ledger)
            over = [each for each in months if each.until <= now]
            month = find_month(ledger, self.month or (over or months)[-1].name, None)
            source = LedgerSource(ledger, tables, ())
            values = {
                "month": month,
                "months": {each.name: _title(each) for each in reversed([*months, month])},
                "empty": not source.extent(),
                "dimensions": [name for name in source.dimensions() if name not in CALENDAR],
            }
            if self.view == "change":
                return values | {"change": attempt(self._change, settings, now, month)}
            bill = None if self.caller.limited else reconciliations.latest(ledger, month.name)
            values["applied"] = bool(invoices.within(ledger, month.since, month.until))
            adjustments = self._adjustments(source, month, months)
        asked = AskStatements(month=month.name, by=self.by)
        charges = attempt(asked.answer, settings, now)
        closes = [] if self.caller.limited else close_history(settings)
        return values | {
            "charges": charges,
            "payers": attempt(self._payers, charges)
            if isinstance(charges, Statements)
            else charges,
            "closes": [each for each in closes if each.month == month.name],
            "adjustments": adjustments,
            "bill": bill,
            "bill_steps": bill and reconciliation.bill_waterfall(bill, tables.terms.currency),
            "currency": charges.currency
            if isinstance(charges, Statements)
            else tables.terms.currency,
            "may_close": self.caller.may(ChangeMonth),
        }

    def _change(self, settings: CollectorSettings, now: float, month: Month) -> dict[str, Any]:
        asked = AskExplanation(month=month.name, tz=str(month.zone), by=(self.by,))
        found = asked.answer(settings, now)
        return {
            "found": found,
            "title": waterfall.title(found),
            "notes": found.notes,
            "waterfalls": waterfall.waterfalls(found),
            "groups": waterfall.group_table(found, _GROUPS_SHOWN),
        }

    def _adjustments(
        self, source: LedgerSource, month: Month, months: list[Month]
    ) -> list[MonthAdjustment]:
        """Return those that are charged in a month, and those that later months have for it."""
        later = [each for each in months if each.since > month.since and month.closing]
        return [
            MonthAdjustment(each.closing.month, charged.name, each.cause.text, sums.cost)
            for charged in (month, *later)
            for each in source.adjustments(charged.since, charged.until)
            if each.closing and month.name in (charged.name, each.closing.month)
            for sums in group(each.entries, (), self.caller.narrow({})).values()
        ]

    def _payers(self, charges: Statements) -> Listing:
        def cash(amount: float) -> str:
            return exact_money(amount, charges.currency, charges.decimals)

        columns = [ListingColumn("payer", charges.by)]
        columns += [
            ListingColumn(key, key.replace("_", " "), cash) for key in asdict(charges.total)
        ]
        rows, total = [asdict(each) for each in charges.statements], asdict(charges.total)
        return paged(columns, rows, sort=self.sort, q=self.q, page=self.page, total=total)


class AskStatementFile(Question[Document], kw_only=True):
    """A month's statements, or one payer's, as a page to print or as CSV."""

    path = "/statement"
    returns = Document
    slow = True
    team_limit = "applied"

    month: str
    by: str = "team"
    only: str | None = None
    format: Literal["html", "csv"] = "html"

    def answer(self, settings: CollectorSettings, now: float) -> Document:
        """Return what `fleetctl statements` prints in that format."""
        found = AskStatements(month=self.month, by=self.by, only=self.only).answer(settings, now)
        if self.format == "csv":
            return Document("text/csv", statements.as_csv(found).encode(), [])
        page = statements.as_html(found, summary=self.only is None)
        return Document("text/html", page.encode(), [])


def _months(ledger: Ledger) -> list[Month]:
    """Return the months from that of the first data to the present one."""
    now, zone = ledger.clock(), find_month(ledger, "2000-01", None).zone
    start = month_start(min((periods.extent(ledger) or (now,))[0], now), zone, 0)
    found = []
    while start <= now:
        found.append(find_month(ledger, f"{datetime.fromtimestamp(start, zone):%Y-%m}", None))
        start = month_start(start, zone, 1)
    return found


def _title(month: Month) -> str:
    return f"{datetime.strptime(month.name + ' +0000', '%Y-%m %z'):%B %Y}"

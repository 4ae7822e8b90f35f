"""Which months are closed, and the record of each close and reopening."""

from collections.abc import Iterator
from datetime import datetime, tzinfo
from typing import NamedTuple

from fleet_collector.ledger import periods
from fleet_collector.ledger.schema import PERIOD
from fleet_collector.ledger.store import Ledger
from fleet_core.units import format_time, parse_zone


class Closing(NamedTuple):
    """A row of the `closings` table. It holds the periods that start in its range."""

    id: int
    month: str  # such as 2026-03
    tz: str
    since: int
    until: int
    currency: str
    terms: int  # the id of the tables as they stood
    sharing: bytes  # the rules of its statements, as JSON
    doubts: bytes  # as JSON
    cost: float
    closed_at: float
    closed_by: str
    reason: str
    reopened_at: float | None = None
    reopened_by: str = ""
    reopening_reason: str = ""


def history(ledger: Ledger) -> list[Closing]:
    """Return every close, by month and then by time, whether or not it was reopened."""
    return list(map(Closing._make, ledger.db.execute("SELECT * FROM closings ORDER BY month, id")))


def in_force(ledger: Ledger, since: float = 0, until: float = 2**62) -> list[Closing]:
    """Return the closed months that overlap a range, in order."""
    query = "SELECT * FROM closings WHERE reopened_at IS NULL AND until > ? AND since < ?"
    return list(map(Closing._make, ledger.db.execute(f"{query} ORDER BY since", (since, until))))


def holding(ledger: Ledger, start: int) -> Closing | None:
    """Return the closed month that a period is in."""
    return next(iter(in_force(ledger, start, start + 1)), None)


def cut(closed: list[Closing], since: int, until: int) -> Iterator[tuple[int, int, Closing | None]]:
    """Yield the parts of a range, each with the closed month that it lies in."""
    for closing in closed:
        low, high = max(since, closing.since), min(until, closing.until)
        if low < high:
            if since < low:
                yield since, low, None
            yield low, high, closing
            since = high
    if since < until:
        yield since, until, None


def edges(ledger: Ledger, month: str, zone: tzinfo, months_on: int = 0) -> tuple[int, int]:
    """Return the range of a month such as 2026-03, or of one after it, as a report has it."""
    first = int(month[:4]) * 12 + int(month[5:]) - 1 + months_on
    since, until = (datetime(n // 12, n % 12 + 1, 1, tzinfo=zone) for n in (first, first + 1))
    return periods.snap(ledger, since.timestamp()), periods.snap(ledger, until.timestamp())


def posting_period(ledger: Ledger, closing: Closing) -> int:
    """Return where a change to a closed month is posted: in the first open month after it.

    That is the present quarter hour, or that month's last if it is over.
    """
    while following := holding(ledger, closing.until):
        closing = following
    _, end = edges(ledger, closing.month, parse_zone(closing.tz), 1)
    return max(closing.until, min(periods.ceiling(ledger.clock()), end) - PERIOD)


def notices(ledger: Ledger, since: float, until: float) -> list[str]:
    """Tell someone who changes a range where the change to each closed month goes."""
    return [
        f"{each.month} is closed, so any change to it is an adjustment in "
        + format_time(posting_period(ledger, each), parse_zone(each.tz))[:7]
        for each in in_force(ledger, since, until)
    ]

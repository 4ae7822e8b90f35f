"""Dates and times as spreadsheets and loggers write them."""

import calendar
import re
from collections.abc import Callable
from datetime import UTC, datetime

from fleet_core.errors import InputError
from fleet_cost.sheets.layout import Layout

_MONTHS = "january february march april may june july august september october november december"
_CLOCK = re.compile(
    r"(.*?),?[ T]+(\d{1,2}):(\d\d)(:\d\d(?:[.,]\d+)?)?\s*([ap]m)?"
    r"\s*(?:z|utc|gmt)?\s*([+-]\d\d(?::?\d\d)?)?",
    re.IGNORECASE,
)
_YEAR_FIRST = re.compile(r"(\d{4})[-/.](\d\d?)(?:[-/.](\d\d?))?")
_YEAR_LAST = re.compile(r"(\d\d?)([-/.])(\d\d?)\2(\d{4}|\d\d)\b")
_NAMED = (
    re.compile(r"(?P<day>\d\d?)[-. ]+(?P<month>[a-z]{3,})[-., ]+(?P<year>\d{4})"),
    re.compile(r"(?P<month>[a-z]{3,})[-. ]+(?P<day>\d\d?)[-, ]+(?P<year>\d{4})"),
)
_UNIX = re.compile(r"(\d{10})(?:[.,](\d+)|(\d{3}|\d{6}|\d{9}))?")
_FIX = "write it like 2026-03-01 or 2026-03-01T12:00:00Z"


def day_first_in(cell: str) -> bool | None:
    """Tell whether a date like 31/01/2026 proves that its file puts the day first, or second."""
    match = _YEAR_LAST.match(cell.strip())
    if not match or max(int(match[1]), int(match[3])) <= 12:
        return None
    return int(match[1]) > 12


def parse_moment(cell: str, day_first: Callable[[], bool | None], layout: Layout) -> datetime:
    """Return a date or time, naive if it states no offset. Errors continue a sentence about it.

    `day_first` is asked only about a date like 01/02/2026, which reads both ways.
    """
    text = " ".join(cell.split())  # a long run of spaces would take the patterns minutes
    if not text:
        raise InputError(f"has no value; {_FIX}")
    if unix := _UNIX.fullmatch(text):
        return datetime.fromtimestamp(float(f"{unix[1]}.{unix[2] or unix[3] or 0}"), UTC)
    try:
        moment = datetime.fromisoformat(text.replace("/", "-"))
    except ValueError:
        try:
            moment = _parse_loosely(text, day_first, layout)
        except InputError:
            raise
        except ValueError:
            raise InputError(f"is not a date; {_FIX}") from None
    if not 1970 <= moment.year <= 9999:
        raise InputError(f"is before 1970; {_FIX}")
    return moment


def _parse_loosely(text: str, day_first: Callable[[], bool | None], layout: Layout) -> datetime:
    clock = _CLOCK.fullmatch(text)
    date = "{:04}-{:02}-{:02}".format(*_parse_date(clock[1] if clock else text, day_first, layout))
    if not clock:
        return datetime.fromisoformat(date)
    _, hours, minutes, seconds, half, offset = clock.groups("")
    hour = int(hours) % 12 + 12 * (half.lower() == "pm") if half else int(hours)
    if not offset and text.lower().endswith(("z", "utc", "gmt")):
        offset = "Z"
    return datetime.fromisoformat(f"{date}T{hour:02}:{minutes}{seconds}{offset}")


def _parse_date(
    text: str, day_first: Callable[[], bool | None], layout: Layout
) -> tuple[int, int, int]:
    if match := _YEAR_FIRST.fullmatch(text):
        return int(match[1]), int(match[2]), int(match[3] or 1)
    if match := _YEAR_LAST.fullmatch(text):
        if len(match[4]) == 2:
            raise InputError(f"is ambiguous, with a year of two digits; {_FIX}")
        first, second, year = int(match[1]), int(match[3]), int(match[4])
        order = day_first_in(text)
        if layout.date_order:
            if order == (layout.date_order == "mdy"):
                raise InputError(f"is not in the order {layout.date_order}; correct either")
            order = layout.date_order == "dmy"
        if order is None:
            # Dates with dots put the day first wherever they are customary.
            order = first == second or day_first()
            order = True if order is None and match[2] == "." else order
        if order is None:
            raise InputError(
                f"is ambiguous, as nothing in the file shows whether the day comes first; "
                f"write {year}-{second:02}-{first:02} or {year}-{first:02}-{second:02}, "
                f"or {layout.how_to_set('date_order', 'dmy')} (mdy if the month comes first)"
            )
        return (year, second, first) if order else (year, first, second)
    for form in _NAMED:
        if match := form.fullmatch(text.lower()):
            for month, name in enumerate(_MONTHS.split(), 1):
                if name.startswith(match["month"]):
                    return int(match["year"]), month, int(match["day"])
    if re.fullmatch(r"\d{5}([.,]\d+)?", text):
        raise InputError(f"looks like a spreadsheet's day number; format the cell, or {_FIX}")
    raise ValueError(text)


def add_months(seconds: int, months: int) -> int:
    """Return the same day and time some months later, or the last day of a shorter month."""
    start = datetime.fromtimestamp(seconds, UTC)
    year, month = divmod(start.year * 12 + start.month - 1 + months, 12)
    day = min(start.day, calendar.monthrange(year, month + 1)[1])
    return int(start.replace(year=year, month=month + 1, day=day).timestamp())

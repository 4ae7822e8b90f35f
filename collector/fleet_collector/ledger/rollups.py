"""Sums of the books and of latency over blocks of time, so that a long range takes few reads.

Each UTC day is a block. A recent day is also cut into parts wherever some time zone has its
midnight, so that a local day in any zone is a sum of blocks too.
"""

import bisect
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import NamedTuple

import numpy as np

from fleet_collector.ledger import closings, periods, sheets
from fleet_collector.ledger.sheets import Sheet
from fleet_collector.ledger.store import Ledger
from fleet_collector.ledger.totals import PEAK, WIDTH, stored_rows
from fleet_core.units import DAY, HOUR, MINUTE
from fleet_cost.usage import AMOUNT_FIELDS

Span = tuple[int, int]


class Rollup(NamedTuple):
    """One kind of sums."""

    table: str  # whose rows it adds up
    peak: bool  # its last column is one
    parted_days: int  # how many days before the newest keep their parts


BY_HOST = Rollup("books", peak=True, parted_days=3)
# These reach the start of the period before a 30-day report's, and of the last calendar month.
POOLED = Rollup("books_pooled", peak=True, parted_days=63)
LATENCY = Rollup("latency", peak=False, parted_days=63)

# When midnight comes in UTC, for the zones whose offset is not whole hours: Newfoundland, the
# Marquesas, Chatham, Lord Howe, central Australia, Eucla, Myanmar, Nepal, India, Afghanistan, Iran.
_MIDNIGHTS = "2:30 3:30 9:30 10:15 11:15 13:30 14:30 15:15 17:30 18:15 18:30 19:30 20:30"
_CUTS = sorted(
    [
        *range(0, DAY + 1, HOUR),
        *(int(time[:-3]) * HOUR + int(time[-2:]) * MINUTE for time in _MIDNIGHTS.split()),
    ]
)
# The most, of each amount, in a day of a large account. The peak is not a sum.
_LEFT_BY_ROUNDING = np.array(
    [{"cost": 1e-7, "j": 0.1}.get(name.rpartition("_")[2], 1e-4) for name in AMOUNT_FIELDS[:-1]]
    + [np.inf]
)[:, np.newaxis]
_BLOCK = "kind = ? AND whole = ? AND since = ?"
_BLOCKS = "kind = ? AND whole = ? AND since >= ? AND since < ?"


def add(ledger: Ledger, rollup: Rollup, changes: Mapping[int, Sheet]) -> None:
    """Add signed changes, by the start of their period, inside a transaction."""
    for block, more in _by_block(ledger, rollup, changes):
        held = _load(ledger, rollup, block)
        sheet = sheets.total([*held, *more], peak=rollup.peak)
        if held and rollup is not LATENCY:
            _clear_cancelled(sheet, more)
        _store(ledger, rollup, block, sheet)


def _clear_cancelled(sheet: Sheet, changes: list[Sheet]) -> None:
    """Zero the accounts that some changes have emptied, which rounding would leave in reports."""
    if (empty := (abs(sheet.columns) <= _LEFT_BY_ROUNDING).all(0)).any():
        lowered = np.concatenate([keys[(columns < 0).any(0)] for keys, columns in changes])
        sheet.columns[:-1, empty & np.isin(sheet.keys, lowered)] = 0


def lower_peaks(ledger: Ledger, rollup: Rollup, fallen: Mapping[int, Sheet]) -> None:
    """Find the peaks again that may have come from some periods' old rows, which have fallen."""
    for block, old in _by_block(ledger, rollup, fallen):
        sheet = sheets.total(_load(ledger, rollup, block), WIDTH, peak=True)
        were = sheets.total(old, peak=True).among(sheet.keys)
        at = np.searchsorted(sheet.keys, were.keys)
        if len(stale := at[sheet.columns[-1, at] <= were.columns[-1]]):
            sheet.columns[-1, stale] = 0
            found = stored_rows(ledger, rollup.table, PEAK, block, sheet.keys[stale].tolist())
            _store(ledger, rollup, block, sheets.total([sheet, found], peak=True))


def read(
    ledger: Ledger, rollup: Rollup, since: int, until: int, *, as_closed: bool = False
) -> tuple[list[Sheet], list[Span]]:
    """Return the sums of the blocks inside a range, and the spans that those leave out.

    Each such span lies within one UTC day. `as_closed` is for a range inside one closed month.
    """
    first, last = periods.ceiling(since, DAY), periods.floor(until, DAY)
    # The rest of a day may as well be read with it, if it holds nothing. So it is with today.
    if first <= last < until and not as_closed and _is_empty(ledger, until, last + DAY):
        last = until = last + DAY
    blocks, loose = [(True, first, last)], []
    for low, high in [(since, first), (last, until)] if first <= last else [(since, until)]:
        day = periods.floor(low, DAY)
        if low >= high or (parted := _is_parted(ledger, rollup, day)) is None:
            continue
        cuts = [day + cut for cut in _CUTS if parted and low <= day + cut <= high] or [high]
        blocks.append((False, cuts[0], cuts[-1]))
        loose += [(low, cuts[0]), (cuts[-1], high)]
    query = f"SELECT {'ifnull(closed, body)' if as_closed else 'body'} FROM rollups WHERE {_BLOCKS}"
    bodies = (
        body
        for whole, low, high in blocks
        if low < high
        for (body,) in ledger.db.execute(query, (rollup.table, whole, low, high))
    )
    return sheets.unpack(bodies, peak=rollup.peak), [(a, b) for a, b in loose if a < b]


def reopen(ledger: Ledger, since: int, until: int) -> None:
    """Forget how a month's blocks stood when it was closed."""
    update = "UPDATE rollups SET closed = NULL WHERE since >= ? AND since < ? AND closed NOT NULL"
    ledger.db.execute(update, (since, until))


def _is_empty(ledger: Ledger, since: int, until: int) -> bool:
    query = "SELECT 1 FROM periods WHERE start >= ? AND start < ?"
    return not ledger.db.execute(query, (since, until)).fetchone()


def _by_block(
    ledger: Ledger, rollup: Rollup, by_period: Mapping[int, Sheet]
) -> Iterator[tuple[Span, list[Sheet]]]:
    """Yield each block that holds some of the periods, with their sheets."""
    for day, starts in groupby(sorted(by_period), lambda start: periods.floor(start, DAY)):
        parted = _open_day(ledger, rollup, day)
        found: dict[Span, list[Sheet]] = defaultdict(list)
        for start in starts:
            found[day, day + DAY].append(by_period[start])
            if parted:
                at = bisect.bisect_right(_CUTS, start - day)
                found[day + _CUTS[at - 1], day + _CUTS[at]].append(by_period[start])
        yield from found.items()


def _is_parted(ledger: Ledger, rollup: Rollup, day: int) -> bool | None:
    """Tell whether a day has parts. None is a day with nothing in it."""
    query = f"SELECT parted FROM rollups WHERE {_BLOCK}"
    row = ledger.db.execute(query, (rollup.table, True, day)).fetchone()
    return bool(row[0]) if row else None


def _open_day(ledger: Ledger, rollup: Rollup, day: int) -> bool:
    """Store a day's block if it is new, and drop the parts that this makes too old.

    Return whether the day has parts.
    """
    if (parted := _is_parted(ledger, rollup, day)) is not None:
        return parted
    db = ledger.db
    query = "SELECT ifnull(max(since), 0) FROM rollups WHERE kind = ? AND whole = 1"
    newest = min(max(db.execute(query, (rollup.table,)).fetchone()[0], day), ledger.clock())
    oldest = periods.floor(newest, DAY) - rollup.parted_days * DAY
    db.execute(f"DELETE FROM rollups WHERE {_BLOCKS}", (rollup.table, False, 0, oldest))
    unpart = f"UPDATE rollups SET parted = 0 WHERE {_BLOCKS} AND parted"
    db.execute(unpart, (rollup.table, True, 0, oldest))
    insert = "INSERT INTO rollups VALUES (?, 1, ?, ?, NULL, x'')"
    db.execute(insert, (rollup.table, day, day >= oldest))
    return day >= oldest


def _key(rollup: Rollup, block: Span) -> tuple[str, bool, int]:
    return rollup.table, block[1] - block[0] == DAY, block[0]


def _load(ledger: Ledger, rollup: Rollup, block: Span) -> list[Sheet]:
    rows = ledger.db.execute(f"SELECT body FROM rollups WHERE {_BLOCK}", _key(rollup, block))
    return sheets.unpack([body for (body,) in rows], peak=rollup.peak)


def _store(ledger: Ledger, rollup: Rollup, block: Span, sheet: Sheet) -> None:
    """Write a block. Inside a closed month, the first change keeps it as it was closed."""
    month = closings.holding(ledger, block[0])
    keep = bool(month and block[1] <= month.until)
    ledger.db.execute(
        "INSERT INTO rollups VALUES (?1, ?2, ?3, 0, iif(?4, x'', NULL), ?5) ON CONFLICT DO UPDATE "
        "SET closed = iif(?4, ifnull(closed, body), closed), body = ?5",
        (*_key(rollup, block), keep, sheets.pack(sheet)),
    )

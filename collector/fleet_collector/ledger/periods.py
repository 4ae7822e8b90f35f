"""The ledger's grain: quarter hours, or whole UTC days where the first release merged them."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from fleet_collector.ledger.schema import PERIOD
from fleet_collector.ledger.store import Ledger
from fleet_core.units import DAY, MINUTE
from fleet_cost.columns import Ints, repeated, run_starts

# With no sample for this long, readers are told how old the newest one is.
OUT_OF_DATE = 20 * MINUTE


class Period(NamedTuple):
    """A row of the `periods` table."""

    start: int
    seconds: int
    terms: int  # the id of the Terms that it is priced under
    dirty: bool  # its books lag its usage or its terms
    latest: float  # when its last sample ended
    live: float | None = None  # the same of agents' samples; None if only imports have opened it

    @property
    def end(self) -> int:
        """The first second after the period."""
        return self.start + self.seconds


def floor(time: float, step: int = PERIOD) -> int:
    """Return the start of the step that holds a time."""
    return int(time // step) * step


def ceiling(time: float, step: int = PERIOD) -> int:
    """Return the first start of a step at or after a time."""
    return math.ceil(time / step) * step


def edges(ledger: Ledger, time: float) -> tuple[int, int]:
    """Return the start and end of the period that holds a time, whether or not it is stored."""
    if ledger.merged_days and (day := floor(time, DAY)) in ledger.merged_days:
        return day, day + DAY
    start = int(time // PERIOD) * PERIOD
    return start, start + PERIOD


def touched(ledger: Ledger, start_ms: Ints, end_ms: Ints) -> tuple[Ints, Ints]:
    """Pair some spans with each period that they touch. Return their places, and its start."""
    first = start_ms // (PERIOD * 1000)
    rows, turn = repeated(np.maximum((end_ms - 1) // (PERIOD * 1000) - first, 0) + 1)
    starts = (first[rows] + turn) * PERIOD
    if not ledger.merged_days:
        return rows, starts
    days = starts // DAY * DAY
    starts = np.where(np.isin(days, list(ledger.merged_days)), days, starts)
    distinct = run_starts(rows, starts)
    return rows[distinct], starts[distinct]


def listed(some: Iterable[Period]) -> str:
    """Return the starts of some periods, for json_each."""
    return json.dumps([period.start for period in some])


def touch(ledger: Ledger, latest: Mapping[int, float], imported_under: int | None = None) -> None:
    """Mark periods for pricing, by their starts, each with the end of its new data.

    A new one takes the collector's terms, or in the past those of its import or of a reprice.
    """
    if not latest:
        return
    current, present = ledger.get("terms", 0), floor(ledger.clock())
    repriced = json.loads(ledger.get("repriced", "[]"))
    rows = []
    for start, end in latest.items():
        terms = next((terms for low, high, terms in repriced if low <= start < high), current)
        if imported_under is not None and start < present:
            terms = imported_under
        end = min(end, edges(ledger, start)[1])
        rows.append((start, PERIOD, terms, end, end if imported_under is None else None))
    ledger.db.executemany(
        "INSERT INTO periods VALUES (?, ?, ?, 1, ?, ?) ON CONFLICT DO UPDATE SET dirty = 1, "
        "latest = max(latest, ?4), live = iif(?5 IS NULL, live, max(ifnull(live, 0), ?5))",
        rows,
    )


def within(ledger: Ledger, since: float, until: float, *, dirty: bool = False) -> list[Period]:
    """Return the stored periods that start in a range, or only the dirty ones."""
    query = f"SELECT * FROM periods WHERE start >= ? AND start < ? {'AND dirty' if dirty else ''}"
    return list(map(Period._make, ledger.db.execute(f"{query} ORDER BY start", (since, until))))


def holes(ledger: Ledger, since: int, until: int) -> Iterator[tuple[int, int]]:
    """Yield the parts of a range for which no period is stored."""
    for period in within(ledger, floor(since, DAY), until):
        if period.start > since:
            yield since, period.start
        since = max(since, period.end)
    if since < until:
        yield since, until


def silences(ledger: Ledger, since: int, until: int) -> list[tuple[int, int]]:
    """Return the parts of a range whose periods hold no sample, whether or not they are stored."""
    heard = [p for p in within(ledger, floor(since, DAY), until) if p.latest > p.start]
    ends, starts = [since, *(max(since, p.end) for p in heard)], [*(p.start for p in heard), until]
    return [(low, high) for low, high in zip(ends, starts, strict=True) if low < high]


def snap(ledger: Ledger, time: float) -> int:
    """Move one end of a range to the edge of a period.

    A period goes to the side that holds its last sample. Both ends move by the same rule, so
    adjoining ranges never share or miss a period, and a range that ends now has everything.
    """
    start, end = edges(ledger, time)
    row = ledger.db.execute("SELECT latest FROM periods WHERE start = ?", (start,)).fetchone()
    latest = row[0] if row and row[0] > start else end
    return end if start < time >= min(latest, ledger.clock()) else start


def extent(ledger: Ledger) -> tuple[int, float] | None:
    """Return when the first sample's period began and when the last sample ended."""
    query = "SELECT start, latest FROM periods WHERE latest > start ORDER BY start {} LIMIT 1"
    first = ledger.db.execute(query.format("ASC")).fetchone()
    return (first[0], ledger.db.execute(query.format("DESC")).fetchone()[1]) if first else None


def deletion_time(ledger: Ledger) -> float:
    """Return the time from which old rows' ages count. A step ahead of the clock adds a day."""
    held = extent(ledger)
    return min(ledger.clock(), (held[1] if held else 0) + DAY)


def present(ledger: Ledger) -> int:
    """Return the end of a range that includes everything, even from a clock that runs ahead."""
    held = extent(ledger)
    return ceiling(max(ledger.clock(), held[1] if held else 0))

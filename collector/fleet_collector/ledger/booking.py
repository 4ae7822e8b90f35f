"""Writing measured usage, and taking back what better data replaces."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from fleet_collector.ledger import coverage, periods, schema
from fleet_collector.ledger.coverage import Source, Span
from fleet_collector.ledger.schema import PERIOD
from fleet_collector.ledger.store import Ledger
from fleet_cost.usage import Series, Usage, add, portion, tidy

_ADD = schema.adding("usage", 2, Usage._fields)
_REPLACE = f"REPLACE INTO usage VALUES ({schema.placeholders(2 + len(Usage._fields))})"
_PERIOD_MS = PERIOD * 1000


class Piece(NamedTuple):
    """The part of a range that falls in one period."""

    period: int
    start_ms: int
    end_ms: int


class Booking:
    """Gathers changes to the usage table inside one transaction. `flush` writes them."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._usage: dict[tuple[int, int], Usage] = {}
        self._latest: dict[int, int] = {}
        self._periods: dict[int, tuple[int, int]] = {}
        self._reduced: set[tuple[int, int]] = set()
        self._displaced: dict[tuple[int, str, str], float] = defaultdict(float)

    def pieces(self, start_ms: int, end_ms: int) -> Iterator[Piece]:
        """Cut a range at the edges of periods."""
        while start_ms < end_ms:
            start, end = self._period(start_ms)
            stop = min(end_ms, end * 1000)
            yield Piece(start, start_ms, stop)
            start_ms = stop

    def add(
        self,
        series: int,
        usage: Usage,
        start_ms: int,
        end_ms: int,
        part: tuple[int, int] | None = None,
    ) -> None:
        """Book usage that was spread evenly over a range, or only a `part` of that range."""
        period, end = self._period(start_ms)
        if part is None and end_ms <= end * 1000:
            self._add(period, series, usage, end_ms)
            return
        length = end_ms - start_ms
        for period, low, high in self.pieces(*(part or (start_ms, end_ms))):
            share = portion(usage, (low - start_ms) / length, (high - start_ms) / length)
            self._add(period, series, share, high)

    def claim(
        self, device: int, start_ms: int, end_ms: int, source: Source
    ) -> list[tuple[int, int]]:
        """Take a device's time for live or imported data, and return the ranges to book.

        Whatever those ranges replace is taken off the books.
        """
        won: list[tuple[int, int]] = []
        for span in coverage.claim(self._ledger.db, device, Span(start_ms, end_ms, source)):
            if span.source == Source.GAP:
                self._unobserved(span.series, span, -1)
            elif span.source == Source.IMPORTED:
                self._displace(device, span)
            joined = won and won[-1][1] == span.start_ms
            won.append((won.pop()[0] if joined else span.start_ms, span.end_ms))
        return won

    def bill_gap(self, device: int, series: Series, start_ms: int, end_ms: int) -> int:
        """Bill as unobserved the part of a range that nothing covers. Return its milliseconds."""
        number = self._ledger.series.id(series._replace(imported=False))
        won = coverage.claim(self._ledger.db, device, Span(start_ms, end_ms, Source.GAP, number))
        for span in won:
            self._unobserved(number, span, 1)
        return sum(span.end_ms - span.start_ms for span in won)

    def flush(self) -> None:
        """Write what was gathered, and mark its periods for pricing."""
        db = self._ledger.db
        db.executemany(_ADD, [(*key, *usage) for key, usage in sorted(self._usage.items())])
        for (period, host, name), seconds in self._displaced.items():
            self._reduce_imported(period, host, name, seconds)
        for key in self._reduced:
            self._sweep(key)
        terms = self._ledger.get("terms", 0)
        db.executemany(
            "INSERT INTO periods VALUES (?, ?, ?, 1, ?) "
            "ON CONFLICT DO UPDATE SET dirty = 1, latest = max(latest, excluded.latest)",
            [(start, PERIOD, terms, end_ms / 1000) for start, end_ms in self._latest.items()],
        )
        for gathered in (self._usage, self._latest, self._periods, self._reduced, self._displaced):
            gathered.clear()

    def _period(self, time_ms: int) -> tuple[int, int]:
        quarter = time_ms // _PERIOD_MS * PERIOD
        if (edges := self._periods.get(quarter)) is None:
            stored = periods.holding(self._ledger, quarter)
            edges = (stored.start, stored.end) if stored else (quarter, quarter + PERIOD)
            self._periods[quarter] = edges
        return edges

    def _add(self, period: int, series: int, usage: Usage, end_ms: int) -> None:
        key = (period, series)
        self._usage[key] = add(self._usage[key], usage) if key in self._usage else usage
        if end_ms > self._latest.get(period, 0):
            self._latest[period] = end_ms

    def _unobserved(self, series: int, span: Span, sign: int) -> None:
        for period, low, high in self.pieces(span.start_ms, span.end_ms):
            self._add(period, series, Usage(unobserved_s=sign * (high - low) / 1000), high)
            if sign < 0:
                self._reduced.add((period, series))

    def _displace(self, device: int, span: Span) -> None:
        query = "SELECT host, name FROM devices WHERE id = ?"
        host, name = self._ledger.db.execute(query, (device,)).fetchone()
        for period, low, high in self.pieces(span.start_ms, span.end_ms):
            self._displaced[period, host, name] += (high - low) / 1000
            self._latest.setdefault(period, high)

    def _reduce_imported(self, period: int, host: str, name: str, seconds: float) -> None:
        """Take seconds off a host's imported usage, and the same fraction of all else in it."""
        db, series = self._ledger.db, self._ledger.series
        query = (
            "SELECT * FROM usage WHERE period = ? AND series IN "
            "(SELECT id FROM series WHERE host = ? AND imported)"
        )
        rows = db.execute(query, (period, host)).fetchall()
        rows = [row for row in rows if series[row[1]].accelerator == name] or rows
        if whole := sum(sum(row[2:5]) for row in rows):
            gone = min(1.0, seconds / whole)
            db.executemany(
                _REPLACE, [(*row[:2], *portion(Usage._make(row[2:]), gone, 1.0)) for row in rows]
            )
            self._reduced.update(row[:2] for row in rows)

    def _sweep(self, key: tuple[int, int]) -> None:
        db, where = self._ledger.db, "WHERE period = ? AND series = ?"
        usage = tidy(Usage._make(db.execute(f"SELECT * FROM usage {where}", key).fetchone()[2:]))
        if any(usage[:-1]):
            db.execute(_REPLACE, (*key, *usage))
        else:
            db.execute(f"DELETE FROM usage {where}", key)

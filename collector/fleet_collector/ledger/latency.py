"""Latency histograms by workload, without host or rack.

Counts are packed into one integer, 64 bits to a bucket, so that one addition merges two
histograms. Intake appends to a journal, which is folded into the tables as periods are settled.
"""

import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator
from enum import IntEnum

import msgspec

from fleet_collector.ledger import closings, periods, rollups
from fleet_collector.ledger.sheets import Sheet, histogram_sheet
from fleet_collector.ledger.store import Ledger
from fleet_core.messages import Workload
from fleet_cost.usage import Account


class LatencyMetric(IntEnum):
    """A frontend's figures are kept apart, for deployments whose workers give none."""

    TTFT = 0
    ITL = 1
    FRONTEND_TTFT = 2
    FRONTEND_ITL = 3
    TPOT = 4  # each request's mean time per output token, which only advice reads


# What an engine's histograms of TTFT, ITL and TPOT are kept as, by its role. None is not kept.
_METRICS_BY_ROLE: dict[str, tuple[int | None, ...]] = {
    "": (LatencyMetric.TTFT.value, LatencyMetric.ITL.value, LatencyMetric.TPOT.value),
    "prefill": (LatencyMetric.TTFT.value, None, None),
    "decode": (None, LatencyMetric.ITL.value, LatencyMetric.TPOT.value),
    "frontend": (LatencyMetric.FRONTEND_TTFT.value, LatencyMetric.FRONTEND_ITL.value, None),
}

# Period, account id, metric, bounds id, packed counts.
Entry = tuple[int, int, int, int, bytes]

_decode_entries = msgspec.msgpack.Decoder(list[Entry]).decode


def _to_bytes(packed: int) -> bytes:
    return packed.to_bytes((packed.bit_length() + 7) // 8, "little")


class Recorder:
    """Gathers histograms for the journal. Discard it if a transaction fails."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._bounds: dict[tuple[float, ...], tuple[int, struct.Struct]] = {}
        self._accounts: dict[Account, int] = {}
        self._entries: list[Entry] = []

    def add(self, time: float, account: Account, workload: Workload) -> None:
        """Record a workload's observations, which ended at `time`."""
        histograms = workload.ttft_seconds, workload.itl_seconds, workload.tpot_seconds
        start, number = periods.floor(time), self._accounts.get(account)
        for metric, histogram in zip(_METRICS_BY_ROLE[workload.role], histograms, strict=False):
            if histogram is None or metric is None:
                continue
            if number is None:
                pooled = account.pooled()._replace(plan="")
                number = self._accounts[account] = self._ledger.accounts.id(pooled)
            bounds, layout = self._bounds.get(histogram.bounds) or self._learn(histogram.bounds)
            if counts := layout.pack(*histogram.counts).rstrip(b"\0"):
                self._entries.append((start, number, metric, bounds, counts))

    def flush(self) -> None:
        """Append what was gathered to the journal. What is late for a closed month waits apart."""
        starts = {entry[0] for entry in self._entries}
        for month in closings.in_force(self._ledger, min(starts)) if starts else ():
            if late := [e for e in self._entries if month.since <= e[0] < month.until]:
                row = (month.since, msgspec.msgpack.encode(late))
                self._ledger.db.execute("INSERT INTO late_latency VALUES (?, ?)", row)
                self._entries = [e for e in self._entries if not month.since <= e[0] < month.until]
        if self._entries:
            entries = msgspec.msgpack.encode(self._entries)
            self._ledger.db.execute("INSERT INTO latency_journal VALUES (NULL, ?)", (entries,))
            self._entries.clear()
        if len(self._accounts) + len(self._bounds) > 200_000:
            self._accounts.clear()
            self._bounds.clear()

    def _learn(self, bounds: tuple[float, ...]) -> tuple[int, struct.Struct]:
        db, json = self._ledger.db, msgspec.json.encode(bounds)
        db.execute("INSERT OR IGNORE INTO bounds VALUES (NULL, ?)", (json,))
        (number,) = db.execute("SELECT id FROM bounds WHERE json = ?", (json,)).fetchone()
        self._bounds[bounds] = (number, struct.Struct(f"<{len(bounds) + 1}Q"))
        return self._bounds[bounds]


def journal(ledger: Ledger) -> Iterator[Entry]:
    """Yield the entries that are not in the tables yet."""
    for (entries,) in ledger.db.execute("SELECT entries FROM latency_journal"):
        yield from _decode_entries(entries)


def all_bounds(ledger: Ledger) -> dict[int, tuple[float, ...]]:
    """Return bucket bounds by id."""
    rows = ledger.db.execute("SELECT id, json FROM bounds")
    return {number: msgspec.json.decode(json, type=tuple[float, ...]) for number, json in rows}


def recorded_periods(ledger: Ledger, since: int, until: int, limit: int) -> list[int]:
    """Return the starts of the first periods in a range that have histograms."""
    query = "SELECT DISTINCT period FROM {} WHERE period >= ? AND period < ? ORDER BY 1 LIMIT ?"
    rows = ledger.archive.select("latency", since, until, query, (since, until, limit))
    return sorted({start for (start,) in rows})[:limit]


def pooled_accounts(ledger: Ledger) -> dict[int, Account]:
    """Return the accounts that histograms can be kept under, by id."""
    rows = ledger.db.execute("SELECT id FROM accounts WHERE host = ''").fetchall()
    numbers = [number for (number,) in rows]
    return dict(zip(numbers, ledger.accounts.many(numbers), strict=True))


def sheets_by_period(entries: Iterable[Entry]) -> dict[int, Sheet]:
    """Return the counts that reports read, by the start of their period."""
    found: dict[int, list[Entry]] = defaultdict(list)
    for entry in entries:
        if entry[2] != LatencyMetric.TPOT:
            found[entry[0]].append(entry)
    return {start: histogram_sheet(each) for start, each in found.items()}


def add(ledger: Ledger, entries: Iterable[Entry]) -> dict[tuple[int, int, int, int], int]:
    """Add entries to the table, but not to its rollup. Return their sums."""
    query = "SELECT counts FROM latency WHERE (period, account, metric, bounds) = (?, ?, ?, ?)"
    sums = _sums(entries)
    for key, packed in sums.items():
        row = ledger.db.execute(query, key).fetchone()
        counts = _to_bytes(packed + (int.from_bytes(row[0], "little") if row else 0))
        ledger.db.execute("REPLACE INTO latency VALUES (?, ?, ?, ?, ?)", (*key, counts))
    return sums


def fold(ledger: Ledger) -> None:
    """Empty the journal into the tables, inside a transaction."""
    added = ((*key, _to_bytes(packed)) for key, packed in add(ledger, journal(ledger)).items())
    rollups.add(ledger, rollups.LATENCY, sheets_by_period(added))
    ledger.db.execute("DELETE FROM latency_journal")


def _sums(entries: Iterable[Entry]) -> dict[tuple[int, int, int, int], int]:
    sums: dict[tuple[int, int, int, int], int] = defaultdict(int)
    for entry in entries:
        sums[entry[:4]] += int.from_bytes(entry[4], "little")
    return sums

"""What the ledger remembers of each run of each agent."""

import bisect

import msgspec
from msgspec import Struct

from fleet_collector.ledger import coverage
from fleet_collector.ledger.coverage import Source, Span
from fleet_collector.ledger.store import Ledger

# A stream is silent once it is unheard for both this long and this many of its intervals.
SILENT_SECONDS = 60.0
SILENT_INTERVALS = 3


class Run(Struct, array_like=True):
    """Live time that is booked but not yet in the coverage table.

    A steady agent only ever extends this, which saves a write per device per sample.
    """

    start_ms: int
    end_ms: int
    devices: list[int]


class Stream(Struct, array_like=True):
    """One epoch of one host."""

    epoch: str
    boot: str
    first_ms: int
    last_ms: int = 0  # zero until a sample is booked
    first_uptime: float | None = None
    last_uptime: float | None = None
    interval: float = 0.0
    backlog: int = 0
    heard: float = 0.0
    ranges: list[tuple[int, int]] = []  # of the sequences that need not be sent again
    run: Run | None = None

    @property
    def patience(self) -> float:
        """The seconds after which it counts as silent."""
        return max(SILENT_SECONDS, SILENT_INTERVALS * self.interval)

    def holds(self, seq: int) -> bool:
        """Tell whether a sequence was seen before."""
        if not self.ranges or seq > self.ranges[-1][1]:
            return False
        at = bisect.bisect_left(self.ranges, (seq + 1, 0))
        return at > 0 and seq <= self.ranges[at - 1][1]

    def mark(self, seq: int, oldest: int) -> None:
        """Record a sequence, and close the holes that the agent can no longer fill."""
        ranges = self.ranges
        if len(ranges) == 1 and ranges[0] == (1, seq - 1):
            ranges[0] = (1, seq)
            return
        merged: list[tuple[int, int]] = []
        for low, high in sorted([*ranges, (seq, seq), (1, oldest - 1)]):
            if merged and low <= merged[-1][1] + 1:
                merged[-1] = (merged[-1][0], max(high, merged[-1][1]))
            elif low <= high:
                merged.append((low, high))
        self.ranges = merged


_encode = msgspec.json.Encoder().encode
decode = msgspec.json.Decoder(Stream).decode


def load(ledger: Ledger, host: str) -> list[Stream]:
    """Return a host's streams, the one heard longest ago first."""
    query = "SELECT state FROM streams WHERE host = ? ORDER BY heard"
    return [decode(state) for (state,) in ledger.db.execute(query, (host,))]


def save(ledger: Ledger, streams: list[tuple[str, Stream]]) -> None:
    """Store streams, each with its host's name."""
    ledger.db.executemany(
        "REPLACE INTO streams VALUES (?, ?, ?, ?, ?)",
        [(host, each.epoch, each.heard, each.interval, _encode(each)) for host, each in streams],
    )


def close_run(ledger: Ledger, stream: Stream) -> None:
    """Move a stream's run into the coverage table. The caller saves the stream."""
    if run := stream.run:
        for device in run.devices if run.start_ms < run.end_ms else ():
            coverage.claim(ledger.db, device, Span(run.start_ms, run.end_ms, Source.LIVE))
        stream.run = None


def take_over(ledger: Ledger, host: str) -> None:
    """Make a host's coverage complete for a writer other than intake, in its transaction."""
    if streams := load(ledger, host):
        for stream in streams:
            close_run(ledger, stream)
        save(ledger, [(host, stream) for stream in streams])
    # Tells a running collector that what it has cached may be stale.
    ledger.put("takeovers", ledger.get("takeovers", 0) + 1)


def count_hosts(ledger: Ledger) -> tuple[int, int]:
    """Return how many live hosts are not retired, and how many of those are reporting."""
    query = (
        "SELECT count(*), total(heard >= ? - max(?, ? * interval)) FROM ("
        "SELECT max(heard) AS heard, interval, retired "
        "FROM streams JOIN hosts ON name = host GROUP BY host"
        ") WHERE retired IS NULL OR retired < heard"
    )
    limits = (ledger.clock(), SILENT_SECONDS, SILENT_INTERVALS)
    known, reporting = ledger.db.execute(query, limits).fetchone()
    return known, int(reporting)

"""What the ledger remembers of each run of each agent."""

from collections.abc import Iterator

import msgspec
from msgspec import Struct

from fleet_collector.ledger.store import Ledger
from fleet_core.ranges import Ranges

# A stream is silent once it is unheard for both this long and this many of its intervals.
SILENT_SECONDS = 60.0
SILENT_INTERVALS = 3
LONGEST_INTERVAL = 3600.0  # that an agent can be set to; a longer sample spans its downtime

FORK = "\x1f"  # after it, a clone's epoch names the clone's first device
_MAX_HOLES = 16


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
    seen: Ranges = msgspec.field(default_factory=Ranges)  # the sequences that need not come again
    run: Run | None = None
    shift_ms: int = 0  # how far its newest sample was moved from the host's clock
    # Uptime that a backlog may yet fill: from, until, and what to add to it to get the time.
    holes: list[tuple[int, int, int]] = []
    device: str = ""  # the first in its newest sample
    device_since: int = 0  # the sequence from which that has been so
    shared: bool = False  # its boot has streams under another host's name too

    @property
    def agent_epoch(self) -> str:
        """The epoch as the agent knows it."""
        return self.epoch.partition(FORK)[0]

    @property
    def last_seq(self) -> int:
        """The highest sequence seen."""
        return self.seen[-1][1] - 1 if self.seen else 0

    @property
    def ranges(self) -> tuple[tuple[int, int], ...]:
        """`seen` as an Ack gives it, with both ends included."""
        return tuple([(low, end - 1) for low, end in self.seen])

    @property
    def patience(self) -> float:
        """The seconds after which it counts as silent."""
        return max(SILENT_SECONDS, SILENT_INTERVALS * min(self.interval, LONGEST_INTERVAL))

    def note_hole(self, since_ms: int, until_ms: int, offset_ms: int) -> None:
        """Remember where in time a range of uptime lies, if the range is not empty."""
        if since_ms < until_ms:
            if self.holes and self.holes[-1][2] == offset_ms:
                low, high, _ = self.holes.pop()
                since_ms, until_ms = min(low, since_ms), max(high, until_ms)
            self.holes = [*self.holes, (since_ms, until_ms, offset_ms)][-_MAX_HOLES:]

    def hole_offset(self, uptime_ms: float) -> int | None:
        """Return what turns an uptime into a time, if it lies in one of this stream's holes."""
        return next((add for low, high, add in self.holes if low <= uptime_ms <= high), None)

    def holds(self, seq: int) -> bool:
        """Tell whether a sequence was seen before."""
        return seq <= self.last_seq and self.seen.holds(seq)

    def mark(self, seq: int, oldest: int) -> None:
        """Record a sequence, and close the holes that the agent can no longer fill."""
        if self.seen == [(1, seq)]:
            self.seen[0] = (1, seq + 1)
        else:
            self.seen = Ranges.union([*self.seen, (seq, seq + 1), (1, oldest)])


_encode = msgspec.json.Encoder().encode
decode = msgspec.json.Decoder(Stream, dec_hook=lambda _, pairs: Ranges(map(tuple, pairs))).decode


def load(ledger: Ledger, host: str) -> list[Stream]:
    """Return a host's streams, the one heard longest ago first."""
    query = "SELECT state FROM streams WHERE host = ? ORDER BY heard"
    return [decode(state) for (state,) in ledger.db.execute(query, (host,))]


def save(ledger: Ledger, streams: list[tuple[str, Stream]]) -> None:
    """Store streams, each with its host's name."""
    ledger.db.executemany(
        "INSERT INTO streams VALUES (?, ?, ?, ?, ?) "
        "ON CONFLICT DO UPDATE SET heard = ?3, interval = ?4, state = ?5",
        [(host, each.epoch, each.heard, each.interval, _encode(each)) for host, each in streams],
    )


def runs(ledger: Ledger) -> Iterator[tuple[str, Run]]:
    """Yield every open run with its host."""
    for host, state in ledger.db.execute("SELECT host, state FROM streams"):
        if run := decode(state).run:
            yield host, run


def hosts_of(ledger: Ledger, epoch: str) -> list[str]:
    """Return the first few hosts that have sent an epoch."""
    query = "SELECT host FROM streams WHERE epoch = ? LIMIT 8"
    return [host for (host,) in ledger.db.execute(query, (epoch,))]


def hosts_with(ledger: Ledger, device: str) -> list[str]:
    """Return the last few hosts that have reported a device."""
    query = "SELECT host FROM devices WHERE uuid = ? GROUP BY host ORDER BY max(id) DESC LIMIT 64"
    return [host for (host,) in ledger.db.execute(query, (device,))]


def forget(ledger: Ledger, host: str, epoch: str) -> None:
    """Delete a stream."""
    ledger.db.execute("DELETE FROM streams WHERE host = ? AND epoch = ?", (host, epoch))


def count_hosts(ledger: Ledger) -> tuple[int, int]:
    """Return how many live hosts are not retired, and how many of those are reporting."""
    query = (
        "SELECT count(*), total(heard >= ? - max(?, ? * min(interval, ?))) FROM ("
        "SELECT max(heard) AS heard, interval, retired "
        "FROM streams JOIN hosts ON name = host GROUP BY host"
        ") WHERE retired IS NULL OR retired < heard"
    )
    limits = (ledger.clock(), SILENT_SECONDS, SILENT_INTERVALS, LONGEST_INTERVAL)
    known, reporting = ledger.db.execute(query, limits).fetchone()
    return known, int(reporting)

"""Points that wait in the ledger for InfluxDB. Sending a batch again writes identical points."""

from enum import StrEnum
from typing import NamedTuple

from fleet_collector.ledger.schema import PERIOD
from fleet_collector.ledger.store import Ledger
from fleet_cost.usage import Account, Amounts

_BATCH_POINTS = 5000
_BATCH_BYTES = 4 * 2**20
_MAX_SET_ASIDE = 100


class Queue(StrEnum):
    """In the order that they are sent. A stuck queue does not hold up the others."""

    COST = "cost"  # never dropped
    EVENTS = "events"  # racks, alerts, latency, savings and the collector's health
    RAW = "raw"  # goes to the short retention


class QueueHead(NamedTuple):
    """The head of a queue."""

    queue: Queue
    last_id: int
    points: int
    body: bytes
    more: bool  # the queue goes on after it


class Depth(NamedTuple):
    """How much waits."""

    points: int
    size: int
    oldest: float | None


def take_unsent(ledger: Ledger, closed: int, limit: int) -> list[tuple[int, int, Account, Amounts]]:
    """Remove and return some changes to the books, each after its bucket's length and start.

    Those of an hour are left until `closed` is past its start.
    """
    ready = f"seconds <= {PERIOD} OR period < {closed}"
    query = f"SELECT * FROM unsent WHERE {ready} ORDER BY 1, 2, 3 LIMIT {limit}"
    if rows := ledger.db.execute(query).fetchall():
        delete = "DELETE FROM unsent WHERE (seconds, period, account) <= (?, ?, ?)"
        ledger.db.execute(f"{delete} AND ({ready})", rows[-1][:3])
    return [(row[0], row[1], ledger.accounts[row[2]], Amounts._make(row[3:])) for row in rows]


def put(ledger: Ledger, queue: Queue, body: bytes, points: int) -> None:
    """Queue lines of line protocol, inside a transaction."""
    if points:
        insert = "INSERT INTO outbox VALUES (NULL, ?, ?, ?, ?, ?)"
        ledger.db.execute(insert, (queue.value, ledger.clock(), points, len(body), body))


def put_lines(ledger: Ledger, queue: Queue, lines: list[str]) -> None:
    """Queue any number of lines, in batches that every server accepts."""
    lines = [line for line in lines if line]
    for at in range(0, len(lines), _BATCH_POINTS):
        some = lines[at : at + _BATCH_POINTS]
        put(ledger, queue, "".join(some).encode(), len(some))


def head(ledger: Ledger, queue: Queue) -> QueueHead | None:
    """Return the oldest points of a queue."""
    last_id = points = size = 0
    more = False
    with ledger.reading():
        query = "SELECT id, points, size FROM outbox WHERE queue = ? ORDER BY id"
        cursor = ledger.db.execute(query, (queue.value,))
        for number, count, length in cursor:
            if last_id and (points + count > _BATCH_POINTS or size + length > _BATCH_BYTES):
                more = True
                break
            last_id, points, size = number, points + count, size + length
        cursor.close()
        if not last_id:
            return None
        query = "SELECT body FROM outbox WHERE queue = ? AND id <= ? ORDER BY id"
        bodies = [body for (body,) in ledger.db.execute(query, (queue.value, last_id))]
    return QueueHead(queue, last_id, points, b"".join(bodies), more)


def remove(ledger: Ledger, queue: Queue, last_id: int) -> None:
    """Delete a queue's rows up to and including one."""
    ledger.db.execute("DELETE FROM outbox WHERE queue = ? AND id <= ?", (queue.value, last_id))


def set_aside(ledger: Ledger, error: str, body: bytes) -> None:
    """Keep points that the server refused for good, for an operator to look at."""
    insert = "INSERT INTO set_aside VALUES (NULL, ?, ?, ?)"
    number = ledger.db.execute(insert, (ledger.clock(), error, body)).lastrowid or 0
    ledger.db.execute("DELETE FROM set_aside WHERE id <= ?", (number - _MAX_SET_ASIDE,))


def depth(ledger: Ledger, queue: Queue | None = None) -> Depth:
    """Return how much waits in one queue, or in all."""
    query = "SELECT total(points), total(size), min(queued) FROM outbox"
    where, arguments = (" WHERE queue = ?", (queue.value,)) if queue else ("", ())
    points, size, oldest = ledger.db.execute(query + where, arguments).fetchone()
    return Depth(int(points), int(size), oldest)


def trim(ledger: Ledger, limit: int) -> int:
    """Drop the oldest raw points, then events, until the outbox fits. Return how many went."""
    excess, dropped = depth(ledger).size - limit, 0
    for queue in (Queue.RAW, Queue.EVENTS):
        last_id = 0
        query = "SELECT id, points, size FROM outbox WHERE queue = ? ORDER BY id"
        cursor = ledger.db.execute(query, (queue.value,))
        while excess > 0 and (row := cursor.fetchone()):
            last_id, dropped, excess = row[0], dropped + row[1], excess - row[2]
        cursor.close()
        remove(ledger, queue, last_id)
    if dropped:
        ledger.count({"influx_points_dropped": dropped})
    return dropped

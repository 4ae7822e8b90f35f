"""Imports. Each is a batch, whose facts count from the moment it is finished until it is undone."""

import contextlib
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from fleet_collector.ledger import books, facts, first_release, periods
from fleet_collector.ledger.adjustments import Cause
from fleet_collector.ledger.archive import live, moving
from fleet_collector.ledger.coverage import Claim
from fleet_collector.ledger.files import StorageError
from fleet_collector.ledger.schema import AGENTS, FIRST_IMPORTS, PERIOD
from fleet_collector.ledger.store import Ledger, let_others_write
from fleet_core.errors import InputError
from fleet_core.messages import MAX_INTERVAL_SECONDS
from fleet_core.units import DAY
from fleet_cost.terms import Terms


class Batch(Struct):
    """A row of the `batches` table. Times are Unix seconds."""

    id: int
    state: Literal["unfinished", "booked", "undone"]
    precedence: int  # positive if it replaces earlier imports
    terms: int  # those of the periods that it is the first to have data for
    source: str  # a file's name or a server's address
    format: str
    began: float | None
    since: float | None  # of its facts, once it has any
    until: float | None
    seconds: float  # the device time that it has readings for, whether or not they count
    cursor: str  # where its source is to go on, in the source's own terms

    @property
    def quarter_hours(self) -> tuple[int, int]:
        """Its range, widened to whole quarter hours."""
        return periods.floor(self.since or 0), periods.ceiling(self.until or 0)

    def claim(self, *, gap: bool = False) -> Claim:
        """Return the claim that its readings or its gaps have."""
        return Claim(not gap, self.precedence, self.id)


def begin(ledger: Ledger, source: str, kind: str, terms: Terms, *, replace: bool = False) -> int:
    """Start a batch, and return its id. Nothing booked under it counts before `finish`."""
    with ledger.writing():
        row = (books.register(ledger, terms), source, kind, ledger.clock())
        insert = "INSERT INTO batches VALUES (NULL, 'unfinished', 0, ?, ?, ?, ?, NULL, NULL, 0, '')"
        number = ledger.db.execute(insert, row).lastrowid or 0
        update = "UPDATE batches SET precedence = ? WHERE id = ?"
        ledger.db.execute(update, (number if replace else -number, number))
    return number


@contextlib.contextmanager
def whole_or_not(
    ledger: Ledger, source: str, kind: str, terms: Terms, *, replace: bool = False
) -> Iterator[int]:
    """Begin a batch that cannot resume, and leave nothing of it if the block fails."""
    number = begin(ledger, source, kind, terms, replace=replace)
    try:
        yield number
    except BaseException:
        with contextlib.suppress(StorageError):  # it then stays listed as unfinished
            undo(ledger, number)
            ledger.db.execute("DELETE FROM batches WHERE id = ?", (number,))
        raise


def has_remains(ledger: Ledger, number: int) -> bool:
    """Tell whether an undo was stopped before it had deleted all of a batch."""
    return bool(ledger.db.execute("SELECT 1 FROM coverage WHERE batch = ?", (number,)).fetchone())


def listing(ledger: Ledger) -> list[Batch]:
    """Return every import, oldest first."""
    rows = ledger.db.execute("SELECT * FROM batches WHERE id != ? ORDER BY id", (AGENTS,))
    return [Batch(*row) for row in rows]


def get(ledger: Ledger, number: int) -> Batch:
    """Return a batch."""
    if row := ledger.db.execute("SELECT * FROM batches WHERE id = ?", (number,)).fetchone():
        return Batch(*row)
    raise InputError(f"there is no batch {number}; see fleetctl imports list")


def extend(ledger: Ledger, number: int, since: float, until: float, seconds: float) -> None:
    """Note more facts of a batch."""
    ledger.db.execute(
        "UPDATE batches SET since = min(ifnull(since, ?1), ?1), "
        "until = max(ifnull(until, ?2), ?2), seconds = seconds + ?3 WHERE id = ?4",
        (since, until, seconds, number),
    )


def set_cursor(ledger: Ledger, number: int, cursor: str) -> None:
    """Store where a batch's source is to go on, in the transaction that books up to there."""
    ledger.db.execute("UPDATE batches SET cursor = ? WHERE id = ?", (cursor, number))


def use_current_terms(ledger: Ledger, number: int) -> None:
    """Have a batch that goes on taking facts price them as the collector now does."""
    ledger.db.execute("UPDATE batches SET terms = ? WHERE id = ?", (ledger.get("terms"), number))


def finish(ledger: Ledger, number: int) -> None:
    """Make all of a batch count at once. It may go on taking facts, which then count at once."""
    batch = get(ledger, number)
    kind, verb = ("replace", "Replacing import") if batch.precedence > 0 else ("import", "Import")
    with books.changing(ledger, Cause(kind, f"{verb} {_name(batch)}")):
        if (batch := get(ledger, number)).state == "undone":
            raise InputError(f"batch {number} was undone meanwhile, so nothing is booked")
        ledger.db.execute("UPDATE batches SET state = 'booked' WHERE id = ?", (number,))
        query = (
            "SELECT period, max(end_ms) / 1e3 FROM facts "
            "WHERE period >= ? AND period < ? AND batch = ? GROUP BY 1"
        )
        latest = dict(ledger.db.execute(query, (*_days(batch), number)))
        periods.touch(ledger, latest, imported_under=batch.terms)
        _unsettle(ledger, batch)


def undo(ledger: Ledger, number: int) -> None:
    """Take a batch off the books at once, then delete its facts. A stopped undo can run again.

    Its archived facts go when their periods are settled.
    """
    summed = number == FIRST_IMPORTS and ledger.get("summed_imports")
    if summed:
        moving.restore(ledger, *_days(get(ledger, number)))
    with books.changing(ledger, Cause("undo", f"Undo of import {_name(get(ledger, number))}")):
        batch = get(ledger, number)
        ledger.db.execute("UPDATE batches SET state = 'undone' WHERE id = ?", (number,))
        if batch.state == "booked":
            ledger.put("undos", ledger.get("undos", 0) + 1)
            if summed:
                live.restore(ledger, *_days(batch))
                first_release.forget_imports(ledger, *_days(batch))
            _find_latest(ledger, *_days(batch))
            _unsettle(ledger, batch)
    since, until = _days(batch)
    step = 4 * PERIOD
    for start in range(since, until, step):
        with ledger.writing():
            where = "period >= ? AND period < ? AND batch = ?"
            deleted = facts.delete(ledger, where, start, start + step, number)
        if deleted > 1000:
            let_others_write()
    with ledger.writing():
        for table in ("coverage", "batch_series"):
            ledger.db.execute(f"DELETE FROM {table} WHERE batch = ?", (number,))


_LATEST = """
UPDATE periods SET latest = max(ifnull(live, 0), (
    SELECT min(start + periods.seconds, ifnull(max(end_ms) / 1e3, 0)) FROM facts
    JOIN batches ON id = batch WHERE period = start AND state = 'booked'))
WHERE start >= ? AND start < ?"""


def _find_latest(ledger: Ledger, since: int, until: int) -> None:
    """Set when each period's last sample ended, from the facts that still count."""
    ledger.db.execute(_LATEST, (since, until))
    query = "SELECT period, batch, max(end_ms) / 1e3 FROM {} GROUP BY 1, 2"
    rows, booked = ledger.archive.query("facts", since, until, query), facts.booked(ledger)
    ledger.db.executemany(
        "UPDATE periods SET latest = max(latest, min(start + seconds, ?)) WHERE start = ?",
        [(end, start) for start, batch, end in rows if batch in booked],
    )


def _name(batch: Batch) -> str:
    source = batch.source
    return f"{batch.id} ({source.rpartition('/')[2] if source.startswith('/') else source})"


def _days(batch: Batch) -> tuple[int, int]:
    """Return the range in which a batch's periods start."""
    return periods.floor(batch.since or 0, DAY), periods.ceiling(batch.until or 0)


def _unsettle(ledger: Ledger, batch: Batch) -> None:
    """Mark for pricing the periods of a batch, and of other batches' facts that reach into them."""
    since, until = batch.since or 0, batch.until or 0
    update, reach = "UPDATE periods SET dirty = 1 WHERE start", MAX_INTERVAL_SECONDS + DAY
    ledger.db.execute(f"{update} + seconds > ? AND start < ?", (since, until))
    query = (
        "SELECT DISTINCT period FROM {} "
        "WHERE period >= ? AND period < ? AND end_ms > ? AND start_ms < ?"
    )
    for span in ((since - reach, since), (until, until + reach)):
        reaching = ledger.archive.select("facts", *span, query, (*span, since * 1000, until * 1000))
        ledger.db.executemany(f"{update} = ?", reaching)

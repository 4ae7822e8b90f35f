"""The per-minute history of each workload and rack, from which windows refill after a restart."""

import operator
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import msgspec

from fleet_collector.ledger.alerts import store
from fleet_collector.ledger.alerts.store import AlertsDb
from fleet_core.units import DAY, HOUR, MINUTE
from fleet_rules.fleet import Fleet
from fleet_rules.subjects import Rack, RackMinute, TrackedWorkload
from fleet_rules.windows import STEPS, Totals

KEEP = {"workload": 8 * DAY, "rack": 32 * DAY}
MAX_ROWS = 2_000_000  # of each table

_PRUNE_ROWS = 50_000
_FILL_ROWS = 2000  # in one transaction, which a running collector may have to wait for
# Samples do not come exactly on time, and a row every 70 seconds is not one a minute.
_DUE = MINUTE - 2

_FIELDS = ", ".join(Totals._fields)
_SUMS = ", ".join(f"total({field})" for field in Totals._fields)
# Minutes that the limit pushes out live on as hours, so that long windows can still be refilled.
# An hour's `time` is its end on the clock, and `last` the end of its last minute.
_SUM_INTO_HOURS = f"""
    INSERT INTO workload_hours
    SELECT (CAST(time / 3600 AS INTEGER) + 1) * 3600, subject, max(time), max(peak), {_SUMS}
    FROM workload_minutes WHERE time > ? AND time <= ? GROUP BY 1, 2
    ON CONFLICT DO UPDATE SET last = max(last, excluded.last), peak = max(peak, excluded.peak),
    {", ".join(f"{field} = {field} + excluded.{field}" for field in Totals._fields)}"""
_WINDOW_STEPS = f"""
    SELECT subject, min(time - seconds), max(time), max(peak), {_SUMS} FROM (
        SELECT time, subject, peak, {_FIELDS} FROM workload_minutes WHERE time > ?1 AND time <= ?2
        UNION ALL
        SELECT last, subject, peak, {_FIELDS} FROM workload_hours
        WHERE time > ?1 AND last > ?1 AND last <= ?2
    ) GROUP BY subject, CAST(time / ?3 AS INTEGER) ORDER BY subject, 2"""


class History:
    """Gathers rows, and writes them in batches."""

    def __init__(self, db: AlertsDb) -> None:
        self._db = db
        self._ids: dict[tuple[str, str], int] = {}
        self._workloads: list[tuple[TrackedWorkload, float, tuple[float, ...]]] = []
        self._racks: list[tuple[Rack, RackMinute]] = []
        self._written = 0
        self._pruned_at = self._listed_at = 0.0

    def __len__(self) -> int:
        return len(self._workloads) + len(self._racks)

    def note_workloads(self, workloads: Iterable[TrackedWorkload], *, due: float = _DUE) -> None:
        """Take a row from each workload whose last is `due` seconds old."""
        for each in workloads:
            if each.last - each.saved_at >= due and each.totals is not each.saved:
                peak = max(each.unsaved_peak, each.peak)
                row = (peak, *map(operator.sub, each.totals, each.saved))
                self._workloads.append((each, each.last, row))
                each.saved, each.saved_at, each.unsaved_peak = each.totals, each.last, 0.0

    def note_racks(
        self, racks: Iterable[Rack], now: float, *, due: float = _DUE
    ) -> list[tuple[Rack, RackMinute]]:
        """Take a row from each rack whose last is `due` seconds old, and return the new rows."""
        ready = [rack for rack in racks if abs(now - rack.saved_at) >= due]
        rows = [(rack, row) for rack in ready if (row := rack.close_minute(now))]
        self._racks += rows
        return rows

    def fill_in(self, rack: Rack, row: RackMinute, seconds: float, now: float) -> None:
        """Take a row of a rack's past, unless a row that ends inside its `seconds` exists."""
        query = "SELECT 1 FROM rack_minutes WHERE time > ? AND time < ? AND subject = ?"
        inside = (row.time - seconds, row.time, self._id("rack", rack, now))
        if not self._db.execute(query, inside).fetchone():
            self._racks.append((rack, row))
            self._db.execute("REPLACE INTO filled_in VALUES (?, ?)", inside[1:])

    def write(self, now: float) -> None:
        """Write the gathered rows, inside the caller's transaction."""
        if abs(now - self._listed_at) >= DAY:
            self._listed_at = now
            self._ids.clear()
        workloads = [(t, self._id("workload", w, now), *row) for w, t, row in self._workloads]
        racks = [(row[0], self._id("rack", rack, now), *row[1:]) for rack, row in self._racks]
        for scope, rows in (("workload", workloads), ("rack", racks)):
            if rows:
                marks = ", ".join("?" * len(rows[0]))
                self._db.executemany(f"REPLACE INTO {scope}_minutes VALUES ({marks})", rows)
        self._written += len(self)
        self._workloads, self._racks = [], []

    def abandon(self) -> None:
        """Drop the gathered rows after a failed write, with the ids that it handed out."""
        self._workloads, self._racks = [], []
        self._ids.clear()

    def claim_pruning(self, now: float) -> bool:
        """Tell whether it is time to prune, and if so count from now to the next time."""
        if self._written < _PRUNE_ROWS and abs(now - self._pruned_at) < 6 * HOUR:
            return False
        self._written, self._pruned_at = 0, now
        return True

    def prune(self, now: float) -> None:
        """Delete old rows."""
        for scope, keep in KEEP.items():
            horizon = self._horizon(f"{scope}_minutes", now - keep)
            if scope == "workload":
                self._db.execute(_SUM_INTO_HOURS, (now - keep, horizon))
                oldest = self._horizon("workload_hours", now - keep)
                self._db.execute("DELETE FROM workload_hours WHERE time <= ?", (oldest,))
            self._db.execute(f"DELETE FROM {scope}_minutes WHERE time <= ?", (horizon,))
            stale = (scope, now - keep - 2 * DAY)
            self._db.execute("DELETE FROM subjects WHERE scope = ? AND seen < ?", stale)
        self._db.execute("DELETE FROM filled_in WHERE time <= ?", (now - KEEP["rack"],))

    def _horizon(self, table: str, expiry: float) -> float:
        """Return the time up to which a table's rows are too old, or too many."""
        query = f"SELECT time FROM {table} ORDER BY time DESC LIMIT 1 OFFSET ?"
        (surplus,) = self._db.execute(query, (MAX_ROWS,)).fetchone() or (0,)
        return float(max(surplus, expiry))

    def _id(self, scope: str, subject: TrackedWorkload | Rack, now: float) -> int:
        if (number := self._ids.get((scope, subject.key))) is None:
            (number,) = self._db.execute(
                "INSERT INTO subjects VALUES (NULL, ?, ?, ?, ?) ON CONFLICT DO UPDATE "
                "SET labels = excluded.labels, seen = max(seen, excluded.seen) RETURNING id",
                (scope, subject.key, msgspec.json.encode(dict(subject.labels)), now),
            ).fetchall()[0]
            self._ids[scope, subject.key] = number
        return number


def fill_in_racks(state_dir: Path, rows: list[tuple[Rack, RackMinute]], seconds: float) -> None:
    """Store rows that each cover `seconds`, except where a rack has live history of that time."""
    now = time.time()
    for at in range(0, len(rows), _FILL_ROWS):
        with store.writing(state_dir) as db:
            writer = History(db)
            for rack, row in rows[at : at + _FILL_ROWS]:
                writer.fill_in(rack, row, seconds, now)
            writer.write(now)


def delete_filled_in(db: AlertsDb, since: float, until: float) -> None:
    """Delete the rows that `fill_in_racks` stored for a range."""
    rows = "FROM filled_in WHERE time > ? AND time <= ?"
    db.execute(
        f"DELETE FROM rack_minutes WHERE (time, subject) IN (SELECT * {rows})", (since, until)
    )
    db.execute(f"DELETE {rows}", (since, until))


def subjects(db: AlertsDb, scope: str) -> dict[int, tuple[str, dict[str, str]]]:
    """Return the key and labels of each workload or rack that has history, by its number."""
    rows = db.execute("SELECT id, key, labels FROM subjects WHERE scope = ?", (scope,))
    return {number: (key, msgspec.json.decode(labels)) for number, key, labels in rows}


def rack_minutes(db: AlertsDb, since: float, until: float) -> Iterator[tuple[int, RackMinute]]:
    """Yield the rows that end in a range, oldest first, each with its subject's number."""
    query = "SELECT * FROM rack_minutes WHERE time > ? AND time <= ? ORDER BY time"
    for end, number, *rest in db.execute(query, (since, until)):
        yield number, RackMinute(end, *rest)


def rack_watts(
    db: AlertsDb, number: int, since: float, until: float
) -> tuple[float | None, float | None]:
    """Return one rack's mean and highest draw in a range."""
    query = (
        "SELECT avg(watts), max(peak_watts) FROM rack_minutes "
        "WHERE time > ? AND time <= ? AND subject = ?"
    )
    mean, peak = db.execute(query, (since, until, number)).fetchone()
    return mean, peak


def rack_summaries(db: AlertsDb, since: float, until: float) -> dict[int, RackMinute]:
    """Return each rack's last row in a range, with the whole range's peaks and seconds."""
    # With one max() in the list, SQLite takes the bare columns from the row that has the maximum.
    rows = "FROM rack_minutes WHERE time > ?1 AND time <= ?2 GROUP BY subject"
    query = f"""
        SELECT subject, {", ".join(RackMinute._fields)} FROM (
            SELECT subject, max(time) AS time, watts, source, complete, hosts, silent_hosts {rows}
        ) JOIN (
            SELECT subject, max(peak_watts) AS peak_watts, max(host_watts) AS host_watts,
                total(device_s) AS device_s, total(throttled_s) AS throttled_s,
                total(thermal_s) AS thermal_s {rows}
        ) USING (subject)"""
    return {number: RackMinute(*row) for number, *row in db.execute(query, (since, until))}


def rack_peaks(
    db: AlertsDb, since: float, until: float, step: int
) -> dict[tuple[str, str], dict[int, float]]:
    """Return each rack's highest reading by the start of a step, by its site and name."""
    racks = {n: (at.get("site", ""), at["rack"]) for n, (_, at) in subjects(db, "rack").items()}
    # A row ends at its time, a moment after the sample that it was taken from.
    query = (
        "SELECT subject, CAST((time - 30) / ?3 AS INTEGER) * ?3, max(peak_watts) FROM rack_minutes "
        "WHERE time > ?1 AND time <= ?2 GROUP BY 1, 2"
    )
    found: dict[tuple[str, str], dict[int, float]] = defaultdict(dict)
    for number, start, watts in db.execute(query, (since, until, step)):
        if number in racks:
            found[racks[number]][start] = watts
    return found


def workload_minutes(
    db: AlertsDb, since: float, until: float
) -> Iterator[tuple[float, int, tuple[float, Totals]]]:
    """Yield the rows that end in a range, oldest first: the end, subject, and peak and totals."""
    query = "SELECT * FROM workload_minutes WHERE time > ? AND time <= ? ORDER BY time"
    for row in db.execute(query, (since, until)):
        yield row[0], row[1], (row[2], Totals._make(row[3:]))


def workloads_at(db: AlertsDb, moment: float) -> list[tuple[dict[str, str], Totals]]:
    """Return the labels and totals of each workload's minute that holds a moment."""
    query = (
        f"SELECT labels, {_FIELDS} FROM workload_minutes "
        "JOIN subjects ON id = subject WHERE time > ?1 AND time - seconds <= ?1"
    )
    rows = db.execute(query, (moment,))
    return [(msgspec.json.decode(labels), Totals._make(row)) for labels, *row in rows]


def refill(db: AlertsDb, fleet: Fleet, lengths: Iterable[float], now: float) -> None:
    """Rebuild the fleet's windows of some lengths. All of its history must have been written."""
    known = {n: fleet.workloads.get(key) for n, (key, _) in subjects(db, "workload").items()}
    for length in lengths:
        step = length / STEPS
        steps: dict[int, list[tuple[float, ...]]] = defaultdict(list)
        for number, *row in db.execute(_WINDOW_STEPS, (now - length - step, now + MINUTE, step)):
            steps[number].append(tuple(row))
        for number, rows in steps.items():
            if workload := known.get(number):
                workload.refill(length, rows)


def recall_peaks(db: AlertsDb, racks: Mapping[str, Rack], now: float) -> None:
    """Give each rack its peak of the last day."""
    query = (
        "SELECT key, max(peak_watts) FROM rack_minutes JOIN subjects ON id = subject "
        "WHERE time > ? GROUP BY subject"
    )
    for key, peak in db.execute(query, (now - DAY,)):
        if key in racks:
            racks[key].reach(peak, now)

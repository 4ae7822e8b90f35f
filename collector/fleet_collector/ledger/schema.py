"""The ledger's tables. A released step is never edited; a change is a new step."""

from collections.abc import Sequence

FILE = "ledger.db"
PERIOD = 900

_USAGE = """
    busy_s REAL, idle_s REAL, unobserved_s REAL, measured_j REAL, measured_s REAL,
    unmetered_busy_s REAL, unmetered_idle_s REAL, host_j REAL, host_s REAL, throttled_s REAL,
    memory_fraction_s REAL, memory_s REAL, input_tokens INTEGER, input_s REAL,
    cached_tokens INTEGER, cached_s REAL, output_tokens INTEGER, output_s REAL,
    requests INTEGER, requests_s REAL, units INTEGER, units_s REAL, peak_memory_fraction REAL"""

_AMOUNTS = f"""
    busy_cost REAL, idle_cost REAL, unobserved_cost REAL, prepaid_cost REAL, list_cost REAL,
    unpriced_s REAL, list_priced_s REAL, modelled_j REAL, modelled_s REAL, facility_j REAL,
    carbon_g REAL, carbon_s REAL, metered_output_tokens REAL, {_USAGE}"""

_LATENCY = """
    period INTEGER, account INTEGER, metric INTEGER, bounds INTEGER, counts BLOB,
    PRIMARY KEY (period, account, metric, bounds)"""

_VERSION_1 = f"""
CREATE TABLE meta (key TEXT PRIMARY KEY, value);
INSERT INTO meta VALUES ('id', lower(hex(randomblob(6))));
CREATE TABLE counters (name TEXT PRIMARY KEY, value);

CREATE TABLE terms (id INTEGER PRIMARY KEY, json BLOB);
CREATE TABLE periods (
    start INTEGER PRIMARY KEY, seconds INTEGER, terms INTEGER, dirty INTEGER, latest REAL);
CREATE INDEX dirty_periods ON periods (start) WHERE dirty;

CREATE TABLE series (
    id INTEGER PRIMARY KEY, host TEXT, site TEXT, rack TEXT, team TEXT, accelerator TEXT,
    host_devices INTEGER, workload TEXT, workload_team TEXT, model TEXT, purpose TEXT, role TEXT,
    precision TEXT, unit TEXT, imported INTEGER);
CREATE INDEX series_by_host ON series (host, workload);
CREATE TABLE models (folded TEXT PRIMARY KEY, spelling TEXT);
CREATE TABLE usage (period INTEGER, series INTEGER, {_USAGE},
    PRIMARY KEY (period, series)) WITHOUT ROWID;

CREATE TABLE accounts (
    id INTEGER PRIMARY KEY, site TEXT, rack TEXT, host TEXT, team TEXT, workload TEXT, model TEXT,
    accelerator TEXT, purpose TEXT, precision TEXT, unit TEXT, plan TEXT, output TEXT);
CREATE INDEX accounts_by_host ON accounts (host, workload);
CREATE TABLE books (period INTEGER, account INTEGER, {_AMOUNTS},
    PRIMARY KEY (period, account)) WITHOUT ROWID;
CREATE TABLE books_daily (period INTEGER, account INTEGER, {_AMOUNTS},
    PRIMARY KEY (period, account)) WITHOUT ROWID;
CREATE TABLE books_pooled (period INTEGER, account INTEGER, {_AMOUNTS},
    PRIMARY KEY (period, account)) WITHOUT ROWID;

CREATE TABLE bounds (id INTEGER PRIMARY KEY, json BLOB UNIQUE);
CREATE TABLE latency_journal (id INTEGER PRIMARY KEY, entries BLOB);
CREATE TABLE latency ({_LATENCY}) WITHOUT ROWID;
CREATE TABLE latency_daily ({_LATENCY}) WITHOUT ROWID;

CREATE TABLE hosts (name TEXT PRIMARY KEY, details BLOB, presence TEXT, retired REAL);
CREATE TABLE streams (
    host TEXT, epoch TEXT, heard REAL, interval REAL, state BLOB,
    PRIMARY KEY (host, epoch)) WITHOUT ROWID;
CREATE TABLE devices (
    id INTEGER PRIMARY KEY, host TEXT, site TEXT, uuid TEXT, number INTEGER, name TEXT);
CREATE INDEX devices_by_host ON devices (host);
CREATE TABLE coverage (
    device INTEGER, start_ms INTEGER, end_ms INTEGER, source INTEGER, series INTEGER,
    PRIMARY KEY (device, end_ms)) WITHOUT ROWID;

CREATE TABLE unsent (seconds INTEGER, period INTEGER, account INTEGER, {_AMOUNTS},
    PRIMARY KEY (seconds, period, account)) WITHOUT ROWID;
CREATE TABLE outbox (
    id INTEGER PRIMARY KEY AUTOINCREMENT, queue TEXT, queued REAL, points INTEGER, size INTEGER,
    body BLOB);
CREATE INDEX outbox_by_queue ON outbox (queue, id, points, size, queued);
CREATE TABLE set_aside (id INTEGER PRIMARY KEY, time REAL, error TEXT, body BLOB)
"""

_VERSION_2 = """
ALTER TABLE series ADD COLUMN simulated INTEGER DEFAULT 0;
ALTER TABLE series ADD COLUMN labels TEXT DEFAULT '[]';
ALTER TABLE series ADD COLUMN workload_labels TEXT DEFAULT '[]';
ALTER TABLE accounts ADD COLUMN simulated INTEGER DEFAULT 0;
ALTER TABLE accounts ADD COLUMN labels TEXT DEFAULT '[]'
"""

STEPS = [_VERSION_1, _VERSION_2]


def placeholders(count: int) -> str:
    """Return '?, ?, ...'."""
    return ", ".join("?" * count)


def adding(table: str, keys: int, fields: tuple[str, ...]) -> str:
    """Return the statement that adds a row of amounts, after `keys` key columns, to a table."""
    sums = ", ".join(f"{field} = {field} + excluded.{field}" for field in fields[:-1])
    return (
        f"INSERT INTO {table} VALUES ({placeholders(keys + len(fields))}) "
        f"ON CONFLICT DO UPDATE SET {sums}, {fields[-1]} = max({fields[-1]}, excluded.{fields[-1]})"
    )


def summing(fields: Sequence[str], only: Sequence[str] | None = None) -> str:
    """Return the select list that totals amounts, with zero for those not in `only`.

    TOTAL, unlike SUM, cannot overflow, and it is exact for counts below 2**53.
    """
    sums = [*(f"total({field})" for field in fields[:-1]), f"max({fields[-1]})"]
    return ", ".join(
        term if only is None or field in only else "0.0"
        for field, term in zip(fields, sums, strict=True)
    )

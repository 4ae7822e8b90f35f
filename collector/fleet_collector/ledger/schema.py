"""The ledger's tables. A released step is never edited; a change is a new step."""

from collections.abc import Sequence

FILE = "ledger.db"
PERIOD = 900
FOREVER = 2**40
# Ids of batches: of all that agents report, and of all imports made under format 1, if any were.
AGENTS, FIRST_IMPORTS = 0, 1
ADJUSTED = -PERIOD  # stands for the length of a bucket that holds adjustments, in `unsent`
LONG_MS = 86_400_000  # coverage that is longer has an index of its own
# For a value that is a JSON array. DuckDB has the same for archived rows, of integers only.
LISTED = "IN (SELECT value FROM json_each(?))"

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

_COLUMNS = ", ".join(column.split()[0] for column in _USAGE.split(","))
_LABELS = """host, site, rack, team, accelerator, host_devices, workload, workload_team, model,
    purpose, role, precision, unit, imported"""
# `upgrade` fills these before the step below runs.
UPGRADE_TABLES = f"""
CREATE TABLE IF NOT EXISTS upgraded_days (day INTEGER PRIMARY KEY, books TEXT);
CREATE TABLE IF NOT EXISTS upgraded_rows (
    period INTEGER, series INTEGER, beyond INTEGER, inside INTEGER, {_USAGE},
    PRIMARY KEY (period, series, inside)) WITHOUT ROWID"""

# Version 1 booked unused capacity as unobserved time on no host. It gets accounts of its own.
_OWNER = "site, rack, host, team, workload, model, accelerator, purpose, precision, unit, plan"
_FIGURES = _AMOUNTS.replace(",", " ").split()[::2]
_MOVE = "".join(
    f"""
INSERT INTO {table} SELECT period / {step} * {step}, {account},
    {", ".join(f"{sign}total({name})" for name in _FIGURES)} FROM moved GROUP BY 1, 2
    ON CONFLICT DO UPDATE SET {", ".join(f"{n} = {n} + excluded.{n}" for n in _FIGURES)};"""
    for table, step in (("books_pooled", 1), ("books_daily", 86400))
    for account, sign in (("account", "-"), ("unused", ""))
)
_NAME_UNUSED = f"""
INSERT INTO accounts ({_OWNER}, output) SELECT {_OWNER}, 'unused' FROM accounts
    WHERE host = '' AND workload = '' AND output = '' AND plan IN ('committed', 'owned');
CREATE TABLE moved AS SELECT books.*, new.id AS unused FROM accounts AS new
    JOIN accounts AS old USING ({_OWNER}) CROSS JOIN periods
    CROSS JOIN books ON period = start AND account = old.id
    WHERE new.output = 'unused' AND old.output = '' AND latest > start;
{_MOVE}
DELETE FROM books WHERE (period, account) IN (SELECT period, account FROM moved);
INSERT INTO books SELECT period, unused, {", ".join(_FIGURES)} FROM moved;
DROP TABLE moved"""

# Version 1 kept a site's provider only in the terms. It becomes a label of the site's accounts.
_NAME_PROVIDERS = """
WITH sites AS (
    SELECT sites.key AS name, ifnull(json_extract(sites.value, '$.provider'), '') AS provider
    FROM terms, json_each(CAST(terms.json AS TEXT), '$.sites') AS sites
    WHERE terms.id = (SELECT value FROM meta WHERE key = 'terms'))
UPDATE accounts SET labels = ifnull((
    SELECT iif(provider = '', '[]', json_array(json_array('provider', provider))) FROM sites
    WHERE name = site COLLATE NOCASE OR name = '' ORDER BY name DESC LIMIT 1), '[]')"""

# Version 1 included both ends in a stream's ranges of sequences.
_HALF_OPEN_SEQUENCES = """
UPDATE streams SET state = CAST(json_set(CAST(state AS TEXT), '$[9]', json((
    SELECT json_group_array(
        json_array(json_extract(value, '$[0]'), json_extract(value, '$[1]') + 1))
    FROM json_each(CAST(state AS TEXT), '$[9]')))) AS BLOB)"""

_CLOSED_MONTHS = f"""
CREATE TABLE closings (
    id INTEGER PRIMARY KEY, month TEXT, tz TEXT, since INTEGER, until INTEGER, currency TEXT,
    terms INTEGER, sharing BLOB, doubts BLOB, cost REAL, closed_at REAL, closed_by TEXT,
    reason TEXT, reopened_at REAL, reopened_by TEXT, reopening_reason TEXT);
CREATE TABLE closed_rows (period INTEGER, account INTEGER, {_AMOUNTS},
    PRIMARY KEY (period, account)) WITHOUT ROWID;
CREATE TABLE adjustments (
    id INTEGER PRIMARY KEY, posted INTEGER, closing INTEGER, kind TEXT, text TEXT, currency TEXT,
    UNIQUE (posted, closing, kind, text, currency));
CREATE TABLE adjusted_rows (adjustment INTEGER, account INTEGER, {_AMOUNTS},
    PRIMARY KEY (adjustment, account)) WITHOUT ROWID;
CREATE TABLE reopened_periods (period INTEGER PRIMARY KEY);
CREATE TABLE pending_causes (period INTEGER PRIMARY KEY, kind TEXT, text TEXT);
CREATE TABLE late_latency (period INTEGER, entries BLOB)"""

# A period's digests are of its rows as they were copied, for each stage at which they are deleted.
_ARCHIVE = """
CREATE TABLE archive_files (
    name TEXT PRIMARY KEY, day INTEGER, holds TEXT, version INTEGER, periods INTEGER, rows INTEGER,
    last_job INTEGER, bytes INTEGER, sha256 TEXT);
CREATE INDEX archive_files_by_day ON archive_files (holds, day);
CREATE TABLE archived_periods (
    period INTEGER PRIMARY KEY, stage INTEGER, detail_digest BLOB, rest_digest BLOB)"""

_VERSION_2 = f"""
CREATE INDEX streams_by_epoch ON streams (epoch);
{_HALF_OPEN_SEQUENCES};
ALTER TABLE series ADD COLUMN simulated INTEGER DEFAULT 0;
ALTER TABLE series ADD COLUMN labels TEXT DEFAULT '[]';
ALTER TABLE series ADD COLUMN workload_labels TEXT DEFAULT '[]';
ALTER TABLE series ADD COLUMN beyond INTEGER DEFAULT 0;
ALTER TABLE accounts ADD COLUMN simulated INTEGER DEFAULT 0;
ALTER TABLE accounts ADD COLUMN labels TEXT DEFAULT '[]';
ALTER TABLE periods ADD COLUMN live REAL;
UPDATE periods SET live = latest;
INSERT INTO meta SELECT 'summed_until', max(start + seconds) FROM periods GROUP BY NULL;
INSERT INTO meta SELECT 'collected', 1 FROM hosts LIMIT 1;
INSERT INTO meta SELECT 'simulated_until', max(latest) FROM periods
    WHERE EXISTS (SELECT 1 FROM counters WHERE name = 'simulated_samples') GROUP BY NULL;
DROP INDEX devices_by_host;
CREATE INDEX devices_by_host ON devices (host COLLATE NOCASE);
CREATE INDEX devices_by_uuid ON devices (uuid);

CREATE TABLE batches (
    id INTEGER PRIMARY KEY, state TEXT, precedence INTEGER, terms INTEGER, source TEXT,
    format TEXT, began REAL, since REAL, until REAL, seconds REAL, cursor TEXT);
INSERT INTO batches VALUES ({AGENTS}, 'booked', {2**62}, 0, 'agents', '', NULL, NULL, NULL, 0, '');
INSERT INTO batches SELECT {FIRST_IMPORTS}, 'booked', -{FIRST_IMPORTS}, 0,
    'all imports from before the upgrade', 'sums', NULL, min(start_ms) / 1e3, max(end_ms) / 1e3,
    total(end_ms - start_ms) / 1e3, '' FROM coverage WHERE source = 2 GROUP BY NULL;
INSERT INTO meta SELECT 'summed_imports', 1 FROM batches WHERE id = {FIRST_IMPORTS};
CREATE TABLE bodies (id INTEGER PRIMARY KEY, digest BLOB UNIQUE, uses INTEGER, facts BLOB);
CREATE TABLE facts (
    period INTEGER, host TEXT, batch INTEGER, body INTEGER, gap INTEGER, start_ms INTEGER,
    end_ms INTEGER, PRIMARY KEY (period, host, batch, body, gap)) WITHOUT ROWID;
CREATE TABLE peaks (
    period INTEGER, of_facts INTEGER, series INTEGER, devices REAL, seconds REAL,
    PRIMARY KEY (period, of_facts, series)) WITHOUT ROWID;
{_NAME_UNUSED};

ALTER TABLE coverage RENAME TO coverage_1;
CREATE TABLE coverage (
    device INTEGER, batch INTEGER, gap INTEGER, start_ms INTEGER, end_ms INTEGER, series INTEGER,
    PRIMARY KEY (device, end_ms, batch, gap, series)) WITHOUT ROWID;
INSERT INTO coverage SELECT device, iif(source = 2, {FIRST_IMPORTS}, {AGENTS}), source = 1,
    start_ms, end_ms, series FROM coverage_1;
DROP TABLE coverage_1;
CREATE INDEX long_coverage ON coverage (device, end_ms) WHERE end_ms - start_ms > {LONG_MS};
{UPGRADE_TABLES};
INSERT INTO series ({_LABELS}, beyond) SELECT DISTINCT {_LABELS}, upgraded_rows.beyond
    FROM upgraded_rows JOIN series ON id = series;
REPLACE INTO usage SELECT period, iif(inside, series, (
    SELECT id FROM series WHERE ({_LABELS}, beyond) = (
        SELECT {_LABELS}, upgraded_rows.beyond FROM series WHERE id = upgraded_rows.series))),
    {_COLUMNS} FROM upgraded_rows;
DROP TABLE upgraded_rows;
DROP TABLE upgraded_days;

{_NAME_PROVIDERS};
{_CLOSED_MONTHS};
{_ARCHIVE};

CREATE TABLE batch_series (
    series INTEGER, batch INTEGER, PRIMARY KEY (series, batch)) WITHOUT ROWID;
INSERT INTO batch_series SELECT id, {FIRST_IMPORTS} FROM series WHERE imported;
CREATE VIEW series_in_use AS SELECT * FROM series WHERE NOT imported OR EXISTS (
    SELECT 1 FROM batch_series JOIN batches ON batches.id = batch
    WHERE batch_series.series = series.id AND state = 'booked');

CREATE TABLE reconciliations (month TEXT PRIMARY KEY, json BLOB);
CREATE TABLE invoices (
    id INTEGER PRIMARY KEY, month TEXT, since INTEGER, until INTEGER, replaced_by INTEGER,
    digest BLOB, source TEXT, json BLOB);

CREATE TABLE jobs (
    id INTEGER PRIMARY KEY, scheduler TEXT, job_id TEXT, name TEXT, workload TEXT, namespace TEXT,
    user TEXT, kind TEXT, slice TEXT, exempt_until_ms INTEGER, alias TEXT, outcome TEXT,
    controller TEXT);
CREATE INDEX jobs_by_id ON jobs (job_id);
CREATE INDEX pods_by_name ON jobs (name) WHERE +scheduler = 'kubernetes';
CREATE INDEX jobs_by_alias ON jobs (alias) WHERE alias != '';
CREATE TABLE job_usage (
    period INTEGER, of_facts INTEGER, job INTEGER, series INTEGER, first_ms INTEGER,
    {_USAGE.partition(", input_tokens")[0]}, peak_memory_fraction REAL, last_ms INTEGER,
    worked_ms INTEGER, held REAL, active REAL, busiest REAL, estimated INTEGER,
    PRIMARY KEY (period, of_facts, job, series)) WITHOUT ROWID;
CREATE INDEX usage_by_job ON job_usage (job);
CREATE TABLE job_names (name TEXT PRIMARY KEY, day INTEGER) WITHOUT ROWID;
CREATE INDEX job_names_by_day ON job_names (day);

CREATE TABLE rollups (
    kind TEXT, whole INTEGER, since INTEGER, parted INTEGER, closed BLOB, body BLOB,
    PRIMARY KEY (kind, whole, since));

CREATE TABLE savings (id TEXT PRIMARY KEY, json BLOB);

CREATE TABLE host_readings (host TEXT PRIMARY KEY, time REAL, body BLOB);
CREATE TABLE device_history (
    period INTEGER, host TEXT, body BLOB, PRIMARY KEY (period, host)) WITHOUT ROWID
"""

STEPS = [_VERSION_1, _VERSION_2]


def placeholders(count: int) -> str:
    """Return '?, ?, ...'."""
    return ", ".join("?" * count)


def adding(table: str, keys: int, fields: tuple[str, ...]) -> str:
    """Return the statement that adds a row of amounts, after `keys` key columns, to a table."""
    return f"INSERT INTO {table} VALUES ({placeholders(keys + len(fields))}) {else_adding(fields)}"


def else_adding(fields: tuple[str, ...]) -> str:
    """Return the end of an INSERT that adds amounts to any row that is there."""
    sums = ", ".join(f"{field} = {field} + excluded.{field}" for field in fields[:-1])
    return (
        f"ON CONFLICT DO UPDATE SET {sums}, {fields[-1]} = max({fields[-1]}, excluded.{fields[-1]})"
    )


def summing(fields: Sequence[str]) -> str:
    """Return the select list that totals amounts.

    TOTAL, unlike SUM, cannot overflow, and it is exact for counts below 2**53.
    """
    return ", ".join([*(f"total({field})" for field in fields[:-1]), f"max({fields[-1]})"])

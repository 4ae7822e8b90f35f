"""A cloud's billing export, of any size. DuckDB reads it once, and keeps only sums."""

import glob
import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from fleet_collector.ingest.bills import dialects
from fleet_collector.ingest.bills.dialects import DIALECTS, Columns, Dialect, column_key
from fleet_collector.ingest.bills.request import BillRequest
from fleet_collector.ingest.bills.selection import select_bill
from fleet_core.errors import InputError
from fleet_cost.invoices.lines import Bill
from fleet_cost.sheets.sheet import first_lines

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_MAX_THREADS = 4  # each has buffers of its own

_SET_UP = """
SET TimeZone = 'UTC';
CREATE MACRO refuse(cell, file, name, what) AS
    error(format('{}: {} ''{}'' is not {}; export the bill again', file, name, cell[:60], what));
CREATE MACRO checked_number(cell, file, name) AS CASE WHEN cell IS NULL THEN NULL
    WHEN abs(try_cast(cell AS DOUBLE)) < 1e15 THEN cell::DOUBLE
    ELSE refuse(cell, file, name, 'a number like 1234.5') END;
CREATE MACRO checked_time(cell, file) AS CASE WHEN cell IS NULL THEN NULL ELSE coalesce(
    if(cell[5] = '-', try_cast(cell AS TIMESTAMPTZ), NULL),
    try_strptime(cell, '%Y-%m-%dT%H:%MZ'),
    refuse(cell, file, 'the time', 'written like 2026-03-01T00:00:00Z')) END;
CREATE TABLE sums (
    file TEXT, period TEXT, currency TEXT, commitment TEXT, kind TEXT, role TEXT, resource TEXT,
    name TEXT, tags TEXT, description TEXT, unit TEXT, plan TEXT, day BIGINT, since DOUBLE,
    until DOUBLE, quantity DOUBLE, amount DOUBLE, billed DOUBLE, credit DOUBLE, covered DOUBLE,
    covered_quantity DOUBLE, lines BIGINT)"""

# Nearly all of a large bill is of no interest, and falls into a few sums whose role is null.
_SUM = r"""
INSERT INTO sums WITH given AS (SELECT filename AS file, {meaning} FROM {source}),
sorted AS (SELECT *, CASE
    WHEN kind = 'usage' AND NOT regexp_matches(unit, '^$|hour|hr|^h$|second|minute') THEN NULL
    WHEN regexp_matches(lower(description), $accelerator) OR regexp_matches(unit, $per_device)
    THEN 'accelerator'
    WHEN kind != 'usage' OR regexp_matches(lower(description), $part) THEN 'part'
    WHEN compute AND (lower(split_part(resource, '/', -1)) IN (FROM known)
        OR lower(name) IN (FROM known)) THEN 'known' END AS role FROM given),
dated AS (SELECT * REPLACE (
    if(role IS NULL, NULL, epoch(checked_time(since, file))) AS since,
    if(role IS NULL, NULL, epoch(checked_time(until, file))) AS until) FROM sorted)
SELECT file, period, currency, commitment, kind, role, {details}, floor(since / 86400), min(since),
    max(until), sum(quantity), sum(amount), sum(billed), sum(credit), sum(covered),
    sum(if(covered > 0, quantity * least(covered / (amount + covered), 1), 0)), count(*)
FROM dated GROUP BY ALL"""
_DETAILS = ("resource", "name", "tags", "description", "unit", "plan")


class Export(NamedTuple):
    """How to read a file. Parts that agree in this are read together."""

    dialect: Dialect
    columns: tuple[tuple[str, tuple[str, bool]], ...]
    options: str  # of read_csv; empty for Parquet


def is_export(path: Path, request: BillRequest) -> bool:
    """Tell a cloud's export from a plain invoice."""
    return _magic(path) == b"PAR1" or _csv_export(path, request) is not None


def read_exports(paths: Sequence[Path], request: BillRequest) -> Bill:
    """Return the accelerator lines of one month in some files of a cloud's export."""
    with _connect() as duck:
        duck.sql(_SET_UP)
        known = {"known": [*request.known]}
        duck.sql("CREATE TABLE known AS SELECT unnest($known::TEXT[])", params=known)
        groups: dict[Export, list[Path]] = defaultdict(list)
        for path in paths:
            parquet = _magic(path) == b"PAR1"
            export = _parquet_export(duck, path) if parquet else _csv_export(path, request)
            if not export:
                raise InputError(
                    f"{path}: is not a FOCUS, AWS CUR or Google Cloud billing export; "
                    "export the bill with all of its columns, or move this file aside"
                )
            groups[export].append(path)
        for export, parts in groups.items():
            _sum(duck, export, parts)
        return select_bill(
            duck, " and ".join(sorted({each.dialect.name for each in groups})), request
        )


@contextmanager
def _connect() -> Iterator["DuckDBPyConnection"]:
    import duckdb

    with tempfile.TemporaryDirectory(prefix="fleetctl-bill-") as scratch:
        settings = {
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "memory_limit": "512MiB",
            "threads": min(os.cpu_count() or 1, _MAX_THREADS),
            "preserve_insertion_order": False,
            "temp_directory": scratch,
        }
        try:
            with duckdb.connect(
                config={key: str(value) for key, value in settings.items()}
            ) as duck:
                duck.sql("SET enable_progress_bar = false")
                yield duck
        except duckdb.Error as error:
            raise InputError(_complaint(str(error))) from None
        except (RuntimeError, UnicodeDecodeError):  # of DuckDB's binding, at text that is not UTF-8
            raise InputError("a file of the bill is damaged; export the bill again") from None


def _complaint(text: str) -> str:
    """Return the gist of DuckDB's many lines."""
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    first = re.sub(r"^[\w ]+ Error: ", "", lines[0])
    if first.endswith("export the bill again"):
        return first
    file = next((f"{line[7:]}: " for line in lines if line.startswith("file = ")), "")
    cause = next((line for line in lines[1:] if re.match("Expected|Value|Invalid|Max", line)), "")
    return f"{file}{' '.join((first, cause))[:300].strip(' .')}; export the bill again"


def _magic(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(4)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def _recognise(columns: dict[str, tuple[str, bool]], options: str) -> Export | None:
    found = (each for each in DIALECTS if Columns(columns).has(*each.needs))
    return next((Export(each, tuple(columns.items()), options) for each in found), None)


def _csv_export(path: Path, request: BillRequest) -> Export | None:
    try:
        lines = first_lines(path, request.layout)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    compression = "gzip" if _magic(path)[:2] == b"\x1f\x8b" else "none"
    for skip, line in enumerate(lines):
        for delimiter in ",;\t":
            keys = list(map(column_key, line.split(delimiter)))
            types = ", ".join(f"c{at}: 'VARCHAR'" for at in range(len(keys)))
            options = (
                f"auto_detect = false, header = true, skip = {skip}, delim = '{delimiter}', "
                f"""quote = '"', escape = '"', nullstr = ['', 'NULL', 'null'], """
                f"compression = '{compression}', columns = {{{types}}}"
            )
            columns = {key: (f"c{at}", False) for at, key in enumerate(keys)}
            if export := _recognise(columns, options):
                return export
    return None


def _parquet_export(duck: "DuckDBPyConnection", path: Path) -> Export | None:
    def quoted(name: str) -> str:
        return '"' + name.replace('"', '""') + '"'

    table = duck.read_parquet(glob.escape(str(path.resolve())), hive_partitioning=False)
    columns = {}
    for name, kind in zip(table.columns, table.types, strict=True):
        columns[column_key(name)] = quoted(name), kind.id in ("list", "map", "struct")
        for field, _ in kind.children if kind.id == "struct" else ():
            columns[column_key(name + field)] = f"{quoted(name)}.{quoted(field)}", False
    return _recognise(columns, "")


def _sum(duck: "DuckDBPyConnection", export: Export, parts: list[Path]) -> None:
    meaning = export.dialect.meaning(Columns(dict(export.columns)))
    reader = f"read_csv($files, {export.options}," if export.options else "read_parquet($files,"
    query = _SUM.format(
        meaning=", ".join(f"{sql} AS {name}" for name, sql in meaning._asdict().items()),
        source=f"{reader} filename = true, hive_partitioning = false)",
        details=", ".join(f"if(role IS NULL, NULL, {name})" for name in _DETAILS),
    )
    files = [glob.escape(str(path.resolve())) for path in parts]
    patterns = {
        "accelerator": dialects.ACCELERATOR,
        "per_device": dialects.PER_DEVICE_UNIT,
        "part": dialects.MACHINE_PART,
    }
    duck.sql(query, params={"files": files, **patterns})

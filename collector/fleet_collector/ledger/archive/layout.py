"""The archive's format: its folders, its manifest, and how rows are stored in its files.

A measurement's last digits do not compress, so each is stored once. A figure that follows from
others is stored as `NAME_rest`, the difference from its formula, which is nearly always zero or a
rounding error. Where even that sum would not give back every bit, `NAME_exact` has the figure.
"""

import glob
from collections.abc import Iterable, Mapping
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

from fleet_core.errors import ServiceError
from fleet_core.units import format_time
from fleet_cost.usage import AMOUNT_FIELDS, NO_USAGE, Usage

VERSION = 1
FOLDER = "archive"
FILES = Path(FOLDER, "files")  # what the manifest lists. A file there never changes
PUBLISHED = Path(FOLDER, "books")  # a link to each day's books, for other query engines
OWNER = Path(FOLDER, "ledger")  # the part of its id that no restore changes
UNFINISHED = Path(FOLDER, "tmp")


class ArchiveError(ServiceError):
    """An archive file cannot be read or written."""


class Stage(IntEnum):
    """How much of a period has left SQLite. Its day's files have all of it."""

    COPIED = 0
    DETAIL = 1
    ALL = 2  # also what findings and advice read, which waits until they no longer do


class Table(NamedTuple):
    """One of the ledger's tables whose rows move."""

    stage: Stage
    order: str  # within a file, so that like values lie together
    files: tuple[str, ...]  # the tables whose files it is read from


TABLES = {
    "books": Table(Stage.DETAIL, "account", ("books",)),
    "usage": Table(Stage.DETAIL, "series", ("usage", "books")),
    "facts": Table(Stage.DETAIL, "host, batch", ("facts",)),
    "job_usage": Table(Stage.DETAIL, "job, series", ("job_usage",)),
    "closed_rows": Table(Stage.DETAIL, "account", ("closed_rows",)),
    "latency": Table(Stage.DETAIL, "metric, account", ("latency",)),
    "peaks": Table(Stage.ALL, "series", ("peaks",)),
    "books_pooled": Table(Stage.ALL, "account", ("books_pooled",)),
}
OF_AMOUNTS = ("books", "books_pooled", "closed_rows")


class File(NamedTuple):
    """A row of the manifest, the table `archive_files`."""

    name: str
    day: int
    holds: str  # a table's name
    version: int
    periods: int  # that the day had
    rows: int
    last_job: int  # the greatest id of a job in it
    bytes: int
    sha256: str


def date(day: int) -> str:
    """Return a UTC day as it stands in names."""
    return format_time(day)[:10]


def _share(seconds: str) -> str:
    return f"coalesce({seconds} / nullif(device_s, 0), 0)"


# The energy that hosts drew, by their meters or else by their devices', and with the site's PUE.
_DRAWN_J = f"(host_j + (measured_j + modelled_j) * greatest(0, 1 - {_share('host_s')}))"
_SITE_KWH = f"({_DRAWN_J} * coalesce(nullif(pue, 0), 1) / 3600000)"
# Figures that only the books' files have, from which others follow.
TOTALS = {
    "cost": "busy_cost + idle_cost + unobserved_cost",
    "device_s": "busy_s + idle_s + unobserved_s",
    "pue": f"coalesce(round(facility_j / nullif({_DRAWN_J}, 0), 6), 0)",
    "carbon_g_per_kwh": f"coalesce(round(carbon_g / nullif({_SITE_KWH}, 0), 6), 0)",
}
# Each may use the stored figures, and those above it.
BOOKS_FORMULAS = {
    "idle_s": "device_s - busy_s - unobserved_s",
    "busy_cost": f"cost * {_share('busy_s')}",
    "idle_cost": f"cost * {_share('idle_s')}",
    "unobserved_cost": f"cost * {_share('unobserved_s')}",
    "unmetered_busy_s": "CASE WHEN measured_s = 0 THEN busy_s ELSE 0 END",
    "unmetered_idle_s": "CASE WHEN measured_s = 0 THEN idle_s ELSE 0 END",
    "facility_j": f"{_DRAWN_J} * pue",
    "carbon_g": f"{_SITE_KWH} * carbon_g_per_kwh",
    "metered_output_tokens": f"output_tokens * {_share('(measured_s + modelled_s)')}",
}
# Agents' sums follow from the row of the books, `alike`, that they were priced into.
USAGE_FORMULAS = {
    name: f"coalesce({formula.format(f'alike_{name}')}, 0)"
    for name, nothing in zip(Usage._fields, NO_USAGE, strict=True)
    for formula in (
        "{}"
        if name == Usage._fields[-1]
        else "round({} * scale)"
        if isinstance(nothing, int)
        else "{} * scale",
    )
}
ALIKE = ", ".join(f"alike.{name} AS alike_{name}" for name in Usage._fields)


def encoded(formulas: Mapping[str, str]) -> str:
    """Return the select list that stores some figures as differences from their formulas."""
    return ", ".join(
        f"{name} - ({formula}) AS {name}_rest, "
        f"nullif({name}, ({formula}) + ({name} - ({formula}))) AS {name}_exact"
        for name, formula in formulas.items()
    )


def _decoded(formulas: Mapping[str, str]) -> str:
    return ", ".join(
        f"coalesce({name}_exact, ({formula}) + {name}_rest) AS {name}"
        for name, formula in formulas.items()
    )


def literal(text: object) -> str:
    """Return a string, such as a path, for DuckDB's SQL."""
    return "'{}'".format(str(text).replace("'", "''"))


def only(path: Path) -> str:
    """Return a path for DuckDB to read, which takes it for a pattern."""
    return literal(glob.escape(str(path)))


def rows_of(table: str, paths: Mapping[str, Iterable[Path]], during: str = "true") -> str:
    """Return DuckDB's query for a table's rows, given the paths of its files by what they hold."""

    def read(holds: str) -> str:
        files = f"read_parquet([{', '.join(map(only, paths[holds]))}], hive_partitioning = false)"
        return f"(FROM {files} WHERE {during})"

    def books(holds: str) -> str:
        return f"(SELECT *, {_decoded(BOOKS_FORMULAS)} FROM {read(holds)})"

    if table == "usage":
        return (
            f"SELECT period, series, {_decoded(USAGE_FORMULAS)} FROM (SELECT own.*, {ALIKE} FROM "
            f"{read('usage')} AS own LEFT JOIN {books('books')} AS alike USING (period, account))"
        )
    if table in OF_AMOUNTS:
        return f"SELECT period, account, {', '.join(AMOUNT_FIELDS)} FROM {books(table)}"
    return f"FROM {read(table)}"

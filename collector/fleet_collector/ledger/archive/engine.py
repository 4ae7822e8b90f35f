"""DuckDB, which is imported only once a file is read or written."""

import contextlib
import functools
import re
import threading
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from fleet_collector.ledger.archive.layout import ArchiveError

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

Row = tuple[Any, ...]
Parameters = Sequence[object] | Mapping[str, object]

# What the ledger's queries use of SQLite, so that one text runs on both.
_MACROS = """
CREATE MACRO total(x) AS coalesce(sum(CAST(x AS DOUBLE)), 0);
CREATE MACRO json_each(text) AS TABLE SELECT unnest(CAST(text AS BIGINT[])) AS value"""
_MAX_CACHED_CELLS = 16_000_000
_MAX_CACHED_TABLES = 64


def connect(spill: Path | None = None) -> "DuckDBPyConnection":
    """Open a database in memory that downloads nothing, and overflows only into `spill`."""
    import duckdb

    settings = {
        "autoinstall_known_extensions": "false",
        "autoload_known_extensions": "false",
        "enable_external_file_cache": "false",
        "memory_limit": "384MiB" if spill else "1GiB",
        "threads": "1",
        "temp_directory": str(spill or ""),
    }
    duck = duckdb.connect(config=dict(settings))
    duck.execute(f"SET enable_progress_bar = false; {_MACROS}")
    return duck


@contextlib.contextmanager
def explained(action: str) -> Iterator[None]:
    """Turn DuckDB's failures into ArchiveError."""
    import duckdb

    try:
        yield
    except duckdb.Error as error:
        raise ArchiveError(f"cannot {action}: {str(error).splitlines()[0]}") from None


class Rows(NamedTuple):
    """Some rows of a table's files, as DuckDB's SQL."""

    wanted: str  # the query for them
    whole: str  # the query for all that those files hold
    during: str  # the condition that picks them from the whole
    size: int  # how many rows the whole has, at most
    expected: bool  # to be asked for again


class Reader:
    """Runs queries over files. What is asked for again stays in memory, up to a limit."""

    def __init__(self) -> None:
        self._duck = connect()
        self._turn = threading.Lock()
        self._names = (f"cached_{n}" for n in count())
        # By rows and columns, a table's name and its cells. After one use it has no name yet.
        self._cached: OrderedDict[tuple[str, ...], tuple[str, int]] = OrderedDict()

    def run(self, rows: Rows, columns: Sequence[str], query: str, values: Parameters) -> list[Row]:
        """Run a query, with some rows of a table that has `columns` in place of its {}."""
        words = set(re.findall(r"\w+", query.replace("SELECT *", " ".join(columns))))
        used = [name for name in columns if name in words or name == "period"]
        with self._turn, explained("read the archive"):
            name = self._table(rows, used)
            source = f"(FROM {name} WHERE {rows.during})" if name else f"({rows.wanted})"
            return self._duck.execute(query.replace("{}", source), values).fetchall()

    def _table(self, rows: Rows, columns: list[str]) -> str:
        key, cells = (rows.whole, *columns), rows.size * len(columns)
        if cells > _MAX_CACHED_CELLS:
            return ""
        again = rows.expected or key in self._cached
        name, _ = self._cached.pop(key, ("", 0))
        if not name:
            self._make_room(cells * again)
        if again and not name:
            name, select = next(self._names), f"SELECT {', '.join(columns)} FROM ({rows.whole})"
            self._duck.execute(f"CREATE TABLE {name} AS {select}")
        self._cached[key] = name, cells * again
        return name

    def _make_room(self, cells: int) -> None:
        while (
            len(self._cached) >= _MAX_CACHED_TABLES
            or cells + sum(held for _, held in self._cached.values()) > _MAX_CACHED_CELLS
        ):
            if name := self._cached.popitem(last=False)[1][0]:
                self._duck.execute(f"DROP TABLE {name}")


reader = functools.cache(Reader)

"""Putting any number of rows in order, through a temporary file."""

import sqlite3
from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from operator import attrgetter, itemgetter

import msgspec

from fleet_collector.ingest.files.records import Record
from fleet_core.errors import InputError

# Rows are sorted in memory one host's bucket at a time.
_BUCKET_MS = 3_600_000
_ROWS_IN_MEMORY = 100_000

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(list[Record]).decode
_ORDER = attrgetter("start_ms", "device", "line")


class Staging:
    """Rows by host and time. SQLite deletes the file, even if the process is killed."""

    def __init__(self) -> None:
        self._db = sqlite3.connect("")
        self._db.execute("PRAGMA journal_mode = OFF")
        self._db.execute("CREATE TABLE parts (host TEXT, bucket INTEGER, records BLOB)")
        self._db.execute("CREATE INDEX parts_in_order ON parts (host, bucket)")
        self._parts: dict[tuple[str, int], list[Record]] = defaultdict(list)
        self._waiting = 0

    def add(self, hosts: list[str], records: list[Record]) -> None:
        """Take some rows, each with its host. Call `flush` after the last."""
        parts = self._parts
        for host, record in zip(hosts, records, strict=True):
            parts[host, record.start_ms // _BUCKET_MS].append(record)
        self._waiting += len(records)
        if self._waiting >= _ROWS_IN_MEMORY:
            self.flush()

    def flush(self) -> None:
        """Move the rows in memory to the file."""
        parts, self._parts, self._waiting = self._parts, defaultdict(list), 0
        stored = ((*key, _encode(parts[key])) for key in sorted(parts))
        try:
            with self._db:
                self._db.executemany("INSERT INTO parts VALUES (?, ?, ?)", stored)
        except sqlite3.OperationalError as error:
            raise InputError(
                f"cannot write the temporary file ({error}); set TMPDIR to a folder with more room"
            ) from None

    def hosts(self) -> list[str]:
        """Return the hosts, in order."""
        return [host for (host,) in self._db.execute("SELECT DISTINCT host FROM parts ORDER BY 1")]

    def buckets(self, host: str) -> Iterator[list[Record]]:
        """Yield a host's rows by time, then device. Rows of one instant come in one list."""
        query = "SELECT bucket, records FROM parts WHERE host = ? ORDER BY bucket"
        for _, parts in groupby(self._db.execute(query, (host,)), itemgetter(0)):
            records = [record for _, blob in parts for record in _decode(blob)]
            records.sort(key=_ORDER)
            yield records

    def close(self) -> None:
        """Delete the file."""
        self._db.close()

"""Putting any amount of data in order, through a temporary file."""

import sqlite3
from collections.abc import Iterable, Iterator

from fleet_core.errors import InputError


class Scratch:
    """Blobs by group and number. SQLite deletes the file, even if the process is killed."""

    def __init__(self) -> None:
        self._db = sqlite3.connect("")
        self._db.execute("PRAGMA page_size = 65536")
        self._db.execute("PRAGMA journal_mode = OFF")
        self._db.execute("CREATE TABLE parts (part_of INTEGER, number INTEGER, body BLOB)")
        self._db.execute("CREATE INDEX parts_in_order ON parts (part_of, number)")

    def put(self, parts: Iterable[tuple[int, int, memoryview]]) -> None:
        """Store some blobs."""
        try:
            with self._db:
                self._db.executemany("INSERT INTO parts VALUES (?, ?, ?)", parts)
        except sqlite3.OperationalError as error:
            raise InputError(
                f"cannot write the temporary file ({error}); set TMPDIR to a folder with more room"
            ) from None

    def parts(self, group: int) -> Iterator[tuple[int, bytes]]:
        """Yield a group's blobs in order of their numbers, and then as they were stored."""
        query = "SELECT number, body FROM parts WHERE part_of = ? ORDER BY number, rowid"
        return self._db.execute(query, (group,))

    def close(self) -> None:
        """Delete the file."""
        self._db.close()

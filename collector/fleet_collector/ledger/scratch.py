"""Putting any amount of data in order, through a temporary file."""

import sqlite3
from collections.abc import Iterable, Iterator

from fleet_core.errors import InputError


class Scratch:
    """Blobs by name and number. SQLite deletes the file, even if the process is killed."""

    def __init__(self) -> None:
        self._db = sqlite3.connect("")
        self._db.execute("PRAGMA journal_mode = OFF")
        self._db.execute("CREATE TABLE parts (name TEXT, number INTEGER, body BLOB)")
        self._db.execute("CREATE INDEX parts_in_order ON parts (name, number)")

    def put(self, parts: Iterable[tuple[str, int, bytes]]) -> None:
        """Store some blobs."""
        try:
            with self._db:
                self._db.executemany("INSERT INTO parts VALUES (?, ?, ?)", parts)
        except sqlite3.OperationalError as error:
            raise InputError(
                f"cannot write the temporary file ({error}); set TMPDIR to a folder with more room"
            ) from None

    def names(self) -> list[str]:
        """Return the names, in order."""
        return [name for (name,) in self._db.execute("SELECT DISTINCT name FROM parts ORDER BY 1")]

    def parts(self, name: str) -> Iterator[tuple[int, bytes]]:
        """Yield a name's blobs in order of their numbers."""
        return self._db.execute("SELECT number, body FROM parts WHERE name = ? ORDER BY 1", (name,))

    def close(self) -> None:
        """Delete the file."""
        self._db.close()

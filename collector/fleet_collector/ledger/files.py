"""What the database files have in common: their failures, and copying one."""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from fleet_core import database
from fleet_core.errors import ServiceError

StorageError = sqlite3.DatabaseError
# The kind that can pass: a full or failing disk, or a lock that another process holds.
StorageUnavailableError = sqlite3.OperationalError


@contextlib.contextmanager
def explained(path: Path) -> Iterator[None]:
    """Turn a failure to use a database into a ServiceError that names the fix."""
    try:
        yield
    except (OSError, StorageError) as error:
        cause = error.strerror if isinstance(error, OSError) else str(error)
        damaged = "not a database" in str(error) or "malformed" in str(error)
        fix = (
            "move it aside, or run fleetctl restore"
            if damaged
            else "check state_dir; reading takes the collector's group, and writing its user"
        )
        raise ServiceError(f"{path}: {cause}; {fix}") from None


def copy(source: Path, target: Path) -> None:
    """Write one snapshot of a database, which may be in use, into one checked file."""
    with (
        contextlib.closing(database.connect(source, read_only=True)) as reader,
        contextlib.closing(sqlite3.connect(target)) as writer,
    ):
        reader.backup(writer)
        writer.execute("PRAGMA journal_mode = DELETE")
    check(target)


def check(path: Path) -> None:
    """Raise StorageError if a database is damaged."""
    with contextlib.closing(database.connect(path, read_only=True)) as db:
        if (verdict := db.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
            raise StorageError(verdict)

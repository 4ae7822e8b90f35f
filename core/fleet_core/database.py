"""SQLite files with versioned schemas."""

import contextlib
import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path

from fleet_core.errors import ServiceError


def connect(path: Path, *, read_only: bool = False) -> sqlite3.Connection:
    """Open a database in WAL mode, with durable commits and no implicit transactions."""
    if not read_only:
        db = sqlite3.connect(path, timeout=30, isolation_level=None)
        db.execute("PRAGMA auto_vacuum = INCREMENTAL")
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("PRAGMA synchronous = FULL")
        db.execute("PRAGMA journal_size_limit = 67108864")
        return db
    uri = f"{path.absolute().as_uri()}?mode=ro"
    db = sqlite3.connect(uri, uri=True, timeout=30, isolation_level=None)
    try:
        db.execute("SELECT 1 FROM sqlite_master")
    except sqlite3.OperationalError:
        # A reader who may not write to the folder cannot create the WAL files. They are absent
        # only while no writer has the database open, and then the main file is whole.
        db.close()
        if Path(f"{path}-wal").exists():
            raise
        db = sqlite3.connect(f"{uri}&immutable=1", uri=True, isolation_level=None)
    return db


@contextlib.contextmanager
def transaction(db: sqlite3.Connection, *, write: bool = True) -> Iterator[None]:
    """Commit the block whole or not at all. A reader sees one snapshot throughout. May nest."""
    if db.in_transaction:
        yield
        return
    db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
    try:
        yield
        db.commit()
    except BaseException:
        db.rollback()
        raise


def stored_version(db: sqlite3.Connection, name: str, newest: int) -> int:
    """Return the version of the format `name` in a database, refusing one that is too new."""
    if not db.execute("SELECT 1 FROM sqlite_master WHERE name = 'formats'").fetchone():
        return 0
    row = db.execute("SELECT version FROM formats WHERE name = ?", (name,)).fetchone()
    version: int = row[0] if row else 0
    if version > newest:
        file = db.execute("PRAGMA database_list").fetchone()[2]
        raise ServiceError(
            f"{file}: {name} format {version} is newer than this fleetctl reads ({newest}); "
            "upgrade fleetctl"
        )
    return version


def migrate(db: sqlite3.Connection, name: str, steps: Sequence[str]) -> None:
    """Bring the format `name` up to date. Step n, a script, turns version n into n + 1."""
    if stored_version(db, name, len(steps)) == len(steps):
        return
    with transaction(db):
        db.execute("CREATE TABLE IF NOT EXISTS formats (name TEXT PRIMARY KEY, version INTEGER)")
        for script in steps[stored_version(db, name, len(steps)) :]:
            # executescript would commit first, and leave a failed step half done.
            for statement in script.split(";\n"):
                db.execute(statement)
        db.execute("REPLACE INTO formats VALUES (?, ?)", (name, len(steps)))

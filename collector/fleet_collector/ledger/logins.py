"""access.db: the named tokens, of which only a hash is kept, and who changed what."""

import contextlib
import hashlib
import os
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from fleet_collector.callers import Role, Via
from fleet_collector.ledger.files import explained
from fleet_core import database

FILE = "access.db"
MAX_CHANGES = 100_000

_VERSION_1 = """
CREATE TABLE tokens (hash TEXT PRIMARY KEY, body BLOB);
CREATE TABLE changes (id INTEGER PRIMARY KEY, body BLOB)
"""
_STEPS = [_VERSION_1]


class NamedToken(Struct, kw_only=True):
    """What a token allows. Times are Unix seconds."""

    name: str
    role: Role
    teams: tuple[str, ...] | None  # None is the whole fleet
    created_at: float
    created_by: str
    expires_at: float | None = None
    revoked_at: float | None = None
    revoked_by: str = ""

    def works(self, now: float) -> bool:
        """Tell whether it is neither revoked nor expired."""
        return self.revoked_at is None and (self.expires_at is None or now < self.expires_at)


class RecordedChange(Struct, kw_only=True):
    """A request that changed something."""

    time: float
    by: str  # empty if the login names nobody
    via: Via
    route: str
    subject: str  # the id or name of what was changed
    parameters: dict[str, Any]


def hashed(secret: str) -> str:
    """Return what is kept of a token. Its 256 random bits need no salt and no slow hash."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


@contextlib.contextmanager
def writing(state_dir: Path) -> Iterator[sqlite3.Connection]:
    """Change the store in one transaction, creating it if need be."""
    path = state_dir / FILE
    with explained(path):
        state_dir.mkdir(parents=True, exist_ok=True)
        if not path.exists():
            path.touch(0o640)
            with contextlib.suppress(PermissionError):  # as root, hand it to the service
                os.chown(path, state_dir.stat().st_uid, state_dir.stat().st_gid)
        with contextlib.closing(database.connect(path)) as db:
            database.migrate(db, "access", _STEPS)
            with database.transaction(db):
                yield db


def save_token(db: sqlite3.Connection, digest: str, token: NamedToken) -> None:
    """Store a token under its hash."""
    db.execute("REPLACE INTO tokens VALUES (?, ?)", (digest, msgspec.json.encode(token)))


def tokens(state_dir: Path) -> dict[str, NamedToken]:
    """Return every token that was ever made, by its hash."""
    rows = _rows(state_dir, "SELECT hash, body FROM tokens")
    return {digest: msgspec.json.decode(body, type=NamedToken) for digest, body in rows}


def token(state_dir: Path, digest: str) -> NamedToken | None:
    """Return the token with a hash."""
    rows = _rows(state_dir, "SELECT hash, body FROM tokens WHERE hash = ?", digest)
    return msgspec.json.decode(rows[0][1], type=NamedToken) if rows else None


def has_tokens(state_dir: Path) -> bool:
    """Tell whether a token was ever made. Revoking the last must not let everyone in."""
    return bool(_rows(state_dir, "SELECT hash, body FROM tokens LIMIT 1"))


def record(state_dir: Path, change: RecordedChange) -> None:
    """Add a change to the newest MAX_CHANGES."""
    with writing(state_dir) as db:
        added = db.execute("INSERT INTO changes (body) VALUES (?)", (msgspec.json.encode(change),))
        db.execute("DELETE FROM changes WHERE id <= ? - ?", (added.lastrowid, MAX_CHANGES))


def changes(state_dir: Path, limit: int) -> list[RecordedChange]:
    """Return the newest changes, the newest first."""
    rows = _rows(state_dir, "SELECT id, body FROM changes ORDER BY id DESC LIMIT ?", limit)
    return [msgspec.json.decode(body, type=RecordedChange) for _, body in rows]


def _rows(state_dir: Path, query: str, *values: object) -> list[tuple[str, bytes]]:
    with explained(path := state_dir / FILE):
        if not path.exists():
            return []
        with contextlib.closing(database.connect(path, read_only=True)) as db:
            made = database.stored_version(db, "access", len(_STEPS))
            return db.execute(query, values).fetchall() if made else []

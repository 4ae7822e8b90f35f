"""Checking files against the ledger's list of them."""

import contextlib
import functools
import hashlib
from pathlib import Path

from fleet_collector.ledger import files, schema
from fleet_collector.ledger.archive import layout
from fleet_collector.ledger.archive.layout import ArchiveError, File
from fleet_core import database


def manifest(folder: Path) -> list[File]:
    """Return the files that the ledger in a folder lists. One of format 1 has none."""
    path = folder / schema.FILE
    with files.explained(path), contextlib.closing(database.connect(path, read_only=True)) as db:
        if not db.execute("SELECT 1 FROM sqlite_master WHERE name = 'archive_files'").fetchall():
            return []
        return list(map(File._make, db.execute("SELECT * FROM archive_files ORDER BY name")))


def checked(state_dir: Path, file: File, *, read: bool = True) -> Path:
    """Return a file's path, or raise ArchiveError unless it is as it was written.

    Without `read`, only its size is compared.
    """
    path = state_dir / layout.FILES / file.name
    if file.version > layout.VERSION:
        raise ArchiveError(
            f"{path}: archive format {file.version} is newer than this fleetctl reads "
            f"({layout.VERSION}); upgrade fleetctl"
        )
    fix = "copy it back from a backup, which has it under the same name"
    try:
        found = path.stat()
        if found.st_size != file.bytes or (
            read and _remembered_checksum(path, found.st_ino, found.st_ctime_ns) != file.sha256
        ):
            raise ArchiveError(f"{path}: this archive file is damaged; {fix}")
    except FileNotFoundError:
        raise ArchiveError(f"{path}: this archive file is missing; {fix}") from None
    except OSError as error:
        raise ArchiveError(f"{path}: cannot read this archive file: {error.strerror}") from None
    return path


def checksum(path: Path) -> str:
    """Return a file's SHA-256."""
    with path.open("rb") as contents:
        return hashlib.file_digest(contents, "sha256").hexdigest()


@functools.lru_cache(8192)
def _remembered_checksum(path: Path, *_unchanged: int) -> str:
    return checksum(path)

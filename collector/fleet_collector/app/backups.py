"""Copying the collector's state while it runs, and putting a copy back."""

import contextlib
import shutil
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

from fleet_collector.ledger import files, lineage, schema
from fleet_collector.ledger.alerts import store as alerts
from fleet_collector.ledger.files import StorageError
from fleet_collector.ledger.store import Ledger
from fleet_core import service
from fleet_core.errors import InputError

FILES = (schema.FILE, alerts.FILE)
_SIDE_FILES = ("", "-wal", "-shm")


def back_up(state_dir: Path, target: Path) -> int:
    """Write each database, as of one moment, into a new folder. Return the bytes written."""
    with _named_failures():
        if not (state_dir / schema.FILE).exists():
            raise InputError(f"{state_dir}: there is no ledger here; check state_dir")
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise InputError(f"{target}: exists already; name a new or empty folder")
    # The folder gets its name only once it is whole.
    partial = target.absolute().with_name(f"{target.absolute().name}.partial")
    try:
        partial.mkdir(0o750, parents=True)  # as private as the service's own folder
    except OSError as error:
        raise InputError(f"{partial}: {error.strerror}") from None
    try:
        for name in FILES:
            if (state_dir / name).exists():
                files.copy(state_dir / name, partial / name)
        partial.rename(target)
    except (OSError, StorageError) as error:
        shutil.rmtree(partial)
        raise InputError(f"cannot back up {state_dir} to {target}: {error}") from None
    return sum(file.stat().st_size for file in target.iterdir())


def restore(backup: Path, state_dir: Path, *, replace: bool = False) -> Path | None:
    """Put a backup in place. Return where the state that it replaced was moved to."""
    with _named_failures():
        if not (backup / schema.FILE).is_file():
            raise InputError(
                f"{backup}: holds no {schema.FILE}; name a folder from fleetctl backup"
            )
    with _named_failures(), service.lock_state(state_dir, "collector"):
        current = [state_dir / (name + side) for name in FILES for side in _SIDE_FILES]
        current = [file for file in current if file.exists()]
        if current and not replace:
            raise InputError(f"{state_dir}: holds a ledger; --replace moves it aside first")
        staged = state_dir / "restoring"
        shutil.rmtree(staged, ignore_errors=True)
        staged.mkdir()
        try:
            _stage(backup, staged)
            aside = state_dir / f"replaced-{datetime.now(UTC):%Y%m%dT%H%M%S.%fZ}"
            for file in current:
                aside.mkdir(exist_ok=True)
                file.rename(aside / file.name)
            owner = state_dir.stat()
            for file in staged.iterdir():
                with contextlib.suppress(PermissionError):  # as root, hand it to the service
                    shutil.chown(file, owner.st_uid, owner.st_gid)
                file.rename(state_dir / file.name)
        finally:
            shutil.rmtree(staged)
    return aside if current else None


@contextlib.contextmanager
def _named_failures() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        fix = "; run this as root" if isinstance(error, PermissionError) else ""
        raise InputError(f"{error.filename}: {error.strerror}{fix}") from None


def _stage(backup: Path, staged: Path) -> None:
    for name in FILES:
        try:
            if (backup / name).exists():
                files.copy(backup / name, staged / name)
        except StorageError as error:
            raise InputError(f"{backup / name}: cannot be restored: {error}") from None
    alerts.connect(staged).close()
    with Ledger.open(staged) as ledger, ledger.writing():
        lineage.renew(ledger)

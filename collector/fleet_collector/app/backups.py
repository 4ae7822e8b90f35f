"""Copying the collector's state while it runs, and putting a copy back."""

import contextlib
import re
import shutil
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

from fleet_collector.analysis import self_monitoring
from fleet_collector.ledger import files, lineage, logins, schema
from fleet_collector.ledger.alerts import store as alerts
from fleet_collector.ledger.archive import layout, moving
from fleet_collector.ledger.archive.layout import ArchiveError, File
from fleet_collector.ledger.archive.manifest import checked, checksum, manifest
from fleet_collector.ledger.archive.writing import sync
from fleet_collector.ledger.files import StorageError
from fleet_collector.ledger.store import Ledger
from fleet_core import service
from fleet_core.errors import InputError

FILES = (schema.FILE, alerts.FILE, logins.FILE)
MANIFEST = "SHA256SUMS"  # as sha256sum writes it
_MANIFEST_MIB = 64
_DATED = re.compile(r"fleetctl-\d{8}T\d{6}Z(\.partial)?")
_SIDE_FILES = ("", "-wal", "-shm")


def back_up(state_dir: Path, target: Path, earlier: Path | None = None) -> int:
    """Write each database as of one moment, and the archive, to a new folder. Return its size.

    Archive files that an `earlier` backup has are shared with it, by hard links.
    """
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
        sums = [f"{checksum(file)}  {file.name}\n" for file in sorted(partial.iterdir())]
        archived = _copy_archive(state_dir, partial, earlier)
        sums += [f"{file.sha256}  {layout.FILES / file.name}\n" for file in archived]
        (partial / MANIFEST).write_text("".join(sums))
        partial.rename(target)
    except (OSError, StorageError, InputError) as error:
        shutil.rmtree(partial)
        raise InputError(f"cannot back up {state_dir} to {target}: {error}") from None
    self_monitoring.note_backup(state_dir)
    return sum(file.stat().st_size for file in target.rglob("*") if file.is_file())


def dated(folder: Path) -> Path:
    """Return the name of a backup that is taken now, among others in a folder."""
    return folder / f"fleetctl-{datetime.now(UTC):%Y%m%dT%H%M%SZ}"


def newest(folder: Path) -> Path | None:
    """Return the latest whole one of a folder's dated backups."""
    with _named_failures():
        found = (path for path in folder.glob("*") if _DATED.fullmatch(path.name))
        return max((path for path in found if not path.suffix), default=None)


def prune(folder: Path, keep: int) -> None:
    """Delete what is older than the newest `keep` of a folder's dated backups."""
    with _named_failures():
        found = sorted(path for path in folder.iterdir() if _DATED.fullmatch(path.name))
        kept = [path for path in found if not path.suffix][-keep:]
        for path in found[: found.index(kept[0])]:
            shutil.rmtree(path)


def verify(backup: Path, names: tuple[str, ...] = FILES) -> bool:
    """Raise InputError unless a backup has these files as they were written.

    Return whether it had checksums to go by, which those of version 0.1.0 lack.
    """
    with _named_failures():
        if not (backup / schema.FILE).is_file():
            raise InputError(
                f"{backup}: holds no {schema.FILE}; name a folder from fleetctl backup"
            )
        sums = _manifest(backup)
        for file in (backup / name for name in names):
            if file.is_file():
                fault = _damage(file, sums)
            else:
                # A ledger that only imports have written to may have no alert state beside it.
                written = (
                    file.name in sums
                    if sums
                    else file.name == alerts.FILE and _was_collected(backup)
                )
                fault = "it is missing" * written
            if fault:
                rest = ", or restore with --without-alerts" * (file.name == alerts.FILE)
                raise InputError(f"{file}: cannot be restored: {fault}; use another backup{rest}")
        for listed in manifest(backup):
            try:
                checked(backup, listed)
            except ArchiveError as error:
                raise InputError(f"{str(error).rpartition(';')[0]}; use another backup") from None
    return bool(sums)


def restore(
    backup: Path, state_dir: Path, *, replace: bool = False, with_alerts: bool = True
) -> Path | None:
    """Put a backup in place. Return where the state that it replaced was moved to.

    Tokens that are there already stay, so that none that was revoked works again.
    """
    replaced = [name for name in FILES if name != logins.FILE or not holds_tokens(state_dir)]
    names = tuple(name for name in replaced if with_alerts or name != alerts.FILE)
    verify(backup, names)
    with _named_failures(), service.lock_state(state_dir, "collector"), moving.locked(state_dir):
        current = [state_dir / (name + side) for name in replaced for side in _SIDE_FILES]
        current = [file for file in (*current, state_dir / layout.FOLDER) if file.exists()]
        if current and not replace:
            raise InputError(f"{state_dir}: holds a ledger; --replace moves it aside first")
        staged = state_dir / "restoring"
        shutil.rmtree(staged, ignore_errors=True)
        staged.mkdir()
        try:
            _stage(backup, names, staged)
            aside = state_dir / f"replaced-{datetime.now(UTC):%Y%m%dT%H%M%S.%fZ}"
            for file in current:
                aside.mkdir(exist_ok=True)
                file.rename(aside / file.name)
            owner = state_dir.stat()
            for file in (*staged.rglob("*"), state_dir / "collector.lock"):
                with contextlib.suppress(PermissionError):  # as root, hand it to the service
                    shutil.chown(file, owner.st_uid, owner.st_gid)
            for file in sorted(staged.iterdir()):  # the archive before the ledger that lists it
                file.rename(state_dir / file.name)
        finally:
            shutil.rmtree(staged)
    return aside if current else None


def holds_tokens(state_dir: Path) -> bool:
    """Tell whether a state folder has named tokens that can be read."""
    try:
        return bool(logins.tokens(state_dir))
    except InputError:
        return False


@contextlib.contextmanager
def _named_failures() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        fix = "; run this as root" if isinstance(error, PermissionError) else ""
        raise InputError(f"{error.filename}: {error.strerror}{fix}") from None


def _copy_archive(source: Path, target: Path, earlier: Path | None = None) -> list[File]:
    """Copy the files that the ledger in `target` lists, and return them."""
    for file in (listed := manifest(target)):
        (target / layout.FILES).mkdir(parents=True, exist_ok=True)
        original, copy = checked(source, file), target / layout.FILES / file.name
        if not (earlier and _link(earlier, file, copy)):
            shutil.copyfile(original, copy)
            sync(checked(target, file))
    return listed


def _link(backup: Path, file: File, link: Path) -> bool:
    """Share a backup's file, if it has a sound one and the file system has hard links."""
    try:
        link.hardlink_to(checked(backup, file))
    except (ArchiveError, OSError):
        return False
    return True


def _manifest(backup: Path) -> dict[str, str]:
    if not (path := backup / MANIFEST).exists():
        return {}
    with path.open("rb") as file:
        data = file.read(_MANIFEST_MIB * 2**20 + 1)
    if len(data) > _MANIFEST_MIB * 2**20:
        raise InputError(f"{path}: it is over {_MANIFEST_MIB} MiB; use another backup")
    lines = re.findall(r"(?m)^(\w{64}) [ *](\S+)", data.decode(errors="replace"))
    return {name: digest for digest, name in lines}


def _damage(file: Path, sums: dict[str, str]) -> str:
    if sums:
        return f"it does not match {MANIFEST}" * (checksum(file) != sums.get(file.name))
    try:
        files.check(file)
    except StorageError as error:
        return str(error)
    return ""


def _was_collected(backup: Path) -> bool:
    with contextlib.closing(Ledger.read(backup)) as ledger:
        return self_monitoring.heartbeat(ledger) is not None


def _stage(backup: Path, names: tuple[str, ...], staged: Path) -> None:
    for name in names:
        try:
            if (backup / name).exists():
                files.copy(backup / name, staged / name)
        except StorageError as error:
            raise InputError(f"{backup / name}: cannot be restored: {error}") from None
    _copy_archive(backup, staged)
    alerts.connect(staged).close()
    with Ledger.open(staged) as ledger, ledger.writing():
        moving.publish(ledger)
        lineage.renew(ledger)
        ledger.put("health", "")  # the collector that was running then is not running here

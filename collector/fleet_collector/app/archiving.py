"""Running the archiver: in a command, or for the collector in a process of its own."""

import asyncio
import contextlib
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from fleet_collector.ledger import files, schema
from fleet_collector.ledger.archive import moving
from fleet_collector.ledger.archive.layout import ArchiveError
from fleet_collector.ledger.archive.moving import Policy
from fleet_collector.ledger.store import Ledger
from fleet_collector.settings import CollectorSettings
from fleet_core.errors import InputError
from fleet_core.logs import get_logger
from fleet_core.service import lock_state

log = get_logger(__name__)


def policy(settings: CollectorSettings, now: float) -> Policy:
    """Return which days the settings have archived."""
    return Policy(now - settings.ledger.keep_detail, settings.ledger.compact_above)


def run_after_command(
    settings: CollectorSettings, ledger: Ledger, progress: Callable[[str, float], None]
) -> list[str]:
    """Archive what is due, unless a collector is there to do it. Return any warning."""
    due = policy(settings, ledger.clock())
    if not (ledger.archive.writable and moving.has_work(ledger, due)):
        return []
    try:
        with lock_state(settings.state_dir, "collector"):
            pass
    except InputError:
        return []
    try:
        with files.explained(settings.state_dir / schema.FILE):
            moving.run(ledger, due, partial(progress, "archiving"))
    except InputError as error:
        return [f"the ledger is up to date, but old days were not archived: {error}"]
    return []


async def run_apart(settings: CollectorSettings, now: float) -> None:
    """Archive what is due in another process, which takes its memory and its CPU time with it."""
    due = policy(settings, now)

    def has_work() -> bool:
        with Ledger.read(settings.state_dir, lambda: now) as ledger:
            return moving.has_work(ledger, due)

    try:
        if not await asyncio.to_thread(has_work):
            return
        # -P keeps the working folder off its import path, and its own session keeps Ctrl-C away.
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", __name__, *map(str, (settings.state_dir, now, *due))),
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            start_new_session=True,
        )
    except (OSError, InputError, files.StorageError) as error:
        raise ArchiveError(str(error)) from None
    try:
        said = (await process.communicate())[0].decode(errors="replace").strip().rpartition("\n")[2]
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()  # any step of its work can be the last
        await process.wait()
    if process.returncode:
        raise ArchiveError(said or f"its process ended with status {process.returncode}")
    log.info("archive brought up to date", days_written=int(said))


def _main(state_dir: str, now: str, before: str, above: str) -> None:
    os.nice(5)
    try:
        with (
            files.explained(Path(state_dir, schema.FILE)),
            Ledger.open(Path(state_dir), lambda: float(now)) as ledger,
        ):
            print(len(moving.run(ledger, Policy(float(before), int(above)))))
    except InputError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    _main(*sys.argv[1:])

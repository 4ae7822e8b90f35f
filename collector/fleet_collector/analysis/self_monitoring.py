"""How the collector is doing, as its ledger tells it."""

import contextlib
from pathlib import Path

import msgspec
from msgspec import Struct

from fleet_collector.influx import lines
from fleet_collector.ledger import outbox, streams
from fleet_collector.ledger.store import Ledger
from fleet_core.messages import refusals
from fleet_rules.health import Health

_BACKUP_MARK = "last-backup"


class HealthRecord(Struct):
    """What a running collector stores every few seconds."""

    time: float
    health: Health


def heartbeat(ledger: Ledger) -> HealthRecord | None:
    """Return the collector's last word on itself."""
    stored = ledger.get("health")
    return msgspec.json.decode(stored, type=HealthRecord) if stored else None


def note_backup(state_dir: Path) -> None:
    """Leave word of a backup, unless this user may only read the folder."""
    with contextlib.suppress(OSError):
        (state_dir / _BACKUP_MARK).unlink(missing_ok=True)  # it may be another user's
        (state_dir / _BACKUP_MARK).touch()


def last_backup(state_dir: Path) -> float | None:
    """Return when the state was last backed up."""
    mark = state_dir / _BACKUP_MARK
    return mark.stat().st_mtime if mark.exists() else None


def gauges(ledger: Ledger) -> dict[str, float]:
    """Return the collector's present figures, by name."""
    now, waiting = ledger.clock(), outbox.depth(ledger)
    known, reporting = streams.count_hosts(ledger)
    return {
        "hosts_reporting": reporting,
        "hosts_silent": known - reporting,
        "outbox_points": waiting.points,
        "outbox_bytes": waiting.size,
        "outbox_age_seconds": now - (waiting.oldest or now),
        "ledger_bytes": ledger.size(),
        "archive_bytes": sum(file.bytes for file in ledger.archive.files()),
    }


def point(ledger: Ledger) -> str:
    """Return the `collector` point: gauges, and lifetime counters."""
    counters = ledger.counters()
    fields = gauges(ledger) | {
        "samples": counters.get("samples", 0),
        "simulated_samples": counters.get("simulated_samples", 0),
        "duplicates": counters.get("duplicates", 0),
        "refused": sum(refusals(counters).values()),
        "points_dropped": sum(
            n for name, n in counters.items() if name.endswith(("_dropped", "_rejected"))
        ),
    }
    return lines.line(
        "collector", {"ledger": ledger.get("id")}, fields, int(ledger.clock()) * 10**9
    )

"""The latest advice and savings, for pages. On a large fleet they take seconds to work out.

They are kept in the state folder, for each set of teams that a login is limited to. A page that
finds them old shows them with their time, while a process of its own works them out again.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Struct

from fleet_collector import callers
from fleet_collector.analysis.advising.service import fleet_advice
from fleet_collector.analysis.savings import followed, visible_savings
from fleet_collector.app.savings import Savings, on_offer, summarize_savings
from fleet_collector.ledger.store import Ledger
from fleet_collector.settings import CollectorSettings
from fleet_collector.web.questions import Question
from fleet_collector.web.workers import WorkerJob, worker_command
from fleet_core.errors import InputError
from fleet_core.units import MINUTE
from fleet_cost.advice.results import Advice
from fleet_cost.savings import Saving

_FOLDER = "latest-advice"
# A result lasts for this many times as long as it took, up to a limit.
_LASTS, _LONGEST = 100, 15 * MINUTE
_QUICK = 0.25  # seconds that a page may wait for a new one

_renewals: list[subprocess.Popen[bytes]] = []


class LatestAdvice(NamedTuple):
    """What `fleetctl advise` and `fleetctl savings` gave at a time. Savings' states are current."""

    time: float
    renewing: bool
    advice: Advice
    savings: Savings


class _KeptAdvice(Struct):
    time: float
    took: float
    advice: Advice
    on_offer: list[Saving]
    stored: list[Saving]
    measured: list[Saving]  # those stored, with their measurements


class RenewAdvice(Question[None]):
    """A job for a worker that nobody waits for."""

    def answer(self, settings: CollectorSettings, now: float) -> None:
        """Work the advice out and keep it. After a failure the next page does, and shows why."""
        _work_out(settings, now)


def latest_advice(settings: CollectorSettings, now: float) -> LatestAdvice:
    """Return the caller's advice and savings, at once unless there have never been any."""
    kept, renewing = None, False
    with contextlib.suppress(OSError, msgspec.DecodeError):  # another version's, or none
        path = _path(settings)
        kept = _read(path, path.stat().st_mtime_ns)
    if kept and not 0 <= now - kept.time < min(_LASTS * kept.took, _LONGEST):
        if renewing := kept.took > _QUICK:
            _renew(settings, now)
        else:
            kept = None
    kept = kept or _work_out(settings, now)
    with Ledger.read(settings.state_dir, lambda: now) as ledger, ledger.reading():
        stored = kept.measured if visible_savings(ledger) == kept.stored else followed(ledger)
    savings = summarize_savings(settings, stored, kept.on_offer, now)
    return LatestAdvice(kept.time, renewing, kept.advice, savings)


def start_if_none(settings: CollectorSettings, now: float) -> bool:
    """Have the caller's advice worked out if there has never been any. Tell whether that is so."""
    if missing := not _path(settings).exists():
        _renew(settings, now)
    return missing


def _path(settings: CollectorSettings) -> Path:
    name = hashlib.sha256(repr(callers.current().teams).encode()).hexdigest()[:32]
    return settings.state_dir / _FOLDER / f"{name}.json"


@functools.lru_cache(maxsize=4)
def _read(path: Path, _written: int) -> _KeptAdvice:
    return msgspec.json.decode(path.read_bytes(), type=_KeptAdvice)


def _work_out(settings: CollectorSettings, now: float) -> _KeptAdvice:
    began, path = time.process_time(), _path(settings)
    try:
        with Ledger.read(settings.state_dir, lambda: now) as ledger, ledger.reading():
            advice = fleet_advice(ledger, settings.tables(), settings.advisor)
            found = (
                on_offer(settings, ledger, advice, now),
                visible_savings(ledger),
                followed(ledger),
            )
    except InputError:
        path.unlink(missing_ok=True)
        raise
    kept = _KeptAdvice(now, time.process_time() - began, advice, *found)
    # On a full disk, pages are only slower.
    with contextlib.suppress(OSError):
        path.parent.mkdir(exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        try:
            partial.write_bytes(msgspec.json.encode(kept))
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    return kept


def _renew(settings: CollectorSettings, now: float) -> None:
    """Start a worker with one job, unless one is at work. It ends by `http.deadline`."""
    if _renewals and _renewals[0].poll() is None:
        return
    process = subprocess.Popen(
        worker_command(settings), stdin=subprocess.PIPE, stdout=subprocess.DEVNULL
    )
    _renewals[:] = [process]
    assert process.stdin
    with process.stdin as jobs:
        pickle.dump(WorkerJob(RenewAdvice(), settings, now, callers.current()), jobs)

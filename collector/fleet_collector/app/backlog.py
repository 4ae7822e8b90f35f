"""Samples that came too late for the live rules, which get a review as an import does."""

import asyncio
import json
import time

from fleet_collector.ingest.readings import Reading
from fleet_collector.ledger import periods
from fleet_collector.ledger.files import StorageUnavailableError
from fleet_collector.ledger.schema import PERIOD
from fleet_collector.ledger.store import Ledger
from fleet_collector.replay.review import review
from fleet_collector.settings import CollectorSettings
from fleet_core.errors import ServiceError
from fleet_core.logs import get_logger
from fleet_cost.tables import Tables

log = get_logger(__name__)

_KEY = "unreviewed"
# A review goes by quarter hours, so it has nothing to add about a sample that is less late.
_LATE_SECONDS = PERIOD
_QUIET_SECONDS = 3


def note(ledger: Ledger, readings: list[Reading]) -> None:
    """Remember the time of the late ones among some samples, in the transaction that books them."""
    before_ms = (ledger.clock() - _LATE_SECONDS) * 1000
    if late := [each.sample for each in readings if each.sample.end_ms < before_ms]:
        since, until, count = json.loads(ledger.get(_KEY) or "[1e12, 0, 0]")
        since = min(since, periods.floor(min(each.start_ms for each in late) / 1000))
        until = max(until, periods.ceiling(max(each.end_ms for each in late) / 1000))
        ledger.put(_KEY, json.dumps([since, until, count + len(late)]))


async def review_when_quiet(settings: CollectorSettings, tables: Tables, ledger: Ledger) -> None:
    """Wait a moment, and if no more late samples came, run the window rules over their time."""
    noted = ledger.get(_KEY)
    await asyncio.sleep(_QUIET_SECONDS)
    if not noted or ledger.get(_KEY) != noted:
        return
    since, until, _ = json.loads(noted)

    def run() -> None:
        with Ledger.read(settings.state_dir, ledger.clock) as own:
            review(settings, tables, own, since, until)

    began, trouble = time.monotonic(), None
    try:
        await asyncio.to_thread(run)
    except (ServiceError, StorageUnavailableError) as error:
        trouble = error  # such as a full disk, so the review is tried again
    except Exception as error:
        log.error("cannot run the rules over late samples", exc_info=error)
    if not trouble and ledger.get(_KEY) == noted:
        ledger.put(_KEY, "")
    # However often hosts come back with a backlog, reviews take a tenth of the time at most.
    await asyncio.sleep(10 * (time.monotonic() - began))
    if trouble:
        raise trouble

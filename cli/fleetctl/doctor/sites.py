"""Checks of the other collectors that a configuration lists."""

import asyncio
import time

from fleet_collector.settings import CollectorSettings
from fleet_collector.settings.collectors import ListedCollector
from fleet_collector.sites.links import NoAnswerError, RemoteCollector
from fleet_core.text import plural, some
from fleet_core.units import DAY
from fleetctl.doctor.checks import Check, from_message


async def check_sites(settings: CollectorSettings, timeout: float) -> list[Check]:
    """Ask each what it holds of the last day, as a report would."""
    asked = (asyncio.to_thread(_check, each, timeout) for each in settings.collectors)
    return await asyncio.gather(*asked)


def _check(listed: ListedCollector, timeout: float) -> Check:
    name, now = f"site {listed.name}", int(time.time())
    link = RemoteCollector(listed.model_copy(update={"timeout": timeout}))
    try:
        holds = link.outline(earliest=now - DAY, since=now - DAY, until=now)
    except NoAnswerError as error:
        return from_message(name, "failed", str(error), "start it, or correct its [[collectors]]")
    if holds.teams is not None:
        fix = "give it a viewer's token for the whole fleet"
        return Check(name, "warning", f"its token sees only {some(holds.teams)}", fix)
    return Check(name, "ok", f"{listed.url} has {plural(len(holds.hosts), 'host')} in the last day")

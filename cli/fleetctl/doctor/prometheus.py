"""Checks of the Prometheus that a collector follows."""

import asyncio
import contextlib
import time

from fleet_collector.ingest.prometheus.source import PrometheusSource
from fleet_collector.settings import CollectorSettings
from fleet_core.errors import InputError
from fleet_core.units import MINUTE
from fleetctl.doctor.checks import Check, from_message

_NAME = "Prometheus"
_RECENT_MS = 5 * MINUTE * 1000


async def check_prometheus(settings: CollectorSettings, timeout: float) -> list[Check]:
    """Read the last few minutes as the collector would, and say what they hold and lack."""
    try:
        return await asyncio.to_thread(_read_recent, settings, timeout)
    except InputError as error:
        return [from_message(_NAME, "failed", str(error), "start it, or correct [prometheus]")]


def _read_recent(settings: CollectorSettings, timeout: float) -> list[Check]:
    if (server := settings.prometheus) is None:
        return []
    impatient = server.model_copy(update={"timeout": timeout})
    source = PrometheusSource(impatient, settings.tables().catalogue, tries=1)
    end_ms = round(time.time() * 1000)
    with contextlib.closing(source.client):
        windows = source.read(end_ms - _RECENT_MS, end_ms - _RECENT_MS, end_ms)
        hosts = [host for window in windows for host in window.by_host(fine=True)]
    noticed, address = source.noticed, source.client.address
    if not hosts:
        detail = f"{address} has nothing from the last 5 minutes"
        return [Check(_NAME, "failed", detail, noticed.why_nothing(server.selector))]
    return [
        Check(_NAME, "ok", f"{address} has {', '.join(noticed.sources())}"),
        *(
            from_message(_NAME, "warning", line.removesuffix("."), "see docs/prometheus.md")
            for line in noticed.missing(server.bill_gaps)
        ),
    ]

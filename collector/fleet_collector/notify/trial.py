"""The test page, which takes the routes and formats of a real one but needs no collector."""

import asyncio
import contextlib
import time
import uuid
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from fleet_collector.ledger.alerts.queue import Message
from fleet_collector.notify.message import owner
from fleet_collector.notify.receivers import build_receivers
from fleet_collector.notify.receivers.base import Receiver
from fleet_collector.notify.routing import route
from fleet_collector.notify.sender import Sender, Timer
from fleet_collector.settings.notify import LinkSettings, NotifySettings
from fleet_core.errors import InputError, suggest
from fleet_rules.alerts import Alert, Severity


class TestPageResult(Struct, frozen=True):
    """What one receiver made of the test page."""

    name: str
    type: str
    outcome: Literal["sent", "skipped", "failed"]
    detail: str


async def send_test_page(
    settings: Sequence[NotifySettings],
    links: LinkSettings,
    severity: Severity = "critical",
    team: str | None = None,
    receiver: str | None = None,
    ring_seconds: float = 10.0,
) -> list[TestPageResult]:
    """Open and close a page wherever it is routed, or at `receiver` whatever its routes.

    PagerDuty's stays open for `ring_seconds`, so that it has time to reach someone.
    """
    receivers = build_receivers(settings, links)
    names = [each.name for each in receivers]
    if not receivers:
        raise InputError("no receivers are configured; add a [[notify]] table to collector.toml")
    if receiver is not None and receiver not in names:
        hint = suggest(receiver, names) or f"; use {', '.join(names)}"
        raise InputError(f"no receiver is called {receiver!r}{hint}")
    alert = Alert(
        id=f"test-{uuid.uuid4().hex[:12]}",
        rule="TestPage",
        kind="test",
        severity=severity,
        subject="fleetctl",
        summary="This is a test of alert delivery. Nothing is wrong, and it closes by itself.",
        labels={"team": team} if team else {},
        state="firing",
        started_at=(now := time.time()),
        fired_at=now,
    )

    async def attempt(each: Receiver) -> TestPageResult:
        kind = each.settings.type
        if receiver is None and route(each.settings, alert) == "off":
            return TestPageResult(
                each.name, kind, "skipped", f"takes no {severity} alert of {owner(alert)}"
            )
        return TestPageResult(each.name, kind, *await _page(each, alert, ring_seconds))

    return await asyncio.gather(*(attempt(r) for r in receivers if receiver in (None, r.name)))


async def _page(
    receiver: Receiver, alert: Alert, ring_seconds: float
) -> tuple[Literal["sent", "failed"], str]:
    address = receiver.address()
    with contextlib.closing(Sender(receiver, Timer())) as sender:

        async def tell(news: Alert) -> str | None:
            message = Message("test", news.id, time.time(), (news,), int(news.state == "firing"))
            (body,) = receiver.bodies([message], address, time.time())
            return (await sender.post(address, body)).error

        if error := await tell(alert):
            return "failed", error
        if receiver.resend_seconds:
            # Alertmanager tells no one of an alert that ends within its group wait.
            return "sent", "opened; it lapses in two minutes"
        try:
            if receiver.settings.type == "pagerduty":
                await asyncio.sleep(ring_seconds)
        finally:
            error = await tell(replace(alert, state="resolved", resolved_at=time.time()))
    return ("failed", f"opened but not closed: {error}") if error else ("sent", "opened and closed")

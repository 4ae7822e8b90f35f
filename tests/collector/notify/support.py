"""Alerts to send, and a dispatcher that runs on fast time."""

import asyncio
import contextlib
import time

from msgspec.structs import replace

from fleet_collector.notify.dispatcher import Dispatcher
from fleet_collector.notify.sender import Timer
from fleet_collector.settings.notify import LinkSettings, NotifySettings
from fleet_core.database import connect
from fleet_rules.alerts import Alert
from tests.support.receivers import ROUTING_KEY

LINKS = LinkSettings(runbook_url="https://wiki.example/runbook", grafana_url="https://g.example")


class FastTimer(Timer):
    """Time that runs `speed` times as fast, for the dispatcher and the stand-ins alike."""

    def __init__(self, speed=200):
        self.speed = speed

    def now(self):
        return time.monotonic() * self.speed

    async def sleep(self, seconds):
        await asyncio.sleep(seconds / self.speed)


FAST = FastTimer()


def alert(host="gpu-01", **changes):
    fields = {
        "id": f"Hot/{host}",
        "rule": "Hot",
        "kind": "threshold",
        "severity": "critical",
        "subject": host,
        "summary": "95 C, above 90 C.",
        "labels": {"host": host, "team": "search"},
        "state": "firing",
        "started_at": time.time() - 60,
        "runbook": "threshold",
        "dashboard": "fleet-hosts",
    }
    return Alert(**fields | changes)


def finding(name, money, **changes):
    return alert(name, delivery="digest", severity="info", money_per_month=money, **changes)


def resolved(firing, **changes):
    return replace(firing, state="resolved", resolved_at=time.time(), **changes)


def entry(kind, server, **settings):
    key = {"routing_key": ROUTING_KEY} if kind == "pagerduty" else {}
    return NotifySettings(**{"type": kind, "url": server.url} | key | settings)


async def until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        await asyncio.sleep(0.005)
    return value


class Office:
    """A dispatcher on a database file. A second one on the same folder is a restart."""

    def __init__(self, folder, *entries, clock=time.time, links=LINKS):
        self.db = connect(folder / "alerts.db")
        self.db.execute("PRAGMA synchronous = OFF")
        self.clock = clock
        self.dispatcher = Dispatcher(self.db, entries, links, clock, FAST)

    def send(self, *alerts, group="group"):
        self.dispatcher.enqueue(group, alerts, self.clock())

    def status(self, name=None):
        return next(each for each in self.dispatcher.status() if name in (None, each.name))

    async def drained(self):
        await until(lambda: not any(each.queued for each in self.dispatcher.status()))

    async def __aenter__(self):
        self._task = asyncio.create_task(self.dispatcher.run())
        return self

    async def __aexit__(self, *_):
        self._task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await self._task
        self.db.close()

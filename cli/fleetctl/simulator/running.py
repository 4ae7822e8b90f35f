"""Running a simulated fleet through the real collector, in this process."""

import asyncio
import secrets
from collections.abc import Callable
from itertools import groupby

from fleet_collector.app.pipeline import Pipeline
from fleet_collector.daemon import Daemon
from fleet_core import topics
from fleet_core.messages import encode
from fleet_core.mqtt import Broker, MqttLink
from fleet_core.transport import Link, LocalBus
from fleet_core.units import HOUR
from fleetctl.simulator.fleet import SimulatedFleet
from fleetctl.simulator.publisher import Publisher
from fleetctl.simulator.sampling import samples

_LIVE_INTERVAL_SECONDS = 10


class Clock:
    """Simulated time, for a Pipeline."""

    def __init__(self, now: float) -> None:
        self.now = now

    def __call__(self) -> float:
        """Return the Unix time."""
        return self.now


def feed(
    pipeline: Pipeline,
    clock: Clock,
    fleet: SimulatedFleet,
    end: float,
    interval: float,
    each_hour: Callable[[], object] = lambda: None,
) -> None:
    """Give a pipeline the fleet's messages from its clock's time to `end`, each when it is due."""
    # Simulated history is not worth a disk flush for each commit.
    pipeline.ledger.skip_syncing()
    history = samples(fleet, clock.now, end, interval)
    for end_ms, due in groupby(history, key=lambda pair: pair[1].end_ms):
        before, clock.now = clock.now, end_ms / 1000
        for origin, sample in due:
            pipeline.receive(topics.topic(origin, topics.SAMPLES), encode(sample))
        pipeline.commit()
        if clock.now // HOUR != before // HOUR:
            pipeline.settle()
            pipeline.maintain()
            each_hour()
    pipeline.finish()


async def run_live(
    pipeline: Pipeline,
    fleet: SimulatedFleet,
    start: float,
    broker: Broker | None,
    on_start: Callable[[Daemon], None],
) -> None:
    """Run a collector, and the fleet from `start` on, until cancelled."""
    bus = LocalBus()

    def link() -> Link:
        return MqttLink(broker, f"fleetctl-demo-{secrets.token_hex(4)}") if broker else bus.link()

    collector_link = link()
    daemon = Daemon(pipeline, collector_link)

    async def publish() -> None:
        await daemon.started.wait()
        on_start(daemon)
        while not collector_link.connected:  # noqa: ASYNC110 (a Link has no event to wait on)
            await asyncio.sleep(0.1)
        await Publisher(link()).run(samples(fleet, start, None, _LIVE_INTERVAL_SECONDS))

    tasks = [asyncio.create_task(daemon.run()), asyncio.create_task(publish())]
    try:
        (ended, *_), _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        ended.result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)

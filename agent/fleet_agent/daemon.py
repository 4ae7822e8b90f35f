"""The agent's life: sample, spool and publish until stopped."""

import asyncio
import contextlib
import copy
import os
import time
from collections import Counter

import msgspec

from fleet_agent import control
from fleet_agent.delivery.publisher import Publisher
from fleet_agent.delivery.spool import Spool
from fleet_agent.delivery.store import Entry, Key
from fleet_agent.host import HostSampler, HostState
from fleet_agent.limits import encode_within_limits
from fleet_agent.settings import AgentSettings
from fleet_agent.threads import Lane
from fleet_agent.timeline import Timeline, read_anchor, write_anchor
from fleet_core import __version__, topics
from fleet_core.logs import Throttle, get_logger
from fleet_core.messages import LAST_MS, VERSION, Presence, RefusedError, Sample, encode
from fleet_core.problems import LIMITS
from fleet_core.service import lock_state, notify
from fleet_core.transport import Link

log = get_logger(__name__)

_LAST_ACK_SECONDS = 3
_CLOSING_SECONDS = 5


class _Saved(msgspec.Struct):
    """What is committed with each sample, for the next agent to continue from."""

    host: HostState
    dropped: dict[str, int]


async def run_agent(settings: AgentSettings, link: Link | None = None) -> None:
    """Run until cancelled, then take a last sample and wait briefly for its acknowledgement.

    Without a `link`, connect to the configured broker.
    """
    with lock_state(settings.state_dir, "agent"):
        agent = Agent(settings, link)
        running = asyncio.create_task(agent.run())
        try:
            await asyncio.shield(running)
        except asyncio.CancelledError:
            agent.stop()
            await running
            raise


class Agent:
    """One run of the agent, which is one epoch of samples."""

    def __init__(self, settings: AgentSettings, link: Link | None = None) -> None:
        self._settings = settings
        self._epoch = os.urandom(8).hex()
        self._seq = 0
        self._link = link or _broker_link(settings, self._epoch)
        self._spool = Spool(settings.state_dir, settings.spool.max_age, settings.spool.max_size)
        self._publisher = Publisher(self._link, self._spool, settings.origin, self._epoch)
        self._problems: dict[str, str] = {}
        self._anchor = settings.state_dir / "clock.json"
        self._anchored_ms: int | None = None
        self._lane = Lane("clock")
        self._throttle = Throttle()
        self._stopping = asyncio.Event()

    def stop(self) -> None:
        """Make `run` finish."""
        self._stopping.set()

    async def run(self) -> None:
        """Sample at each interval until `stop` is called."""
        async with contextlib.AsyncExitStack() as stack:
            saved = await self._restore()
            stack.push_async_callback(self._close_spool)
            stack.callback(self._lane.close)
            host = HostSampler(self._settings, saved, read_anchor(self._anchor))
            await stack.enter_async_context(host)
            commands = {"pause": host.pause, "resume": host.resume}
            await stack.enter_async_context(control.serve(self._settings.state_dir, commands))
            group = await stack.enter_async_context(asyncio.TaskGroup())
            for work in (self._spool.keep_writing(self._publisher.offer), self._publisher.run()):
                stack.callback(group.create_task(work).cancel)
            log.info("agent started", host=self._settings.host, backlog=len(self._spool))
            notify("READY=1")
            due = time.monotonic()
            while not self._stopping.is_set():
                due += self._settings.interval
                if due <= time.monotonic():  # after a freeze, do not sample in a burst
                    due = time.monotonic() + self._settings.interval
                await self._wait_until(due)
                self._seq += 1
                sample, state = await host.sample(self._epoch, self._seq), host.state()
                self._record(sample, state)
                await self._keep_offset(state.timeline)
            await self._say_goodbye()

    async def _wait_until(self, due: float) -> None:
        """Sleep until the monotonic time `due` or a stop, feeding the watchdog meanwhile."""
        feed = int(os.environ.get("WATCHDOG_USEC") or 30e6) / 3e6
        while True:
            notify("WATCHDOG=1")
            if self._stopping.is_set() or (left := due - time.monotonic()) <= 0:
                return
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(left, feed)):
                    await self._stopping.wait()

    async def _restore(self) -> HostState | None:
        contents = await self._spool.open()
        if contents.state is None:
            return None
        try:
            saved = msgspec.json.decode(contents.state, type=_Saved)
        except msgspec.DecodeError as error:
            log.warning("saved counters are unreadable; starting afresh", error=str(error))
            return None
        self._spool.dropped.update(saved.dropped)
        return saved.host if contents.current else None

    def _record(self, sample: Sample, state: HostState) -> None:
        spool, key = self._spool, Key(sample.epoch, sample.seq)
        own = {"spool": spool.problem, "collector": self._publisher.problem}
        sample.problems = {name: text for name, text in own.items() if text} | sample.problems
        sample.dropped = dict(spool.dropped + Counter(sample.dropped))
        sample.backlog, sample.version = len(spool), __version__
        # Read again, since a renewal needs no restart.
        if ends := self._settings.mqtt.certificates():
            sample.certificate_ends_ms = min(round(min(ends.values()) * 1000), LAST_MS)
        self._log_changes(sample.problems)
        try:
            payload = encode_within_limits(sample)
        except RefusedError as error:
            spool.drop(key, "invalid", str(error))
            return
        spool.add(Entry(key, sample.elapsed, payload), encode(_Saved(state, sample.dropped)))

    async def _keep_offset(self, timeline: Timeline) -> None:
        if timeline.offset_ms != self._anchored_ms:
            with contextlib.suppress(TimeoutError):
                await self._lane.call_within(0.1, write_anchor, self._anchor, copy.copy(timeline))
                self._anchored_ms = timeline.offset_ms

    def _log_changes(self, problems: dict[str, str]) -> None:
        for source, text in problems.items():
            if self._problems.get(source) == text:
                continue
            if source.startswith(LIMITS):
                log.info("note", source=source, detail=text)
            elif self._throttle.allows(source):
                log.warning("problem", source=source, detail=text)
        for source in self._problems.keys() - problems.keys():
            if self._throttle.allows(("cleared", source)):
                log.info("problem cleared", source=source)
        self._problems = problems

    async def _say_goodbye(self) -> None:
        last = Key(self._epoch, self._seq)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LAST_ACK_SECONDS):
                while self._link.connected and self._spool.awaits(last):  # noqa: ASYNC110
                    await asyncio.sleep(0.02)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LAST_ACK_SECONDS):
                await self._publisher.announce(
                    Presence(v=VERSION, epoch=self._epoch, state="stopped")
                )

    async def _close_spool(self) -> None:
        try:
            await asyncio.wait_for(self._spool.close(), _CLOSING_SECONDS)
        except TimeoutError:
            log.error("the disk did not answer; the last samples may be lost")
        log.info("agent stopped", backlog=len(self._spool))


def _broker_link(settings: AgentSettings, epoch: str) -> Link:
    from fleet_core.mqtt import MqttLink

    will = Presence(v=VERSION, epoch=epoch, state="lost")
    return MqttLink(
        settings.mqtt.broker(),
        f"fleetctl-{settings.host}-{epoch}",
        will=(topics.topic(settings.origin, topics.PRESENCE), encode(will)),
    )

"""Taking one sample of this host: its devices, its engines and who holds what."""

import asyncio
from typing import Any, Self

import msgspec

from fleet_agent.attribution.procfs import Proc
from fleet_agent.attribution.shares import Attribution
from fleet_agent.devices.records import Occupant
from fleet_agent.devices.sampler import DeviceSampler
from fleet_agent.engines.discovery import Census, Discovery
from fleet_agent.engines.engine import is_loopback
from fleet_agent.engines.roster import Roster, RosterState
from fleet_agent.resource_id import find_resource_id
from fleet_agent.schedulers.allocations import View
from fleet_agent.schedulers.holds import Schedulers
from fleet_agent.settings import AgentSettings
from fleet_agent.threads import Lane
from fleet_agent.timeline import Now, Timeline, boot_id
from fleet_core.messages import VERSION, Sample
from fleet_core.problems import LIMITS

_BLIND = ("stalled", "lost", "paused", "error")


class HostState(msgspec.Struct):
    """The baselines at the end of a sample."""

    timeline: Timeline
    devices: dict[str, Any]
    engines: RosterState
    paused: bool = False
    schedulers: dict[str, View] = {}


class HostSampler:
    """Samples of consecutive intervals. The first begins on entry, or where `saved` ended.

    Without `saved`, an `anchor` from this boot still sets the clock.
    """

    def __init__(
        self,
        settings: AgentSettings,
        saved: HostState | None = None,
        anchor: Timeline | None = None,
    ) -> None:
        self._settings = settings
        self._deadline = min(5.0, max(2.0, settings.interval / 2))
        self._boot = boot_id(settings.devices.proc_root)
        self._resource_id = find_resource_id(settings)
        self._earlier = saved.timeline if saved else anchor
        self._saved = saved = (
            saved if saved and saved.timeline.reaches(self._boot, Now.read()) else None
        )
        self._timeline = saved.timeline if saved else Timeline.begin(self._boot, Now.read(), None)
        self._devices = DeviceSampler(
            settings.devices,
            settings.power,
            settings.interval,
            state=saved.devices if saved else None,
        )
        self._roster = Roster(settings.engines, saved.engines if saved else RosterState())
        ports = {
            e.config.address[1] for e in self._roster.engines if e.config and is_loopback(e.label)
        }
        self._discovery = Discovery(Proc(settings.devices.proc_root), settings.discovery, ports)
        self._schedulers = Schedulers(settings, saved.schedulers if saved else {})
        self._lane = Lane("discovery")
        self._census = Census()
        self._holders: dict[str, tuple[Occupant, ...]] = {}

    async def __aenter__(self) -> Self:
        try:
            await self._schedulers.start()
            if self._saved and self._saved.paused:
                await self._devices.pause()
            # Finding and identifying engines is slow. Done later, it would move the first counts
            # away from the time that their sample states.
            await self._look(set())
            await self._devices.start()
            if self._saved is None:
                self._timeline = Timeline.begin(self._boot, Now.read(), self._earlier)
                await self._look(set())
                for engine in self._roster.engines:
                    engine.workloads()  # takes the baseline
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self._schedulers.close()
        self._roster.close()
        self._lane.close()
        await self._devices.close()

    async def pause(self) -> str | None:
        """Release the drivers, or return why not. Engines are still read."""
        if await self._devices.pause():
            return None
        return "paused, but a worker hangs in the driver and still holds it; a reset may fail"

    async def resume(self) -> None:
        """Read devices again."""
        await self._devices.resume()

    def state(self) -> HostState:
        """Return the baselines. Encode them before the next sample changes them."""
        return HostState(
            self._timeline,
            self._devices.state(),
            self._roster.state(),
            self._devices.paused,
            self._schedulers.views,
        )

    async def sample(self, epoch: str, seq: int) -> Sample:
        """Return what happened since the last sample."""
        span = self._timeline.advance(Now.read())
        reading = await self._devices.read()
        # A device that cannot be read stays with its last holders for as long as they live.
        blind = {d.id for d in reading.devices if d.status in _BLIND} - reading.holders.keys()
        holders = {name: self._holders.get(name, ()) for name in blind} | reading.holders
        pids = {holder.pid for held in holders.values() for holder in held}
        problems = reading.problems | await self._look(pids)
        for name in blind:
            holders[name] = tuple(h for h in holders[name] if h.pid in self._census.holders)
        self._holders = holders
        engines = {engine: engine.workloads() for engine in self._roster.engines}
        holds = self._schedulers.holds(reading.devices, reading.parts)
        attribution = Attribution(
            engines, self._holders, self._census.holders, self._settings.workloads, holds
        )
        attribution.assign(reading.devices)
        problems |= attribution.problems | holds.problems
        problems |= {f"engine {e.label}": e.problem for e in engines if e.problem}
        problems |= {LIMITS + e.label: e.limits for e in engines if e.limits}
        problems |= {LIMITS + "exemptions": holds.note} if holds.note else {}
        return Sample(
            v=VERSION,
            epoch=epoch,
            seq=seq,
            oldest=seq,
            boot=self._boot,
            start_ms=span.start_ms,
            end_ms=span.end_ms,
            seconds=None
            if span.elapsed_ms == span.end_ms - span.start_ms
            else span.elapsed_ms / 1000,
            uptime_seconds=self._timeline.uptime_ms / 1000,
            rack=self._settings.labels.rack,
            team=self._settings.labels.team,
            labels=self._settings.labels.own,
            drained=holds.drained,
            resource_id=self._resource_id,
            devices=tuple(reading.devices),
            workloads=tuple(attribution.workloads),
            meters=tuple(reading.meters),
            events=tuple(reading.events),
            problems=problems,
            dropped=dict(reading.dropped),
        )

    async def _look(self, pids: set[int]) -> dict[str, str]:
        """Find the engines and scrape them. Return any problem with the search."""
        problems = {}
        try:
            self._census = await self._lane.call_within(
                self._deadline, self._discovery.census, pids
            )
        except TimeoutError:
            problems["discovery"] = "reading /proc hangs, so engines and owners are as last seen"
        except Exception as error:  # devices and tokens must outlive a surprise in /proc
            problems["discovery"] = f"failed, so engines and owners are as last seen: {error!r}"
        else:
            self._roster.update(self._census)
        await self._roster.scrape(self._deadline)
        return problems


async def sample_once(settings: AgentSettings, seconds: float | None = None) -> Sample:
    """Watch the host for one interval, or for `seconds`. Nothing is stored or sent."""
    async with HostSampler(settings) as host:
        await asyncio.sleep(settings.interval if seconds is None else seconds)
        return await host.sample("once", 1)

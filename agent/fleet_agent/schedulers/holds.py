"""Finding the devices that the schedulers mean, and keeping their threads."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from msgspec import structs

from fleet_agent.attribution.owners import Owner
from fleet_agent.devices.records import DevicePart
from fleet_agent.schedulers.allocations import Allocation, Scheduler, View
from fleet_agent.settings import AgentSettings
from fleet_core.messages import Device
from fleet_core.metrics.exporters import mig_share

_WHOLE = DevicePart(())
_FIRST_ANSWER_SECONDS = 2.0
_FIXES = {
    "kubernetes": "check that the agent can read every accelerator, and see docs/schedulers.md",
    "slurm": "list this host's devices in Slurm's order under slurm.devices",
}

_Names = dict[str, tuple[Device, DevicePart]]


class Hold(NamedTuple):
    """A pod's or a job's `fraction` of one part of a device."""

    owner: Owner
    device: Device
    part: DevicePart
    fraction: float


@dataclass
class Holds:
    """Who holds each device in one sample."""

    by_device: dict[str, list[Hold]] = field(default_factory=dict)
    holders: list[Owner] = field(default_factory=list)
    schedulers: Sequence[Scheduler] = ()
    unknown: Owner | None = None  # stands for holders that a scheduler has not named
    drained: bool = False
    note: str = ""  # on an exemption that cannot be read
    problems: dict[str, str] = field(default_factory=dict)

    def identify(self, owner: Owner | None) -> Owner | None:
        """Return the holder that a process's owner is, or else its best description."""
        if owner is None or not owner.id:
            return owner
        owner = next(filter(None, (each.describe(owner) for each in self.schedulers)), owner)
        same = [each for each in self.holders if owner.id == each.id or owner.label == each.label]
        if not (same or owner.namespace) and owner.pod:
            same = [each for each in self.holders if each.pod == owner.pod]
        return same[0] if len(same) == 1 else owner


class Schedulers:
    """The schedulers of this host. Until one answers, its `saved` view stands."""

    def __init__(self, settings: AgentSettings, saved: Mapping[str, View]) -> None:
        self._each: dict[str, Scheduler] = {}
        period = min(10.0, max(0.1, settings.interval))
        # Imported only where needed, since imports are most of the agent's memory.
        kubernetes = settings.kubernetes
        if kubernetes.has_kubelet or (settings.devices.exporters and kubernetes.enabled is None):
            from fleet_agent.schedulers.kubernetes import Kubernetes

            self._each["kubernetes"] = Kubernetes(settings, period, saved.get("kubernetes", View()))
        if settings.slurm.wanted:
            from fleet_agent.schedulers.slurm import Slurm

            self._each["slurm"] = Slurm(settings, period, saved.get("slurm", View()))
        self.views = {name: view for name, view in saved.items() if name in self._each}

    async def start(self) -> None:
        """Begin to ask. With nothing saved, wait briefly for the first answers."""
        pollers = [poller for each in self._each.values() for poller in each.pollers]
        for poller in pollers:
            poller.start()
        until = time.monotonic() + (0 if self.views else _FIRST_ANSWER_SECONDS)
        while any(p.problem is None for p in pollers) and time.monotonic() < until:  # noqa: ASYNC110
            await asyncio.sleep(0.01)

    def close(self) -> None:
        """Stop asking."""
        for each in self._each.values():
            for poller in each.pollers:
                poller.stop()

    def holds(self, devices: Sequence[Device], parts: Mapping[str, Sequence[DevicePart]]) -> Holds:
        """Return the holders as they were last heard of."""
        holds = Holds(schedulers=list(self._each.values()))
        names = _names(devices, parts) if self._each else {}
        for name, scheduler in self._each.items():
            self.views[name] = view = scheduler.view(parts)
            holds.drained |= view.drained
            absent = [text for each in view.allocations for text in _place(each, names, holds)]
            if absent and devices:
                holds.problems[f"{name} devices"] = f"{absent[0]}; {_FIXES[name]}"
            if absent or not view.complete:
                holds.unknown = Owner("unknown", name)
            for poller in scheduler.pollers:
                if poller.problem != "":
                    holds.problems[poller.name] = poller.problem or "it has not answered yet"
        return holds


def _names(devices: Sequence[Device], parts: Mapping[str, Sequence[DevicePart]]) -> _Names:
    """Return each part by all its names. `GPU 2 of 8` counts slices and dies, as Slurm does."""
    names: _Names = {}
    in_order = []
    for device in devices:
        own = parts.get(device.id, ())
        whole = [device.id, str(device.index)]
        if device.id.startswith("GPU-") and not any(part.names for part in own):
            whole.append(f"nvidia{device.index}")
        if device.id.startswith("amd-"):  # a lost card may never have given its parts
            whole.append(device.id.removeprefix("amd-"))
        names = {name.lower(): (device, _WHOLE) for name in whole} | names
        for part in own:
            spellings = (*part.names, f"{device.id}/{part.slice}")
            names |= {name.lower(): (device, part) for name in spellings}
        pieces = [part for part in own if part.slice and not part.slice.startswith("core-")]
        in_order += [(device, part) for part in pieces or [_WHOLE]]
    return names | {f"gpu {at} of {len(in_order)}": each for at, each in enumerate(in_order)}


def _place(allocation: Allocation, names: _Names, into: Holds) -> list[str]:
    """Add one allocation's holds. Return what it has that this host does not show."""
    owner, absent = allocation.owner, []
    held: dict[tuple[str, str], Hold] = {}
    for grant in allocation.grants:
        if (found := names.get(grant.name.lower())) is None:
            if grant.accelerator:
                absent.append(f"{owner.label} holds {grant.name}, which the agent cannot find")
            continue
        device, part = found
        if grant.profile:
            share = mig_share(grant.profile, device.name)
            part = DevicePart((), f"{owner.id}/{len(held)}", share, profile=grant.profile)
        before = held.get(key := (device.id, part.slice))
        held[key] = Hold(owner, device, part, grant.fraction + (before.fraction if before else 0))
    if held and owner.holder:
        profiles = ",".join(sorted({hold.part.profile for hold in held.values()} - {""}))
        owner = replace(owner, holder=structs.replace(owner.holder, slice=profiles))
        into.holders.append(owner)
        for hold in held.values():
            into.by_device.setdefault(hold.device.id, []).append(hold._replace(owner=owner))
        if allocation.note:
            into.note = allocation.note
    return absent

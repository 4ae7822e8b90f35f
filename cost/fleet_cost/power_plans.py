"""Which power caps or moves bring a rack within its budget, found by replaying its history.

Arrays have one value for each period of the history, and zero where nothing is known.
"""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from fleet_cost.catalogue import Accelerator

Values = NDArray[np.float64]

LOWEST_CAP = 0.4  # of a device's limit; drivers refuse much less

_IDLE = 0.1  # of a chip's limit, where the catalogue has no idle draw
_MORE_HOSTS = 3
_CAP_COMMANDS = {
    "NVIDIA": "sudo nvidia-smi --power-limit={}",
    "AMD": "sudo rocm-smi --setpoweroverdrive {}",
}


@dataclass(frozen=True, eq=False)
class HostDraw:
    """What one host drew and did."""

    name: str
    chip: Accelerator | None
    devices: int
    training: bool  # most of its work is
    device_watts: Values  # the mean of one device
    utilization: Values
    wall_watts: Values

    def cap(self, fraction: float) -> float | None:
        """Return a part of its devices' limit in watts, if they can be capped."""
        if self.chip and self.chip.tdp_watts and self.chip.vendor in _CAP_COMMANDS:
            return fraction * self.chip.tdp_watts // 5 * 5
        return None


@dataclass(frozen=True, eq=False)
class RackDraw:
    """A rack's highest reading in each period, and the most that it should draw."""

    name: str
    target_watts: float
    peaks: Values
    hosts: Sequence[HostDraw] = ()
    host_peak_watts: float = 0.0  # the most that any one of them drew at a moment

    def most(self, host: HostDraw) -> Values:
        """Return the most that a host can have drawn in each period, if the bursts were its own."""
        bursts = (self.peaks - sum(each.wall_watts for each in self.hosts)).clip(0)
        room = (self.host_peak_watts - host.wall_watts).clip(0) * (host.wall_watts > 0)
        return np.asarray(host.wall_watts + np.minimum(bursts, room))


class PowerCap(Struct):
    """A limit for each device of some hosts, and the command that sets it on each."""

    accelerator: str
    watts: float
    hosts: list[str]
    command: str
    undo_command: str


class HostMove(Struct):
    """A host that another rack could take."""

    host: str
    to_rack: str
    peak_watts: float


class PowerPlan(Struct, kw_only=True):
    """One way to keep a rack within its target."""

    kind: Literal["cap_training", "cap", "move", "add_hosts"]
    peak_watts: float  # that the history would have had
    caps: list[PowerCap] = []
    moves: list[HostMove] = []
    added_hosts: int = 0
    # The part of the rack's work that the caps would take away. Modelled.
    throughput_loss_low: float = 0.0
    throughput_loss_high: float = 0.0


def plans(rack: RackDraw, others: Sequence[RackDraw]) -> list[PowerPlan]:
    """Return the ways to bring a rack within its target, and then those to add hosts to it."""
    found: list[PowerPlan | None] = []
    if rack.peaks.max() > rack.target_watts:
        training = [host for host in rack.hosts if host.training]
        if training and len(training) < len(rack.hosts):
            found.append(_capped(rack, training, PowerPlan(kind="cap_training", peak_watts=0)))
        found.append(_capped(rack, rack.hosts, PowerPlan(kind="cap", peak_watts=0)))
        found.append(_moved(rack, others))
    return [*filter(None, found), *_with_more_hosts(rack)]


def after_moves(other: RackDraw, rack: RackDraw, moves: Sequence[HostMove]) -> RackDraw:
    """Return another rack as it would be with the hosts that are moved to it from a rack."""
    arriving = {move.host for move in moves if move.to_rack == other.name}
    added = sum(rack.most(host) for host in rack.hosts if host.name in arriving)
    return replace(other, peaks=other.peaks + added)


def _capped(rack: RackDraw, hosts: Sequence[HostDraw], plan: PowerPlan) -> PowerPlan | None:
    """Complete a plan with the highest caps on some hosts that meet the target, if any do."""
    plan.peak_watts = float(rack.peaks.max())
    if plan.peak_watts <= rack.target_watts:
        return plan
    for percent in range(99, round(100 * LOWEST_CAP) - 1, -1):
        caps = {host: cap for host in hosts if (cap := host.cap(percent / 100))}
        # Means hide bursts, of which a cap sheds more, so this errs on the high side.
        shed = sum(host.devices * (host.device_watts - cap).clip(0) for host, cap in caps.items())
        plan.peak_watts = float((rack.peaks - shed).max())
        if plan.peak_watts <= rack.target_watts:
            work = sum(host.devices * host.utilization.sum() for host in rack.hosts) or 1
            # Power rises with between the first and the third power of the clock.
            plan.throughput_loss_low, plan.throughput_loss_high = (
                float(sum(_lost_work(host, cap, exponent) for host, cap in caps.items()) / work)
                for exponent in (3, 1)
            )
            plan.caps = _listed(caps)
            return plan
    return None


def _lost_work(host: HostDraw, cap: float, exponent: float) -> float:
    assert host.chip
    limit = host.chip.tdp_watts or 0
    idle = host.chip.idle_watts or _IDLE * limit
    while_busy = (host.device_watts - idle) / host.utilization.clip(0.01)
    kept = (cap - idle) / while_busy.clip(1, limit - idle)
    return float(host.devices * (host.utilization * (1 - kept.clip(0, 1) ** (1 / exponent))).sum())


def _listed(caps: dict[HostDraw, float]) -> list[PowerCap]:
    listed: dict[str, PowerCap] = {}
    for host, watts in caps.items():
        chip = host.chip
        assert chip
        commands = (_CAP_COMMANDS[chip.vendor].format(f"{w:.0f}") for w in (watts, chip.tdp_watts))
        entry = listed.setdefault(chip.name, PowerCap(chip.name, watts, [], *commands))
        entry.hosts += [host.name] if host.name else []
    return list(listed.values())


def _moved(rack: RackDraw, others: Sequence[RackDraw]) -> PowerPlan | None:
    """Move the hosts that lower the peak most, while other racks have room, and cap the rest."""
    peaks, moves = {other.name: other.peaks for other in others}, []
    most = {host: rack.most(host) for host in rack.hosts}
    while (excess := rack.peaks.max() - rack.target_watts) > 0:
        choices = [
            (min(excess, relief), -host.wall_watts.max(), room, host.name, other.name)
            for host in rack.hosts
            if (relief := rack.peaks.max() - (rack.peaks - host.wall_watts).max()) > 0
            for other in others
            if (room := other.target_watts - (peaks[other.name] + most[host]).max()) >= 0
        ]
        if not choices:
            break
        *_, name, destination = max(choices)
        host = next(each for each in rack.hosts if each.name == name)
        peaks[destination] = peaks[destination] + most[host]
        staying = [each for each in rack.hosts if each is not host]
        rack = replace(rack, peaks=rack.peaks - host.wall_watts, hosts=staying)
        moves.append(HostMove(name, destination, float(most[host].max())))
    plan = PowerPlan(kind="move", peak_watts=0, moves=moves)
    return _capped(rack, rack.hosts, plan) if moves else None


def _with_more_hosts(rack: RackDraw) -> Iterator[PowerPlan]:
    """Add copies of the hungriest host: as many as fit uncapped, and then a few more under caps."""
    if not (hungriest := max(rack.hosts, key=lambda host: rack.most(host).max(), default=None)):
        return
    most = rack.most(hungriest)
    drawn = most > 0
    room = (rack.target_watts - rack.peaks[drawn]) / most[drawn]
    free = int(room.min()) if drawn.any() and rack.peaks.max() <= rack.target_watts else 0
    for count in range(max(1, free), free + _MORE_HOSTS + 1) if drawn.any() else ():
        added = replace(hungriest, name="", devices=hungriest.devices * count)
        peaks = rack.peaks + count * most
        fuller = replace(rack, peaks=peaks, hosts=[*rack.hosts, added])
        plan = PowerPlan(kind="add_hosts", peak_watts=0, added_hosts=count)
        if not _capped(fuller, fuller.hosts, plan):
            return
        yield plan


def on_each_host(hosts: Sequence[str], command: str) -> str:
    """Return a shell line that runs a command on some hosts."""
    return f'for host in {shlex.join(hosts)}; do ssh -- "$host" {command}; done'

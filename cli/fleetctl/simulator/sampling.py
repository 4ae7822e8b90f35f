"""Turning a fleet into samples."""

import hashlib
import itertools
import random
from collections.abc import Iterator

from fleet_core.messages import VERSION, Event, Meter, Sample, encode
from fleet_core.topics import SAMPLES, Origin, topic
from fleet_core.units import DAY
from fleetctl.simulator.fleet import Kind, PlantedCase, SimulatedFleet, SimulatedHost, SimulatedRack
from fleetctl.simulator.hardware import DEVICES_PER_HOST
from fleetctl.simulator.holders import NOTEBOOK, add_holders
from fleetctl.simulator.physics import read_devices, read_workload

_NOISE_PERIOD = 8191  # a prime, so that no interval keeps meeting the same values
_TRAFFIC_NOISE = 0.025
_DOUBLE_BIT_ECC_XID = 48


def samples(
    fleet: SimulatedFleet, start: float, end: float | None, interval: float
) -> Iterator[tuple[Origin, Sample]]:
    """Yield every host's sample for each whole interval from `start` to `end`, oldest first.

    Times are Unix seconds; with no `end` it never stops. The same arguments give the same
    messages, which a collector drops as duplicates. Another `start` is a restart of each agent.
    """
    run = _Simulation(fleet, start, interval)
    for tick in itertools.count():
        start_ms = run.first_ms + tick * run.step_ms
        if end is not None and start_ms + run.step_ms > round(end * 1000):
            return
        for rack in fleet.racks:
            yield from run.read_rack(rack, start_ms)


def payloads(
    fleet: SimulatedFleet, start: float, end: float | None, interval: float
) -> Iterator[tuple[str, bytes]]:
    """Yield the topic and the encoded message of each of `samples`."""
    topics = {host.origin: topic(host.origin, SAMPLES) for host in fleet.hosts}
    for origin, sample in samples(fleet, start, end, interval):
        yield topics[origin], encode(sample)


class _Agent:
    """What a host's agent remembers between samples."""

    def __init__(self, epoch: str, booted_ms: int) -> None:
        self.epoch = epoch
        self.booted_ms = booted_ms
        self.boot = f"simulated-{booted_ms}"
        self.seq = 0


class _Simulation:
    def __init__(self, fleet: SimulatedFleet, start: float, interval: float) -> None:
        self.first_ms, self.step_ms = round(start * 1000), round(interval * 1000)
        self._seconds = self.step_ms / 1000
        identity = f"{fleet.seed} {fleet.devices} {self.first_ms} {self.step_ms}"
        self._epoch = hashlib.sha256(identity.encode()).hexdigest()[:16]
        booted_ms = max(self.first_ms - DAY * 1000, 0)
        self._agents = {host.origin: _Agent(self._epoch, booted_ms) for host in fleet.hosts}
        self._faults = [case for case in fleet.planted if case.since is not None]
        self._holders, self._shared = fleet.holders, NOTEBOOK in fleet.planted
        self._logged: set[PlantedCase] = set()
        rng = random.Random(fleet.seed)
        # Clipped, so that no seed pushes a healthy look-alike over a threshold.
        self._noise = [
            max(-2.5, min(rng.gauss(), 2.5)) for _ in range(_NOISE_PERIOD + DEVICES_PER_HOST + 1)
        ]

    def read_rack(self, rack: SimulatedRack, start_ms: int) -> list[tuple[Origin, Sample]]:
        readings = []
        rack_watts = 0.0
        for host in rack.hosts:
            fault = self._fault(host, start_ms)
            if host.is_away(start_ms / 1000) or (fault and fault.kind == "silent_host"):
                end_ms = start_ms + self.step_ms
                self._agents[host.origin] = _Agent(f"{self._epoch}-{end_ms:x}", end_ms)
                continue
            sample = self._read_host(host, rack, start_ms, fault.kind if fault else None)
            if fault and fault.kind == "xid" and fault not in self._logged:
                self._logged.add(fault)
                sample.events = (Event(start_ms, "xid", host.device_ids[0], _DOUBLE_BIT_ECC_XID),)
                sample.devices[0].ecc_uncorrected = 1
            if self._holders:
                add_holders(host, sample, shared=self._shared)
            if power := host.deployment.job.chip.power:
                watts = round(power.wall(sum([each.power_watts or 0 for each in sample.devices])))
                rack_watts += watts
                if host.metered:
                    sample.meters = (Meter("host", "bmc", watts),)
            readings.append((host.origin, sample))
        # One host's agent reads the PDU for all.
        if rack.has_pdu and readings and readings[0][0] == rack.hosts[0].origin:
            readings[0][1].meters += (Meter("rack", "pdu", rack_watts),)
        return readings

    def _fault(self, host: SimulatedHost, start_ms: int) -> PlantedCase | None:
        for case in self._faults:
            if (case.since or 0) <= start_ms / 1000 < (case.until or 0) and case.subject in (
                host.origin.host,
                host.deployment.name,
            ):
                return case
        return None

    def _read_host(
        self, host: SimulatedHost, rack: SimulatedRack, start_ms: int, fault: Kind | None
    ) -> Sample:
        end_ms = start_ms + self.step_ms
        at = (host.salt + start_ms // self.step_ms * 11) % _NOISE_PERIOD
        traffic, *noise = self._noise[at : at + DEVICES_PER_HOST + 1]
        load = host.deployment.mean_load(start_ms / 1000, end_ms / 1000)
        load = min(load * (1 + _TRAFFIC_NOISE * traffic), 1.0)
        agent = self._agents[host.origin]
        agent.seq += 1
        return Sample(
            v=VERSION,
            epoch=agent.epoch,
            seq=agent.seq,
            oldest=1,
            boot=agent.boot,
            start_ms=start_ms,
            end_ms=end_ms,
            uptime_seconds=(end_ms - agent.booted_ms) / 1000,
            rack=rack.name,
            team=host.deployment.team,
            simulated=True,
            devices=tuple(read_devices(host, load, self._seconds, fault, noise)),
            workloads=(read_workload(host, load, self._seconds, fault, noise[0] * 1000 % 1),),
        )

"""Building a fleet of a given size."""

import random
import uuid
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from fleet_core.errors import InputError
from fleet_core.topics import Origin
from fleetctl.simulator.faults import plant_faults
from fleetctl.simulator.fleet import SimulatedFleet, SimulatedHost, SimulatedRack
from fleetctl.simulator.hardware import DEVICES_PER_HOST
from fleetctl.simulator.holders import NOTEBOOK, SHARED
from fleetctl.simulator.scenes import Group, Scene, irregular_scenes, ordinary, scenes

DEFAULT_DEVICES = 120  # the least that holds every scene and every chip

_HOSTS_PER_RACK = 4
_HOSTS_PER_ORDINARY_WORKLOAD = 6
_FIRST_FREE_RACK = 4  # the scenes name the racks below it


def build_fleet(
    seed: int = 1,
    *,
    devices: int | None = None,
    workloads: int | None = None,
    healthy: bool = False,
    holders: bool = False,
    irregular_from: float | None = None,
    faults_during: tuple[float, float] | None = None,
) -> SimulatedFleet:
    """Return a fleet with exactly that many devices and, if given, workloads.

    A `healthy` fleet lacks the three standing cases. `faults_during` is a range of Unix times
    in which each passing fault happens once. A small fleet holds only the cases that fit.
    `irregular_from` adds bursts, spot hosts and an unused commitment that begins then.
    `holders` adds pods and Slurm jobs.
    """
    rng = random.Random(seed)
    added = [] if irregular_from is None else irregular_scenes(irregular_from, rng)
    if devices is None:
        devices = DEFAULT_DEVICES + DEVICES_PER_HOST * sum(scene.hosts for scene in added)
    hosts = -(-devices // DEVICES_PER_HOST)
    if devices < 1:
        raise InputError("a fleet needs at least 1 device")
    if workloads is not None and not 1 <= workloads <= hosts:
        raise InputError(
            f"{devices} devices hold from 1 to {hosts} workloads, since each takes whole hosts "
            f"of {DEVICES_PER_HOST}; ask for more devices or another number of workloads"
        )
    cast = _scenes_that_fit(added + scenes(healthy), devices, workloads)
    groups = [group for scene in cast for group in scene.groups]
    hosts -= sum(scene.hosts for scene in cast)
    if workloads is None:
        others = max(min(hosts, 7), hosts // _HOSTS_PER_ORDINARY_WORKLOAD)
    else:
        others = workloads - sum(scene.workloads for scene in cast)
    groups += _ordinary_groups(hosts, others, rng)
    fleet = SimulatedFleet(
        seed,
        tuple(_racks(groups, devices, rng)),
        tuple(case for scene in cast for case in scene.planted),
        tuple(case for scene in cast for case in scene.look_alikes),
        tuple(each for scene in cast for each in scene.commitments),
    )
    if holders:
        shared = any(case.subject == SHARED for case in fleet.planted)
        fleet = replace(fleet, holders=True, planted=fleet.planted + (NOTEBOOK,) * shared)
    if faults_during:
        return replace(fleet, planted=(*fleet.planted, *plant_faults(fleet, *faults_during, rng)))
    return fleet


def _scenes_that_fit(offered: list[Scene], devices: int, workloads: int | None) -> list[Scene]:
    kept = []
    for scene in offered:
        left = devices - scene.hosts * DEVICES_PER_HOST
        if left < 0:
            continue
        if workloads is not None:
            # Each remaining host needs a workload, and each remaining workload a host.
            if not min(left, 1) <= workloads - scene.workloads <= -(-left // DEVICES_PER_HOST):
                continue
            workloads -= scene.workloads
        devices = left
        kept.append(scene)
    return kept


def _ordinary_groups(hosts: int, workloads: int, rng: random.Random) -> Iterator[Group]:
    for number in range(workloads):
        deployment = ordinary(number, rng)
        share = hosts // workloads + (number < hosts % workloads)
        for first in range(0, share, _HOSTS_PER_RACK):
            size = min(_HOSTS_PER_RACK, share - first)
            yield Group(deployment, size, has_pdu=number % 4 == 3, metered=number % 3 != 2)


def _racks(groups: list[Group], devices: int, rng: random.Random) -> Iterator[SimulatedRack]:
    used: Counter[str] = Counter()

    def numbered(prefix: str, first: int = 1) -> str:
        used[prefix] += 1
        return f"{prefix}{used[prefix] + first - 1:02d}"

    for group in groups:
        deployment = group.deployment
        site, power = deployment.site.name, deployment.job.chip.power
        hosts = []
        for _ in range(group.hosts):
            name = numbered(f"{site}-{'gpu' if power else 'tpu'}")
            count = min(devices, DEVICES_PER_HOST)
            devices -= count
            ids = tuple(
                f"GPU-{uuid.UUID(int=rng.getrandbits(128))}" if power else f"{name}-chip{index}"
                for index in range(count)
            )
            hosts.append(
                SimulatedHost(
                    Origin(site, name), deployment, ids, group.metered, rng.getrandbits(30)
                )
            )
        if power is None:
            yield SimulatedRack("", tuple(hosts), None, has_pdu=False)
            continue
        device_watts = deployment.power_cap_watts or power.at(max(deployment.high, 0.85))
        peak = sum(power.wall(device_watts * len(host.device_ids)) for host in hosts)
        name = group.rack or numbered(f"{site}-r", _FIRST_FREE_RACK)
        yield SimulatedRack(
            name, tuple(hosts), round(round(peak / group.peak_fraction), -2), group.has_pdu
        )

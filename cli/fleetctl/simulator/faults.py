"""Faults that come and go."""

import random

from fleet_core.errors import InputError
from fleet_core.units import HOUR
from fleetctl.simulator.fleet import Fault, PlantedCase, SimulatedFleet

_LONGEST_SECONDS = 4 * HOUR
_DESCRIPTIONS: dict[Fault, str] = {
    "hang": "reads 100% busy, with no tokens and near-idle power",
    "lost_gpu": "has lost its last GPU",
    "xid": "logs Xid 48 and an uncorrectable ECC error on its first GPU",
    "silent_host": "is switched off, and then boots again",
    "latency": "takes seconds to its first token, and over 100 ms for each later one",
}
_SLOTS = 2 + len(_DESCRIPTIONS)
# A fault lasts half a slot, and would fall between the samples of a shorter range.
LEAST_INTERVALS = 2 * _SLOTS


def plant_faults(
    fleet: SimulatedFleet, start: float, end: float, rng: random.Random
) -> list[PlantedCase]:
    """Return one fault of each kind, at times that do not overlap, away from the other cases.

    The first part of the range stays clear, so that rules learn what is normal.
    """
    taken = {case.subject for case in fleet.planted}
    hosts = [
        host
        for rack in fleet.racks
        for host in rack.hosts
        if rack.name and host.deployment.job.output_tokens and host.deployment.low > 0.2
        if not {rack.name, host.deployment.name} & taken
    ]
    if not hosts:
        raise InputError("this fleet has no healthy GPU workload to break; ask for more devices")
    kinds = rng.sample(list(_DESCRIPTIONS), len(_DESCRIPTIONS))
    slot = (end - start) / _SLOTS
    length = min(_LONGEST_SECONDS, slot / 2)
    cases = []
    for number, kind in enumerate(kinds, 2):
        host = rng.choice(hosts)
        subject = host.deployment.name if kind in ("hang", "latency") else host.origin.host
        since = start + slot * (number + rng.uniform(0, 0.25))
        cases.append(PlantedCase(kind, subject, _DESCRIPTIONS[kind], since, since + length))
    return cases

"""Pods and batch jobs: who they are, what they used, and what would have been enough."""

import math
import re
from collections.abc import Collection, Sequence
from itertools import accumulate
from typing import NamedTuple

from msgspec.structs import replace

from fleet_cost.facts import Fact
from fleet_cost.usage import Usage, add

AT_REST = 0.01  # utilization that a monitor or an idle engine causes by itself
MEMORY_HELD = 0.05  # more than a driver reserves
HEADROOM = 1.25  # times the peak, of work and of memory

# From NVIDIA's MIG user guide: a profile's part of the compute, and of the memory.
_SEVENTHS = ((1, 1 / 8), (1, 2 / 8), (2, 2 / 8), (3, 4 / 8), (4, 4 / 8))
_PROFILES = {
    r"A30": (4, ((1, 1 / 4), (2, 2 / 4))),
    r"(A100|H100|H20|H200|GH200|B200|GB200)(-.*)?": (7, _SEVENTHS),
}


class Job(NamedTuple):
    """One pod or one batch job. Its names are its own, even where the books say `other`."""

    scheduler: str  # kubernetes or slurm; empty if a file did not say
    job_id: str
    name: str = ""
    workload: str = ""
    namespace: str = ""
    user: str = ""
    kind: str = ""  # of a pod's controller
    slice: str = ""  # the MIG profile that it held
    exempt_until_ms: int = 0
    alias: str = ""  # such as 1200_7, for a task of an array
    outcome: str = ""  # how Slurm's accounting says that it ended
    controller: str = ""  # its name, where the workload has another; of a CronJob, its Job's

    @property
    def identity(self) -> tuple[str, ...]:
        """What stays the same while it runs. Slurm gives an id out again, and so do clusters."""
        whose = (self.name, self.user) if self.scheduler == "slurm" else (self.namespace,)
        return self.scheduler, self.job_id, *whose


class JobUse(NamedTuple):
    """What a job did on one host. Of each figure after `first_ms`, the greatest counts."""

    usage: Usage
    first_ms: int
    last_ms: int
    worked_ms: int  # the end of its last reading that showed work, or 0
    held: float  # devices
    active: float  # of those, the ones that did work or had memory in use
    busiest: float  # devices' worth of work at one time
    estimated: bool = False  # it is a part of its host's readings, not of its own devices'

    def plus(self, other: "JobUse") -> "JobUse":
        """Return this and another time's use together."""
        first = min(self.first_ms, other.first_ms)
        return JobUse._make((add(self.usage, other.usage), first, *map(max, self[2:], other[2:])))


def use_of(facts: Sequence[Fact], usage: Usage) -> JobUse:
    """Return the use in some facts, which add up to `usage`."""
    first, last, worked = facts[0].start_ms, 0, 0
    held: dict[int, float] = {}
    active: dict[int, float] = {}
    busiest: dict[int, float] = {}
    for fact in facts:
        device, level, end = fact.device, fact.utilization, fact.end_ms
        share = fact.seconds * 1000 / (end - fact.start_ms)
        if fact.start_ms < first:
            first = fact.start_ms
        if end > last:
            last = end
        if share > held.get(device, 0):
            held[device] = share
        if level and level * share > busiest.get(device, 0):
            busiest[device] = level * share
        works = (level or 0) > AT_REST or fact.output_tokens or fact.requests or fact.units
        if works and end > worked:
            worked = end
        if works or level is None or (fact.memory_fraction or 0) >= MEMORY_HELD:
            active[device] = share
    sums = sum(held.values()), sum(active.values()), sum(busiest.values())
    return JobUse(usage, first, last, worked, *sums)


def uses_of(parts: Sequence[tuple[Sequence[Fact], Usage]]) -> list[JobUse]:
    """Return the use in each part of one job, such as its engines. Each has the whole's peaks."""
    uses = [use_of(*part) for part in parts]
    if len(parts) == 1:
        return uses
    together: dict[tuple[int, int], Fact] = {}
    for fact in (fact for facts, _ in parts for fact in facts):
        if beside := together.get(key := (fact.device, fact.start_ms)):
            busier = max(fact, beside, key=lambda each: each.utilization or 0)
            fact = replace(busier, seconds=fact.seconds + beside.seconds)
        together[key] = fact
    whole = use_of(list(together.values()), parts[0][1])
    return [u._replace(held=whole.held, active=whole.active, busiest=whole.busiest) for u in uses]


def most_held(hosts: Collection[JobUse]) -> float:
    """Return the most devices that a job had at once. One that is requeued changes hosts."""
    steps = sorted(s for use in hosts for s in ((use.first_ms, use.held), (use.last_ms, -use.held)))
    return max(accumulate(change for _, change in steps))


class SmallerRequest(NamedTuple):
    """What would have held a job's peaks, with headroom."""

    words: str
    devices: float


def smaller_request(hosts: Sequence[JobUse], accelerator: str) -> SmallerRequest | None:
    """Return less than a job held, if its readings on each host show that it would have done."""
    if any(use.estimated or use.usage.unobserved_s > use.usage.billed_s / 10 for use in hosts):
        return None
    if not any(use.worked_ms for use in hosts):
        return SmallerRequest("no device", 0)
    # The readings of a shared device are the whole card's.
    if any(use.held < 0.95 or abs(use.held - round(use.held)) > 0.05 for use in hosts):
        return None
    held, needed = sum(round(use.held) for use in hosts), sum(map(_devices_needed, hosts))
    if round(most_held(hosts)) < held:  # its runs on different hosts were not one request
        return None
    if needed == 1 and len(hosts) == 1 and (part := _slice(hosts[0], accelerator)):
        return part
    words = f"{needed} device{'s' * (needed != 1)}"
    return SmallerRequest(words, needed) if needed < held else None


def _devices_needed(use: JobUse) -> int:
    memory = use.usage.peak_memory_fraction if use.usage.memory_s else 1.0
    peak = max(use.busiest, memory * use.active) * HEADROOM
    return min(round(use.active), max(1, math.ceil(peak - 1e-9)))


def _slice(use: JobUse, accelerator: str) -> SmallerRequest | None:
    memory = use.usage.peak_memory_fraction * round(use.active) * HEADROOM
    for pattern, (whole, profiles) in _PROFILES.items():
        for compute, part in profiles if re.fullmatch(pattern, accelerator) else ():
            if use.usage.memory_s and use.busiest * HEADROOM <= compute / whole and memory <= part:
                words = f"a {compute}g MIG slice with 1/{round(1 / part)} of the memory"
                # A slice keeps others from its memory as well as from its compute.
                return SmallerRequest(words, max(compute / whole, part))
    return None

"""A MIG slice for a workload that is too small for a whole NVIDIA GPU."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from fleet_core.text import count
from fleet_cost.advice import evidence
from fleet_cost.advice.capacity import capacity_at
from fleet_cost.advice.economics import Plan, Proposal, judge
from fleet_cost.advice.evidence import MIN_BATCH, Evidence, RejectedError
from fleet_cost.advice.fleet import AdvisedFleet
from fleet_cost.advice.situation import Situation
from fleet_cost.advice.sizing import Shape, sized
from fleet_cost.catalogue import Accelerator
from fleet_cost.throughput.estimate import Bounded
from fleet_cost.throughput.physics import USABLE_MEMORY, has_specs, room_for

# From NVIDIA's MIG User Guide: the GPUs, by their compute slices, and for each profile its compute
# slices and its part of the memory.
_SEVEN = ("A100-", "H100-", "H200", "H20", "GH200-", "B200", "GB200")
_FOUR = ("A30", "RTX-PRO-6000")
_PROFILES = {7: ((1, 1 / 8), (2, 2 / 8), (3, 4 / 8)), 4: ((1, 1 / 4), (2, 2 / 4))}
# The half-width, in natural logarithms, of a slice's capacity as scaled from the whole GPU's.
_SCALED = 0.3
_SHARED = "it saves cash only if other work takes the rest of each GPU"


class MigProfile(NamedTuple):
    """One size of slice."""

    name: str
    memory: float  # as parts of the whole GPU
    speed: float
    per_gpu: int


def mig_profiles(chip: Accelerator) -> Iterator[MigProfile]:
    """Yield the slices that a chip can be divided into, the smallest first."""
    whole = 7 if chip.name.startswith(_SEVEN) else 4 if chip.name.startswith(_FOUR) else 0
    for compute, memory in _PROFILES.get(whole, ()) if chip.memory_gb else ():
        name = f"{compute}g.{math.floor((chip.memory_gb or 0) * memory + 0.5)}gb"
        yield MigProfile(name, memory, min(compute / whole, memory), whole // compute)


def best_slice(here: Situation, fleet: AdvisedFleet) -> Plan:
    """Return the slice that saves most, or raise RejectedError with the largest one's fault."""
    if here.layout.replica > 1 or not math.isclose(here.devices, round(here.devices)):
        raise RejectedError("its replicas are not of one whole GPU")
    if not here.may_shrink:
        raise RejectedError("nothing shows that it needs less than a whole GPU")
    plans, fault = [], RejectedError()
    for profile in mig_profiles(here.chip):
        try:
            plans.append(_on_slices(here, profile, fleet))
        except RejectedError as error:
            fault = error
    if not plans:
        raise fault
    return max(plans, key=lambda p: (p.option.standing == "proven", p.option.monthly_saving))


def _on_slices(here: Situation, profile: MigProfile, fleet: AdvisedFleet) -> Plan:
    part = replace(
        here.chip,
        name=f"{here.chip.name} {profile.name}",
        memory_gb=(here.chip.memory_gb or 0) * profile.memory,
    )
    if sweep := evidence.best_sweep(fleet.runs(here, part), here):
        control = evidence.best_sweep(fleet.runs(here, here.chip), here)
        found = evidence.from_bakeoff(here, sweep, control)
    else:
        found = _scaled(here, profile, part)
    timetable, ratio = here.timetable, found.ratio
    ends = (ratio.high, ratio.middle, ratio.low)
    slices = [timetable.mean(sized(timetable.blocks, end, Shape(1, 1))) for end in ends]
    cost = Bounded(*(here.cash(each / profile.per_gpu) - here.cash(0) for each in slices))
    proposal = Proposal(
        "slice",
        f"{count(slices[1])} x {profile.name} of {here.chip.name}",
        part.name,
        slices[1] / profile.per_gpu,
        cost,
        0.0,
        found.kind,
        found.text,
        weeks=here.policy.migration.same_vendor_weeks / 2,
        doubt=found.doubt,
        caveats=(*found.caveats, _SHARED),
        notes=(
            f"To make one on a drained GPU: nvidia-smi -i 0 -mig 1, then "
            f"nvidia-smi mig -i 0 -cgi {profile.name} -C",
        ),
        ratio=ratio,
    )
    plan = judge(here, proposal, fleet.currency)
    freed = here.stranded(proposal.devices)
    return Plan(replace(plan.option, freed_capacity=freed), proposal)


def _scaled(here: Situation, profile: MigProfile, part: Accelerator) -> Evidence:
    """A slice is taken for the whole GPU slowed down, so its own curve gives the capacity."""
    assert here.curve is not None
    assert here.capacity is not None
    # Engines reserve most of the memory whatever they need, so a known model's size says more.
    used = here.profile.usage.peak_memory_fraction
    by_size = here.job and has_specs(part) and room_for(here.job, part, 1) >= MIN_BATCH
    if not (by_size or 0 < used <= USABLE_MEMORY * profile.memory):
        raise RejectedError(f"nothing shows that it fits the memory of {profile.name}")
    if (limit := capacity_at(here.curve, here.target.times(profile.speed))) is None:
        raise RejectedError(f"{profile.name} may miss {evidence.describe(here.target)}")
    ratio = Bounded.around(profile.speed * limit.load / here.capacity.load, _SCALED)
    text = f"its own curve, slowed to the {profile.speed:.0%} of the GPU that the slice has"
    return Evidence(ratio, "modelled", text, "nobody has measured it")

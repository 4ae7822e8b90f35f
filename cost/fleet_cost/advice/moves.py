"""Moving a workload to another chip: fit first, then evidence, then price."""

import math
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple

from msgspec.structs import replace

from fleet_core.text import count, money, plural
from fleet_core.units import HOURS_PER_MONTH
from fleet_cost.advice import evidence
from fleet_cost.advice.economics import (
    SCHEDULE_NOTE,
    Deployed,
    Plan,
    Proposal,
    followed_by,
    judge,
    size_range,
)
from fleet_cost.advice.evidence import MIN_BATCH, Evidence, RejectedError
from fleet_cost.advice.fleet import AdvisedFleet
from fleet_cost.advice.power import power_change
from fleet_cost.advice.quotes import SizedPrice, choose_listed, own_quote, price_caveats
from fleet_cost.advice.results import Action, OptionKind
from fleet_cost.advice.situation import Situation
from fleet_cost.advice.sizing import Shape, Timetable, right_sized, sized
from fleet_cost.advice.suitability import Suitability
from fleet_cost.catalogue import Accelerator
from fleet_cost.throughput.estimate import Bounded
from fleet_cost.throughput.physics import Job, has_specs, room_for
from fleet_cost.throughput.precision import supports

# What each reason against leaving GPUs takes off an unmeasured range, and adds to engineering.
_LOW_END_PER_REASON, _WORK_PER_REASON = 0.85, 0.5
_CUSTOM_KERNELS = 3
# The parts of the hourly needs, in order of size, that are tried as the steady base.
_BASE_LEVELS = (0.1, 0.25, 0.5, 0.75)
# A workload is too small for its chip if its least replicas are this many times what it needs.
_OVERSIZED = 1.5
_ROUNDED_UP = "Rounding up to whole replicas also covers the low end of the throughput."


class Candidate(NamedTuple):
    """A chip that can do the job, at a known price."""

    chip: Accelerator
    quote: SizedPrice
    shape: Shape
    evidence: Evidence
    peer: Situation | None


def leaves_gpus(here: Situation, chip: Accelerator) -> bool:
    """Tell whether a move goes from a GPU to something else."""
    return here.chip.kind == "gpu" and chip.kind not in ("gpu", "")


def examine(
    here: Situation, chip: Accelerator, fleet: AdvisedFleet, suits: Suitability
) -> Candidate:
    """Return a chip with the best evidence for it, or raise RejectedError."""
    peer = fleet.peers(here).get(chip.name)
    own = own_quote(here, chip, peer, fleet.quotes)
    sweep = evidence.best_sweep(fleet.runs(here, chip), here)
    if peer:
        found = evidence.from_fleet(here, peer, _rival(here, fleet))
        if not (found.doubt and sweep):
            quote = own or _listed(here, chip, fleet, lambda _: True)
            return Candidate(chip, quote, peer.layout, found, peer)
    if sweep:
        control = evidence.best_sweep(fleet.runs(here, here.chip), here)
        chips = sweep.runs[0].chips
        found = evidence.from_bakeoff(here, sweep, control)
        quote = own or _listed(here, chip, fleet, lambda sizes: chips <= 2 * sizes[-1])
        return Candidate(chip, quote, _rented(chips, quote), found, peer)
    return _estimated(here, chip, fleet, own, suits)


def _rival(here: Situation, fleet: AdvisedFleet) -> Situation | None:
    rival = fleet.peers(here).get(here.chip.name)
    return None if rival is here else rival


def _rented(replica: int, quote: SizedPrice) -> Shape:
    return Shape(replica, math.lcm(replica, quote.instance))


def _listed(
    here: Situation, chip: Accelerator, fleet: AdvisedFleet, fits: Callable[[tuple[int, ...]], bool]
) -> SizedPrice:
    if not (quotes := fleet.quotes.listed(here, chip)):
        raise RejectedError(f"no price is known in {fleet.currency}; add one to the price list")
    if not (fitting := [(provider, quote) for provider, quote in quotes if fits(quote.sizes)]):
        raise _too_big(max(quote.sizes[-1] for _, quote in quotes))
    site = fleet.quotes.tariff(here.profile.account.site, chip).site
    return choose_listed(here, fitting, site.provider.casefold())


def _too_big(most: int) -> RejectedError:
    return RejectedError(
        f"the weights and KV cache do not fit its largest shape, {plural(most, 'chip')}"
    )


def _estimated(
    here: Situation,
    chip: Accelerator,
    fleet: AdvisedFleet,
    own: SizedPrice | None,
    suits: Suitability,
) -> Candidate:
    job = _estimable(here, chip)
    quote = own or _listed(here, chip, fleet, lambda sizes: bool(_roomy(job, chip, sizes)))
    if not (sizes := _roomy(job, chip, quote.sizes)):
        raise _too_big(quote.sizes[-1])
    found, replica = evidence.from_estimate(here, chip, sizes)
    if move := fleet.moves.get((here.identity, here.chip.name, chip.name)):
        found = evidence.from_move(move)
    if quote.listed and not found.doubt:
        found = replace(found, doubt="it rests on others' results and on a list price")
    if leaves_gpus(here, chip):
        low = found.ratio.low * _LOW_END_PER_REASON**suits.weight
        found = replace(found, ratio=replace(found.ratio, low=low))
    return Candidate(chip, quote, _rented(replica, quote), found, None)


@lru_cache(maxsize=16384)
def _roomy(job: Job, chip: Accelerator, sizes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in sizes if room_for(job, chip, size) >= MIN_BATCH)


def _estimable(here: Situation, chip: Accelerator) -> Job:
    if here.profile.account.purpose == "training":
        raise RejectedError(
            "nothing here has trained this model on it, and estimates are for serving"
        )
    if here.job is None:
        raise RejectedError(
            "nothing has measured this model on it, and the model's shape is unknown"
        )
    if lacking := next((each for each in (here.chip, chip) if not has_specs(each)), None):
        raise RejectedError(f"the catalogue lacks the specifications of {lacking.name}")
    if not supports(chip, here.job.precision):
        raise RejectedError(f"it cannot compute in {here.job.precision.name}")
    return here.job


def move_plans(
    here: Situation, candidate: Candidate, fleet: AdvisedFleet, suits: Suitability
) -> Iterator[Plan]:
    """Yield the whole move, that move on a schedule and, for spiky load, a move of its base."""
    chip, peer = candidate.chip, candidate.peer
    # Other chips take long to start and are rationed, so they are held at their peak size.
    elastic = not leaves_gpus(here, chip) or (peer is not None and peer.varies)
    timetable = here.timetable if elastic else Timetable([here.peak])
    yield (whole := _plan(here, candidate, fleet, suits, timetable))
    if elastic and whole.proposal.deployed and whole.option.standing == "proven" and here.weekly:
        hosts = candidate._replace(shape=here.by_host(candidate.shape))
        yield from _scheduled(whole, _plan(here, hosts, fleet, suits, here.weekly))
    if leaves_gpus(here, chip) and here.may_shrink:
        needs = here.hourly_peaks
        bases = {needs[int(level * len(needs))] for level in _BASE_LEVELS}
        splits = [
            _plan(here, candidate, fleet, suits, _base(here, base), _spikes(here, base))
            for base in sorted(bases)
            if 0 < base < 0.8 * here.peak.need
        ]
        best = max(splits, key=lambda plan: plan.option.monthly_saving_low, default=None)
        if best and best.option.chip_saving_low > 0:
            yield best


def _scheduled(fixed: Plan, weekly: Plan) -> Iterator[Plan]:
    assert weekly.proposal.deployed is not None
    sizes, option = tuple(weekly.proposal.deployed.sizes), weekly.option
    if len(set(sizes)) > 1:
        saving = option.monthly_saving - fixed.option.monthly_saving
        option = replace(option, schedule=sizes, notes=(*option.notes, SCHEDULE_NOTE))
        action = Action("schedule", f"schedule {size_range(sizes)}", saving)
        yield weekly._replace(option=followed_by(fixed.option, option, action))


def _base(here: Situation, need: float) -> Timetable:
    # The GPUs that are kept provide the spare replicas.
    return Timetable([replace(here.peak, need=need, spares=0)])


def _spikes(here: Situation, base: float) -> float:
    """Return the mean number of today's devices that carry what is above a base."""
    blocks = here.timetable.blocks
    rest = [replace(block, need=max(block.need - base, 0), tight=False) for block in blocks]
    return here.timetable.mean(right_sized(rest, 1.0, here.layout))


def _weeks(here: Situation, candidate: Candidate, suits: Suitability) -> float:
    rates, chip = here.policy.migration, candidate.chip
    if chip.vendor == here.chip.vendor:
        weeks = rates.same_vendor_weeks
    else:
        weeks = rates.other_gpu_weeks if chip.kind == "gpu" else rates.other_chip_weeks
        weeks *= _CUSTOM_KERNELS if here.wishes.custom_kernels else 1
    if leaves_gpus(here, chip):
        weeks *= 1 + _WORK_PER_REASON * suits.weight
    return weeks * (1 - rates.already_ported if candidate.peer else 1)


def _plan(
    here: Situation,
    candidate: Candidate,
    fleet: AdvisedFleet,
    suits: Suitability,
    timetable: Timetable,
    kept: float | None = None,
) -> Plan:
    """Price a timetable on a candidate. With `kept`, that many of today's devices take the rest."""
    chip, quote, shape, found, peer = candidate
    ratio = found.ratio
    sizes = [sized(timetable.blocks, end, shape) for end in (ratio.high, ratio.middle, ratio.low)]
    fewest, devices, most = map(timetable.mean, sizes)
    label = f"{count(devices)} x {chip.name}"
    kind: OptionKind = "move"
    dearest = ratio.low * (here.profile.rate or 0)
    if kept is not None:
        kind, label = "split", f"{label} + {count(kept)} x {here.chip.name} for spikes"
    elif quote.rate >= dearest and _is_oversized(here):
        kind, dearest = "smaller", math.inf
    watts, carbon, power_notes = power_change(here, chip, peer, devices, kept or 0, fleet)
    other_vendor = chip.vendor != here.chip.vendor
    deployed = Deployed(chip, quote.rate, quote.listed, timetable, sizes[1], ratio.middle)
    proposal = Proposal(
        kind,
        label,
        chip.name,
        devices,
        Bounded(*(size * quote.rate * HOURS_PER_MONTH for size in (fewest, devices, most))),
        kept or 0.0,
        found.kind,
        found.text,
        _weeks(here, candidate, suits),
        fallback=other_vendor and not kept,
        doubt=found.doubt,
        caveats=found.caveats + price_caveats(here, quote),
        notes=(
            f"Priced at {money(quote.rate, fleet.currency)} a device-hour: {quote.origin}.",
            *[_ROUNDED_UP] * (fewest < devices == most),
            *power_notes,
        ),
        other_vendor=other_vendor,
        deployed=None if quote.spot else deployed,
        replica=shape.replica,
        ratio=ratio,
        price=quote.rate,
        dearest=dearest,
    )
    option = judge(here, proposal, fleet.currency).option
    return Plan(replace(option, power_change_watts=watts, carbon_change_kg=carbon), proposal)


def _is_oversized(here: Situation) -> bool:
    """Tell whether whole replicas, and not its load, keep a workload from shrinking further."""
    needed = here.peak.need * (1 + here.policy.headroom)
    return here.may_shrink and here.kept_devices > _OVERSIZED * needed

"""Moving a workload to another chip: fit first, then evidence, then price."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from fleet_core.text import count, money, plural
from fleet_core.units import HOURS_PER_MONTH
from fleet_cost.advice import evidence
from fleet_cost.advice.economics import Proposal, break_even_factor, judge, migration_cost
from fleet_cost.advice.evidence import Evidence, RejectedError
from fleet_cost.advice.fleet import AdvisedFleet
from fleet_cost.advice.power import power_change
from fleet_cost.advice.quotes import SizedPrice, choose_listed, list_quotes, own_quote, tariff_for
from fleet_cost.advice.results import Option, OptionKind
from fleet_cost.advice.situation import Situation
from fleet_cost.advice.sizing import Block, Shape, mean_devices, right_sized
from fleet_cost.advice.suitability import Suitability
from fleet_cost.catalogue import Accelerator
from fleet_cost.throughput.estimate import Bounded
from fleet_cost.throughput.physics import Job, has_specs, room_for
from fleet_cost.throughput.precision import supports

# A replica must hold this many requests' caches beside the weights, to serve at all.
_MIN_BATCH = 4
# What each reason against leaving GPUs takes off an unmeasured range, and adds to engineering.
_LOW_END_PER_REASON, _WORK_PER_REASON = 0.85, 0.5
_CUSTOM_KERNELS = 3
# The parts of the hourly needs, in order of size, that are tried as the steady base.
_BASE_LEVELS = (0.1, 0.25, 0.5, 0.75)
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
    own = own_quote(here, chip, peer, fleet.tariffs, fleet.now)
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
    quotes = list(list_quotes(here, chip, fleet.tariffs, fleet.now))
    if not quotes:
        raise RejectedError(f"no price is known in {fleet.currency}; add one to the price list")
    if not (fitting := [(provider, quote) for provider, quote in quotes if fits(quote.sizes)]):
        raise _too_big(max(quote.sizes[-1] for _, quote in quotes))
    site = tariff_for(fleet.tariffs, here.profile.account.site, chip, fleet.now).site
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

    def roomy(sizes: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(size for size in sizes if room_for(job, chip, size) >= _MIN_BATCH)

    quote = own or _listed(here, chip, fleet, lambda sizes: bool(roomy(sizes)))
    if not (sizes := roomy(quote.sizes)):
        raise _too_big(quote.sizes[-1])
    setup = evidence.feasible_setup(here, chip, sizes)
    found = evidence.from_estimate(here, setup)
    if quote.listed and not found.doubt:
        found = found._replace(doubt="it rests on others' results and on a list price")
    if leaves_gpus(here, chip):
        low = found.ratio.low * _LOW_END_PER_REASON**suits.weight
        found = found._replace(ratio=replace(found.ratio, low=low))
    return Candidate(chip, quote, _rented(setup.chips or 1, quote), found, None)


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


def move_options(
    here: Situation, candidate: Candidate, fleet: AdvisedFleet, suits: Suitability
) -> Iterator[Option]:
    """Yield the whole move and, where the load swings, a move of its steady base."""
    chip, peer = candidate.chip, candidate.peer
    # Other chips take long to start and are rationed, so they are held at their peak size.
    elastic = not leaves_gpus(here, chip) or (peer is not None and peer.varies)
    blocks = here.blocks if elastic else [here.peak]
    yield _option(here, candidate, fleet, suits, "move", blocks, 0.0)
    if leaves_gpus(here, chip) and here.may_shrink:
        needs = sorted(need for _, need, _ in here.hours)
        bases = {needs[int(level * len(needs))] for level in _BASE_LEVELS}
        splits = [
            _option(here, candidate, fleet, suits, "split", [_base(here, b)], _spikes(here, b))
            for b in sorted(bases)
            if 0 < b < 0.8 * here.peak.need
        ]
        best = max(splits, key=lambda option: option.monthly_saving_low, default=None)
        if best and best.chip_saving_low > 0:
            yield best


def _base(here: Situation, need: float) -> Block:
    # The GPUs that are kept provide the spare replicas.
    return here.peak._replace(need=need, spares=0)


def _spikes(here: Situation, base: float) -> float:
    """Return the mean number of today's devices that carry what is above a base."""
    rest = [block._replace(need=max(block.need - base, 0), tight=False) for block in here.blocks]
    sizes = right_sized(rest, 1.0, here.layout)
    return sum(block.share * size for block, size in zip(rest, sizes, strict=True))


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


def _option(
    here: Situation,
    candidate: Candidate,
    fleet: AdvisedFleet,
    suits: Suitability,
    kind: OptionKind,
    blocks: Sequence[Block],
    kept: float,
) -> Option:
    chip, quote, shape, (ratio, evidence_kind, text, doubt), _ = candidate
    sizes = [mean_devices(blocks, r, shape) for r in (ratio.high, ratio.middle, ratio.low)]
    cost, devices = Bounded(*(size * quote.rate * HOURS_PER_MONTH for size in sizes)), sizes[1]
    label = f"{count(devices)} x {chip.name}"
    if kind == "split":
        label += f" + {count(kept)} x {here.chip.name} for spikes"
    # A workload too small to fill today's chip can look cheaper on any smaller one.
    if not doubt and quote.rate / ratio.low >= (here.profile.rate or 0):
        doubt = "it may be no cheaper per token, and save only by being smaller"
    weeks, other_vendor = _weeks(here, candidate, suits), chip.vendor != here.chip.vendor
    migration = migration_cost(here, weeks, cost.middle, fallback=other_vendor and not kept)
    proposal = Proposal(
        kind, label, chip.name, devices, cost, kept, evidence_kind, text, migration, doubt
    )
    option = judge(here, proposal._replace(other_vendor=other_vendor), fleet.currency)
    factor = break_even_factor(here, option, cost.middle)
    watts, carbon, power_notes = power_change(here, chip, candidate.peer, devices, kept, fleet)
    rounding = (_ROUNDED_UP,) if sizes[0] < devices == sizes[2] else ()
    return replace(
        option,
        price=quote.rate,
        break_even_price=factor and quote.rate * factor,
        throughput_ratio=ratio.middle,
        throughput_ratio_low=ratio.low,
        throughput_ratio_high=ratio.high,
        break_even_throughput_ratio=factor and ratio.middle / factor,
        power_change_watts=watts,
        carbon_change_kg=carbon,
        notes=_price_notes(here, quote, fleet.currency) + rounding + power_notes,
    )


def _price_notes(here: Situation, quote: SizedPrice, currency: str) -> tuple[str, ...]:
    notes = [f"Priced at {money(quote.rate, currency)} a device-hour: {quote.origin}."]
    if quote.listed != here.profile.at_list_price:
        today, new = ("your contract", "a list") if quote.listed else ("a list", "your contract")
        notes.append(f"This compares {today} price today with {new} price there.")
    if quote.spot and "spot" not in here.profile.plans:
        notes.append("That is a spot price, and such devices can be taken away.")
    return tuple(notes)

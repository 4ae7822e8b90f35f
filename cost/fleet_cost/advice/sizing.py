"""How many devices a load needs, found by replaying it."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from fleet_core.units import HOUR
from fleet_cost.advice.profiles import Step


class Shape(NamedTuple):
    """The chips in one replica, and the number that are added or removed together."""

    replica: int
    step: int


class Block(NamedTuple):
    """A stretch of time with one size, counted in today's devices."""

    share: float  # of all time
    need: float  # to carry its peak with nothing to spare
    headroom: float
    spares: int
    today: float
    tight: bool = False  # it has less headroom than the policy wants


def devices_for(block: Block, ratio: float, shape: Shape) -> int:
    """Return the whole devices that carry a block with its headroom, or with its spares down.

    Each device is `ratio` times as capable as today's.
    """
    need = block.need / ratio
    aim = need * (1 + block.headroom) / shape.step
    # Today's margin is an accident of its own rounding, so the nearest size matches it well enough.
    least = need * (1 + block.headroom / 2) / shape.step if block.tight else aim
    redundant = (max(need, shape.replica) + block.spares * shape.replica) / shape.step
    return max(round(aim), math.ceil(max(least, redundant) - 1e-6)) * shape.step


def like_for_like(wanted: Block, replica: int) -> Block:
    """Return a block with today's margins, where those are smaller than the ones wanted.

    A move is thereby never charged for resilience that the workload does not have now.
    """
    need, today = min(wanted.need, wanted.today), wanted.today
    headroom = min(wanted.headroom, today / need - 1) if need else wanted.headroom
    spares = min(wanted.spares, max(int((today - max(need, replica)) / replica + 1e-6), 0))
    return Block(wanted.share, need, headroom, spares, today, headroom < wanted.headroom)


def hourly_needs(
    steps: Sequence[Step], capacity: float, headroom: float
) -> list[tuple[float, float, float]]:
    """Return each hour's share of time, peak need and mean devices. Absent hours cost nothing."""
    hours: dict[int, list[Step]] = defaultdict(list)
    for step in steps:
        hours[int(step.start // HOUR)].append(step)
    needs, span = [], span_of(steps)
    for inside in hours.values():
        seconds = sum(step.seconds for step in inside)
        today = sum(step.devices * step.seconds for step in inside) / seconds
        loads = [step.demand(headroom) for step in inside if step.load is not None]
        needs.append((seconds / span, max(loads) / capacity if loads else today, today))
    return needs


def span_of(steps: Sequence[Step]) -> float:
    """Return the seconds that steps stand for. A lone gap is taken for an outage, not a pause."""
    gaps = [b.start - a.start - a.seconds for a, b in pairwise(steps)]
    gaps = [gap for gap in gaps if gap > 0]
    present = sum(step.seconds for step in steps)
    return present + sum(gaps) if len(gaps) > 1 else present


def scales_itself(steps: Sequence[Step]) -> bool:
    """Tell whether the device count comes and goes, as opposed to having changed once."""
    if span_of(steps) > 1.25 * sum(step.seconds for step in steps):
        return True
    counts = sorted(step.devices for step in steps)
    few, many = counts[len(counts) // 10], counts[-1 - len(counts) // 10]
    large = [step.devices > (few + many) / 2 for step in steps]
    return many > 1.25 * few and sum(a != b for a, b in pairwise(large)) >= 2


def mean_devices(blocks: Sequence[Block], ratio: float, shape: Shape) -> float:
    """Return the mean number of devices, each `ratio` times as capable as today's."""
    return sum(b.share * devices_for(b, ratio, shape) for b in blocks)


def right_sized(blocks: Sequence[Block], ratio: float, shape: Shape) -> list[float]:
    """Return each block's size on today's chip, which is never above today's."""
    return [b.today if b.tight else min(devices_for(b, ratio, shape), b.today) for b in blocks]

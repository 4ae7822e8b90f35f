"""How many devices a load needs, found by replaying it."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from heapq import nlargest
from typing import NamedTuple

from fleet_core.units import HOUR, WEEK
from fleet_cost.advice.profiles import Profile, Step

HOURS_PER_WEEK = WEEK // HOUR
# How far an hour's load may differ next week, in natural logarithms. It is a judgement.
NEXT_WEEK = 0.1
# Unix time starts on a Thursday.
_SINCE_MONDAY = 72
# Replicas are started this long before they are needed, to load their weights.
_WARM_UP = 900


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


class Timetable(NamedTuple):
    """Blocks, and which of them holds at a time."""

    blocks: Sequence[Block]
    block_at: Callable[[float], int] = lambda _: 0

    def mean(self, sizes: Sequence[float]) -> float:
        """Return the mean over time of a size for each block."""
        return sum(block.share * size for block, size in zip(self.blocks, sizes, strict=True))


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
    profile: Profile, capacity: float, headroom: float
) -> dict[int, tuple[float, float, float]]:
    """Return each hour's share of time, peak need and mean devices. Absent hours cost nothing."""
    hours: dict[int, list[Step]] = defaultdict(list)
    for step in profile.steps:
        hours[int(step.start // HOUR)].append(step)
    needs = {}
    for hour, inside in hours.items():
        seconds = sum(step.seconds for step in inside)
        today = sum(step.devices * step.seconds for step in inside) / seconds
        loads = [step.demand(headroom) for step in inside if step.load is not None]
        needs[hour] = seconds / profile.span, max(loads) / capacity if loads else today, today
    return needs


def hour_of_week(time: float) -> int:
    """Return the hours since Monday began in UTC."""
    return int(time // HOUR + _SINCE_MONDAY) % HOURS_PER_WEEK


def weekly_peaks(steps: Sequence[Step], headroom: float) -> list[float | None]:
    """Return the most load at each hour of the week, in any week. An hour never seen has None.

    A surge that came at its time of day only once could come at any hour, so every hour has it.
    """
    hours: dict[int, float] = defaultdict(float)
    peaks = [0.0] * HOURS_PER_WEEK
    for step in steps:
        if step.load is not None:
            hour, load = int(step.start // HOUR), step.demand(headroom)
            hours[hour] = max(hours[hour], load)
            if step.start % HOUR < _WARM_UP:
                before = hour_of_week(step.start - HOUR)
                peaks[before] = max(peaks[before], load)
    by_time_of_day: dict[int, list[float]] = defaultdict(list)
    seen = set()
    for hour, load in hours.items():
        by_time_of_day[hour % 24].append(load)
        seen.add(at := hour_of_week(hour * HOUR))
        peaks[at] = max(peaks[at], load)
    highest = (nlargest(2, [*loads, 0]) for loads in by_time_of_day.values())
    surge = max((most for most, second in highest if most > (1 + headroom) * second), default=0)
    return [max(peaks[n], surge) if n in seen else None for n in range(HOURS_PER_WEEK)]


def sized(blocks: Sequence[Block], ratio: float, shape: Shape) -> list[float]:
    """Return each block's size in devices that are `ratio` times as capable as today's."""
    return [devices_for(block, ratio, shape) for block in blocks]


def right_sized(blocks: Sequence[Block], ratio: float, shape: Shape) -> list[float]:
    """Return each block's size on today's chip, which is never above today's."""
    return [b.today if b.tight else min(devices_for(b, ratio, shape), b.today) for b in blocks]

"""How many devices a load needs, found by replaying it."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from fleet_core.units import HOUR, WEEK
from fleet_cost.advice.profiles import Profile
from fleet_cost.advice.steps import Column, Steps
from fleet_cost.columns import run_starts

HOURS_PER_WEEK = WEEK // HOUR
# How far an hour's load may differ next week, in natural logarithms. It is a judgement.
NEXT_WEEK = 0.1
# Unix time starts on a Thursday.
_SINCE_MONDAY = 72
# Replicas are started this long before they are needed, to load their weights.
_WARM_UP = 900
_SHARE = operator.attrgetter("share")


class Shape(NamedTuple):
    """The chips in one replica, and the number that are added or removed together."""

    replica: int
    step: int


class Block(Struct, frozen=True, gc=False):
    """A stretch of time with one size, counted in today's devices."""

    share: float  # of all time
    need: float  # to carry its peak with nothing to spare
    headroom: float
    spares: int
    today: float
    tight: bool = False  # it has less headroom than the policy wants


class Timetable(NamedTuple):
    """Blocks, and which of them holds at each of some times."""

    blocks: Sequence[Block]
    block_at: Callable[[Column], Column] = np.zeros_like

    def mean(self, sizes: Sequence[float]) -> float:
        """Return the mean over time of a size for each block."""
        return sum(map(operator.mul, map(_SHARE, self.blocks), sizes), 0.0)


def devices_for(block: Block, ratio: float, shape: Shape) -> int:
    """Return the whole devices that carry a block with its headroom, or with its spares down.

    Each device is `ratio` times as capable as today's.
    """
    need, headroom, (replica, step) = block.need / ratio, block.headroom, shape
    aim = need * (1 + headroom) / step
    # Today's margin is an accident of its own rounding, so the nearest size matches it well enough.
    least = need * (1 + headroom / 2) / step if block.tight else aim
    redundant = (max(need, replica) + block.spares * replica) / step
    return max(round(aim), math.ceil(max(least, redundant) - 1e-6)) * step


def like_for_like(
    shares: Column, needs: Column, todays: Column, headroom: float, spares: int, replica: int
) -> list[Block]:
    """Return blocks with today's margins, where those are smaller than the ones wanted.

    A move is thereby never charged for resilience that the workload does not have now.
    """
    needs = np.minimum(needs, todays)
    room = np.divide(todays, needs, out=np.full(len(needs), np.inf), where=needs > 0) - 1
    over = ((todays - np.maximum(needs, replica)) / replica + 1e-6).astype(int)
    margins = np.minimum(room, headroom), np.minimum(np.maximum(over, 0), spares)
    columns = shares, needs, *margins, todays, room < headroom
    return list(map(Block, *(column.tolist() for column in columns)))


class Hours(NamedTuple):
    """The hours in which a workload ran. Absent ones cost nothing."""

    number: Column  # since Unix time began
    share: Column  # of all time
    need: Column  # to carry its peak
    today: Column  # its mean devices


def hourly_needs(profile: Profile, capacity: float, headroom: float) -> Hours:
    """Return each hour's share of time, peak need and mean devices."""
    steps = profile.steps
    firsts = np.flatnonzero(run_starts(hours := steps.start // HOUR))
    seconds = np.add.reduceat(steps.seconds, firsts)
    today = np.add.reduceat(steps.devices * steps.seconds, firsts) / seconds
    peaks = np.fmax.reduceat(np.where(np.isnan(steps.load), np.nan, steps.demand(headroom)), firsts)
    needs = np.where(np.isnan(peaks), today, peaks / capacity)
    return Hours(hours[firsts], seconds / profile.span, needs, today)


def hour_of_week(times: Column) -> Column:
    """Return the hours since Monday began in UTC."""
    return np.asarray((times // HOUR + _SINCE_MONDAY) % HOURS_PER_WEEK)


def weekly_peaks(steps: Steps, headroom: float) -> Column:
    """Return the most load at each hour of the week, in any week. An hour never seen has NaN.

    A surge that came at its time of day only once could come at any hour, so every hour has it.
    """
    counted = ~np.isnan(steps.load)
    starts, loads = steps.start[counted], steps.demand(headroom)[counted]
    peaks, seen = np.zeros(HOURS_PER_WEEK), np.zeros(HOURS_PER_WEEK, bool)
    early, at = starts % HOUR < _WARM_UP, hour_of_week(starts)
    np.maximum.at(peaks, at, loads)
    np.maximum.at(peaks, at[early] - 1, loads[early])
    seen[at] = True
    days, hours = np.divmod(starts // HOUR - steps.start[0] // HOUR, 24)
    by_day = np.zeros((days.max(initial=0) + 2, 24))
    np.maximum.at(by_day, (days, hours), loads)
    second, most = np.sort(by_day, axis=0)[-2:]
    surge = most[most > (1 + headroom) * second].max(initial=0)
    return np.where(seen, np.maximum(peaks, surge), np.nan)


def sized(blocks: Sequence[Block], ratio: float, shape: Shape) -> list[float]:
    """Return each block's size in devices that are `ratio` times as capable as today's."""
    return [devices_for(block, ratio, shape) for block in blocks]


def right_sized(blocks: Sequence[Block], ratio: float, shape: Shape) -> list[float]:
    """Return each block's size on today's chip, which is never above today's."""
    return [b.today if b.tight else min(devices_for(b, ratio, shape), b.today) for b in blocks]

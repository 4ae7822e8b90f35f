"""One chip's throughput against the speed that each user gets, and its best point within limits.

Every function takes a `Setup`, costs about a millisecond, and is remembered.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from fleet_cost.throughput.calibration import Calibration, shipped_calibration
from fleet_cost.throughput.physics import Arrangement
from fleet_cost.throughput.published import Setup, ways_of
from fleet_cost.throughput.timing import Numbers, demand_of, stacked, timing

_STEPS = np.linspace(0, 1, 33)
_JUST_SHORT = 1 - 1e-9  # so that rounding cannot put a point past its limit


class CurvePoint(Struct, frozen=True):
    """One replica at one load. Latencies are means over requests."""

    chips_per_replica: int
    parallelism: str
    concurrency: float  # requests in progress in one replica
    tokens_per_second_per_chip: float  # of output, counting the chips that prefill
    tpot_seconds: float
    ttft_seconds: float


class _Grid(NamedTuple):
    """For each arrangement, the logarithms of `CurvePoint`'s four figures as the batch grows."""

    ways: list[Arrangement]
    logs: Numbers  # arrangement, figure, batch


@lru_cache(maxsize=2048)
def _unlimited(setup: Setup, calibration: Calibration) -> _Grid:
    ways = ways_of(setup)
    demand = stacked([demand_of(setup.job, setup.chip, way) for way in ways])
    batch = np.minimum(demand.max_batch, setup.concurrency or math.inf).clip(1) ** _STEPS
    speed = timing(demand, batch, calibration.physics, split=setup.split)
    factor = calibration.speed_factor(setup.job, setup.chip, batch)
    figures = batch, speed.per_chip * factor, speed.tpot / factor, speed.ttft / factor
    return _Grid(ways, np.log(np.stack(figures, axis=1)))


def _grid(setup: Setup, calibration: Calibration | None) -> _Grid:
    return _unlimited(setup._replace(tpot=None, ttft=None), calibration or shipped_calibration())


def _point(way: Arrangement, logs: Numbers) -> CurvePoint:
    return CurvePoint(way.chips, way.parallelism, *np.exp(logs).tolist())


def _strain(setup: Setup, logs: Numbers) -> Numbers:
    """Return the logarithm of the worse latency over its limit."""
    tpot, ttft = (math.log(limit or 1e9) for limit in (setup.tpot, setup.ttft))
    return np.maximum(logs[..., 2, :] - tpot, logs[..., 3, :] - ttft)


@lru_cache(maxsize=16384)
def operating_point(setup: Setup, calibration: Calibration | None = None) -> CurvePoint | None:
    """Return the most throughput per chip within a set-up's limits, over replicas and batches.

    None means that the chip cannot meet `tpot` and `ttft` even for one request: see `fastest`.
    """
    grid, points = _grid(setup, calibration), []
    for way, logs, strain in zip(grid.ways, grid.logs, _strain(setup, grid.logs), strict=True):
        if (kept := np.flatnonzero(strain <= 0)).size:
            # Corrections can make throughput peak before the largest batch.
            points.append(_point(way, logs[:, kept[logs[1, kept].argmax()]]))
            if (last := kept[-1]) + 1 < len(strain):
                share = strain[last] / (strain[last] - strain[last + 1]) * _JUST_SHORT
                points.append(_point(way, logs[:, last] * (1 - share) + logs[:, last + 1] * share))
    return max(points, key=lambda point: point.tokens_per_second_per_chip, default=None)


def fastest(setup: Setup, calibration: Calibration | None = None) -> CurvePoint:
    """Return the one request at a time that comes nearest to a set-up's latency limits."""
    grid = _grid(setup, calibration)
    best = int(_strain(setup, grid.logs)[:, 0].argmin())
    return _point(grid.ways[best], grid.logs[best, :, 0])


def curve(setup: Setup) -> list[CurvePoint]:
    """Return the points that no other beats in both speed and throughput, the fastest first.

    It spans every `tpot`. The set-up's other limits hold, so it is empty if `ttft` cannot be met.
    """
    grid = _grid(setup, None)
    kept = _strain(setup._replace(tpot=None), grid.logs) <= 0
    points = [_point(grid.ways[way], grid.logs[way, :, step]) for way, step in np.argwhere(kept)]
    if best := operating_point(setup):
        points.append(best)
    front: list[CurvePoint] = []
    for point in sorted(points, key=lambda point: point.tpot_seconds):
        if not front or point.tokens_per_second_per_chip > front[-1].tokens_per_second_per_chip:
            front.append(point)
    return front

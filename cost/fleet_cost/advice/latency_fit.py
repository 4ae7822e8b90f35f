"""Latency as a function of load, fitted to what a workload was given."""

import bisect
import math
from collections.abc import Sequence
from statistics import linear_regression, quantiles
from typing import NamedTuple, Self

from fleet_cost.throughput.estimate import Bounded

# Latency alone is trusted to this multiple of the highest load seen.
MAX_EXTRAPOLATION = 2.0
# A histogram does not place a quantile more nearly than this, in natural logarithms.
RESOLUTION = 0.03
# Beyond the loads seen, this part of the predicted rise is in doubt. It is a judgement.
_OF_THE_RISE = 0.5

# A load per device, and the seconds that were measured at it.
Reading = tuple[float, float]


class Trend(NamedTuple):
    """Straight lines through the reciprocals of latencies, as in a batch or a queue."""

    loads: Sequence[float]
    speeds: Sequence[float]
    slope: float  # over all of them, which continues the ends

    @classmethod
    def through(cls, medians: Sequence[Reading]) -> Self | None:
        """Return the trend, unless the loads are too few or too alike to show one."""
        if len(medians) < 2 or medians[-1][0] < 1.3 * medians[0][0]:
            return None
        loads, speeds = [load for load, _ in medians], [1 / seconds for _, seconds in medians]
        slope = linear_regression(loads, speeds).slope
        falls = -slope * (loads[-1] - loads[0]) > RESOLUTION * speeds[-1]
        return cls(loads, speeds, slope if falls else 0.0)

    def seconds_at(self, load: float) -> float | None:
        """Return the latency at a load, unless that is far beyond those seen."""
        loads, speeds, slope = self
        at = max(bisect.bisect(loads, load) - 1, 0)
        if loads[0] <= load < loads[-1]:
            slope = (speeds[at + 1] - speeds[at]) / (loads[at + 1] - loads[at])
        speed = speeds[at] + slope * (load - loads[at])
        return 1 / speed if speed > 0 and load <= MAX_EXTRAPOLATION * loads[-1] else None

    def load_at(self, seconds: float) -> float:
        """Return the load, beyond those seen, at which a latency is reached."""
        if not self.slope:
            return math.inf
        return self.loads[-1] + max((1 / seconds - self.speeds[-1]) / self.slope, 0)


class LatencyFit(NamedTuple):
    """A trend, and how far quarter hours fell from it when their loads were held out."""

    trend: Trend
    below: float  # in natural logarithms
    above: float

    @classmethod
    def of(cls, medians: Sequence[Reading], groups: Sequence[Sequence[Reading]]) -> Self | None:
        """Fit the median of each group of like loads."""
        if len(medians) < 3 or not (trend := Trend.through(medians)):
            return None
        errors = [
            math.log(seconds / predicted)
            for index, group in enumerate(groups)
            if (rest := Trend.through([*medians[:index], *medians[index + 1 :]]))
            for load, seconds in group
            if (predicted := rest.seconds_at(load))
        ]
        if len(errors) < 2:
            return None
        low, *_, high = quantiles(errors, n=10)
        return cls(trend, min(low, -RESOLUTION), max(high, RESOLUTION))

    def at(self, load: float) -> Bounded | None:
        """Return a quarter hour's p95 at a load, with an 80% range."""
        if (seconds := self.trend.seconds_at(load)) is None:
            return None
        beyond = load > self.trend.loads[-1]
        doubt = _OF_THE_RISE * math.log(seconds * self.trend.speeds[-1]) if beyond else 0
        low, high = math.exp(self.below - doubt), math.exp(self.above + doubt)
        return Bounded(seconds * low, seconds, seconds * high)

"""Use period by period, read in whole days and weeks, since demand repeats with them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from fleet_core.units import DAY, HOUR, MINUTE, WEEK
from fleet_cost.facts import Peak

# Data may be this much short of a whole day or week: the periods in which it began and ended.
_SLACK = 30 * MINUTE
# Of the 168 hours of a week, how many must have been seen. A few may be lost to an outage.
_HOURS_SEEN = 165


class PeriodUse(NamedTuple):
    """What some accounts used in one period of the ledger."""

    start: int
    seconds: int
    busy_s: float
    idle_s: float
    unobserved_s: float
    idle_cost: float
    unobserved_cost: float
    unpriced_s: float
    memory_fraction_s: float
    memory_s: float
    work: float  # tokens, requests and other units; only ever compared with zero
    work_s: float

    @property
    def end(self) -> int:
        """The first second after the period."""
        return self.start + self.seconds

    @property
    def observed_s(self) -> float:
        """The device time whose utilization is known."""
        return self.busy_s + self.idle_s

    @property
    def billed_s(self) -> float:
        """All of its device time."""
        return self.busy_s + self.idle_s + self.unobserved_s

    @property
    def known(self) -> bool:
        """Whether most of it was observed."""
        return self.busy_s + self.idle_s > self.unobserved_s


def at_worst(use: PeriodUse) -> Peak:
    """Return the peak of a period whose samples are gone, as if all its work came in one minute."""
    return Peak(min(use.observed_s / use.seconds, use.busy_s / MINUTE), math.inf)


def whole_cycles(start: float, end: float) -> float:
    """Return the start of the whole weeks, or else days, that end at `end`, or else `start`."""
    for cycle in (WEEK, DAY):
        if count := (end - start + _SLACK) // cycle:
            return max(start, end - count * cycle)
    return start


def covers_a_week(uses: Sequence[PeriodUse]) -> bool:
    """Tell whether the hours of the week have all been seen, in one week or in several."""
    return len({use.start % WEEK // HOUR for use in uses if use.known}) >= _HOURS_SEEN


def without_partial_ends(uses: Sequence[PeriodUse]) -> Sequence[PeriodUse]:
    """Leave out the periods in which the data begins and ends, if it does not fill them."""
    if len(uses) < 3:
        return ()
    first, last = (uses[at].billed_s < 0.9999 * uses[by].billed_s for at, by in ((0, 1), (-1, -2)))
    return uses[first : len(uses) - last]

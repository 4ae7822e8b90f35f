"""A workload's quarter hours, as columns: a large fleet has a hundred thousand of them a week."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fleet_cost.columns import Columns

Column = NDArray[Any]


class Bill(NamedTuple):
    """What some device time cost."""

    billed_s: float
    cost: float
    unpriced_s: float
    list_priced_s: float
    prepaid_s: float  # on committed or owned devices
    prepaid_all_in: float  # what that time cost, with electricity and overheads
    owed: float  # whether or not they are used


class Step(NamedTuple):
    """One of some Steps. None is unknown."""

    start: float
    seconds: float
    utilization: float | None
    load: float | None


class Steps(Columns, eq=False):
    """Periods, oldest first. NaN is unknown."""

    start: Column
    seconds: Column
    devices: Column
    utilization: Column
    load: Column  # work per second, per device
    bills: Column  # a Bill in each row
    burst: Column  # its busiest sample over its mean, by utilization

    def __iter__(self) -> Iterator[Step]:
        start, seconds = self.start.tolist(), self.seconds.tolist()
        return map(Step, start, seconds, known(self.utilization), known(self.load))

    @property
    def prepaid(self) -> Column:
        """How many of the devices were committed or owned."""
        return np.asarray(self.bills[:, Bill._fields.index("prepaid_s")] / self.seconds)

    def demand(self, headroom: float) -> Column:
        """Return the load to size for: the mean, or more if a burst would exceed the headroom."""
        mean = np.fmax(self.load, 0) * self.devices
        return np.asarray(mean * np.maximum(self.burst / (1 + headroom), 1))


def known(values: Column) -> list[float | None]:
    """Return a column as a list, with None for what is unknown."""
    listed: list[float | None] = np.where(np.isnan(values), None, values).tolist()  # type: ignore[call-overload]
    return listed

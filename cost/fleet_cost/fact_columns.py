"""Facts by the thousand. They add up and are cut as `facts` does it for a few."""

import math
from collections import defaultdict
from collections.abc import Iterable
from itertools import repeat
from typing import Any, Self

import numpy as np
from msgspec.structs import astuple, replace

from fleet_core.ranges import Ranges
from fleet_cost.columns import Columns, Floats, Ints, by_key, groups, run_starts
from fleet_cost.facts import COUNTS, Fact
from fleet_cost.usage import Usage

WHOLE = ("series", "start_ms", "end_ms", "device", "job")
# What a column holds where a source says nothing.
DEFAULTS = dict.fromkeys(Fact.__struct_fields__, math.nan)
DEFAULTS |= {"observed": 1.0, "metered": 1.0, "throttled": 0.0, "job": 0}
# Levels are added as integers, so that no group's rounding reaches the next.
_LEVEL = 2.0**48


class FactColumns(Columns):
    """The fields of some Facts, after a number for each one's Series. NaN is unknown."""

    series: Ints
    start_ms: Ints
    end_ms: Ints
    device: Ints
    seconds: Floats
    utilization: Floats
    power_watts: Floats
    memory_fraction: Floats
    host_watts: Floats
    output_tokens: Floats
    input_tokens: Floats
    requests: Floats
    cached_tokens: Floats
    units: Floats
    observed: Floats
    metered: Floats
    throttled: Floats
    peak_memory_fraction: Floats
    job: Ints  # 0 is none

    @classmethod
    def given(cls, **columns: Any) -> Self:
        """Return facts that have some columns, and say nothing of the rest."""
        size = len(columns["series"])
        return cls(*[
            columns[name] if name in columns else np.full(size, DEFAULTS[name])
            for name in cls.__struct_fields__
        ])  # fmt: skip

    @classmethod
    def of(cls, numbered: Iterable[tuple[int, Iterable[Fact]]]) -> Self:
        """Return some Facts as columns. Each list of them comes with the number of its Series."""
        rows = [(number, *astuple(fact)) for number, facts in numbered for fact in facts]
        table = np.array(rows, float).reshape(-1, len(cls.__struct_fields__)).T.copy()
        columns: list[Any] = [
            np.nan_to_num(column).astype(np.int64) if name in WHOLE else column
            for name, column in zip(cls.__struct_fields__, table, strict=True)
        ]
        return cls(*columns)

    def rows(self) -> list[Fact]:
        """Return the Facts."""
        columns: list[Iterable[Any]] = []
        for name in Fact.__struct_fields__:
            column = getattr(self, name)
            unknown = column == 0 if name == "job" else np.isnan(column)
            if unknown.all():
                columns.append(repeat(None, len(column)))
                continue
            values = (np.nan_to_num(column).astype(np.int64) if name in COUNTS else column).tolist()
            for at in np.flatnonzero(unknown).tolist():
                values[at] = None
            columns.append(values)
        return list(map(Fact, *columns))

    def time_by_device(self) -> dict[int, Ranges]:
        """Return the time that each device's facts cover."""
        order = by_key(self.device)
        device, starts, ends = self.device[order], self.start_ms[order], self.end_ms[order]
        apart = run_starts(device)
        apart[1:] |= starts[1:] != ends[:-1]
        first, last = np.flatnonzero(apart), np.flatnonzero(np.roll(apart, -1))
        spans = defaultdict(list)
        for number, *span in np.array([device[first], starts[first], ends[last]]).T.tolist():
            spans[number].append(tuple(span))
        return {number: Ranges.union(each) for number, each in spans.items()}

    def clip(self, start_ms: Ints, end_ms: Ints) -> Self:
        """Return the part of each fact between two times, which it must touch.

        Counts stay whole, and those of adjoining parts add up to the original exactly.
        """
        low, high = np.maximum(start_ms, self.start_ms), np.minimum(end_ms, self.end_ms)
        length = self.end_ms - self.start_ms
        if not (crosses := high - low < length).any():
            return self
        begin = np.divide(low - self.start_ms, length, out=np.zeros(len(low)), where=crosses)
        end = np.divide(high - self.start_ms, length, out=np.ones(len(low)), where=crosses)
        counts = {
            name: np.rint(count * end) - np.rint(count * begin)
            for name in COUNTS
            for count in [getattr(self, name)]
        }
        seconds = self.seconds * (end - begin)
        return replace(self, start_ms=low, end_ms=high, seconds=seconds, **counts)

    def add_up(self, group: Ints, count: int) -> Floats:
        """Return a row of Usage for each of `count` groups, given the group of each fact."""
        sums = np.zeros((len(Usage._fields), count))
        places = dict(zip(Usage._fields, sums, strict=True))

        def add(known: Any, **amounts: Floats) -> None:
            if known.any():
                rows = slice(None) if known.all() else np.flatnonzero(known)
                for name, each in amounts.items():
                    places[name] += np.bincount(group[rows], each[rows], count)

        seconds, length = self.seconds, (self.end_ms - self.start_ms) / 1000
        observed = seconds * self.observed
        busy = self.utilization * observed
        idle, seen = observed - busy, ~np.isnan(busy)
        add(seen, busy_s=busy, idle_s=idle)
        unobserved = np.where(seen, seconds - observed, seconds)
        add(unobserved != 0, unobserved_s=unobserved)
        powered = ~np.isnan(self.power_watts)
        joules = self.power_watts * seconds * self.metered
        add(powered, measured_j=joules, measured_s=seconds * self.metered)
        add(seen & ~powered, unmetered_busy_s=busy, unmetered_idle_s=idle)
        add(self.host_watts > 0, host_j=self.host_watts * seconds, host_s=seconds)
        add(self.throttled > 0, throttled_s=self.throttled * seconds)
        memory = np.minimum(self.memory_fraction, 1.0)
        add(held := ~np.isnan(memory), memory_fraction_s=memory * observed, memory_s=observed)
        peaks = np.where(held, np.fmax(memory, self.peak_memory_fraction), 0.0)
        np.maximum.at(places["peak_memory_fraction"], group, peaks)
        for name in COUNTS:
            counts, partner = getattr(self, name), f"{name.removesuffix('_tokens')}_s"
            add(~np.isnan(counts), **{name: counts, partner: length})
        return sums.T

    def busiest(self, group: Ints, count: int) -> Floats:
        """Return each group's highest sum of utilization at one time, or NaN if none is known."""
        peaks, length = np.full(count, math.nan), self.end_ms - self.start_ms
        if not len(rows := np.flatnonzero(~np.isnan(self.utilization) & (length > 0))):
            return peaks
        if len(rows) == len(length):
            rows = slice(None)  # type: ignore[assignment]
        group, starts, ends = group[rows], self.start_ms[rows], self.end_ms[rows]
        levels = self.utilization[rows] * self.seconds[rows] * 1000 / length[rows]
        # A host's devices are mostly read at the same times.
        heads = np.flatnonzero(run_starts(group, starts, ends))
        steps = np.add.reduceat(np.rint(levels * _LEVEL).astype(np.int64), heads)
        group = np.tile(group[heads], 2)
        first, instant = groups(group, np.concatenate((starts[heads], ends[heads])))
        changes = np.zeros(len(first), np.int64)
        np.add.at(changes, instant, np.concatenate((steps, -steps)))
        begins = np.flatnonzero(run_starts(group[first]))
        peaks[group[first[begins]]] = np.maximum.reduceat(changes.cumsum(), begins) / _LEVEL
        return peaks

"""Arithmetic on scrapes: when they came, where they are missing, and which repeat each other."""

import statistics
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from fleet_collector.ingest.prometheus.client import RawSeries, Times, Values
from fleet_collector.ingest.prometheus.window import LONGEST_INTERVAL_MS

Mask = NDArray[np.bool_]

_DEFAULT_INTERVAL_MS = 60_000  # Prometheus's own
_LATE = 1.5  # intervals, after which a scrape was missed
_NEIGHBOURS = 5
# A sample is stamped when its scrape begins, so two scrapers' may be this far out of order.
_SKEW_MS = 10_000
# Counters that start again this often are those of several processes behind one address.
_ERRATIC_FALLS, _ERRATIC_SCRAPES = 3, 30


class ScrapeTimes(NamedTuple):
    """One device's scrapes. Each stands until the next, or for one interval if that was missed."""

    times: Times
    ends: Times
    intervals: Times

    def values(
        self, copies: Iterable[RawSeries], least: float = -np.inf, most: float = np.inf
    ) -> Values:
        """Return the reading at each scrape from the first copy that has a possible one, or NaN."""
        found = np.full(len(self.times), np.nan)
        for _, times, values in copies:
            if not _same(times, self.times):
                nearest = _nearest(times, self.times)
                near = 2 * abs(times[nearest] - self.times) <= self.intervals
                values = np.where(near, values[nearest], np.nan)
            found = np.where(np.isnan(found) & (values >= least) & (values <= most), values, found)
        return found

    def integrate(self, rows: Values, edges: Times) -> Values:
        """Return the integral in milliseconds of each row of readings between successive edges."""
        before = np.zeros((len(rows), len(self.times)))
        np.cumsum((rows * (self.ends - self.times))[:, :-1], axis=1, out=before[:, 1:])
        at = self.times.searchsorted(edges, "right") - 1
        into = np.minimum(edges, self.ends[at]) - self.times[at]
        totals = before[:, at] + rows[:, at] * into
        return totals[:, 1:] - totals[:, :-1]


def usual_interval(series: Iterable[RawSeries]) -> int:
    """Return the interval at which most of some series are scraped."""
    steps = [int(np.diff(each.times[:4]).min()) for each in series if len(each.times) > 1]
    return min(statistics.median_low(steps or [_DEFAULT_INTERVAL_MS]), LONGEST_INTERVAL_MS) or 1


def timeline(series: list[RawSeries], usual_ms: int) -> ScrapeTimes:
    """Return the scrapes of the fullest series, with its holes filled from the others."""
    first, *others = sorted((each.times for each in series), key=len, reverse=True)
    times, intervals = first, _intervals(first, usual_ms)
    for other in others:
        if _same(other, first):
            continue
        own = _intervals(other, usual_ms)
        new = 2 * abs(times[_nearest(times, other)] - other) >= own
        if new.any():
            times, intervals = np.append(times, other[new]), np.append(intervals, own[new])
            order = times.argsort()
            times, intervals = times[order], intervals[order]
    ends = times + intervals
    on_time = times[1:] - times[:-1] <= _LATE * intervals[:-1]
    ends[:-1][on_time] = times[1:][on_time]
    return ScrapeTimes(times, ends, intervals)


def _intervals(times: Times, usual_ms: int) -> Times:
    """Return the scrape interval at each sample. It may be changed, so neighbours decide it."""
    steps = times[1:] - times[:-1]
    if len(steps) < 3:
        return np.full(len(times), usual_ms)
    if steps.max() <= _LATE * steps.min():
        return np.full(len(times), min(round(steps.mean()), LONGEST_INTERVAL_MS))
    padded = np.pad(steps, (_NEIGHBOURS, _NEIGHBOURS + 1), "reflect")
    around = np.sort(sliding_window_view(padded, 2 * _NEIGHBOURS + 1))
    typical: Times = around[:, _NEIGHBOURS // 2]
    return np.minimum(typical, LONGEST_INTERVAL_MS)


def _same(one: Times, other: Times) -> bool:
    return len(one) == len(other) and one.tobytes() == other.tobytes()


def _nearest(times: Times, to: Times) -> NDArray[np.intp]:
    middles: Times = times[:-1] + times[1:]
    return middles.searchsorted(2 * to)


def running_total(copies: list[RawSeries]) -> tuple[Times, Values] | None:
    """Return one counter as if it had never started again, or None if it does so all the time."""
    times = np.concatenate([each.times for each in copies])
    values = np.rint(np.concatenate([each.values for each in copies]))
    fell = np.concatenate([np.append(False, c.values[1:] < c.values[:-1]) for c in copies])
    if len(copies) > 1:
        order = np.lexsort((values, times))
        times, values, fell = times[order], values[order], fell[order]
    falls = np.flatnonzero(values[1:] < values[:-1])
    resets = falls[fell[falls + 1] | (times[falls + 1] - times[falls] > _SKEW_MS)]
    apart = resets[_ERRATIC_FALLS - 1 :] - resets[: 1 - _ERRATIC_FALLS]
    if (apart < _ERRATIC_SCRAPES).any():
        return None
    lost = np.zeros(len(values))
    lost[resets + 1] = values[resets]
    return times, np.maximum.accumulate(values + lost.cumsum())

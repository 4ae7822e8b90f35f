"""Arithmetic on scrapes: when they came, where they are missing, and which repeat each other."""

import functools
import statistics
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from fleet_collector.ingest.prometheus.client import RawSeries, Times, Values
from fleet_collector.ingest.prometheus.window import FEW_SAMPLES, LONGEST_INTERVAL_MS

Mask = NDArray[np.bool_]
Indexes = NDArray[np.intp]

_DEFAULT_INTERVAL_MS = 60_000  # Prometheus's own
_LATE = 1.5  # intervals, after which a scrape was missed
_NEIGHBOURS = 5
# A sample is stamped when its scrape begins, so two scrapers' may be this far out of order.
_SKEW_MS = 10_000
_LAG_MS = 120_000  # how old a reading may be that came through a cache or a relay
_SLIGHT = 7 / 8  # a counter that has just started again is not yet this near its old value
_MOST_A_MS = 100  # tokens, by which it may be back near that value all the same
# Counters that fall and leap back this often are those of several processes behind one address.
_ERRATIC_FALLS, _ERRATIC_SCRAPES = 3, 30


class Pieces(NamedTuple):
    """Stretches of observed time, as the scrapes that make up each."""

    starts: Times
    ends: Times
    first: Indexes  # each one's first scrape
    scrapes: Indexes  # those of all pieces in a row; a scrape that an edge cuts comes twice
    weights: Values  # the part of its piece that each of those stands for
    offsets: Indexes  # where each piece begins in that row

    def means(self, values: Values) -> tuple[Values, Values]:
        """Return each piece's mean of some readings, and the part of it that they cover."""
        taken = values[self.scrapes]
        if not (unknown := np.isnan(taken)).any():
            return np.add.reduceat(taken * self.weights, self.offsets), np.ones(len(self.offsets))
        covered = np.add.reduceat(~unknown * self.weights, self.offsets)
        amounts = np.add.reduceat(np.where(unknown, 0, taken) * self.weights, self.offsets)
        return ratio(amounts, covered), covered

    def highest(self, values: Values) -> Values:
        """Return each piece's highest reading."""
        return np.fmax.reduceat(values[self.scrapes], self.offsets)


class ScrapeTimes:
    """One device's scrapes. Each stands until the next, or for one interval if that was missed."""

    def __init__(self, times: Times, intervals: Times) -> None:
        self.times, self.ends, self._intervals = times, times + intervals, intervals
        on_time = times[1:] - times[:-1] <= _LATE * intervals[:-1]
        self.ends[:-1][on_time] = times[1:][on_time]
        self.gaps = np.flatnonzero(~on_time)  # the scrapes that a gap follows
        self._key = times.tobytes()
        self._pieces: dict[bytes, Pieces] = {}

    def values(
        self, copies: Iterable[RawSeries], least: float = -np.inf, most: float = np.inf
    ) -> Values:
        """Return the reading at each scrape from the first copy that has a possible one, or NaN."""
        found = None
        for _, times, values in copies:
            if not least <= values.min() <= values.max() <= most:
                values = np.where((values >= least) & (values <= most), values, np.nan)
            if times.tobytes() != self._key:
                nearest = _nearest(times, self.times)
                near = 2 * abs(times[nearest] - self.times) <= self._intervals
                values = np.where(near, values[nearest], np.nan)
            found = values if found is None else np.where(np.isnan(found), values, found)
        return np.full(len(self.times), np.nan) if found is None else found

    def pieces(self, cuts: Times) -> Pieces:
        """Return the observed time between the first and last of some times, cut at each."""
        if (key := cuts.tobytes()) not in self._pieces:
            times, ends, gaps = self.times, self.ends, self.gaps
            edges = np.unique(np.concatenate((cuts, times[:1], times[gaps + 1])))
            bounds = np.unique(np.concatenate((cuts, times, ends)))
            bounds = bounds[(bounds >= max(cuts[0], times[0])) & (bounds <= cuts[-1])]
            at = times.searchsorted(bounds[:-1], "right") - 1
            seen = bounds[:-1] < ends[at]
            starts, lengths, at = bounds[:-1][seen], np.diff(bounds)[seen], at[seen]
            piece = edges.searchsorted(starts, "right")
            offsets = np.flatnonzero(np.diff(piece, prepend=-1))
            sizes = np.add.reduceat(lengths, offsets)
            weights = lengths / np.repeat(sizes, np.diff(offsets, append=len(at)))
            self._pieces[key] = Pieces(
                starts[offsets], starts[offsets] + sizes, at[offsets], at, weights, offsets
            )
        return self._pieces[key]


def ratio(amount: Values, of: Values) -> Values:
    """Return one array over another, with NaN where that is zero."""
    return amount / np.where(of > 0, of, np.nan)


def usual_interval(series: Iterable[RawSeries]) -> int:
    """Return the interval at which most of some series are scraped."""
    steps = [step for each in series for step in np.diff(each.times[:7]).tolist() if step]
    return min(int(statistics.median_high(steps or [_DEFAULT_INTERVAL_MS])), LONGEST_INTERVAL_MS)


def timeline(series: list[RawSeries], usual_ms: int) -> ScrapeTimes:
    """Return the scrapes of the fullest series, with its holes filled from the others."""
    return _timeline(tuple(dict.fromkeys(each.times.tobytes() for each in series)), usual_ms)


@functools.lru_cache(16)  # the devices of a host are scraped together
def _timeline(distinct: tuple[bytes, ...], usual_ms: int) -> ScrapeTimes:
    times, *others = (np.frombuffer(t, np.int64) for t in sorted(distinct, key=len, reverse=True))
    intervals = _intervals(times, usual_ms)
    for other in others:
        own = _intervals(other, int(np.median(intervals)))
        new = 2 * abs(times[_nearest(times, other)] - other) >= own
        if new.any():
            times, intervals = np.append(times, other[new]), np.append(intervals, own[new])
            order = times.argsort()
            times, intervals = times[order], intervals[order]
    return ScrapeTimes(times, intervals)


def _intervals(times: Times, usual_ms: int) -> Times:
    """Return the scrape interval at each sample. It may be changed, so neighbours decide it."""
    steps = times[1:] - times[:-1]
    if len(steps) >= 3 and steps.max() <= _LATE * steps.min():
        return np.full(len(times), min(round(steps.mean()), LONGEST_INTERVAL_MS))
    if len(steps) <= 2 * _NEIGHBOURS:
        return np.full(len(times), usual_ms)
    # Two scrapers that write to one series give it a short step and a long one in turn.
    longer = np.maximum(steps[1:], steps[:-1])
    padded = np.pad(longer, (_NEIGHBOURS + 1, _NEIGHBOURS + 1), "reflect")
    around = np.sort(sliding_window_view(padded, 2 * _NEIGHBOURS + 1))
    typical: Times = around[:, _NEIGHBOURS // 2]
    return np.minimum(typical, LONGEST_INTERVAL_MS)


def _nearest(times: Times, to: Times) -> Indexes:
    middles: Times = times[:-1] + times[1:]
    return middles.searchsorted(2 * to)


def disagree(one: RawSeries, other: RawSeries) -> bool:
    """Tell whether two series cannot be of one counter, since most readings are out of order."""
    before = one.times.searchsorted(other.times - _LAG_MS, "right") - 1
    after = one.times.searchsorted(other.times + _LAG_MS)
    between = (before >= 0) & (after < len(one.times))
    before, after, values = before[between], after[between], other.values[between]
    start, end = one.times[before], one.times[after]
    falls = np.sort(np.concatenate([s.times[1:][np.diff(s.values) < 0] for s in (one, other)]))
    # Readings have no order across a restart, which a long gap may hide.
    steady = falls.searchsorted(start, "right") == falls.searchsorted(end, "right")
    steady &= end - start <= 2 * LONGEST_INTERVAL_MS
    outside = (steady & ((values < one.values[before]) | (values > one.values[after]))).sum()
    return bool(outside >= FEW_SAMPLES and 2 * outside > steady.sum())


def running_total(copies: list[RawSeries]) -> tuple[Times, Values] | None:
    """Return one counter as if it had never started again, or None if it is several in turn."""
    if len(copies) == 1 and (copies[0].values[1:] >= copies[0].values[:-1]).all():
        return copies[0].times, np.rint(copies[0].values)
    times = np.concatenate([each.times for each in copies])
    values = np.rint(np.concatenate([each.values for each in copies]))
    fell = np.concatenate([np.append(False, c.values[1:] < c.values[:-1]) for c in copies])
    if len(copies) > 1:
        order = np.lexsort((values, times))
        times, values, fell = times[order], values[order], fell[order]
    falls = np.flatnonzero(values[1:] < values[:-1])
    steep = fell[falls + 1] & (values[falls + 1] < _SLIGHT * values[falls])
    resets = falls[steep | (times[falls + 1] - times[falls] > _SKEW_MS)]
    steps = np.diff(values)
    leaps = resets[2 * np.maximum.reduceat(steps, resets) >= -steps[resets]]
    apart = leaps[_ERRATIC_FALLS - 1 :] - leaps[: 1 - _ERRATIC_FALLS]
    if (apart < _ERRATIC_SCRAPES).any():
        return None
    near = values[resets + 1] >= _SLIGHT * values[resets]
    resets = resets[~near | (values[resets + 1] <= _MOST_A_MS * np.diff(times)[resets])]
    lost = np.zeros(len(values))
    lost[resets + 1] = values[resets]
    return times, np.maximum.accumulate(values + lost.cumsum())

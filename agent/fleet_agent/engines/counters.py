"""Turning an engine's running totals into what happened since the last good scrape."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise

import msgspec

from fleet_core.messages import MAX_HISTOGRAM_BOUNDS, Histogram
from fleet_core.metrics.engines import HISTOGRAMS, KINDS, Figure
from fleet_core.metrics.page import MAX_SERIES, MetricSeries, Page
from fleet_core.units import HOUR

# In scrapes: how long a fall is remembered, and how long counts wait after a single one.
SUSPICION = 30
WAIT = 3

_MOST = 10**13  # that the wire format allows in a bucket
_MOST_SOURCES = 512
_STARTUP_SECONDS = 60
_TIMED: tuple[Figure, ...] = ("output", "output_ms")
# llama.cpp prints six digits, so a smaller rise than this part of a total may be 10% out.
_ROUNDING = 1e-4
_TOKEN_BOUNDS = tuple(float(f"{0.001 * 1.12**n:.3g}") for n in range(MAX_HISTOGRAM_BOUNDS))


@dataclass
class Work:
    """What one model did. A figure that the engine does not give is absent."""

    counts: dict[Figure, int] = field(default_factory=dict)
    histograms: dict[Figure, Histogram] = field(default_factory=dict)


Values = dict[str, dict[str, float]]  # by source, then by series


class Counters(msgspec.Struct):
    """The baselines of one engine. Saved with each sample."""

    absent_at: float | None = None  # a time at which the engine was known not to be serving yet
    interrupted: bool = False  # it was unreachable since the last good scrape
    erratic: bool = False  # its counters fall although it has not restarted
    _last: Values | None = None
    _withheld_from: Values | None = None
    _choices: dict[str, int] = {}
    _marks: dict[str, str] = {}
    _scraped_at: float = 0.0
    _since_fall: int = SUSPICION
    _waiting: int = 0

    def advance(self, page: Page, process: str, now: float) -> dict[str, Work] | None:
        """Return the work by model, or None while it cannot be known.

        `process` marks the engine's process, if it is known, and `now` is in Unix seconds.
        """
        marks = {"process": process, "instance": page.instance, "started": str(page.started or "")}
        marks = {name: mark for name, mark in marks.items() if mark}
        baseline = self._baseline(page, marks)
        self._last = _merge(self._last or {}, page)
        self._marks, self._scraped_at = marks, now
        self.interrupted = False
        return None if baseline is None else self._work(page, baseline)

    def _baseline(self, page: Page, marks: Mapping[str, str]) -> Values | None:
        # Multi-process mode, the one that can keep counts, has no start time on its page.
        may_keep = bool(page.engine and KINDS[page.engine].keeps_counts and page.started is None)
        if self._last is None:
            # A server takes minutes to load its model, and may not listen until then.
            new = self.absent_at is not None and (page.started or math.inf) > self.absent_at - HOUR
            return {} if new and not may_keep else None
        last = self._last
        fallen = {s.source for s in page.series if s.value < last.get(s.source, {}).get(s.key, 0)}
        compared = marks.keys() & self._marks.keys()
        # What the page says of itself outranks a guess at which process serves it.
        compared = compared - {"process"} or compared
        changed = {name for name in compared if marks[name] != self._marks[name]}
        self._since_fall += 1
        if changed and self._is_newer(page, changed):
            kept = may_keep and not fallen and sum(map(len, last.values())) <= len(page.series)
            self._restart(last if kept else {})
        elif fallen or changed:
            self._note_fall(fallen, identified=bool(compared), page=page)
        if self._waiting:
            self._waiting -= 1
            return None
        self.erratic = False
        baseline, self._withheld_from = self._withheld_from, None
        return self._last if baseline is None else baseline

    def _is_newer(self, page: Page, changed: set[str]) -> bool:
        """Tell a restart from an answer by a sibling process that shares the port."""
        if changed != {"started"}:
            return True
        before, after = float(self._marks["started"]), page.started or 0
        return after > before and (
            after > self._scraped_at - 5 or after > before + _STARTUP_SECONDS
        )

    def _restart(self, baseline: Values) -> None:
        self._last, self._withheld_from, self._choices = baseline, None, {}
        self._since_fall, self._waiting = SUSPICION, 0

    def _note_fall(self, fallen: set[str], *, identified: bool, page: Page) -> None:
        again = self._since_fall < SUSPICION and (identified or not self.interrupted)
        self._since_fall = 0
        if not (again or identified):
            self._last = {k: v for k, v in (self._last or {}).items() if k not in fallen}
            self._withheld_from, self._waiting = None, 0
            if self.interrupted:  # it may have been upgraded, and have other names now
                self._choices = {}
            return
        # The same process, so nothing shows that the counts began at zero. After one fall they
        # are counted on from this page, once a second fall has failed to come.
        self.erratic = again
        self._waiting = SUSPICION if again else WAIT
        self._withheld_from = None if again else _merge(self._last or {}, page)

    def _work(self, page: Page, baseline: Values) -> dict[str, Work]:
        grouped: dict[tuple[str, Figure], list[MetricSeries]] = defaultdict(list)
        for series in page.series:
            grouped[series.model, series.figure].append(series)
        work = {model: Work() for model in page.models}
        for (model, figure), found in grouped.items():
            # Two names for one figure may count at different moments, so the first choice stands.
            choice = self._choices.setdefault(f"{figure} {model}", min(s.choice for s in found))
            rises: dict[float, int] = defaultdict(int)
            for s in found:
                if s.choice == choice:
                    before = baseline.get(s.source, {}).get(s.key, 0)
                    rises[s.bound] += round(s.value) - round(before)
            if figure not in HISTOGRAMS:
                if rises:
                    work[model].counts[figure] = rises[0]
            elif histogram := _histogram(rises):
                work[model].histograms[figure] = histogram
        for model, done in work.items():
            totals = {f: grouped[model, f][0].value for f in _TIMED if f in done.counts}
            if len(totals) > 1 and all(done.counts[f] > _ROUNDING * totals[f] for f in totals):
                done.histograms["tpot"] = _mean_time(done.counts)
        return work


def _mean_time(counts: Mapping[Figure, int]) -> Histogram:
    """Return an interval's tokens, all in the bucket of their mean time."""
    bucket = bisect_left(_TOKEN_BOUNDS, counts["output_ms"] / counts["output"] / 1000)
    buckets = range(len(_TOKEN_BOUNDS) + 1)
    return Histogram(_TOKEN_BOUNDS, tuple(counts["output"] * (n == bucket) for n in buckets))


def _merge(earlier: Values, page: Page) -> Values:
    """Keep the series that a page lacks, since one that came back would count from zero."""
    values: Values = {}
    for series in page.series:
        if series.source not in values:
            known = earlier.get(series.source, {})
            values[series.source] = dict(known) if len(known) <= MAX_SERIES else {}
        values[series.source][series.key] = series.value
    absent = [(source, kept) for source, kept in earlier.items() if source not in values]
    return values | dict(absent[:_MOST_SOURCES])


def _histogram(cumulative: Mapping[float, int]) -> Histogram | None:
    bounds = sorted(bound for bound in cumulative if bound != math.inf)
    if not bounds or not cumulative.get(math.inf):
        return None
    # Leaving out bounds of a cumulative histogram merges their buckets, and loses no count.
    bounds = bounds[:: -math.ceil(len(bounds) / MAX_HISTOGRAM_BOUNDS)][::-1]
    totals = [0, *(cumulative[bound] for bound in bounds), cumulative[math.inf]]
    counts = tuple(upper - lower for lower, upper in pairwise(totals))
    return Histogram(tuple(bounds), counts) if 0 <= min(counts) <= max(counts) <= _MOST else None

"""Where the marks of a chart go.

Positions are percentages of the plot, so that a chart fills any width while its text keeps its
size. Each function returns plain data, which the templates draw as SVG.
"""

import math
import statistics
from collections.abc import Sequence
from datetime import datetime, time, tzinfo
from typing import NamedTuple

from fleet_collector.analysis.slices import Bar, Timeline
from fleet_core.text import count, money

KINDS = ("busy", "idle", "unobserved")

_MAX_LABELS = 8
_WIDEST_BAR = 8.0
# February and a day of 23 hours are whole.
_NEARLY_WHOLE = 0.9


class Tick(NamedTuple):
    """A labelled position on an axis."""

    at: float
    label: str


class Axis(NamedTuple):
    """A scale of money whose ends are round."""

    low: float
    high: float
    ticks: list[Tick]

    def at(self, amount: float) -> float:
        """Return an amount's position."""
        return 100 * (amount - self.low) / (self.high - self.low)


class Segment(NamedTuple):
    """One kind of spend in a stack."""

    kind: str
    start: float
    size: float


class Stack(NamedTuple):
    """One bar of the timeline."""

    left: float
    width: float
    segments: list[Segment]
    caption: str
    partial: bool  # cut short by the range, so not to be compared


class SpendChart(NamedTuple):
    """Spend over time."""

    step: str
    stacks: list[Stack]
    money: Axis
    times: list[Tick]


def money_axis(low: float, high: float, currency: str) -> Axis:
    """Return an axis that covers zero and a range, in about four steps."""
    low, high = min(low, 0.0), max(high, 0.0)
    rough = (high - low) / 4 or 0.25
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * n for n in (1, 2, 2.5, 5, 10) if power * n >= rough)
    first = math.floor(low / step)
    last = max(math.ceil(high / step), first + 1)
    ticks = [
        Tick(100 * (n - first) / (last - first), _short(n * step, step, currency))
        for n in range(first, last + 1)
    ]
    return Axis(first * step, last * step, ticks)


def _short(amount: float, step: float, currency: str) -> str:
    text = money(amount, currency)
    if step >= 5000:
        return text.rstrip("0123456789,.") + (count(abs(amount)) if abs(amount) != 5000 else "5k")
    return text.removesuffix(".00") if step % 1 == 0 else text


def segments(amounts: Sequence[float | None], whole: float) -> list[Segment]:
    """Return busy, idle and unobserved spend end to end, where `whole` fills the plot."""
    found, start = [], 0.0
    for kind, amount in zip(KINDS, amounts, strict=True):
        if amount and amount > 0 and whole > 0:
            found.append(Segment(kind, start, 100 * amount / whole))
            start += found[-1].size
    return found


def spend_chart(timeline: Timeline, zone: tzinfo, currency: str, now: float) -> SpendChart | None:
    """Return the timeline as stacked bars, or None if nothing was spent."""
    bars = timeline.bars
    if not (tallest := max((sum(bar[2:]) for bar in bars), default=0)):
        return None
    axis = money_axis(0, tallest, currency)
    usual = statistics.median_high(min(bar.until, now) - bar.since for bar in bars)
    slot = 100 / len(bars)
    width = min(0.8 * slot, _WIDEST_BAR)
    stacks = [
        Stack(
            left=(n + 0.5) * slot - width / 2,
            width=width,
            segments=segments(bar[2:], axis.high),
            caption=_caption(bar, zone, currency),
            partial=min(bar.until, now) - bar.since < _NEARLY_WHOLE * usual,
        )
        for n, bar in enumerate(bars)
    ]
    starts = [datetime.fromtimestamp(bar.since, zone) for bar in bars]
    times = [Tick((n + 0.5) * slot, label) for n, label in _time_labels(starts, timeline.step)]
    return SpendChart(timeline.step, stacks, axis, times)


def _time_labels(starts: list[datetime], step: str) -> list[tuple[int, str]]:
    days = [(n, f"{start.day} {start:%b}") for n, start in enumerate(starts)]
    midnights = [day for day, start in zip(days, starts, strict=True) if start.time() == time()]
    if step == "month":
        labels = [(n, f"{start:%b %Y}") for n, start in enumerate(starts)]
    elif step == "day":
        labels = days
    elif len(midnights) > 2:
        labels = midnights
    else:
        labels = [(n, f"{start:%a %H:%M}") for n, start in enumerate(starts)]
    return labels[:: math.ceil(len(labels) / _MAX_LABELS)]


def _caption(bar: Bar, zone: tzinfo, currency: str) -> str:
    since, until = (f"{datetime.fromtimestamp(t, zone):%Y-%m-%d %H:%M}" for t in bar[:2])
    parts = (f"{money(x, currency)} {kind}" for kind, x in zip(KINDS, bar[2:], strict=True))
    return f"{since} to {until}: {money(sum(bar[2:]), currency)} = {' + '.join(parts)}"

"""The one-page decision memo for a workload."""

from collections.abc import Iterable
from typing import NamedTuple

from fleet_collector.views.charts import Tick
from fleet_collector.views.html import render
from fleet_core.text import count, latency
from fleet_cost.advice import wording
from fleet_cost.advice.results import Advice, Option, WorkloadAdvice

# With more, the memo would not fit its page. `fleetctl advise WORKLOAD` has them all.
_MAX_OPTIONS = 5


class Plot(NamedTuple):
    """A line with a band and a level to compare it with, in percentages from the top left."""

    line: str
    band: str
    level: float
    across: list[Tick]
    up: list[Tick]


class Memo(NamedTuple):
    """One page."""

    advice: WorkloadAdvice
    options: list[Option]
    curve: Plot | None
    schedule: Plot | None


def render_memo(advice: Advice) -> str:
    """Return a page for each workload's model on each chip and site."""
    memos = [Memo(each, _options(each), _curve(each), _schedule(each)) for each in advice.workloads]
    return render("memo.html", None, whole=advice, memos=memos, words=wording)


def _options(advice: WorkloadAdvice) -> list[Option]:
    """Return what is proposed and the nearest other chip, then the best of the rest."""
    first = {option.label for option in (*advice.proposed, advice.contender) if option}
    kept = sorted(advice.options, key=lambda option: option.label not in first)[:_MAX_OPTIONS]
    return [option for option in advice.options if option in kept]


def _path(points: Iterable[tuple[float, float]], right: float, top: float) -> str:
    return " ".join(f"{100 * x / right:.2f},{100 - 100 * min(y / top, 1):.2f}" for x, y in points)


def _curve(advice: WorkloadAdvice) -> Plot | None:
    points, target = [p for p in advice.curve if p.tpot_seconds], advice.tpot_target_seconds
    if not (points and target):
        return None
    middle = [(p.load, p.tpot_seconds or 0) for p in points]
    edge = [(p.load, p.tpot_seconds_low or 0) for p in points]
    edge += [(p.load, p.tpot_seconds_high or 0) for p in reversed(points)]
    right, top = points[-1].load, 1.2 * max(target, *(seconds for _, seconds in middle))
    return Plot(
        _path(middle, right, top),
        _path(edge, right, top),
        100 - 100 * target / top,
        [Tick(100 * part, count(part * right)) for part in (0, 0.5, 1)],
        [Tick(100, "0"), Tick(100 - 100 * target / top, latency(target))],
    )


def _schedule(advice: WorkloadAdvice) -> Plot | None:
    if not (advice.advised and (sizes := advice.advised.schedule)):
        return None
    right, top = len(sizes), 1.1 * max(advice.devices, *sizes)
    steps = [(hour + edge, size) for hour, size in enumerate(sizes) for edge in (0, 1)]
    days = wording.schedule_by_day(advice.advised)
    return Plot(
        _path(steps, right, top),
        _path([(0, 0), *steps, (right, 0)], right, top),
        100 - 100 * advice.devices / top,
        [Tick(100 * (n + 0.5) / len(days), day) for n, day in enumerate(days)],
        [Tick(100 - 100 * n / top, count(n)) for n in sorted({0, min(sizes), advice.devices})],
    )

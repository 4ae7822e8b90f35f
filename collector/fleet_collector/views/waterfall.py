"""An explanation as people read it: its title, its waterfalls and its table of groups."""

from collections.abc import Callable
from datetime import datetime, time, timedelta
from itertools import accumulate, pairwise
from typing import NamedTuple

from fleet_collector.analysis.explanation import Explanation
from fleet_cost.changes import wording
from fleet_cost.changes.wording import Printed

# The totals' bars are cut short where the causes would otherwise be too small to see.
_LEAST_SWING = 0.25
_TONES = ("down", "up")


class WaterfallStep(NamedTuple):
    """One bar. Its ends are fractions of the plot's width."""

    label: str
    figure: str
    tone: str  # 'level', 'up' or 'down'
    left: float
    right: float


class Waterfall(NamedTuple):
    """A change in sentences and in bars, whose printed figures add up."""

    title: str
    headline: str
    sentences: list[str]
    steps: list[WaterfallStep]
    cut: bool  # the scale does not start at zero


def title(explanation: Explanation) -> str:
    """Return the two periods, the zone and the filters."""
    earlier, later = _names(explanation)
    kept = explanation.filters.items()
    filters = "".join(f", {name} = {' or '.join(values)}" for name, values in kept)
    return f"{later} against {earlier} ({explanation.tz}){filters}"


def waterfalls(explanation: Explanation) -> list[Waterfall]:
    """Return that of spend, and that of the cost per token if both periods served any."""
    currency, tokens = explanation.currency, explanation.token_cost
    names = _names(explanation)
    ends = names if max(map(len, names)) <= 22 else ("Earlier period", "This period")
    parts = [("Spend", explanation, wording.spend_sentences)]
    found = [("Cost per million output tokens", tokens, wording.token_sentences)] if tokens else []
    return [
        Waterfall(
            name,
            Printed(change, currency).headline(name),
            sentences(change, currency),
            *_steps(Printed(change, currency), ends),
        )
        for name, change, sentences in (*parts, *found)
    ]


def group_table(explanation: Explanation, limit: int) -> tuple[list[str], list[list[str]], int]:
    """Return the headers, the rows that changed most and how many more there are. 0 is all."""
    figure, rows = Printed(explanation, explanation.currency).figure, []
    for row in explanation.rows[: limit or None] if len(explanation.rows) > 1 else ():
        main = max(row.causes, key=lambda cause: abs(cause.amount))
        cause = f"{wording.LABELS[main.kind].lower()} {figure(main.amount, '+')}" * bool(
            main.amount
        )
        sums = figure(row.before), figure(row.after), figure(row.change, "+")
        rows.append([*row.group.values(), *sums, cause])
    headers = [*explanation.by, ">before", ">after", ">change", "largest cause"]
    return headers, rows, len(explanation.rows) - len(rows) if rows else 0


def page(explanation: Explanation, limit: int) -> str:
    """Return one HTML page that needs nothing else."""
    from fleet_collector.views.html import render  # a terminal needs no templates

    headers, rows, hidden = group_table(explanation, limit)
    parts = {"title": title(explanation), "waterfalls": waterfalls(explanation)}
    table = {"headers": headers, "rows": rows, "hidden": hidden}
    return render("explanation.html", None, explanation=explanation, **parts, **table)


def _names(explanation: Explanation) -> tuple[str, str]:
    return (
        _period(explanation.previous_since, explanation.previous_until),
        _period(explanation.since, explanation.until),
    )


def _period(since: str, until: str) -> str:
    """Return 'March 2026', '2 Mar 2026' or '2 Mar to 8 Mar 2026', or else the times."""
    start, end = datetime.fromisoformat(since), datetime.fromisoformat(until)
    if start.time() != time() or end.time() != time():
        return f"{start:%Y-%m-%d %H:%M} to {end:%Y-%m-%d %H:%M}"
    first, last = start.date(), end.date() - timedelta(1)
    if first == last.replace(day=1) and end.day == 1:
        return f"{first:%B %Y}"
    year = f" {first.year}" * (first.year != last.year)
    return f"{first.day} {first:%b}{year} to " * (first != last) + f"{last.day} {last:%b %Y}"


def _steps(change: Printed, ends: tuple[str, str]) -> tuple[list[WaterfallStep], bool]:
    causes = [(wording.LABELS[cause.kind], cause.amount) for cause in change.causes]
    return steps((ends[0], change.before), causes, (ends[1], change.after), change.figure)


def steps(
    start: tuple[str, float],
    causes: list[tuple[str, float]],
    end: tuple[str, float],
    figure: Callable[[float, str], str],
) -> tuple[list[WaterfallStep], bool]:
    """Return the bars of some named amounts, and whether the scale is cut.

    `figure` writes an amount, and is given "+" if it is to have a sign.
    """
    levels = list(accumulate([start[1], *(amount for _, amount in causes)]))
    low, high = min(levels), max(levels)
    cut = 0 < high - low < _LEAST_SWING * high
    floor = low - (high - low) / 2 if cut else min(low, 0)

    def step(label: str, text: str, tone: str, *edges: float) -> WaterfallStep:
        places = ((edge - floor) / (max(high, 0) - floor or 1) for edge in edges)
        return WaterfallStep(label, text, tone, *sorted(places))

    changes = [
        step(name, figure(amount, "+"), _TONES[amount > 0], *edges)
        for (name, amount), edges in zip(causes, pairwise(levels), strict=True)
    ]
    first, last = (
        step(name, figure(level, ""), "level", max(floor, 0), level) for name, level in (start, end)
    )
    return [first, *changes, last], cut

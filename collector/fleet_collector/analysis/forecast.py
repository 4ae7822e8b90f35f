"""Month-end spend by team, against budgets."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime, tzinfo
from typing import NamedTuple

from msgspec import Struct

from fleet_collector.analysis.request import month_start
from fleet_collector.ledger import periods
from fleet_core.text import UNASSIGNED
from fleet_core.units import DAY, HOUR

# A whole week, so that weekends weigh what they should.
_PACE_SECONDS = 7 * DAY
_LEAST_EVIDENCE_SECONDS = HOUR
_LONGEST_SILENCE_SECONDS = DAY


class Spent(NamedTuple):
    """Some of a team's spend in a range."""

    team: str
    cost: float
    unpriced_s: float


class TeamForecast(Struct):
    """One team's month."""

    team: str
    spent: float
    forecast: float | None
    budget: float | None
    over_budget: float | None  # negative while under; unknown if unpriced hours could tip it
    unpriced: bool = False  # the team has hours that are in neither amount


class Forecast(Struct):
    """The month so far, and the rest of it at the pace of the last days."""

    month: str
    pace_days: float
    complete: bool  # False if the data begins or ends inside the month, so `spent` is a part
    teams: list[TeamForecast]


def forecast(
    spend: Callable[[float, float], list[Spent]],
    budgets: Mapping[str, float],
    zone: tzinfo,
    extent: tuple[float, float],
    as_of: float,
) -> Forecast:
    """Return the forecast for the month that was running just before `as_of`.

    `extent` is the times of the first and last data. Teams' names match in any letter case.
    """
    begins, ends = (month_start(as_of - 1, zone, months_on) for months_on in (0, 1))
    pace_from = max(extent[0], periods.floor(as_of - _PACE_SECONDS, DAY))
    month, lately = spend(begins, as_of), spend(pace_from, as_of)
    spent, recent = _by_team(month), _by_team(lately)
    seen = as_of - pace_from
    # Data that has stopped, as an imported file's does, says nothing of the pace.
    current = as_of - extent[1] <= _LONGEST_SILENCE_SECONDS
    known = as_of >= ends or (current and seen >= _LEAST_EVIDENCE_SECONDS)
    limits = {_key(team): budget for team, budget in budgets.items()}
    names = {_key(team): team for team in (*budgets, *sorted({s.team for s in month + lately}))}
    unpriced = {_key(part.team) for part in month if part.unpriced_s}
    teams = []
    for key, name in names.items():
        amount = spent[key] + recent[key] / max(seen, 1) * (ends - as_of)
        expected = amount if known and (amount or key not in unpriced) else None
        budget = limits.get(key)
        over = None if expected is None or budget is None else expected - budget
        if key in unpriced and (over or 0) <= 0:
            over = None
        teams.append(
            TeamForecast(name or UNASSIGNED, spent[key], expected, budget, over, key in unpriced)
        )
    return Forecast(
        month=f"{datetime.fromtimestamp(begins, zone):%Y-%m}",
        pace_days=max(seen, 0) / DAY,
        complete=extent[0] <= begins and current,
        teams=sorted(teams, key=lambda row: (-row.spent, row.team)),
    )


def _key(team: str) -> str:
    return (team or UNASSIGNED).casefold()


def _by_team(parts: Iterable[Spent]) -> dict[str, float]:
    spend: dict[str, float] = defaultdict(float)
    for part in parts:
        spend[_key(part.team)] += part.cost
    return spend

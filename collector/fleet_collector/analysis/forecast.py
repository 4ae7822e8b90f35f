"""Month-end spend by team and label, against budgets."""

from collections.abc import Callable, Iterable, Mapping
from datetime import datetime, tzinfo
from functools import cache
from typing import Any

from msgspec import Struct

from fleet_collector.analysis.request import month_start
from fleet_collector.ledger import periods
from fleet_collector.ledger.queries import Key
from fleet_core.labels import Labels, spell_out
from fleet_core.text import UNASSIGNED
from fleet_core.units import DAY, HOUR
from fleet_cost.tables import Tables
from fleet_cost.usage import NOTHING, Amounts, merge

# A whole week, so that weekends weigh what they should.
_PACE_SECONDS = 7 * DAY
_LEAST_EVIDENCE_SECONDS = HOUR
_LONGEST_SILENCE_SECONDS = DAY


class _Standing(Struct, kw_only=True):
    spent: float
    forecast: float | None
    budget: float | None
    over_budget: float | None  # negative while under; unknown if unpriced hours could tip it
    unpriced: bool = False  # it has hours that are in neither amount


class TeamForecast(_Standing):
    """One team's month."""

    team: str

    @property
    def name(self) -> str:
        """What to call it."""
        return self.team

    @property
    def where(self) -> dict[str, str]:
        """Which spend it is."""
        return {"team": self.team}


class LabelForecast(_Standing):
    """The month of a budget for the spend that has some labels."""

    where: dict[str, str]

    @property
    def name(self) -> str:
        """What to call it."""
        return spell_out(self.where.items())


class Forecast(Struct):
    """The month so far, and the rest of it at the pace of the last days."""

    month: str
    pace_days: float
    complete: bool  # False if the data begins or ends inside the month, so `spent` is a part
    teams: list[TeamForecast]
    labels: list[LabelForecast] = []

    @property
    def rows(self) -> list[TeamForecast | LabelForecast]:
        """The teams, then the budgets by label."""
        return [*self.teams, *self.labels]

    @property
    def heading(self) -> str:
        """What the rows' names are."""
        return "team or labels" if self.labels else "team"


def forecast(
    spend: Callable[[float, float, Key], Mapping[Key, Amounts]],
    tables: Tables,
    zone: tzinfo,
    extent: tuple[float, float],
    as_of: float,
    adjusted: Callable[[float, float, Key], Mapping[Key, Amounts]],
) -> Forecast:
    """Return the forecast for the month that was running just before `as_of`.

    `extent` is the times of the first and last data. `spend` gives a range's totals by some
    dimensions, and `adjusted` its adjustments, which are spent but set no pace. Names match in
    any letter case.
    """
    begins, ends = (month_start(as_of - 1, zone, months_on) for months_on in (0, 1))
    pace_from = max(extent[0], periods.floor(as_of - _PACE_SECONDS, DAY))
    seen = as_of - pace_from
    # Data that has stopped, as an imported file's does, says nothing of the pace.
    current = as_of - extent[1] <= _LONGEST_SILENCE_SECONDS
    known = as_of >= ends or (current and seen >= _LEAST_EVIDENCE_SECONDS)
    found = cache(lambda since, by: spend(since, as_of, by))

    @cache
    def totals(since: float, by: Key) -> dict[Key, Amounts]:
        return merge((_folded(key), each) for key, each in found(since, by).items())

    posted = cache(lambda by: adjusted(begins, as_of, by))

    def standing(scope: Labels, budget: float | None) -> dict[str, Any]:
        by, key = tuple(name for name, _ in scope), _folded(value for _, value in scope)
        month, lately = (totals(since, by).get(key, NOTHING) for since in (begins, pace_from))
        spent = month.cost + sum(a.cost for own, a in posted(by).items() if _folded(own) == key)
        amount = spent + lately.cost / max(seen, 1) * (ends - as_of)
        expected = amount if known and (amount or not month.unpriced_s) else None
        over = None if expected is None or budget is None else expected - budget
        return {
            "spent": float(spent),
            "forecast": expected,
            "budget": budget,
            "over_budget": None if month.unpriced_s and (over or 0) <= 0 else over,
            "unpriced": bool(month.unpriced_s),
        }

    spenders = sorted(team for at in (begins, pace_from) for (team,) in found(at, ("team",)))
    spenders += sorted(team for (team,) in posted(("team",)))
    names = {_folded([team]): team or UNASSIGNED for team in (*tables.budgets, *spenders)}
    limits = {_folded([team]): budget for team, budget in tables.budgets.items()}
    teams = [
        TeamForecast(name, **standing((("team", name),), limits.get(key)))
        for key, name in names.items()
    ]
    return Forecast(
        month=f"{datetime.fromtimestamp(begins, zone):%Y-%m}",
        pace_days=max(seen, 0) / DAY,
        complete=extent[0] <= begins and current,
        teams=sorted(teams, key=lambda row: (-row.spent, row.team)),
        labels=[
            LabelForecast(dict(scope), **standing(scope, budget))
            for scope, budget in tables.label_budgets.items()
        ],
    )


def _folded(values: Iterable[str]) -> Key:
    return tuple((value or UNASSIGNED).casefold() for value in values)

"""A day that cost far more than the same weekday has lately."""

from collections.abc import Sequence
from datetime import UTC, datetime
from statistics import median
from typing import NamedTuple, Self

from pydantic import Field, field_validator, model_validator

from fleet_core import text
from fleet_core.settings import Duration, Percentage
from fleet_core.units import WEEK
from fleet_cost.changes.causes import Change
from fleet_cost.changes.wording import spend_sentences
from fleet_rules.alerts import Alert, Finding
from fleet_rules.rule import Computed, SlowRule
from fleet_rules.selectors import check_labels

MIN_EARLIER = 2
# A day with less of its weekday's usual data than this has lost some.
_WHOLE = 0.95


class DaySpend(NamedTuple):
    """What a UTC day cost."""

    start: int
    cost: float
    reported_s: float  # the time in which any device of the fleet reported


class DailySpend(NamedTuple):
    """Whole days, the newest first, and why the newest differs from the rule's `baseline`."""

    days: Sequence[DaySpend]
    change: Change | None = None  # None unless it `stands_out`
    markup: float = 0.0  # of the tables' prices over those of a bill that priced the baseline


class UnusualSpend(SlowRule[DailySpend]):
    """Fires when yesterday cost well over the dearest of the same weekdays before it.

    Data that an earlier day lacks can only make it cheaper, so the dearest is the safe baseline.
    """

    kind = "unusual_spend"
    dashboard = "fleet-cost"

    per: tuple[str, ...] = Field((), description="Judge each value of these labels by itself.")
    above: Percentage = Field(0.25, gt=0, description="The rise over the dearest same weekday.")
    min_amount: float = Field(100, ge=0, description="A smaller rise is left alone.")
    window: Duration = Field(
        4 * WEEK, ge=MIN_EARLIER * WEEK, le=13 * WEEK, description="How far back it looks."
    )

    @field_validator("per")
    @classmethod
    def _are_labels(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        check_labels(names, cls.selectable)
        return names

    @model_validator(mode="after")
    def _selects_by_per(self) -> Self:
        if absent := sorted({*self.match, *self.ignore} - {*self.per}):
            raise ValueError(f"to match or ignore by {absent[0]}, list it under per")
        return self

    def baseline(self, days: Sequence[DaySpend]) -> DaySpend | None:
        """Return the dearest earlier day of the newest's weekday, if enough of them are whole."""
        earlier = days[7::7][: int(self.window // WEEK)]
        usual = max((day.reported_s for day in earlier), default=0)
        whole = [day for day in earlier if day.reported_s >= _WHOLE * usual > 0]
        return max(whole, key=lambda day: day.cost) if len(whole) >= MIN_EARLIER else None

    def stands_out(self, days: Sequence[DaySpend], cost: float) -> bool:
        """Tell whether a cost is too much for the newest day, given how the week before grew."""
        if (baseline := self.baseline(days)) is None:
            return False
        pairs = ((days[age], self.baseline(days[age:])) for age in range(1, 7))
        growth = [day.cost / usual.cost for day, usual in pairs if usual and usual.cost > 0]
        expected = baseline.cost * max(1.0, median(growth or [1.0]))
        return cost - expected > max(expected * self.above, self.min_amount)

    def judge(self, subject: Computed[DailySpend], firing: Alert | None) -> bool | None:
        """A day that lost data is no recovery.

        Hours that have gained a price are no rise, nor is the return from a bill's to the tables'.
        """
        days, change, markup = subject.value
        if (baseline := self.baseline(days)) is None:
            return None
        if change:
            rates = sum(map(change.amount, ("price", "mix", "unused_commitment")))
            nominal = change.amount("unpriced") + min(max(rates, 0), baseline.cost * markup)
            if self.stands_out(days, days[0].cost - nominal):
                return True
        return None if days[0].reported_s < _WHOLE * baseline.reported_s else False

    def describe(self, subject: Computed[DailySpend], currency: str) -> Finding:
        """Give both days, and the causes of the difference."""
        days, change, _ = subject.value
        baseline = self.baseline(days)
        assert baseline is not None
        assert change is not None
        day, earlier = (datetime.fromtimestamp(each.start, UTC) for each in (days[0], baseline))
        names = (f"{key} {subject.labels.get(key, text.UNASSIGNED)}" for key in self.per)
        name = ", ".join(names) or "fleet"
        rise = days[0].cost - baseline.cost
        opening = (
            f"{name if self.per else 'The fleet'} spent {text.money(days[0].cost, currency)} on "
            f"{day:%A %Y-%m-%d}, {text.money(rise, currency)} more than on the dearest recent "
            f"{day:%A}, {earlier:%Y-%m-%d}."
        )
        return Finding(
            subject=name,
            summary=" ".join([opening, *spend_sentences(change, currency)]),
            details={
                "day": f"{day:%Y-%m-%d}",
                "baseline_day": f"{earlier:%Y-%m-%d}",
                "cost": days[0].cost,
                "baseline_cost": baseline.cost,
                **{f"{cause.kind}_change": cause.amount for cause in change.causes if cause.amount},
            },
        )

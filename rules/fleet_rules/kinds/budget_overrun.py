"""A team or a label that is on course to spend more than its monthly budget."""

from typing import NamedTuple

from pydantic import Field

from fleet_core import text
from fleet_core.settings import Duration, Percentage
from fleet_rules.alerts import Alert, Finding
from fleet_rules.rule import Computed, SlowRule


class Outlook(NamedTuple):
    """A budget's calendar month. `forecast` is None while there is too little to go by."""

    budget: float
    spent: float
    forecast: float | None
    name: str = ""  # default: the team


class BudgetOverrun(SlowRule[Outlook]):
    """Fires when a team's month-end forecast, or its spend so far, is over its budget."""

    kind = "budget_overrun"
    dashboard = "fleet-cost"

    above: Percentage = Field(1.0, gt=0, description="The part of the budget that is too much.")
    hysteresis: Percentage = Field(0.02, description="It resolves this far under `above`.")
    window: Duration = Field(
        86400, gt=0, le=7 * 86400, description="The least data to forecast from."
    )

    def judge(self, subject: Computed[Outlook], firing: Alert | None) -> bool | None:
        """Spend that is already over needs no forecast."""
        outlook = subject.value
        limit = outlook.budget * (self.above - (self.hysteresis if firing else 0))
        if outlook.spent > limit:
            return True
        return None if outlook.forecast is None else outlook.forecast > limit

    def describe(self, subject: Computed[Outlook], currency: str) -> Finding:
        """Give the spend, the forecast and the budget."""
        budget, spent, forecast, name = subject.value
        name = name or subject.labels["team"]
        course = (
            "" if forecast is None else f" and is on course for {text.money(forecast, currency)}"
        )
        return Finding(
            subject=name,
            summary=f"{name} has spent {text.money(spent, currency)} this month{course}, "
            f"against a budget of {text.money(budget, currency)}.",
            money_per_month=max(0.0, (forecast or spent) - budget),
            details={"budget": budget, "spent": spent, "forecast": forecast},
        )

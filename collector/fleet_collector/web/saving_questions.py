"""The questions about savings."""

from fleet_collector.app.savings import Savings, change_saving, list_savings
from fleet_collector.settings import CollectorSettings
from fleet_collector.web.questions import API, Question
from fleet_core.errors import InputError
from fleet_core.units import parse_duration, parse_time
from fleet_cost.savings import Saving, SavingState, StateChange


class AskSavings(Question[Savings]):
    """What could be saved, and what has been."""

    path = API + "savings"
    returns = Savings
    team_limit = "applied"
    lengthy = True

    def answer(self, settings: CollectorSettings, now: float) -> Savings:
        """Return the savings."""
        return list_savings(settings, now)


class ChangeSaving(Question[Saving], kw_only=True):
    """A new state for a saving, which `name` gives by its id or its subject."""

    path = API + "savings"
    method = "POST"
    returns = Saving
    team_limit = "applied"
    lengthy = True

    name: str
    state: SavingState
    reason: str = ""
    until: str | None = None  # when a dismissed one returns
    on: str | None = None  # when it was done
    workload: str = ""  # that took over its traffic
    author: str = ""

    def answer(self, settings: CollectorSettings, now: float) -> Saving:
        """Store the change, and return the saving."""
        at = None
        if self.until and self.state == "dismissed":
            try:
                at = now + parse_duration(self.until)
            except InputError:
                at = parse_time(self.until, now=now, option="--until")
        elif self.on and self.state == "done":
            at = parse_time(self.on, now=now, option="--on")
        change = StateChange(now, self.state, self.caller.author(self.author), self.reason)
        return change_saving(settings, self.name, change, at, self.workload)

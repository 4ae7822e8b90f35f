"""What a collector is asked by another, or by a command, for a report on many sites."""

from msgspec import field

from fleet_collector.settings import CollectorSettings
from fleet_collector.sites import answers
from fleet_collector.sites.messages import (
    OUTLINE_PATH,
    SUMS_PATH,
    Omission,
    Outline,
    Readings,
    Reads,
    Time,
)
from fleet_collector.web.questions import Names, Question
from fleet_core.errors import InputError
from fleet_core.labels import dimension_key


class AskOutline(Question[Outline], kw_only=True):
    """What this collector's own ledger holds. Times are Unix seconds."""

    path = OUTLINE_PATH
    returns = Outline
    team_limit = "applied"
    slow = True

    since: Time
    until: Time
    earliest: Time = 0
    teams: Names = ()

    def answer(self, settings: CollectorSettings, now: float) -> Outline:
        """Return the outline."""
        span = {"earliest": self.earliest, "since": self.since, "until": self.until}
        return answers.outline(settings, now, **span, teams=self.teams)


class AskSums(Question[Readings], kw_only=True):
    """Amounts of this collector's own ledger that add up with other collectors'."""

    path = SUMS_PATH
    method = "POST"  # the ranges of a year by day do not fit in a URL
    reads_only = True
    returns = Readings
    team_limit = "applied"
    slow = True

    reads: list[Reads]
    where: dict[str, list[str]] = field(default_factory=dict)
    unfiltered: bool = False
    teams: Names = ()
    without: tuple[Omission, ...] = ()

    def answer(self, settings: CollectorSettings, now: float) -> Readings:
        """Return the readings."""
        for name in {*self.where, *(name for each in self.reads for name in each.by)}:
            if dimension_key(name) != name:
                raise InputError(f"write the dimension {name!r} as {dimension_key(name)}")
        return answers.readings(
            settings,
            now,
            reads=self.reads,
            where=self.where,
            unfiltered=self.unfiltered,
            teams=self.teams,
            without=self.without,
        )

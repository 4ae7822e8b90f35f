"""The questions about alerts, silences and racks."""

from typing import Annotated

from msgspec import Meta, field

from fleet_collector.alerting import silences
from fleet_collector.alerting.queries import Alerts, alert_history, current_alerts
from fleet_collector.alerting.rack_plans import add_plans
from fleet_collector.alerting.racks import Racks, racks
from fleet_collector.alerting.rules import known_labels
from fleet_collector.analysis.sources import ends_simulated
from fleet_collector.ledger.store import Ledger
from fleet_collector.settings import CollectorSettings
from fleet_collector.web.questions import API, Question
from fleet_core.errors import InputError
from fleet_core.units import parse_duration, parse_range, parse_time
from fleet_rules.kinds.rack_power import SAFE_LOAD
from fleet_rules.muting import Silence, parse_matchers
from fleet_rules.ruleset import load_rules


class AskAlerts(Question[Alerts], kw_only=True):
    """What is firing."""

    path = API + "alerts"
    returns = Alerts
    team_limit = "applied"

    everything: bool = field(default=False, name="all")

    def answer(self, settings: CollectorSettings, now: float) -> Alerts:
        """Return the alerts, gravest first."""
        return Alerts(current_alerts(settings.state_dir, everything=self.everything))


class AskAlertHistory(Question[Alerts], kw_only=True):
    """What was firing at some time in a range."""

    path = API + "alerts/history"
    returns = Alerts
    team_limit = "applied"
    slow = True

    since: str = "7d"
    until: str | None = None

    def answer(self, settings: CollectorSettings, now: float) -> Alerts:
        """Return the alerts, newest first."""
        start, end = parse_range(self.since, self.until, now=now)
        return Alerts(alert_history(settings.state_dir, start, end))


class AskRacks(Question[Racks], kw_only=True):
    """Each rack's budget, peak and headroom."""

    path = API + "racks"
    returns = Racks
    team_limit = "applied"
    slow = True

    since: str = "7d"
    until: str | None = None
    host_watts: Annotated[float, Meta(ge=1)] | None = None
    plan: bool = False
    rack: tuple[str, ...] = ()  # to plan for
    target: Annotated[float, Meta(gt=0, le=1)] = SAFE_LOAD

    def answer(self, settings: CollectorSettings, now: float) -> Racks:
        """Return the racks, fullest first."""
        start, end = parse_range(self.since, self.until, now=now)
        found = racks(settings.state_dir, tables := settings.tables(), start, end, self.host_watts)
        if self.plan or self.rack:
            self.caller.require_fleet("a plan moves hosts between racks")
            if self.host_watts:
                raise InputError("a plan adds the rack's hungriest host; leave out --host-watts")
            with Ledger.read(settings.state_dir, lambda: now) as ledger, ledger.reading():
                add_plans(
                    found,
                    settings.state_dir,
                    ledger,
                    tables.catalogue,
                    (start, end),
                    names=self.rack,
                    target=self.target,
                    device_share=load_rules(
                        settings.rules, settings.rules_encoding
                    ).options.device_share,
                )
        with Ledger.read(settings.state_dir, lambda: now) as ledger:
            return Racks(start, end, found, ends_simulated(ledger))


class AskSilences(Question[silences.Silences]):
    """The silences that have not ended."""

    path = API + "silences"
    returns = silences.Silences
    team_limit = "applied"

    def answer(self, settings: CollectorSettings, now: float) -> silences.Silences:
        """Return them, soonest to end first."""
        return silences.Silences(silences.list_silences(settings.state_dir, now))


class AddSilence(Question[Silence], kw_only=True):
    """A new silence."""

    path = API + "silences"
    method = "POST"
    returns = Silence
    team_limit = "applied"

    match: dict[str, list[str]] = field(default_factory=dict)
    matchers: str = ""  # more of them, as the command takes them: rack=r12 host=gpu-*
    duration: str = field(default="2h", name="for")
    start: str = "now"
    author: str = ""
    comment: str = ""

    def answer(self, settings: CollectorSettings, now: float) -> Silence:
        """Store the silence and return it."""
        starts_at = parse_time(self.start, now=now, option="--start")
        if self.start != "now" and not self.start[:4].isdigit():
            raise InputError("--start takes a date or a time, such as 2026-03-01T22:00:00Z")
        return silences.add_silence(
            settings.state_dir,
            self.match | parse_matchers(self.matchers.split()),
            starts_at=starts_at,
            ends_at=starts_at + parse_duration(self.duration),
            now=now,
            author=self.caller.author(self.author),
            comment=self.comment,
            known=lambda: known_labels(settings),
        )


class ExpireSilence(Question[Silence], kw_only=True):
    """The end of a silence."""

    path = API + "silences/{id}"
    method = "DELETE"
    returns = Silence
    team_limit = "applied"

    id: str

    def answer(self, settings: CollectorSettings, now: float) -> Silence:
        """End the silence and return it."""
        return silences.expire_silence(settings.state_dir, self.id, now)

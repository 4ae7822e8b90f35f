"""A host whose agent has stopped reporting."""

from typing import ClassVar, NamedTuple

from pydantic import Field

from fleet_core import text
from fleet_core.settings import Duration
from fleet_core.units import format_duration
from fleet_rules.alerts import Alert, Finding
from fleet_rules.rule import Computed, Rule
from fleet_rules.selectors import HOST_LABELS
from fleet_rules.subjects import Departure, Host, monthly

_REASONS = {
    "lost": "the broker lost its connection",
    "stopped": "its agent was stopped",
    "timeout": "it gave no notice",
}


class Absence(NamedTuple):
    """Hosts whose samples are overdue, and how long the collector has been able to hear them."""

    hosts: list[Host]
    now: float
    listening_since: float


class AbsenceRule(Rule[Computed[Absence]]):
    """What the rules about silence share, so that they agree on when a host is silent."""

    dashboard = "fleet-pipeline"
    selectable: ClassVar[tuple[str, ...]] = HOST_LABELS

    after: Duration = Field(120, description="Silence that counts; at least three intervals.")
    grace: Duration = Field(30, description="How long an agent has to return after its last will.")
    when: tuple[Departure, ...] = Field(
        ("lost", "timeout", "stopped"),
        min_length=1,
        description="`lost` (a last will), `timeout` (no notice) or `stopped` (on purpose).",
    )

    def is_silent(self, host: Host, absence: Absence) -> bool:
        """Time in which the collector could not have heard a host does not count against it."""
        if host.departure not in self.when:
            return False
        limit = max(self.after, 3 * host.interval)
        willed = host.departure == "lost" and host.heard >= absence.listening_since
        if willed and absence.now - host.departed >= self.grace:
            return True
        return absence.now - max(host.heard, absence.listening_since) >= limit


def unwatched(hosts: list[Host], currency: str) -> tuple[float | None, str]:
    """Return what silent hosts cost a month, and a sentence that says so."""
    rates = [host.hourly for host in hosts if host.hourly is not None]
    money = monthly(sum(rates)) if rates else None
    devices = sum(host.device_count for host in hosts)
    cost = f", at {text.money(money, currency)} a month" if rates else ""
    return money, f" Unwatched: {text.plural(devices, 'device')}{cost}." if devices else ""


class AgentSilent(AbsenceRule):
    """Fires for a host that has not been heard for `after`, or soon after its last will."""

    kind = "agent_silent"
    scope: ClassVar[str] = "absent/host"

    def judge(self, subject: Computed[Absence], firing: Alert | None) -> bool | None:
        """Only a sample resolves it, by taking the host off the list of the absent."""
        return self.is_silent(subject.value.hosts[0], subject.value) or None

    def describe(self, subject: Computed[Absence], currency: str) -> Finding:
        """Say for how long, and whether the agent gave notice."""
        (host,) = subject.value.hosts
        money, stake = unwatched([host], currency)
        reason = _REASONS[host.departure]
        silence = format_duration(subject.value.now - host.heard)
        return Finding(
            subject=host.key,
            summary=f"{host.key} has sent nothing for {silence}: {reason}.{stake}",
            money_per_month=money,
            details={"departure": host.departure, "last_heard": host.heard},
        )

"""A rack, a site or the whole fleet that has gone silent together."""

from typing import Literal

from pydantic import Field

from fleet_core import text
from fleet_core.settings import Duration
from fleet_rules.alerts import Alert, Finding, Severity
from fleet_rules.kinds.agent_silent import Absence, AbsenceRule, unwatched
from fleet_rules.rule import Computed

_SUSPECTS = {
    "rack": "its power and its switch",
    "site": "its network and its broker",
    "fleet": "the broker's listener, certificate and ACL, and the network",
}


class HostsDark(AbsenceRule):
    """Fires when every host of a rack, site or fleet is silent, and holds back their own alerts."""

    kind = "hosts_dark"
    selectable = ("site", "rack")

    per: Literal["rack", "site", "fleet"] = Field("rack", description="What goes dark as a whole.")
    severity: Severity = Field("critical", description="`info`, `warning` or `critical`.")
    keep_firing_for: Duration = Field(300, description="Time for the other hosts to come back.")
    group_by: tuple[str, ...] = Field(("site",), description="Labels that make one message.")

    @property
    def scope(self) -> str:
        """Which subjects this rule is shown."""
        return f"absent/{self.per}"

    def judge(self, subject: Computed[Absence], firing: Alert | None) -> bool | None:
        """Fire as soon as one of the last hosts to be heard would, so that none pages by itself."""
        hosts = [host for host in subject.value.hosts if not host.drained]
        if not hosts:
            return None
        newest = max(host.heard for host in hosts)
        latest = (host for host in hosts if host.heard >= newest - host.patience)
        return any(self.is_silent(host, subject.value) for host in latest) or None

    def describe(self, subject: Computed[Absence], currency: str) -> Finding:
        """Count the hosts, and name what they have in common."""
        hosts = subject.value.hosts
        name = subject.labels.get(self.per, "fleet")
        place = "The fleet" if self.per == "fleet" else f"{self.per.capitalize()} {name}"
        suspects = _SUSPECTS[self.per]
        if self.per != "rack" and "rack" in subject.labels:
            suspects = f"the power and switch of rack {subject.labels['rack']}, then {suspects}"
        money, stake = unwatched(hosts, currency)
        return Finding(
            subject=name,
            summary=f"{place} is dark: all {text.plural(len(hosts), 'host')} are silent. "
            f"Check {suspects}.{stake}",
            money_per_month=money,
            details={"per": self.per, "hosts": len(hosts)},
        )

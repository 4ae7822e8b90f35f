"""A certificate that will soon be refused."""

from typing import ClassVar, NamedTuple

from pydantic import Field

from fleet_core.settings import Duration
from fleet_core.tls import WARNING_SECONDS, ending
from fleet_rules.alerts import Alert, Finding
from fleet_rules.rule import Computed, Rule
from fleet_rules.selectors import HOST_LABELS


class Validity(NamedTuple):
    """When a certificate ends, and the present."""

    name: str  # of its host, or what it is to the collector
    ends: float
    now: float


class CertificateEnding(Rule[Computed[Validity]]):
    """Fires for each host's certificate, and each that the collector uses, near its end."""

    kind = "certificate_ending"
    scope: ClassVar[str] = "certificate"
    dashboard = "fleet-pipeline"
    selectable = HOST_LABELS

    within: Duration = Field(WARNING_SECONDS, gt=0, description="How long before the end it fires.")
    keep_firing_for: Duration = Field(300, description="Outlasts a restart of the collector.")
    group_by: tuple[str, ...] = Field((), description="Labels that make one message.")

    def judge(self, subject: Computed[Validity], firing: Alert | None) -> bool | None:
        """A host that has been shut out keeps the date that it last gave."""
        return subject.value.ends - subject.value.now < self.within

    def describe(self, subject: Computed[Validity], currency: str) -> Finding:
        """Give the date."""
        name, ends, now = subject.value
        return Finding(
            subject=name,
            summary=f"The certificate of {name} {ending(ends, now)}. "
            "Connections that rest on it are refused from then on, so renew it.",
            details={"ends_at": ends},
        )

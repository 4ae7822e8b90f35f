"""A host that hosts.csv lists, and that no source has ever reported."""

from pydantic import Field

from fleet_core.settings import Duration
from fleet_rules.alerts import Alert, Finding
from fleet_rules.rule import Computed, SlowRule


class NeverReported(SlowRule[None]):
    """Fires for each such host. `agent_silent` cannot, since it knows only hosts it has heard."""

    kind = "never_reported"
    dashboard = "fleet-pipeline"
    selectable = ("site", "rack", "host", "team")

    window: Duration = Field(3600, gt=0, description="How long a host has after its row's `from`.")
    every: Duration = Field(600, ge=1, description="The longest time between two runs.")

    def judge(self, subject: Computed[None], firing: Alert | None) -> bool | None:
        """Only such hosts are shown to it."""
        return True

    def describe(self, subject: Computed[None], currency: str) -> Finding:
        """Name the host, and give the fix."""
        return Finding(
            subject=subject.key,
            summary=f"{subject.key} is in hosts.csv but has never reported, so nothing is known "
            "of its use. Start its agent, or correct its row.",
        )

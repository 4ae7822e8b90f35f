"""An alert that always fires, for a dead man's switch."""

from typing import ClassVar

from pydantic import Field

from fleet_rules.alerts import Alert, Delivery, Finding, Severity
from fleet_rules.rule import Computed, Rule


class Heartbeat(Rule[Computed[None]]):
    """Fires for as long as the collector evaluates rules."""

    kind = "heartbeat"
    scope: ClassVar[str] = "always"
    dashboard = "fleet-pipeline"
    selectable = ()

    severity: Severity = Field("info", description="`info`, `warning` or `critical`.")
    delivery: Delivery = Field("heartbeat", description="`page`, `digest` or `heartbeat`.")

    def judge(self, subject: Computed[None], firing: Alert | None) -> bool | None:
        """Being asked is the proof."""
        return True

    def describe(self, subject: Computed[None], currency: str) -> Finding:
        """Say that nothing is wrong."""
        return Finding(
            subject="collector",
            summary="The collector is evaluating rules. This always fires; page when it stops.",
        )

"""Accelerators that have no price, so that every total leaves them out."""

from typing import ClassVar

from pydantic import Field

from fleet_core import text
from fleet_rules.alerts import Alert, Delivery, Finding
from fleet_rules.rule import Computed, Rule
from fleet_rules.subjects import Part


class UnpricedDevices(Rule[Computed[list[Part]]]):
    """Fires for each accelerator type that neither the user's tables nor the catalogue prices."""

    kind = "unpriced_devices"
    scope: ClassVar[str] = "unpriced"
    dashboard = "fleet-cost"
    selectable = ("accelerator",)

    delivery: Delivery = Field("digest", description="`page`, `digest` or `heartbeat`.")

    def judge(self, subject: Computed[list[Part]], firing: Alert | None) -> bool | None:
        """Only unpriced types are shown to it."""
        return True

    def describe(self, subject: Computed[list[Part]], currency: str) -> Finding:
        """Count the devices, and give the fix."""
        devices = sum(part.size for part in subject.value)
        hosts = len({part.host for part in subject.value})
        return Finding(
            subject=subject.key,
            summary=f"{subject.key} has no price, so costs leave out "
            f"{text.plural(devices, 'device')} on {text.plural(hosts, 'host')}. "
            "Add a row for it to prices.csv.",
            details={"devices": devices, "hosts": hosts},
        )

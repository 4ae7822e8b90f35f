"""A device that fell off the bus, or whose driver no longer answers."""

from typing import Literal

from pydantic import Field

from fleet_core import text
from fleet_core.messages import Device
from fleet_rules.alerts import Alert, Finding, Severity
from fleet_rules.rule import HostRule
from fleet_rules.subjects import Host, monthly

Status = Literal["lost", "stalled", "error", "missing"]


def _devices(host: Host) -> tuple[Device, ...]:
    """A host that is seen through Prometheus has no statuses, so its devices only go missing."""
    return host.sample.devices if host.sample else ()


class DeviceLost(HostRule):
    """Fires for a host with a device that is lost, stalled, or no longer listed."""

    kind = "device_lost"

    severity: Severity = Field("critical", description="`info`, `warning` or `critical`.")
    when: tuple[Status, ...] = Field(
        ("lost", "stalled", "missing"),
        min_length=1,
        description="Device statuses; `missing` is fewer devices than the host has had.",
    )

    def _missing(self, host: Host) -> int:
        return host.most_devices - host.device_count if "missing" in self.when else 0

    def judge(self, subject: Host, firing: Alert | None) -> bool | None:
        """A device that the agent cannot read, or was told to leave alone, has not recovered."""
        statuses = {device.status for device in _devices(subject)}
        if not statuses.isdisjoint(self.when) or self._missing(subject):
            return True
        return None if firing and statuses - {"ok", "unmeasured"} else False

    def describe(self, subject: Host, currency: str) -> Finding:
        """Name the devices, and what they cost."""
        bad = [device for device in _devices(subject) if device.status in self.when]
        faults = [f"device {d.index} ({d.id}) is {d.status}" for d in bad[:4]]
        if len(bad) > len(faults):
            faults.append(f"so are {len(bad) - len(faults)} more")
        if missing := self._missing(subject):
            faults.append(f"{missing} of {subject.most_devices} devices are no longer listed")
        rates = [part.hourly for part in subject.parts.values() if part.hourly is not None]
        count = len(bad) + missing
        money = monthly(min(rates) * count) if rates else None
        stake = f" That is {text.money(money, currency)} a month out of service." if rates else ""
        return Finding(
            subject=subject.key,
            summary=f"On {subject.key}, {'; '.join(faults)}.{stake}",
            money_per_month=money,
            details={"devices": count},
        )

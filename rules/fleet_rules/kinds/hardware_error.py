"""Serious Xids, uncorrectable ECC errors and failed row remapping."""

from pydantic import Field

from fleet_core import text
from fleet_core.messages import Sample
from fleet_core.settings import Duration
from fleet_rules.alerts import Alert, Finding, Severity
from fleet_rules.rule import HostRule
from fleet_rules.subjects import Host, monthly

# Those that point at the hardware or need a reset. Most others are an application's own fault.
_SERIOUS = {
    48: "double-bit ECC error",
    64: "row remapping failed",
    74: "NVLink error",
    79: "fell off the bus",
    95: "uncontained memory error",
    119: "GSP timed out",
    120: "GSP error",
    140: "unrecovered ECC error",
}


class HardwareError(HostRule):
    """Fires on the sample that carries an error, and resolves once none has come for a while."""

    kind = "hardware_error"

    severity: Severity = Field("critical", description="`info`, `warning` or `critical`.")
    for_: Duration = Field(0, alias="for", le=0, description="Always zero: an error is an event.")
    keep_firing_for: Duration = Field(3600, description="Time without errors before it resolves.")
    xids: frozenset[int] = Field(frozenset(_SERIOUS), description="The Xid codes that count.")

    def _errors(self, sample: Sample) -> list[str]:
        errors = []
        for event in sample.events:
            if event.kind == "xid" and event.code is not None and event.code in self.xids:
                meaning = f" ({_SERIOUS[event.code]})" if event.code in _SERIOUS else ""
                errors.append(f"Xid {event.code}{meaning} on {event.device or 'a device'}")
        for device in sample.devices:
            if device.ecc_uncorrected:
                count = text.plural(device.ecc_uncorrected, "uncorrectable ECC error")
                errors.append(f"{count} on {device.id}")
            if device.remap_failed:
                errors.append(f"failed row remapping on {device.id}")
        return errors

    def judge(self, subject: Host, firing: Alert | None) -> bool | None:
        """Look at this sample alone; `keep_firing_for` is the memory."""
        return bool(subject.sample and self._errors(subject.sample))

    def describe(self, subject: Host, currency: str) -> Finding:
        """List the errors, and what draining the host would cost."""
        assert subject.sample is not None
        errors = "; ".join(list(dict.fromkeys(self._errors(subject.sample)))[:4])
        money = monthly(subject.hourly)
        stake = "" if money is None else f" The host costs {text.money(money, currency)} a month."
        return Finding(
            subject=subject.key,
            summary=f"{subject.key} reported {errors}.{stake}",
            money_per_month=money,
            details={"errors": errors},
        )

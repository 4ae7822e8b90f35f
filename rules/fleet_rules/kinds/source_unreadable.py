"""An agent that reports, but cannot read one of its sources."""

from typing import get_args

from pydantic import Field

from fleet_core import text
from fleet_core.problems import Loss, losses
from fleet_core.settings import Duration
from fleet_rules.alerts import Alert, Finding
from fleet_rules.rule import HostRule
from fleet_rules.subjects import Host, monthly

_MAX_NAMED = 3


class SourceUnreadable(HostRule):
    """Fires for a host whose driver, exporter, engine, meter or scheduler cannot be read."""

    kind = "source_unreadable"

    for_: Duration = Field(120, alias="for", description="How long it must hold before it fires.")
    loses: tuple[Loss, ...] = Field(
        get_args(Loss), min_length=1, description="What must be unknown because of it."
    )

    @property
    def topic(self) -> str:
        """An alert about devices does not cover one about engines."""
        return f"{self.kind} {sorted(self.loses)}"

    def _problems(self, host: Host) -> dict[str, str]:
        if (sample := host.sample) is None or not (found := losses(sample)):
            return {}
        # A lost device is also its source's problem, and has the device_lost rule.
        told = any(device.status in ("lost", "stalled") for device in sample.devices)
        return {
            source: sample.problems[source]
            for source, loss in found.items()
            if loss in self.loses and not (told and loss == "readings")
        }

    def judge(self, subject: Host, firing: Alert | None) -> bool | None:
        """A host that is seen through Prometheus goes silent instead."""
        sample = subject.sample
        return bool(sample.problems and self._problems(subject)) if sample else None

    def describe(self, subject: Host, currency: str) -> Finding:
        """Pass on the agent's own words, with the devices that no rule can see."""
        problems = self._problems(subject)
        said = [f"{source}: {problem.rstrip('.')}." for source, problem in problems.items()]
        if len(said) > _MAX_NAMED:
            said[_MAX_NAMED:] = [f"`fleetctl hosts` has {len(said) - _MAX_NAMED} more."]
        devices = subject.sample.devices if subject.sample and "devices" in self.loses else ()
        money = None
        if blind := sum(device.status == "error" for device in devices):
            money = monthly(subject.hourly and subject.hourly * blind / len(devices))
            cost = f", at {text.money(money, currency)} a month" if money else ""
            said.append(f"Unwatched: {text.plural(blind, 'device')}{cost}.")
        return Finding(
            subject=subject.key,
            summary=f"{subject.key} cannot read {' '.join(said)}",
            money_per_month=money,
            details={"sources": ", ".join(problems)},
        )

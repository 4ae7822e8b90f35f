"""Committed or owned devices that are paid for and that nothing runs on."""

from typing import NamedTuple

from pydantic import Field

from fleet_core import text
from fleet_core.settings import Percentage
from fleet_core.units import HOUR, HOURS_PER_MONTH, format_duration
from fleet_rules.alerts import Alert, Finding
from fleet_rules.rule import Computed, SlowRule


class Unused(NamedTuple):
    """The capacity of one plan, accelerator and owner, while any device reported."""

    plan: str
    devices: int
    seconds: float
    mean_devices: float
    fewest_devices: float  # in any period
    cost: float


class UnusedCapacity(SlowRule[Unused]):
    """Fires when too much of a commitment or a purchase has no device reporting against it."""

    kind = "unused_capacity"
    dashboard = "fleet-cost"
    selectable = ("site", "team", "accelerator")

    above: Percentage = Field(0.1, gt=0, lt=1, description="The unused part that is too much.")
    hysteresis: Percentage = Field(0.02, description="It resolves this far under `above`.")

    def judge(self, subject: Computed[Unused], firing: Alert | None) -> bool | None:
        """Capacity that is used in full is not shown to it."""
        unused = subject.value
        return unused.mean_devices > unused.devices * (self.above - self.hysteresis * bool(firing))

    def describe(self, subject: Computed[Unused], currency: str) -> Finding:
        """Give the devices and the money."""
        plan, count, seconds, mean, fewest, cost = subject.value
        labels = subject.labels
        name = f"{plan} {labels['accelerator']}"
        name += "".join(
            f" {word} {labels[key]}"
            for key, word in (("site", "at"), ("team", "of"))
            if key in labels
        )
        per_month = cost / seconds * HOUR * HOURS_PER_MONTH
        steady = mean - fewest < 0.05
        swing = "" if steady else f" on average, and {text.count(fewest)} at the busiest time"
        return Finding(
            subject=name,
            summary=f"Of {count:,} {name}, {text.count(mean)} went unused over "
            f"{format_duration(seconds)}{swing}. That costs {text.money(per_month, currency)} a "
            "month. Move work onto them or, if they do run, have them report.",
            money_per_month=per_month,
            details={
                "plan": plan,
                "devices": count,
                "unused_devices": mean,
                "fewest_unused_devices": fewest,
                "wasted_in_window": cost,
                "window_seconds": seconds,
            },
        )

"""Devices that are paid for and do little, with the likely cause."""

from typing import Literal, get_args

from pydantic import Field

from fleet_core import text
from fleet_core.settings import Percentage
from fleet_core.units import HOUR, HOURS_PER_MONTH, format_duration
from fleet_cost.jobs import AT_REST, MEMORY_HELD
from fleet_rules.alerts import Alert, Delivery, Finding
from fleet_rules.rule import WindowRule
from fleet_rules.subjects import TrackedWorkload
from fleet_rules.windows import Totals, WindowTotals

Cause = Literal["nothing_running", "memory_held", "low_traffic", "bursty", "kv_cache_full", "hang"]

_MIN_OBSERVED = 0.5  # of the device time; below it, utilization is unknown
_KV_CACHE_FULL = 0.9
PINNED = 0.95
_BURST = 3  # peak over mean


def _ratio(amount: float, whole: float) -> float | None:
    return amount / whole if whole > 1e-6 else None


class LowUtilization(WindowRule):
    """Fires for a workload whose mean utilization over `window` is low, or that hangs."""

    kind = "low_utilization"
    dashboard = "fleet-utilization"

    delivery: Delivery = Field("digest", description="`page`, `digest` or `heartbeat`.")
    below: Percentage = Field(0.3, gt=0, le=1, description="The mean utilization that is too low.")
    hysteresis: Percentage = Field(0.02, description="It resolves this far above `below`.")
    causes: tuple[Cause, ...] = Field(
        get_args(Cause), min_length=1, description="Fire only for these likely causes."
    )
    hang_power: Percentage = Field(
        0.3, description="A pinned device under this part of its power limit does no work."
    )
    headroom: Percentage = Field(
        0.25, description="Kept above the peak, when a report counts the devices that could go."
    )

    def judge(self, subject: TrackedWorkload, firing: Alert | None) -> bool | None:
        """Unknown utilization never fires, and a silent host resolves nothing."""
        if (span := subject.over(self.window)) is None:
            return None
        totals = span.totals
        observed = totals.busy_s + totals.idle_s
        if observed <= max(_MIN_OBSERVED * totals.device_s, 1e-6):
            return None
        utilization = totals.busy_s / observed
        low = utilization < self.below + (self.hysteresis if firing else 0)
        if (low or self._hangs(totals, utilization)) and (
            self.cause(span, utilization) in self.causes
        ):
            return True
        if firing and (subject.blind or self._may_still_hang(firing, totals, utilization)):
            return None
        return False

    def _may_still_hang(self, firing: Alert, totals: Totals, utilization: float) -> bool:
        """Power that is no longer known, or has only crept over the line, is no recovery."""
        if firing.details["cause"] != "hang" or utilization < PINNED or totals.work > 0:
            return False
        return (_ratio(totals.joules, totals.limit_joules) or 0) < self.hang_power + self.hysteresis

    def _hangs(self, totals: Totals, utilization: float) -> bool:
        if utilization < PINNED or totals.work > 0:
            return False
        if (power := _ratio(totals.joules, totals.limit_joules)) is not None:
            return power < self.hang_power
        # Without watts, as on a TPU, it takes an engine that has requests and serves none.
        return totals.work_s > 0 and totals.queue > 0

    def cause(self, span: WindowTotals, utilization: float) -> Cause:
        """Return the likely reason for a span's utilization."""
        totals = span.totals
        if self._hangs(totals, utilization):
            return "hang"
        if (_ratio(totals.kv_cache, totals.kv_cache_s) or 0) >= _KV_CACHE_FULL:
            return "kv_cache_full"
        if utilization < AT_REST and totals.work <= 0:
            held = (_ratio(totals.memory, totals.memory_s) or 0) >= MEMORY_HELD
            return "memory_held" if held else "nothing_running"
        devices = totals.device_s / totals.seconds
        bursty = span.peak >= devices * max(_BURST * utilization, 0.5)
        return "bursty" if bursty else "low_traffic"

    def describe(self, subject: TrackedWorkload, currency: str) -> Finding:
        """Give the cause and the window's money. A window cannot show what could be given up."""
        span = subject.over(self.window)
        assert span is not None
        totals = span.totals
        utilization = totals.busy_s / (totals.busy_s + totals.idle_s)
        cause = self.cause(span, utilization)
        devices = totals.device_s / totals.seconds
        wasted = totals.idle_cost + (totals.busy_cost if cause == "hang" else 0)
        per_month = wasted / totals.seconds * HOUR * HOURS_PER_MONTH if totals.priced_s else None
        sm_activity = _ratio(totals.sm_activity, totals.sm_activity_s)
        accelerator = subject.own_labels.get("accelerator", "devices")
        sentences = [
            f"{subject.name} kept {text.count(devices)} {accelerator} {text.percent(utilization)} "
            f"busy over {format_duration(self.window)}"
            + ("" if sm_activity is None else f" (SM activity {text.percent(sm_activity)})")
            + f": {explain(cause, span, devices)}.",
            "The devices are unpriced."
            if per_month is None
            else f"At this rate it wastes {text.money(per_month, currency)} a month.",
        ]
        if cause != "hang":
            sentences.append(
                "Before giving any up, see its daily and weekly peaks in fleetctl report."
            )
        return Finding(
            subject=subject.name,
            summary=" ".join(sentences),
            money_per_month=per_month,
            details={
                "cause": cause,
                "utilization": utilization,
                "sm_activity": sm_activity,
                "devices": devices,
                "peak_busy_devices": span.peak,
                "spare_devices": None,
                "wasted_in_window": wasted if totals.priced_s else None,
                "window_seconds": self.window,
            },
        )


def explain(cause: Cause, span: WindowTotals, devices: float) -> str:
    """Return a cause as a clause, with its signs."""
    totals = span.totals
    peak = text.percent(min(span.peak / devices, 1))
    load = "traffic" if totals.work_s else "the load"
    power = _ratio(totals.joules, totals.limit_joules)
    signs = ["no tokens"] if totals.work_s else []
    signs.append(
        "requests waiting" if power is None else f"{text.percent(power)} of the power limit"
    )
    memory = text.percent(_ratio(totals.memory, totals.memory_s))
    kv_cache = text.percent(_ratio(totals.kv_cache, totals.kv_cache_s))
    return {
        "nothing_running": "nothing is running" if totals.memory_s else "no work is done",
        "memory_held": f"{memory} of memory is held, but no work is done",
        "low_traffic": f"{load} is too small, peaking at {peak}",
        "bursty": f"{load} comes in bursts, peaking at {peak}",
        "kv_cache_full": f"the KV cache is {kv_cache} full while compute idles",
        "hang": f"with {' and '.join(signs)}, it is probably hung",
    }[cause]

"""A workload that answers more slowly than its target."""

from bisect import bisect_left
from typing import Literal

from pydantic import Field

from fleet_core import text
from fleet_core.settings import Duration, Percentage
from fleet_core.units import format_duration
from fleet_cost.latency import quantile
from fleet_rules.alerts import Alert, Finding
from fleet_rules.rule import WindowRule
from fleet_rules.subjects import TrackedWorkload, monthly
from fleet_rules.windows import Totals

_NAMES = {"ttft": "time to first token", "itl": "time between tokens"}


def _nobody_asks(totals: Totals) -> bool:
    return totals.work_s > 0 and not totals.work and not totals.queue


class LatencyTarget(WindowRule):
    """Fires when a quantile of a workload's latency, over all of its hosts, is above a target."""

    kind = "latency_target"
    dashboard = "fleet-serving"

    metric: Literal["ttft", "itl"] = Field("ttft", description="To first token, or between tokens.")
    quantile: Percentage = Field(0.95, gt=0, lt=1, description="Which quantile.")
    above: Duration = Field(gt=0, description="The target, such as `2s` or `80ms`.")
    window: Duration = Field(900, ge=1, le=86400, description="How far back it looks.")
    min_count: int = Field(20, ge=1, description="Fewer observations than this prove nothing.")

    @property
    def topic(self) -> str:
        """The two metrics are separate troubles."""
        return f"{self.kind}/{self.metric}"

    def _histograms(self, subject: TrackedWorkload) -> dict[tuple[float, ...], tuple[int, ...]]:
        latencies = subject.windows[self.window].latencies(subject.latencies)
        return {
            bounds: counts for (name, bounds), counts in latencies.items() if name == self.metric
        }

    def judge(self, subject: TrackedWorkload, firing: Alert | None) -> bool | None:
        """Count only the observations that are certain to be over the target."""
        if not (subject.latencies or firing) or (span := subject.over(self.window)) is None:
            return None
        total = slow = 0
        for bounds, counts in self._histograms(subject).items():
            total += sum(counts)
            slow += sum(counts[bisect_left(bounds, self.above) + 1 :])
        if total >= self.min_count:
            if slow > (1 - self.quantile) * total + 1e-6:  # 1 - 0.9 is a little under 0.1
                return True
        elif slow or not (total or _nobody_asks(span.totals)):
            return None
        return None if firing and subject.blind else False

    def describe(self, subject: TrackedWorkload, currency: str) -> Finding:
        """Give the quantile beside the target."""
        seconds = quantile(self._histograms(subject), self.quantile)
        money = monthly(subject.hourly)
        stake = "" if money is None else f" It costs {text.money(money, currency)} a month."
        return Finding(
            subject=subject.name,
            summary=f"{subject.name} misses its target: p{self.quantile * 100:g} "
            f"{_NAMES[self.metric]} was {text.latency(seconds)} over "
            f"{format_duration(self.window)}, against {text.latency(self.above)}.{stake}",
            money_per_month=money,
            details={"seconds": seconds, "target_seconds": self.above},
        )

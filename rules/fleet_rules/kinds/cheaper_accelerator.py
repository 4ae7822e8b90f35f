"""A workload would cost less on another accelerator, even at the low end and after migration."""

from msgspec.structs import replace
from pydantic import Field

from fleet_core.settings import Duration
from fleet_core.text import count, money
from fleet_core.units import HOUR
from fleet_cost.advice.results import WorkloadAdvice
from fleet_cost.advice.wording import qualified, saving_sentence
from fleet_rules.alerts import Alert, Finding, Severity
from fleet_rules.rule import Computed, SlowRule

# A firing alert stays until the saving is this far under its threshold.
_HYSTERESIS = 0.8


class CheaperAccelerator(SlowRule[WorkloadAdvice]):
    """Fires on a move that the advisor recommends. `[advisor]` sets what that takes."""

    kind = "cheaper_accelerator"
    dashboard = "fleet-savings"
    selectable = ("site", "team", "workload", "model", "accelerator")

    severity: Severity = Field("info", description="`info`, `warning` or `critical`.")
    every: Duration = Field(HOUR, ge=1, description="The longest time between two runs.")
    min_monthly_saving: float = Field(
        0, ge=0, description="What the chip alone must save at the low end of its range."
    )

    def judge(self, subject: Computed[WorkloadAdvice], firing: Alert | None) -> bool | None:
        """A workload with no price, or whose work was not counted, cannot be judged."""
        advice = subject.value
        if not advice.rejected:
            return None
        least = self.min_monthly_saving * (_HYSTERESIS if firing else 1)
        return advice.move is not None and advice.move.chip_saving_low >= least

    def describe(self, subject: Computed[WorkloadAdvice], currency: str) -> Finding:
        """The money is the chip's part alone: `low_utilization` counts what could go."""
        advice = subject.value
        move, cost = advice.move, advice.monthly_cost
        assert move is not None
        assert cost is not None
        change = f"On {move.label} it would cost {saving_sentence(move, cost, currency)}"
        if advice.caveat:  # the move's size gives up capacity, on too little history
            less = f"{money(move.chip_saving, currency)} a month less"
            change = (
                f"On {move.accelerator} the same work would cost {qualified(move, less)}. "
                "It takes a whole week to tell how many devices it needs."
            )
        elif advice.verdict == "right-size":
            change += " Right-size it first: see fleetctl advise."
        elif (advised := advice.advised) and advised.actions:
            rest = " and ".join(action.label for action in advised.actions[1:])
            after = f"{money(advised.monthly_cost, currency)} a month"
            added = replace(advised, caveats=advised.caveats[len(move.caveats) :])
            change += f" Then {rest}, for {qualified(added, after)}."
        source = {"fleet": "this fleet", "bake-off": "your bake-off"}
        return Finding(
            subject=advice.workload,
            summary=(
                f"{advice.workload} runs {advice.model or 'its model'} on "
                f"{count(advice.devices)} x {advice.accelerator}. {change} "
                f"Measured in {source.get(move.evidence_kind, 'published results')}."
            ),
            money_per_month=move.chip_saving,
            details={
                "target": move.accelerator,
                "target_devices": None if advice.caveat else move.devices,
                "monthly_cost": cost,
                "monthly_cost_after": move.monthly_cost,
                "monthly_saving": move.monthly_saving,
                "monthly_saving_low": move.monthly_saving_low,
                "monthly_saving_high": move.monthly_saving_high,
                "right_sizing_saving": move.right_sizing_saving,
                "migration_cost": move.migration.total,
                "payback_months": move.payback_months,
                "evidence": move.evidence,
                "caveats": "; ".join(move.caveats),
            },
        )

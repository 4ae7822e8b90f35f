"""What the user tells the advisor. Money is in the fleet's currency."""

from fnmatch import fnmatchcase
from typing import Annotated

from pydantic import AfterValidator, Field

from fleet_core.settings import Duration, Percentage, Section
from fleet_core.units import DAY
from fleet_cost.throughput.precision import parse_precision

PrecisionName = Annotated[str, AfterValidator(lambda text: parse_precision(text).name)]


class Migration(Section):
    """What a move costs. The defaults are judgements, not measurements: set your own."""

    engineer_week: float = Field(4000, ge=0, description="The cost of one engineer for a week.")
    same_vendor_weeks: float = Field(
        1, ge=0, description="Engineering to move to another chip of the same vendor."
    )
    other_gpu_weeks: float = Field(4, ge=0, description="To another vendor's GPU.")
    other_chip_weeks: float = Field(8, ge=0, description="To a TPU, Inferentia or Trainium.")
    api_weeks: float = Field(3, ge=0, description="To a hosted API.")
    already_ported: Percentage = Field(
        0.5, le=1, description="The part of that work saved where the fleet runs the model there."
    )
    run_both_for: Duration = Field(7 * DAY, description="How long old and new are both paid for.")
    fallback: Percentage = Field(
        0.1, le=1, description="The part of the old devices kept after a change of vendor."
    )
    fallback_for: Duration = Field(30 * DAY, description="How long that fallback is kept.")
    move_back_chance: Percentage = Field(
        0.15, le=1, description="The chance of paying for engineering and running both again."
    )


class WorkloadPolicy(Section):
    """What telemetry cannot tell about a workload."""

    name: str = Field("*", description="A workload's name, or a pattern. Later entries win.")
    model: str | None = Field(
        None, description="The catalogue's name for its model, where the served name hides it."
    )
    precision: PrecisionName | None = Field(
        None, description="Default: as reported, else from the name."
    )
    ttft: Duration = Field(
        2,
        gt=0,
        description="The p95 target for the first token. Unless set, today's, if reported.",
    )
    tpot: Duration = Field(
        0.1,
        gt=0,
        description="The p95 target for each further token. Unless set, today's, if reported.",
    )
    chips_per_replica: int | None = Field(
        None, ge=1, description="Today's replica size. Default: the fewest chips that fit."
    )
    spare_replicas: int = Field(
        1, ge=0, description="Replicas that may fail while the rest still carry the peak."
    )
    autoscaling: bool = Field(
        False,
        description="Size for each hour, as where the count varies. False rules out a schedule.",
    )
    counts_are_complete: bool = Field(
        False, description="Hosts that count no tokens are workers of hosts that do."
    )
    custom_kernels: bool = Field(False, description="Triples the work of changing vendor.")
    dynamic_shapes: bool = Field(False, description="Counts against leaving GPUs.")
    sparsity: bool = Field(False, description="Counts against leaving GPUs.")
    frequent_model_changes: bool = Field(False, description="Counts against leaving GPUs.")
    research: bool = Field(False, description="Counts against leaving GPUs.")
    on_premises: bool = Field(False, description="Rules out rented chips and hosted APIs.")
    providers: tuple[str, ...] = Field((), description="The providers allowed. Default: any.")
    migration_cost: float | None = Field(
        None, ge=0, description="Your own figure for the engineering, in place of the estimate."
    )

    def matches(self, workload: str) -> bool:
        """Tell whether the entry is about a workload."""
        return self.name == workload or fnmatchcase(workload.casefold(), self.name.casefold())


class Policy(Section):
    """When a saving counts as real."""

    horizon_months: float = Field(
        12, gt=0, description="A move must pay back within this, at the low end of its range."
    )
    min_monthly_saving: float = Field(500, ge=0, description="Smaller savings are not advised.")
    min_saving: Percentage = Field(
        0.1, le=1, description="Nor are savings below this part of the workload's cost."
    )
    min_saving_across_vendors: float = Field(
        5000, ge=0, description="The least monthly saving that is worth keeping a second stack for."
    )
    headroom: Percentage = Field(
        0.35, description="Capacity above the busiest 15 minutes, for bursts inside them."
    )
    latency_slack: Percentage = Field(
        0.1, description="How much slower than today still counts as the same speed."
    )
    commitment_discount: Percentage | None = Field(
        None, lt=1, description="What a year's commitment takes off your on-demand price."
    )
    migration: Migration = Field(default_factory=Migration, description="What a move costs.")
    workloads: tuple[WorkloadPolicy, ...] = Field((), description="Targets and constraints.")

    def for_workload(self, name: str) -> WorkloadPolicy:
        """Return everything that the matching entries set for a workload."""
        stated: dict[str, object] = {}
        for entry in self.workloads:
            if entry.matches(name):
                stated |= entry.model_dump(exclude_unset=True)
        return WorkloadPolicy.model_validate(stated)

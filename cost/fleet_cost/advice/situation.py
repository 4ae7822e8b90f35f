"""Where a workload stands today: its model, target, capacity, size and bill."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from fleet_core.units import DAY, HOUR, HOURS_PER_MONTH, WEEK, format_duration
from fleet_cost.advice.capacity import Curve, LoadLimit, Target, capacity_at, learn_curve
from fleet_cost.advice.policy import Policy, WorkloadPolicy
from fleet_cost.advice.profiles import Profile
from fleet_cost.advice.sizing import (
    Block,
    Shape,
    hourly_needs,
    like_for_like,
    right_sized,
    scales_itself,
    span_of,
)
from fleet_cost.catalogue import Accelerator, Catalogue
from fleet_cost.throughput.models import Models, ModelShape, served_precision
from fleet_cost.throughput.physics import Job, has_specs, usual_replica
from fleet_cost.throughput.precision import precision_in
from fleet_cost.throughput.published import DEFAULT_TOKENS

# The most chips that a replica of an unknown model is taken to need: one host.
UNKNOWN_REPLICA = 8
# A daily peak must have been seen before any device is given up.
_A_DAY = 0.95 * DAY
_SLACK = 3 * HOUR
_ALL_COUNTED = 0.98
_NO_TARGET = Target(math.inf, math.inf)


def rounded(number: float) -> float:
    """Return two significant digits, so that like workloads share their estimates."""
    return float(f"{number:.2g}")


@dataclass(eq=False)
class Situation:
    """One profile, read in the light of the policy and the catalogue."""

    profile: Profile
    policy: Policy
    wishes: WorkloadPolicy
    chip: Accelerator
    shape: ModelShape | None
    identity: str  # equal for one model under any name; empty where no model is reported

    @classmethod
    def of(
        cls, profile: Profile, policy: Policy, catalogue: Catalogue, models: Models
    ) -> "Situation":
        """Look up a profile's chip, model and policy."""
        wishes = policy.for_workload(profile.name)
        name, model = profile.account.accelerator, wishes.model or profile.account.model
        chip = catalogue.find(name) or Accelerator(name=name)
        return cls(profile, policy, wishes, chip, models.find(model), models.identity(model))

    @cached_property
    def job(self) -> Job | None:
        """The model and its mean request, where the model is known."""
        account = self.profile.account
        if self.shape is None:
            return None
        stated = precision_in(self.wishes.precision or account.precision)
        precision = stated or served_precision(account.model, self.shape)
        # An engine reports the type that it computes in, which hides quantized weights.
        named = precision_in(account.model)
        if named and not self.wishes.precision and named.weight_bytes < precision.weight_bytes:
            precision = named
        return Job(self.shape, precision, *self.request)

    @property
    def request(self) -> tuple[float, float]:
        """The mean request. Without a count of requests, only the proportion is the workload's."""
        mix = self.profile.mix or 1
        whole = 2 * DEFAULT_TOKENS / (1 + mix)
        tokens_in, tokens_out = self.profile.request or (whole * mix, whole)
        return max(rounded(tokens_in), 1), max(rounded(tokens_out), 1)

    @cached_property
    def curve(self) -> Curve | None:
        """Load against utilization and latency."""
        return learn_curve(self.profile)

    @cached_property
    def target(self) -> Target:
        """The latency that any option must keep."""
        points = self.curve.points[-3:] if self.curve else ()
        limits = []
        for metric in Target._fields:
            worst = max((getattr(point, metric) or 0 for point in points), default=0)
            stated = metric in self.wishes.model_fields_set
            limits.append(max(getattr(self.wishes, metric), 0 if stated else worst))
        return Target(*limits)

    @cached_property
    def misses_target(self) -> bool:
        """Whether it misses its target today, at every load seen."""
        return self.curve is not None and capacity_at(self.curve, self.target) is None

    @cached_property
    def capacity(self) -> LoadLimit | None:
        """What one of today's devices can carry."""
        target = _NO_TARGET if self.misses_target else self.target
        return capacity_at(self.curve, target) if self.curve else None

    @cached_property
    def layout(self) -> Shape:
        """The size of today's replicas."""
        if stated := self.wishes.chips_per_replica:
            return Shape(stated, stated)
        devices = max(math.ceil(self.profile.devices - 0.01), 1)
        if self.job and has_specs(self.chip):
            replica = min(usual_replica(self.job, self.chip), devices)
            return Shape(replica, replica)
        return Shape(min(devices, UNKNOWN_REPLICA), 1)

    @property
    def knows_replica(self) -> bool:
        """Whether `layout` is more than a guess."""
        return bool(self.wishes.chips_per_replica or (self.job and has_specs(self.chip)))

    @cached_property
    def counted(self) -> float:
        """The part of its work that was counted, if busy hosts with no counts were not scraped."""
        coverage = self.profile.coverage
        if coverage is None or self.wishes.counts_are_complete:
            return 1.0
        # The head of a replica that spans hosts counts for all of them.
        replica = self.layout.replica if self.knows_replica else 1
        share = coverage.share * max(replica / coverage.host_devices, 1)
        return share if share < _ALL_COUNTED else 1.0

    @cached_property
    def varies(self) -> bool:
        """Whether its size already follows its load."""
        return scales_itself(self.profile.steps)

    @property
    def elastic(self) -> bool:
        """Whether it may be sized hour by hour."""
        stated = "autoscaling" in self.wishes.model_fields_set
        return self.wishes.autoscaling if stated else self.varies

    @cached_property
    def may_shrink(self) -> bool:
        """Whether enough is known to give devices up."""
        known = self.capacity is not None and not self.capacity.blind and not self.misses_target
        steps = self.profile.steps
        long_enough = steps[-1].start + steps[-1].seconds - steps[0].start >= _A_DAY
        return known and long_enough and self.profile.account.purpose != "training"

    @property
    def caveat(self) -> str:
        """What must be said beside a smaller size, if the weekly peak may not have been seen."""
        if (seen := span_of(self.profile.steps)) >= WEEK - _SLACK:
            return ""
        if self.kept_devices() >= self.devices - 0.01:
            return ""
        return (
            f"Only {format_duration(seen)} of traffic was seen, which may lack its weekly peak; "
            "give up no device before a week has."
        )

    @cached_property
    def hours(self) -> list[tuple[float, float, float]]:
        """Each hour's share of time, peak need and size, in today's devices."""
        capacity = self.capacity.load if self.capacity else 1
        return hourly_needs(self.profile.steps, capacity, self.policy.headroom)

    @cached_property
    def devices(self) -> float:
        """The devices that it pays for, on average."""
        if self.varies:
            return sum(share * today for share, _, today in self.hours)
        return self.profile.devices

    def _block(self, share: float, need: float, today: float) -> Block:
        need = need if self.may_shrink else today
        spares = self.wishes.spare_replicas if self.knows_replica else 0
        wanted = Block(share, need, self.policy.headroom, spares, today)
        return like_for_like(wanted, self.layout.replica)

    @cached_property
    def peak(self) -> Block:
        """One size for all hours."""
        today = max(each[2] for each in self.hours) if self.varies else self.devices
        load = max(step.demand(self.policy.headroom) for step in self.profile.steps)
        return self._block(1.0, load / self.capacity.load if self.capacity else today, today)

    @cached_property
    def blocks(self) -> Sequence[Block]:
        """The sizes that it can take."""
        if not self.elastic:
            return [self.peak]
        return [
            self._block(share, need, today if self.varies else self.devices)
            for share, need, today in self.hours
        ]

    def kept_devices(self, ratio: float = 1.0) -> float:
        """Return the mean size after right-sizing, if a device carries `ratio` of the estimate."""
        sizes = right_sized(self.blocks, ratio, self.layout)
        mean = sum(block.share * size for block, size in zip(self.blocks, sizes, strict=True))
        return min(mean, self.devices)

    @cached_property
    def device_month(self) -> float:
        """What one of today's devices costs for a month."""
        return (self.profile.rate or 0.0) * HOURS_PER_MONTH

    @property
    def cost(self) -> float:
        """Today's monthly bill."""
        return self.devices * self.device_month

    @cached_property
    def prepaid(self) -> float:
        """The part of that which is owed whatever runs."""
        charges = self.profile.charges
        paid = charges.cost
        return self.cost * min(charges.prepaid_cost / paid, 1) if paid else 0.0

    def cash(self, kept_devices: float) -> float:
        """Return the monthly bill for today's chip with some devices kept."""
        return max(kept_devices * self.device_month, self.prepaid)

    @cached_property
    def baseline(self) -> float:
        """The bill after right-sizing, which every other option must beat."""
        return self.cash(self.kept_devices())

"""Where a workload stands today: its model, target, capacity, size and bill."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fleet_core.units import DAY, HOUR, HOURS_PER_MONTH, WEEK, format_duration
from fleet_cost.advice.capacity import (
    Curve,
    LoadLimit,
    Target,
    TokenMeasure,
    capacity_at,
    learn_curve,
)
from fleet_cost.advice.latency_fit import LatencyFit
from fleet_cost.advice.policy import Policy, WorkloadPolicy
from fleet_cost.advice.profiles import Profile
from fleet_cost.advice.results import FittedLatency
from fleet_cost.advice.sizing import (
    HOURS_PER_WEEK,
    Block,
    Hours,
    Shape,
    Timetable,
    hour_of_week,
    hourly_needs,
    like_for_like,
    right_sized,
    weekly_peaks,
)
from fleet_cost.advice.steps import Column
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
_KEYS = ("ttft", "tpot")
_NO_TARGET = Target(math.inf, math.inf)


def _rounded(number: float) -> float:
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
    curve: Curve | None  # load against utilization and latency
    # Where it shares a commitment, how many of its devices would leave the bill if they were freed.
    releasable: float | None = None

    @classmethod
    def of(
        cls, profile: Profile, policy: Policy, catalogue: Catalogue, models: Models
    ) -> "Situation":
        """Look up a profile's chip, model and policy."""
        wishes = policy.for_workload(profile.name)
        name, model = profile.account.accelerator, wishes.model or profile.account.model
        chip = catalogue.find(name) or Accelerator(name=name)
        shape, identity = models.find(model), models.identity(model)
        return cls(profile, policy, wishes, chip, shape, identity, learn_curve(profile))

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
        return Job(self.shape, precision, *self.request, round(self.profile.cached, 1))

    @property
    def request(self) -> tuple[float, float]:
        """The mean request. Without a count of requests, only the proportion is the workload's."""
        usage = self.profile.usage
        ratio = usage.input_tokens / usage.output_tokens if self.profile.measure == "tokens" else 1
        made = 2 * DEFAULT_TOKENS / (1 + ratio)
        tokens_in, tokens_out = self.profile.request or (made * ratio, made)
        return max(_rounded(tokens_in), 1), max(_rounded(tokens_out), 1)

    @cached_property
    def measures(self) -> list[TokenMeasure]:
        """How its engine reports the time for each further token."""
        return self.curve.measures if self.curve else []

    def delivered(self, metric: str) -> float | None:
        """Return a latency's p95 in its busiest hours."""
        return self.curve.at_peak(metric) if self.curve else None

    def target_by(self, measure: TokenMeasure) -> Target:
        """Return what is stated, else what it delivers today, else the default."""

        def limit(name: str, metric: str) -> float:
            today = None if name in self.wishes.model_fields_set else self.delivered(metric)
            return today * (1 + self.policy.latency_slack) if today else getattr(self.wishes, name)

        return Target(limit("ttft", "ttft"), limit("tpot", measure), measure)

    @cached_property
    def target(self) -> Target:
        """The latency that any option must keep."""
        return self.target_by(self.measures[0] if self.measures else "tpot")

    @cached_property
    def _fits(self) -> dict[str, LatencyFit]:
        metrics = {"ttft": "ttft", "tpot": self.target.measure}
        fits = {name: self.curve and self.curve.fit(metric) for name, metric in metrics.items()}
        return {name: fit for name, fit in fits.items() if fit}

    def latency_at(self, load: float) -> FittedLatency | None:
        """Return what its own curve predicts at a load per device."""
        found: dict[str, float] = {}
        for name, fit in self._fits.items():
            if seconds := fit.at(load):
                key = f"{name}_seconds"
                found |= {
                    key: seconds.middle,
                    f"{key}_low": seconds.low,
                    f"{key}_high": seconds.high,
                }
        return FittedLatency(load, **found) if found else None

    @cached_property
    def relaxed(self) -> "Situation":
        """The same workload, if the default target were enough wherever none is stated."""
        slower = {
            name: max(getattr(self.target, name), getattr(self.wishes, name)) for name in _KEYS
        }
        if all(slower[name] == getattr(self.target, name) for name in _KEYS):
            return self
        return replace(self, wishes=self.wishes.model_copy(update=slower))

    @cached_property
    def misses_target(self) -> bool:
        """Whether it misses its target today, at every load seen."""
        return self.curve is not None and capacity_at(self.curve, self.target) is None

    @cached_property
    def misses_at_peak(self) -> bool:
        """Whether it misses its target in its busiest hours."""
        return self.curve is not None and self.curve.points[-1].strain(self.target) > 1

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

    def by_host(self, shape: Shape) -> Shape:
        """Return a shape that grows by whole hosts, since half a host cannot be switched off."""
        coverage = self.profile.coverage
        host = min(max(round(coverage.host_devices), 1), UNKNOWN_REPLICA) if coverage else 1
        return Shape(shape.replica, math.lcm(shape.step, host))

    @cached_property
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

    @property
    def varies(self) -> bool:
        """Whether its size already follows its load."""
        return self.profile.varies

    @property
    def elastic(self) -> bool:
        """Whether it may be sized hour by hour."""
        stated = "autoscaling" in self.wishes.model_fields_set
        return self.wishes.autoscaling if stated else self.varies

    @cached_property
    def saw_a_day(self) -> bool:
        """Whether its daily peak has been seen."""
        profile = self.profile
        return profile.last + float(profile.steps.seconds[-1]) - profile.first >= _A_DAY

    @property
    def saw_a_week(self) -> bool:
        """Whether its weekly peak has been seen."""
        return self.profile.span >= WEEK - _SLACK

    @cached_property
    def may_shrink(self) -> bool:
        """Whether enough is known to give devices up."""
        known = self.capacity is not None and not self.capacity.blind and not self.misses_target
        return known and self.saw_a_day and self.profile.account.purpose != "training"

    @property
    def was_sized(self) -> bool:
        """Whether its load and its replicas are known well enough to say how few devices do."""
        return self.may_shrink and self.knows_replica

    @property
    def caveat(self) -> str:
        """What must be said beside a smaller size, if the weekly peak may not have been seen."""
        if self.saw_a_week or self.kept_devices >= self.devices - 0.01:
            return ""
        seen = self.profile.span
        return (
            f"Only {format_duration(seen)} of traffic was seen, which may lack its weekly peak; "
            "give up no device before a week has."
        )

    @cached_property
    def hours(self) -> Hours:
        """Each hour's share of time, peak need and size, in today's devices."""
        capacity = self.capacity.load if self.capacity else 1
        return hourly_needs(self.profile, capacity, self.policy.headroom)

    @cached_property
    def hourly_peaks(self) -> list[float]:
        """Each hour's peak need, the lowest first."""
        return sorted(self.hours.need.tolist())

    @cached_property
    def devices(self) -> float:
        """The devices that it pays for, on average."""
        if self.varies:
            return round(float(self.hours.share @ self.hours.today), 9)
        return self.profile.devices

    def _blocks(self, shares: Column, needs: Column, today: Column | float) -> list[Block]:
        todays = np.full(len(shares), today)
        spares = self.wishes.spare_replicas if self.knows_replica else 0
        needs = needs if self.may_shrink else todays
        return like_for_like(
            shares, needs, todays, self.policy.headroom, spares, self.layout.replica
        )

    @cached_property
    def peak(self) -> Block:
        """One size for all hours."""
        today = self.hours.today.max() if self.varies else self.devices
        load = self.profile.steps.demand(self.policy.headroom).max()
        need = load / self.capacity.load if self.capacity else today
        return self._blocks(np.ones(1), np.array([need]), today)[0]

    @cached_property
    def timetable(self) -> Timetable:
        """The sizes that it can take as it is run today."""
        if not self.elastic:
            return Timetable([self.peak])
        number, share, need, today = self.hours
        blocks = self._blocks(share, need, today if self.varies else self.devices)
        return Timetable(blocks, lambda times: number.searchsorted(times // HOUR))

    @cached_property
    def weekly(self) -> Timetable | None:
        """A size for each hour of the week, for a workload that has one size today."""
        fixed = not (self.varies or "autoscaling" in self.wishes.model_fields_set)
        if not (fixed and self.may_shrink and self.saw_a_week and self.capacity):
            return None
        loads = weekly_peaks(self.profile.steps, self.policy.headroom)
        needs = np.where(np.isnan(loads), self.peak.need, loads / self.capacity.load)
        shares = np.full(HOURS_PER_WEEK, 1 / HOURS_PER_WEEK)
        return Timetable(self._blocks(shares, needs, self.devices), hour_of_week)

    @cached_property
    def kept_devices(self) -> float:
        """The mean size after right-sizing."""
        sizes = right_sized(self.timetable.blocks, 1.0, self.layout)
        return min(self.timetable.mean(sizes), self.devices)

    @cached_property
    def list_prices(self) -> dict[str, float]:
        """Those of today's chip, by provider."""
        return self.chip.list_prices()

    @cached_property
    def providers(self) -> frozenset[str]:
        """The providers that it is held to. Empty is any."""
        return frozenset(provider.casefold() for provider in self.wishes.providers)

    @cached_property
    def device_month(self) -> float:
        """What one of today's devices costs for a month."""
        return (self.profile.rate or 0.0) * HOURS_PER_MONTH

    @cached_property
    def cost(self) -> float:
        """Today's monthly bill."""
        return self.devices * self.device_month

    @cached_property
    def prepaid(self) -> float:
        """The part of that which is owed whatever runs."""
        bill = self.profile.bill
        return self.cost * min(bill.owed / bill.cost, 1) if bill.cost else 0.0

    @cached_property
    def prepaid_devices(self) -> float:
        """The devices that are committed or owned."""
        return self.devices * self.profile.bill.prepaid_s / self.profile.bill.billed_s

    @cached_property
    def on_demand_month(self) -> float:
        """What a device that is not prepaid costs for a month."""
        bill = self.profile.bill
        seconds = bill.billed_s - bill.prepaid_s
        if not self.prepaid or seconds < 1e-3 * bill.billed_s:
            return self.device_month
        return (bill.cost - bill.prepaid_all_in) / seconds * HOUR * HOURS_PER_MONTH

    @cached_property
    def floor(self) -> float:
        """The size below which a freed device is still paid for."""
        return self.prepaid_devices if self.releasable is None else self.devices - self.releasable

    def stranded(self, kept_devices: float) -> float:
        """Return the monthly worth of the prepaid devices that a size leaves without a use."""
        idle = self.floor - kept_devices
        return (
            self.prepaid * min(idle / self.prepaid_devices, 1) if idle > 0 and self.prepaid else 0
        )

    def cash(self, kept_devices: float) -> float:
        """Return the monthly bill for today's chip with some devices kept."""
        bill = self.cost - (self.devices - max(kept_devices, self.floor)) * self.on_demand_month
        if idle := self.stranded(kept_devices):  # only their electricity and overheads stop
            bill -= idle * (self.profile.bill.prepaid_all_in / self.profile.bill.owed - 1)
        return bill

    @cached_property
    def baseline(self) -> float:
        """The bill after right-sizing, which every other option must beat."""
        return self.cash(self.kept_devices)

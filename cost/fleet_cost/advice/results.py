"""Advice as plain data. It encodes to JSON and decodes again with msgspec.

Money is a month's unless it says otherwise. None is unknown, or does not apply.
"""

from typing import Literal

from msgspec import Struct

from fleet_cost.catalogue import Offer
from fleet_cost.commitments import CommitmentSize

Verdict = Literal["migrate", "right-size", "commit", "bake-off", "stay", "cannot-tell"]
OptionKind = Literal[
    "right-size", "schedule", "smaller", "slice", "commit", "provider", "move", "split", "api"
]
# Best first. The last is for options whose throughput is not in doubt.
EvidenceKind = Literal["fleet", "bake-off", "published", "modelled", "prices"]
# `proven` still saves at the low end, after migration; `promising` needs a bake-off or, for a
# commitment, a longer history.
Standing = Literal["proven", "promising", "rejected"]


class MigrationCost(Struct, frozen=True):
    """What a change costs, once."""

    engineering: float = 0.0
    running_both: float = 0.0
    fallback: float = 0.0
    moving_back: float = 0.0  # times its chance
    total: float = 0.0


class FittedLatency(Struct, frozen=True):
    """A quarter hour's p95s at one load, each with an 80% range."""

    load: float  # a second, on one device: output tokens and a quarter of uncached input tokens
    ttft_seconds: float | None = None
    ttft_seconds_low: float | None = None
    ttft_seconds_high: float | None = None
    tpot_seconds: float | None = None
    tpot_seconds_low: float | None = None
    tpot_seconds_high: float | None = None


class Action(Struct, frozen=True):
    """One of the things to do in turn, and what it saves beyond those before it."""

    kind: OptionKind
    label: str
    monthly_saving: float


class Option(Struct, frozen=True, kw_only=True):
    """One way to run a workload. Savings are cash, against today, and before the migration."""

    kind: OptionKind  # of its first action, where it has several
    label: str  # such as '56 x TPU-v6e'
    accelerator: str
    devices: float  # the mean, where it varies by the hour
    standing: Standing
    reason: str = ""  # why it is not proven
    caveats: tuple[str, ...] = ()  # to be shown wherever its figures are
    actions: tuple[Action, ...] = ()  # where it has several; they add up to its saving
    schedule: tuple[float, ...] = ()  # devices in each hour of the week, from Monday 00:00 UTC
    committed_devices: float = 0.0  # its part of a new commitment
    monthly_cost: float
    monthly_saving: float
    monthly_saving_low: float
    monthly_saving_high: float
    annual_saving: float
    saving_fraction: float
    right_sizing_saving: float  # the part that staying would save too
    chip_saving: float  # the rest: what the chip, the plan or the API saves
    chip_saving_low: float
    freed_capacity: float = 0.0  # the worth of prepaid devices set free, which is not cash
    migration: MigrationCost = MigrationCost()
    payback_months: float | None = None  # out of `chip_saving`
    payback_months_high: float | None = None  # out of `chip_saving_low`
    price: float | None = None  # per device-hour
    break_even_price: float | None = None
    verdict_flips_at_price: float | None = None  # the most at which it is advised, or worth a trial
    list_prices: tuple[Offer, ...] = ()  # each provider's and plan's, in USD, the cheapest first
    latency: FittedLatency | None = None  # at its highest load, by the workload's own curve
    throughput_ratio: float | None = None  # per chip, over today's
    throughput_ratio_low: float | None = None
    throughput_ratio_high: float | None = None
    break_even_throughput_ratio: float | None = None
    power_change_watts: float | None = None
    carbon_change_kg: float | None = None
    evidence_kind: EvidenceKind
    evidence: str
    notes: tuple[str, ...] = ()


class Rejection(Struct, frozen=True):
    """A candidate that fell before it was priced."""

    candidate: str
    reason: str


class WorkloadAdvice(Struct, frozen=True, kw_only=True):
    """The verdict on one workload's model on one accelerator at one site."""

    workload: str
    site: str
    team: str
    model: str
    accelerator: str
    own_labels: dict[str, str] = {}  # the user's, on most of its time
    devices: float
    chips_per_replica: int | None = None
    price: float | None = None  # today's, per device-hour
    at_list_price: bool = False
    list_prices: tuple[Offer, ...] = ()  # of today's chip, as in Option
    simulated: bool = False
    monthly_cost: float | None
    hours_observed: float
    verdict: Verdict
    summary: str
    held_back: tuple[str, ...] = ()  # what is measured, or missing, that the verdict leaves out
    caveat: str = ""  # of any size that is smaller than today's
    advised: Option | None = None  # the one option that fleet totals count
    move: Option | None = None  # the change of chip that is advised, now or after right-sizing
    trial: Option | None = None  # the candidate that is worth a bake-off
    contender: Option | None = None  # the other chip that comes nearest, whatever the verdict
    bake_off_command: str = ""  # for the contender
    would_change: tuple[str, ...] = ()  # what would give another verdict
    ttft_target_seconds: float | None = None
    tpot_target_seconds: float | None = None
    tpot_measure: Literal["tpot", "itl"] = "tpot"  # each request's mean, or single gaps
    stated_targets: tuple[str, ...] = ()  # of `ttft` and `tpot`
    ttft_today_seconds: float | None = None  # the p95 in its busiest hours
    tpot_today_seconds: float | None = None
    curve: tuple[FittedLatency, ...] = ()
    peak_load: float | None = None  # the busiest 15 minutes, as a part of capacity
    for_leaving_gpus: tuple[str, ...] = ()
    against_leaving_gpus: tuple[str, ...] = ()
    options: tuple[Option, ...] = ()  # best first
    rejected: tuple[Rejection, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def labels(self) -> dict[str, str]:
        """Those that it has, of the ones that tell it from another workload."""
        names = ("site", "team", "workload", "model", "accelerator")
        found = {name: getattr(self, name) for name in names}
        found["namespace"] = self.own_labels.get("namespace")
        return {name: value for name, value in found.items() if value}

    @property
    def why_not_smaller(self) -> str:
        """Why it cannot do with fewer of today's devices, if that was ruled out."""
        return next((each.reason for each in self.rejected if each.candidate == "right-sizing"), "")

    @property
    def shown(self) -> Option | None:
        """The option behind the verdict."""
        return self.advised or self.trial

    @property
    def proposed(self) -> list[Option]:
        """What is advised, a move that waits its turn, and what is worth a trial."""
        waiting = self.move if self.verdict != "migrate" else None
        return [option for option in (self.advised, waiting, self.trial) if option]


class SharedCommitment(Struct, frozen=True):
    """One commitment for all that would run on a chip at a site, once the other advice is taken."""

    accelerator: str
    site: str
    workloads: tuple[str, ...]
    quote: str  # where the discount came from
    sizing: CommitmentSize


class AdviceTotals(Struct, frozen=True, kw_only=True):
    """Sums over one option per workload. Ranges are summed end to end."""

    monthly_cost: float
    monthly_saving: float
    monthly_saving_low: float
    monthly_saving_high: float
    annual_saving: float
    right_sizing_saving: float
    chip_saving: float
    migration_cost: float
    unproven_saving: float  # the estimate for workloads whose verdict is a bake-off


class Advice(Struct, frozen=True, kw_only=True):
    """The fleet's advice, the largest saving first."""

    since: str
    until: str
    currency: str
    horizon_months: float
    total: AdviceTotals
    workloads: tuple[WorkloadAdvice, ...]
    commitments: tuple[SharedCommitment, ...] = ()  # their savings are in the workloads'
    warnings: tuple[str, ...] = ()

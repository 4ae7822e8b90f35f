"""A finding on its way from open to done, and the saving that the ledger shows afterwards."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from fleet_core.units import HOUR, MONTH
from fleet_cost.usage import INPUT_WEIGHT, UNUSED, Account, Amounts, total

SavingState = Literal["open", "accepted", "dismissed", "done"]

# The findings whose money a change would save. The rest are incidents, or the advisor's own.
WASTE = ("low_utilization", "held_idle", "unused_capacity")


class SavingScope(Struct, frozen=True, omit_defaults=True):
    """Whose cost a saving lowers: a workload's, a host's unassigned time, or unused capacity's."""

    site: str = ""
    team: str = ""
    namespace: str = ""
    workload: str = ""
    host: str = ""
    accelerator: str = ""

    @classmethod
    def of(cls, labels: Mapping[str, str]) -> "SavingScope":
        """Return the scope of a finding or of advice."""
        other = "host" if labels.get("workload") else "namespace"
        return cls(
            **{name: labels.get(name, "") for name in cls.__struct_fields__ if name != other}
        )

    def id(self, earlier: int) -> str:
        """Return the id of its saving, after some earlier ones were done."""
        return hashlib.sha256(repr((self, earlier)).encode()).hexdigest()[:8]

    @property
    def owner(self) -> "SavingScope":
        """The scope, less what a workload may change."""
        return replace(self, site="", accelerator="") if self.workload else self

    def overlaps(self, other: "SavingScope") -> bool:
        """Tell whether both are about some of the same devices of one workload."""
        pairs = (self.site, other.site), (self.accelerator, other.accelerator)
        return self.owner == other.owner and all(a == b or not (a and b) for a, b in pairs)

    def holds(self, account: Account) -> bool:
        """Tell whether an account is in it. A workload is followed to any site and chip."""
        if self.workload:
            own = (self.workload, self.team, self.namespace)
            name = account.workload or account.model
            return own == (name, account.team, account.value("namespace"))
        if self.host:
            return (account.host, account.workload) == (self.host, "")
        own = (self.site, self.team, self.accelerator)
        return account.output == UNUSED and own == (account.site, account.team, account.accelerator)


class StateChange(Struct, frozen=True):
    """One step in a saving's history."""

    time: float
    state: SavingState
    author: str = ""
    reason: str = ""


class MoveResult(Struct, frozen=True):
    """What a model's move to another chip showed. Each ratio is the new chip's over the old's."""

    model: str
    source: str
    target: str
    work_per_device: float
    work_per_busy_device: float


class MeasuredSaving(Struct, kw_only=True):
    """The cost after a change against that before it, each as a month's."""

    hours_before: float
    hours_after: float
    monthly_cost_before: float
    monthly_cost_after: float
    traffic_ratio: float | None  # after over before
    still_paid_for: float  # devices that it freed, which now run or are owed with no workload
    monthly_saving: float  # with the traffic's likely part in the old cost
    monthly_saving_low: float  # the ends: had none of it, or all of it
    monthly_saving_high: float
    move: MoveResult | None = None


class Saving(Struct, kw_only=True):
    """A finding with money at stake. Its prediction stands still once it is accepted or done."""

    id: str = ""
    state: SavingState = "open"
    kind: str  # of the finding, or of the advisor's option
    subject: str
    summary: str
    scope: SavingScope
    predicted_monthly_saving: float
    predicted_low: float | None = None
    predicted_high: float | None = None
    returns_at: float | None = None  # when a dismissed one is open again
    silence: str = ""  # that keeps a dismissed one out of the digests
    done_at: float | None = None
    renamed_to: str = ""  # a further workload that took over its traffic
    history: list[StateChange] = []
    measured: MeasuredSaving | None = None
    unmeasured: str = ""  # why one that is done has no measurement

    @property
    def keeps_running(self) -> bool:
        """Whether the workload is meant to go on, so that its absence is no saving."""
        return self.kind not in WASTE

    def holds(self, account: Account) -> bool:
        """Tell whether an account is its scope's, or that of the workload that took over."""
        successor = self.renamed_to and replace(self.scope, workload=self.renamed_to)
        return self.scope.holds(account) or bool(successor and successor.holds(account))


class Spending(NamedTuple):
    """Every account's total over the `seconds` of a range that have data."""

    accounts: Mapping[Account, Amounts]
    seconds: float
    running: float = 1.0  # the part of them in which the workload had devices


def measure(saving: Saving, before: Spending, after: Spending) -> MeasuredSaving | str:
    """Return what a change saved, or why that cannot be told."""
    scope = saving.scope
    old, new = (
        {account: each for account, each in spending.accounts.items() if saving.holds(account)}
        for spending in (before, after)
    )
    was, now = total(old.values()), total(new.values())
    if was.unpriced_s or now.unpriced_s:
        return "some of its devices have no price"
    if not was.cost:
        return "the ledger has no cost for it before that day"
    if saving.kind == "api":
        return "the ledger does not hold the API's bill"
    if saving.keeps_running and not now.billed_s:
        return "it has not run since; if it has a new name, give that to `done --workload`"
    # Time in which it was down on one side only is an outage, which saves nothing.
    usual = max(before.running, after.running)
    seconds_before, seconds_after = (s.seconds * s.running / usual for s in (before, after))
    per_month, since_per_month = MONTH / seconds_before, MONTH / seconds_after
    ratio = None
    if work := _work_measure(was, now):
        ratio = work(now) * since_per_month / (work(was) * per_month)
    kept = 0.0
    for pool, cost in _by_pool(old).items() if scope.workload else ():
        freed = cost * per_month - _by_pool(new)[pool] * since_per_month
        left = _nobodys(after, pool) - _nobodys(before, pool)
        kept += max(0.0, min(freed, left))
    plain = was.cost * per_month - now.cost * since_per_month - kept
    # Work that has ended needed no devices, which is the saving, and not a fall in traffic.
    growth = 0.0 if ratio is None or not now.billed_s else ratio - 1
    far_end = plain + growth * was.cost * per_month
    middle = plain + growth * was.busy_cost * per_month
    if growth < 0:  # less traffic can account for a saving, but does not make it a loss
        middle = max(middle, min(plain, 0))
    elif _would_have_carried(old, new, per_month, since_per_month):
        middle = plain
    return MeasuredSaving(
        hours_before=seconds_before / HOUR,
        hours_after=seconds_after / HOUR,
        monthly_cost_before=was.cost * per_month,
        monthly_cost_after=now.cost * since_per_month,
        traffic_ratio=ratio,
        still_paid_for=kept,
        monthly_saving=middle,
        monthly_saving_low=min(plain, far_end),
        monthly_saving_high=max(plain, far_end),
        move=_move(scope.accelerator, old, new),
    )


def _would_have_carried(
    old: Mapping[Account, Amounts], new: Mapping[Account, Amounts], before: float, after: float
) -> bool:
    """Today's traffic fits the old devices if it runs on no more of the same chips."""
    spare: dict[str, float] = defaultdict(float)
    for accounts, scale in ((old, 1.01 * before), (new, -after)):
        for account, amounts in accounts.items():
            spare[account.accelerator] += amounts.billed_s * scale
    return min(spare.values()) >= 0


def _tokens(amounts: Amounts) -> float:
    uncached = max(amounts.input_tokens - amounts.cached_tokens, 0)
    return amounts.output_tokens + INPUT_WEIGHT * uncached


def _work_measure(was: Amounts, now: Amounts) -> Callable[[Amounts], float] | None:
    """Return the best count of work that is known on both sides of a change."""
    for work, known in (
        (_tokens, now.output_s),
        (attrgetter("units"), now.units_s),
        (attrgetter("requests"), now.requests_s),
    ):
        if work(was) > 0 and (known or not now.billed_s):
            return work
    return None


def _by_pool(accounts: Mapping[Account, Amounts]) -> dict[tuple[str, str], float]:
    costs: dict[tuple[str, str], float] = defaultdict(float)
    for account, amounts in accounts.items():
        costs[account.site, account.accelerator] += amounts.cost
    return costs


def _nobodys(spending: Spending, pool: tuple[str, str]) -> float:
    costs = _by_pool({a: each for a, each in spending.accounts.items() if not a.held})
    return costs[pool] * MONTH / spending.seconds


def _move(
    source: str, old: Mapping[Account, Amounts], new: Mapping[Account, Amounts]
) -> MoveResult | None:
    """Compare the chip that served most of a model's tokens afterwards with the one before."""
    served: dict[tuple[str, str], list[Amounts]] = defaultdict(list)
    for account, amounts in new.items():
        served[account.model, account.accelerator].append(amounts)
    model, target = max(served, key=lambda key: _tokens(total(served[key])), default=("", ""))
    was = total(each for a, each in old.items() if (a.model, a.accelerator) == (model, source))
    now = total(served[model, target])
    if target in ("", source) or not all((_tokens(was), _tokens(now), was.busy_s, now.busy_s)):
        return None
    work = _tokens(now) / _tokens(was)
    per_device, per_busy = was.billed_s / now.billed_s, was.busy_s / now.busy_s
    return MoveResult(model, source, target, work * per_device, work * per_busy)

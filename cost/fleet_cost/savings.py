"""A finding on its way from open to done, and the saving that the ledger shows afterwards."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from fleet_core.units import HOUR, HOURS_PER_MONTH
from fleet_cost.advice.profiles import INPUT_WEIGHT
from fleet_cost.usage import UNUSED, Account, Amounts, total

SavingState = Literal["open", "accepted", "dismissed", "done"]

_MONTH = HOURS_PER_MONTH * HOUR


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

    def holds(self, account: Account) -> bool:
        """Tell whether an account is in it. A workload is followed to any site and chip."""
        if self.workload:
            own = (self.workload, self.team, self.namespace)
            return own == (account.workload, account.team, account.value("namespace"))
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
    monthly_saving: float  # had only the busy part of the old cost followed the traffic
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


class Spending(NamedTuple):
    """Every account's total over the `seconds` of a range that have data."""

    accounts: Mapping[Account, Amounts]
    seconds: float


def measure(saving: Saving, before: Spending, after: Spending) -> MeasuredSaving | str:
    """Return what a change saved, or why that cannot be told."""
    scope = saving.scope
    successor = SavingScope(workload=saving.renamed_to, team=scope.team, namespace=scope.namespace)
    old, new = (
        {
            account: amounts
            for account, amounts in spending.accounts.items()
            if scope.holds(account) or (saving.renamed_to and successor.holds(account))
        }
        for spending in (before, after)
    )
    was, now = total(old.values()), total(new.values())
    if was.unpriced_s or now.unpriced_s:
        return "some of its devices have no price"
    if not was.cost:
        return "the ledger has no cost for it before that day"
    per_month, since_per_month = _MONTH / before.seconds, _MONTH / after.seconds
    ratio = None
    if work := _work_measure(was, now):
        ratio = work(now) * since_per_month / (work(was) * per_month)
    growth = 0.0 if ratio is None else ratio - 1
    kept = 0.0
    for pool, cost in _by_pool(old).items() if scope.workload else ():
        freed = cost * per_month - _by_pool(new)[pool] * since_per_month
        left = _nobodys(after, pool) * since_per_month - _nobodys(before, pool) * per_month
        kept += max(0.0, min(freed, left))
    plain = was.cost * per_month - now.cost * since_per_month - kept
    # Work that has ended needed no devices, which is the saving, and not a fall in traffic.
    ends = (plain, plain + growth * was.cost * per_month * (ratio != 0))
    middle = plain + growth * was.busy_cost * per_month
    return MeasuredSaving(
        hours_before=before.seconds / HOUR,
        hours_after=after.seconds / HOUR,
        monthly_cost_before=was.cost * per_month,
        monthly_cost_after=now.cost * since_per_month,
        traffic_ratio=ratio,
        still_paid_for=kept,
        monthly_saving=middle,
        monthly_saving_low=min(*ends, middle),
        monthly_saving_high=max(*ends, middle),
        move=_move(scope.accelerator, old, new),
    )


def _tokens(amounts: Amounts) -> float:
    return amounts.output_tokens + INPUT_WEIGHT * (amounts.input_tokens - amounts.cached_tokens)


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
    return _by_pool({a: each for a, each in spending.accounts.items() if not a.workload})[pool]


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

"""Every option for one workload, and the choice among them."""

import bisect
from collections.abc import Callable, Iterator
from functools import cached_property

from fleet_cost.advice import committing, stays
from fleet_cost.advice.committing import Share
from fleet_cost.advice.economics import Deployed, Plan, judge
from fleet_cost.advice.evidence import RejectedError
from fleet_cost.advice.fleet import AdvisedFleet
from fleet_cost.advice.moves import examine, move_plans
from fleet_cost.advice.results import Option, Rejection
from fleet_cost.advice.situation import Situation
from fleet_cost.advice.slices import best_slice, mig_profiles
from fleet_cost.advice.suitability import suitability

MEASURED = ("fleet", "bake-off")
_CHEAPER_CHIP = ("move", "split")
_OTHER_DEVICE = (*_CHEAPER_CHIP, "smaller", "slice")
_SAME_CHIP = ("right-size", "schedule")
_STANDINGS = ("proven", "promising", "rejected")
# A workload from which right-sizing takes this much is told to do that first.
_UNDER_USED = 0.3
# The price at which a verdict flips is sought up to this multiple, in this many steps.
_DEAREST, _PRICE_STEPS = 32, 2**16


class Choice:
    """What a priced workload could do, before commitments, which are sized for many at once."""

    def __init__(self, here: Situation, fleet: AdvisedFleet) -> None:
        self.here, self._fleet = here, fleet
        self.suits = suitability(here)
        self.rejected: list[Rejection] = []
        self.plans = sorted(self._consider(), key=self._order)
        proven = [plan for plan in self.plans if plan.option.standing == "proven"]
        self._values = [(self._value(plan), plan) for plan in proven]
        best = self._best(lambda _: True)
        self.plan = best  # None is to change nothing
        smaller = next((p.option for p in proven if p.option.kind == "right-size"), None)
        if smaller and smaller.saving_fraction >= _UNDER_USED:
            self.plan = self._best(lambda option: option.kind in _SAME_CHIP)
        self.move = self._first_step(best) if best and best.option.kind in _CHEAPER_CHIP else None
        promising = (plan for plan in self.plans if plan.option.standing == "promising")
        self.trial = None if self.move else next(promising, None)

    def _consider(self) -> Iterator[Plan]:
        here, fleet = self.here, self._fleet
        builders = dict(stays.BUILDERS)
        if any(mig_profiles(here.chip)):
            builders["a MIG slice"] = best_slice
        for name, build in builders.items():
            try:
                yield build(here, fleet)
            except RejectedError as reason:
                self.rejected.append(Rejection(name, str(reason)))
        self.rejected.append(Rejection("spot", stays.why_not_spot(here, fleet)))
        for chip in fleet.candidates(here):
            try:
                candidate = examine(here, chip, fleet, self.suits)
            except RejectedError as reason:
                self.rejected.append(Rejection(chip.name, str(reason)))
            else:
                yield from move_plans(here, candidate, fleet, self.suits)

    def _net(self, option: Option) -> float:
        """Return the middle of the lower half of a saving's range, less its migration."""
        saving = (option.monthly_saving + option.monthly_saving_low) / 2
        return saving - option.migration.total / self.here.policy.horizon_months

    def _order(self, plan: Plan) -> tuple[int, float]:
        return _STANDINGS.index(plan.option.standing), -self._net(plan.option)

    def _value(self, plan: Plan) -> float:
        """A commitment can follow most plans, and a schedule must be worth its trouble too."""
        trouble = self.here.policy.min_monthly_saving if plan.option.schedule else 0
        gain = _gain(committing.alone(self.here, plan.proposal.deployed, self._fleet))
        return self._net(plan.option) + gain - trouble

    @cached_property
    def commitment_as_it_is(self) -> Share | None:
        """What it would commit to if it changed nothing else."""
        return committing.alone(self.here, committing.unchanged(self.here), self._fleet)

    def _best(self, allowed: Callable[[Option], bool]) -> Plan | None:
        # Right-sizing comes before a commitment, or the spare devices would be paid for a year.
        values = [pair for pair in self._values if allowed(pair[1].option)]
        value, plan = max(values, key=lambda pair: pair[0], default=(0, None))
        resized = any(each.option.kind == "right-size" for _, each in values)
        return plan if plan and (resized or value > _gain(self.commitment_as_it_is)) else None

    def _first_step(self, plan: Plan) -> Plan:
        """Return a change of device without the schedule that may follow it."""
        key = plan.option.kind, plan.option.accelerator
        same = (each for each in self.plans if (each.option.kind, each.option.accelerator) == key)
        return next(each for each in same if not each.option.schedule)

    @property
    def deployed(self) -> Deployed | None:
        """What a commitment would be to. Nothing is, while a move waits its turn."""
        if self.plan is None:
            return committing.unchanged(self.here)
        waits = self.move and self.plan.option.kind in _SAME_CHIP
        return None if waits else self.plan.proposal.deployed

    @cached_property
    def contender(self) -> Plan | None:
        """The other device that is advised, or that comes nearest to it."""
        others = [plan for plan in self.plans if plan.option.kind in _OTHER_DEVICE]
        measured = (plan for plan in others if plan.option.evidence_kind in MEASURED)
        for plan in (self.move, self.plan, self.trial, *measured, *others):
            if plan and plan.option.kind in _OTHER_DEVICE:
                return self._first_step(plan)
        return None

    def flip_price(self, plan: Plan) -> float | None:
        """Return the highest price at which a chip is advised or, if in doubt, worth a trial."""
        here, proposal = self.here, plan.proposal
        if not proposal.price:
            return None
        price, chip = proposal.price, proposal.accelerator
        own = [value for value, each in self._values if each.option.accelerator == chip]
        # What a schedule and a commitment add is in proportion to the price.
        after = max(own or [self._value(plan)]) - self._net(plan.option)
        rival = self._best(lambda option: option.accelerator != chip)
        bar = self._value(rival) if rival else _gain(self.commitment_as_it_is)

        def loses(step: int) -> bool:
            factor = _DEAREST * step / _PRICE_STEPS
            option = judge(here, proposal.at_price(price * factor), self._fleet.currency).option
            if proposal.doubt:
                return option.standing == "rejected"
            return option.standing != "proven" or self._net(option) + after * factor <= bar

        steps = bisect.bisect(range(1, _PRICE_STEPS), False, key=loses)
        return price * _DEAREST * steps / _PRICE_STEPS or None


def _gain(share: Share | None) -> float:
    return share.whole.sizing.monthly_saving if share else 0.0

"""What the changes that are done have saved, by the ledger."""

import functools
from collections.abc import Sequence

from fleet_collector import callers
from fleet_collector.ledger import periods, queries, savings
from fleet_collector.ledger.demand import Demand
from fleet_collector.ledger.store import Ledger
from fleet_core.units import DAY, WEEK
from fleet_cost.savings import Saving, Spending, measure
from fleet_cost.usage import subtract, tidy

_LONGEST = 4 * WEEK


def visible_savings(ledger: Ledger) -> list[Saving]:
    """Return the stored savings of the caller's teams."""
    return [each for each in savings.stored(ledger) if callers.current().sees(each.scope.team)]


def followed(ledger: Ledger) -> list[Saving]:
    """Return the stored savings, with a measurement for each that is done."""
    found = visible_savings(ledger)
    first, last = periods.extent(ledger) or (0, 0)

    @functools.cache
    def spending(since: float, until: float, pooled: bool) -> Spending:
        # Prepaid capacity is billed through an outage, which would read as devices set free.
        accounts = queries.by_account(ledger, since, until, pooled=pooled)
        for low, high in periods.holes(ledger, int(since), int(until)):
            for account, amounts in queries.by_account(ledger, low, high, pooled=pooled).items():
                accounts[account] = tidy(subtract(accounts[account], amounts))
        return Spending(accounts, sum(p.seconds for p in periods.within(ledger, since, until)))

    def side(saving: Saving, since: float, until: float) -> Spending:
        whole = spending(since, until, not saving.scope.host)
        if not (saving.keeps_running and whole.seconds):
            return whole
        held = Demand(ledger, since, until).seconds_held(saving.holds)
        return whole._replace(running=held / whole.seconds)

    for saving in found:
        if saving.done_at is None:
            continue
        # The day of the change has some of both, and counts for neither.
        day = periods.floor(saving.done_at, DAY)
        others = _days_of_other_changes(saving, found)
        start = max([periods.ceiling(first), *(each + DAY for each in others if each < day)])
        end = min([last, *(each for each in others if each > day)])
        back, on = _whole_cycles(day - start), _whole_cycles(end - day - DAY)
        # Under a week, the same days of the week before are the fairest to compare with.
        matched = 0 < on < WEEK <= back
        since = day + DAY - WEEK if matched else day - back
        before = side(saving, since, since + on if matched else day)
        after = side(saving, day + DAY, day + DAY + on)
        if day in others:
            saving.unmeasured = "another change to it was done on the same day"
        elif not before.seconds:
            saving.unmeasured = "the ledger has no whole day before it"
        elif not after.seconds:
            saving.unmeasured = "the ledger has no whole day after it yet"
        elif isinstance(result := measure(saving, before, after), str):
            saving.unmeasured = result
        else:
            saving.measured = result
    return found


def _days_of_other_changes(saving: Saving, everything: Sequence[Saving]) -> list[int]:
    """Each change is measured up to the next of the same workload, so that their sum holds."""
    return [
        periods.floor(other.done_at, DAY)
        for other in everything
        if other is not saving and other.done_at and other.scope.owner == saving.scope.owner
    ]


def _whole_cycles(seconds: float) -> int:
    return max(0, min(_LONGEST, periods.floor(seconds, WEEK if seconds >= WEEK else DAY)))

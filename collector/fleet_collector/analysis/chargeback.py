"""Spreading the cost that no team owns over the teams, in proportion to their own spend."""

from collections import defaultdict
from collections.abc import Iterable

from fleet_collector.analysis.figures import Sums
from fleet_collector.analysis.sources import Entry
from fleet_cost.usage import Account, merge, subtract

# Only money moves. Hours, energy and tokens stay where they were measured.
_MOVED = (
    *("busy_cost", "idle_cost", "unobserved_cost", "prepaid_cost", "list_cost"),
    *("unassigned_idle_cost", "unused_capacity_cost", "training_cost", "inference_cost"),
)


def spend_by_team(entries: Iterable[Entry]) -> dict[str, float]:
    """Return each team's spend. The key '' is what no team owns."""
    spend: dict[str, float] = defaultdict(float)
    for account, sums in entries:
        spend[account.team] += sums.cost
    return spend


def spread(entries: list[Entry], spend: dict[str, float], kept: Iterable[str]) -> list[Entry]:
    """Return entries with unassigned money moved to teams, under the labels in `kept`.

    Where no team spent anything there are no weights, and the money stays unassigned.
    """
    whole = sum(amount for team, amount in spend.items() if team)
    if not whole:
        return entries
    names = [name for name in kept if name != "team"]
    unassigned = merge(
        (Account(**{name: getattr(account, name) for name in names}), sums)
        for account, sums in entries
        if not account.team
    )
    parts = {team: amount / whole for team, amount in spend.items() if team and amount}
    result = [entry for entry in entries if entry[0].team]
    for account, sums in unassigned.items():
        money = Sums(shared_cost=sums.cost, **{name: getattr(sums, name) for name in _MOVED})
        result.append((account, subtract(sums, money)))
        result += [
            (account._replace(team=team), Sums._make(value * part for value in money))
            for team, part in parts.items()
        ]
    return result

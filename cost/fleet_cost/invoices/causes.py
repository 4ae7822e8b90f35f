"""Dividing the difference between a bill and the ledger into causes that add up exactly."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import NamedTuple

from fleet_cost.invoices.lines import exact
from fleet_cost.invoices.matching import Match

KINDS = (
    *("rate", "hours", "not_monitored", "not_invoiced", "unused_commitment"),
    *("credits", "tax", "corrections", "unexplained"),
)


class Difference(NamedTuple):
    """What one cause adds to the bill, over the ledger, for one host."""

    kind: str
    host: str
    amount: Decimal


def invoiced(match: Match) -> Decimal:
    """Return a match's total on the bill."""
    return sum((exact(line.amount) for line in match.lines), Decimal())


def booked(match: Match) -> Decimal:
    """Return a match's total in the ledger."""
    return sum((exact(each.cost) for each in match.metered.values()), Decimal())


def differences(matches: Iterable[Match], absorbed: Iterable[Difference] = ()) -> list[Difference]:
    """Return differences that add up to the bill minus the ledger, less those `absorbed`."""
    sums: dict[tuple[str, str], Decimal] = defaultdict(Decimal)
    for match in matches:
        for kind, amount in _divide(match):
            sums[kind, match.name] += amount
    for kind, host, amount in absorbed:
        sums[kind, host] -= amount
    return [Difference(*key, amount) for key, amount in sums.items() if amount]


def _divide(match: Match) -> Iterator[tuple[str, Decimal]]:
    rest = invoiced(match) - booked(match)
    for line in match.lines:
        if line.kind in ("credits", "tax", "corrections"):
            rest -= (amount := exact(line.amount))
            yield line.kind, amount
    metered, billed = match.metered_hours, match.billed_hours
    if match.by == "commitment":
        yield "unused_commitment", rest
    elif not match.usage:
        yield "not_invoiced", rest
    elif not metered:
        yield "not_monitored" if match.name else "unexplained", rest
    elif billed is None:
        yield "unexplained", rest
    else:  # the hours that differ go at the ledger's rate, and the rate over the bill's hours
        hours = exact(round(billed - metered, 6) * match.cost / metered)
        yield "hours", hours
        yield "rate", rest - hours

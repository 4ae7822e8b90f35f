"""The steps from the ledger's total to a bill's."""

from collections.abc import Iterable

from fleet_collector.ledger.reconciliations import BillCause
from fleet_cost.sharing import apportion

_CAUSES = {
    "rate": "rate",
    "hours": "hours",
    "not_monitored": "invoiced, not monitored",
    "not_invoiced": "monitored, not invoiced",
    "unused_commitment": "unused commitments",
    "credits": "credits",
    "tax": "tax",
    "corrections": "corrections",
    "unexplained": "unexplained",
}


def steps_in_cents(
    causes: Iterable[BillCause], difference: int
) -> list[tuple[str, int, BillCause]]:
    """Return each cause that shows, after its name and its cents, which add up to `difference`."""
    shown = [each for each in causes if each.amount]
    amounts = apportion([each.amount * 100 for each in shown], difference) if shown else []
    pairs = zip(shown, amounts, strict=True)
    return [(_CAUSES[cause.kind], cents, cause) for cause, cents in pairs if cents or cause.hosts]

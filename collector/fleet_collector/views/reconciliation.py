"""The steps from the ledger's total to a bill's."""

from collections.abc import Iterable

from fleet_collector.ledger.reconciliations import BillCause, Reconciled
from fleet_collector.views.waterfall import Waterfall, steps
from fleet_core.text import exact_money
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
_HOSTS_SHOWN = 3


def steps_in_cents(
    causes: Iterable[BillCause], difference: int
) -> list[tuple[str, int, BillCause]]:
    """Return each cause that shows, after its name and its cents, which add up to `difference`."""
    shown = [each for each in causes if each.amount]
    amounts = apportion([each.amount * 100 for each in shown], difference) if shown else []
    pairs = zip(shown, amounts, strict=True)
    return [(_CAUSES[cause.kind], cents, cause) for cause, cents in pairs if cents or cause.hosts]


def signed(amount: float, currency: str, sign: str = "+") -> str:
    """Return an amount with its cents, after `sign` if it is positive."""
    return sign * (round(amount, 2) > 0) + exact_money(amount, currency)


def largest_hosts(cause: BillCause, currency: str) -> str:
    """Return the first few hosts behind a cause, with their amounts."""
    hosts = [f"{each.host} {signed(each.amount, currency)}" for each in cause.hosts]
    more = [f"{rest:,} more"] if (rest := cause.host_count - _HOSTS_SHOWN) > 0 else []
    return ", ".join([*hosts[:_HOSTS_SHOWN], *more])


def bill_waterfall(bill: Reconciled, currency: str) -> Waterfall:
    """Return a stored reconciliation, with a sentence for each cause that has hosts."""
    first, last = round(bill.compared_ledger * 100), round(bill.compared_bill * 100)
    found = steps_in_cents(bill.causes, last - first)
    return Waterfall(
        "From the ledger to the bill",
        f"Compared with {bill.source}",
        [f"{name.capitalize()}: {largest_hosts(c, currency)}." for name, _, c in found if c.hosts],
        *steps(
            ("Ledger", first / 100),
            [(name.capitalize(), cents / 100) for name, cents, _ in found],
            ("Bill", last / 100),
            lambda amount, sign: signed(amount, currency, sign),
        ),
    )

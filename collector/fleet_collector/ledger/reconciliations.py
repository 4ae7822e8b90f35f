"""Each month's latest comparison with a bill."""

from dataclasses import dataclass

import msgspec
from msgspec import Struct

from fleet_collector.ledger.store import Ledger


@dataclass(frozen=True)
class HostAmount:
    """One host's part in a cause."""

    host: str
    amount: float


@dataclass(frozen=True)
class BillCause:
    """One reason why the bill differs from the ledger. It is positive where the bill is higher."""

    kind: str
    amount: float
    host_count: int
    hosts: list[HostAmount]  # the largest


class Reconciled(Struct, frozen=True):
    """How a month stood against a bill, after `--apply` if that was given."""

    source: str
    time: float
    invoice_total: float
    ledger_total: float
    unexplained: float
    applied: bool
    # The comparison itself: of the latest bill alone, and before its prices were applied.
    compared_bill: float = 0.0
    compared_ledger: float = 0.0
    causes: list[BillCause] = []
    notes: list[str] = []


def latest(ledger: Ledger, month: str) -> Reconciled | None:
    """Return the latest reconciliation of a month such as '2026-03', if it had one."""
    row = ledger.db.execute("SELECT json FROM reconciliations WHERE month = ?", (month,)).fetchone()
    return msgspec.json.decode(row[0], type=Reconciled) if row else None


def save(ledger: Ledger, month: str, result: Reconciled) -> None:
    """Keep a month's reconciliation in place of any earlier one."""
    row = (month, msgspec.json.encode(result))
    ledger.db.execute("REPLACE INTO reconciliations VALUES (?, ?)", row)

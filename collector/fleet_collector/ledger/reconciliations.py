"""Each month's latest comparison with a bill."""

import msgspec
from msgspec import Struct

from fleet_collector.ledger.store import Ledger


class Reconciled(Struct, frozen=True):
    """How a month stood against a bill, after `--apply` if that was given."""

    source: str
    time: float
    invoice_total: float
    ledger_total: float
    unexplained: float
    applied: bool

    @property
    def rest(self) -> float:
        """The bill minus the ledger."""
        return self.invoice_total - self.ledger_total


def latest(ledger: Ledger, month: str) -> Reconciled | None:
    """Return the latest reconciliation of a month such as '2026-03', if it had one."""
    row = ledger.db.execute("SELECT json FROM reconciliations WHERE month = ?", (month,)).fetchone()
    return msgspec.json.decode(row[0], type=Reconciled) if row else None


def save(ledger: Ledger, month: str, result: Reconciled) -> None:
    """Keep a month's reconciliation in place of any earlier one."""
    row = (month, msgspec.json.encode(result))
    ledger.db.execute("REPLACE INTO reconciliations VALUES (?, ?)", row)

"""The savings that someone has accepted, dismissed or done."""

import msgspec

from fleet_collector.ledger.store import Ledger
from fleet_cost.savings import Saving


def stored(ledger: Ledger) -> list[Saving]:
    """Return them all."""
    rows = ledger.db.execute("SELECT json FROM savings ORDER BY id")
    return [msgspec.json.decode(body, type=Saving) for (body,) in rows]


def save(ledger: Ledger, saving: Saving) -> None:
    """Store one, in place of that with its id."""
    row = (saving.id, msgspec.json.encode(saving))
    ledger.db.execute("REPLACE INTO savings VALUES (?, ?)", row)

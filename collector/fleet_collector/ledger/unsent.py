"""Changes to the books that InfluxDB has yet to get, without racks and hosts."""

from fleet_collector.ledger import schema
from fleet_collector.ledger.adjustments import Books
from fleet_collector.ledger.entries import Entries
from fleet_collector.ledger.schema import ADJUSTED, FOREVER, PERIOD
from fleet_collector.ledger.store import Ledger
from fleet_core.units import HOUR
from fleet_cost.usage import AMOUNT_FIELDS, pool

_ADD_UNSENT = schema.adding("unsent", 3, AMOUNT_FIELDS)


def export(ledger: Ledger, start: int, changed: Books, *, adjustment: bool = False) -> None:
    """Pass a change on to InfluxDB, unless it has yet to get the period itself."""
    if start >= ledger.get("exported_from", FOREVER):
        pooled = pool(changed.items()).items()
        rows = [(start, ledger.accounts.id(account), *amounts) for account, amounts in pooled]
        if adjustment:
            ledger.db.executemany(_ADD_UNSENT, [(ADJUSTED, *row) for row in rows])
        else:
            queue(ledger, Entries.of(rows))


def queue(ledger: Ledger, pooled: Entries) -> None:
    """Note accounts' amounts that InfluxDB has yet to get, for their periods and their hours."""
    for seconds, entries in ((PERIOD, pooled), (HOUR, pooled.by(HOUR))) if len(pooled) else ():
        ledger.db.executemany(_ADD_UNSENT, ((seconds, *row) for row in entries.rows()))

"""How many devices were in use in each period, for sizing commitments."""

import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache

from fleet_collector.ledger import books
from fleet_collector.ledger.periods import Period
from fleet_collector.ledger.store import Ledger
from fleet_cost.quantities import KeyT
from fleet_cost.usage import Account, pool

# Without the cast SQLite makes no index on `id`, and scans the kinds for each row of the books.
_QUERY = """
WITH kinds AS MATERIALIZED (
    SELECT CAST(value >> 32 AS INTEGER) AS id, value & 4294967295 AS kind FROM json_each(?1))
SELECT period, kind, total(busy_s + idle_s + unobserved_s),
    total(CASE WHEN idle_s > busy_s * ?2 THEN busy_s * ?2 - idle_s END)
FROM {} CROSS JOIN kinds WHERE account = id AND period IN (SELECT value FROM json_each(?3))
GROUP BY 1, 2"""


def device_seconds(
    ledger: Ledger,
    wanted: Sequence[Period],
    kind_of: Callable[[Account], KeyT | None],
    headroom: float,
    *,
    by_host: bool,
) -> dict[int, dict[KeyT, tuple[float, float]]]:
    """Return the time billed and the time needed, by a period's start and by kind of account.

    Idle time is needed only as `headroom` above busy time. The kind None is left out.
    """
    kind_of = cache(kind_of)
    numbers: dict[KeyT, int] = {}
    query = "SELECT id FROM accounts" + ("" if by_host else " WHERE host = '' AND rack = ''")
    pairs = [
        account << 32 | numbers.setdefault(kind, len(numbers))
        for (account,) in ledger.db.execute(query).fetchall()
        if (kind := kind_of(ledger.accounts[account])) is not None
    ]
    kinds, settled = list(numbers), [period.start for period in wanted if not period.dirty]
    found: dict[int, dict[KeyT, tuple[float, float]]] = defaultdict(dict)
    for start, number, billed, change in ledger.archive.select(
        "books" if by_host else "books_pooled",
        min(settled, default=0),
        max(settled, default=0) + 1,
        _QUERY,
        (json.dumps(pairs), headroom, json.dumps(settled)),
    ):
        found[start][kinds[number]] = billed, billed + change
    for period in (period for period in wanted if period.dirty):
        fresh, sums = books.current(ledger, period), found[period.start]
        for account, each in (fresh if by_host else pool(fresh.items())).items():
            if (kind := kind_of(account)) is not None:
                billed, needed = sums.get(kind, (0.0, 0.0))
                spare = max(0.0, each.idle_s - each.busy_s * headroom)
                sums[kind] = billed + each.billed_s, needed + each.billed_s - spare
    return found


def devices_by_host(ledger: Ledger) -> dict[str, int]:
    """Return what each host's price by the host-hour was last divided by."""
    query = "SELECT host, host_devices FROM series_in_use WHERE accelerator != '' ORDER BY id"
    return dict(ledger.db.execute(query))

"""The imports and gaps of ledger format 1, which were stored as sums and not as facts."""

from collections import defaultdict
from functools import cache

from fleet_collector.ledger.coverage import Claim, Claims
from fleet_collector.ledger.periods import Period
from fleet_collector.ledger.schema import FIRST_IMPORTS
from fleet_collector.ledger.store import Ledger
from fleet_cost.usage import Series, Usage, portion, tidy

Rows = list[tuple[Series, Usage]]

_IMPORTS = Claim(True, -FIRST_IMPORTS, FIRST_IMPORTS)


def displace(ledger: Ledger, period: Period, rows: Rows) -> Rows:
    """Return a period's sums, less the time that better claims have taken from them since.

    The sums do not say which device was whose, so all of a host's shrink by the same fraction.
    """
    if period.start >= ledger.get("summed_until", 0):
        return rows
    hosts: dict[str, Rows] = defaultdict(list)
    for series, usage in rows:
        hosts[series.host].append((series, usage))
    return [row for host, own in hosts.items() for row in _of_host(ledger, period, host, own)]


def forget_imports(ledger: Ledger, since: int, until: int) -> None:
    """Delete the imports' sums, and the gaps of the hosts that only they knew."""
    unknown = "host NOT IN (SELECT name FROM hosts)"
    ledger.db.execute(
        "DELETE FROM usage WHERE period >= ? AND period < ? "
        f"AND +series IN (SELECT id FROM series WHERE imported OR {unknown})",
        (since, until),
    )
    ledger.db.execute(
        f"DELETE FROM coverage WHERE series AND device IN (SELECT id FROM devices WHERE {unknown})"
    )


def _of_host(ledger: Ledger, period: Period, host: str, rows: Rows) -> Rows:
    start, end = period.start * 1000, period.end * 1000
    if not any(series.imported or usage.unobserved_s for series, usage in rows):
        return rows
    claims = Claims(ledger, host, start, end)
    lost: dict[Series | None, float] = defaultdict(float)  # by a gap's series; None is imports
    summed = _IMPORTS if ledger.get("summed_imports") else None
    better = cache(lambda device, claim: claims.of(device, claims.above(claim)))
    for device, claim, low, high, number in claims.rows:
        if (number or claim == summed) and claims.devices.names[device].host == host:
            taken = better(device, claim).clip(max(low, start), min(high, end))
            lost[None if claim.observed else ledger.series[number]] += taken.size / 1000
    for key, seconds in lost.items():
        alike = [s._replace(beyond=0) == key if key else bool(s.imported) for s, _ in rows]
        held = [u.unobserved_s if key else u.billed_s for _, u in rows]
        whole = sum(each for each, hit in zip(held, alike, strict=True) if hit)
        if seconds and whole:
            gone = min(1.0, seconds / whole)
            rows = [
                (series, tidy(_less(usage, gone, gap=bool(key))) if hit else usage)
                for (series, usage), hit in zip(rows, alike, strict=True)
            ]
    return rows


def _less(usage: Usage, gone: float, *, gap: bool) -> Usage:
    if gap:
        return usage._replace(unobserved_s=usage.unobserved_s * (1 - gone))
    return portion(usage, gone, 1.0)

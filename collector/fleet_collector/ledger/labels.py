"""What the ledger has ever seen: the keys of labels, and the names that tables can match."""

import json
from collections.abc import Iterable
from typing import NamedTuple

from fleet_collector import callers
from fleet_collector.ledger.store import Ledger
from fleet_core.labels import BUILT_IN, PROVIDER, WELL_KNOWN
from fleet_cost.usage import Series

_KEYS = """
SELECT DISTINCT json_extract(value, '$[0]') FROM (
    SELECT labels FROM accounts UNION SELECT labels FROM series
    UNION SELECT workload_labels FROM series
), json_each(labels)"""
_KEYS_BY_TEAM = """
SELECT DISTINCT team, json_extract(value, '$[0]')
FROM (SELECT DISTINCT team, labels FROM accounts), json_each(labels)"""
_EXAMPLES = """
WITH wanted AS (SELECT value FROM json_each(?))
SELECT max(id) FROM series_in_use WHERE accelerator != ''
    GROUP BY host, site, rack, team, accelerator, labels
UNION SELECT max(id) FROM series_in_use GROUP BY host
UNION SELECT max(id) FROM series_in_use GROUP BY
    workload_team, model, purpose, CASE WHEN 'workload' IN wanted THEN workload END,
    CASE WHEN workload_labels != '[]' THEN (
        SELECT group_concat(value) FROM json_each(workload_labels)
        WHERE json_extract(value, '$[0]') IN wanted
    ) END"""


class Tenant(NamedTuple):
    """A team on a host."""

    site: str
    rack: str
    host: str
    team: str


def tenants(ledger: Ledger) -> list[Tenant]:
    """Return every team that has ever been booked on each host."""
    query = "SELECT DISTINCT site, rack, host, team FROM accounts WHERE host != '' AND team != ''"
    return list(map(Tenant._make, ledger.db.execute(query)))


def host_sites(ledger: Ledger) -> dict[str, tuple[str, bool]]:
    """Return the site of each host's newest account, and whether that is simulated."""
    query = "SELECT host, site, simulated, max(id) FROM accounts WHERE host != '' GROUP BY host"
    return {host: (site, bool(made_up)) for host, site, made_up, _ in ledger.db.execute(query)}


def known(ledger: Ledger, listed: Iterable[str]) -> list[str]:
    """Return the dimensions: built in, `listed` by the tables, or on what the caller may see."""
    if (caller := callers.current()).limited:
        seen = [key for team, key in ledger.db.execute(_KEYS_BY_TEAM) if caller.sees(team)]
    else:
        seen = [key for (key,) in ledger.db.execute(_KEYS)]
    return [*BUILT_IN, *sorted({*WELL_KNOWN, PROVIDER, *listed, *seen} - {*BUILT_IN})]


def last_account(ledger: Ledger) -> int:
    """Return the newest account's id. Later ones have higher ids."""
    return ledger.db.execute("SELECT max(id) FROM accounts").fetchone()[0] or 0


def examples(ledger: Ledger, dimensions: Iterable[str]) -> list[Series]:
    """Return a series for each host's kind of device, team, model and value of `dimensions`."""
    rows = ledger.db.execute(_EXAMPLES, (json.dumps(list(dimensions)),)).fetchall()
    return ledger.series.many([number for (number,) in rows])

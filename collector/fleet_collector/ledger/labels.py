"""What the ledger has ever seen: the keys of labels, and the names that tables can match."""

from fleet_collector.ledger.store import Ledger
from fleet_cost.usage import Series

_KEYS = """
SELECT DISTINCT json_extract(value, '$[0]') FROM (
    SELECT labels FROM accounts UNION SELECT labels FROM series
    UNION SELECT workload_labels FROM series
), json_each(labels) ORDER BY 1"""
_EXAMPLES = """
SELECT max(id) FROM series WHERE accelerator != ''
    GROUP BY host, site, rack, team, accelerator, labels
UNION SELECT max(id) FROM series GROUP BY host
UNION SELECT max(id) FROM series
    GROUP BY workload, workload_team, model, purpose, workload_labels"""


def keys(ledger: Ledger) -> list[str]:
    """Return the key of every label, stated or derived."""
    return [key for (key,) in ledger.db.execute(_KEYS)]


def examples(ledger: Ledger) -> list[Series]:
    """Return a series for each host's kind of device, and one for each workload."""
    return [ledger.series[number] for (number,) in ledger.db.execute(_EXAMPLES).fetchall()]

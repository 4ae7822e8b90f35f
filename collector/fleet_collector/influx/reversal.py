"""After a restore: cancelling the entries that were written after the backup was taken.

The restored ledger books that time again, from agents' spools or as unobserved, so without this
InfluxDB would hold it twice.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import partial

from fleet_collector.influx import lines
from fleet_collector.influx.entries import FIELDS, MEASUREMENTS, select_sums
from fleet_collector.influx.server import InfluxError, InfluxServer
from fleet_core.labels import Labels
from fleet_core.logs import get_logger
from fleet_core.units import DAY, HOUR

log = get_logger(__name__)


def last_revisions(server: InfluxServer, family: str, latest: float) -> dict[str, float]:
    """Return the last revision in InfluxDB of each id in a family, or nothing if it will not say.

    Where all time is too much to read, the two days before `latest` and all after it will do.
    """
    for since in (0, max(0, int(latest) - 2 * DAY)) if server.version().major else ():
        query = f"WHERE ledger =~ /^{family}/ AND time >= {since}s GROUP BY ledger"
        try:
            rows = [
                row
                for name in MEASUREMENTS.values()
                for row in server.query(f"SELECT max(revision) AS last FROM {name} {query}")
            ]
        except InfluxError as error:
            if since and error.status in (None, 429, 502, 503, 504):
                raise
            if since:
                log.warning("cannot compare InfluxDB's entries with the ledger", error=str(error))
        else:
            return dict(sorted((row["ledger"], row["last"]) for row in rows))
    return {}


def reversing_entries(
    server: InfluxServer, family: str, current: str, ancestors: Mapping[str, int], new_id: str
) -> list[str]:
    """Return entries that cancel whatever a ledger's family wrote and the ledger does not hold.

    They carry an id that is no ancestor of anything, so a later reversal counts them in, and
    cancels nothing twice.
    """
    if not server.version().major:
        return []  # a server that only takes writes
    strangers = [f"ledger =~ /^{family}/", *(f"ledger != '{id_}'" for id_ in (current, *ancestors))]
    conditions = [" AND ".join(strangers)]
    conditions += [f"ledger = '{id_}' AND revision > {last}" for id_, last in ancestors.items()]
    # The entries may have tags that are no longer listed, or were not when the backup was taken.
    sums: dict[tuple[str, int, int, Labels], Counter[str]] = defaultdict(Counter)
    end = int(time.time()) + 25 * HOUR
    for seconds, measurement in MEASUREMENTS.items():
        for number, condition in enumerate(conditions, 1):
            query = partial(_sums_by_period, measurement, abs(seconds), condition)
            for row in server.query_range(query, 0, end):
                tags = {
                    key: value for key, value in row.items() if value and isinstance(value, str)
                }
                pairs = tuple(sorted((tags | {"ledger": new_id}).items()))
                amounts = {field: row[field] or 0.0 for field in FIELDS}
                sums[measurement, row["time"], number, pairs].subtract(amounts)
    return [
        lines.line(measurement, dict(pairs), {**fields, "revision": number}, start + number)
        for (measurement, start, number, pairs), fields in sums.items()
    ]


def _sums_by_period(measurement: str, seconds: int, condition: str, during: str) -> str:
    query = select_sums(measurement, FIELDS, f"{condition} AND {during}", f"time({seconds}s)", "*")
    return f"{query} fill(none)"

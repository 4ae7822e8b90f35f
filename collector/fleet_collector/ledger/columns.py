"""Settled rows of many periods at once, as arrays of numbers."""

import json
from collections.abc import Collection, Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fleet_collector.ledger.periods import Period
from fleet_collector.ledger.store import Ledger
from fleet_core.units import DAY

# Peaks come as one text for each period, which is read several times as fast as their rows.
_PEAK_UNIT = 2**40
_PEAKS = f"""
SELECT period, of_facts, group_concat(series), group_concat(CAST(devices * {_PEAK_UNIT} AS BIGINT))
FROM peaks WHERE period >= ? AND period < ? GROUP BY period, of_facts"""
_IN = "IN (SELECT value FROM json_each(?))"


def book_rows(
    ledger: Ledger, table: str, periods: Sequence[Period], fields: Sequence[Sequence[str]]
) -> NDArray[Any]:
    """Return the settled periods' rows: the start, the account's id, and each sum of `fields`."""
    starts = [period.start for period in periods if not period.dirty]
    sums = ", ".join(" + ".join(names) for names in fields)
    query = f"SELECT period, account, {sums} FROM {table} WHERE period {_IN}"
    rows = ledger.db.execute(query, (json.dumps(starts),))
    return np.fromiter(chain.from_iterable(rows), float).reshape(-1, 2 + len(fields))


def peak_rows(
    ledger: Ledger, periods: Sequence[Period]
) -> Iterator[tuple[Period, NDArray[Any], NDArray[Any]]]:
    """Yield periods with the ids of series and their peaks, but for facts yet to be settled."""
    by_start = {period.start: period for period in periods}
    for since in range(min(by_start, default=0), max(by_start, default=-1) + 1, DAY):
        for start, of_facts, *texts in ledger.db.execute(_PEAKS, (since, since + DAY)):
            if (period := by_start.get(start)) and not (of_facts and period.dirty):
                series, peaks = (np.fromstring(text, np.int64, sep=",") for text in texts)
                yield period, series, peaks / _PEAK_UNIT


def latency_rows(
    ledger: Ledger, starts: Collection[int], account: int
) -> list[tuple[int, int, int, bytes]]:
    """Return the period, metric, bounds id and packed counts of one account's histograms."""
    query = f"SELECT period, metric, bounds, counts FROM latency WHERE period {_IN} AND account = ?"
    return ledger.db.execute(query, (json.dumps(list(starts)), account)).fetchall()

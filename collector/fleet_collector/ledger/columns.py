"""Settled rows of many periods at once, as arrays of numbers."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import chain, groupby
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fleet_collector.ledger.archive.engine import Row
from fleet_collector.ledger.periods import Period
from fleet_collector.ledger.schema import LISTED, PERIOD
from fleet_collector.ledger.store import Ledger
from fleet_core.units import DAY

# Peaks come as one text for each period, which is read several times as fast as their rows.
_PEAK_UNIT = 2**40
_PEAKS = f"""
SELECT period, of_facts, group_concat(series), group_concat(CAST(devices * {_PEAK_UNIT} AS BIGINT))
FROM {{}} WHERE period >= ? AND period < ? GROUP BY period, of_facts"""
_LATENCY = "SELECT period, account, metric, bounds, counts FROM {}"


def book_rows(
    ledger: Ledger, table: str, periods: Sequence[Period], fields: Sequence[Sequence[str]]
) -> NDArray[Any]:
    """Return the settled periods' rows: the start, the account's id, and each sum of `fields`."""
    starts = [period.start for period in periods if not period.dirty]
    sums = ", ".join(" + ".join(names) for names in fields)
    query = f"SELECT period, account, {sums} FROM {{}} WHERE period {LISTED}"
    # A day at a time, since rows take ten times the memory of their numbers.
    days = (list(same) for _, same in groupby(starts, lambda start: start // DAY))
    rows = (ledger.archive.select(table, *_span(day), query, (json.dumps(day),)) for day in days)
    numbers = chain.from_iterable(chain.from_iterable(rows))
    return np.fromiter(numbers, float).reshape(-1, 2 + len(fields))


def peak_rows(
    ledger: Ledger, periods: Sequence[Period]
) -> Iterator[tuple[Period, NDArray[Any], NDArray[Any]]]:
    """Yield periods with the ids of series and their peaks, but for facts yet to be settled."""
    by_start = {period.start: period for period in periods}
    for since in range(min(by_start, default=0), max(by_start, default=-1) + 1, DAY):
        span = since, since + DAY
        rows = sorted(ledger.archive.select("peaks", *span, _PEAKS, span))
        for (start, of_facts), same in groupby(rows, itemgetter(0, 1)):
            if (period := by_start.get(start)) and not (of_facts and period.dirty):
                _, _, *texts = zip(*same, strict=True)
                series, peaks = (np.fromstring(",".join(each), np.int64, sep=",") for each in texts)
                if len(texts[0]) > 1:  # late data for an archived period
                    order = np.argsort(-peaks)
                    series, first = np.unique(series[order], return_index=True)
                    peaks = peaks[order[first]]
                yield period, series, peaks / _PEAK_UNIT


def latency_rows(ledger: Ledger, wanted: Mapping[int, Collection[int]]) -> list[Row]:
    """Return rows of the table `latency`, given the starts of periods by the id of an account."""
    query = f"{_LATENCY.format('latency')} WHERE period {LISTED} AND account = ?"
    rows: list[Row] = []
    for account, starts in wanted.items():
        rows += ledger.db.execute(query, (json.dumps(list(starts)), account))
    # Files have no index, so they are read once for all accounts.
    keys = [start // PERIOD << 32 | account for account in wanted for start in wanted[account]]
    query = f"{_LATENCY} WHERE (CAST(period / {PERIOD} AS BIGINT) * {2**32} + account) {LISTED}"
    span = _span([start for starts in wanted.values() for start in starts])
    return rows + ledger.archive.query("latency", *span, query, (json.dumps(keys),))


def _span(starts: Collection[int]) -> tuple[int, int]:
    return min(starts, default=0), max(starts, default=0) + 1

"""Reading latency histograms over a range, with what is still in the journal."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from fleet_collector.ledger import latency, periods, rollups, sheets
from fleet_collector.ledger.latency import LatencyMetric
from fleet_collector.ledger.queries import EVERYTHING, Key, KeyOf, Where, key_of, selector
from fleet_collector.ledger.sheets import Sheet
from fleet_collector.ledger.store import Ledger
from fleet_cost.deployments import tenant_of
from fleet_cost.latency import Histograms
from fleet_cost.usage import Account


class Latency(NamedTuple):
    """Time to first token and inter-token latency, for fleet_cost.latency.quantile."""

    ttft: Histograms
    itl: Histograms


def latencies(
    ledger: Ledger,
    since: float,
    until: float,
    by: Sequence[str] = (),
    where: Where = EVERYTHING,
    key: KeyOf = key_of,
    among: Sequence[int] | None = None,
) -> dict[Key, Latency]:
    """Return merged histograms over a range. They are not kept by host, rack or plan.

    It is faster with `among`, from `with_same_workloads`.
    """
    if {"host", "rack", "plan"} & {*by, *where}:
        return {}
    with ledger.reading():
        since, until = periods.snap(ledger, since), periods.snap(ledger, until)
        span = (since, until, None if among is None else tuple(among))
        sheet = ledger.once("histograms", partial(_counts, ledger, *span), span)
        # The parts of a range mostly have the same histograms, so they can share the choice.
        asked = (sheet.keys.tobytes(), tuple(by), repr(where), key)
        grouped = partial(_groups, ledger, sheet, by, where, key)
        groups, numbers = ledger.once("histogram groups", grouped, asked)
        bounds = ledger.once("bounds", partial(latency.all_bounds, ledger))
    sums = sheets.merged(Sheet(numbers, sheet.columns), peak=False)
    found: dict[Key, list[dict[tuple[float, ...], list[int]]]] = defaultdict(lambda: [{}, {}])
    rows = sums.columns[:, len(sums.keys) - len(groups) :].T.tolist()
    for (values, kind, layout), counts in zip(groups, rows, strict=True):
        size = len(bounds[layout]) + 1
        found[values][kind][bounds[layout]] = counts[:size] + [0] * (size - len(counts))
    return {values: Latency(*pair) for values, pair in found.items()}


def with_same_workloads(ledger: Ledger, where: Where) -> list[int]:
    """Return the ids of the accounts on which the latency of those that match can depend."""
    accounts, wanted = latency.pooled_accounts(ledger), selector(where)
    names = {account.workload for account in accounts.values() if wanted(account)}
    return [number for number, account in accounts.items() if account.workload in names]


def _counts(ledger: Ledger, since: int, until: int, among: Sequence[int] | None) -> Sheet:
    found, loose = rollups.read(ledger, rollups.LATENCY, since, until)
    query = "SELECT * FROM {} WHERE period >= ? AND period < ? AND metric != ?"
    if among is not None:
        query += f" AND +account IN ({', '.join(map(str, among))})"
    for span in loose:
        rows = ledger.archive.select("latency", *span, query, (*span, int(LatencyMetric.TPOT)))
        found.append(sheets.histogram_sheet(rows))
    journal = ledger.once("journal", lambda: latency.sheets_by_period(latency.journal(ledger)))
    found += (sheet for start, sheet in journal.items() if since <= start < until)
    sheet = sheets.total(found, peak=False)
    if among is None:
        return sheet
    return sheet.among(sheet.keys[np.isin(sheets.histogram_keys(sheet.keys)[0], among)])


def _groups(
    ledger: Ledger, sheet: Sheet, by: Sequence[str], where: Where, key: KeyOf
) -> tuple[list[tuple[Key, int, int]], sheets.Keys]:
    """Return each group's values, metric and bounds, and each row's place among them, or -1."""
    numbers, metrics, layouts = (part.tolist() for part in sheets.histogram_keys(sheet.keys))
    rows = list(zip(ledger.accounts.many(numbers), metrics, layouts, strict=True))
    # A frontend's figures give way to its workers'. One whose own tenant has none fronts any's.
    working, direct = set(), set()
    if any(metric >= LatencyMetric.FRONTEND_TTFT for metric in metrics):
        pooled = latency.pooled_accounts(ledger).values()
        working = {_deployment(account) for account in pooled if account.accelerator}
        workers = [(account, metric) for account, metric, _ in rows if metric <= LatencyMetric.ITL]
        direct = {(_deployment(account), metric) for account, metric in workers}
        direct |= {(deployment[:1], metric) for deployment, metric in direct}
        # Pods have their controller's name, and a router before them has their model's.
        direct |= {((a.model,), metric) for a, metric in workers if a.value("namespace")}

    def counts(account: Account, metric: int) -> bool:
        if metric <= LatencyMetric.ITL:
            return True
        own = _deployment(account)
        return (own if own in working else own[:1], _kind(metric)) not in direct

    wanted = selector(where)
    groups: dict[tuple[Key, int, int], int] = {}
    places = [
        groups.setdefault((key(account, by), _kind(metric), layout), len(groups))
        if wanted(account) and counts(account, metric)
        else -1
        for account, metric, layout in rows
    ]
    return list(groups), np.array(places, np.int64)


def _kind(metric: int) -> int:
    return metric % LatencyMetric.FRONTEND_TTFT


def _deployment(account: Account) -> tuple[str, ...]:
    return account.workload, *tenant_of(account)

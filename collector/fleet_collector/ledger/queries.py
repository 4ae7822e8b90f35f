"""Reading the books. Every query includes what is acknowledged but not yet settled."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from fleet_collector.ledger import books, latency, periods, schema
from fleet_collector.ledger.account_groups import EveryAccount
from fleet_collector.ledger.latency import LatencyMetric
from fleet_collector.ledger.periods import Period
from fleet_collector.ledger.store import Ledger
from fleet_core.units import DAY
from fleet_cost.deployments import tenant_of
from fleet_cost.latency import Histograms
from fleet_cost.pricing import price_silence
from fleet_cost.quantities import KeyT, RowT
from fleet_cost.tariffs import Tariffs
from fleet_cost.usage import AMOUNT_FIELDS, Account, Amounts, merge, tidy

# Labels, in the order of the dimensions asked for.
Key = tuple[str, ...]
# The values to keep, by dimension. Letter case is ignored.
Where = Mapping[str, Collection[str]]
KeyOf = Callable[[Account, Sequence[str]], Key]

EVERYTHING: Where = {}


class Latency(NamedTuple):
    """Time to first token and inter-token latency, for fleet_cost.latency.quantile."""

    ttft: Histograms
    itl: Histograms


def selector(where: Where) -> Callable[[Account], bool]:
    """Return the test that an account must pass."""
    wanted = [(name, {value.casefold() for value in values}) for name, values in where.items()]
    return lambda account: all(account.value(name).casefold() in kept for name, kept in wanted)


def key_of(account: Account, by: Sequence[str]) -> Key:
    """Return an account's labels for some dimensions."""
    return tuple([account.value(name) for name in by])


def group(
    entries: Iterable[tuple[Account, RowT]],
    by: Sequence[str],
    where: Where = EVERYTHING,
    key: KeyOf = key_of,
) -> dict[Key, RowT]:
    """Return the totals of the accounts that match, by some of their dimensions."""
    wanted = selector(where)
    return merge((key(account, by), amounts) for account, amounts in entries if wanted(account))


def by_account(
    ledger: Ledger,
    since: float,
    until: float,
    *,
    fields: Collection[str] = AMOUNT_FIELDS,
    silence: Tariffs | None = None,
    pooled: bool = False,
    groups: EveryAccount | None = None,
) -> dict[Account, Amounts]:
    """Return each account's total over a range, whose ends move as `periods.snap` says.

    Fewer `fields` are faster; the others are then meaningless. So is `pooled`, which leaves out
    racks and hosts. `silence` prices the capacity in time for which nothing is stored, in place
    of the ledger's current terms. `groups` may leave accounts out, or join them.
    """
    groups = groups or EveryAccount(ledger)
    with ledger.reading():
        since, until = periods.snap(ledger, since), periods.snap(ledger, until)
        read = [field for field in AMOUNT_FIELDS if field in fields]
        parts = _parts(ledger, since, until, "books_pooled" if pooled else "books", "books_daily")
        source = " UNION ALL ".join(groups.select(*part, read) for part in parts)
        query = f"SELECT account, {schema.summing(AMOUNT_FIELDS, read)} FROM ({source}) GROUP BY 1"
        entries = [
            (groups.account(row[0]), Amounts._make(row[1:])) for row in ledger.db.execute(query)
        ]
        fallen: set[Account] = set()
        peaks: dict[Account, float] = defaultdict(float)
        for period in periods.within(ledger, since, until, dirty=True):
            fresh, changed, lower = groups.unsettled(period)
            entries += changed.items()
            fallen |= lower
            for account, amounts in fresh.items():
                peaks[account] = max(peaks[account], amounts.peak_memory_fraction)
        if fallen:  # the rollups have them wrong until those periods are settled
            entries = [(account, a._replace(peak_memory_fraction=0)) for account, a in entries]
            query = (
                f"SELECT account, max(peak_memory_fraction) FROM {parts[0][0]} JOIN periods "
                "ON start = period WHERE period >= ? AND period < ? AND NOT dirty GROUP BY 1"
            )
            settled = [(ledger.accounts[n], p) for n, p in ledger.db.execute(query, (since, until))]
            entries += [(a, Amounts(peak_memory_fraction=p)) for a, p in (*peaks.items(), *settled)]
        entries += silent_capacity(ledger, since, until, silence or ledger.tariffs())
    return tidied(groups.merged(entries, pooled=pooled))


def can_pool(dimensions: Iterable[str]) -> bool:
    """Tell whether some dimensions leave racks and hosts out."""
    return not {"rack", "host"}.intersection(dimensions)


def tidied(totals: dict[KeyT, Amounts]) -> dict[KeyT, Amounts]:
    """Drop what corrections have cancelled."""
    cleaned = ((key, tidy(amounts)) for key, amounts in totals.items())
    return {key: amounts for key, amounts in cleaned if any(amounts[:-1])}


def silent_capacity(
    ledger: Ledger, since: int, until: int, tariffs: Tariffs
) -> Iterator[tuple[Account, Amounts]]:
    """Yield what capacity cost in the part of a range, up to now, that has no stored period."""
    if tariffs.terms.capacity:
        now = ledger.clock()
        for low, high in periods.holes(ledger, since, until):
            if low < now:
                yield from price_silence(tariffs, low, min(high, now)).items()


def totals(
    ledger: Ledger, since: float, until: float, by: Sequence[str] = (), where: Where = EVERYTHING
) -> dict[Key, Amounts]:
    """Return totals over a range, by any fields of Account."""
    found = by_account(ledger, since, until, pooled=can_pool((*by, *where)))
    return group(found.items(), by, where)


def by_period(
    ledger: Ledger, since: float, until: float, by: Sequence[str] = (), where: Where = EVERYTHING
) -> Iterator[tuple[Period, dict[Key, Amounts]]]:
    """Yield each stored period that starts in a range, in order, with its totals.

    By rack or host this reads every host's rows, so keep the range short in a large fleet.
    """
    table = "books_pooled" if can_pool((*by, *where)) else "books"
    for period in periods.within(ledger, since, until):
        totals = group(books.current(ledger, period, table).items(), by, where)
        yield period, totals if table == "books" else tidied(totals)


def latencies(
    ledger: Ledger,
    since: float,
    until: float,
    by: Sequence[str] = (),
    where: Where = EVERYTHING,
    key: KeyOf = key_of,
    among: Collection[int] | None = None,
) -> dict[Key, Latency]:
    """Return merged histograms over a range. They are not kept by host, rack or plan.

    It is faster with `among`, from `with_same_workloads`.
    """
    if {"host", "rack", "plan"} & {*by, *where}:
        return {}
    sums: dict[tuple[int, int, int], int] = defaultdict(int)
    with ledger.reading():
        since, until = periods.snap(ledger, since), periods.snap(ledger, until)
        for table, low, high in _parts(ledger, since, until, "latency", "latency_daily"):
            query = f"SELECT * FROM {table} WHERE period >= ? AND period < ? AND metric != ?"
            if among is not None:
                query += f" AND +account IN ({', '.join(map(str, among))})"
            for row in ledger.db.execute(query, (low, high, LatencyMetric.TPOT)):
                sums[row[1:4]] += int.from_bytes(row[4], "little")
        for entry in latency.journal(ledger):
            if since <= entry[0] < until and entry[2] != LatencyMetric.TPOT:
                sums[entry[1:4]] += int.from_bytes(entry[4], "little")
        bounds = latency.all_bounds(ledger)
        accounts = {number: ledger.accounts[number] for number, _, _ in sums}

        fronted = any(metric >= LatencyMetric.FRONTEND_TTFT for _, metric, _ in sums)
        pooled = latency.pooled_accounts(ledger).values() if fronted else ()
        working = {_deployment(account) for account in pooled if account.accelerator}

    # A frontend's figures give way to its workers'. One whose own tenant has none fronts any's.
    direct = {
        (_deployment(accounts[n]), metric) for n, metric, _ in sums if metric <= LatencyMetric.ITL
    }
    direct |= {(deployment[:1], metric) for deployment, metric in direct}
    # Pods have their controller's name, and a router before them has their model's.
    direct |= {
        ((accounts[n].model,), metric)
        for n, metric, _ in sums
        if metric <= LatencyMetric.ITL and accounts[n].value("namespace")
    }
    wanted = selector(where)
    merged: dict[tuple[Key, int, int], int] = defaultdict(int)
    for (number, metric, layout), packed in sums.items():
        account, kind = accounts[number], metric % LatencyMetric.FRONTEND_TTFT
        own = _deployment(account)
        if wanted(account) and (
            metric == kind or (own if own in working else own[:1], kind) not in direct
        ):
            merged[key(account, by), kind, layout] += packed
    found: dict[Key, list[dict[tuple[float, ...], tuple[int, ...]]]] = defaultdict(lambda: [{}, {}])
    for (values, kind, layout), packed in merged.items():
        found[values][kind][bounds[layout]] = latency.unpack(packed, len(bounds[layout]) + 1)
    return {values: Latency(*pair) for values, pair in found.items()}


def with_same_workloads(ledger: Ledger, where: Where) -> list[int]:
    """Return the ids of the accounts on which the latency of those that match can depend."""
    accounts, wanted = latency.pooled_accounts(ledger), selector(where)
    names = {account.workload for account in accounts.values() if wanted(account)}
    return [number for number, account in accounts.items() if account.workload in names]


def _deployment(account: Account) -> tuple[str, ...]:
    return account.workload, *tenant_of(account)


def _parts(
    ledger: Ledger, since: int, until: int, table: str, daily: str
) -> list[tuple[str, int, int]]:
    """Cover a range with whole days from the rollup, and the rest from the table itself."""
    first, last = periods.ceiling(since, DAY), periods.floor(until, DAY)
    if not periods.within(ledger, until, periods.ceiling(until, DAY)):
        last = periods.ceiling(until, DAY)
    if first >= last:
        return [(table, since, until)]
    return [(table, since, first), (daily, first, last), (table, last, until)]

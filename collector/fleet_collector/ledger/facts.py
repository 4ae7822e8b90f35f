"""Imported facts and gaps. They are stored as they came, and cut to what they win when read.

So the result depends on what the ledger holds, and never on the order in which it came.
"""

import hashlib
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import groupby, pairwise
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from fleet_collector.ledger import bodies
from fleet_collector.ledger.coverage import LIVE, Claim, Claims
from fleet_collector.ledger.periods import Period, listed, touched
from fleet_collector.ledger.schema import AGENTS, LISTED, PERIOD
from fleet_collector.ledger.store import Ledger
from fleet_core.ranges import Ranges
from fleet_cost.columns import Ints, by_key, groups, integers, run_starts
from fleet_cost.fact_columns import FactColumns
from fleet_cost.facts import Fact, coarsened, cut, outside
from fleet_cost.usage import Series

# Facts under their labels.
Labelled = list[tuple[Series, list[Fact]]]

# What the column `gap` says of a row: readings, a gap, or a job's time on no device in particular.
READINGS, GAP, ALLOCATED = range(3)
_STORED = """
SELECT period, host, gap, precedence, batch, start_ms, end_ms, body, facts
FROM facts JOIN batches ON batches.id = batch JOIN bodies ON bodies.id = body
WHERE state = 'booked'"""
_ARCHIVED = "SELECT period, host, gap, batch, start_ms, end_ms, body, facts FROM {}"
_WANTED = f"period {LISTED} AND gap BETWEEN ? AND ?"
_BATCHES = "SELECT count(*) FROM batches WHERE state = 'booked' AND until > ? AND since < ?"
_ADD_BODY = """
INSERT INTO bodies VALUES (NULL, ?, ?, ?)
ON CONFLICT (digest) DO UPDATE SET uses = uses + excluded.uses"""
_ADD = "INSERT INTO facts VALUES (?, ?, {}, (SELECT id FROM bodies WHERE digest = ?), {}, ?, ?)"


class WonFacts(NamedTuple):
    """The stored facts that count in a run of periods, each cut to its period."""

    series: list[Series]  # by `facts.series`
    facts: FactColumns
    period: Ints  # each one's place in the run
    longest_ms: Ints  # of the readings of its host in that period, before they were cut
    # By period and host: its devices while an agent reported, where other sources show them.
    live_devices: dict[tuple[int, str], int]

    def labelled(self) -> dict[int, dict[str, Labelled]]:
        """Return the facts by period and host."""
        found: dict[int, dict[str, Labelled]] = defaultdict(lambda: defaultdict(list))
        for period, number, facts in _gathered(self.facts, self.period):
            found[period][self.series[number].host].append((self.series[number], facts))
        return found


def _gathered(facts: FactColumns, group: Ints) -> Iterator[tuple[int, int, list[Fact]]]:
    """Yield the Facts of each group and series, in that order."""
    order = np.lexsort((facts.series, group))
    rows = facts[order].rows()
    firsts = np.flatnonzero(run_starts(group[order], facts.series[order]))
    spans = pairwise([*firsts.tolist(), len(rows)])
    keys = group[order[firsts]].tolist(), facts.series[order[firsts]].tolist()
    return zip(*keys, (rows[start:end] for start, end in spans), strict=True)


def _unpacked(ledger: Ledger, facts: FactColumns, place: Ints) -> dict[int, Labelled]:
    """Return the Facts of each body, from what `bodies.unpack` gave."""
    found: dict[int, Labelled] = defaultdict(list)
    for body, number, each in _gathered(facts, place):
        found[body].append((ledger.series[number], each))
    return found


def store(
    ledger: Ledger,
    batch: int,
    kind: int,
    facts: FactColumns,
    node: str = "",
    only: int | None = None,
) -> dict[int, int]:
    """Store facts whole, under each period that they touch or `only` under one.

    The same ones take room only once. Their series are the ledger's ids, and name their hosts
    unless a scheduler's `node` is given. Return their last `end_ms`, by the start of the period.
    """
    if not len(facts):
        return {}
    first, number = groups(facts.series)
    numbers = facts.series[first].tolist()
    ledger.db.executemany(f"INSERT OR IGNORE INTO batch_series VALUES (?, {batch})", zip(numbers))
    hosts: dict[str, int] = {}
    names = (node or ledger.series[n].host for n in numbers)
    ranks = integers([hosts.setdefault(name, len(hosts)) for name in names])
    rows, period = touched(ledger, facts.start_ms, facts.end_ms)
    if only is not None:
        rows, period = rows[period == only], period[period == only]
    host = ranks[number[rows]]
    order = by_key(period // PERIOD * len(hosts) + host)
    rows, period, host = rows[order], period[order], host[order]
    firsts = np.flatnonzero(run_starts(period, host))

    header, records = bodies.pack(facts)
    data = records.take(rows).view("u1").data
    edges = np.append(firsts, len(rows)) * records.itemsize
    packed = [header + data[start:end] for start, end in pairwise(edges.tolist())]
    digests = [hashlib.sha256(body).digest()[:16] for body in packed]
    distinct = dict(zip(digests, packed, strict=True))
    uses = Counter(digests).items()
    ledger.db.executemany(_ADD_BODY, [(digest, count, distinct[digest]) for digest, count in uses])
    ends = np.maximum.reduceat(facts.end_ms[rows], firsts)
    entries = zip(
        period[firsts].tolist(),
        map(list(hosts).__getitem__, host[firsts].tolist()),
        digests,
        np.minimum.reduceat(facts.start_ms[rows], firsts).tolist(),
        ends.tolist(),
        strict=True,
    )
    ledger.db.executemany(_ADD.format(batch, kind), entries)
    begins = np.flatnonzero(run_starts(period[firsts]))
    latest = np.maximum.reduceat(ends, begins)
    return dict(zip(period[firsts[begins]].tolist(), latest.tolist(), strict=True))


def delete(ledger: Ledger, condition: str, *values: object) -> int:
    """Delete the rows of `facts` that meet a condition. Return how many there were."""
    query = f"DELETE FROM facts WHERE {condition} RETURNING body"
    bodies = ledger.db.execute(query, values).fetchall()
    ledger.db.executemany("UPDATE bodies SET uses = uses - 1 WHERE id = ?", bodies)
    ledger.db.executemany("DELETE FROM bodies WHERE id = ? AND NOT uses", bodies)
    return len(bodies)


def coarsen(ledger: Ledger, period: int, batch: int, step_ms: int) -> None:
    """Store a batch's readings of a period in fewer facts, and in one row for each host."""
    condition = "period = ? AND batch = ? AND NOT gap"
    query = f"SELECT facts FROM facts JOIN bodies ON id = body WHERE {condition}"
    facts, place = bodies.unpack([body for (body,) in ledger.db.execute(query, (period, batch))])
    delete(ledger, condition, period, batch)
    fewer = ((n, coarsened(each, step_ms)) for _, n, each in _gathered(facts, 0 * place))
    store(ledger, batch, READINGS, FactColumns.of(fewer), only=period)


def booked(ledger: Ledger) -> dict[int, int]:
    """Return the precedence of each batch whose facts count."""
    return dict(ledger.db.execute("SELECT id, precedence FROM batches WHERE state = 'booked'"))


def _stored(ledger: Ledger, periods: Sequence[Period], first: int, last: int) -> list[Any]:
    """Return the fields of a _Row for some periods' facts, from one kind up to another."""
    values, span = (listed(periods), first, last), (periods[0].start, periods[-1].end)
    with ledger.reading():
        rows = ledger.db.execute(f"{_STORED} AND {_WANTED}", values).fetchall()
        if archived := ledger.archive.query("facts", *span, f"{_ARCHIVED} WHERE {_WANTED}", values):
            ranks = booked(ledger)
            rows += [(*row[:3], ranks[row[3]], *row[3:]) for row in archived if row[3] in ranks]
            rows.sort(key=itemgetter(0, 1, 4, 7))
    return rows


def allocated(ledger: Ledger, periods: Sequence[Period]) -> dict[int, dict[str, Labelled]]:
    """Return the allocations by period's start and node, those that count first being first."""
    found: dict[int, dict[str, Labelled]] = defaultdict(lambda: defaultdict(list))
    if rows := sorted(_stored(ledger, periods, ALLOCATED, ALLOCATED), key=lambda row: -row[3]):
        for place, labelled in _unpacked(ledger, *bodies.unpack([r[-1] for r in rows])).items():
            found[rows[place][0]][rows[place][1]] += labelled
    return found


class _Row(NamedTuple):
    """A row of `facts`, with its batch's precedence and its body."""

    period: int
    host: str
    gap: int
    precedence: int
    batch: int
    start_ms: int
    end_ms: int
    body: int
    packed: bytes


def within(
    ledger: Ledger, periods: Sequence[Period], *, gaps: bool = True, prune: bool = False
) -> WonFacts | None:
    """Return the facts in a run of periods, less what better claims hold, if any are stored.

    `prune` deletes the gaps that agents have filled since.
    """
    if not (rows := _stored(ledger, periods, READINGS, GAP if gaps else READINGS)):
        return None
    starts, hosts, kinds, *_, packed = zip(*rows, strict=True)
    facts, row = bodies.unpack(packed)
    period_of_row = np.searchsorted([period.start for period in periods], starts)
    ranks = {host: rank for rank, host in enumerate(dict.fromkeys(hosts))}
    first, cell_of_row = groups(period_of_row, integers([ranks[host] for host in hosts]))
    cell, longest_ms = cell_of_row[row], np.zeros(len(first), np.int64)
    np.maximum.at(longest_ms, cell, (facts.end_ms - facts.start_ms) * ~np.isnan(facts.utilization))

    # Nothing can displace the readings of a host that one import has to itself.
    shared = _shared_hosts(ledger, periods, rows)
    disputed = np.array(kinds, bool) | np.array([host in shared for host in hosts])
    doubtful, places = facts[disputed[row]], row[disputed[row]]
    if len(doubtful):
        facts, cell = facts[~disputed[row]], cell[~disputed[row]]
    edges = (
        integers([(period.start, period.end) for period in periods])[period_of_row[first]] * 1000
    )
    facts = facts.clip(edges[:, 0][cell], edges[:, 1][cell])
    firsts, numbers = groups(facts.series)
    series = {ledger.series[n]: place for place, n in enumerate(facts.series[firsts].tolist())}
    facts, live_devices = replace(facts, series=numbers), {}
    if len(doubtful):
        stated, won = _unpacked(ledger, doubtful, places), []
        order = sorted(
            stated, key=lambda n: (cell_of_row[n], kinds[n], packed[n][: bodies.HEADER_SIZE], n)
        )
        for at, same in groupby(order, cell_of_row.item):
            period = int(period_of_row[first[at]])
            given = [(_Row._make(rows[n]), stated[n]) for n in same]
            labelled, devices = _contest(ledger, periods[period], given, prune=prune)
            won += [(at, series.setdefault(each, len(series)), own) for each, own in labelled]
            if devices:
                live_devices[period, hosts[first[at]]] = devices
        facts = FactColumns.concatenate([facts, FactColumns.of(each[1:] for each in won)])
        cell = np.append(cell, integers([at for at, _, own in won for _ in own]))
    return WonFacts(list(series), facts, period_of_row[first][cell], longest_ms[cell], live_devices)


def _shared_hosts(ledger: Ledger, periods: Sequence[Period], rows: list[_Row]) -> set[str]:
    """Return the hosts on whose devices more than one source has claims, over some rows' time."""
    live = any(period.live for period in periods)
    span = min(map(itemgetter(5), rows)) / 1000, max(map(itemgetter(6), rows)) / 1000
    if not live and ledger.db.execute(_BATCHES, span).fetchone()[0] <= 1:
        return set()
    shared = set()
    for host, group in groupby(sorted(rows, key=itemgetter(1)), itemgetter(1)):
        *_, starts, ends, _, _ = zip(*group, strict=True)
        claims = Claims(ledger, host, min(starts), max(ends), runs=live)
        if len({claim.batch for claim in claims.present}) > 1:
            shared.add(host)
    return shared


def _contest(
    ledger: Ledger, period: Period, given: list[tuple[_Row, Labelled]], *, prune: bool
) -> tuple[Labelled, int]:
    """Return what counts of one host's facts in a period, and its devices as `_recounted` does."""
    host, edges = given[0][0].host, (period.start * 1000, period.end * 1000)
    span = min(row.start_ms for row, _ in given), max(row.end_ms for row, _ in given)
    claims = Claims(ledger, host, *span, runs=bool(period.live))
    stated: Labelled = []
    won: Labelled = []
    for row, labelled in given:
        claim = Claim(not row.gap, row.precedence, row.batch)
        parts = _won(labelled, claim, claims, edges)
        stated, won = stated + labelled, won + parts
        if prune and row.batch == AGENTS and not parts and claims.above(claim) == {LIVE}:
            key = f"(period, host, batch, body) = (?, ?, {AGENTS}, ?)"
            delete(ledger, key, period.start, host, row.body)
    if len({claim.batch for claim in claims.present if claim.batch != AGENTS or period.live}) > 1:
        return _recounted(stated, won, claims, edges)
    return won, 0


def _won(labelled: Labelled, claim: Claim, claims: Claims, edges: tuple[int, int]) -> Labelled:
    """Return the parts of some facts that lie between two times and that no better claim holds."""
    start, end = edges
    better, won = claims.above(claim), []
    devices = {fact.device for _, facts in labelled for fact in facts} if better else ()
    imported = {device: claims.of(device, better - {LIVE}) for device in devices}
    live = {device: claims.of(device, better & {LIVE}) for device in devices}
    for series, facts in labelled:
        if better:
            facts = [fact for fact in facts if not _inside(fact, imported[fact.device])]
            facts = [p for f in facts for p in outside(f, imported[f.device], repeats=True)]
        parts: list[Fact] = []
        for fact in facts:
            if better and live[fact.device]:
                left = Ranges([(fact.start_ms, fact.end_ms)]).clip(start, end)
                parts += cut(fact, left.minus(live[fact.device]))
            elif start <= fact.start_ms and fact.end_ms <= end:
                parts.append(fact)
            elif (low := max(start, fact.start_ms)) < (high := min(end, fact.end_ms)):
                parts += cut(fact, [(low, high)])
        if parts:
            won.append((series, parts))
    return won


def _inside(fact: Fact, taken: Ranges) -> bool:
    """Tell the usual case quickly: a file that repeats another loses each of its rows whole."""
    return len(taken) == 1 and taken[0][0] <= fact.start_ms < fact.end_ms <= taken[0][1]


def _recounted(
    stated: Labelled, won: Labelled, claims: Claims, edges: tuple[int, int]
) -> tuple[Labelled, int]:
    """Give facts the number of devices that all sources together show their host to have had.

    A host-hour price is divided by it, so sources that split a host would each pay for all of it.
    Return that number for the time in which an agent reported, too.
    """
    live = [
        span
        for device, name in claims.devices.own.items()
        if name.uuid != ""
        for span in Ranges.union(r[1:] for r in claims.held[device] if r[0] == LIVE).clip(*edges)
    ]
    spans: dict[int, list[tuple[int, int]]] = defaultdict(list)
    sizes: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for _, facts in won:
        for fact in facts:
            spans[fact.device].append((fact.start_ms, fact.end_ms))
    for series, facts in stated:
        sizes[series.host_devices] += [(fact.start_ms, fact.end_ms) for fact in facts]
    present = live + [span for each in spans.values() for span in Ranges.union(each)]
    starts, ends = sorted(span[0] for span in present), sorted(span[1] for span in present)
    said = [(size, Ranges.union(each)) for size, each in sizes.items()]

    @cache
    def count(start: int, end: int) -> int:
        middle = (start + end) // 2
        seen = bisect_right(starts, middle) - bisect_right(ends, middle)
        return max([seen, *(size for size, when in said if when.holds(middle))])

    recounted: Labelled = []
    for series, facts in won:
        by_size: dict[int, list[Fact]] = defaultdict(list)
        for fact in facts:
            by_size[count(fact.start_ms, fact.end_ms)].append(fact)
        recounted += [(series._replace(host_devices=n), same) for n, same in by_size.items()]
    return recounted, min((count(*span) for span in live), default=0)

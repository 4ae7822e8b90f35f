"""Imported facts and gaps. They are stored as they came, and cut to what they win when read.

So the result depends on what the ledger holds, and never on the order in which it came.
"""

import hashlib
import zlib
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

import msgspec

from fleet_collector.ledger.coverage import LIVE, Claim, Claims
from fleet_collector.ledger.periods import Period
from fleet_collector.ledger.schema import AGENTS
from fleet_collector.ledger.store import Ledger
from fleet_core.ranges import Ranges
from fleet_cost.facts import Fact, coarsened, cut, outside
from fleet_cost.usage import Series

# Facts under their labels.
Labelled = list[tuple[Series, list[Fact]]]

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(list[tuple[int, list[Fact]]]).decode
_IN_PERIOD = """
SELECT host, NOT gap, precedence, batch, start_ms, end_ms, body, facts FROM facts
JOIN batches ON batches.id = batch JOIN bodies ON bodies.id = body
WHERE period = ? AND gap <= ? AND state = 'booked' ORDER BY host"""
_ALLOCATED = 2  # in the column `gap`: a job's time on a host, of no device in particular
_ALLOCATIONS = f"""
SELECT host, facts FROM facts JOIN batches ON batches.id = batch JOIN bodies ON bodies.id = body
WHERE period = ? AND gap = {_ALLOCATED} AND state = 'booked' ORDER BY precedence DESC"""
_BATCHES = "SELECT count(*) FROM batches WHERE state = 'booked' AND until > ? AND since < ?"


class HostFacts(NamedTuple):
    """The stored facts that count for one host in one period."""

    host: str
    labelled: Labelled
    live_devices: int  # how many it had while an agent reported, where other sources show that
    longest_ms: int = 0  # of a reading, before it was cut


def store(
    ledger: Ledger,
    period: int,
    host: str,
    claim: Claim,
    labelled: Labelled,
    *,
    allocated: bool = False,
) -> None:
    """Store the facts that touch a period, whole. The same ones take room only once."""
    numbered = [(ledger.series.id(series), facts) for series, facts in labelled]
    uses = [(number, claim.batch) for number, _ in numbered]
    ledger.db.executemany("INSERT OR IGNORE INTO batch_series VALUES (?, ?)", uses)
    body = _encode(numbered)
    digest = hashlib.blake2b(body, digest_size=16).digest()
    update = "UPDATE bodies SET uses = uses + 1 WHERE digest = ? RETURNING id"
    if held := ledger.db.execute(update, (digest,)).fetchall():
        number = held[0][0]
    else:
        # Most bodies are small, and zlib's usual tables take longer to set up than to use.
        packer = zlib.compressobj(1, wbits=12, memLevel=4)
        insert = "INSERT INTO bodies VALUES (NULL, ?, 1, ?)"
        number = ledger.db.execute(
            insert, (digest, packer.compress(body) + packer.flush())
        ).lastrowid
    start = min([fact.start_ms for _, facts in labelled for fact in facts])
    end = max([fact.end_ms for _, facts in labelled for fact in facts])
    row = (
        period,
        host,
        claim.batch,
        number,
        _ALLOCATED if allocated else not claim.observed,
        start,
        end,
    )
    ledger.db.execute("INSERT INTO facts VALUES (?, ?, ?, ?, ?, ?, ?)", row)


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
    query = (
        f"SELECT host, facts FROM facts JOIN bodies ON id = body WHERE {condition} ORDER BY host"
    )
    rows = ledger.db.execute(query, (period, batch)).fetchall()
    delete(ledger, condition, period, batch)
    for host, group in groupby(rows, itemgetter(0)):
        by_series: dict[int, list[Fact]] = defaultdict(list)
        for _, packed in group:
            for number, facts in _decode(zlib.decompress(packed)):
                by_series[number] += facts
        fewer = [(ledger.series[n], coarsened(facts, step_ms)) for n, facts in by_series.items()]
        store(ledger, period, host, Claim(True, 0, batch), fewer)


def allocated(ledger: Ledger, period: Period) -> dict[str, Labelled]:
    """Return each node's allocations that touch a period, those that count first being first."""
    found: dict[str, Labelled] = defaultdict(list)
    for host, packed in ledger.db.execute(_ALLOCATIONS, (period.start,)):
        stored = _decode(zlib.decompress(packed))
        found[host] += [(ledger.series[number], facts) for number, facts in stored]
    return found


def within(
    ledger: Ledger, period: Period, *, gaps: bool = True, prune: bool = False
) -> Iterator[HostFacts]:
    """Yield each host's facts in a period, less what better claims hold.

    `prune` deletes the gaps that agents have filled since.
    """
    edges = (period.start * 1000, period.end * 1000)
    stored = ledger.db.execute(_IN_PERIOD, (period.start, gaps))
    filled = []
    rivals = (
        period.live or ledger.db.execute(_BATCHES, (period.start, period.end)).fetchone()[0] > 1
    )
    for host, group in groupby(stored, itemgetter(0)):
        rows = list(group)
        span = min(row[4] for row in rows), max(row[5] for row in rows)
        if not rivals and all(row[1] for row in rows):
            span = (0, 0)  # nothing can displace a lone import's readings
        claims = Claims(ledger, host, *span, runs=bool(period.live))
        stated: Labelled = []
        won: Labelled = []
        for _, observed, precedence, batch, _, _, body, packed in rows:
            labelled = [(ledger.series[n], facts) for n, facts in _decode(zlib.decompress(packed))]
            claim = Claim(bool(observed), precedence, batch)
            parts = _won(labelled, claim, claims, edges)
            stated, won = stated + labelled, won + parts
            if batch == AGENTS and not parts and claims.above(claim) == {LIVE}:
                filled.append((host, body))
        read = [f.end_ms - f.start_ms for _, fs in stated for f in fs if f.utilization is not None]
        found = HostFacts(host, won, 0)
        if len({claim.batch for claim in claims.present}) > 1:
            found = _recounted(host, stated, won, claims, edges)
        yield found._replace(longest_ms=max(read, default=0))
    for key in filled if prune else ():
        delete(ledger, f"(period, host, batch, body) = (?, ?, {AGENTS}, ?)", period.start, *key)


def _won(labelled: Labelled, claim: Claim, claims: Claims, edges: tuple[int, int]) -> Labelled:
    """Return the parts of some facts that lie between two times and that no better claim holds."""
    start, end = edges
    better, won = claims.above(claim), []
    devices = {fact.device for _, facts in labelled for fact in facts} if better else ()
    imported = {device: claims.of(device, better - {LIVE}) for device in devices}
    live = {device: claims.of(device, better & {LIVE}) for device in devices}
    for series, facts in labelled:
        if better:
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


def _recounted(
    host: str, stated: Labelled, won: Labelled, claims: Claims, edges: tuple[int, int]
) -> HostFacts:
    """Give facts the number of devices that all sources together show their host to have had.

    A host-hour price is divided by it, so sources that split a host would each pay for all of it.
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
    return HostFacts(host, recounted, min((count(*span) for span in live), default=0))

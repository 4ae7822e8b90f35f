"""Which source holds which time of each device, and the one rule for time that several hold."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from fleet_collector.ledger import streams
from fleet_collector.ledger.devices import UUID_LENGTH
from fleet_collector.ledger.schema import AGENTS, LONG_MS
from fleet_collector.ledger.store import Ledger
from fleet_core.ranges import Ranges
from fleet_cost.usage import Series

_DEVICES = "device IN (SELECT value FROM json_each(:ids))"
# Two searches, so that neither reads all of a device's later rows.
_ROWS = f"""
SELECT device, batch, gap, precedence, start_ms, end_ms, series FROM (
    SELECT * FROM coverage WHERE {_DEVICES}
    AND end_ms > :start AND end_ms <= :end + {LONG_MS} AND start_ms < :end
    UNION ALL
    SELECT * FROM coverage INDEXED BY long_coverage WHERE {_DEVICES}
    AND end_ms - start_ms > {LONG_MS} AND end_ms > :end + {LONG_MS} AND start_ms < :end
) JOIN batches ON id = batch WHERE state = 'booked' OR batch = :also"""


class Claim(NamedTuple):
    """A source's hold on some time. The greater of two claims wins.

    Readings beat gaps; then agents beat imports, and an import beats a later one unless that
    was told to replace it.
    """

    observed: bool  # False for a gap: time that is billed because its host was up
    precedence: int
    batch: int


LIVE = Claim(True, 2**62, AGENTS)


def _rows(
    ledger: Ledger, devices: Iterable[int], start_ms: int, end_ms: int, also: int = AGENTS
) -> list[tuple[int, Claim, int, int, int]]:
    """Return each stored claim that touches a range: its device, its times and any gap's series."""
    values = {"ids": str(list(devices)), "start": start_ms, "end": end_ms, "also": also}
    rows = ledger.db.execute(_ROWS, values) if start_ms < end_ms else ()
    return [
        (device, Claim(not gap, precedence, batch), start, end, series)
        for device, batch, gap, precedence, start, end, series in rows
    ]


class Claims:
    """The claims on one host's devices in a range of time."""

    def __init__(
        self,
        ledger: Ledger,
        host: str,
        start_ms: int,
        end_ms: int,
        *,
        also: int = AGENTS,
        runs: bool = True,
    ) -> None:
        """`also` is a batch to include though it is unfinished. `runs` reads agents' open runs."""
        self.devices = ledger.devices.of(host)
        self.held: dict[int, list[tuple[Claim, int, int]]] = defaultdict(list)
        self.rows = _rows(ledger, self.devices.names, start_ms, end_ms, also)
        for device, claim, start, end, _ in self.rows:
            self.held[device].append((claim, start, end))
        for name in {each.host for each in self.devices.names.values()} if runs else ():
            for run in (stream.run for stream in streams.load(ledger, name) if stream.run):
                if max(run.start_ms, start_ms) < min(run.end_ms, end_ms):
                    for device in self.devices.names.keys() & run.devices:
                        self.held[device].append((LIVE, run.start_ms, run.end_ms))
        self.present = {claim for held in self.held.values() for claim, _, _ in held}

    def of(self, device: int, claims: set[Claim]) -> Ranges:
        """Return the time of a device, under any of its names, that some claims hold."""
        twins = self.devices.twins(self.devices.names[device]) if claims & self.present else ()
        held = (each for twin in twins for each in self.held.get(twin, ()))
        return Ranges.union((start, end) for claim, start, end in held if claim in claims)

    def above(self, claim: Claim) -> set[Claim]:
        """Return the claims that beat one."""
        return {other for other in self.present if other > claim}


def add(ledger: Ledger, device: int, claim: Claim, ranges: Ranges) -> None:
    """Record that a claim holds some of a device's time."""
    key = (device, claim.batch, not claim.observed)
    near = ledger.db.execute(
        "DELETE FROM coverage WHERE device = ? AND batch = ? AND gap = ? AND NOT series "
        "AND end_ms >= ? AND start_ms <= ? RETURNING start_ms, end_ms",
        (*key, ranges[0][0], ranges[-1][1]),
    ).fetchall()
    rows = [(*key, *each) for each in Ranges.union([*near, *ranges])]
    ledger.db.executemany("INSERT INTO coverage VALUES (?, ?, ?, ?, ?, 0)", rows)


def close_run(ledger: Ledger, stream: streams.Stream) -> None:
    """Move a stream's run into the coverage table. The caller saves the stream."""
    if run := stream.run:
        for device in run.devices if run.start_ms < run.end_ms else ():
            add(ledger, device, LIVE, Ranges([(run.start_ms, run.end_ms)]))
        stream.run = None


def live_after(ledger: Ledger, devices: set[int], time_ms: int) -> bool:
    """Tell whether agents hold any time of some devices after a moment."""
    query = f"SELECT 1 FROM coverage WHERE {_DEVICES} AND end_ms > :time AND NOT (batch OR gap)"
    return bool(ledger.db.execute(query, {"ids": str(list(devices)), "time": time_ms}).fetchall())


def extents(ledger: Ledger, since: float, until: float) -> dict[str, tuple[float, float]]:
    """Return the first and last second that is held of each host that has some time in a range."""
    query = (
        "SELECT host, min(start_ms) / 1e3, max(end_ms) / 1e3 FROM devices "
        "JOIN coverage ON device = devices.id JOIN batches ON batches.id = batch "
        "WHERE end_ms > ? * 1000 AND start_ms < ? * 1000 AND state = 'booked' GROUP BY host"
    )
    found = {host: (first, last) for host, first, last in ledger.db.execute(query, (since, until))}
    for host, run in streams.runs(ledger):
        first, last = found.get(host, (run.start_ms / 1e3, 0))
        found[host] = (min(first, run.start_ms / 1e3), max(last, run.end_ms / 1e3))
    return found


def by_host(ledger: Ledger, since: int, until: int) -> dict[str, tuple[str, str, Ranges]]:
    """Return each host's site, its least UUID if any, and its billed seconds in a range."""
    query = f"""
        SELECT host, max(ifnull(site, '')), min(iif(length(uuid) >= {UUID_LENGTH}, uuid, NULL)),
            start_ms, end_ms
        FROM devices JOIN coverage ON device = devices.id JOIN batches ON batches.id = batch
        WHERE end_ms > ? * 1000 AND start_ms < ? * 1000 AND state = 'booked'
        GROUP BY host, start_ms, end_ms"""
    rows = ledger.db.execute(query, (since, until)).fetchall()
    query = "SELECT id, ifnull(site, ''), iif(length(uuid) >= ?, uuid, NULL) FROM devices"
    names = {row[0]: row[1:] for row in ledger.db.execute(query, (UUID_LENGTH,))}
    for host, run in streams.runs(ledger):
        rows += [(host, *names[device], run.start_ms, run.end_ms) for device in run.devices]
    held = defaultdict(list)
    for host, site, card, start, end in rows:
        if (span := (max(since, start // 1000), min(until, end // 1000)))[0] < span[1]:
            held[host].append((site, card, span))
    return {
        host: (
            max(site for site, _, _ in own),
            min((card for _, card, _ in own if card), default=""),
            Ranges.union(span for _, _, span in own),
        )
        for host, own in held.items()
    }


def reach_ms(ledger: Ledger, host: str) -> int:
    """Return when a host's last reading ended, from any source."""
    query = (
        "SELECT max((SELECT end_ms FROM coverage WHERE device = devices.id AND NOT gap "
        "ORDER BY end_ms DESC LIMIT 1)) FROM devices WHERE host = ? COLLATE NOCASE"
    )
    stored = ledger.db.execute(query, (host,)).fetchone()[0] or 0
    return max([stored, *(stream.last_ms for stream in streams.load(ledger, host))])


def imported_fleet(ledger: Ledger) -> list[tuple[Series, int]]:
    """Return the series that imports have used, oldest first, each with its host's like devices."""
    query = """
        SELECT series.id, count(DISTINCT ifnull(number, uuid)) FROM series_in_use AS series
        JOIN devices ON devices.host = series.host COLLATE NOCASE AND name = accelerator
        WHERE imported GROUP BY 1"""
    return [(ledger.series[number], count) for number, count in ledger.db.execute(query)]


def reported_twice(ledger: Ledger, since: float, until: float) -> Iterator[str]:
    """Yield a warning for each two hosts that reported one card for the same time in a range."""
    start, end = round(since * 1000), round(until * 1000)
    if not (names := ledger.devices.shared_between_hosts()):
        return
    rows = _rows(ledger, names, start, end)
    held = [(low, high, device) for device, claim, low, high, _ in rows if claim.observed]
    for _, run in streams.runs(ledger):
        held += [(run.start_ms, run.end_ms, device) for device in run.devices if device in names]
    reach: dict[tuple[str, str], tuple[int, str]] = {}  # how far each card is held, and by whom
    doubled = defaultdict(set)
    for low, high, device in sorted(held):
        name = names[device]
        held_until, host = reach.get(name.card, (0, name.host))
        if host != name.host and max(low, start) < min(high, held_until, end):
            doubled[min(host, name.host), max(host, name.host)].add(str(name.uuid))
        reach[name.card] = max((held_until, host), (high, name.host))
    for (host, other), cards in sorted(doubled.items()):
        more = f" and {len(cards) - 1} more" if len(cards) > 1 else ""
        yield (
            f"{host} and {other} both reported device {min(cards)}{more} for the "
            "same time, which is billed once. Give the machine one name in every source."
        )

"""The one way into the ledger, for every source's facts."""

from collections import defaultdict

from msgspec import Struct

from fleet_collector.ledger import batches, books, coverage, facts, jobs, peaks, periods, usage
from fleet_collector.ledger.coverage import LIVE, Claim, Claims
from fleet_collector.ledger.facts import Labelled
from fleet_collector.ledger.schema import AGENTS
from fleet_collector.ledger.store import Ledger
from fleet_core.errors import InputError
from fleet_core.ranges import Ranges
from fleet_cost.fact_columns import FactColumns
from fleet_cost.facts import Fact, add_up, busiest, cut, outside
from fleet_cost.jobs import JobUse
from fleet_cost.usage import Series, Usage, add

_Held = dict[int, list[tuple[Series, list[Fact], Usage]]]  # jobs' facts and their sums, by period


class Booked(Struct, gc=False):
    """What came of some facts. Seconds are device-seconds, and are not counted for `new` time."""

    usages: list[Usage]  # for agents' readings, what each list of facts added
    won_s: float = 0.0
    lost_s: float = 0.0  # to a better source, or because this one had given that time before


class Booking:
    """Books one source's facts inside one transaction. End it with `flush`.

    Agents' readings are summed at once, since nothing displaces them. All other facts are stored
    as they are, so that later data can take exactly the device and time that it covers.
    """

    def __init__(self, ledger: Ledger, batch: int = AGENTS) -> None:
        self._ledger = ledger
        self._batch = batches.get(ledger, batch)
        if self._batch.state == "undone":
            raise InputError(f"batch {batch} was undone meanwhile, so nothing is booked")
        self._sums: dict[tuple[int, int], Usage] = {}
        self._peaks: dict[tuple[int, int], tuple[float, ...]] = {}
        self._jobs: dict[tuple[int, int, int], JobUse] = {}
        self._latest: dict[int, float] = {}
        # Facts to store, all at once. The lists are by their kind, each with its series' id.
        self._listed: dict[int, list[tuple[int, list[Fact]]]] = defaultdict(list)
        self._columns: list[FactColumns] = []

    def book(
        self, host: str, labelled: Labelled, *, gap: bool = False, new: bool = False
    ) -> Booked:
        """Book facts about one host.

        `gap` marks time that is billed without having been observed. `new` promises that the facts
        all have one time, that it is new to the ledger, and that the caller records its coverage.
        """
        claim, won_s, lost_s = LIVE, 0.0, 0.0
        if not new:
            claim = self._batch.claim(gap=gap)
            spans: dict[int, list[tuple[int, int]]] = defaultdict(list)
            for _, each in labelled:
                for fact in each:
                    spans[fact.device].append((fact.start_ms, fact.end_ms))
            wanted = {device: Ranges.union(each) for device, each in spans.items()}
            repeats, won_s, lost_s = self._claim(host, wanted, claim)
            if repeats:
                labelled = [(series, _without(each, repeats)) for series, each in labelled]
        if new or claim == LIVE:
            held: _Held = defaultdict(list)
            usages = [self._sum(series, each, held, aligned=new) for series, each in labelled]
            if held:
                self._add_jobs(held)
            return Booked(usages, won_s, lost_s)
        self._listed[facts.GAP if gap else facts.READINGS] += self._numbered(labelled)
        return Booked([], won_s, lost_s)

    def book_columns(self, host: str, readings: FactColumns) -> Booked:
        """Book an import's readings of one host. Their series are the ledger's ids."""
        repeats, won_s, lost_s = self._claim(host, readings.time_by_device(), self._batch.claim())
        if repeats:
            rows = zip(readings.series.tolist(), readings.rows(), strict=True)
            readings = FactColumns.of((n, _without([fact], repeats)) for n, fact in rows)
        self._columns.append(readings)
        return Booked([], won_s, lost_s)

    def allocate(self, node: str, labelled: Labelled) -> None:
        """Book the time for which a scheduler gave jobs some of a node's devices."""
        spans = [fact for _, each in labelled for fact in each]
        since, until = min(f.start_ms for f in spans) / 1000, max(f.end_ms for f in spans) / 1000
        batches.extend(self._ledger, self._batch.id, since, until, sum(f.seconds for f in spans))
        self._store(facts.ALLOCATED, FactColumns.of(self._numbered(labelled)), node)

    def hold(self, device: int, start_ms: int, end_ms: int) -> None:
        """Claim a device's time without facts, so that what others give for it counts once."""
        coverage.add(self._ledger, device, self._batch.claim(), Ranges([(start_ms, end_ms)]))

    def flush(self) -> None:
        """Write what was gathered, and mark its periods for pricing."""
        while self._listed:
            kind, numbered = self._listed.popitem()
            self._store(kind, FactColumns.of(numbered))
        if self._columns:
            self._store(facts.READINGS, FactColumns.concatenate(self._columns))
            self._columns = []
        if self._sums:
            books.settle_caused(self._ledger, self._latest)
        usage.add(self._ledger, self._sums)
        peaks.add(self._ledger, self._peaks)
        if self._jobs:
            jobs.add(self._ledger, sorted(self._jobs.items()))
        if self._batch.state == "booked":
            terms = None if self._batch.id == AGENTS else self._batch.terms
            periods.touch(self._ledger, self._latest, imported_under=terms)
        self._sums, self._peaks, self._jobs, self._latest = {}, {}, {}, {}

    def _claim(
        self, host: str, wanted: dict[int, Ranges], claim: Claim
    ) -> tuple[dict[int, Ranges], float, float]:
        """Record coverage. Return any time that this source gave before, and the score."""
        if not wanted:
            return {}, 0.0, 0.0
        start, end = min(r[0][0] for r in wanted.values()), max(r[-1][1] for r in wanted.values())
        ledger, imported = self._ledger, claim.batch != AGENTS
        claims = Claims(ledger, host, start, end, also=claim.batch, runs=imported)
        before = {device: claims.of(device, {claim}) for device in wanted}
        better, won_ms = claims.above(claim), 0
        for device, ranges in wanted.items():
            coverage.add(ledger, device, claim, ranges)
            won_ms += ranges.minus(before[device]).minus(claims.of(device, better)).size
        given_ms = sum(ranges.size for ranges in wanted.values())
        fresh_ms = sum(ranges.minus(before[device]).size for device, ranges in wanted.items())
        if imported:
            seconds = fresh_ms / 1000 * claim.observed
            batches.extend(ledger, claim.batch, start / 1000, end / 1000, seconds)
        return before if fresh_ms < given_ms else {}, won_ms / 1000, (given_ms - won_ms) / 1000

    def _sum(self, series: Series, given: list[Fact], held: _Held, *, aligned: bool) -> Usage:
        whole, number = add_up(given), self._ledger.series.id(series)
        if aligned or len({(fact.start_ms, fact.end_ms) for fact in given}) == 1:
            # As a rule they are side by side, inside one period, and observed throughout.
            start_ms, end_ms = given[0].start_ms, given[0].end_ms
            start, end = periods.edges(self._ledger, start_ms / 1000)
            if end_ms <= end * 1000 and not whole.unobserved_s:
                seconds, busy = (end_ms - start_ms) / 1000, whole.busy_s
                peak = (busy / seconds, seconds) if busy or whole.idle_s else None
                self._add((start, number), whole, peak)
                if given[0].job:
                    held[start].append((series, given, whole))
                self._reach(start, end_ms)
                return whole
        for (start, end), touching in self._by_period(given).items():
            edges = Ranges([(start * 1000, end * 1000)])
            inside = [p for f in touching for p in cut(f, edges.clip(f.start_ms, f.end_ms))]
            self._add((start, number), part := add_up(inside), busiest(touching))
            if given[0].job:
                held[start].append((series, inside, part))
        return whole

    def _add(self, key: tuple[int, int], part: Usage, peak: tuple[float, ...] | None) -> None:
        self._sums[key] = add(self._sums[key], part) if key in self._sums else part
        if peak:
            held = self._peaks.get(key)
            self._peaks[key] = tuple(map(max, peak, held)) if held else peak

    def _add_jobs(self, held: _Held) -> None:
        for start, given in held.items():
            for job, series, use in jobs.parts_of(self._ledger, given):
                key = (start, job, self._ledger.series.id(series))
                self._jobs[key] = self._jobs[key].plus(use) if key in self._jobs else use

    def _reach(self, period: int, end_ms: int) -> None:
        if end_ms / 1000 > self._latest.get(period, 0):
            self._latest[period] = end_ms / 1000

    def _numbered(self, labelled: Labelled) -> list[tuple[int, list[Fact]]]:
        return [(self._ledger.series.id(series), each) for series, each in labelled if each]

    def _store(self, kind: int, given: FactColumns, node: str = "") -> None:
        for period, end in facts.store(self._ledger, self._batch.id, kind, given, node).items():
            self._reach(period, end)

    def _by_period(self, given: list[Fact]) -> dict[tuple[int, int], list[Fact]]:
        """Return the facts that touch each period, by its edges."""
        found: dict[tuple[int, int], list[Fact]] = defaultdict(list)
        low = high = 0
        for fact in given:
            if not low <= fact.start_ms < high:
                edges = periods.edges(self._ledger, fact.start_ms / 1000)
                low, high, inside = edges[0] * 1000, edges[1] * 1000, found[edges]
            inside.append(fact)
            end = high // 1000
            while fact.end_ms > end * 1000:
                start, end = periods.edges(self._ledger, end)
                found[start, end].append(fact)
        for (start, _), touching in found.items():
            self._reach(start, max([fact.end_ms for fact in touching]))
        return found


def _without(given: list[Fact], taken: dict[int, Ranges]) -> list[Fact]:
    return [part for fact in given for part in outside(fact, taken[fact.device])]

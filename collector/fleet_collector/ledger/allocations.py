"""Joining a scheduler's accounting to the readings of its hosts, whenever a period is read.

An allocation says how many devices a job had, and never which. It claims no time of any device, so
it is billed only where no source at all covers its host.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

from fleet_collector.ledger import jobs
from fleet_collector.ledger.coverage import Claims
from fleet_collector.ledger.facts import Labelled
from fleet_collector.ledger.jobs import JobPart
from fleet_collector.ledger.periods import Period
from fleet_collector.ledger.store import Ledger
from fleet_core.ranges import Ranges
from fleet_cost.allocations import JobSeconds, allocate, is_held
from fleet_cost.facts import Fact, add_up, cut
from fleet_cost.jobs import JobUse
from fleet_cost.pricing import DUST
from fleet_cost.usage import NO_USAGE, Series, Usage, subtract

Rows = list[tuple[Series, Usage]]

_NAMESAKES = """
SELECT DISTINCT host FROM devices WHERE host = ?1 COLLATE NOCASE OR host = ?2 COLLATE NOCASE
OR ?1 = ?2 AND host COLLATE NOCASE BETWEEN ?1 || '.' AND ?1 || '.~' ORDER BY 1"""


def namesakes(ledger: Ledger, node: str) -> list[str]:
    """Return the ledger's names for a node, which may have a domain that it lacks or lack its."""
    return [host for (host,) in ledger.db.execute(_NAMESAKES, (node, node.partition(".")[0]))]


def last_series(ledger: Ledger, host: str) -> Series | None:
    """Return the newest series that tells of a host's devices."""
    query = "SELECT max(id) FROM series_in_use WHERE host = ? AND accelerator != ''"
    (number,) = ledger.db.execute(query, (host,)).fetchone()
    return ledger.series[number] if number else None


class Join:
    """One period. `changes` turn its usage into that with the holders, and `parts` are theirs."""

    def __init__(self, ledger: Ledger, period: Period, summed: Rows, stored: dict[str, Labelled]):
        self._ledger, self._period, self._stored = ledger, period, stored
        self._edges = period.start * 1000, period.end * 1000
        self._summed: dict[str, Rows] = defaultdict(list)
        for row in summed:
            if row[0].accelerator:
                self._summed[row[0].host].append(row)
        self._holders: dict[int, tuple[Series, Fact]] = {}
        self._with_holders = jobs.hosts_with_holders(ledger, period.start)
        self.changes: Rows = []
        self.parts: list[JobPart] = []

    def add(self, node: str, allocated: Labelled) -> None:
        """Take a node's allocations, those that count first being first."""
        ledger, names = self._ledger, namesakes(self._ledger, node)
        if len({name.lower() for name in names if "." in name}) > 1:  # in several clusters
            sites = {series.site for series, _ in allocated}
            names = [
                n for n in names if (last := last_series(ledger, n)) and last.site in sites
            ] or names
        spans = self._distinct(allocated)
        stored = [each for name in names for each in self._stored.get(name, ())]
        in_facts = Ranges.union((f.start_ms, f.end_ms) for _, facts in stored for f in facts)
        claimed = Ranges.union(
            (start, end)
            for name in names
            for held in Claims(ledger, name, *self._edges).held.values()
            for _, start, end in held
        )
        for job, seconds in _seconds(spans, Ranges([self._edges]).minus(claimed)).items():
            holder, usage = self._holders[job][0], Usage(unobserved_s=seconds)
            self.changes.append((holder, usage))
            self._note(job, holder, usage)
        if summed := [row for name in names for row in self._summed[name]]:
            self._join_sums(names, summed, spans, claimed.minus(in_facts))
        if stored:
            self._join_facts(stored, spans, in_facts)

    def _distinct(self, allocated: Labelled) -> list[Fact]:
        """Return the allocations inside the period, less what another import gave before."""
        given: dict[str, Ranges] = defaultdict(Ranges)
        spans, self._holders = [], {}
        for series, facts in allocated:
            for fact in facts:
                names = _ids(self._ledger, fact)
                new = Ranges([(fact.start_ms, fact.end_ms)]).clip(*self._edges)
                for name in names:
                    new = new.minus(given[name])
                for name in names:
                    given[name].add(fact.start_ms, fact.end_ms)
                for part in cut(fact, new):
                    spans.append(part)
                    self._holders[fact.job or 0] = (series, part)
        return spans

    def _join_sums(self, hosts: list[str], rows: Rows, spans: list[Fact], time: Ranges) -> None:
        """Agents' sums are of the whole period. What an agent says of holders stands."""
        ledger = self._ledger
        if self._with_holders.intersection(hosts):
            rows = [row for row in rows if not is_held(row[0])]
        unseen = [
            f
            for f in spans
            if not jobs.seen_by_agents(ledger, hosts, _ids(ledger, f), self._period.start)
        ]
        self._give(rows, _seconds(unseen, time))

    def _join_facts(self, stored: Labelled, spans: list[Fact], covered: Ranges) -> None:
        """Facts are divided anew whenever a job starts or ends."""
        known = {self._ledger.jobs[f.job].job_id for _, facts in stored for f in facts if f.job}
        spans = [f for f in spans if not known & _ids(self._ledger, f)]
        by_device: dict[tuple[Series, int], list[Fact]] = defaultdict(list)
        for series, facts in stored:
            for fact in facts if series.accelerator else ():
                if not fact.job:
                    by_device[series, fact.device].append(fact)
        for start, end in pairwise(sorted({t for f in spans for t in (f.start_ms, f.end_ms)})):
            if wanted := _seconds(spans, covered.clip(start, end)):
                rows = [
                    (s, add_up(_between(facts, start, end))) for (s, _), facts in by_device.items()
                ]
                self._give(rows, wanted)

    def _give(self, rows: Rows, wanted: dict[int, float]) -> None:
        allocations = [JobSeconds(n, self._ledger.jobs[n].name, s) for n, s in wanted.items()]
        for job, series, usage in allocate(rows, allocations):
            if usage.billed_s <= DUST:
                continue
            if not is_held(series):
                holder = self._holders[job][0]
                self.changes.append((series, subtract(NO_USAGE, usage)))
                series = series._replace(
                    workload=holder.workload, workload_labels=holder.workload_labels, imported=True
                )
                self.changes.append((series, usage))
            self._note(job, series, usage)

    def _note(self, job: int, series: Series, usage: Usage) -> None:
        _, span = self._holders[job]
        devices = span.seconds * 1000 / (span.end_ms - span.start_ms)
        # Nothing shows that its own devices were idle, so it is taken to have worked throughout.
        times = span.start_ms, span.end_ms, span.end_ms
        use = JobUse(usage, *times, devices, devices, devices, bool(usage.busy_s + usage.idle_s))
        self.parts.append((job, series, use))


def _ids(ledger: Ledger, fact: Fact) -> set[str]:
    job = ledger.jobs[fact.job or 0]
    return {job.job_id, job.alias} - {""}


def _between(facts: list[Fact], start: int, end: int) -> Iterator[Fact]:
    for fact in facts:
        if start <= fact.start_ms and fact.end_ms <= end:
            yield fact
        elif (low := max(start, fact.start_ms)) < (high := min(end, fact.end_ms)):
            yield from cut(fact, [(low, high)])


def _seconds(spans: list[Fact], time: Ranges) -> dict[int, float]:
    """Return each job's device-seconds in some time."""
    found: dict[int, float] = defaultdict(float)
    for span in spans:
        for part in cut(span, time.clip(span.start_ms, span.end_ms)):
            found[span.job or 0] += part.seconds
    return found

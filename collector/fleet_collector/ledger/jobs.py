"""Each job's part of the usage. The books never tell jobs apart, so their number costs it nothing.

There is no money here: it is worked out when a job is read, so it follows a reprice.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from fleet_collector.ledger import schema
from fleet_collector.ledger.facts import WonFacts
from fleet_collector.ledger.periods import Period, listed
from fleet_collector.ledger.store import Ledger
from fleet_core.units import DAY
from fleet_cost.columns import groups
from fleet_cost.facts import Fact
from fleet_cost.jobs import JobUse, uses_of
from fleet_cost.usage import NO_USAGE, WORK, Series, Usage
from fleet_cost.usage_columns import as_rows

# A job's id in the ledger, whose time it was booked as, and what it used.
JobPart = tuple[int, Series, JobUse]

_ADDED = Usage._fields[: WORK.start]
_GREATEST = ("peak_memory_fraction", *JobUse._fields[2:])
_ADD = (
    f"INSERT INTO job_usage VALUES ({schema.placeholders(5 + len(_ADDED) + len(_GREATEST))}) "
    "ON CONFLICT DO UPDATE SET first_ms = min(first_ms, excluded.first_ms), "
    + ", ".join(
        [f"{name} = {name} + excluded.{name}" for name in _ADDED]
        + [f"{name} = max({name}, excluded.{name})" for name in _GREATEST]
    )
)
_SUMS = ", ".join([*map("total({})".format, _ADDED), *map("max({})".format, _GREATEST)])
_LISTED = "IN (SELECT value FROM json_each({}))"
_PRUNED_AT_ONCE = 20_000


def parts_of(
    ledger: Ledger, given: Iterable[tuple[Series, list[Fact], Usage]]
) -> Iterator[JobPart]:
    """Yield the use in one host's facts of one period. Each list is one job's, with its sum."""
    by_job = defaultdict(list)
    for series, facts, usage in given:
        number = facts[0].job or 0
        by_job[ledger.jobs[number].identity].append((number, series, facts, usage))
    for same in by_job.values():
        for part, use in zip(same, uses_of([part[2:] for part in same]), strict=True):
            yield part[0], part[1], use


def parts_in(ledger: Ledger, won: WonFacts) -> Iterator[tuple[int, JobPart]]:
    """Yield the use in the stored facts of a run of periods, each with its period's place."""
    if not len(rows := np.flatnonzero(won.facts.job)):
        return
    facts, period = won.facts[rows], won.period[rows]
    first, group = groups(period, facts.series, facts.job)
    lists: list[list[Fact]] = [[] for _ in first]
    for number, fact in zip(group.tolist(), facts.rows(), strict=True):
        lists[number].append(fact)
    sums = as_rows(Usage, facts.add_up(group, len(first)))
    by_host = defaultdict(list)
    keys = period[first].tolist(), facts.series[first].tolist()
    for at, number, own, usage in zip(*keys, lists, sums, strict=True):
        by_host[at, won.series[number].host].append((won.series[number], own, usage))
    for (at, _), given in by_host.items():
        yield from ((at, part) for part in parts_of(ledger, given))


def add(
    ledger: Ledger, uses: Iterable[tuple[tuple[int, int, int], JobUse]], *, of_facts: bool = False
) -> None:
    """Add to jobs' use, by period, job id and series id."""
    rows = [
        (start, of_facts, job, series, use[1], *use.usage[: WORK.start], use.usage[-1], *use[2:])
        for (start, job, series), use in uses
    ]
    ledger.db.executemany(_ADD, rows)


def forget_facts(ledger: Ledger, periods: Iterable[Period]) -> None:
    """Drop what some periods' stored facts gave, since they may have been displaced or undone."""
    delete = f"DELETE FROM job_usage WHERE period {_LISTED.format('?')} AND of_facts"
    ledger.db.execute(delete, (listed(periods),))


def summed(
    ledger: Ledger, settled: Mapping[int, bool], among: Iterable[int] | None = None
) -> Iterator[JobPart]:
    """Yield the use in some periods. Of those that are not `settled`, it is only the agents'."""
    values = {
        "all": json.dumps(list(settled)),
        "unsettled": json.dumps([start for start, done in settled.items() if not done]),
        "among": json.dumps(list(among or ())),
        "low": min(settled),
        "high": max(settled),
    }
    where = f"period {_LISTED.format(':all')}"
    if among is not None:
        where = f"job {_LISTED.format(':among')} AND period BETWEEN :low AND :high AND +{where}"
    query = (
        f"SELECT job, series, min(first_ms), {_SUMS} FROM job_usage WHERE {where} "
        f"AND NOT (of_facts AND period {_LISTED.format(':unsettled')}) GROUP BY 1, 2"
    )
    end = 3 + WORK.start
    for row in ledger.db.execute(query, values):
        usage = Usage._make((*row[3:end], *NO_USAGE[WORK], row[end]))
        yield row[0], ledger.series[row[1]], JobUse(usage, row[2], *row[end + 1 :])


def named(ledger: Ledger, text: str) -> list[int]:
    """Return the ids in the ledger of the jobs with an id, a pod's name, or an array's id."""
    namespace, _, name = text.rpartition("/")
    query = """
        SELECT rowid FROM jobs WHERE job_id = ?1 UNION
        SELECT rowid FROM jobs WHERE name = ?2 AND ?3 IN ('', namespace)
            AND +scheduler = 'kubernetes'
        UNION SELECT rowid FROM jobs WHERE alias != '' AND (alias = ?1 OR alias > ?1 || '_'
            AND alias < ?1 || '`')"""
    return [number for (number,) in ledger.db.execute(query, (text, name, namespace))]


def starts(ledger: Ledger, among: Iterable[int]) -> set[int]:
    """Return the starts of the periods in which some jobs have stored use."""
    query = f"SELECT DISTINCT period FROM job_usage WHERE job {_LISTED.format('?')}"
    return {start for (start,) in ledger.db.execute(query, (json.dumps(list(among)),))}


def first_seen_ms(ledger: Ledger, job: int) -> int | None:
    """Return when a job's stored use begins."""
    query = "SELECT first_ms FROM job_usage WHERE job = ? ORDER BY period LIMIT 1"
    row = ledger.db.execute(query, (job,)).fetchone()
    return row[0] if row else None


def last_seen_ms(ledger: Ledger, among: Iterable[int], host: str) -> int:
    """Return when a job's stored use of a host ends, or 0."""
    query = """
        SELECT last_ms FROM job_usage INDEXED BY usage_by_job
        CROSS JOIN series ON series.id = series
        WHERE job = ? AND host = ? ORDER BY period DESC, last_ms DESC LIMIT 1"""
    return max((ms for n in among for (ms,) in ledger.db.execute(query, (n, host))), default=0)


def hosts_with_holders(ledger: Ledger, start: int) -> set[str]:
    """Return the hosts whose agents named a job in a period."""
    query = (
        "SELECT DISTINCT host FROM job_usage JOIN series ON series.id = series "
        "WHERE period = ? AND NOT of_facts"
    )
    return {host for (host,) in ledger.db.execute(query, (start,))}


def seen_by_agents(ledger: Ledger, hosts: Iterable[str], ids: Iterable[str], near: int) -> bool:
    """Tell whether some hosts' agents named a Slurm job in a period, or in the next or the last."""
    query = f"""
        SELECT 1 FROM jobs CROSS JOIN job_usage INDEXED BY usage_by_job ON job = jobs.id
        CROSS JOIN series ON series.id = series
        WHERE (job_id {_LISTED.format("?1")} OR alias != '' AND alias {_LISTED.format("?1")})
        AND host {_LISTED.format("?2")} AND NOT of_facts AND period BETWEEN ?3 AND ?4 LIMIT 1"""
    values = json.dumps(list(ids)), json.dumps(list(hosts))
    span = near - schema.PERIOD, near + schema.PERIOD
    return bool(ledger.db.execute(query, (*values, *span)).fetchone())


def idle_time(ledger: Ledger, among: Iterable[int], hosts: Iterable[str]) -> tuple[int, float]:
    """Return when a job's last work ended, or else it began, and its idle device-seconds since."""
    query = f"""
        WITH own AS (
            SELECT * FROM job_usage WHERE job {_LISTED.format("?")}
            AND (SELECT host FROM series WHERE id = series) {_LISTED.format("?")}),
        since AS (SELECT max(max(worked_ms), min(first_ms)) AS ms FROM own)
        SELECT ms, total(min(idle_s, max(0, held * (last_ms - ms) / 1e3 - unobserved_s)))
        FROM since LEFT JOIN own ON last_ms > ms"""
    values = json.dumps(list(among)), json.dumps(list(hosts))
    since_ms, seconds = ledger.db.execute(query, values).fetchone()
    return since_ms or 0, seconds


def admit_name(ledger: Ledger, name: str, time: float, limit: float) -> bool:
    """Tell whether the books may have a job's name: they do, or its day has had under `limit`."""
    if ledger.db.execute("SELECT 1 FROM job_names WHERE name = ?", (name,)).fetchone():
        return True
    insert = (
        "INSERT INTO job_names SELECT ?1, ?2 "
        "WHERE (SELECT count(*) FROM job_names WHERE day = ?2) < ?3"
    )
    return bool(ledger.db.execute(insert, (name, time // DAY, limit)).rowcount)


def prune(ledger: Ledger, before: float) -> None:
    """Forget some of what agents said of jobs before a time. Their money stays in the books."""
    delete = (
        "DELETE FROM job_usage WHERE (period, of_facts, job, series) IN (SELECT period, of_facts, "
        "job, series FROM job_usage WHERE period >= ? AND period < ? AND NOT of_facts LIMIT ?)"
    )
    values = (ledger.get("jobs_pruned_to", 0), before, _PRUNED_AT_ONCE)
    if ledger.db.execute(delete, values).rowcount < _PRUNED_AT_ONCE:
        ledger.put("jobs_pruned_to", before - DAY)

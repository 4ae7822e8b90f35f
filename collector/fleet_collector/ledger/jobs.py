"""Each job's part of the usage. The books never tell jobs apart, so their number costs it nothing.

There is no money here: it is worked out when a job is read, so it follows a reprice.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from fleet_collector.ledger import schema
from fleet_collector.ledger.archive.engine import Row
from fleet_collector.ledger.facts import WonFacts
from fleet_collector.ledger.periods import Period, listed
from fleet_collector.ledger.schema import FOREVER, LISTED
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
ADD = (
    f"INSERT INTO job_usage VALUES ({schema.placeholders(5 + len(_ADDED) + len(_GREATEST))}) "
    "ON CONFLICT DO UPDATE SET first_ms = min(first_ms, excluded.first_ms), "
    + ", ".join(
        [f"{name} = {name} + excluded.{name}" for name in _ADDED]
        + [f"{name} = max({name}, excluded.{name})" for name in _GREATEST]
    )
)
_SUMS = ", ".join([*map("total({})".format, _ADDED), *map("max({})".format, _GREATEST)])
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
    ledger.db.executemany(ADD, rows)


def forget_facts(ledger: Ledger, periods: Iterable[Period]) -> None:
    """Drop what some periods' stored facts gave, since they may have been displaced or undone."""
    delete = f"DELETE FROM job_usage WHERE period {LISTED} AND of_facts"
    ledger.db.execute(delete, (listed(periods),))


def _select(
    ledger: Ledger,
    select: str,
    where: str,
    span: tuple[int, int] = (0, FOREVER),
    jobs: Iterable[int] | None = None,
) -> list[Row]:
    """Select from `job_usage` in a range, of all jobs or of some. `where` may go on to group."""
    among = None if jobs is None else list(jobs)
    if among == []:
        return []
    # Files keep what `prune` would have deleted.
    kept = f"(of_facts = 1 OR period >= {ledger.get('jobs_pruned_to', -DAY) + DAY})"
    where = f"period >= {span[0]} AND period < {span[1]} AND {where}"
    if among:
        where = f"job {_among(among)} AND {where}"
    table = "job_usage INDEXED BY usage_by_job" if among else "job_usage"
    with ledger.reading():
        rows = ledger.db.execute(f"SELECT {select} FROM {table} WHERE {where}").fetchall()
        query = f"SELECT {select} FROM {{}} WHERE {kept} AND {where}"
        return rows + ledger.archive.query("job_usage", *span, query, from_job=min(among or [0]))


def _among(numbers: Iterable[int]) -> str:
    return f"IN (SELECT value FROM json_each('{json.dumps(list(numbers))}'))"


def _on_hosts(ledger: Ledger, hosts: Iterable[str]) -> str:
    query = f"SELECT id FROM series WHERE host {LISTED}"
    return f"+series {_among(n for (n,) in ledger.db.execute(query, (json.dumps(list(hosts)),)))}"


def _ids(ledger: Ledger, query: str, values: tuple[str, ...]) -> list[int]:
    """Run a query on the table `jobs` and on its archived rows."""
    with ledger.reading():
        rows = ledger.db.execute(query.replace("{}", "jobs"), values).fetchall()
        rows += ledger.archive.query_jobs(query.replace("+scheduler", "scheduler"), values)
    return [number for (number,) in rows]


def summed(
    ledger: Ledger, settled: Mapping[int, bool], among: Iterable[int] | None, *, apart: bool
) -> Iterator[tuple[int, JobPart]]:
    """Yield the use in some periods. Of those that are not `settled`, it is only the agents'.

    Each part follows its period's start if periods are kept `apart`, and else 0.
    """
    unsettled = _among(start for start, done in settled.items() if not done)
    where = f"+period {_among(settled)} AND NOT (of_facts = 1 AND period {unsettled})"
    select = f"job, series, min(first_ms), {_SUMS}, {'period' if apart else 0}"
    span, end = (min(settled), max(settled) + 1), 3 + WORK.start
    rows = _select(ledger, select, f"{where} GROUP BY 1, 2{', period' * apart}", span, among)
    for row in sorted(rows):
        usage = Usage._make((*row[3:end], *NO_USAGE[WORK], row[end]))
        yield row[-1], (row[0], ledger.series[row[1]], JobUse(usage, row[2], *row[end + 1 : -1]))


def any_known(ledger: Ledger) -> bool:
    """Tell whether any source has ever named a job."""
    return bool(ledger.db.execute("SELECT 1 FROM jobs LIMIT 1").fetchall())


def named(ledger: Ledger, text: str) -> list[int]:
    """Return the ids in the ledger of the jobs with an id, a pod's name, or an array's id."""
    namespace, _, name = text.rpartition("/")
    query = """
        SELECT id FROM {} WHERE job_id = ?1 UNION
        SELECT id FROM {} WHERE name = ?2 AND ?3 IN ('', namespace) AND +scheduler = 'kubernetes'
        UNION SELECT id FROM {} WHERE alias != '' AND (alias = ?1 OR alias > ?1 || '_'
            AND alias < ?1 || '`')"""
    return _ids(ledger, query, (text, name, namespace))


def starts(ledger: Ledger, among: Iterable[int]) -> set[int]:
    """Return the starts of the periods in which some jobs have stored use."""
    return {start for (start,) in _select(ledger, "DISTINCT period", "true", jobs=among)}


def first_seen_ms(ledger: Ledger, job: int) -> int | None:
    """Return when a job's use begins, of what is not archived. That is a day or more."""
    query = "SELECT first_ms FROM job_usage WHERE job = ? ORDER BY period LIMIT 1"
    row = ledger.db.execute(query, (job,)).fetchone()
    return row[0] if row else None


def last_seen_ms(ledger: Ledger, among: Iterable[int], host: str) -> int:
    """Return when a job's stored use of a host ends, or 0."""
    where = f"{_on_hosts(ledger, [host])} ORDER BY period DESC, last_ms DESC LIMIT 1"
    return max(
        (ms for n in among for (ms,) in _select(ledger, "last_ms", where, jobs=[n])), default=0
    )


def hosts_with_holders(ledger: Ledger, start: int) -> set[str]:
    """Return the hosts whose agents named a job in a period."""
    rows = _select(ledger, "DISTINCT series", "of_facts = 0", (start, start + 1))
    return {ledger.series[number].host for (number,) in rows}


def seen_by_agents(ledger: Ledger, hosts: Iterable[str], ids: Iterable[str], near: int) -> bool:
    """Tell whether some hosts' agents named a Slurm job in a period, or in the next or the last."""
    span, names = (near - schema.PERIOD, near + schema.PERIOD + 1), tuple(ids)
    listed = f"IN ({', '.join(f'?{n + 1}' for n in range(len(names)))})"
    query = f"SELECT id FROM {{}} WHERE job_id {listed} OR alias != '' AND alias {listed}"
    where = f"of_facts = 0 AND {_on_hosts(ledger, hosts)} LIMIT 1"
    return bool(names and _select(ledger, "1", where, span, _ids(ledger, query, names)))


def idle_time(ledger: Ledger, among: Iterable[int], hosts: Iterable[str]) -> tuple[int, float]:
    """Return when a job's last work ended, or else it began, and its idle device-seconds since."""
    among, own = list(among), _on_hosts(ledger, hosts)
    ends = _select(ledger, "max(worked_ms), min(first_ms)", f"{own} GROUP BY job", jobs=among)
    if not ends:
        return 0, 0.0
    since_ms = max(max(worked for worked, _ in ends), min(first for _, first in ends))
    select, where = "idle_s, unobserved_s, held, last_ms", f"{own} AND last_ms > {since_ms}"
    rows = _select(ledger, select, where, (since_ms // 1000 - DAY, FOREVER), among)
    return since_ms, sum(
        min(idle_s, max(0, held * (last_ms - since_ms) / 1e3 - unobserved_s))
        for idle_s, unobserved_s, held, last_ms in rows
    )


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

"""Jobs and pods, with what they cost and what a smaller request would have saved."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Literal, NamedTuple

from msgspec import Struct

from fleet_collector import callers
from fleet_collector.analysis.figures import device_watts, throttled_fraction, utilization
from fleet_collector.analysis.sources import LedgerSource
from fleet_collector.ledger import job_queries, jobs, periods
from fleet_collector.ledger.job_queries import JobRecord, JobState
from fleet_collector.ledger.queries import Where, selector
from fleet_collector.ledger.schema import PERIOD
from fleet_collector.ledger.store import Ledger
from fleet_core.labels import check_dimensions
from fleet_core.units import DAY, HOUR, JOULES_PER_KWH, WEEK, format_time
from fleet_cost.jobs import smaller_request
from fleet_cost.tables import Tables
from fleet_cost.usage import Amounts, total

JobOrder = Literal["cost", "idle", "saving", "hours", "utilization", "start", "end"]


class JobFigures(Struct, kw_only=True):
    """What some jobs used. None is unknown."""

    device_hours: float
    unobserved_device_hours: float
    unpriced_device_hours: float
    utilization: float | None
    peak_memory_fraction: float | None
    energy_kwh: float | None
    cost: float | None
    idle_cost: float | None
    saving: float | None  # with a smaller request, had it taken as long


class ListedJob(JobFigures, kw_only=True):
    """One pod or batch job. Its JSON is a public interface."""

    id: str
    scheduler: str
    name: str
    workload: str
    kind: str
    team: str
    user: str
    namespace: str
    site: str
    state: JobState
    outcome: str
    start: str
    end: str  # of its last reading
    hosts: list[str]
    accelerator: str
    devices: float
    slice: str
    smaller_request: str | None
    estimated: bool  # joined to its hosts' readings, which do not say which devices it had
    simulated: bool


class JobList(Struct, kw_only=True):
    """What `fleetctl jobs` prints. `count` and `total` include the jobs past a limit."""

    since: str
    until: str
    currency: str
    count: int
    total: JobFigures
    jobs: list[ListedJob]


class JobHistory(NamedTuple):
    """A job's figures from each edge to the next, or None where it held nothing."""

    edges: list[int]
    steps: list[dict[str, float | None] | None]


_STEPS, _MOST_STEPS = (PERIOD, HOUR, 3 * HOUR, DAY), 100
_ORDERS: dict[JobOrder, Callable[[JobRecord], float]] = {
    "cost": lambda r: -r.amounts.cost,
    "idle": lambda r: -r.amounts.idle_cost,
    "saving": lambda r: -(_saving(r)[1] or 0),
    "hours": lambda r: -r.amounts.billed_s,
    "utilization": lambda r: 2 if (busy := utilization(r.amounts)) is None else busy,
    "start": lambda r: -r.first_ms,
    "end": lambda r: -r.last_ms,
}


def list_jobs(
    ledger: Ledger,
    tables: Tables,
    since: float,
    until: float | None,
    *,
    where: Where,
    states: Sequence[JobState] = (),
    order: JobOrder = "cost",
    limit: int = 0,
) -> JobList:
    """Return the jobs of a range, each with its part of that range's report."""
    source = LedgerSource(ledger, tables)
    with ledger.reading():
        if where:
            check_dimensions(where, source.dimensions(), "--where")
        start, end = source.snap(since), source.snap(until)
        records = _visible(job_queries.read(ledger, periods.within(ledger, start, end)))
        currency = source.currency(start, end)
    if where:
        records = list(filter(_matcher(where), records))
    records = [record for record in records if not states or record.state in states]
    records.sort(key=lambda record: (round(_ORDERS[order](record), 9), record.job))
    return _listing(records, start, end, currency, limit)


def find_job(ledger: Ledger, tables: Tables, name: str, site: str | None = None) -> JobList:
    """Return the whole life of the jobs with an id, a pod's name or an array's id, newest first."""
    with ledger.reading():
        records, end = _named(ledger, name, site), periods.present(ledger)
        start = periods.floor(min((r.first_ms / 1000 for r in records), default=end))
        end = periods.ceiling(max((r.last_ms / 1000 for r in records), default=end))
        currency = LedgerSource(ledger, tables).currency(start, end)
    return _listing(sorted(records, key=_ORDERS["end"]), start, end, currency, 0)


def job_history(ledger: Ledger, job: ListedJob) -> JobHistory:
    """Return the life of a job that `find_job` found, in even steps."""
    (record,) = [r for r in _named(ledger, job.id, job.site) if _is(r, job)]
    start, end = periods.floor(record.first_ms / 1000), periods.ceiling(record.last_ms / 1000)
    step = next((s for s in _STEPS if end - start <= _MOST_STEPS * s), WEEK)
    edges = [start, *range(periods.floor(start, step) + step, end, step), end]
    steps: list[dict[str, float | None] | None] = []
    for since, until in pairwise(edges):
        used = job_queries.use_of(ledger, record, periods.within(ledger, since, until))
        figures, priced = _figures(used), _cost(used) is not None
        own = {
            kind: getattr(used, f"{kind}_cost") if priced else None
            for kind in ("busy", "idle", "unobserved")
        } | {"watts": device_watts(used), "throttled": throttled_fraction(used)}
        steps.append(figures | own if used.billed_s else None)
    return JobHistory(edges, steps)


def _is(record: JobRecord, job: ListedJob) -> bool:
    own = record.job
    return (own.scheduler, own.job_id, own.namespace) == (job.scheduler, job.id, job.namespace)


def _named(ledger: Ledger, name: str, site: str | None) -> list[JobRecord]:
    numbers = set(jobs.named(ledger, name))
    starts, end = jobs.starts(ledger, numbers), periods.present(ledger)
    stored = periods.within(ledger, min(starts), max(starts) + 1) if starts else []
    unsettled = periods.within(ledger, 0, end, dirty=True) if numbers else []
    records = _visible(job_queries.read(ledger, sorted({*stored, *unsettled}), numbers))
    return [record for record in records if site in (None, record.account.site)]


def _visible(records: list[JobRecord]) -> list[JobRecord]:
    sees = callers.current().sees
    return [record for record in records if sees(record.account.team)]


def _matcher(where: Where) -> Callable[[JobRecord], bool]:
    """A job passes by any of its hosts, and by its own names as well as those in the books."""
    tests = [selector({name: values}) for name, values in where.items()]

    def matches(record: JobRecord) -> bool:
        job = record.job
        own = record.account.having(
            {"job": job.name, "user": job.user, "namespace": job.namespace}.items()
        )
        accounts = [record.booked_as, *(own._replace(host=host) for host in record.hosts)]
        return all(any(map(test, accounts)) for test in tests)

    return matches


def _listing(
    records: list[JobRecord], since: int, until: int, currency: str, limit: int
) -> JobList:
    savings = [_saving(record) for record in records]
    saved = [amount for _, amount in savings if amount is not None]
    whole = _figures(total(record.amounts for record in records))
    return JobList(
        since=format_time(since),
        until=format_time(until),
        currency=currency,
        count=len(records),
        total=JobFigures(**whole, saving=sum(saved) if saved else None),  # type: ignore[arg-type]
        jobs=list(map(_listed, records[: limit or None], savings)),
    )


def _cost(amounts: Amounts) -> float | None:
    return None if amounts.unpriced_s and not amounts.cost else amounts.cost


def _saving(record: JobRecord) -> tuple[str | None, float | None]:
    smaller = smaller_request(list(record.hosts.values()), record.account.accelerator)
    if smaller is None or (cost := _cost(record.amounts)) is None:
        return smaller.words if smaller else None, None
    return smaller.words, cost * (1 - smaller.devices / record.devices)


def _figures(amounts: Amounts) -> dict[str, float | None]:
    cost, joules = _cost(amounts), amounts.measured_j + amounts.modelled_j
    return {
        "device_hours": amounts.billed_s / HOUR,
        "unobserved_device_hours": amounts.unobserved_s / HOUR,
        "unpriced_device_hours": amounts.unpriced_s / HOUR,
        "utilization": utilization(amounts),
        "peak_memory_fraction": amounts.peak_memory_fraction if amounts.memory_s else None,
        "energy_kwh": joules / JOULES_PER_KWH if amounts.measured_s + amounts.modelled_s else None,
        "cost": cost,
        "idle_cost": None if cost is None or utilization(amounts) is None else amounts.idle_cost,
    }


def _listed(record: JobRecord, saving: tuple[str | None, float | None]) -> ListedJob:
    job, account = record.job, record.account
    return ListedJob(
        **_figures(record.amounts),  # type: ignore[arg-type]
        saving=saving[1],
        id=job.job_id,
        scheduler=job.scheduler,
        name=job.name or job.workload,
        workload=job.workload,
        kind=job.kind,
        team=account.team,
        user=job.user,
        namespace=job.namespace,
        site=account.site,
        state=record.state,
        outcome=job.outcome,
        start=format_time(record.first_ms / 1000),
        end=format_time(record.last_ms / 1000),
        hosts=sorted(record.hosts),
        accelerator=account.accelerator,
        devices=round(record.devices, 3),
        slice=job.slice,
        smaller_request=saving[0],
        estimated=any(use.estimated for use in record.hosts.values()),
        simulated=bool(account.simulated),
    )

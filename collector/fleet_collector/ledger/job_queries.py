"""Reading jobs: their use on each host, priced as the books price it."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import groupby
from typing import Literal

from fleet_collector.ledger import books, coverage, hosts, invoices, jobs, usage
from fleet_collector.ledger.periods import Period
from fleet_collector.ledger.store import Ledger
from fleet_cost.jobs import Job, JobUse, most_held
from fleet_cost.pricing import charge
from fleet_cost.usage import NOTHING, Account, Amounts, add, total

JobState = Literal["running", "finished", "unknown"]

_RAGGED_MS = 2000  # a host's devices are read one after another
_OF_HOST = """
SELECT * FROM books WHERE period = ? AND account IN (
    SELECT id FROM accounts WHERE host = ? AND workload = ? AND accelerator = ?)"""


@dataclass(slots=True)
class JobRecord:
    """One job. It is named as it last was, and `account` has those names."""

    job: Job
    account: Account
    booked_as: Account
    last_ms: int = 0
    amounts: Amounts = NOTHING
    hosts: dict[str, JobUse] = field(default_factory=dict)
    numbers: set[int] = field(default_factory=set)  # its ids in the ledger
    state: JobState = "finished"

    @property
    def first_ms(self) -> int:
        """When it was first seen."""
        return min(use.first_ms for use in self.hosts.values())

    @property
    def devices(self) -> float:
        """The most that it held at once."""
        return most_held(self.hosts.values())


def read(
    ledger: Ledger, wanted: Sequence[Period], among: Collection[int] | None = None
) -> list[JobRecord]:
    """Return the jobs in some periods, oldest first, or only those with some ids in the ledger."""
    found: dict[tuple[str, ...], JobRecord] = {}
    parts = list(_priced(ledger, wanted, among))
    # Where Slurm's accounting came before any telemetry, a node has no domain and no site.
    places = {a.host.partition(".")[0]: a for _, a, _, _ in parts if a.site or "." in a.host}
    for number, account, use, amounts in parts:
        job = ledger.jobs[number]
        if not account.site and (place := places.get(account.host)):
            account = account._replace(site=place.site, host=place.host)
        # Each Slurm cluster counts from 1, and a file may name its jobs as it likes.
        key = (account.site, *job.identity)
        if (record := found.get(key)) is None:
            record = found[key] = JobRecord(job, account, account, use.last_ms, amounts)
        else:
            record.amounts = add(record.amounts, amounts)
            if use.last_ms > record.last_ms:
                record.job, record.booked_as, record.last_ms = job, account, use.last_ms
        before = record.hosts.get(account.host)
        record.hosts[account.host] = before.plus(use) if before else use
        record.numbers.add(number)
    state_on = _HostStates(ledger).of
    for record in found.values():
        job = record.job
        record.account = record.booked_as._replace(workload=job.workload)
        if not job.outcome:
            ends = {host: use.last_ms for host, use in record.hosts.items()}
            if record.last_ms >= wanted[-1].end * 1000:  # it may go on after the range
                later = partial(jobs.last_seen_ms, ledger, record.numbers)
                ends = {host: max(ms, later(host)) for host, ms in ends.items()}
            states = {state_on(*end) for end in ends.items()}
            record.state = next((s for s in ("unknown", "running") if s in states), "finished")
    return list(found.values())


def use_of(ledger: Ledger, record: JobRecord, wanted: Sequence[Period]) -> Amounts:
    """Return what one job used in some periods."""
    sites, parts = ("", record.account.site), _priced(ledger, wanted, record.numbers)
    return total(amounts for _, account, _, amounts in parts if account.site in sites)


def _priced(
    ledger: Ledger, wanted: Sequence[Period], among: Collection[int] | None
) -> Iterator[tuple[int, Account, JobUse, Amounts]]:
    if not wanted:
        return
    bills = invoices.within(ledger, wanted[0].start, wanted[-1].end)
    spans = [(bill.adoption.edges[0], bill.adoption.edges[-1]) for bill in bills]
    billed = {p.start for since, until in spans for p in wanted if since <= p.start < until}

    def turn(period: Period) -> tuple[int, int]:
        """Return what the periods have in common in which each series keeps one rate."""
        tariffs = ledger.tariffs(period.terms)
        alone = period.start in billed or tariffs.pools(period.start)
        return period.terms, -period.start if alone else len(tariffs.edges(0, period.start + 1))

    for (terms, _), same in groupby(wanted, turn):
        stretch, tariffs = list(same), ledger.tariffs(terms)
        parts = list(jobs.summed(ledger, {p.start: not p.dirty for p in stretch}, among))
        for period in stretch:
            fresh = usage.of_jobs(ledger, period) if period.dirty else ()
            parts += [part for part in fresh if among is None or part[0] in among]
        booked = _Booked(ledger, stretch[0])
        for number, series, use in parts:
            tariff = tariffs.of(series, stretch[0].start)
            amounts = charge(tariff, use.usage)
            if tariff.pools or stretch[0].start in billed:
                amounts = _part_of(booked.of(tariff.account), amounts)
            yield number, tariff.account, use, amounts


class _Booked:
    """A period's books for each workload on each host. They follow commitments and bills."""

    def __init__(self, ledger: Ledger, period: Period) -> None:
        self._ledger, self._period = ledger, period
        # Files are not indexed by host, so an archived period is read in one go.
        self._whole = period.dirty or ledger.archive.moved("books", period.start, period.end)
        self._fresh: dict[tuple[str, ...], list[Amounts]] = defaultdict(list)

    def of(self, account: Account) -> Amounts:
        key = (account.host, account.workload, account.accelerator)
        if not self._whole:
            rows = self._ledger.db.execute(_OF_HOST, (self._period.start, *key))
            return total(Amounts._make(row[2:]) for row in rows)
        if not self._fresh:
            for each, amounts in books.current(self._ledger, self._period).items():
                self._fresh[each.host, each.workload, each.accelerator].append(amounts)
        return total(self._fresh[key])


def _part_of(booked: Amounts, own: Amounts) -> Amounts:
    """Return a job's amounts at the rate of the books that it is part of."""
    if booked.billed_s <= 0:
        return own
    rate, part = booked.cost / booked.billed_s, own.billed_s / booked.billed_s
    return own._replace(
        busy_cost=rate * own.busy_s,
        idle_cost=rate * own.idle_s,
        unobserved_cost=rate * own.unobserved_s,
        prepaid_cost=booked.prepaid_cost * part,
        unpriced_s=booked.unpriced_s * part,
        list_priced_s=booked.list_priced_s * part,
    )


class _HostStates:
    def __init__(self, ledger: Ledger) -> None:
        self._listed = cache(lambda: {each.host: each.state for each in hosts.listing(ledger)})
        self._reach_ms = cache(lambda host: coverage.reach_ms(ledger, host))

    def of(self, host: str, last_ms: int) -> JobState:
        """A job has ended once its host has reported without it, or has left."""
        if self._reach_ms(host) > last_ms + _RAGGED_MS:
            return "finished"
        state = self._listed().get(host, "silent")
        return "finished" if state == "retired" else "unknown" if state == "silent" else "running"

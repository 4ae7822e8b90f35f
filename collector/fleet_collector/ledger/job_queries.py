"""Reading jobs: their use on each host, priced as the books price it."""

import json
from bisect import bisect
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import groupby
from typing import Literal, NamedTuple

from fleet_collector.ledger import books, coverage, hosts, invoices, jobs, usage
from fleet_collector.ledger.periods import Period, listed
from fleet_collector.ledger.schema import LISTED
from fleet_collector.ledger.store import Ledger
from fleet_core.units import DAY
from fleet_cost.jobs import Job, JobUse, most_held
from fleet_cost.pricing import charge
from fleet_cost.usage import NOTHING, Account, Amounts, add, merge, total

JobState = Literal["running", "finished", "unknown"]

_RAGGED_MS = 2000  # a host's devices are read one after another
# What `_part_of` reads of the books.
_RATED = (
    *(f"{kind}_{unit}" for kind in ("busy", "idle", "unobserved") for unit in ("s", "cost")),
    *("prepaid_cost", "unpriced_s", "list_priced_s"),
)
# A period's start, or 0 for several periods, with a host, a workload and an accelerator.
_Place = tuple[int, str, str, str]


class _Turn(NamedTuple):
    """What the periods have in common that are read together."""

    terms: int
    edges: int  # how many of those terms' rows have begun or ended
    billed: tuple[int, ...]  # the end of each bill's day, for which it gives one rate
    pooled: int | None  # the day, if a commitment gives each period a rate of its own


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
    bills = [
        each.adoption.edges for each in invoices.within(ledger, wanted[0].start, wanted[-1].end)
    ]

    def turn(period: Period) -> _Turn:
        tariffs, start = ledger.tariffs(period.terms), period.start
        return _Turn(
            period.terms,
            len(tariffs.edges(0, start + 1)),
            tuple(days[bisect(days, start)] for days in bills if days[0] <= start < days[-1]),
            start // DAY if tariffs.pools(start) else None,
        )

    for (terms, _, billed, pooled), same in groupby(wanted, turn):
        stretch, tariffs, apart = list(same), ledger.tariffs(terms), pooled is not None
        settled = {period.start: not period.dirty for period in stretch}
        parts = list(jobs.summed(ledger, settled, among, apart=apart))
        for period in stretch:
            fresh = usage.of_jobs(ledger, period) if period.dirty else ()
            parts += [(period.start * apart, p) for p in fresh if among is None or p[0] in among]
        priced = [(at, part, tariffs.of(part[1], stretch[0].start)) for at, part in parts]
        on = {tariff.account.host for _, _, tariff in priced if billed or tariff.pools}
        booked = _booked(ledger, stretch, on, apart=apart) if on else {}
        for at, (number, _, use), tariff in priced:
            account, amounts = tariff.account, charge(tariff, use.usage)
            if billed or tariff.pools:
                amounts = _part_of(booked.get(_place(at, account), NOTHING), amounts)
            yield number, account, use, amounts


def _place(at: int, account: Account) -> _Place:
    return at, account.host, account.workload, account.accelerator


def _booked(
    ledger: Ledger, stretch: Sequence[Period], on: Collection[str], *, apart: bool
) -> dict[_Place, Amounts]:
    """Return the books of each workload on some hosts. They follow commitments and bills."""
    of_hosts = ledger.db.execute(
        f"SELECT id FROM accounts WHERE host {LISTED}", [json.dumps([*on])]
    )
    totals = ", ".join(f"total({name})" for name in _RATED)
    query = (
        f"SELECT period * {apart:d}, account, {totals} FROM {{}} "
        f"WHERE period {LISTED} AND account {LISTED} GROUP BY 1, 2"
    )
    values = listed(p for p in stretch if not p.dirty), json.dumps([n for (n,) in of_hosts])
    rows = ledger.archive.select("books", stretch[0].start, stretch[-1].end, query, values)
    entries = [
        (_place(at, ledger.accounts[account]), Amounts(**dict(zip(_RATED, sums, strict=True))))
        for at, account, *sums in rows
    ]
    for period in stretch:
        fresh = books.current(ledger, period).items() if period.dirty else ()
        entries += [(_place(period.start * apart, account), each) for account, each in fresh]
    return merge(entries)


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

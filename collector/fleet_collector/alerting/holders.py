"""Finding the pods and jobs that hold devices and do no work."""

from collections import defaultdict

from fleet_collector.ledger import coverage, hosts, job_queries, jobs, periods
from fleet_collector.ledger.job_queries import JobRecord
from fleet_collector.ledger.store import Ledger
from fleet_core.units import HOUR
from fleet_rules.kinds.held_idle import HeldIdle, IdleHolder, IdleHolders, whole_of
from fleet_rules.rule import Computed
from fleet_rules.subjects import present, shared
from fleet_rules.windows import MIN_COVERAGE

_LABELS = ("site", "rack", "host", "team", "workload", "model", "accelerator", "purpose")


def idle_holders(rule: HeldIdle, ledger: Ledger, now: float) -> list[Computed[IdleHolders]]:
    """Return the holders that have been idle for a rule's window, by workload."""
    if not jobs.any_known(ledger):
        return []
    if not (listed := [host for host in hosts.listing(ledger) if host.state != "retired"]):
        return []
    # What a silent host last said stands until it says more.
    ends = {
        now,
        *(coverage.reach_ms(ledger, h.host) / 1000 for h in listed if h.state != "reporting"),
    }
    reach = max(HOUR / 4, *(2 * host.interval for host in listed))
    recent = {
        period
        for end in ends
        for period in periods.within(ledger, periods.floor(end - reach), end + HOUR)
    }
    wholes: dict[tuple[str, ...], list[JobRecord]] = defaultdict(list)
    for record in job_queries.read(ledger, sorted(recent)):
        if record.state != "finished":
            job, site = record.job, record.account.site
            wholes[site, job.scheduler, job.namespace, job.kind, whole_of(job)[0]].append(record)
    subjects = []
    for key, records in wholes.items():
        found = [(r, idle) for r in records if (idle := _idle(ledger, r, rule.window))]
        if len(found) < len(records) and not whole_of(records[0].job)[1]:
            continue
        # One controller's pods may be on several teams' hosts. Each hears of its own.
        by_owner = defaultdict(list)
        for record, idle in sorted(found, key=lambda pair: (-pair[1].seconds, pair[1].job)):
            until = rule.exempt_until(record.job, _labels(record), now)
            by_owner[record.account.team, record.job.user, until].append((record, idle))
        for (team, user, until), same in by_owner.items():
            seen = any(record.state == "running" for record, _ in same)
            value = IdleHolders([idle for _, idle in same], len(records) - len(same), until, seen)
            labels = shared(_labels(record) for record, _ in same)
            subjects.append(Computed(repr((*key, team, user, until)), labels, value))
    return subjects


def _labels(record: JobRecord) -> dict[str, str]:
    account = record.account
    labels = dict(account.labels) | {name: account.value(name) for name in _LABELS}
    return present(**labels | ({"host": "", "rack": ""} if len(record.hosts) > 1 else {}))


def _idle(ledger: Ledger, record: JobRecord, window: float) -> IdleHolder | None:
    """Return a job's time since its last work, if that is a window of readings."""
    recent, last_ms = record.amounts, record.last_ms
    worked_ms = max(use.worked_ms for use in record.hosts.values())
    if not recent.idle_s or worked_ms > last_ms - window * 1000:
        return None
    numbers = record.numbers | {
        number
        for number in jobs.named(ledger, record.job.job_id)
        if ledger.jobs[number].identity == record.job.identity
    }
    since_ms, device_s = jobs.idle_time(ledger, numbers, list(record.hosts))
    seconds = (last_ms - max(since_ms, worked_ms)) / 1000
    device_s = min(device_s, record.devices * seconds)
    if seconds < window or device_s < MIN_COVERAGE * window * record.devices:
        return None
    hourly = None if recent.unpriced_s else recent.cost / recent.billed_s * HOUR
    return IdleHolder(record.job, record.devices, seconds, device_s, hourly)

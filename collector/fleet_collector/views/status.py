"""Who reports, who is silent and what is queued."""

from collections import Counter
from collections.abc import Iterator
from typing import get_args

from msgspec import Struct

from fleet_collector.alerting.queries import current_alerts
from fleet_collector.analysis import self_monitoring
from fleet_collector.ledger import hosts, lineage, periods, queries
from fleet_collector.ledger.alerts import store
from fleet_collector.ledger.alerts.receivers import ReceiverStatus, read_status
from fleet_collector.ledger.archive import layout
from fleet_collector.ledger.hosts import ListedHost
from fleet_collector.ledger.store import Ledger
from fleet_collector.settings import CollectorSettings
from fleet_core.logs import redact
from fleet_core.problems import Loss, faults
from fleet_core.text import plural
from fleet_core.tls import WARNING_SECONDS, ending
from fleet_core.units import DAY, HOUR, format_duration
from fleet_cost.usage import total
from fleet_rules.alerts import SEVERITIES
from fleet_rules.health import Health

HOST_STATES = ("reporting", "behind", "silent", "retired")

# A running collector leaves word every two seconds.
_STOPPED_AFTER = 30
_MAX_LISTED = 100
_NOTICES = {
    "redated_samples": "with a wrong clock",
    "overlapping_samples": "with time reported twice",
    "copied_samples": "with another host's backlog",
    "implausible_samples": "with impossible readings",
    "folded_series": "with labels folded into other",
}
_COVERAGE_FIELDS = ("busy_s", "idle_s", "unobserved_s", "unpriced_s", "list_priced_s")


class RecentCoverage(Struct):
    """What the books of the last 24 hours rest on."""

    device_hours: float
    unobserved_device_hours: float
    unpriced_device_hours: float
    list_priced_device_hours: float


class Outbox(Struct):
    """Points that wait for InfluxDB."""

    points: int
    bytes: int
    age_seconds: float


class FollowedServer(Struct):
    """The Prometheus that the collector follows."""

    url: str
    booked_until: float | None


class ArchiveStatus(Struct):
    """The Parquet files that hold old days."""

    days: int
    bytes: int
    last_day: str
    unreadable_files: int  # missing, or not of the size that they were written with


class Status(Struct, kw_only=True):
    """The collector and its hosts."""

    now: float
    simulated: bool
    running: bool
    last_seen: float | None  # when the collector last ran
    problems: list[str]
    hosts: dict[str, int]  # by state
    devices: dict[str, int]  # by their host's state
    late_hosts: list[ListedHost]  # silent, then behind; the first hundred
    coverage: RecentCoverage
    outbox: Outbox | None  # None without InfluxDB
    receivers: list[ReceiverStatus]
    alerts: dict[str, int]  # firing, by severity
    counters: dict[str, float]  # over the ledger's life
    ledger_bytes: int
    archive: ArchiveStatus | None = None  # None until a day is archived
    prometheus: FollowedServer | None = None
    never_reported: list[str] = []  # hosts of hosts.csv
    last_backup: float | None = None
    version: str = ""  # of the collector that last ran
    agent_versions: dict[str, int] = {}  # hosts that are not retired, by version
    unreadable: dict[str, int] = {}  # hosts that are heard, by what a source leaves unknown
    certificates: dict[str, float] = {}  # when the collector's own end, and the first of the hosts'


def read_fleet_status(settings: CollectorSettings, ledger: Ledger) -> Status:
    """Return the status, whether or not the collector is running."""
    now = ledger.clock()
    with ledger.reading():
        beat, gauges, counters = (
            self_monitoring.heartbeat(ledger),
            self_monitoring.gauges(ledger),
            ledger.counters(),
        )
        known, coverage = hosts.listing(ledger), _coverage(ledger)
        unseen = hosts.never_reported(ledger, settings.sites_served, now)
        files = ledger.archive.files()
    lost = ledger.archive.faults(files, read=False)
    archived = [file.day for file in files if file.holds == "books"]
    with store.reading(settings.state_dir) as db:
        receivers = read_status(db, now)
    running = is_running(beat, now)
    problems = [*collector_problems(beat.health, now).values()] if beat and running else []
    problems += [f"Cannot notify {each.name}: {each.error}" for each in receivers if each.error]
    problems += filter(None, [lineage.rollback(ledger)])
    if lost:
        count = plural(len(lost), "archive file")
        problems.append(f"{count} cannot be read; see fleetctl archive verify")
    states = Counter(host.state for host in known)
    severities = Counter(alert.severity for alert in current_alerts(settings.state_dir))
    late = [host for host in known if host.state in ("silent", "behind")]
    late.sort(key=lambda host: (host.state != "silent", -host.backlog, host.heard or 0))
    waiting = Outbox(
        int(gauges["outbox_points"]), int(gauges["outbox_bytes"]), gauges["outbox_age_seconds"]
    )
    present = [host for host in known if host.state != "retired"]
    heard = [host for host in present if host.state != "silent"]
    versions = Counter(host.version or "unknown" for host in present if host.version is not None)
    certificates = dict(beat.health.certificates) if beat else {}
    if ends := [host.certificate_ends for host in present if host.certificate_ends]:
        certificates["a host"] = min(ends)
    return Status(
        now=now,
        simulated="simulated_samples" in counters,
        running=running,
        last_seen=beat.time if beat else None,
        problems=problems + _problem_counts(present, now),
        hosts={state: states[state] for state in HOST_STATES},
        devices={
            state: sum(sum(host.accelerators.values()) for host in known if host.state == state)
            for state in HOST_STATES
        },
        late_hosts=late[:_MAX_LISTED],
        coverage=coverage,
        outbox=waiting if settings.influxdb else None,
        receivers=receivers,
        alerts={severity: severities[severity] for severity in reversed(SEVERITIES)},
        counters={name: float(value) for name, value in counters.items()},
        ledger_bytes=int(gauges["ledger_bytes"]),
        archive=ArchiveStatus(
            len(archived), int(gauges["archive_bytes"]), layout.date(archived[-1]), len(lost)
        )
        if archived
        else None,
        prometheus=FollowedServer(redact(server.url), ledger.get(hosts.FOLLOWED))
        if (server := settings.prometheus)
        else None,
        never_reported=[row.host for row in unseen],
        last_backup=self_monitoring.last_backup(settings.state_dir),
        version=beat.health.version if beat else "",
        agent_versions=dict(sorted(versions.items())),
        unreadable={
            loss: sum(loss in host.losses.values() for host in heard) for loss in get_args(Loss)
        },
        certificates=certificates,
    )


def is_running(beat: self_monitoring.HealthRecord | None, now: float) -> bool:
    """Tell whether a collector has used the ledger in the last half minute."""
    return beat is not None and now - beat.time < _STOPPED_AFTER


def host_problems(host: ListedHost, now: float) -> Iterator[str]:
    """Yield what is wrong with a host, apart from being late."""
    yield from (f"{source}: {text}" for source, text in host.problems.items())
    yield from (f"dropped {count:,} ({cause})" for cause, count in host.dropped.items() if count)
    yield from (notice.text for notice in host.notices.values())
    if (ends := host.certificate_ends) and ends - now < WARNING_SECONDS:
        yield f"its certificate {ending(ends, now)}"
    if host.refused_at:
        yield f"refused {format_duration(max(0, now - host.refused_at))} ago, {host.refusal}"


def _coverage(ledger: Ledger) -> RecentCoverage:
    since, until = ledger.clock() - DAY, periods.present(ledger)
    sums = total(
        queries.by_account(ledger, since, until, fields=_COVERAGE_FIELDS, pooled=True).values()
    )
    seconds = (sums.billed_s, sums.unobserved_s, sums.unpriced_s, sums.list_priced_s)
    return RecentCoverage(*(each / HOUR for each in seconds))


def collector_problems(health: Health, now: float) -> dict[str, str]:
    """Return what is wrong with a running collector, by its subject."""
    found = {}
    if (since := health.broker_down_since) is not None:
        lasted = format_duration(max(0, now - since))
        found["broker"] = f"The broker has been out of reach for {lasted}"
    if (since := health.prometheus_failing_since) is not None:
        lasted, error = format_duration(max(0, now - since)), health.prometheus_error
        found["prometheus"] = f"Prometheus has shown nothing new for {lasted}: {error}"
    if (since := health.influx_failing_since) is not None:
        lasted = format_duration(max(0, now - since))
        found["influxdb"] = f"InfluxDB has been failing for {lasted}: {health.influx_error}"
    if health.ledger_error:
        found["ledger"] = f"The collector {health.ledger_error}"
    if health.archive_error:
        found["archive"] = f"The collector {health.archive_error}"
    if error := health.reload_error:
        found["reload"] = f"The last reload failed, so the old files are in force: {error}"
    return found


def _problem_counts(present: list[ListedHost], now: float) -> list[str]:
    counts = {
        "with a source that cannot be read": sum(bool(faults(host.problems)) for host in present),
        "with samples refused in the last hour": sum(
            now - (host.refused_at or 0) < HOUR for host in present
        ),
    }
    for counter, what in _NOTICES.items():
        noticed = (host.notices[counter] for host in present if counter in host.notices)
        counts[f"{what} in the last hour"] = sum(now - each.time < HOUR for each in noticed)
    return [f"{plural(n, 'host')} {what}; see fleetctl hosts" for what, n in counts.items() if n]

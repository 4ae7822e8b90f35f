"""What keeps a collector's figures from being whole, each with its fix."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from fleet_collector import callers
from fleet_collector.analysis import self_monitoring
from fleet_collector.analysis.price_list import table_doubts
from fleet_collector.ledger import batches, lineage, periods, queries, repricing
from fleet_collector.ledger.hosts import ListedHost
from fleet_collector.ledger.store import Ledger
from fleet_collector.views.status import Status, collector_problems, host_problems
from fleet_core.problems import faults
from fleet_core.text import count, plural, some
from fleet_core.tls import WARNING_SECONDS, ending
from fleet_core.units import DAY, HOUR, format_duration, format_time
from fleet_cost.tables import Tables
from fleet_rules.alerts import Severity

_OTHER_PROBLEMS = "Problems that status shows"
_LATE_OUTBOX = 300
_MAX_DOUBTS = 10
_COLLECTOR_FIXES = {
    "broker": "Check the broker, then run `fleetctl doctor`. Agents keep their samples meanwhile.",
    "prometheus": "Run `fleetctl doctor`. Its history is booked when it is back.",
    "influxdb": "Check the server and the credentials. Reports and alerts do not need it.",
    "ledger": "Free space in `state_dir`, and check its permissions. Agents keep their samples.",
    "archive": "Run `fleetctl archive verify`, and check the free space of `state_dir`.",
    "reload": "Correct the file, and reload the collector.",
}


class Trouble(NamedTuple):
    """One thing to mend."""

    severity: Severity
    what: str
    fix: str  # with commands and file names in backticks
    runbook: str = ""  # the section that says more
    hosts: Sequence[str] = ()


def of_collector(status: Status, ledger: Ledger) -> Iterator[Trouble]:
    """Yield the troubles of the collector, its queues, its receivers and its imports."""
    now, section = status.now, "collector_trouble"
    if status.running and (beat := self_monitoring.heartbeat(ledger)):
        for subject, problem in collector_problems(beat.health, now).items():
            yield Trouble("critical", problem, _COLLECTOR_FIXES[subject], section)
    for each in status.receivers:
        if each.error:
            test = f"fleetctl alerts test --receiver {each.name}"
            fix = f"Check its address and secret, then run `{test}`."
            yield Trouble("critical", f"Cannot notify {each.name}: {each.error}", fix, section)
    if (outbox := status.outbox) and outbox.points and outbox.age_seconds > _LATE_OUTBOX:
        what = f"InfluxDB is {format_duration(outbox.age_seconds)} behind"
        fix = "If it is up, it is slower than the fleet: raise `influxdb.raw_interval`."
        yield Trouble("warning", what, fix, section)
    if rollback := lineage.rollback(ledger):
        fix = "Import that time, or restore a later backup."
        yield Trouble("warning", rollback, fix, _OTHER_PROBLEMS)
    for name, ends in status.certificates.items():
        if ends - now < WARNING_SECONDS and name != "a host":
            what = f"The certificate of {name} {ending(ends, now)}"
            yield Trouble("warning", what, "Renew it.", "certificate_ending")
    if unseen := status.never_reported:
        what = f"{plural(len(unseen), 'host')} in hosts.csv never reported: {some(unseen)}"
        fix = "Start their agents, or correct their rows of `hosts.csv`."
        yield Trouble("warning", what, fix, "never_reported")
    for batch in batches.listing(ledger):
        if batch.state == "unfinished":
            what = f"The import of {batch.source} has not finished, so it does not count"
            fix = f"If it has stopped, run it again, or run `fleetctl imports undo {batch.id}`."
            yield Trouble("warning", what, fix)


def of_hosts(listed: Sequence[ListedHost], now: float) -> Iterator[Trouble]:
    """Yield each trouble once, with the hosts that have it."""
    present = [host for host in listed if host.state != "retired"]
    if silent := [host.host for host in present if host.state == "silent"]:
        fix = (
            "Bring each back, or read its agent's journal and run `fleetctl doctor` there. "
            "If one is gone for good, run `fleetctl hosts retire HOST`."
        )
        yield Trouble(
            "critical", f"{plural(len(silent), 'silent host')}", fix, "agent_silent", silent
        )
    if behind := [host for host in present if host.state == "behind"]:
        waiting = plural(sum(host.backlog for host in behind), "sample")
        fix = "A backlog is sent by itself. If it grows, run `fleetctl doctor` on the host."
        what = f"{plural(len(behind), 'host')} behind, with {waiting} waiting"
        yield Trouble("warning", what, fix, hosts=[host.host for host in behind])
    unreadable: dict[str, list[str]] = defaultdict(list)
    others: dict[str, list[str]] = defaultdict(list)
    for host in present:
        for source, text in faults(host.problems).items():
            unreadable[f"Cannot read {source}: {text}"].append(host.host)
        for text in host_problems(replace(host, problems={}), now):
            others[text[:1].upper() + text[1:]].append(host.host)
    fix = "Run `fleetctl doctor` on the host, which tries the source again and gives the fix."
    yield from _commonest(unreadable, fix, "source_unreadable")
    yield from _commonest(others, "The runbook gives its effect and its fix.", _OTHER_PROBLEMS)


def _commonest(problems: Mapping[str, list[str]], fix: str, runbook: str) -> Iterator[Trouble]:
    ranked = sorted(problems.items(), key=lambda problem: -len(problem[1]))
    yield from (
        Trouble("warning", what, fix, runbook, hosts) for what, hosts in ranked[:_MAX_DOUBTS]
    )
    if rest := sorted({host for _, hosts in ranked[_MAX_DOUBTS:] for host in hosts}):
        what = plural(len(ranked) - _MAX_DOUBTS, "rarer problem")
        yield Trouble("warning", what, "`fleetctl hosts` lists them.", runbook, rest)


def of_prices(ledger: Ledger) -> Iterator[Trouble]:
    """Yield what had no price, or only a list price, in the last day that has data."""
    if not (held := periods.extent(ledger)):
        return
    end = periods.ceiling(held[1])
    books = queries.by_account(
        ledger, end - DAY, end, fields=("unpriced_s", "list_priced_s"), pooled=True
    )
    chips = queries.group(books.items(), ("accelerator",), callers.current().narrow({}))
    fix = "Add a row for each to `prices.csv`, reload the collector, and run `fleetctl reprice`."
    kinds: list[tuple[Severity, str, str]] = [
        ("critical", "unpriced_s", "have no price, so costs leave them out"),
        ("info", "list_priced_s", "are at list prices, not yours"),
    ]
    for severity, field, effect in kinds:
        if found := {key[0]: s for key, sums in chips.items() if (s := getattr(sums, field))}:
            hours = count(sum(found.values()) / HOUR)
            what = f"{some(sorted(found))}: {hours} device-hours of the latest day {effect}"
            yield Trouble(severity, what, fix, "unpriced_devices")


def of_tables(ledger: Ledger, tables: Tables) -> Iterator[Trouble]:
    """Yield the rows that match nothing, and changes that the past has not been given."""
    doubts = [*tables.warnings, *table_doubts(ledger, tables, ledger.clock())]
    fix = "Correct the row if it is a slip. `fleetctl prices` lists every such doubt."
    yield from (
        Trouble("warning", f"Check the tables: {doubt}", fix) for doubt in doubts[:_MAX_DOUBTS]
    )
    if (
        since := repricing.stale_since(ledger, tables.terms, 0, periods.present(ledger))
    ) is not None:
        fix = f"To apply today's to the past, run `fleetctl reprice --since {format_time(since)}`."
        yield Trouble("info", "Some of the ledger was priced under other tables", fix)

"""The collector's status in a terminal."""

from collections.abc import Iterator

from rich.table import Table
from rich.text import Text

from fleet_collector.ledger.alerts.receivers import ReceiverStatus
from fleet_collector.views.status import RecentCoverage, Status
from fleet_core.messages import refusals
from fleet_core.text import count, percent, plural
from fleet_core.tls import WARNING_SECONDS, ending
from fleet_core.units import format_duration
from fleetctl.hosts_view import NEVER_REPORTED, host_problem, host_table
from fleetctl.terminal import console, plain

_MAX_HOSTS = 10
_STYLES = {"silent": "red", "critical": "red", "behind": "yellow", "warning": "yellow"}


def print_status(status: Status) -> None:
    """Print a summary, then the hosts that are late."""
    out = console()
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="bold", no_wrap=True)
    grid.add_column(overflow="fold")
    for name, line in _lines(status):
        grid.add_row(name, line)
    out.print(grid)
    if shown := status.late_hosts[:_MAX_HOSTS]:
        out.print()
        out.print(host_table(shown, status.now, out.width))
    if hidden := status.hosts["silent"] + status.hosts["behind"] - len(shown):
        out.print(plain(f"{hidden:,} more; `fleetctl hosts` lists them all.", "dim"))


def tally(counts: dict[str, int], nothing: str) -> Text:
    """Return '3 reporting, 1 silent', with what is wrong in colour."""
    parts = [plain(f"{n:,} {name}", _STYLES.get(name, "")) for name, n in counts.items() if n]
    return Text(", ").join(parts) if parts else plain(nothing)


def _lines(status: Status) -> Iterator[tuple[str, Text]]:
    yield "Collector", _collector(status)
    yield from (("Problem", plain(problem, "red")) for problem in status.problems)
    yield "Hosts", tally(status.hosts, "none has reported yet")
    if status.never_reported:
        yield "", host_problem(status.never_reported, NEVER_REPORTED)
    if any(status.devices.values()):
        yield "Devices", tally(status.devices, "")
    if status.version:
        agents = ", ".join(
            f"{name} on {plural(n, 'host')}" for name, n in status.agent_versions.items()
        )
        yield "Versions", plain(f"collector {status.version}" + (agents and f"; agent {agents}"))
    for name, ends in status.certificates.items():
        if ends - status.now < WARNING_SECONDS:
            yield "Certificate", plain(f"That of {name} {ending(ends, status.now)}", "yellow")
    yield "Last 24h", _coverage(status.coverage)
    if server := status.prometheus:
        until = server.booked_until
        lag = (
            f"booked up to {format_duration(status.now - until)} ago" if until else "nothing booked"
        )
        yield "Prometheus", plain(f"{server.url}: {lag}")
    if not server or "samples" in status.counters:
        yield "Samples", _samples(status.counters)
    yield "Outbox", _outbox(status)
    if archive := status.archive:
        days = plural(archive.days, "day")
        yield "Archive", plain(f"{days} up to {archive.last_day}, in {_size(archive.bytes)}")
    if status.last_backup:
        yield "Backup", plain(f"{format_duration(max(0, status.now - status.last_backup))} ago")
    yield "Alerts", tally(status.alerts, "none firing")
    yield from (("Receiver", _receiver(receiver)) for receiver in status.receivers)


def _collector(status: Status) -> Text:
    if status.running:
        state = plain("running", "green")
    elif status.last_seen is None:
        state = plain("not running", "yellow")
    else:
        state = plain(f"stopped {format_duration(status.now - status.last_seen)} ago", "red")
    simulated = ", with SIMULATED data" if status.simulated else ""
    return Text.assemble(state, f"; the ledger holds {_size(status.ledger_bytes)}{simulated}")


def _coverage(coverage: RecentCoverage) -> Text:
    if not (hours := coverage.device_hours):
        return plain("nothing booked")
    doubts = {
        "unobserved": coverage.unobserved_device_hours,
        "unpriced": coverage.unpriced_device_hours,
        "at list prices": coverage.list_priced_device_hours,
    }
    parts = ", ".join(f"{percent(part / hours)} {name}" for name, part in doubts.items() if part)
    rest = plain(parts, "yellow") if parts else plain("all observed and priced")
    return plain(f"{count(hours)} device-hours: ") + rest


def _samples(counters: dict[str, float]) -> Text:
    refused = {reason: n for reason, n in refusals(counters).items() if n}
    line = plain(f"{counters.get('samples', 0):,.0f} booked")
    line += plain(f", {plural(counters.get('duplicates', 0), 'duplicate')} dropped")
    for kind in ("redated", "overlapping", "copied", "implausible"):
        number = counters.get(f"{kind}_samples")
        line += plain(f", {number:,.0f} {kind}" if number else "", "yellow")
    if refused:
        reasons = ", ".join(f"{n:,.0f} {reason}" for reason, n in refused.items())
        line += plain("; ") + plain(f"refused {reasons}", "yellow")
    return line


def _outbox(status: Status) -> Text:
    if (outbox := status.outbox) is None:
        return plain("InfluxDB is not configured")
    line = plain("empty")
    if outbox.points:
        age = format_duration(max(0, outbox.age_seconds))
        line = plain(f"{plural(outbox.points, 'point')} ({_size(outbox.bytes)}), the oldest {age}")
    for fate in ("dropped", "rejected"):
        points = sum(n for name, n in status.counters.items() if name.endswith(f"points_{fate}"))
        line += plain(f"; {points:,.0f} {fate}" if points else "", "yellow")
    return line


def _receiver(receiver: ReceiverStatus) -> Text:
    line = plain(f"{receiver.name}: {receiver.sent:,} sent")
    if receiver.queued:
        age = format_duration(receiver.oldest_seconds or 0)
        line += plain(f", {receiver.queued:,} queued for up to {age}", "yellow")
    for fate, number in (("rejected", receiver.rejected), ("dropped", receiver.dropped)):
        line += plain(f", {number:,} {fate}" if number else "", "yellow")
    return line


def _size(size: int) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"

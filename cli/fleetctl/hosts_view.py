"""Hosts in a terminal."""

from collections import defaultdict

from rich.table import Table
from rich.text import Text

from fleet_collector.ledger.hosts import ListedHost
from fleet_collector.views.status import host_problems
from fleet_core.text import UNKNOWN, some
from fleet_core.units import format_duration
from fleetctl.terminal import console, plain, table

NEVER_REPORTED = "in hosts.csv, but never reported"

_MAX_NAMES = 3
# Where room is short these columns go, in this order, so that no row wraps.
_DISPENSABLE = ("labels", "team", "site", "rack", "devices", "agent")


def print_hosts(found: list[ListedHost], never_reported: list[str], now: float) -> None:
    """Print hosts as a table, and under it each problem once, with the hosts that have it."""
    out = console()
    out.print(host_table(found, now, out.width) if found else "No host has reported yet.")
    troubled: dict[str, list[str]] = defaultdict(list)
    for host in found:
        for text in host_problems(host, now) if host.state != "retired" else ():
            troubled[text].append(host.host)
    if never_reported:
        troubled[NEVER_REPORTED] = never_reported
    for text, names in troubled.items():
        out.print(host_problem(names, text))


def host_problem(names: list[str], problem: str) -> Text:
    """Return a problem after the first few hosts that have it."""
    return plain(f"{some(names, _MAX_NAMES)}: {problem}", "yellow")


def host_table(found: list[ListedHost], now: float, width: int) -> Table:
    """Return one or more hosts as a table."""
    rows = [_cells(host, now) for host in found]
    sizes = {name: 2 + max(len(name), *(len(row[name]) for row in rows)) for name in rows[0]}
    if not any(host.backlog for host in found):
        del sizes[">backlog"]
    if not any(host.version for host in found):
        del sizes["agent"]
    if not any(host.labels for host in found):
        del sizes["labels"]
    for name in _DISPENSABLE:
        if sum(sizes.values()) - 2 > width:
            sizes.pop(name, None)
    return table(list(sizes), ([row[name] for name in sizes] for row in rows), "Hosts")


def _cells(host: ListedHost, now: float) -> dict[str, str]:
    devices = ", ".join(f"{count} {name}" for name, count in host.accelerators.items())
    left = host.state == "silent" and host.presence in ("stopped", "lost")
    note = "drained" if host.drained and host.state != "retired" else host.presence * left
    return {
        "host": host.host,
        "site": host.site or UNKNOWN,
        "rack": host.rack or UNKNOWN,
        "team": host.team or UNKNOWN,
        "labels": ", ".join(map("=".join, host.labels.items())) or UNKNOWN,
        "devices": devices or UNKNOWN,
        "agent": host.version or UNKNOWN,
        "state": f"{host.state} ({note})" if note else host.state,
        ">heard": f"{format_duration(max(0, now - host.heard))} ago" if host.heard else "never",
        ">backlog": f"{host.backlog:,}",
    }

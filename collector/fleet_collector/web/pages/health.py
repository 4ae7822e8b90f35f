"""Health: what keeps the figures from being whole, and the runbook."""

from collections import Counter
from functools import partial
from typing import Any

from msgspec.structs import asdict

from fleet_collector.analysis.team_limits import visible_hosts
from fleet_collector.ledger import batches, periods
from fleet_collector.ledger.hosts import ListedHost
from fleet_collector.ledger.store import Ledger
from fleet_collector.settings import CollectorSettings
from fleet_collector.views import troubles
from fleet_collector.views.status import read_fleet_status
from fleet_collector.web.pages.frame import AppPage, DownloadablePage, PartError, attempt
from fleet_collector.web.pages.widgets import Listing, ListingColumn, paged
from fleet_core.text import UNKNOWN
from fleet_core.units import format_duration
from fleet_rules.alerts import SEVERITIES

_STATES = ("silent", "behind", "reporting", "retired")
_IMPORTS_SHOWN = 10


class AskHealthPage(DownloadablePage, kw_only=True):
    """The collector's and the hosts' troubles, each with its fix."""

    path = "/health"
    template = "health.html"
    section = "Health"
    team_limit = "applied"

    sort: str = ""
    q: str = ""
    page: int = 1

    def main_part(self, values: dict[str, Any]) -> Any:
        """Return the hosts."""
        return values["hosts"]

    def context(self, settings: CollectorSettings, now: float) -> dict[str, Any]:
        """Return the troubles, gravest first. The collector's own are not for a limited login."""
        status, imports = None, []
        with Ledger.read(settings.state_dir, lambda: now) as ledger:
            if not self.caller.limited:
                status = read_fleet_status(settings, ledger)
            with ledger.reading():
                hosts, booked = visible_hosts(ledger), periods.extent(ledger)
                found = [*troubles.of_hosts(hosts, now), *troubles.of_prices(ledger)]
                if status:
                    found[:0] = troubles.of_collector(status, ledger)
                    imports = [each for each in batches.listing(ledger) if each.state != "undone"]
                    if isinstance(tables := attempt(settings.tables), PartError):
                        fix = "Correct the table. Until then, pages with money cannot be shown."
                        found.append(troubles.Trouble("critical", tables.message, fix))
                    else:
                        found += troubles.of_tables(ledger, tables)
        return {
            "empty": not (booked or hosts),
            "status": status,
            "troubles": sorted(found, key=lambda each: -SEVERITIES.index(each.severity)),
            "states": Counter(host.state for host in hosts),
            "hosts": attempt(self._hosts, hosts, now),
            "imports": imports[::-1][:_IMPORTS_SHOWN],
            "earlier_imports": len(imports[_IMPORTS_SHOWN:]),
        }

    def _hosts(self, hosts: list[ListedHost], now: float) -> Listing:
        def ago(heard: float | None) -> str:
            return f"{format_duration(max(0, now - heard))} ago" if heard else "never"

        columns = [
            ListingColumn("host", "host", link=partial(self.page_of, "host")),
            *(ListingColumn(name, name) for name in ("state", "site", "rack", "devices")),
            ListingColumn("version", "agent"),
            ListingColumn("heard", "heard", ago),
            ListingColumn("backlog", "backlog", "{:,}".format),
        ]
        rows = [
            asdict(host)
            | {name: getattr(host, name) or UNKNOWN for name in ("site", "rack", "version")}
            | {"devices": ", ".join(f"{n} {chip}" for chip, n in host.accelerators.items())}
            | {"state": host.state + " (drained)" * host.drained}
            for host in sorted(hosts, key=lambda host: _STATES.index(host.state))
        ]
        return paged(columns, rows, sort=self.sort, q=self.q, page=self.page)


class AskRunbookPage(AppPage):
    """What to do about each kind of alert."""

    path = "/runbook"
    template = "runbook.html"
    section = "Alerts"
    team_limit = "needless"

    def context(self, settings: CollectorSettings, now: float) -> dict[str, Any]:
        """Return the sections."""
        from fleet_collector.views.runbook import sections

        return {"sections": sections()}

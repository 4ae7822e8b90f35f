"""The pages of a team, a workload, a rack and a host."""

from collections import Counter
from collections.abc import Sequence
from heapq import nlargest
from typing import Any, ClassVar

from fleet_collector.alerting.queries import current_alerts
from fleet_collector.alerting.racks import RackReport
from fleet_collector.analysis.devices_now import HostNow, hosts_now
from fleet_collector.ledger.store import Ledger
from fleet_collector.settings import CollectorSettings
from fleet_collector.views.columns import spend_columns
from fleet_collector.web.pages import heat_map
from fleet_collector.web.pages.frame import PartError, attempt
from fleet_collector.web.pages.overview import drawing_racks, label_filter, open_savings
from fleet_collector.web.pages.reports import ReportPage, is_simulated
from fleet_collector.web.pages.usage_charts import draw_chart, figure_charts
from fleet_collector.web.pages.widgets import Listing, paged
from fleet_core.errors import InputError
from fleet_core.labels import parse_filters
from fleet_core.text import UNASSIGNED
from fleet_rules.alerts import Alert

_MOST_THROTTLED = 6


class SubjectPage(ReportPage, kw_only=True):
    """All that is known about one value of a dimension."""

    template = "subject.html"
    section = "Explore"

    dimension: ClassVar[str]
    divisions: ClassVar[tuple[str, ...]]  # what its table can be grouped by

    def context(self, settings: CollectorSettings, now: float) -> dict[str, Any]:
        """Return its past, which needs a range and prices, and its present, which does not."""
        if len(names := getattr(self, self.dimension)) != 1:
            raise InputError(f"{self.dimension}: name one, as in ?{self.dimension}=NAME")
        given = parse_filters(f"{name}={value}" for name, value in self.filters())
        where = {n: (*values, *[""] * (UNASSIGNED in values)) for n, values in given.items()}
        with Ledger.read(settings.state_dir, lambda: now) as ledger, ledger.reading():
            hosts = hosts_now(ledger, where)
        rack = self._rack(settings, now) if self.dimension == "rack" else None
        alerts = current_alerts(settings.state_dir)
        spend = attempt(self._spend, settings, now, alerts)
        if isinstance(spend, PartError):
            alerts = [each for each in alerts if each.labels.get(self.dimension) == names[0]]
        else:
            alerts = spend["alerts"]
        return {
            "name": names[0],
            "spend": spend,
            "simulated": is_simulated(spend),
            "alerts": alerts,
            "hosts": hosts,
            "rack": rack,
        } | self._present(hosts)

    def _rack(self, settings: CollectorSettings, now: float) -> RackReport | None:
        """Return the rack's latest draw, unless namesakes at several sites have one."""
        sites = {site.casefold() for site in self.site}
        drawing = attempt(drawing_racks, settings, now)
        found = [
            each
            for each in (drawing if isinstance(drawing, list) else ())
            if each.rack.casefold() == self.rack[0].casefold()
            and (not sites or each.site.casefold() in sites)
        ]
        return found[0] if len(found) == 1 else None

    def _present(self, hosts: Sequence[HostNow]) -> dict[str, Any]:
        of_host, of_rack = self.dimension == "host", self.dimension == "rack"
        devices = heat_map.device_rows(hosts, only_throttled=not of_host)
        holders = Counter(
            (each.team, each.workload, each.job, each.job_name)
            for host in hosts
            for device in (host.devices if host.current else ())
            for each in device.holders
            if each.workload and self.is_about(each.team, each.workload)
        )
        rows = heat_map.host_rows(hosts) if of_rack else []
        shown = devices if of_host else nlargest(_MOST_THROTTLED, devices, lambda d: d["throttled"])
        return {
            "map": None if of_host else heat_map.heat_map(self, hosts, "utilization"),
            "holders": holders.most_common(),
            "devices": Listing(heat_map.device_columns(self), shown, found=len(devices)),
            "host_table": Listing(heat_map.host_columns(self, with_racks=False), rows),
        }

    def is_about(self, team: str, workload: str) -> bool:
        """Tell whether a holder of a shared device is what the page is about."""
        pairs = ((self.team, team), (self.workload, workload))
        return all(
            not asked or (own or UNASSIGNED).casefold() in map(str.casefold, asked)
            for asked, own in pairs
        )

    def _spend(
        self, settings: CollectorSettings, now: float, alerts: list[Alert]
    ) -> dict[str, Any]:
        with self.reading(settings, now) as reader:
            report = reader.report(latency=False, forecasts=self.dimension == "team")
            over, keeps = reader.having(by=()).trend(), label_filter(reader)
            charts = [
                reader.spend_chart(report.currency, over),
                *figure_charts(reader, over, report.currency),
            ]
            if self.dimension == "rack" and (
                draw := draw_chart(reader, over, self.rack[0], self.site)
            ):
                charts.insert(0, draw)
            columns = self.columns(report, spend_columns(report))
            view = {"sort": self.sort, "q": self.q, "page": self.page, "total": report.total}
            return {
                "report": report,
                "charts": charts,
                "table": attempt(paged, columns, report.rows, **view),  # type: ignore[arg-type]
                "alerts": [each for each in alerts if keeps(each.labels)],
                "actions": attempt(open_savings, reader, now) if report.rows else None,
            }


class AskTeam(SubjectPage):
    """A team."""

    path = "/team"
    team_limit = "applied"
    dimension = "team"
    divisions = ("workload", "model", "accelerator", "site", "host", "day")


class AskWorkload(SubjectPage):
    """A workload."""

    path = "/workload"
    team_limit = "applied"
    dimension = "workload"
    divisions = ("host", "model", "accelerator", "site", "day")


class AskRack(SubjectPage):
    """A rack."""

    path = "/rack"
    section = "Fleet"
    team_limit = "applied"
    dimension = "rack"
    divisions = ("host", "team", "workload", "day")


class AskHost(SubjectPage):
    """A host."""

    path = "/host"
    section = "Fleet"
    team_limit = "applied"
    dimension = "host"
    divisions = ("workload", "team", "day")

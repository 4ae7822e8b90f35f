"""The fleet's heat map, and the page of one device."""

from collections import Counter
from typing import Annotated, Any

from msgspec import Meta

from fleet_collector.alerting.queries import current_alerts
from fleet_collector.analysis.devices_now import PLACES, hosts_now
from fleet_collector.analysis.request import Request
from fleet_collector.analysis.team_limits import tenancy
from fleet_collector.ledger import device_readings
from fleet_collector.ledger.store import Ledger
from fleet_collector.settings import CollectorSettings
from fleet_collector.web.pages import heat_map
from fleet_collector.web.pages.frame import DownloadablePage, attempt
from fleet_collector.web.pages.heat_map import LevelName
from fleet_collector.web.pages.holdings import holding
from fleet_collector.web.pages.widgets import Chart, ChartSeries, paged
from fleet_collector.web.questions import Names
from fleet_core.errors import InputError
from fleet_core.text import UNASSIGNED
from fleet_core.units import parse_zone

# Each chart's title and unit, and the names of its levels.
_HISTORY = (
    (
        "Utilization and memory",
        "percent",
        {"utilization": "utilization", "memory_fraction": "memory"},
    ),
    ("Power", "watts", {"watts": "power"}),
    ("Temperature, °C", "count", {"celsius": "temperature"}),
    ("Throttling", "percent", {"throttled": "by power", "hot": "by heat"}),
)


class AskFleet(DownloadablePage, kw_only=True):
    """Every host and device, as it is now."""

    path = "/fleet"
    template = "fleet.html"
    section = "Fleet"
    team_limit = "applied"

    level: LevelName = "utilization"
    site: Names = ()
    rack: Names = ()
    host: Names = ()
    team: Names = ()
    workload: Names = ()
    accelerator: Names = ()
    sort: str = ""
    q: str = ""
    page: Annotated[int, Meta(ge=1)] = 1

    def main_part(self, values: dict[str, Any]) -> Any:
        """Return the hosts."""
        return values["table"]

    def context(self, settings: CollectorSettings, now: float) -> dict[str, Any]:
        """Return the map and the hosts."""
        given = {name: getattr(self, name) for name in PLACES if getattr(self, name)}
        where = {n: values + ("",) * (UNASSIGNED in values) for n, values in given.items()}
        with Ledger.read(settings.state_dir, lambda: now) as ledger, ledger.reading():
            hosts = hosts_now(ledger, where)
        columns, rows = heat_map.host_columns(self, with_racks=True), heat_map.host_rows(hosts)
        return {
            "filters": given,
            "hosts": hosts,
            "states": Counter(host.state for host in hosts),
            "devices": sum(row["devices"] or 0 for row in rows),
            "levels": {name: scale.title for name, scale in heat_map.SCALES.items()},
            "map": heat_map.heat_map(self, hosts, self.level),
            "table": attempt(paged, columns, rows, sort=self.sort, q=self.q, page=self.page),
        }


class AskDevice(DownloadablePage, kw_only=True):
    """One device: its last reading, its holders and its recent history."""

    path = "/device"
    template = "device.html"
    section = "Fleet"
    team_limit = "applied"

    host: str
    device: str  # its index or its id
    # It has no range of its own. These go on to the pages that it links to.
    since: str | None = None
    until: str | None = None
    tz: str = "UTC"

    def main_part(self, values: dict[str, Any]) -> Any:
        """Return its history, and its holders'."""
        held = values["held"]
        return held and [*values["charts"], held["rate"], *held["charts"]]

    def context(self, settings: CollectorSettings, now: float) -> dict[str, Any]:
        """Return what is known of it."""
        zone, caller = str(parse_zone(self.tz)), self.caller
        with Ledger.read(settings.state_dir, lambda: now) as ledger, ledger.reading():
            found = [
                (host, device)
                for host in hosts_now(ledger, {"host": (self.host,)})
                for device in host.devices
                if self.device in (str(device.levels.index), device.id)
            ]
            if not found:
                raise InputError(
                    f"No agent has read device {self.device} of {self.host} in the last two days. "
                    "Files and Prometheus give figures for whole hosts; see Fleet."
                )
            host, device = found[0]
            # The history does not say who held the device, so it may be another team's.
            shown = not caller.limited or host.host in tenancy(ledger, caller).own_hosts
            past = list(device_readings.history(ledger, host.host, device.levels.index))
        while past and past[0][1] is None:
            del past[0]
        charts = [
            Chart(
                title,
                [time for time, _ in past],
                [
                    ChartSeries(label, [getattr(each, name, None) for _, each in past])
                    for name, label in levels.items()
                ],
                unit,
                zone,
            )
            for title, unit, levels in _HISTORY
        ]
        alerts = [
            a for a in current_alerts(settings.state_dir) if a.labels.get("host") == host.host
        ]
        where = {
            "host": (host.host,),
            "accelerator": (device.accelerator,),
            "team": tuple(each.team for each in device.holders),
            "workload": tuple(each.workload for each in device.holders),
        }
        request = Request(now - device_readings.KEEP, zone=parse_zone(zone), where=where)
        return {
            "held": attempt(holding, settings, request, now),
            "host": host,
            "device": device,
            "charts": charts if shown else [],
            "alerts": alerts,
            "celsius": heat_map.celsius,
        }

"""The fleet as cells, rack by rack, and the table of hosts that goes with it."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, Literal, NamedTuple

from fleet_collector.analysis.devices_now import HostNow
from fleet_collector.ledger.device_readings import DeviceLevels
from fleet_collector.web.pages.frame import AppPage
from fleet_collector.web.pages.widgets import ListingColumn
from fleet_core.text import UNKNOWN, count, percent, some, watts

LevelName = Literal["utilization", "memory_fraction", "watts", "celsius", "throttled"]

# With more devices than this, a cell is a host.
_MOST_DEVICE_CELLS = 1200
# A device that is held back for less of the time than this is not called throttled.
_THROTTLED = 0.01


def celsius(degrees: float | None) -> str:
    """Return '64 °C'."""
    return UNKNOWN if degrees is None else f"{degrees:.0f} °C"


class HeatScale(NamedTuple):
    """How a level becomes a colour of app.css."""

    title: str
    write: Callable[[float | None], str]
    steps: tuple[float, ...]
    tones: tuple[str, ...] = ("b0", "b1", "b2", "b3", "b4")

    def legend(self) -> list[tuple[str, str]]:
        """Return each colour and where it starts."""
        starts = (f"under {self.write(self.steps[0])}", *map(self.write, self.steps))
        return list(zip(self.tones, starts, strict=True))


SCALES: dict[LevelName, HeatScale] = {
    "utilization": HeatScale(
        "Utilization", percent, (0.1, 0.3, 0.55, 0.8), ("idle", "b1", "b2", "b3", "b4")
    ),
    "memory_fraction": HeatScale("Memory", percent, (0.2, 0.4, 0.6, 0.8)),
    "watts": HeatScale("Power", watts, (100, 250, 400, 600)),
    "celsius": HeatScale(
        "Temperature", celsius, (45, 60, 75, 85), ("b0", "b1", "b2", "idle", "over")
    ),
    "throttled": HeatScale("Throttling", percent, (_THROTTLED, 0.2), ("b0", "idle", "over")),
}


class HeatCell(NamedTuple):
    """A device, or a host."""

    tone: str
    caption: str
    link: str


class HeatRack(NamedTuple):
    """A rack's cells, in a row for each host if they are devices."""

    site: str
    rack: str
    rows: list[list[HeatCell]]


class HeatMap(NamedTuple):
    """Some hosts by one level."""

    scale: HeatScale
    of_devices: bool
    racks: list[HeatRack]


def heat_map(page: AppPage, hosts: Sequence[HostNow], name: LevelName) -> HeatMap:
    """Return the map of some hosts, which are in order of site and rack."""
    scale = SCALES[name]
    of_devices = 0 < sum(len(host.devices) for host in hosts) <= _MOST_DEVICE_CELLS

    def cell(host: HostNow, levels: DeviceLevels, title: str, link: str) -> HeatCell:
        value = getattr(levels, name) if host.current else None
        if value is None:
            why = "unknown" if host.current else f"no current reading ({host.state})"
            return HeatCell("unknown", f"{title}: {why}", link)
        tone = scale.tones[bisect_right(scale.steps, value)]
        return HeatCell(tone, f"{title}: {scale.write(value)}", link)

    def cells(host: HostNow) -> list[HeatCell]:
        labels: dict[str, Any] = {"host": host.host}
        if not (of_devices and host.devices):
            return [cell(host, host.mean, host.host, page.page_of("host", labels))]
        return [
            cell(
                host,
                each.levels,
                f"{host.host}, device {each.levels.index}, {held_by(host, each.levels.index)}",
                page.page_of("device", labels | {"device": str(each.levels.index)}),
            )
            for each in host.devices
        ]

    racks = []
    for place, own in groupby(hosts, lambda host: (host.site, host.rack)):
        rows = list(map(cells, own))
        racks.append(HeatRack(*place, rows if of_devices else [[row[0] for row in rows]]))
    return HeatMap(scale, of_devices, racks)


def held_by(host: HostNow, index: int | None = None) -> str:
    """Return the workloads on a host, or on one of its devices."""
    devices = [each for each in host.devices if index in (None, each.levels.index)]
    names = sorted({each.workload for device in devices for each in device.holders} - {""})
    return some(names, 2) or ("nobody" if devices else UNKNOWN)


def host_rows(hosts: Sequence[HostNow]) -> list[dict[str, Any]]:
    """Return a row for each host. What is not current is unknown."""
    rows = []
    for host in hosts:
        levels = [each.levels for each in host.devices] if host.current else []
        drawn = [each.watts for each in levels if each.watts is not None]
        limited = [each.throttled for each in levels if each.throttled is not None]
        listed = sum(host.listed.accelerators.values()) if host.listed else None
        rows.append(
            {name: getattr(host, name) for name in ("host", "site", "rack", "state", "wall_watts")}
            | {
                "holders": held_by(host) if host.current else UNKNOWN,
                "devices": len(host.devices) or listed,
                "utilization": host.mean.utilization,
                "memory_fraction": host.mean.memory_fraction,
                "watts": sum(drawn) if drawn and len(drawn) == len(levels) else None,
                "throttled": sum(part >= _THROTTLED for part in limited) if limited else None,
            }
        )
    return rows


def host_columns(page: AppPage, *, with_racks: bool) -> list[ListingColumn]:
    """Return the columns of `host_rows`."""
    rack = ListingColumn("rack", "rack", link=lambda row: row["rack"] and page.page_of("rack", row))
    return [
        ListingColumn("host", "host", link=lambda row: page.page_of("host", row)),
        ListingColumn("state", "state"),
        ListingColumn("utilization", "utilization", percent),
        ListingColumn("throttled", "throttled", count),
        ListingColumn("devices", "devices", count),
        ListingColumn("memory_fraction", "memory", percent),
        ListingColumn("watts", "devices' power", watts),
        ListingColumn("wall_watts", "at the wall", watts),
        *([rack] if with_racks else []),
        ListingColumn("holders", "held by"),
    ]


def device_rows(hosts: Sequence[HostNow], *, only_throttled: bool = False) -> list[dict[str, Any]]:
    """Return a row for each device, as it was last read."""
    return [
        {name: getattr(each.levels, name) for name in DeviceLevels.__struct_fields__}
        | {name: getattr(each, name) for name in ("accelerator", "status", "limit_watts")}
        | {"host": host.host, "device": str(each.levels.index)}
        | {"name": f"{host.host} #{each.levels.index}", "holders": held_by(host, each.levels.index)}
        for host in hosts
        for each in host.devices
        if not only_throttled or (host.current and (each.levels.throttled or 0) >= _THROTTLED)
    ]


def device_columns(page: AppPage) -> list[ListingColumn]:
    """Return the columns of `device_rows`. Figures come first, for a narrow screen."""
    return [
        ListingColumn("name", "device", link=lambda row: page.page_of("device", row)),
        *(ListingColumn(name, each.title, each.write) for name, each in SCALES.items()),
        ListingColumn("limit_watts", "power limit", watts),
        ListingColumn("accelerator", "accelerator"),
        ListingColumn("status", "status"),
        ListingColumn("holders", "held by"),
    ]

"""The fleet now, on one screen of any size."""

from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime
from enum import StrEnum

from rich.console import Group
from rich.text import Text

from fleet_collector.views.live import FleetRates, Live, WorkloadRates, add_rates, load, provenance
from fleet_core.text import UNASSIGNED, UNKNOWN, money, percent, plural, watts
from fleet_core.units import HOURS_PER_MONTH
from fleet_rules.alerts import Alert
from fleet_rules.kinds.rack_power import SAFE_LOAD
from fleetctl.alerts_view import age_and_stake
from fleetctl.status_view import tally
from fleetctl.terminal import plain

Row = Sequence[str | Text]

_GAP = "  "
_METER = 10
_NARROWEST = 6
_SEVERITIES = {"critical": "bold red", "warning": "yellow", "info": "cyan"}


class Order(StrEnum):
    """What ranks the workloads."""

    COST = "cost"
    IDLE = "idle"


def draw(
    live: Live, order: Order, width: int, height: int, error: str = "", *, keys: bool = False
) -> Group:
    """Return at most `height` lines, none of them wrapped."""
    lines = _heading(live, width, error)
    footer = [plain("q quit   c sort by cost   i sort by idle", "dim")] if keys else []
    counts = [len(live.alerts), len(live.racks), len(live.workloads)]
    # Each section has a blank line and a header above its rows.
    room = height - len(lines) - len(footer) - 2 * sum(map(bool, counts))
    alerts, racks, workloads = _share(room, counts)
    if workloads:
        lines += _columns(*_workloads(live, order, workloads), width)
    if racks:
        lines += _columns(*_racks(live, racks), width)
    if alerts:
        lines += _columns(*_alerts(live, alerts), width)
    lines += [Text()] * (height - len(lines) - 1) * keys + footer
    for line in lines:
        line.rstrip()
        line.truncate(width, overflow="ellipsis")
    return Group(*lines[:height])


def _share(room: int, wanted: list[int]) -> list[int]:
    """Deal out lines in turn, two to the workloads for each one to the others."""
    given = [0] * len(wanted)
    while room > 0 and given != wanted:
        for at in (2, 0, 1, 2):
            if room > 0 and given[at] < wanted[at]:
                given[at] += 1
                room -= 1
    return given


def _heading(live: Live, width: int, error: str) -> list[Text]:
    title = Text.assemble(("fleetctl top", "bold"), ("  SIMULATED" * live.simulated, "magenta"))
    hosts = plain("  hosts: ") + tally(live.hosts | {"retired": 0}, "none")
    clock = f"{datetime.fromtimestamp(live.now, UTC):%H:%M:%S} UTC"
    gap = max(2, width - len(title) - len(hosts) - len(clock))
    lines = [title + hosts + plain(" " * gap + clock, "dim")]
    if error:
        lines.append(plain(f"Out of date: {error}", "bold red"))
    elif not live.running:
        lines.append(plain("The collector is not running.", "bold red"))
    figures = _figures(live).items()
    return lines + [Text.assemble((f"{name:7}", "bold"), text) for name, text in figures]


def _figures(live: Live) -> dict[str, Text]:
    def rate(amount: float | None, today: float | None, style: str) -> Text:
        month = None if amount is None else amount * HOURS_PER_MONTH
        hourly, monthly, spent = (money(x, live.currency) for x in (amount, month, today))
        return Text.assemble((f"{hourly:>8}/h", style), f"{monthly:>13}/month{spent:>12} today")

    total = live.total
    if not total.devices:
        return {"Burn": plain("unknown: no device is reporting")}
    share = ""
    if total.cost_per_hour and total.idle_cost_per_hour is not None:
        share = f"   {percent(total.idle_cost_per_hour / total.cost_per_hour)} of the burn"
    use = plain(f"{plural(total.devices, 'device')}, {percent(total.utilization)} utilized")
    if total.unpriced_devices:
        use += plain(f"; {total.unpriced_devices:,.0f} UNPRICED", "yellow")
    if live.unobserved_cost_per_hour:
        unobserved = money(live.unobserved_cost_per_hour, live.currency)
        use += plain(f"; {unobserved}/h unobserved", "yellow")
    return {
        "Burn": rate(total.cost_per_hour, live.cost_today, "bold"),
        "Idle": rate(total.idle_cost_per_hour, live.idle_cost_today, "bold yellow") + plain(share),
        "Fleet": use,
    }


def _workloads(live: Live, order: Order, room: int) -> tuple[list[str], list[Row]]:
    def rates(each: FleetRates) -> list[str | Text]:
        cost, idle = each.cost_per_hour, each.idle_cost_per_hour
        wasted = bool(cost and idle and idle > 0.7 * cost)
        return [
            f"{each.devices:,.0f}" if each.devices >= 0.95 else f"{each.devices:.1f}",
            percent(each.utilization),
            "unpriced" if cost is None else money(cost, live.currency),
            plain(money(idle, live.currency), "yellow" * wasted),
        ]

    def row(each: WorkloadRates) -> Row:
        name, team = each.workload or UNASSIGNED, each.team or UNKNOWN
        if repeated[each.workload, each.team, each.accelerator] > 1 and each.site:
            name += f" ({each.site})"
        unit = money(each.cost_per_million_output_tokens, live.currency)
        return [name, team, each.accelerator, *rates(each), unit]

    ranked = live.workloads
    if order is Order.IDLE:
        ranked = sorted(ranked, key=lambda each: -(each.idle_cost_per_hour or 0))
    repeated = Counter((each.workload, each.team, each.accelerator) for each in ranked)
    shown = room if room >= len(ranked) else room - 1
    rows = [row(each) for each in ranked[:shown]]
    if rest := ranked[shown:]:
        rows.append([plain(f"{len(rest):,} more", "dim"), "", "", *rates(add_rates(rest)), ""])
    return ["WORKLOAD", "TEAM", "CHIP", ">DEV", ">UTIL", ">COST/H", ">IDLE/H", ">PER MTOK"], rows


def _racks(live: Live, room: int) -> tuple[list[str], list[Row]]:
    racks = live.racks
    rows: list[Row] = [
        [
            rack.rack,
            rack.site or UNKNOWN,
            _meter(load(rack)),
            watts(rack.watts),
            watts(rack.budget_watts),
            percent(rack.throttled_fraction),
            provenance(rack, live.now),
        ]
        for rack in racks[:room]
    ]
    name = "RACK" if len(rows) == len(racks) else f"RACK {len(rows)}/{len(racks):,}"
    return [name, "SITE", "LOAD", ">DRAW", ">BUDGET", ">THROTTLED", "SOURCE"], rows


def _meter(fraction: float | None) -> Text:
    if fraction is None:
        return plain("no budget", "dim")
    filled = min(_METER, round(fraction * _METER))
    style = "red" if fraction >= SAFE_LOAD else "green"
    rest = plain("─" * (_METER - filled), "dim")
    return Text.assemble(("━" * filled, style), rest, (f" {percent(fraction):>4}", style))


def _alerts(live: Live, room: int) -> tuple[list[str], list[Row]]:
    def row(alert: Alert) -> Row:
        severity = plain(alert.severity, _SEVERITIES[alert.severity])
        state = plain("muted", "dim") if alert.muted_by else severity
        return [state, alert.rule, alert.subject, *age_and_stake(alert, live.now)]

    rows = [row(alert) for alert in live.alerts[:room]]
    name = "ALERT" if len(rows) == len(live.alerts) else f"ALERT {len(rows)}/{len(live.alerts):,}"
    return [name, "RULE", "SUBJECT", ">FOR", ">AT STAKE"], rows


def _columns(headers: list[str], rows: list[Row], width: int) -> list[Text]:
    """Lay out a section. A header with '>' is a figure; where room is short, names are cut."""
    cells = [[plain(header.lstrip(">")) for header in headers]]
    cells += [[plain(cell) if isinstance(cell, str) else cell for cell in row] for row in rows]
    sizes = [max(cell.cell_len for cell in column) for column in zip(*cells, strict=True)]
    names = [at for at, header in enumerate(headers) if not header.startswith(">")]
    while sum(sizes) + len(_GAP) * (len(sizes) - 1) > width:
        # The first column says most, so it keeps more.
        widest = max(names, key=lambda at: sizes[at] / (1 if at else 1.6))
        if sizes[widest] <= _NARROWEST:
            break
        sizes[widest] -= 1
    lines = [Text()]
    for row in cells:
        for at, cell in enumerate(row):
            cell.truncate(sizes[at], overflow="ellipsis")
            cell.align("left" if at in names else "right", sizes[at])
        lines.append(Text(_GAP).join(row))
    lines[1].stylize("bold underline")
    return lines

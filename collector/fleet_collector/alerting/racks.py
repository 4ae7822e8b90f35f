"""Each rack's budget, peak and throttled time, and whether another host fits."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from fleet_collector import callers
from fleet_collector.analysis.team_limits import tenancy
from fleet_collector.ledger.alerts import history, store
from fleet_collector.ledger.queries import selector
from fleet_collector.ledger.store import Ledger
from fleet_cost.power_plans import PowerPlan
from fleet_cost.tables import Tables
from fleet_cost.usage import Account
from fleet_rules.kinds.rack_power import SAFE_LOAD


class RackReport(Struct, kw_only=True):
    """A rack over a range. None is unknown."""

    site: str
    rack: str
    budget_watts: float | None
    measured_at: float | None = None  # the end of its last minute with a reading
    watts: float | None = None  # in that minute
    source: str | None = None  # pdu, bmc or modelled
    complete: bool = False  # every host was counted, and none was silent
    hosts: int = 0
    silent_hosts: int = 0
    peak_watts: float | None = None
    peak_fraction: float | None = None  # of the budget
    headroom_watts: float | None = None  # from the peak to the budget
    throttled_seconds: float | None = None  # device time held back by power
    throttled_fraction: float | None = None
    thermal_fraction: float | None = None
    host_watts: float | None = None  # what another host is taken to draw
    hosts_that_fit: int | None = None  # with the peak still under 80% of the budget
    fits_another_host: bool | None = None
    target_watts: float | None = None  # that the plans keep the peak under
    plans: list[PowerPlan] | None = None  # where they were asked for


class Racks(Struct):
    """What `fleetctl racks` prints."""

    since: float
    until: float
    racks: list[RackReport]
    simulated: bool = False


class RackDraw(NamedTuple):
    """A rack's watts in each step of a range."""

    site: str
    means: list[float | None]
    peaks: list[float | None]


def racks(
    state_dir: Path, tables: Tables, since: float, until: float, host_watts: float | None = None
) -> list[RackReport]:
    """Return every rack with history or a budget, fullest first.

    Another host draws `host_watts`, or else the peak of the rack's hungriest. A caller who is
    limited to teams gets the racks that no other team uses.
    """
    with store.reading(state_dir) as db:
        subjects = history.subjects(db, "rack")
        summaries = history.rack_summaries(db, since, until)
    reports = []
    for number, row in summaries.items():
        if number not in subjects:
            continue
        labels = subjects[number][1]
        site, name = labels.get("site", ""), labels["rack"]
        device_s = row.device_s
        report = RackReport(
            site=site,
            rack=name,
            budget_watts=tables.rack_budget(site, name),
            measured_at=row.time,
            watts=row.watts,
            source=row.source,
            complete=bool(row.complete),
            hosts=row.hosts,
            silent_hosts=row.silent_hosts,
            peak_watts=row.peak_watts,
            throttled_seconds=row.throttled_s if device_s else None,
            throttled_fraction=row.throttled_s / device_s if device_s else None,
            thermal_fraction=row.thermal_s / device_s if device_s else None,
            host_watts=host_watts or row.host_watts or None,
        )
        _add_headroom(report, row.peak_watts)
        reports.append(report)
    seen = {(site.casefold(), each.rack.casefold()) for each in reports for site in (each.site, "")}
    reports += [
        RackReport(site=site, rack=name, budget_watts=budget)
        for (site, name), budget in tables.racks.items()
        if (site.casefold(), name.casefold()) not in seen
    ]
    if (caller := callers.current()).limited:
        with Ledger.read(state_dir) as ledger:
            own = tenancy(ledger, caller).own_racks
        reports = [each for each in reports if (each.site, each.rack) in own]
    return sorted(reports, key=lambda each: (-(each.peak_fraction or 0), each.site, each.rack))


def rack_draw(
    state_dir: Path, name: str, sites: Sequence[str], edges: Sequence[int]
) -> RackDraw | None:
    """Return a rack's draw from each edge to the next, if a name and some sites mean just one."""
    wanted = selector({"rack": [name]} | ({"site": sites} if sites else {}))
    with store.reading(state_dir) as db:
        found = [
            (number, rack)
            for number, (_, labels) in history.subjects(db, "rack").items()
            if wanted(rack := Account(labels.get("site", ""), labels["rack"]))
        ]
        if len(found) != 1:
            return None
        ((number, rack),) = found
        if (caller := callers.current()).limited:
            with Ledger.read(state_dir) as ledger:
                if (rack.site, rack.rack) not in tenancy(ledger, caller).own_racks:
                    return None
        steps = [history.rack_watts(db, number, *span) for span in pairwise(edges)]
    return RackDraw(rack.site, [mean for mean, _ in steps], [peak for _, peak in steps])


def _add_headroom(report: RackReport, peak: float) -> None:
    if not (budget := report.budget_watts):
        return
    report.peak_fraction, report.headroom_watts = peak / budget, budget - peak
    room = SAFE_LOAD * budget - peak
    count = int(room // report.host_watts) if report.host_watts else None
    # A draw that leaves hosts out can show that a rack is full, but never that it has room.
    if room <= 0 or count == 0:
        report.hosts_that_fit, report.fits_another_host = 0, False
    elif count and report.complete:
        report.hosts_that_fit, report.fits_another_host = count, True

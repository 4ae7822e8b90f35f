"""Power plans for racks, from their readings and from what the ledger has of their hosts."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import numpy as np

from fleet_collector.alerting.racks import RackReport
from fleet_collector.ledger import periods
from fleet_collector.ledger.alerts import history, store
from fleet_collector.ledger.demand import Demand
from fleet_collector.ledger.schema import PERIOD
from fleet_collector.ledger.store import Ledger
from fleet_core.errors import InputError, suggest
from fleet_cost.catalogue import Catalogue
from fleet_cost.power_plans import HostDraw, RackDraw, Values, after_moves, plans
from fleet_cost.usage import Account

_FIELDS = (
    *("busy_s", "idle_s", "measured_j", "measured_s"),
    *("modelled_j", "modelled_s", "host_j", "host_s"),
)


def add_plans(
    reports: list[RackReport],
    state_dir: Path,
    ledger: Ledger,
    catalogue: Catalogue,
    span: tuple[float, float],
    *,
    names: Collection[str],
    target: float,
    device_share: float,
) -> None:
    """Give plans to the racks named, or else to those that peaked above a part of their budget."""
    known = {report.rack.casefold() for report in reports}
    for name in names:
        if name.casefold() not in known:
            raise InputError(f"--rack: no rack is named {name!r}{suggest(name, sorted(known))}")
    wanted = {name.casefold() for name in names}
    with store.reading(state_dir) as db:
        readings = history.rack_peaks(db, *span, PERIOD)
    if not (starts := sorted({start for each in readings.values() for start in each})):
        return
    place = {start: n for n, start in enumerate(starts)}
    draws = {
        (each.site, each.rack): RackDraw(
            each.rack,
            each.budget_watts * target,
            np.array([peaks.get(start, 0.0) for start in starts]),
        )
        for each in reports
        if each.budget_watts and (peaks := readings.get((each.site, each.rack)))
    }
    # A rack can take a host only if all of it is counted. Without a reading, it is at its fullest.
    takers = {
        (each.site, each.rack): replace(
            rack, peaks=np.where(rack.peaks, rack.peaks, rack.peaks.max())
        )
        for each in reports
        if each.complete and (rack := draws.get((each.site, each.rack)))
    }
    demand = Demand(ledger, starts[0], periods.ceiling(starts[-1] + 1, PERIOD))
    for report in reports:
        chosen = report.rack.casefold() in wanted if names else (report.peak_fraction or 0) > target
        if not chosen or not (rack := draws.get((report.site, report.rack))):
            continue
        others = {
            key: other
            for key, other in takers.items()
            if key[0] == report.site and other.name != rack.name
        }
        by_host: dict[str, dict[Account, Values]] = defaultdict(dict)
        for account, rows in demand.of_rack(report.site, report.rack, _FIELDS).items():
            sums = by_host[account.host][account] = np.zeros((len(_FIELDS), len(starts)))
            for start in rows.keys() & place.keys():
                sums[:, place[start]] = rows[start]
        counts = demand.host_devices(by_host)
        hosts = [
            _host(name, counts[name], accounts, catalogue, device_share)
            for name, accounts in sorted(by_host.items())
        ]
        report.target_watts = rack.target_watts
        rack = replace(rack, hosts=hosts, host_peak_watts=report.host_watts or 0)
        found = plans(rack, list(others.values()))
        # A draw that leaves hosts out can show that a rack is full, but never that it has room.
        report.plans = [plan for plan in found if report.complete or not plan.added_hosts]
        # Every rack's moves can then be made together.
        moves = [move for plan in found for move in plan.moves]
        takers |= {key: after_moves(other, rack, moves) for key, other in others.items() if moves}


def _host(
    name: str, devices: int, sums: dict[Account, Values], catalogue: Catalogue, device_share: float
) -> HostDraw:
    total = np.sum(list(sums.values()), axis=0)
    busy, idle, measured_j, measured_s, modelled_j, modelled_s, host_j, host_s = total
    seconds = measured_s + modelled_s
    watts = (measured_j + modelled_j) / seconds.clip(1)
    wall = np.where(host_s > 0, host_j / host_s.clip(1), watts / device_share) * devices
    training = sum(each[0].sum() for account, each in sums.items() if account.purpose == "training")
    kinds = {account.accelerator for account in sums} - {""}
    return HostDraw(
        name,
        catalogue.find(kinds.pop()) if len(kinds) == 1 else None,
        devices,
        training > busy.sum() / 2,
        watts,
        busy / (busy + idle).clip(1),
        wall,
    )

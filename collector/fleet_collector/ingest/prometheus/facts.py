"""A window's devices and engines as facts. Tokens go to the devices of whoever served them."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from fleet_collector.ingest.prometheus import pods
from fleet_collector.ingest.prometheus.client import Times, Values
from fleet_collector.ingest.prometheus.devices import (
    NOBODY,
    SLURM,
    ScrapedDevice,
    ScrapedHost,
    machine_of,
    read_devices,
)
from fleet_collector.ingest.prometheus.engines import FIGURES, ServedModel, read_engines
from fleet_collector.ingest.prometheus.pods import Pod
from fleet_collector.ingest.prometheus.scrapes import ratio
from fleet_collector.ingest.prometheus.shares import Holding, Tenant, divide
from fleet_collector.ingest.prometheus.window import QueryWindow
from fleet_collector.ledger.devices import DeviceName
from fleet_collector.ledger.schema import PERIOD
from fleet_core.labels import fold_labels
from fleet_core.messages import MAX_LABEL_LENGTH
from fleet_core.metrics.labels import SeriesLabels, address_of, workload_of_pod
from fleet_cost.catalogue import Catalogue
from fleet_cost.facts import Fact
from fleet_cost.jobs import Job
from fleet_cost.usage import Series

FACT_MS = 300_000  # the length of a fine fact, which divides a quarter hour
_BURST = 0.1  # of utilization, by which five minutes exceed their quarter hour


class DeviceFacts(NamedTuple):
    """One device under one set of labels. Its facts get the device's id when they are booked."""

    series: Series
    device: DeviceName
    observed: list[Fact]
    gaps: list[Fact]
    memory_bytes: float = 0.0
    counted: tuple[int, int] | None = None  # when an engine ran whose tokens are in other facts
    job: Job | None = None


class ScrapedFleet:
    """Making one reads a window from the server. `facts` then needs the server no more."""

    def __init__(self, window: QueryWindow, catalogue: Catalogue) -> None:
        self._window = window
        self._hosts: dict[ScrapedHost, list[ScrapedDevice]] = defaultdict(list)
        self._aliases: dict[tuple[str, str], set[ScrapedHost]] = defaultdict(set)
        self._pods: dict[Pod, ScrapedHost] = {}
        for device in read_devices(window):
            self._hosts[device.machine].append(device)
            self._pods |= {
                pod: device.machine for _, pod in device.holders if pod not in (NOBODY, SLURM)
            }
            for alias in device.aliases:
                self._aliases[device.machine.cluster, alias].add(device.machine)
            if not device.unit.accelerator:
                window.noticed.note("accelerator", device.label)
            elif (chip := catalogue.find(device.unit.accelerator)) and not device.memory_bytes:
                device.memory_bytes[""] = (chip.memory_gb or 0) * 2**30
        self._tenants: dict[ScrapedHost, dict[Hashable, Tenant]] = defaultdict(dict)
        self._serving: dict[Hashable, list[ServedModel]] = defaultdict(list)
        self._homes: dict[ServedModel, ScrapedHost] = {}
        self._host_names: dict[ServedModel, list[str]] = {}
        self._place_pods()
        self._place_engines(read_engines(window, self._host_at))
        window.noticed.pods |= bool(self._pods)
        self._pod_labels = pods.describe(window, "kube_pod_labels", self._pods)

    def _place_pods(self) -> None:
        """Where a host's exporter names no pods, share its devices by what each pod asked for."""
        naming = {
            (d.machine.cluster, d.exporter.name)
            for m in set(self._pods.values())
            for d in self._hosts[m]
        }
        self._blind = {
            m for m, some in self._hosts.items() if (m.cluster, some[0].exporter.name) not in naming
        }
        for place, requests in pods.requests(self._window).items() if self._blind else ():
            for machine in self._aliases.get(place, set()) & self._blind:
                for request in requests:
                    self._pods[request.pod] = machine
                    self._tenants[machine][request.pod] = partial(
                        request.share, len(self._hosts[machine])
                    )

    def _host_at(self, cluster: str, address: str) -> str:
        known = self._aliases.get((cluster, address), ())
        return next(iter(known)).host if len(known) == 1 else address

    def _place_engines(self, models: list[ServedModel]) -> None:
        """An engine has its pod's devices, or else its host's if no pod or job holds any there."""
        window = self._window
        nodes = pods.nodes(window, {each.pod for each in models} - self._pods.keys())
        free = {
            machine
            for machine, devices in self._hosts.items()
            if machine not in self._tenants
            and all(pod == NOBODY for device in devices for _, pod in device.holders)
        }
        for each in models:
            names = (
                nodes.get(each.pod),
                *window.labels.host_names(each.labels),
                address_of(each.labels)[0],
            )
            self._host_names[each] = list(filter(None, names)) or ["unknown"]
            if each.pod in self._pods:
                self._homes[each] = self._pods[each.pod]
                self._serving[each.pod].append(each)
                continue
            self._homes[each] = home = self._host_of(each.labels, self._host_names[each])
            if (
                home in free
                and (home in self._blind or not each.pod.name)
                and each.role != "frontend"
            ):
                self._tenants[home][each] = each.runs
                self._serving[each].append(each)
            elif each.role != "frontend":
                window.noticed.note("unplaced", each.label)

    def _host_of(self, labels: SeriesLabels, names: list[str]) -> ScrapedHost:
        """Return the host with devices that one of an engine's names is of, or else its own."""
        own = machine_of(self._window, labels, names[0])
        for name in names:
            known = self._aliases.get((own.cluster, name), set())
            fits = [host for host in known if len(known) == 1 or host.site == own.site]
            if len(fits) == 1:
                return fits[0]
        return own

    def __len__(self) -> int:
        return sum(map(len, self._hosts.values())) + len(self._homes)

    def facts(self, *, fine: bool) -> Iterator[DeviceFacts]:
        """Yield every fact. Unless `fine`, a host's even quarter hour is one fact a device."""
        grids = {
            host: _grid(self._window, self._hosts.get(host, []), fine)
            for host in {*self._hosts, *self._homes.values()}
        }
        working: dict[ServedModel, list[tuple[ScrapedDevice, Series, Holding]]] = defaultdict(list)
        for machine, devices in self._hosts.items():
            size = _most_at_once(devices)
            for device in devices:
                for holding in divide(self._window, device, self._tenants[machine], grids[machine]):
                    series = self._held(device, holding, size)
                    if not (models := self._serving.get(holding.holder)):
                        yield _device_facts(device, series, holding, None)
                        continue
                    for model, own in zip(models, _by_model(holding, models), strict=True):
                        working[model].append((device, self._served(series, model), own))
        for model, home in self._homes.items():
            holdings = [holding for _, _, holding in working[model]]
            counts, left = _share_out(model, holdings, grids[home])
            for (device, series, holding), figures in zip(working[model], counts, strict=True):
                yield _device_facts(device, series, holding, figures)
            # Another import may find no device for it, and book its tokens under any of its names.
            series = self._served(self._labelled(home, model.pod, model.labels), model)
            ran = max(model.start_ms, self._window.start_ms), min(model.end_ms, self._window.end_ms)
            names = {name.lower(): name for name in (*self._host_names[model], series.host)}
            for host in names.values() if model.totals and ran[0] < ran[1] else ():
                itself = DeviceName(host, home.site or None, "", None, "")
                own_facts = left if host == series.host else []
                yield DeviceFacts(series._replace(host=host), itself, own_facts, [], counted=ran)
        self._hosts.clear()  # the samples, which take far more room than their facts

    def _held(self, device: ScrapedDevice, holding: Holding, size: int) -> Series:
        series = self._labelled(device.machine, holding.pod, dict(holding.labels))
        name = device.unit.accelerator or "unknown"
        return series._replace(accelerator=name, host_devices=size)

    def _labelled(self, machine: ScrapedHost, pod: Pod, labels: SeriesLabels) -> Series:
        names, of_pod = self._window.labels, self._pod_labels.get(pod, {})
        workload = names.get(of_pod, "workload") or names.get(labels, "workload")
        own = {"namespace": pod.namespace * bool(pod.name), "user": labels.get("job_user", "")}
        return Series(
            machine.host[:MAX_LABEL_LENGTH],
            machine.site,
            names.get(labels, "rack"),
            names.or_stand_in(labels, "team"),
            workload=workload or (pod.name and workload_of_pod(pod.name)),
            workload_team=names.get(of_pod, "team", "label_team"),
            imported=True,
            labels=fold_labels(names.own_stand_ins | names.own(labels)),
            workload_labels=fold_labels(
                own | names.own({k: v for k, v in of_pod.items() if k.startswith("label_")})
            ),
        )

    def _served(self, series: Series, model: ServedModel) -> Series:
        names = self._window.labels
        team = names.get(model.labels, "team")
        own = names.own(model.labels).items() - set(series.labels)
        return series._replace(
            workload=names.get(model.labels, "workload")
            or series.workload
            or model.model
            or model.engine,
            workload_team=series.workload_team or ("" if team == series.team else team),
            model=model.model[:MAX_LABEL_LENGTH],
            purpose="inference",
            role=model.role,
            workload_labels=fold_labels(dict(own) | dict(series.workload_labels)),
        )


def _grid(window: QueryWindow, devices: list[ScrapedDevice], fine: bool) -> Times:
    """Return where a host's facts are cut: each quarter hour, and finer where a holder bursts."""
    step, cells = PERIOD * 1000, PERIOD * 1000 // FACT_MS
    first = window.start_ms // step * step
    edges = np.arange(first, window.end_ms + step, step)[:, None] + np.arange(cells) * FACT_MS
    cut = np.full(edges.shape, fine)
    loads: dict[Hashable, Values] = {}
    for device in () if fine else devices:
        for holder, (_, times, values) in device.utilizations:
            at = times.searchsorted(np.append(edges, edges[-1, -1] + FACT_MS))
            totals = np.append(0, values.clip(0, 1).cumsum())
            loads[holder] = loads.get(holder, 0) + np.diff((totals[at], at))
    for load in loads.values():
        means = ratio(*load.reshape(2, -1, cells))
        quarters = ratio(*load.reshape(2, -1, cells).sum(2))
        cut[(means - quarters[:, None] > _BURST).any(1)] = True
    cut[:, 0] = True
    inside = edges[cut & (edges > window.start_ms) & (edges < window.end_ms)]
    return np.concatenate(([window.start_ms], inside, [window.end_ms]))


def _most_at_once(devices: list[ScrapedDevice]) -> int:
    """Return how many devices a host has. A card that replaces another adds none."""
    spans = [device.span for device in devices]
    at_once = max(sum(start <= time <= end for start, end in spans) for time, _ in spans)
    return max(at_once, len({device.unit.number for device in devices}))


def _by_model(holding: Holding, models: list[ServedModel]) -> Iterator[Holding]:
    """Divide a holding among the models that ran at each time, or else give it to the nearest."""
    if len(models) == 1:
        yield holding
        return
    starts = np.append(holding.starts, [gap[0] for gap in holding.gaps])
    ends = np.append(holding.ends, [gap[1] for gap in holding.gaps])
    overlap = np.array(
        [np.minimum(ends, m.end_ms) - np.maximum(starts, m.start_ms) for m in models]
    )
    weights = np.where((overlap > 0).any(0), np.maximum(overlap, 0), overlap == overlap.max(0))
    for row in weights / weights.sum(0):
        parts, of_gaps = np.split(row, [len(holding.starts)])
        keep = parts > 0
        shared = zip(holding.gaps, of_gaps.tolist(), strict=True)
        gaps = [(start, end, share * part) for (start, end, share), part in shared if part]
        yield Holding(
            holding.holder, holding.labels, holding.starts[keep], holding.ends[keep],
            (holding.share * parts)[keep], holding.readings[:, keep], gaps,
        )  # fmt: skip


def _share_out(
    model: ServedModel, holdings: list[Holding], grid: Times
) -> tuple[list[Values], list[Fact]]:
    """Return a model's counts for each piece of its holdings, and facts for those that fit none.

    Counts are whole numbers, and add up to the counters' increase.
    """
    lasting = np.clip((model.start_ms, model.end_ms), grid[0], grid[-1])
    edges = np.unique(
        np.concatenate([grid, lasting, *(h.starts for h in holdings), *(h.ends for h in holdings)])
    )
    starts, counts = edges[:-1], model.counts(edges)
    if holdings and all(len(each.starts) == len(starts) for each in holdings):  # none has a hole
        reached = np.cumsum([np.zeros(len(starts)), *(each.share for each in holdings)], 0)
        return list(np.diff(np.rint(counts * (reached / reached[-1])[:, None]), axis=0)), []
    pieces = [each.ends.searchsorted(starts, "right") for each in holdings]
    weights = np.zeros((len(holdings) + 1, len(starts)))
    for row, (each, piece) in enumerate(zip(holdings, pieces, strict=True), 1):
        inside = np.append(each.starts, edges[-1])[piece] <= starts
        weights[row, inside] = each.share[piece[inside]]
    reached = weights.cumsum(0)
    held, left = np.flatnonzero(reached[-1]), []
    for at in np.flatnonzero((reached[-1] == 0) & ~np.isnan(counts).all(0)).tolist():
        # An engine and its devices are scraped at different moments, and each misses some.
        nearest = held[abs(held - at).argmin()] if len(held) else at
        if len(held) and edges[max(at, nearest)] - edges[min(at, nearest) + 1] <= FACT_MS:
            counts[:, nearest] = np.nan_to_num(counts[:, nearest]) + counts[:, at]
        else:
            (figures,) = _columns(counts[None, :, at])
            left.append(
                Fact(int(starts[at]), int(edges[at + 1]), 0, 0.0, None, None, None, None, *figures)
            )
    given = np.rint(counts[:, held] * (reached[:, None, held] / reached[-1, held]))
    found = []
    for row, (each, piece) in enumerate(zip(holdings, pieces, strict=True), 1):
        mine = weights[row, held] > 0
        own = (given[row] - given[row - 1])[:, mine]
        sums, known = np.zeros((2, len(each.starts), len(FIGURES)))
        np.add.at(sums, piece[held[mine]], np.nan_to_num(own).T)
        np.add.at(known, piece[held[mine]], 1.0 * ~np.isnan(own).T)
        found.append(np.where(known, sums, np.nan).T)
    return found, left


def _columns(table: Values) -> list[list[Any]]:
    """Return each row with None for NaN, and as integers if it is whole, which take less room."""
    unknown = np.isnan(table)
    whole = np.where(unknown, 0, table).astype(np.int64)
    are_whole = ((whole == table) | unknown).all(1).tolist()
    rows = [(whole if flag else table)[n].tolist() for n, flag in enumerate(are_whole)]
    for n in np.flatnonzero(unknown.any(1)).tolist():
        rows[n] = [None if u else v for v, u in zip(rows[n], unknown[n].tolist(), strict=True)]
    return rows


def _device_facts(
    device: ScrapedDevice, series: Series, holding: Holding, counts: Values | None
) -> DeviceFacts:
    """Return the facts of a holding."""
    seconds = (holding.ends - holding.starts) * holding.share / 1000
    rows = [seconds[None], holding.readings, *([] if counts is None else [counts])]
    billed, *readings = _columns(np.concatenate(rows))
    figures = readings[len(holding.readings) :] or [[None] * len(billed)] * len(FIGURES)
    columns: tuple[Iterable[Any], ...] = (
        *(holding.starts.tolist(), holding.ends.tolist(), repeat(0), billed, *readings[:3]),
        *(repeat(None), *figures, repeat(None), *readings[3 : len(holding.readings)]),
    )
    gaps = [Fact(a, b, 0, (b - a) * share / 1000) for a, b, share in holding.gaps]
    unit, size = device.unit, device.memory_bytes.get("") or sum(device.memory_bytes.values())
    name = DeviceName(
        series.host, series.site or None, unit.uuid or None, unit.number, series.accelerator
    )
    job = _job(series, holding)
    return DeviceFacts(series, name, list(map(Fact, *columns)), gaps, size, job=job)


def _job(series: Series, holding: Holding) -> Job | None:
    """Return the pod or the Slurm job of a holding. Exporters do not give a pod's UID."""
    pod, labels = holding.pod, dict(holding.labels)
    if number := labels.get("hpc_job") or labels.get("job_id"):
        user = labels.get("job_user", "")
        return Job("slurm", number[:MAX_LABEL_LENGTH], "", series.workload, user=user)
    if not pod.name or pod == SLURM:
        return None
    return Job(
        "kubernetes", f"{pod.namespace}/{pod.name}", pod.name, series.workload, pod.namespace
    )

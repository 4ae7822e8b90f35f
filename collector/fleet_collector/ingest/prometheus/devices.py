"""Sorting exporters' series into physical devices, however many series repeat each."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from fleet_collector.ingest.prometheus import pods
from fleet_collector.ingest.prometheus.client import RawSeries
from fleet_collector.ingest.prometheus.pods import Pod
from fleet_collector.ingest.prometheus.scrapes import usual_interval
from fleet_collector.ingest.prometheus.window import FEW_SAMPLES, QueryWindow
from fleet_collector.ledger.devices import UUID_LENGTH
from fleet_core.metrics.exporters import EXPORTERS, Exporter, Metric, Unit
from fleet_core.metrics.labels import SeriesLabels, address_of, names_an_exporter, workload_of_pod

NOBODY = Pod()
SLURM = Pod(name="slurm")

_SIZES = ("memory_total_bytes", "memory_free_bytes", "memory_reserved_bytes")


class ScrapedHost(NamedTuple):
    """A host. Clusters repeat each other's host names."""

    cluster: str
    site: str
    host: str


@dataclass
class ScrapedDevice:
    """One physical device in one window. A part is a slice or a core, or "" for the whole."""

    machine: ScrapedHost
    unit: Unit
    exporter: Exporter
    interval_ms: int
    named: bool  # its host is known by a name, and not only by an address
    aliases: set[str] = field(default_factory=set)  # of its host
    # By quantity, part and process: the copies of a series.
    readings: dict[tuple[str, str, str], list[RawSeries]] = field(default_factory=dict)
    shares: dict[str, float] = field(default_factory=dict)
    memory_bytes: dict[str, float] = field(default_factory=dict)
    holders: dict[tuple[str, Pod], list[RawSeries]] = field(default_factory=dict)
    utilizations: list[tuple[Pod, RawSeries]] = field(default_factory=list)

    @property
    def label(self) -> str:
        """How to name it to a person."""
        device = self.unit.uuid if self.unit.number is None else str(self.unit.number)
        return "/".join(filter(None, (self.machine.site, self.machine.host, device)))

    @property
    def series(self) -> list[RawSeries]:
        """Every series that shows it to be there."""
        return [series for each in self.holders.values() for series in each]

    @property
    def span(self) -> tuple[int, int]:
        """The times of its first and last samples."""
        series = self.series
        return int(min(s.times[0] for s in series)), int(max(s.times[-1] for s in series))

    def take(self, other: "ScrapedDevice") -> None:
        """Add the series of the same device under another name."""
        self.aliases |= other.aliases
        self.shares |= other.shares
        self.utilizations += other.utilizations
        self.memory_bytes |= other.memory_bytes
        for key, readings in other.readings.items():
            self.readings.setdefault(key, []).extend(readings)
        for holder, series in other.holders.items():
            self.holders.setdefault(holder, []).extend(series)


def machine_of(window: QueryWindow, labels: SeriesLabels, host: str) -> ScrapedHost:
    """Return where a series comes from. A cluster is a site, unless a label names the site."""
    cluster = window.labels.get(labels, "cluster")
    return ScrapedHost(cluster, window.labels.or_stand_in(labels, "site") or cluster, host)


def read_devices(window: QueryWindow) -> list[ScrapedDevice]:
    """Return the devices that have samples in a window."""
    devices: dict[Hashable, ScrapedDevice] = {}
    for exporter in EXPORTERS:
        _ExporterReader(window, exporter, devices).read()
    # Two jobs or two exporters may each have their own name for the host.
    kept: dict[Hashable, list[ScrapedDevice]] = defaultdict(list)
    for key, device in sorted(
        devices.items(), key=lambda item: (not item[1].named, item[1].machine)
    ):
        unit = device.unit
        unique = (
            unit.uuid
            if len(unit.uuid) >= UUID_LENGTH
            else unit.machine and (unit.machine, unit.number)
        )
        for twin in (same := kept[unique or key]):
            if max(twin.span[0], device.span[0]) <= min(twin.span[1], device.span[1]):
                twin.take(device)
                break
        else:
            same.append(device)
    return [device for same in kept.values() for device in same]


class _ExporterReader:
    def __init__(
        self, window: QueryWindow, exporter: Exporter, devices: dict[Hashable, ScrapedDevice]
    ) -> None:
        self._window, self._exporter, self._devices = window, exporter, devices
        self._read = [
            (metric, series)
            for metric in exporter.metrics
            if metric.quantity not in _SIZES
            for series in window.read(metric.name, metric.matchers)
        ]
        every = [series.labels for _, series in self._read]
        self._interval_ms = usual_interval(series for _, series in self._read[:200])
        self._info = {self._id(s.labels): s.labels for s in window.read(exporter.info, last=True)}
        self._own_pods = {_kind(_target(window, each)) for each in every if "exported_pod" in each}
        nameless = {_target(window, each) for each in every if not window.labels.host_names(each)}
        self._nodes = pods.nodes(window, nameless)
        self._numbers: dict[tuple[ScrapedHost, bool], set[int]] = defaultdict(set)
        self._placed: dict[Hashable, list[tuple[ScrapedDevice, Unit, Pod]]] = {}

    def read(self) -> None:
        """Add this exporter's series to the devices."""
        if not self._read:
            return
        window = self._window
        for metric, series in self._read if self._exporter.numbers_across_hosts else ():
            for machine, _, unit in self._units(series.labels):
                self._numbers[machine, metric.quantity == "presence"].add(unit.number or 0)
        first: dict[int, tuple[ScrapedDevice, Metric, dict[str, str]]] = {}
        for metric, series in self._read:
            for device in self._add(metric, series):
                first.setdefault(id(device), (device, metric, series.labels))
        self._size_memory()
        # A device that appears after the start may be coming back from a gap.
        late = defaultdict(list)
        for device, metric, labels in first.values():
            window.noticed.saw(self._exporter.name, device.label)
            few = all(len(each.times) < FEW_SAMPLES for each in device.series)
            if few or (device.span[0] > window.start_ms and window.longest_gap_ms):
                late[metric].append(labels)
        for metric, each in late.items():
            for series in window.before(
                metric.name, metric.matchers, each, self._exporter.id_labels, self._device_of
            ):
                self._add(metric, series)

    def _size_memory(self) -> None:
        """Take each total as it is published, or else as the sum of one scrape's parts."""
        window = self._window
        sizes: dict[Hashable, dict[str, float]] = defaultdict(dict)
        for metric in (each for each in self._exporter.metrics if each.quantity in _SIZES):
            for labels, _, values in window.read(metric.name, metric.matchers, last=True):
                sizes[frozenset(labels.items())][metric.quantity] = values[-1] * metric.scale
        for metric, (labels, times, values) in self._read:
            key = frozenset(labels.items())
            if metric.quantity == "memory_used_bytes" and (size := sizes.get(key)):
                used = values[times.searchsorted(window.end_ms, "right") - 1]
                summed = used + sum(size.values()) if "memory_free_bytes" in size else 0
                for device, unit, _ in self._placed[key, False]:
                    device.memory_bytes[unit.part] = float(size.get("memory_total_bytes", summed))

    def _id(self, labels: SeriesLabels) -> str:
        return next(filter(None, map(labels.get, self._exporter.id_labels)), "")

    def _device_of(self, labels: SeriesLabels) -> Hashable:
        return tuple(
            (machine, unit.uuid or unit.number) for machine, _, unit in self._units(labels)
        )

    def _units(self, labels: SeriesLabels) -> Iterator[tuple[ScrapedHost, list[str], Unit]]:
        window = self._window
        labels = {**self._info.get(self._id(labels), {}), **labels}
        names = window.labels.host_names(labels)
        if not names and (node := self._nodes.get(_target(window, labels))):
            names = [node]
        host = names[0] if names else address_of(labels)[0] or window.labels.get(labels, "host")
        units = [
            u for u in self._exporter.units(labels, window.labels) if u.uuid or u.number is not None
        ]
        if not (host and units):
            window.noticed.note("device" if host else "host", self._exporter.name)
        for unit in units if host else ():
            name = unit.accelerator or window.labels.or_stand_in(labels, "accelerator")
            yield machine_of(window, labels, host), names, unit._replace(accelerator=name)

    def _add(self, metric: Metric, series: RawSeries) -> list[ScrapedDevice]:
        presence = metric.quantity == "presence"
        key = (frozenset(series.labels.items()), presence)
        if key not in self._placed:
            self._placed[key] = list(self._place(series.labels, presence))
        np.multiply(series.values, metric.scale, out=series.values)
        for device, unit, holder in self._placed[key]:
            if metric.quantity == "utilization":
                device.utilizations.append((holder, series))
            reading = (metric.quantity, unit.part, unit.process)
            device.readings.setdefault(reading, []).append(series)
            device.holders.setdefault((unit.part, holder), []).append(series)
        return [device for device, _, _ in self._placed[key]]

    def _place(
        self, labels: SeriesLabels, presence: bool
    ) -> Iterator[tuple[ScrapedDevice, Unit, Pod]]:
        for machine, names, unit in self._units(labels):
            if numbers := self._numbers.get((machine, presence)):
                unit = unit._replace(number=sum(number < (unit.number or 0) for number in numbers))
            key = (machine, unit.uuid or (self._exporter.name, unit.number))
            if (device := self._devices.get(key)) is None:
                device = ScrapedDevice(
                    machine, unit, self._exporter, self._interval_ms, bool(names)
                )
                self._devices[key] = device
            device.aliases.update(names, [address_of(labels)[0]])
            device.shares[unit.part] = unit.share
            yield device, unit, self._holder(labels)

    def _holder(self, labels: SeriesLabels) -> Pod:
        """Return who holds a device. Where nobody does, `pod` names the exporter itself."""
        pod = pods.pod_of(self._window, labels)
        own = pod == _target(self._window, labels) and (
            _kind(pod) in self._own_pods
            or pod.name == labels.get("Hostname")
            or names_an_exporter(pod.name)
        )
        if pod.name and not own:
            return pod
        return SLURM if "hpc_job" in labels or "job_id" in labels else NOBODY


def _target(window: QueryWindow, labels: SeriesLabels) -> Pod:
    """Return the pod that was scraped, unless the exporter's own labels have replaced its name."""
    namespace = labels.get("namespace") or labels.get("kubernetes_namespace", "")
    name = labels.get("pod") or labels.get("kubernetes_pod_name", "")
    return Pod(window.labels.get(labels, "cluster"), namespace, name)


def _kind(pod: Pod) -> tuple[str, str]:
    return pod.namespace, workload_of_pod(pod.name)

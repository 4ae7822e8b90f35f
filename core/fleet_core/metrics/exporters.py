"""Device exporters as a Prometheus server holds them: many hosts' series, side by side."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from fleet_core.metrics.devices import NEURON_NAMES, PRESETS, SLICE_LABEL, Preset, Quantity
from fleet_core.metrics.labels import LabelMap, SeriesLabels

_MIB = 2**20
_BOOKED = (
    *("utilization", "power_watts", "power_throttled_seconds"),
    *("memory_used_bytes", "memory_free_bytes", "memory_reserved_bytes", "memory_total_bytes"),
)
_AMD_PARTITIONS = {"dpx": 2, "tpx": 3, "qpx": 4, "cpx": 8}
_NEURON_CORES = {"inf1": 4, "trn2": 4, "trn3": 4}  # as the runtime numbers them; others have two
_TPU = 'make="cloud-tpu"'


class Metric(NamedTuple):
    """One metric. That of `presence` shows that a device is there, and nothing else."""

    name: str
    quantity: Quantity | Literal["presence"]
    scale: float = 1
    matchers: str = ""


class Unit(NamedTuple):
    """What a series measures: a device, or a slice or core that is `share` of one."""

    uuid: str
    number: int | None
    accelerator: str
    part: str = ""
    share: float = 1.0
    process: str = ""  # the readings of different processes add up
    machine: str = ""  # the cloud's id for its host


@dataclass(frozen=True)
class Exporter:
    """One exporter. Its `info` series lend their labels to those with the same `id_labels`."""

    name: str
    metrics: tuple[Metric, ...]
    units: Callable[[SeriesLabels, LabelMap], list[Unit]]
    id_labels: tuple[str, ...]  # the first that a series has outlasts the exporter's restarts
    info: str = ""
    numbers_across_hosts: bool = False


def _of(preset: Preset) -> tuple[Metric, ...]:
    return tuple(Metric(n, q, scale) for q, (n, scale) in preset.metrics.items() if q in _BOOKED)


def _number(text: str) -> int | None:
    match = re.fullmatch(r"\D*(\d{1,4})", text)
    return int(match[1]) if match else None


def mig_share(profile: str, card: str) -> float:
    """Return how much of a card a MIG profile such as `3g.40gb` is."""
    size = re.search(r"(\d)g\.", profile)
    return int(size[1] if size else 1) / (4 if re.search(r"A30\b|RTX PRO 6000", card) else 7)


def _nvidia(preset: Preset) -> Callable[[SeriesLabels, LabelMap], list[Unit]]:
    def units(labels: SeriesLabels, names: LabelMap) -> list[Unit]:
        uuid = names.get(labels, "device", preset.id_label)
        uuid = f"GPU-{uuid}" if re.fullmatch("[0-9a-f-]{36}", uuid) else uuid
        index = _number(names.get(labels, "index", preset.index_label))
        name = names.get(labels, "accelerator", preset.name_label)
        if not (part := labels.get(SLICE_LABEL)):
            return [Unit(uuid, index, name)]
        return [Unit(uuid, index, name, part, mig_share(labels.get("GPU_I_PROFILE", ""), name))]

    return units


def _amd(labels: SeriesLabels, names: LabelMap) -> list[Unit]:
    name = names.get(labels, "accelerator", "card_series", "card_model")
    name = match[1] if (match := re.search(r"\[(.+)\]", name)) else name
    parts = _AMD_PARTITIONS.get(labels.get("gpu_compute_partition_type", "").lower(), 1)
    if (number := _number(names.get(labels, "index", "gpu_id"))) is None:
        return []
    # Each partition has a gpu_id of its own.
    part = str(number % parts) if parts > 1 else ""
    return [Unit("", number // parts, name, part, 1 / parts)]


def _neuron(labels: SeriesLabels, names: LabelMap) -> list[Unit]:
    family = labels.get("instance_type", "")[:4]
    name = names.get(labels, "accelerator") or NEURON_NAMES.get(family, "")
    machine = labels.get("instance_id", "")
    if (core := _number(labels.get("neuroncore", ""))) is None:
        count = _number(labels.get("neuron_device_count", "")) or 0
        return [Unit("", number, name, machine=machine) for number in range(count)]
    cores = _number(labels.get("neuroncore_per_device_count", "")) or _NEURON_CORES.get(family, 2)
    return [
        Unit("", core // cores, name, str(core), 1 / cores, labels.get("runtime_tag", ""), machine)
    ]


def _tpu(labels: SeriesLabels, names: LabelMap) -> list[Unit]:
    name = names.get(labels, "accelerator", "model")
    if match := re.match(r"tpu-?v?(\d[a-z]?)(-lite)?", name):
        name = f"TPU-v{match[1]}{'e' if match[2] else ''}"
    machine, _, last = labels.get("accelerator_id", "").rpartition("-")
    if (number := _number(last)) is None:
        return []
    if name == "TPU-v7x":  # each chip shows as two devices
        return [Unit("", number // 2, name, str(number % 2), 0.5, machine=machine)]
    return [Unit("", number, name, machine=machine)]


_DCGM, _SMI = PRESETS["dcgm-exporter"], PRESETS["nvidia_gpu_exporter"]
EXPORTERS = (
    Exporter(
        "dcgm-exporter",
        (
            # On a MIG slice the plain figure is absent or a false zero.
            *(
                m._replace(matchers=f'{SLICE_LABEL}=""') if m.quantity == "utilization" else m
                for m in _of(_DCGM)
            ),
            Metric("DCGM_FI_PROF_GR_ENGINE_ACTIVE", "utilization", 1, f'{SLICE_LABEL}!=""'),
        ),
        _nvidia(_DCGM),
        (_DCGM.id_label, "instance"),
    ),
    Exporter("nvidia_gpu_exporter", _of(_SMI), _nvidia(_SMI), (_SMI.id_label,), _SMI.info),
    Exporter(
        "AMD's device-metrics-exporter",
        tuple(
            metric._replace(name=prefix + metric.name)
            for metric in (
                # What this means for a partition has changed between releases.
                Metric(
                    "gpu_gfx_activity",
                    "utilization",
                    0.01,
                    'gpu_compute_partition_type!~"(?i)[dtqc]px"',
                ),
                Metric("gpu_power_usage", "power_watts"),
                Metric("gpu_package_power", "power_watts"),
                Metric("gpu_average_package_power", "power_watts"),
                Metric("gpu_used_vram", "memory_used_bytes", _MIB),
                Metric("gpu_total_vram", "memory_total_bytes", _MIB),
            )
            for prefix in ("", "amd_")
        ),
        _amd,
        ("hostname", "instance"),
    ),
    Exporter(
        "neuron-monitor",
        (
            Metric("neuroncore_utilization_ratio", "utilization"),
            Metric("neuron_hardware_info", "presence"),
        ),
        _neuron,
        ("instance_id", "instance"),
        "neuron_hardware_info",
    ),
    Exporter(
        "GKE's TPU device plugin",
        tuple(
            Metric(name + scope, quantity, scale, _TPU)
            for name, quantity, scale, _ in (
                Metric("duty_cycle", "utilization", 0.01),
                Metric("memory_used", "memory_used_bytes"),
                Metric("memory_total", "memory_total_bytes"),
                Metric("tensorcore_utilization", "presence"),
            )
            for scope in ("", "_node")
        ),
        _tpu,
        ("accelerator_id",),
        numbers_across_hosts=True,
    ),
)
